// moekern._core: the enums, metadata, and a way into the TVM-FFI exports for arrays that the
// tvm_ffi package cannot pass (read-only and ml_dtypes ones, CuPy's streams, JAX's tracers).
#include <dlfcn.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include "arguments.h"
#include "core/format.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace moekern::bindings {
namespace {

// Describes memory that something else owns.
class Tensor {
 public:
  Tensor(const std::string& dtype, std::vector<int64_t> shape, std::optional<int> cuda_device,
         uintptr_t address, std::vector<int64_t> byte_strides)
      : shape_(std::move(shape)), strides_(std::move(byte_strides)) {
    tensor_.data = reinterpret_cast<void*>(address);
    tensor_.device = {cuda_device ? kDLCUDA : kDLCPU, cuda_device.value_or(0)};
    try {
      tensor_.dtype = tvm::ffi::StringToDLDataType(dtype);
    } catch (const tvm::ffi::Error&) {
      throw nb::type_error(("arrays of " + dtype + " are not supported").c_str());
    }
    for (int64_t& stride : strides_) stride /= std::max(tensor_.dtype.bits / 8, 1);
    tensor_.ndim = shape_.size();
    tensor_.shape = shape_.data();
    tensor_.strides = strides_.empty() ? nullptr : strides_.data();
  }
  Tensor(const Tensor&) = delete;

  DLTensor* get() { return &tensor_; }

 private:
  std::vector<int64_t> shape_, strides_;
  DLTensor tensor_{};
};

using Values = nb::typed<nb::list, nb::object>;

// The result borrows from `values`.
std::vector<TVMFFIAny> to_ffi(const Values& values) {
  std::vector<TVMFFIAny> converted;
  converted.reserve(values.size());
  for (nb::handle value : values) {
    tvm::ffi::AnyView view;
    if (nb::isinstance<Tensor>(value)) {
      view = nb::cast<Tensor&>(value).get();
    } else if (nb::isinstance<nb::str>(value)) {
      view = nb::borrow<nb::str>(value).c_str();
    } else if (nb::isinstance<nb::float_>(value)) {
      view = nb::cast<double>(value);
    } else if (!value.is_none()) {
      int64_t number;
      if (!nb::try_cast(nb::int_(value), number))
        throw nb::value_error("an integer is beyond 64 bits");
      view = number;
    }
    converted.push_back(view.CopyToTVMFFIAny());
  }
  return converted;
}

const char* library_path() {
  Dl_info library;
  dladdr(reinterpret_cast<void*>(&capabilities), &library);
  return library.dli_fname;
}

nb::object call(const std::string& name, const Values& values, int cuda_device, uintptr_t stream) {
  static void* const library = dlopen(library_path(), RTLD_LAZY);
  const auto function =
      reinterpret_cast<TVMFFISafeCallType>(dlsym(library, ("__tvm_ffi_" + name).c_str()));
  if (!function) throw nb::key_error(name.c_str());
  const std::vector<TVMFFIAny> arguments = to_ffi(values);
  tvm::ffi::Any result;
  {
    const nb::gil_scoped_release unlocked;
    void* previous;
    TVMFFIEnvSetStream(kDLCUDA, cuda_device, reinterpret_cast<void*>(stream), &previous);
    const int status = function(nullptr, arguments.data(), arguments.size(),
                                reinterpret_cast<TVMFFIAny*>(&result));
    TVMFFIEnvSetStream(kDLCUDA, cuda_device, previous, nullptr);
    TVM_FFI_CHECK_SAFE_CALL(status);
  }
  if (const auto number = result.as<int64_t>()) return nb::int_(*number);
  return result == nullptr ? nb::none() : nb::cast(result.cast<std::string>());
}

using Spec = std::optional<std::pair<std::vector<int64_t>, std::string>>;

// Defines a function from an op's inputs to the specs of its outputs.
template <class Plan>
void define_specs(nb::module_& m, const char* name, Plan plan) {
  m.def(
      name,
      [=](const Values& values) {
        const std::vector<TVMFFIAny> converted = to_ffi(values);
        Arguments arguments("quantize", converted.data(), converted.size());
        std::vector<Spec> specs;
        for (const TensorSpec& spec : plan(arguments)) {
          specs.push_back(spec.shape.empty()
                              ? Spec()
                              : Spec({spec.shape, tvm::ffi::DLDataTypeToString(spec.dtype)}));
        }
        return specs;
      },
      "arguments"_a);
}

void translate_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const tvm::ffi::Error& error) {
    const std::string kind = error.kind();
    PyErr_SetString(kind == "TypeError"    ? PyExc_TypeError
                    : kind == "ValueError" ? PyExc_ValueError
                                           : PyExc_RuntimeError,
                    error.message().c_str());
  }
}

