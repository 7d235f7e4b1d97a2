"""CuPy. Its arrays go by address, since exporting them through DLPack loses the current stream."""

import re
from collections.abc import Sequence
from typing import Any

import cupy
from numpy.typing import NDArray

from .. import _core
from ..signatures import Array, Arrays, Attributes, Op
from .eager import Eager
from .numpy import dtype_name

NAME = "CuPy"
ARRAY_TYPES: tuple[type, ...] = (cupy.ndarray,)


def describe(array: Array) -> _core.Tensor:
    memory = array.data
    return _core.Tensor(
        dtype_name(array.dtype), array.shape, memory.device_id, memory.ptr, array.strides
    )


def _call(name: str, arguments: Sequence[Any]) -> Any:
    device = cupy.cuda.runtime.getDevice()
    return _core.call(name, [*arguments], device, cupy.cuda.get_current_stream(device).ptr)


_EAGER = Eager(
    call=_call,
    convert=lambda arrays: [None if array is None else describe(array) for array in arrays],
    describe=describe,
    empty=lambda _, shape, dtype: cupy.empty(shape, dtype),
)


def run(op: Op, arrays: Any, attributes: Attributes, given: Arrays) -> Arrays:
    with arrays[0].device:
        return _EAGER.run(op, arrays, attributes, given)


def is_compiling() -> bool:
    return False


def floats(value: Any, like: Array, shape: Sequence[int]) -> Array:
    with like.device:
        return cupy.broadcast_to(cupy.asarray(value).astype("float32"), shape)


def to_device(array: Array, device: Any) -> Array:
    if device == "cpu":
        return array.get()
    match = re.fullmatch(r"cuda(?::(\d+))?", str(device))
    if not match:
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", got {device!r}')
    with cupy.cuda.Device(None if match[1] is None else int(match[1])):
        return cupy.asarray(array)


def to_numpy(array: Array) -> NDArray[Any]:
    return array.get()  # type: ignore[no-any-return]
