"""Loads TVM-FFI's library, which ours links to.

Importing the `tvm_ffi` package would also import torch and initialise CUDA, which takes seconds
and breaks CUDA in forked children.
"""

import ctypes
import importlib.util
import os

_package = importlib.util.find_spec("tvm_ffi")
if _package is None or _package.origin is None:
    raise ImportError("moekern needs the apache-tvm-ffi package")
TVM_FFI = os.path.join(os.path.dirname(_package.origin), "lib", "libtvm_ffi.so")
ctypes.CDLL(TVM_FFI, ctypes.RTLD_GLOBAL)
