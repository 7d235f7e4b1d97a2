"""Moves small codes in and out of bytes, along the last axis."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Bytes = NDArray[Any]  # uint8, which NumPy's stubs lose in arithmetic


def as_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).view(np.uint8)


def unpack(stream: Bytes, bits: int) -> Bytes:
    """A code in each byte, from a stream with the lowest bits first."""
    if 8 % bits == 0:
        return merged(np.stack(_fields(stream, bits), axis=-1))
    single = np.unpackbits(
        stream, axis=-1, count=stream.shape[-1] * 8 // bits * bits, bitorder="little"
    )
    return np.packbits(split(single, bits), axis=-1, bitorder="little")[..., 0]


def unpack_planes(stream: Bytes, bits: int, run: int) -> Bytes:
    """Likewise, where each run of bytes holds its first codes in their lowest bits, and so on."""
    return merged(np.concatenate(_fields(split(stream, run), bits), axis=-1))


def pack(codes: Bytes, bits: int) -> Bytes:
    """The inverse of `unpack`, for a multiple of eight codes."""
    words: NDArray[Any] = np.ascontiguousarray(codes)
    while bits in (2, 4):  # each pair of bytes becomes one
        pairs = words.view("<u2")
        words, bits = (pairs | pairs >> 8 - bits).astype(np.uint8), 2 * bits
    if bits == 8:
        return words
    for size in (1, 2, 4):  # closes the gap between two halves of a word of twice this size
        words = words.view(f"<u{2 * size}")
        words = words & (1 << 8 * size) - 1 | words >> 8 * size << bits * size
    return merged(split(words.view(np.uint8), 8)[..., :bits])


def split(array: NDArray[Any], size: int) -> NDArray[Any]:
    return array.reshape(*array.shape[:-1], -1, size)


def merged(array: NDArray[Any]) -> NDArray[Any]:
    return array.reshape(*array.shape[:-2], -1)


def _fields(stream: Bytes, bits: int) -> list[NDArray[Any]]:
    return [stream >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
