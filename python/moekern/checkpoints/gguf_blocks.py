"""GGUF's blocks as moekern's codes and scales. Every value is kept exactly."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..quantization import BITS, Codes
from .bits import Bytes, as_bytes, merged, pack, split, unpack, unpack_planes

# From `[row, block, byte]`: a code in each byte, the scales and any offsets, as `[row, block, n]`.
_Unpacked = tuple[Bytes, NDArray[Any], NDArray[Any] | None]


def _half(blocks: Bytes, at: int) -> NDArray[np.float16]:
    return as_bytes(blocks[..., at : at + 2]).view("<f2")


def _factored(factor: NDArray[Any], multipliers: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Each cell gets its multiplier, and above that its share of the factor's bits."""
    half = 4 * np.dtype(dtype).itemsize
    shifts = (np.arange(multipliers.shape[-1]) * half % 16).astype(np.uint16)
    return (factor.view(np.uint16) >> shifts << half | multipliers).astype(dtype)


def _small_blocks(fifth_bit: bool, offset: bool) -> Callable[[Bytes], _Unpacked]:
    def read(blocks: Bytes) -> _Unpacked:
        codes = unpack_planes(blocks[..., -16:], 4, 16)
        if fifth_bit:
            codes |= unpack(blocks[..., -20:-16], 1) << 4
        return codes, _half(blocks, 0), _half(blocks, 2) if offset else None

    return read


def _q8_0(blocks: Bytes) -> _Unpacked:
    return blocks[..., 2:] ^ 128, _half(blocks, 0), None


def _mxfp4(blocks: Bytes) -> _Unpacked:
    return unpack_planes(blocks[..., 1:], 4, 16), blocks[..., :1], None


def _q2_k(blocks: Bytes) -> _Unpacked:
    scales = _factored(_half(blocks, 80), blocks[..., :16] & 15, "int8")
    offsets = _factored(-_half(blocks, 82), blocks[..., :16] >> 4, "int8")
    return unpack_planes(blocks[..., 16:80], 2, 32), scales, offsets


def _q3_k(blocks: Bytes) -> _Unpacked:
    """As four bits, since moekern has no three."""
    codes = unpack_planes(blocks[..., 32:96], 2, 32) | unpack_planes(blocks[..., :32], 1, 32) << 2
    low, high = unpack_planes(blocks[..., 96:104], 4, 8), unpack_planes(blocks[..., 104:108], 2, 4)
    return codes + 4, _factored(_half(blocks, 108), (low | high << 4) - 32, "int16"), None


def _q4_k(blocks: Bytes) -> _Unpacked:
    def six_bits(at: int, factor: NDArray[Any], nibbles: NDArray[Any]) -> NDArray[Any]:
        first = blocks[..., at : at + 4]
        multipliers = np.concatenate([first & 63, nibbles | first >> 6 << 4], axis=-1)
        return _factored(factor, multipliers, "int16")

    scales = six_bits(4, _half(blocks, 0), blocks[..., 12:16] & 15)
    offsets = six_bits(8, -_half(blocks, 2), blocks[..., 12:16] >> 4)
    return unpack_planes(blocks[..., -128:], 4, 32), scales, offsets


def _q5_k(blocks: Bytes) -> _Unpacked:
    codes, scales, offsets = _q4_k(blocks)
    return codes | unpack_planes(blocks[..., 16:48], 1, 32) << 4, scales, offsets


def _q6_k(blocks: Bytes) -> _Unpacked:
    low, high = unpack_planes(blocks[..., :128], 4, 64), unpack_planes(blocks[..., 128:192], 2, 32)
    return low | high << 4, _factored(_half(blocks, 208), blocks[..., 192:208], "int16"), None


TYPES: dict[str, tuple[str, Callable[[Bytes], _Unpacked]]] = {
    "Q4_0": ("int4", _small_blocks(fifth_bit=False, offset=False)),
    "Q4_1": ("int4", _small_blocks(fifth_bit=False, offset=True)),
    "Q5_0": ("int5", _small_blocks(fifth_bit=True, offset=False)),
    "Q5_1": ("int5", _small_blocks(fifth_bit=True, offset=True)),
    "Q8_0": ("int8", _q8_0),
    "MXFP4": ("mxfp4", _mxfp4),
    "Q2_K": ("int2", _q2_k),
    "Q3_K": ("int4", _q3_k),
    "Q4_K": ("int4", _q4_k),
    "Q5_K": ("int5", _q5_k),
    "Q6_K": ("int6", _q6_k),
}


def read_blocks(kind: str, rows: Bytes, block_bytes: int, factor: NDArray[Any] | None) -> Codes:
    format, read = TYPES[kind]
    codes, scales, offsets = read(split(rows, block_bytes))
    return Codes(
        format,
        pack(merged(codes), BITS[format]),
        merged(scales),
        zeros=None if offsets is None else merged(offsets),
        global_scale=factor,
    )
