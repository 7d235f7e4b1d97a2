"""NumPy, with ml_dtypes for bfloat16 and FP8."""

import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (registers the names of its dtypes)
import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..signatures import Array, Arrays, Attributes, Op
from .eager import Eager

NAME = "NumPy"
ARRAY_TYPES: tuple[type, ...] = (np.ndarray,)

dtype_name = functools.cache(str)  # NumPy builds the name anew each time, in Python


def describe(array: Array) -> _core.Tensor:
    return _core.Tensor(
        dtype_name(array.dtype), array.shape, None, array.ctypes.data, array.strides
    )


_EAGER = Eager(
    call=lambda name, arguments: _core.call(name, [*arguments]),
    convert=lambda arrays: [None if array is None else describe(array) for array in arrays],
    describe=describe,
    empty=lambda _, shape, dtype: np.empty(shape, dtype),
)


def run(op: Op, arrays: Arrays, attributes: Attributes, given: Arrays) -> Arrays:
    for name, array in zip((*op.outputs, "workspace"), given, strict=False):
        if array is not None and not (array.flags.writeable and array.flags.aligned):
            raise ValueError(f"{op.name}: {name} must be writable and aligned to its elements")
    # DLPack counts strides in elements, so it cannot describe a field of a packed record.
    arrays = [a if a is None or a.flags.aligned else a.copy() for a in arrays]
    return _EAGER.run(op, arrays, attributes, given)


def is_compiling() -> bool:
    return False


def floats(value: Any, like: Array, shape: Sequence[int]) -> Array:
    return np.full(shape, value, np.float32)


def to_device(array: Array, device: Any) -> Array:
    if device == "cpu":
        return array
    from . import cupy

    return cupy.to_device(array, device)


def to_numpy(array: Array) -> NDArray[Any]:
    return np.asarray(array)
