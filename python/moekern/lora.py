"""Low-rank adapters: inside the layer, and as products of their own."""

from dataclasses import dataclass

from . import frameworks, options
from .pytree import Pytree
from .signatures import BGMV, Array


@dataclass(frozen=True, eq=False, repr=False)
class LoRA(Pytree):
    """Adapters for every expert of a layer. Each adds `b @ a` to a projection's weights.

    Any scaling belongs in `b`. Ranks go up to 128, and FC1's and FC2's may differ.

    Parameters
    ----------
    fc1_a : array
        `[adapters, E, R, H]`. With `2 * R` rows, the first are the gate's and the rest the up
        projection's, whatever the gate layout.
    fc1_b : array
        `[adapters, E, rows of FC1, R]`, in the order of FC1's rows.
    fc2_a : array
        `[adapters, E, R, I]`.
    fc2_b : array
        `[adapters, E, H, R]`.
    """

    STATIC = ()

    fc1_a: Array
    fc1_b: Array
    fc2_a: Array
    fc2_b: Array

    def __repr__(self) -> str:
        shapes = (list(getattr(array, "shape", ())) for array in self._flatten()[0])
        return f"LoRA({', '.join(map(str, shapes))})"

    def shard(
        self,
        *,
        tp: tuple[int, int] | None = None,
        ep: tuple[int, int] | None = None,
        gate_layout: str | None = None,
    ) -> "LoRA":
        """Copy out the adapters of one rank's part of the layer.

        Parameters
        ----------
        tp, ep : (rank, size), optional
            As given to `Experts.shard`.
        gate_layout : str, optional
            The layer's. `tp` needs it if the layer is gated.

        Returns
        -------
        LoRA
        """
        from .sharding.layer import shard_lora

        return shard_lora(self, tp, ep, gate_layout)


def bgmv_moe_shrink(x: Array, lora_a: Array, topk_indices: Array, lora_indices: Array) -> Array:
    """Multiply each route's input by the A of its token's adapter and its expert.

    Parameters
    ----------
    x : array
        `[T, inputs]`, or `[T, k, inputs]` with a row for each route.
    lora_a : array
        `[adapters, E, R, inputs]`.
    topk_indices, lora_indices : array
        int32 `[T, k]` and `[T]`. A route with either out of range gives zeros.

    Returns
    -------
    Array
        float32 `[T, k, R]`.
    """
    return frameworks.run(BGMV, (x, lora_a, None, topk_indices, lora_indices), ("float32",))[0]


def bgmv_moe_expand(
    x: Array,
    lora_b: Array,
    topk_indices: Array,
    lora_indices: Array,
    topk_weights: Array | None = None,
) -> Array:
    """Multiply what `bgmv_moe_shrink` gave by each route's B.

    Parameters
    ----------
    x : array
        `[T, k, R]`.
    lora_b : array
        `[adapters, E, outputs, R]`.
    topk_indices, lora_indices : array
        As for `bgmv_moe_shrink`.
    topk_weights : array, optional
        `[T, k]`, to add each token's routes.

    Returns
    -------
    Array
        float32 `[T, k, outputs]`, or with weights `[T, outputs]`.
    """
    return frameworks.run(
        BGMV, (x, lora_b, topk_weights, topk_indices, lora_indices), ("float32",)
    )[0]


def bgmv_moe(
    x: Array,
    lora_a: Array,
    lora_b: Array,
    topk_weights: Array,
    topk_indices: Array,
    lora_indices: Array,
) -> Array:
    """Return the weighted sum of what each token's adapter adds to one projection.

    Parameters
    ----------
    x, lora_a, lora_b, topk_weights, topk_indices, lora_indices : array
        As for `bgmv_moe_shrink` and `bgmv_moe_expand`.

    Returns
    -------
    Array
        `[T, outputs]`, in x's dtype.
    """
    shrunk = bgmv_moe_shrink(x, lora_a, topk_indices, lora_indices)
    frameworks.of(topk_weights, "bgmv_moe: topk_weights")
    arrays = shrunk, lora_b, topk_weights, topk_indices, lora_indices
    return frameworks.run(BGMV, arrays, (options.dtype("bgmv_moe: x.dtype", x.dtype),))[0]
