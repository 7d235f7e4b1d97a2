"""Plants faults in a copy of the library, and checks that the tests notice each one.

One build holds them all, and PLANTED_FAULT chooses which acts. Where there is a GPU, its kernels
get faults too. `faults.py TVM_FFI_ROOT`.
"""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import moekern as mk

ROOT = Path(__file__).parent.parent
BUILD = ROOT / "build/faults"
SWITCH = """
#include <cstdlib>
inline int chosen_fault() { return std::atoi(std::getenv("PLANTED_FAULT")); }
inline const int planted_on_cpu = chosen_fault();
#ifdef __CUDACC__
static __constant__ int planted_on_gpu;
static const int planting = [fault = chosen_fault()] {
  // On Hopper the driver would take a minute to compile the sm_80 kernels, which it does not run.
  int major = 0, built_for[] = {__CUDA_ARCH_LIST__};
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (major == 9 && sizeof built_for == sizeof(int) && *built_for == 800) return cudaSuccess;
  return cudaMemcpyToSymbol(planted_on_gpu, &fault, sizeof fault);
}();
#endif
#ifdef __CUDA_ARCH__
#define planted planted_on_gpu
#else
#define planted planted_on_cpu
#endif
"""
BOUNDS, PROPERTIES = "test_bounds.py::test_random_layers", "test_properties.py::test_"
MEMORY = "test_memory.py::test_"
SAME_BITS = "test_every_op.py::test_a_row_has_the_same_bits_in_any_batch"

# The tests that must each fail, the file, and a piece of it with `@right@wrong@` at the fault.
FAULTS = {
    "gate and up swapped": (
        [BOUNDS, PROPERTIES + "the_layer"],
        "core/activation.h",
        "return @silu(g) * u@silu(u) * g@;",
    ),
    "no clamp": (
        [PROPERTIES + "the_layer", "test_layer.py::test_activation_parameters"],
        "core/activation.h",
        "(@clamp(u)@u@ + v.beta)",
    ),
    "no bias in FC1": ([BOUNDS], "cpu/rows.h", "if (@!bias@true@) return;"),
    "no bias in FC2": ([BOUNDS], "cpu/layer.h", "if (@fc == kFc2@false@ && p.bias)"),
    "one row zeroed": (
        [BOUNDS, SAME_BITS],
        "cpu/rows.h",
        "if (@row < 0@row < 0 || token == 33@) continue;",
    ),
    "the last column skipped": (
        [BOUNDS, PROPERTIES + "the_layer"],
        "cpu/rows.h",
        "for (int i = @count@count - count % 2@; i < kRunColumns",
    ),
    "the last rows of an adapter skipped": (
        [PROPERTIES + "bgmv", PROPERTIES + "adapters"],
        "cpu/adapters.h",
        "r < @lesser(rows, kRows)@0@; ++r) out[",
    ),
    "a 32-bit offset of a row": (
        [MEMORY + "rows_past_32_bit_offsets", MEMORY + "quantized_weights_past_32_bit_offsets"],
        "core/view.h",
        "return data + @i * stride[0]@int(i * stride[0])@ + j",
    ),
    "a 32-bit offset in the combine": (
        [MEMORY + "combine_past_32_bit_offsets"],
        "core/layer.h",
        "(data + @index * stride@int(index * stride)@);",
    ),
    "a read past a buffer": (
        [MEMORY + "guard_pages"],
        "cpu/rows.h",
        "load_run(type, from, stride, @count@round_up(count, 8)@, run.values);",
    ),
    "an output left unwritten": (
        [MEMORY + "poisoned_outputs_workspaces_and_margins"],
        "cpu/rows.h",
        "@call.row_of(route) < 0@false@ && i < call.inner()",
    ),
    "a last bit that depends on the batch": (
        [SAME_BITS],
        "cpu/layer.h",
        "one = splat<Floats>(@1@1 + (tile.rows > 6) * 0x1p-23f@);",
    ),
    "a NaN hidden by a maximum": (
        ["test_promises.py::test_no_activation_hides_a_nan"],
        "core/activation.h",
        "return @x < limit ? splat<F>(limit) : x@x > limit ? x : splat<F>(limit)@;",
    ),
    "float32 carried in bfloat16": (
        [BOUNDS],
        "ops/layer.cpp",
        "call.fc2.output.type = @call.out.type == Element::BF16@true@ ?",
    ),
    "a leak in the router": (
        ["test_process.py::test_100_000_calls_leak_nothing"],
        "ops/route.cpp",
        "check.run(call, @stream@std::calloc(1, 32)@);",
    ),
    "no bias": ([BOUNDS], "cuda/epilogue.cuh", "if (@!adds_bias(call, fc)@true@) return;"),
    "one row zeroed in the combine": (
        [BOUNDS, SAME_BITS],
        "cuda/combine.cu",
        "if (@rows[i] < 0@rows[i] < 0 || token == 33@) continue;",
    ),
    "a partial stage skipped": (
        [BOUNDS, PROPERTIES + "the_layer"],
        "cuda/tiled_producer.cuh",
        ": kBytes * @p.weights.columns@p.weights.columns & -64@) - byte;",
    ),
    "a 32-bit offset of an expert's output": (
        [MEMORY + "combine_past_32_bit_offsets"],
        "cuda/combine.cu",
        "column * bytes_of(kType), @rows[i]@rows[i] % (1 << 21)@,",
    ),
    "a read past a row": (
        [MEMORY + "guard_pages"],
        "cuda/values.cuh",
        "values[i] = i < count ? view.load(i) : @0@count > 0 && view.load(i) == 0x1p99f@;",
    ),
    "last bits that depend on the kernel": (
        [SAME_BITS],
        "cuda/tiled_epilogue.cuh",
        "i % 2] * @scale@scale * (1 + 0x1p-12f)@);",
    ),
}
# The tests' marker for the device that a folder's, or a file's, faults act on.
CPU, GPU = "not cuda", "cuda"
MARKERS = {"cpu": [CPU], "ops": [CPU], "core": [CPU, GPU], "core/layer.h": [CPU], "cuda": [GPU]}