void define_enums(nb::module_& m) {
  nb::enum_<ActivationType> activations(
      m, "ActivationType", nb::is_arithmetic(),
      "What lies between FC1 and FC2. g is the gate and u the up projection.");
#define X(name, number, gated, parameters, formula) \
  activations.value(#name, ActivationType::name, formula);
  MOEKERN_ACTIVATIONS(X)
#undef X
  activations.def_prop_ro("is_gated", &is_gated,
                          "Whether FC1 has a gate row and an up row per column.");

  nb::enum_<ScaleLayout> layouts(m, "ScaleLayout", nb::is_arithmetic(),
                                 "The order of block scales in memory.");
#define X(name, number, description) layouts.value(#name, ScaleLayout::name, description);
  MOEKERN_SCALE_LAYOUTS(X)
#undef X
}

void define_capabilities(nb::module_& m) {
  nb::class_<Support>(m, "Support", "One combination that `fused_moe` runs.")
      .def_ro("device", &Support::device, "\"cpu\" or \"cuda\".")
      .def_ro("format", &Support::format, "Of the weights; a dtype for plain ones.")
      .def_ro("activation_quant", &Support::activation_quant, "As for `fused_moe`, or \"none\".")
      .def_ro("dtype", &Support::dtype, "Of x and the result.")
      .def_ro("operand", &Support::operand, "The type that the GEMMs multiply in.")
      .def("__repr__", [](const Support& s) {
        return nb::str("<{}: {} weights, {} x, activation_quant {}, in {}>")
            .format(s.device, s.format, s.dtype, s.activation_quant, s.operand);
      });
  nb::class_<Capabilities>(m, "Capabilities", "What this build and this machine offer.")
      .def_ro("version", &Capabilities::version, "Of the library.")
      .def_ro("cpu_isa", &Capabilities::cpu_isa, "The instruction set in use.")
      .def_ro("cpu_threads", &Capabilities::cpu_threads, "How many a call uses.")
      .def_ro("cuda_devices", &Capabilities::cuda_devices, "The GPUs' names.")
      .def_ro("cuda_error", &Capabilities::cuda_error, "Why there are no CUDA devices.")
      .def_ro("support", &Capabilities::support, "For the CPU and the first GPU.")
      .def("__repr__", [](const Capabilities& c) {
        return nb::str("<moekern {}: {} threads of {}; CUDA: {}>")
            .format(c.version, c.cpu_threads, c.cpu_isa,
                    c.cuda_devices.empty() ? nb::cast(c.cuda_error) : nb::cast(c.cuda_devices));
      });
  m.def("capabilities", &capabilities,
        "Report the instruction set, the devices and the supported formats.\n\n"
        "Returns\n-------\nCapabilities");
  m.def("support_table", &support_table);
  m.def("set_num_threads", &set_num_threads, "threads"_a,
        "Set the number of CPU threads.\n\n"
        "Parameters\n----------\nthreads : int\n"
        "    0 restores the default: OpenMP's setting if the process uses OpenMP, as torch does,\n"
        "    and otherwise the CPUs that it may run on.");
}

}  // namespace

NB_MODULE(_core, m) {
  nb::register_exception_translator(translate_error);
  define_enums(m);
  define_capabilities(m);
  m.attr("VERSION") = MOEKERN_VERSION;
  m.def("library_path", &library_path);
  m.def("format_bits", [] {
    std::vector<std::pair<std::string, int>> bits;
    for (const auto& [format, name] : Names<Format>::kAll)
      bits.emplace_back(name, bits_of(traits(format).element));
    return bits;
  });

  nb::class_<Tensor>(m, "Tensor")
      .def(nb::init<const std::string&, std::vector<int64_t>, std::optional<int>, uintptr_t,
                    std::vector<int64_t>>(),
           "dtype"_a, "shape"_a, "cuda_device"_a = nb::none(), "address"_a = 0,
           "byte_strides"_a = std::vector<int64_t>());
  m.def("call", &call, "name"_a, "arguments"_a, "cuda_device"_a = 0, "stream"_a = 0);

  define_specs(m, "encoded_specs", [](Arguments& a) {
    const DLTensor& values = a.tensor();
    const QuantizedSpec s = encoded_spec(values, read_quantizer(a));
    return std::vector{s.data, s.scales, s.zeros, s.global_scale};
  });
  define_specs(m, "decoded_specs",
               [](Arguments& a) { return std::vector{decoded_spec(read_codes(a))}; });
  define_specs(m, "packed_specs", [](Arguments& a) {
    const QuantizedSpec s = packed_spec(read_codes(a));
    return std::vector{s.data, s.scales, s.zeros, s.global_scale, s.scale_bounds};
  });
}

}  // namespace moekern::bindings
