"""Cuts FC1's rows and FC2's columns out of NumPy weights. Every weight keeps its exact value."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..checkpoints import bits
from ..checkpoints.projection import BLOCK_ROWS, Weights
from ..pytree import map_arrays
from ..quantization import BITS, Codes, Quantized, dequantize, pack_codes
from .ranges import Channels

_PANEL_ROWS, _SLAB_COLUMNS, _SMALLEST_GROUP = 16, 64, 16


def cut_fc1(weights: Weights, channels: Channels, gate_layout: str | None) -> Weights:
    """Also serves its bias."""
    rows = channels.fc1_rows(gate_layout)
    if not isinstance(weights, Quantized):
        return weights.take(rows, axis=1)
    q = weights
    if BITS[q.format] == 8:
        codes = q.codes.take(rows, axis=1)
    else:  # a line has a word for each row, as a group has a cell
        count, panels, size = q.codes.shape
        lines = q.codes.view(np.uint32).reshape(count, panels, size // 64, _PANEL_ROWS)
        codes = _take_lanes(lines, rows // _PANEL_ROWS, rows % _PANEL_ROWS)
        codes = codes.view(np.uint8).reshape(*codes.shape[:2], size)

    height = _PANEL_ROWS if q.scales.shape[1] * _PANEL_ROWS >= q.rows else BLOCK_ROWS
    blocks = (channels.fc1_rows(gate_layout, r) // height for r in range(len(channels.shares)))
    keeps_blocks = height == BLOCK_ROWS and all(
        (block == block[::height].repeat(height)[: len(block)]).all() for block in blocks
    )

    def cut_cells(cells: NDArray[Any]) -> NDArray[Any]:
        if keeps_blocks:
            return cells.take(rows[::height] // height, axis=1)  # type: ignore[no-any-return]
        return _take_lanes(cells, rows // height, rows % _PANEL_ROWS)

    return replace(
        q,
        rows=len(rows),
        codes=codes,
        scales=cut_cells(q.scales),
        zeros=map_arrays(cut_cells, q.zeros),
        global_scale=_global_scale_of(q, rows),
    )


def cut_fc2(weights: Weights, channels: Channels) -> Weights:
    own = channels.own
    if not isinstance(weights, Quantized):
        return weights[..., own.start : own.stop].copy()
    q = weights
    group = _SMALLEST_GROUP
    while group * q.scales.shape[2] < q.columns:
        group *= 2
    # A group that a share cuts becomes smaller ones, which repeat its scale.
    common = math.gcd(*(share.start for share in channels.shares))
    within_groups = all(share[0] // group == share[-1] // group for share in channels.shares)
    groups = np.array(own[:: group if within_groups else math.gcd(group, common)]) // group

    def cut_cells(cells: NDArray[Any]) -> NDArray[Any]:
        is_factored, run = cells.dtype.kind == "i", 4 // cells.itemsize
        if is_factored and common % (run * group):
            cells = _multiplied_out(cells)
        return np.asarray(cells.take(groups, axis=2))

    return replace(
        q,
        columns=len(own),
        codes=cut_fc2(q.codes, channels) if BITS[q.format] == 8 else _packed_columns(q, own),
        scales=cut_cells(q.scales),
        zeros=map_arrays(cut_cells, q.zeros),
    )


def _take_lanes(source: NDArray[Any], panels: NDArray[Any], lanes: NDArray[Any]) -> NDArray[Any]:
    """From `[E, panels, n, 16]` to new panels of the given rows, padded with zeros."""
    count = -(-len(panels) // _PANEL_ROWS)
    result = np.zeros((len(source), count, *source.shape[2:]), source.dtype)
    targets = np.divmod(np.arange(len(panels)), _PANEL_ROWS)
    for new, old in zip(result, source, strict=True):
        new[targets[0], :, targets[1]] = old[panels, :, lanes]
    return result


def _global_scale_of(q: Quantized, rows: NDArray[Any]) -> NDArray[Any] | None:
    if q.global_scale is None or q.global_scale.ndim == 1:
        return q.global_scale
    halves = (rows >= q.rows // 2).astype(np.intp)
    if halves[0] != halves[-1] and 2 * halves.sum() != len(rows):
        raise ValueError(
            f"shard: fc1 has a global scale for each half of its {q.rows} rows, and tp would give "
            f"this rank rows {rows[0]} to {rows[-1]}, which hold unequal parts of the two"
        )
    chosen = halves[0] if len(rows) % 2 else halves[[0, -1]]
    return np.asarray(q.global_scale.take(chosen, axis=1))


def _multiplied_out(cells: NDArray[Any]) -> NDArray[Any]:
    """Factored cells as float32, which holds them exactly: they are the values of codes of 1."""
    result = np.empty(cells.shape, np.float32)
    _, panels, groups, _ = cells.shape
    ones = np.full((panels, _PANEL_ROWS, groups * _SMALLEST_GROUP), 129, np.uint8)
    for new, old in zip(result, cells, strict=True):
        values = dequantize(Codes("int8", ones, old.swapaxes(1, 2)))
        new[...] = values[..., ::_SMALLEST_GROUP].swapaxes(1, 2)
    return result


def _packed_columns(q: Quantized, columns: range) -> NDArray[Any]:
    width = BITS[q.format]
    slab_bytes = _PANEL_ROWS * _SLAB_COLUMNS * width // 8
    first, skipped = divmod(columns.start, _SLAB_COLUMNS)
    slabs: NDArray[Any] = q.codes[
        ..., first * slab_bytes : -(-columns.stop // _SLAB_COLUMNS) * slab_bytes
    ]
    if not skipped and (columns.stop % _SLAB_COLUMNS == 0 or columns.stop == q.columns):
        return slabs.copy()

    # The layout depends on the width alone, so as integers with a scale of 1 the ops can undo it
    # and do it again.
    count, panels, size = slabs.shape
    format, held = f"int{width}", size // slab_bytes * _SLAB_COLUMNS
    ones = np.ones((1, panels, 1, _PANEL_ROWS), np.float32)
    result = np.empty((count, panels, -(-len(columns) // _SLAB_COLUMNS) * slab_bytes), np.uint8)
    codes = np.zeros((1, q.rows, -(-len(columns) // 8) * 8), np.uint8)
    for new, old in zip(result, slabs, strict=True):
        one = Quantized(format, q.rows, held, old[None].copy(), ones, None, None, ones[0, 0, 0, :1])
        values = dequantize(one)[..., skipped : skipped + len(columns)]
        codes[..., : len(columns)] = values + 2 ** (width - 1)
        stream = bits.pack(codes, width)[..., : -(-len(columns) * width // 8)]
        scales = np.ones((1, q.rows, 1), np.float32)
        new[...] = pack_codes(Codes(format, stream, scales, columns=len(columns))).codes[0]
    return result
