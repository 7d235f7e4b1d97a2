// Turns the DLTensors of one call into Views, and refuses those that break a rule.
#pragma once

#include <tvm/ffi/error.h>

#include <initializer_list>
#include <ostream>

#include "core/backend.h"
#include "core/names.h"
#include "moekern/moekern.h"

namespace moekern {

constexpr i64 kMaxWidth = 1 << 20;  // H and I
constexpr i64 kMaxTopK = 1024;
constexpr i64 kMaxCount =
    INT32_MAX - 128;  // of a quantizer's rows, with room to round up to a tile

constexpr DLDataType kFloat32{kDLFloat, 32, 1}, kFloat16{kDLFloat, 16, 1};
constexpr DLDataType kBfloat16{kDLBfloat, 16, 1}, kUint8{kDLUInt, 8, 1};
constexpr DLDataType kInt32{kDLInt, 32, 1}, kInt16{kDLInt, 16, 1};

// How an element is stored: one-byte types as uint8, since not every framework has FP8.
DLDataType storage_type(Element element);

// Text in pieces, joined only when a message is printed.
struct Text {
  const char* pieces[4];

  Text(const char* a = "", const char* b = "", const char* c = "", const char* d = "")
      : pieces{a, b, c, d} {}
};
std::ostream& operator<<(std::ostream& stream, const Text& text);

constexpr i64 kAnySize = -1;

struct Axis {
  const char* label;
  i64 size = kAnySize;
};
using Axes = std::initializer_list<Axis>;

class Checker {
 public:
  enum Use { kDescribe, kRun };  // only tensors to run on need data

  Checker(const char* op, Use use) : op_(op), use_(use) {}

  // The start of every message.
  Text op() const { return {op_, ": "}; }

  // Each of these checks the type, the shape and the device. `why` explains the expected shape.
  View floats(Text name, const DLTensor* tensor, Axes axes, Text why = {});
  View exactly(DLDataType type, Text name, const DLTensor* tensor, Axes axes, Text why = {});
  // Takes uint8, or the FP8 type that matches.
  View bytes(Element element, Text name, const DLTensor* tensor, Axes axes, Text why = {});
  View optional_floats(Text name, const DLTensor* tensor, Axes axes, Text why = {}) {
    return tensor ? floats(name, tensor, axes, why) : View{};
  }

  Element float_type(Text name, DLDataType type) const;
  void shape(Text name, const int64_t* sizes, int rank, Axes axes, Text why = {}) const;
  void range(Text name, i64 value, i64 least, i64 most) const;
  void absent(Text name, const void* tensor, Text why) const;
  void conforms(Text name, const DLTensor* tensor, const TensorSpec& spec) const;

  // These apply to the tensor that was checked last.
  void contiguous(int cuda_alignment = 1) const;
  void written();  // no other tensor of the call may overlap it

  template <class Enum>
  void known(Text name, Enum value) const {
    TVM_FFI_CHECK(has_name(value), ValueError)
        << op() << name << " must be one of " << Choices<Enum>{} << ", got "
        << (int(value) ? std::to_string(int(value)) : "none");
  }

  bool on_cuda() const { return device_.device_type == kDLCUDA; }
  int device_index() const { return device_.device_id; }
  const Backend& backend() const;

  template <class Work>
  void run(const Work& work, Stream stream, bool pdl = true) const {
    backend().run(work, Queue{device_.device_id, stream, pdl});
  }

 private:
  struct Seen {
    Text name;
    const DLTensor* tensor;
    uintptr_t begin, end;
    bool written;
  };

  const DLTensor& required(Text name, const DLTensor* tensor) const;
  View admit(Text name, const DLTensor& tensor, Element element, Axes axes, Text why);
  void check_device(Text name, DLDevice device);
  void check_apart(const Seen& output, const Seen& other) const;

  static constexpr int kMostTensors = 40;

  const char* op_;
  Use use_;
  DLDevice device_{kDLCPU, 0};
  Seen seen_[kMostTensors];
  int count_ = 0;
};

}  // namespace moekern
