"""What the bytes of each format mean."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..frameworks import to_numpy
from ..quantization import Quantized
from ..signatures import Array

type Floats = NDArray[np.float64]

_E4M3, _E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
_MINIFLOATS: dict[str, Any] = {
    "fp8": _E4M3,
    "mxfp8": _E4M3,
    "mxfp6": ml_dtypes.float6_e2m3fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "nvfp4": ml_dtypes.float4_e2m1fn,
}


def floats(array: Array) -> Floats:
    return to_numpy(array).astype(np.float64)


def _unpack_field(slabs: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """From `[panel, slab, bytes]` to `[row, column]`."""
    panels, count, _ = slabs.shape
    if bits == 1:  # two lines share their bytes, a nibble each
        lines = slabs.reshape(panels, count, 2, 64)
        slabs = np.stack([lines & 15, lines >> 4], axis=3)
    # Axes: panel, slab, block, line, row, and a word's bytes by (k & 1, k >> 3 & 1).
    words = slabs.reshape(panels, count, -1, 4, 16, 2, 2).transpose(0, 4, 1, 2, 6, 3, 5).copy()
    shifts = range(0, min(8, 4 * bits), bits)
    planes = np.stack([words >> shift & (1 << bits) - 1 for shift in shifts], axis=4)
    return planes.reshape(panels * 16, count * 64).astype(np.uint8)


def _codes(q: Quantized, expert: int, bits: int) -> NDArray[np.uint8]:
    data = to_numpy(q.codes[expert]).view(np.uint8)
    if bits == 8:
        return data
    slabs = data.reshape(len(data), -1, 128 * bits)
    codes: NDArray[Any]
    if (low := bits - 4) > 0:
        codes = _unpack_field(slabs[..., :512], 4) << low | _unpack_field(slabs[..., 512:], low)
    else:
        codes = _unpack_field(slabs, bits)
    return codes[: q.rows, : q.columns].astype(np.uint8)


def _factored(panels: NDArray[Any]) -> Floats:
    half = 4 * panels.itemsize
    runs = panels.view(f"u{panels.itemsize}").reshape(len(panels), -1, 16 // half, 16)
    pieces = (runs >> half).astype(np.uint16) << np.arange(0, 16, half, dtype=np.uint16)[:, None]
    factors = pieces.sum(axis=2, dtype=np.uint16, keepdims=True).view(np.float16)
    multipliers = (runs & (1 << half) - 1).astype(np.int8)
    return np.reshape(factors.astype(np.float64) * multipliers, panels.shape)


def _per_weight(q: Quantized, panels: NDArray[Any]) -> Floats:
    """From `[panel, group, 16]` to `[row, column]`."""
    if panels.dtype.kind == "i":
        panels = _factored(panels)
    if len(panels) * 16 < q.rows:  # FP8 blocks
        panels = panels.repeat(8, axis=0)
    groups = panels.shape[1]
    size = next(1 << shift for shift in range(4, 31) if groups << shift >= q.columns)
    rows = panels.astype(np.float64).transpose(0, 2, 1).reshape(-1, groups)[: q.rows]
    return rows.repeat(size, axis=1)[:, : q.columns]


def matrix(weights: Array | Quantized, expert: int) -> Floats:
    """One expert's `[N, K]`."""
    if not isinstance(weights, Quantized):
        return floats(weights[expert])
    q, scales = weights, to_numpy(weights.scales[expert])
    if scales.dtype == np.uint8:
        scales = scales.view(_E4M3 if q.format == "nvfp4" else _E8M0)
    scale = _per_weight(q, scales)
    if element := _MINIFLOATS.get(q.format):
        bits = ml_dtypes.finfo(element).bits
        levels = np.arange(1 << bits, dtype=np.uint8).view(element).astype(np.float64)
        values = levels.take(_codes(q, expert, bits)) * scale
    else:
        bits = int(q.format.removeprefix("int"))
        codes = _codes(q, expert, bits).astype(np.float64)
        if q.zeros is None:
            values = (codes - 2 ** (bits - 1)) * scale
        elif (zeros := to_numpy(q.zeros[expert])).dtype == np.uint8:
            values = (codes - _per_weight(q, zeros)) * scale
        else:
            values = codes * scale + _per_weight(q, zeros)
    if q.global_scale is not None:
        factors = floats(q.global_scale)[expert].reshape(-1)
        values *= np.repeat(factors, q.rows // len(factors))[:, None]
    return np.asarray(values)


def dequantize(q: Quantized) -> Floats:
    """Return the values that `q` stands for.

    Parameters
    ----------
    q : Quantized

    Returns
    -------
    Floats
        `[E, N, K]`.
    """
    return np.array([matrix(q, expert) for expert in range(q.shape[0])]).reshape(q.shape)


def _nearest(values: Floats, element: Any) -> Floats:
    if element is None:
        return np.clip(np.rint(values), -128, 127)
    largest = float(ml_dtypes.finfo(element).max)
    return np.clip(values, -largest, largest).astype(element).astype(np.float64)


def round_rows(
    rows: Floats,
    format: str,
    static_scale: float | None = None,
    tilt: tuple[float, float] = (1, 1),
) -> Floats:
    """What `activation_quant` makes of a GEMM's input.

    `tilt` multiplies NVFP4's scales and the values just before they are rounded, to decide ties.
    """
    element, group = _MINIFLOATS.get(format), {"fp8": 128, "nvfp4": 16}.get(format, 32)
    blocks = np.pad(rows, [(0, 0), (0, -rows.shape[1] % group)]).reshape(len(rows), -1, group)
    largest = 127 if element is None else float(ml_dtypes.finfo(element).max)
    scale = np.maximum(np.abs(blocks).max(axis=2, keepdims=True) / largest, 2.0**-126)
    if format == "nvfp4":
        outer = static_scale or scale.max(axis=1, keepdims=True) / 448
        scale = _nearest(tilt[0] * scale / outer, _E4M3) * outer
    elif format.startswith("mx"):
        scale = 2 ** np.ceil(np.log2(scale))
    elif static_scale:
        scale = np.full_like(scale, static_scale)
    rounded = _nearest(tilt[1] * blocks / np.where(scale == 0, np.inf, scale), element) * scale
    return np.asarray(rounded.reshape(len(rows), -1)[:, : rows.shape[1]])
