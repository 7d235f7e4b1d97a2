"""The library as a TVM-FFI module, for the frameworks that have their own bridge to it."""

import tvm_ffi

from .. import _core

LIBRARY = tvm_ffi.load_module(_core.library_path())
