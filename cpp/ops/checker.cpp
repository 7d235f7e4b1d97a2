#include "ops/checker.h"

#include <tvm/ffi/dtype.h>

#include <algorithm>
#include <cstdlib>

#include "ops/backends.h"

namespace moekern {
namespace {

// Stands in for the data of a tensor that is empty or only described: present, and aligned.
alignas(256) u8 no_data[1];

struct Sizes {
  const int64_t* sizes;
  int rank;
};

std::ostream& operator<<(std::ostream& stream, Sizes shape) {
  stream << '[';
  for (int i = 0; i < shape.rank; ++i) stream << (i ? ", " : "") << shape.sizes[i];
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, Axes axes) {
  const char* separator = "[";
  for (const Axis& axis : axes) {
    stream << separator << axis.label;
    if (axis.size != kAnySize) stream << (*axis.label ? "=" : "") << axis.size;
    separator = ", ";
  }
  return stream << ']';
}

std::string describe(DLDevice device) {
  return device.device_type == kDLCUDA ? "cuda:" + std::to_string(device.device_id) : "cpu";
}

// TVM-FFI throws at a type that it has no name for, which inside a failed check ends the process.
std::string describe(DLDataType type) {
  try {
    return tvm::ffi::DLDataTypeToString(type);
  } catch (const tvm::ffi::Error&) {
    return "DLPack type code " + std::to_string(type.code);
  }
}

constexpr int kMaxRank = 4;

// In bytes. DLPack leaves the stride of a one-element axis open; here it is the compact one.
void byte_strides(const DLTensor& tensor, i64 (&strides)[kMaxRank]) {
  const i64 bytes = tensor.dtype.bits / 8;
  i64 compact = bytes;
  for (int i = tensor.ndim - 1; i >= 0; --i) {
    strides[i] = tensor.strides && tensor.shape[i] > 1 ? tensor.strides[i] * bytes : compact;
    compact = std::abs(strides[i]) * std::max<i64>(tensor.shape[i], 1);
  }
}

// No sum or product of such a tensor's sizes and strides overflows.
bool fits_address_space(const DLTensor& tensor) {
  double elements = 1, reach = 0;
  for (int i = 0; i < tensor.ndim; ++i) {
    elements *= std::max<i64>(tensor.shape[i], 1);
    if (tensor.strides && tensor.shape[i] > 1)
      reach += std::abs(double(tensor.strides[i])) * tensor.shape[i];
  }
  return std::max(elements, reach) <= 0x1p56;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Text& text) {
  for (const char* piece : text.pieces) stream << piece;
  return stream;
}

DLDataType storage_type(Element element) {
  if (is_factored(element)) return {kDLInt, u8(bits_of(element)), 1};
  if (!is_plain(element)) return kUint8;
  return element == Element::F32 ? kFloat32 : element == Element::F16 ? kFloat16 : kBfloat16;
}

Element Checker::float_type(Text name, DLDataType type) const {
  const bool is_float = type == kBfloat16 || type == kFloat16 || type == kFloat32;
  TVM_FFI_CHECK(is_float, TypeError)
      << op() << name << " must be bfloat16, float16 or float32, got " << describe(type);
  return type == kFloat32 ? Element::F32 : type == kFloat16 ? Element::F16 : Element::BF16;
}

View Checker::floats(Text name, const DLTensor* tensor, Axes axes, Text why) {
  const Element element = float_type(name, required(name, tensor).dtype);
  return admit(name, *tensor, element, axes, why);
}

View Checker::exactly(DLDataType type, Text name, const DLTensor* tensor, Axes axes, Text why) {
  const DLDataType dtype = required(name, tensor).dtype;
  TVM_FFI_CHECK(dtype == type, TypeError)
      << op() << name << " must be " << type << ", got " << describe(dtype);
  const bool is_float = type.code == kDLFloat || type.code == kDLBfloat;
  return is_float ? floats(name, tensor, axes, why)
                  : admit(name, *tensor, Element::Int8, axes, why);
}

View Checker::bytes(Element element, Text name, const DLTensor* tensor, Axes axes, Text why) {
  const DLDataType given = required(name, tensor).dtype;
  const bool is_fp8 = (element == Element::E4M3 && given == DLDataType{kDLFloat8_e4m3fn, 8, 1}) ||
                      (element == Element::E8M0 && given == DLDataType{kDLFloat8_e8m0fnu, 8, 1});
  View view = exactly(is_fp8 ? given : kUint8, name, tensor, axes, why);
  view.type = element;
  return view;
}

void Checker::shape(Text name, const int64_t* sizes, int rank, Axes axes, Text why) const {
  const bool fits = std::equal(axes.begin(), axes.end(), sizes, sizes + std::max(rank, 0),
                               [](const Axis& axis, i64 size) {
                                 return size >= 0 && (axis.size == kAnySize || axis.size == size);
                               });
  TVM_FFI_CHECK(fits, ValueError) << op() << name << " must be " << axes << why << ", got "
                                  << Sizes{sizes, rank};
}

void Checker::range(Text name, i64 value, i64 least, i64 most) const {
  const bool in_range = value >= least && value <= most;
  TVM_FFI_CHECK(in_range, ValueError)
      << op() << name << " must be from " << least << " to " << most << ", got " << value;
}

void Checker::absent(Text name, const void* tensor, Text why) const {
  TVM_FFI_CHECK(!tensor, ValueError) << op() << name << " cannot be used " << why;
}

void Checker::conforms(Text name, const DLTensor* tensor, const TensorSpec& spec) const {
  if (spec.shape.empty()) return absent(name, tensor, "with these options");
  const DLTensor& t = required(name, tensor);
  const bool fits = t.dtype == spec.dtype && t.ndim == int(spec.shape.size()) &&
                    std::equal(spec.shape.begin(), spec.shape.end(), t.shape);
  TVM_FFI_CHECK(fits, ValueError) << op() << name << " must be " << spec.dtype
                                  << Sizes{spec.shape.data(), int(spec.shape.size())} << ", got "
                                  << describe(t.dtype) << Sizes{t.shape, t.ndim};
}

void Checker::contiguous(int cuda_alignment) const {
  const Seen& last = seen_[count_ - 1];
  const DLTensor& tensor = *last.tensor;
  i64 strides[kMaxRank], compact = tensor.dtype.bits / 8;
  byte_strides(tensor, strides);
  bool is_contiguous = true;
  for (int i = tensor.ndim - 1; i >= 0; compact *= tensor.shape[i--]) {
    is_contiguous &= strides[i] == compact;
  }
  TVM_FFI_CHECK(is_contiguous || compact == 0, ValueError)
      << op() << last.name << " must be contiguous, got strides "
      << Sizes{tensor.strides, tensor.ndim};
  const bool aligned = !on_cuda() || last.begin % cuda_alignment == 0;
  TVM_FFI_CHECK(aligned, ValueError)
      << op() << last.name << " must be aligned to " << cuda_alignment << " bytes";
}

void Checker::written() {
  Seen& last = seen_[count_ - 1];
  last.written = true;
  if (last.begin == last.end) return;
  const DLTensor& tensor = *last.tensor;
  i64 strides[kMaxRank];
  byte_strides(tensor, strides);
  // Elements are distinct if each axis steps over all that the smaller strides reach.
  for (int i = 0; i < tensor.ndim; ++i) {
    i64 reach = 0;
    for (int j = 0; j < tensor.ndim; ++j) {
      const bool inner = j != i && std::abs(strides[j]) <= std::abs(strides[i]);
      if (inner) reach += std::abs(strides[j]) * (tensor.shape[j] - 1);
    }
    const bool distinct = tensor.shape[i] == 1 || std::abs(strides[i]) > reach;
    TVM_FFI_CHECK(distinct, ValueError)
        << op() << last.name << " must not overlap itself, got strides "
        << Sizes{tensor.strides, tensor.ndim};
  }
  for (int i = 0; i < count_ - 1; ++i) check_apart(last, seen_[i]);
}

const Backend& Checker::backend() const { return on_cuda() ? cuda_backend() : cpu_backend(); }

const DLTensor& Checker::required(Text name, const DLTensor* tensor) const {
  TVM_FFI_CHECK(tensor, TypeError) << op() << name << " is required";
  return *tensor;
}

View Checker::admit(Text name, const DLTensor& tensor, Element element, Axes axes, Text why) {
  shape(name, tensor.shape, tensor.ndim, axes, why);
  TVM_FFI_CHECK(fits_address_space(tensor), ValueError)
      << op() << name << " must span at most 2^56 elements, got "
      << Sizes{tensor.shape, tensor.ndim} << " with strides "
      << Sizes{tensor.strides, tensor.strides ? tensor.ndim : 0};
  check_device(name, tensor.device);
  const bool empty = std::count(tensor.shape, tensor.shape + tensor.ndim, 0) > 0;
  const bool has_data = tensor.data || empty || use_ == kDescribe;
  TVM_FFI_CHECK(has_data, ValueError) << op() << name << " has no data";

  View view{
      tensor.data ? static_cast<u8*>(tensor.data) + tensor.byte_offset : no_data, {}, element};
  const uintptr_t address = reinterpret_cast<uintptr_t>(view.data), bytes = tensor.dtype.bits / 8;
  TVM_FFI_CHECK(address % bytes == 0, ValueError)
      << op() << name << " must be aligned to the " << bytes << " bytes of its elements";
  i64 strides[kMaxRank];
  byte_strides(tensor, strides);
  Seen seen{name, &tensor, address, address + (empty ? 0 : bytes), false};
  for (int i = 0; i < tensor.ndim; ++i) {
    if (i < 3) view.stride[i] = strides[i];
    if (!empty) (strides[i] < 0 ? seen.begin : seen.end) += strides[i] * (tensor.shape[i] - 1);
  }
  for (int i = 0; i < count_; ++i) {
    if (seen_[i].written) check_apart(seen_[i], seen);
  }
  TVM_FFI_ICHECK_LT(count_, kMostTensors);
  seen_[count_++] = seen;
  return view;
}

void Checker::check_device(Text name, DLDevice device) {
  if (device.device_type == kDLCUDAManaged) device.device_type = kDLCUDA;
  if (device.device_type == kDLCUDAHost || device.device_type == kDLCPU) device = {kDLCPU, 0};
  const bool supported = device.device_type == kDLCPU || device.device_type == kDLCUDA;
  TVM_FFI_CHECK(supported, ValueError)
      << op() << name << " must be on the CPU or a CUDA device, got "
      << "DLPack device type " << int(device.device_type);
  if (count_ == 0) device_ = device;
  const bool same_device =
      device.device_type == device_.device_type && device.device_id == device_.device_id;
  TVM_FFI_CHECK(same_device, ValueError)
      << op() << name << " must be on the same device as " << seen_[0].name << ", "
      << describe(device_) << ", got " << describe(device);
}

void Checker::check_apart(const Seen& output, const Seen& other) const {
  const bool apart = std::max(output.begin, other.begin) >= std::min(output.end, other.end);
  TVM_FFI_CHECK(apart, ValueError) << op() << output.name << " must not overlap " << other.name;
}

}  // namespace moekern
