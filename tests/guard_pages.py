"""Memory of whole pages, between addresses that fault."""

import ctypes
import functools
import mmap
import types
from ctypes import byref, c_int, c_size_t, c_uint64

import numpy as np

_LIBC = ctypes.CDLL(None, use_errno=True)


def on_cpu(size):
    guard, inside = 16 * mmap.PAGESIZE, size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * guard), np.uint8)
    for offset in (0, guard + inside):
        assert _LIBC.mprotect(c_size_t(memory.ctypes.data + offset), c_size_t(guard), 0) == 0
    return memory[guard : guard + inside]


def on_gpu(size, key):
    """Mapping is slow, so each `key` gets the same memory again."""
    page = 2 << 20
    return _mapped(max(size + -size % page, page), key)


@functools.cache
def _mapped(size, key):
    import torch

    def call(name, *arguments):
        assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name

    pinned, on_device, read_write, none = 1, 1, 3, c_uint64(0)
    location = on_device, torch.cuda.current_device()
    reserved, handle = c_uint64(), c_uint64()
    call("cuMemAddressReserve", byref(reserved), c_size_t(3 * size), none, none, none)
    call("cuMemCreate", byref(handle), c_size_t(size), (c_int * 8)(pinned, 0, *location), none)
    middle = c_uint64(reserved.value + size)
    call("cuMemMap", middle, c_size_t(size), none, handle, none)
    call("cuMemSetAccess", middle, c_size_t(size), (c_int * 3)(*location, read_write), c_size_t(1))
    interface = {"shape": (size,), "typestr": "|u1", "data": (middle.value, False), "version": 3}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
