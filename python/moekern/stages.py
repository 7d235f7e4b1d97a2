"""The layer's stages, for engines that put their own work between them.

Chained, `sort`, `fc1`, `fc2` and `combine` give the bits of `fused_moe`. A shard's GEMMs apply its
`expert_map` themselves, so its routes are sorted as those of the whole layer.
"""

from typing import Any, NamedTuple

from . import frameworks, options
from ._core import ActivationType
from .experts import Experts
from .layer import layer_arguments
from .quantization import Codes
from .signatures import ACTIVATE, COMBINE, FC1, FC2, FUSED_MOE, SORT, Array

__all__ = ["Sorted", "activate", "combine", "fc1", "fc2", "sort"]


class Sorted(NamedTuple):
    """Routes by expert. Route `t * k + j` is slot j of token t.

    Attributes
    ----------
    ids : array
        int32 `[T, k]`: each route's expert, or -1 if it is skipped. The later stages take these.
    routes : array
        int32 `[T * k]`, ascending within each expert. The skipped ones come last.
    offsets : array
        int32 `[E + 1]`: where in `routes` each expert's begin, and then the skipped ones.
    """

    ids: Array
    routes: Array
    offsets: Array


def sort(
    topk_indices: Array,
    num_experts: int,
    *,
    expert_map: Array | None = None,
    expert_mask: Array | None = None,
    live_tokens: Array | None = None,
) -> Sorted:
    """Find the routes of each of this layer's experts.

    Parameters
    ----------
    topk_indices : array
        int32 `[T, k]`.
    num_experts : int
        Those in this layer.
    expert_map : array, optional
        int32 `[ids]`: each id's index among them, or -1.
    expert_mask : array, optional
        In place of a map, int32 `[ids]`: 1 for the ids that the layer holds, in order.
    live_tokens : array, optional
        One int32, on the device. Tokens from this one on are skipped.

    Returns
    -------
    Sorted
    """
    arrays = topk_indices, expert_map, expert_mask, live_tokens
    return Sorted(
        *frameworks.run(SORT, arrays, (options.integer("sort: num_experts", num_experts),))
    )


def fc1(
    x: Array | Codes,
    experts: Experts,
    topk_weights: Array,
    ids: Array,
    *,
    activation_quant: str | None = None,
    out: Array | None = None,
) -> Array:
    """Gather, multiply by FC1, add its bias and activate.

    Parameters
    ----------
    x, experts, topk_weights, activation_quant
        As for `fused_moe`. The weights are read only if the experts put them on the input.
    ids : array
        From `sort`.
    out : array, optional
        Receives the result, in any floating-point type.

    Returns
    -------
    Array
        float32 `[T, k, I]`, with zeros for the routes that are skipped.
    """
    arguments = layer_arguments(x, experts, topk_weights, ids, activation_quant, stage=FC1)
    return frameworks.run(FUSED_MOE, *arguments, () if out is None else (out, None))[0]


def _by_route(name: str, array: Array, ids: Array, *rest: int) -> Array:
    """From `[T, k, ...]` to `[T * k, ...]`, or to `[T * k, *rest]`."""
    if array is None:
        return None
    frameworks.of(array, name)
    if ids.ndim != 2 or tuple(array.shape[:2]) != tuple(ids.shape):
        raise ValueError(
            f"{name} must begin with [T, k] = {list(ids.shape)}, got {list(array.shape)}"
        )
    return array.reshape(ids.shape[0] * ids.shape[1], *array.shape[2:], *rest)


def fc2(
    h: Array,
    experts: Experts,
    ids: Array,
    *,
    dtype: Any = "bfloat16",
    activation_quant: str | None = None,
    topk_weights: Array | None = None,
    slots: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Multiply each route's row by FC2, and add its bias.

    Parameters
    ----------
    h : array
        Floating point `[T, k, I]`.
    experts, activation_quant
        As for `fused_moe`.
    ids : array
        From `sort`.
    dtype : dtype or str
        That of the layer's x, which sets the precision.
    topk_weights : array, optional
        `[T, k]`, to weight the rows, unless the experts put the weights on the input.
    slots : array, optional
        int32 `[T, k]`: the row of `out` for each route, all different. A route that is skipped,
        or whose slot is out of range, writes nothing.
    out : array, optional
        Floating point `[T * k, H]`. With `slots` it is required, and has any number of rows.

    Returns
    -------
    Array
        `out`, or `[T, k, H]` in `dtype`, with float32 for float16, and zeros for skipped routes.
    """
    frameworks.of(ids, "fc2: ids")
    if slots is not None and out is None:
        raise ValueError("fc2: slots need an out to write to")
    arguments = layer_arguments(
        _by_route("fc2: h", h, ids),
        experts,
        _by_route("fc2: topk_weights", topk_weights, ids, 1),
        _by_route("fc2: ids", ids, ids, 1),
        activation_quant,
        stage=FC2,
        dtype=options.dtype("fc2: dtype", dtype),
        slots=_by_route("fc2: slots", slots, ids),
    )
    rows: Array = frameworks.run(FUSED_MOE, *arguments, () if out is None else (out, None))[0]
    return rows.reshape(*ids.shape, rows.shape[1]) if out is None else out


def combine(
    rows: Array,
    topk_weights: Array | None,
    ids: Array,
    *,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """Add each token's rows, in the order of their slots.

    Parameters
    ----------
    rows : array
        Floating point `[T, k, H]`, contiguous.
    topk_weights : array or None
        `[T, k]`. None if the rows, or the experts' inputs, are already weighted.
    ids : array
        From `sort`. Rows with a negative id are not read.
    dtype : dtype or str, optional
        Of the result; by default that of `rows`.
    out : array, optional
        Receives the result, in place of `dtype`.

    Returns
    -------
    Array
        `[T, H]`.
    """
    frameworks.of(ids, "combine: ids")
    if dtype is not None and out is not None:
        raise ValueError("combine: give dtype or out, not both")
    name = "" if dtype is None else options.dtype("combine: dtype", dtype)
    arrays = _by_route("combine: rows", rows, ids), topk_weights, ids
    return frameworks.run(COMBINE, arrays, (name,), () if out is None else (out,))[0]


def activate(
    x: Array,
    activation: ActivationType,
    *,
    gate_layout: str | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    limit: float | None = None,
    out: Array | None = None,
) -> Array:
    """Apply an activation alone.

    Parameters
    ----------
    x : array
        Floating point `[rows, 2 * I]` if the activation is gated, otherwise `[rows, I]`.
    activation, gate_layout, alpha, beta, limit
        As for `Experts`, with one value of each.
    out : array, optional
        Receives the result, in any floating-point type.

    Returns
    -------
    Array
        `[rows, I]`, in x's dtype.
    """
    if not isinstance(activation, ActivationType):
        raise TypeError(f"activate: activation must be an ActivationType, got {activation!r}")
    framework = frameworks.of(x, "activate: x")
    values = (None if v is None else framework.floats(v, x, (1,)) for v in (alpha, beta, limit))
    attributes = int(activation), options.text("activate: gate_layout", gate_layout)
    return frameworks.run(ACTIVATE, (x, *values), attributes, () if out is None else (out,))[0]