def planted_sources():
    texts = {"core/base.h": (ROOT / "cpp/core/base.h").read_text() + SWITCH}
    for number, (_, file, pattern) in enumerate(FAULTS.values(), 1):
        text = texts.get(file) or (ROOT / "cpp" / file).read_text()
        before, right, wrong, after = pattern.split("@")
        assert text.count(before + right + after) == 1, f"{file} has changed at {pattern}"
        chosen = f"(planted == {number} ? ({wrong}) : ({right}))"
        texts[file] = text.replace(before + right + after, before + chosen + after)
    return texts


def build(tvm_ffi, cuda):
    source = BUILD / "source"
    for folder in ("bindings", "cmake", "cpp"):
        shutil.copytree(ROOT / folder, source / folder, dirs_exist_ok=True)
    shutil.copy2(ROOT / "CMakeLists.txt", source)
    for file, text in planted_sources().items():
        (source / "cpp" / file).write_text(text)
    options = [
        f"-DTVM_FFI_ROOT={tvm_ffi}",
        f"-DMOEKERN_CUDA={cuda}",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O1",
    ]
    subprocess.run(["cmake", "-S", source, "-B", BUILD, "-GNinja", *options], check=True)
    subprocess.run(["cmake", "--build", BUILD], check=True)


def run_test(number, marker, test):
    """pytest's status, or minus a signal."""
    libraries = f"{BUILD / 'lib'}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-x", "--hypothesis-profile=unshrunk", "-m", marker, test],
        cwd=ROOT / "tests",
        env=os.environ | {"PLANTED_FAULT": str(number), "LD_LIBRARY_PATH": libraries},
        capture_output=True,
    )
    assert b"out of memory" not in result.stdout, "too many processes share the GPU"
    # After a segmentation fault, the handlers that print its trace sometimes abort.
    return -signal.SIGSEGV if b"Segmentation fault" in result.stderr else result.returncode


def count_missed(marker):
    cases = [
        (number, name, test)
        for number, (name, (tests, file, _)) in enumerate(FAULTS.items(), 1)
        if marker in MARKERS.get(file, MARKERS[file.split("/")[0]])
        for test in tests
    ]
    missed = 0
    with ThreadPoolExecutor(min(os.cpu_count(), 10)) as pool:
        clean = pool.map(lambda test: run_test(0, marker, test), {test for *_, test in cases})
        statuses = pool.map(lambda case: run_test(case[0], marker, case[2]), cases)
        for (_, name, test), status in zip(cases, statuses, strict=True):
            caught = status in (1, -signal.SIGSEGV)
            missed += not caught
            verdict = "caught" if caught else f"MISSED ({status})"
            print(f"{name}: {verdict} by {test} ({marker})", flush=True)
        if any(clean):
            sys.exit("the tests fail without any fault")
    return missed


if __name__ == "__main__":
    cuda = bool(mk.capabilities().cuda_devices)
    build(sys.argv[1], cuda)
    sys.exit(sum(map(count_missed, [CPU, GPU] if cuda else [CPU])))
