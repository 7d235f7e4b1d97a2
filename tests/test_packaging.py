"""Which CUDA plug-in the library picks, and what it says without one. Both are stand-ins here."""

import os
import shutil
import subprocess
import sys

import pytest

import moekern as mk
from moekern import _core

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

DRIVER = 'extern "C" int cuDriverGetVersion(int* v) { *v = %d; return 0; }'
# Its backend's first method, `devices`, names the plug-in.
PLUGIN = """
#include <stdexcept>
struct Backend { virtual void devices() const { throw std::runtime_error("took %s"); } } backend;
extern "C" const Backend* moekern_cuda_backend(const char*) { return &backend; }
"""
MISMATCHED = 'extern "C" const void* moekern_cuda_backend(const char*) { return nullptr; }'
# `_core` then finds its library already loaded.
PROBE = """
import ctypes, sys
for path in sys.argv[1:]:
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
import moekern
print(moekern.capabilities().cuda_error)
"""
WHEEL_12, WHEEL_13 = (f"moekern-cuda{major}=={mk.__version__}" for major in (12, 13))


def compile_library(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize(
    ("driver", "plugins", "expected"),
    [
        (13000, {12: "wheel", 13: "wheel"}, "took wheel 13"),
        (12040, {12: "wheel", 13: "wheel"}, "took wheel 12"),
        (14000, {12: "wheel"}, "took wheel 12"),
        (13000, {12: "wheel", 13: "source"}, "took source 13"),
        (13000, {12: "wheel", 13: "mismatched"}, "took wheel 12"),
        (
            12040,
            {},
            f"kernels are installed, and the driver runs CUDA 12; install {WHEEL_12}",
        ),
        (14000, {}, f"runs CUDA 14; install {WHEEL_13}"),
        (13000, {13: "mismatched"}, f"install moekern and {WHEEL_13} from one release"),
        (13000, {13: "broken"}, f"moekern_cuda_backend; install {WHEEL_13} again"),
        (12040, {13: "wheel"}, f"need CUDA 13; install {WHEEL_12}, or NVIDIA driver 580 or later"),
        (11080, {12: "wheel"}, "runs CUDA 11; install NVIDIA driver 525 or later"),
    ],
)
def test_the_driver_decides(tmp_path, driver, plugins, expected):
    own = tmp_path / "moekern/lib"
    own.mkdir(parents=True)
    library = shutil.copy(_core.library_path(), own)
    compile_library(DRIVER % driver, tmp_path / "libcuda.so.1")
    for major, kind in plugins.items():
        source = {"mismatched": MISMATCHED, "broken": ""}.get(kind, PLUGIN % f"{kind} {major}")
        folder = own if kind == "source" else tmp_path / f"moekern_cuda{major}/lib"
        compile_library(source, folder / f"libmoekern_cuda{major}.so")

    command = [sys.executable, "-c", PROBE, mk._runtime.TVM_FFI, library]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert expected in subprocess.check_output(command, env=environment, text=True)
