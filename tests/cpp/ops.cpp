// Every op through the C++ interface: on threads, and with its arguments or a saved file changed.
// Most of what this can find shows only under the sanitizers.
#include <moekern/saved.h>

#include <fstream>
#include <sstream>
#include <thread>
#include <utility>

#include "calls.h"
#include "expect.h"

namespace {

using mk::Format;

#define X(name, ...) Format::name,
constexpr Format kFormats[] = {Format::Plain, MOEKERN_FORMATS(X)};
#undef X

std::deque<Call> every_op(int64_t tokens, const std::vector<Format>& formats) {
  std::deque<Call> calls;
  const auto add = [&](const char* name, Format format = Format::Plain) -> Call& {
    calls.emplace_back().name = name + (" in format " + std::to_string(int(format)));
    return calls.back();
  };
  for (Format format : formats) {
    add("the layer in bf16", format).layer(format, Format::Plain, kBfloat16, tokens, true);
    add("the layer in int8", format).layer(format, Format::Int8, kFloat16, tokens, false);
    if (format == Format::Plain) continue;
    add("encode", format).encode(format, tokens);
    add("decode", format).decode(format, tokens);
    add("pack", format).pack(format);
    add("dequantize", format).dequantize(format);
  }
  for (Format rounding : {Format::Plain, Format::Fp8, Format::Mxfp4, Format::Nvfp4})
    add("the layer rounded", rounding).layer(Format::Plain, rounding, kFloat32, tokens, false);
  add("route").route(tokens), add("sort").sort(tokens), add("combine").combine(tokens);
  add("activate").activate(tokens), add("bgmv").bgmv(tokens), add("the tail").tail(tokens);
  return calls;
}

std::string results_after(Call& call, int poison) {
  call.poison(poison), call.run();
  return call.results();
}

void test_threads(int64_t tokens) {
  const std::vector<Format> formats(std::begin(kFormats), std::end(kFormats));
  mk::set_num_threads(1);
  std::vector<std::string> expected;
  for (Call& call : every_op(tokens, formats)) expected.push_back(results_after(call, 0));

  mk::set_num_threads(3);
  const auto compare = [&] {
    auto next = expected.begin();
    for (Call& call : every_op(tokens, formats))
      expect(results_after(call, 0xff) == *next++, call.name + " ignores threads and old contents");
  };
  compare();
  std::thread other(compare);
  compare();
  other.join();
}

int accepted = 0, refused = 0;

// A changed call either runs as well as any other, or says why not before it writes.
void judge(Call& call, const char* change) {
  call.poison(0x7f);
  const std::string before = call.results(), claim = call.name + " with " + change;
  try {
    call.run();
  } catch (const std::exception& error) {
    ++refused;
    const std::string message = error.what();
    expect(message.size() > 15 && message.find("Internal") == message.npos, claim + ": " + message);
    return expect(call.results() == before, claim + " writes nothing");
  }
  ++accepted;
  const std::string first = call.results();
  expect(results_after(call, 0x7f) == first, claim + " repeats");
}

template <class T>
void judge_with(Call& call, T& field, T value, const char* change) {
  const T original = std::exchange(field, value);
  judge(call, change);
  field = original;
}

constexpr int64_t kIntegers[] = {
    INT64_MIN, -(1ll << 32),    -2,       -1, 0, 1, 2, 3, 16, 128, (1 << 20) + 1, (1ll << 31) - 1,
    1ll << 31, (1ll << 32) + 3, INT64_MAX};

// No change claims memory that the tensor lacks, unless no address space could hold it.
void change_tensor(Call& call, const DLTensor*& slot) {
  const DLTensor* const original = slot;
  DLTensor t = *original;
  int64_t shape[6] = {1, 1, 1, 1, 1, 1}, strides[6] = {};
  t.shape = std::copy_n(t.shape, t.ndim, shape) - t.ndim;
  slot = &t;
  for (int rank : {INT32_MIN, -1, 0, t.ndim - 1, t.ndim + 1, 6})
    judge_with(call, t.ndim, rank, "another rank");
  for (uint8_t code : {0, 1, 2, 3, 4, 10, 14, 17, 100})
    judge_with(call, t.dtype.code, code, "another kind of type");
  for (int bits : {0, 1, 4, t.dtype.bits / 2, 255})
    judge_with<uint8_t>(call, t.dtype.bits, bits, "another width");
  for (uint16_t lanes : {0, 2}) judge_with(call, t.dtype.lanes, lanes, "lanes");
  for (DLDeviceType type : {kDLCUDA, kDLCUDAHost, kDLROCM})
    judge_with(call, t.device.device_type, type, "another device");
  judge_with<void*>(call, t.data, nullptr, "no data");
  if (t.dtype.bits > 8) judge_with<uint64_t>(call, t.byte_offset, 1, "an odd address");
  for (int axis = 0; axis < t.ndim; ++axis) {
    for (int64_t size : {INT64_MIN, int64_t(-1), int64_t(0), shape[axis] - 1, INT64_MAX})
      judge_with(call, shape[axis], size, "another size");
  }
  t.strides = strides;
  for (int axis = 0; axis < t.ndim; ++axis) {
    for (int64_t size : kIntegers) judge_with(call, shape[axis], size, "a broadcast axis");
    for (int64_t stride : {INT64_MIN, INT64_MAX / 2})
      judge_with(call, strides[axis], stride, "a stride beyond all memory");
  }
  slot = original;
}

void test_changed_arguments() {
  mk::set_num_threads(1);
  for (Call& call : every_op(3, {Format::Int5, Format::Fp8, Format::Nvfp4})) {
    for (const DLTensor** slot : call.tensors) {
      if (*slot) change_tensor(call, *slot);
      judge_with<const DLTensor*>(call, *slot, nullptr, "a missing tensor");
      for (const DLTensor** other : call.tensors) {
        if (*other && other != slot) judge_with(call, *slot, *other, "another of its tensors");
      }
    }
    for (int64_t* integer : call.integers) {
      for (int64_t value : kIntegers) judge_with(call, *integer, value, "another integer");
    }
    for (int* choice : call.enums) {
      for (int value = -1; value < 15; ++value) judge_with(call, *choice, value, "another enum");
      judge_with(call, *choice, INT32_MIN, "a wild enum");
    }
  }
  std::printf("changed arguments: %d accepted, %d refused\n", accepted, refused);
  expect(accepted > 0 && refused > accepted, "changed arguments meet both outcomes");
}

// Whether it is accepted. It is then run, which must read nothing beyond the file.
bool run_saved(const std::string& contents) {
  const std::unique_ptr<char[]> file(new char[contents.size()]);
  contents.copy(file.get(), contents.size());
  try {
    const mk::SavedExperts saved(file.get(), contents.size());
    const mk::Experts& e = saved.experts();
    Arena arena;
    const DLTensor *x = arena.random({1, e.fc1.columns}, 1), *ids = arena.empty({{1, 2}, kInt32});
    static_cast<int*>(ids->data)[1] = 1;
    const mk::Batch batch{x, arena.random({1, 2}, 1), ids};
    mk::fused_moe(batch, e, *arena.random({1, e.fc1.columns}, 1),
                  *arena.empty({{mk::workspace_size(batch, e)}, kUint8}));
    return true;
  } catch (const std::exception& error) {
    expect(std::strlen(error.what()) > 15, "a bad file is refused with a reason");
    return false;
  }
}

void test_changed_files(const char* path) {
  std::ostringstream stream;
  stream << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string file = stream.str();
  if (!run_saved(file)) return expect(false, "the saved layer runs");
  uint64_t header;
  std::memcpy(&header, file.data(), sizeof header);
  for (size_t at = 0; at < sizeof header + header; ++at) {
    for (char byte : {'0', '9', '-', '"', '[', '\xff'})
      run_saved(std::string(file).replace(at, 1, 1, byte));
    expect(!run_saved(file.substr(0, at)), "a cut header is refused");
  }
  expect(!run_saved(file.substr(0, file.size() - 1)), "a cut file is refused");
}

}  // namespace

int main(int, char** arguments) {
  for (int64_t tokens : {0, 1, 7, 170}) test_threads(tokens);
  // With a saved layer, it also tries what does not depend on threads or the instruction set.
  if (arguments[1]) test_changed_arguments(), test_changed_files(arguments[1]);
  std::printf("%s: %d failures\n", mk::capabilities().cpu_isa.c_str(), int(failures));
  return failures != 0;
}
