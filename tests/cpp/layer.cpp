// The layer through the C++ interface: every format against double precision, the same bits at
// every batch size, and a caller's own threads.
#include <algorithm>
#include <cfenv>
#include <cstdio>
#include <filesystem>
#include <string>
#include <thread>

#include "arena.h"
#include "expect.h"
#include "reference.h"

namespace {

constexpr int64_t kTokens = 29, kExperts = 3, kTopK = 2, kHidden = 336, kInner = 80;

struct Case {
  Arena arena;
  const DLTensor* fc1 = arena.random({kExperts, 2 * kInner, kHidden}, 0.06f);
  const DLTensor* fc2 = arena.random({kExperts, kHidden, kInner}, 0.1f);
  const DLTensor* logits = arena.random({kTokens, kExperts}, 1);
  mk::Experts experts{{fc1}, {fc2}, mk::ActivationType::Swiglu, mk::GateLayout::GateUp};
  mk::Batch batch{arena.random({kTokens, kHidden}, 1), arena.empty({{kTokens, kTopK}, kFloat32}),
                  arena.empty({{kTokens, kTopK}, kInt32})};

  explicit Case(mk::Format format) {
    mk::route(*logits, {kTopK}, *batch.topk_weights, *batch.topk_indices);
    if (format == mk::Format::Plain) return;
    experts.fc1 = quantize(arena, *fc1, format), experts.fc2 = quantize(arena, *fc2, format);
    mk::dequantize(experts.fc1, *fc1), mk::dequantize(experts.fc2, *fc2);
  }

  // The output for the first tokens of the batch.
  std::vector<float> run(int64_t tokens = kTokens) {
    int64_t rows[] = {tokens, kHidden}, slots[] = {tokens, kTopK};
    DLTensor x = *batch.x, weights = *batch.topk_weights, ids = *batch.topk_indices;
    x.shape = rows, weights.shape = ids.shape = slots;
    const mk::Batch head{&x, &weights, &ids, batch.activation_quant};
    const DLTensor* out = arena.empty({{tokens, kHidden}, kFloat32});
    mk::fused_moe(head, experts, *out, *arena.empty({{mk::workspace_size(head, experts)}, kUint8}));
    return {values(out), values(out) + tokens * kHidden};
  }
};

void test_format(mk::Format format, const std::string& name) {
  Case c(format);
  for (const auto& [rounding, tolerance] :
       {std::pair(mk::Format::Plain, 5e-6), std::pair(mk::Format::Int8, 0.03)}) {
    c.batch.activation_quant = rounding;
    const std::vector<float> all = c.run();
    expect(worst_error(c.batch, c.fc1, c.fc2, all.data()) < tolerance, name + " is accurate");
    for (int tokens : {1, 5}) {
      const std::vector<float> head = c.run(tokens);
      expect(std::equal(head.begin(), head.end(), all.begin()), name + " ignores the batch size");
    }
  }
}

void test_routing() {
  const Case c(mk::Format::Plain);
  for (int token = 0; token < kTokens; ++token) {
    const float* logits = values(c.logits) + token * kExperts;
    const int* ids = values<int>(c.batch.topk_indices) + token * kTopK;
    int order[kExperts] = {0, 1, 2};
    std::sort(order, order + kExperts, [&](int a, int b) { return logits[a] > logits[b]; });
    expect(std::equal(ids, ids + kTopK, order), "route picks the highest logits");
    const double share = 1 / (1 + std::exp(double(logits[order[1]]) - logits[order[0]]));
    expect(std::abs(values(c.batch.topk_weights)[token * kTopK] - share) < 1e-6,
           "route gives softmax weights");
  }
}

// Keeps the caller out of the work, on threads whose rounding mode would change the result.
struct ForeignThreads final : mk::ThreadPool {
  int most_started, most_asked = 0;

  explicit ForeignThreads(int most_started) : most_started(most_started) {}

  int size() const override { return 5; }
  void run(int copies, void (*task)(void*), void* context) override {
    most_asked = std::max(most_asked, copies);
    std::vector<std::thread> threads(std::min(copies, most_started));
    for (std::thread& thread : threads)
      thread = std::thread([=] { std::fesetround(FE_UPWARD), task(context); });
    for (std::thread& thread : threads) thread.join();
  }
};

// Calls every copy on the caller's thread, one after another.
struct NoThreads final : mk::ThreadPool {
  int size() const override { return 64; }
  void run(int copies, void (*task)(void*), void* context) override {
    while (copies--) task(context);
  }
};

int threads_in_process() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

// Must run before anything has started the library's own pool.
void test_callers_pool() {
  const int threads_at_start = threads_in_process();
  mk::set_num_threads(3);
  NoThreads serial;
  expect(mk::set_thread_pool(&serial) == nullptr, "no pool is set at first");
  Case c(mk::Format::Int4);
  const std::vector<float> expected = c.run();
  expect(worst_error(c.batch, c.fc1, c.fc2, expected.data()) < 5e-6, "a serial pool is accurate");
  expect(threads_in_process() == threads_at_start, "beside a caller's pool no thread is started");
  expect(mk::capabilities().cpu_threads == 64, "capabilities reports the pool's size");
  std::thread([] {
    expect(mk::capabilities().cpu_threads == 3, "other threads keep the default");
  }).join();

  for (int started : {5, 1}) {
    ForeignThreads pool(started);
    mk::set_thread_pool(&pool);
    expect(c.run() == expected, "a caller's threads give the same bits");
    expect(pool.most_asked == pool.size(), "all of a pool is asked for, and no more");
    expect(mk::set_thread_pool(nullptr) == &pool, "the previous pool is returned");
  }
  expect(c.run() == expected && mk::capabilities().cpu_threads == 3, "null restores the default");
}

}  // namespace

int main() {
  test_callers_pool();
  test_routing();
  test_format(mk::Format::Plain, "float32");
#define X(name, text, ...) test_format(mk::Format::name, text);
  MOEKERN_FORMATS(X)
#undef X
  std::printf("%s: %d failures\n", mk::capabilities().cpu_isa.c_str(), int(failures));
  return failures != 0;
}
