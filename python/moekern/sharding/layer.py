"""Makes the shards of a layer and of its adapters, and lays shards end to end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import frameworks
from ..checkpoints.projection import Weights, require_alike, select
from ..experts import Experts
from ..frameworks import to_numpy
from ..interchange import converter_for
from ..lora import LoRA
from ..pytree import map_arrays
from ..quantization import data_of
from ..signatures import LORA, PER_EXPERT, Array
from .ranges import Channels, Place, expert_range
from .weights import cut_fc1, cut_fc2

_GATE_LAYOUTS = (None, "gate_up", "up_gate", "interleaved")


class Cut:
    """One rank's part of a layer. It reads only the shapes of the layer's weights."""

    def __init__(self, layer: Experts, tp: Place | None, ep: Place | None) -> None:
        count, _, inner = layer.fc2.shape
        self._layer, self._maps_ids = layer, ep is not None
        self._held, self._channels = expert_range(count, ep), Channels.of(inner, tp)

    def fc1(self, weights: Weights) -> Weights:
        return cut_fc1(weights, self._channels, self._layer.gate_layout)

    def fc2(self, weights: Weights) -> Weights:
        return cut_fc2(weights, self._channels)

    def on_host(self, arrays: Any) -> Any:
        """Those of this rank's experts."""
        return map_arrays(to_numpy, select(arrays, self._held))

    def around(self, fc1: Weights, fc2: Weights) -> Experts:
        """The shard with these weights, which are already cut."""
        names = ("fc1_bias", "fc2_bias", *PER_EXPERT)
        rest = {name: self.on_host(getattr(self._layer, name)) for name in names}
        rest["fc1_bias"] = map_arrays(self.fc1, rest["fc1_bias"])
        # Zeros and not None, so that every rank's shard has the same structure.
        once = np.zeros_like if self._channels.rank else np.copy
        rest["fc2_bias"] = map_arrays(once, rest["fc2_bias"])
        return replace(self._layer, fc1=fc1, fc2=fc2, expert_map=self._expert_map(), **rest)

    def _expert_map(self) -> NDArray[Any] | None:
        before: NDArray[Any] | None = map_arrays(to_numpy, self._layer.expert_map)
        if not self._maps_ids:
            return before
        index = np.arange(self._layer.fc2.shape[0], dtype=np.int32) if before is None else before
        is_held = (self._held.start <= index) & (index < self._held.stop)
        return np.where(is_held, index - self._held.start, np.int32(-1))


def shard_experts(layer: Experts, tp: Place | None, ep: Place | None) -> Experts:
    cut = Cut(layer, tp, ep)
    shard = cut.around(cut.fc1(cut.on_host(layer.fc1)), cut.fc2(cut.on_host(layer.fc2)))
    return _beside(shard, data_of(layer.fc2))


def shard_lora(lora: LoRA, tp: Place | None, ep: Place | None, gate_layout: str | None) -> LoRA:
    arrays = lora._flatten()[0]
    frameworks.common(LORA, arrays)
    if any(array.ndim != 4 or array.shape[1] != lora.fc1_a.shape[1] for array in arrays):
        raise ValueError(f"shard: a LoRA's arrays must all be [adapters, E, _, _], got {lora}")
    held, inner = expert_range(lora.fc1_a.shape[1], ep), lora.fc2_a.shape[3]
    fc1_a, fc1_b, fc2_a, fc2_b = (to_numpy(a[:, held.start : held.stop]) for a in arrays)
    if tp is not None or gate_layout is not None:
        rows = fc1_b.shape[2]
        if gate_layout not in _GATE_LAYOUTS or rows != (2 * inner if gate_layout else inner):
            raise ValueError(
                f"shard: gate_layout must be that of the layer, whose FC1 has {rows} rows for "
                f"I={inner}, got {gate_layout!r}"
            )
        channels = Channels.of(inner, tp)
        fc1_b = fc1_b.take(channels.fc1_rows(gate_layout), axis=2)
        fc2_a = fc2_a.take(channels.own, axis=3)
    return _beside(LoRA(*map(np.array, (fc1_a, fc1_b, fc2_a, fc2_b))), lora.fc1_a)


def concatenate(shards: Sequence[Experts]) -> Experts:
    """Lay shards end to end, for `jax.shard_map` to split along the first axis of every array.

    Parameters
    ----------
    shards : sequence of Experts
        One for each device, with equal shares of I. Those with fewer experts are padded.

    Returns
    -------
    Experts
        Of NumPy arrays. Only its parts are layers.
    """
    if not (len(shards) and all(isinstance(shard, Experts) for shard in shards)):
        raise TypeError("concatenate: shards must be one or more Experts")
    most = max(shard.fc2.shape[0] for shard in shards)

    def pad(array: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([array, np.zeros((most - len(array), *array.shape[1:]), array.dtype)])

    padded = []
    for rank, shard in enumerate(map_arrays(to_numpy, shard) for shard in shards):
        if shard.fc2.shape[0] < most:
            bare = map_arrays(pad, replace(shard, expert_map=None))
            shard = replace(bare, expert_map=shard.expert_map)
        padded.append(shard)
        require_alike([padded[0], shard], f"concatenate: shards 0 and {rank} must have one shape")
    return map_arrays(lambda *arrays: np.concatenate(arrays), *padded)


def _beside[Tree](tree: Tree, like: Array) -> Tree:
    """From NumPy to the framework and the device of `like`."""
    framework = frameworks.of(like)
    if framework.NAME == "NumPy":
        return tree
    if framework.NAME == "CuPy":
        return map_arrays(lambda a: framework.to_device(a, f"cuda:{like.device.id}"), tree)
    convert = converter_for(framework.NAME.lower())
    return map_arrays(lambda array: framework.to_device(convert(array), like.device), tree)
