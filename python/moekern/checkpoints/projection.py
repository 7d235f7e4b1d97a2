"""Gathers stored matrices into the weights of a layer, one expert at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..pytree import map_arrays
from ..quantization import BITS, Codes, Quantized, dequantize, pack_codes, quantize
from .files import blame

# One expert's [N, K], with a row of scales for each row, or for each of FP8's whole blocks.
type Matrix = NDArray[Any] | Codes
type Weights = NDArray[Any] | Quantized
type Quantizer = Callable[[NDArray[Any]], Quantized]

BLOCK_ROWS = 128
_GROUP_SIZES = (128, 64, 32, 16)


@dataclass(frozen=True)
class Projection:
    """The gate, the up, both, or the down projection of every expert, still in its file."""

    name: str
    count: int
    read: Callable[[int], Matrix]
    bias: NDArray[Any] | None = None
    whole: Weights | None = None  # if the file has them as the kernels do

    @staticmethod
    def in_place(name: str, whole: Weights, bias: NDArray[Any] | None) -> "Projection":
        def read(expert: int) -> Matrix:
            one = select(whole, range(expert, expert + 1))
            return (dequantize(one) if isinstance(one, Quantized) else one)[0]  # type: ignore[no-any-return]

        return Projection(name, whole.shape[0], read, bias, whole)


def quantizer_for(format: str | None, group_size: int | None, symmetric: bool) -> Quantizer | None:
    if format is None:
        if group_size is not None or not symmetric:
            raise ValueError("group_size and symmetric cannot be used without a format")
        return None
    quantizer = functools.partial(
        quantize, format=format, group_size=group_size, symmetric=symmetric
    )
    quantizer(np.zeros((1, 1, 16), np.float32))  # refuses bad options before anything is read
    return quantizer


def select(arrays: Any, experts: range) -> Any:
    return map_arrays(lambda array: array[experts.start : experts.stop : experts.step], arrays)


def grouped(format: str, codes: NDArray[Any], columns: int, group: int, **cells: Any) -> Codes:
    """Codes whose `scales` and `zeros` are `[N, groups]`, for groups of any multiple of 16."""
    size = -1 if group >= columns else math.gcd(group, _GROUP_SIZES[0])
    if size != -1 and size not in _GROUP_SIZES:
        raise ValueError(f"its groups of {group} are no multiple of {_GROUP_SIZES[-1]}")
    expected = (len(codes), -(-columns // group))
    for name, array in cells.items():
        if array is not None and array.shape != expected:
            raise ValueError(f"its {name} must be {list(expected)}, got {list(array.shape)}")
        if array is not None and 0 < size < group:
            cells[name] = array.repeat(group // size, axis=1)[:, : -(-columns // size)]
    return Codes(format, codes, columns=columns, group_size=size, **cells)


def gather(
    parts: Sequence[Projection],
    experts: range,
    quantizer: Quantizer | None,
    cut: Callable[[Weights], Weights] = lambda weights: weights,
) -> Weights:
    """`[E, N, K]`, with the rows of `parts` one after the other, or what `cut` leaves of that."""
    if len(parts) == 1 and parts[0].whole is not None and quantizer is None:
        return cut(select(parts[0].whole, experts))
    result: Any = None
    centred = True
    for slot, expert in enumerate(experts):
        matrices = []
        for part in parts:
            with blame(f"{part.name} of expert {expert}"):
                matrices.append(_read(part, expert, expand=quantizer is not None))
        with blame(f"{' and '.join(part.name for part in parts)} of expert {expert}"):
            matrix = _join(matrices)
            centred = centred and _is_centred(matrix)
            one: Any = map_arrays(lambda array: array[None], matrix)
            if quantizer or isinstance(one, Codes):
                one = (quantizer or pack_codes)(one)
            one = cut(one)
            if result is None:
                result = map_arrays(lambda a: np.empty((len(experts), *a.shape[1:]), a.dtype), one)
            target = select(result, range(slot, slot + 1))
            require_alike([one, target], f"it differs from expert {experts[0]}")
            map_arrays(np.copyto, target, one)
    # GPTQ stores the zero points of symmetric weights too. The kernels are faster without them.
    return dataclasses.replace(result, zeros=None) if centred else result  # type: ignore[no-any-return]


def gather_bias(parts: Sequence[Projection], experts: range) -> NDArray[Any] | None:
    biases = [select(part.bias, experts) for part in parts if part.bias is not None]
    if 0 < len(biases) < len(parts):
        raise ValueError(f"only one of {' and '.join(part.name for part in parts)} has a bias")
    return np.concatenate(biases, axis=-1) if biases else None


def _read(part: Projection, expert: int, expand: bool) -> Matrix:
    matrix = part.read(expert)
    shape = (matrix.codes if isinstance(matrix, Codes) else matrix).shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"it must be a matrix, got {list(shape)}")
    return dequantize(matrix) if expand and isinstance(matrix, Codes) else matrix


def _join(matrices: Sequence[Any]) -> Matrix:
    if len(matrices) == 1:
        return matrices[0]  # type: ignore[no-any-return]
    require_alike(matrices, "gate and up must have one format and shape")
    # Global scales are scalars, and become one for each half of the rows.
    return map_arrays(lambda *a: np.concatenate(a) if a[0].ndim else np.stack(a), *matrices)  # type: ignore[no-any-return]


def _is_centred(matrix: Matrix) -> bool:
    if not isinstance(matrix, Codes) or matrix.zeros is None or matrix.zeros.dtype != np.uint8:
        return False
    return bool((matrix.zeros == 1 << BITS[matrix.format] - 1).all())


def require_alike(pair: Sequence[Any], rule: str) -> None:
    def summary(weights: Any) -> Any:
        if isinstance(weights, np.ndarray):
            return f"{weights.dtype}{list(weights.shape)}"
        children, static = weights._flatten()
        return *static, *(summary(child) if child is not None else None for child in children)

    first, second = map(summary, pair)
    if first != second:
        raise ValueError(f"{rule}, got {first} and {second}")
