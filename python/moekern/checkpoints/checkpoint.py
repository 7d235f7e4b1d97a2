"""What every kind of checkpoint offers: named layers, and a way to load each."""

import abc
import collections
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..experts import Experts
from ..interchange import converter_for
from ..pytree import map_arrays
from .files import blame
from .projection import Projection, Quantizer, gather, gather_bias, quantizer_for, select

type Settings = dict[str, Any]  # keywords of `Experts`

_NO_EXPERTS = "it has no experts under names that moekern knows"
_NUMBER = re.compile(r"(?:^|[./_])(?:layers?|blocks?|blk|h)[._](\d{1,9})(?=$|[./_])")


def number_of(layer: str) -> int | None:
    return int(match[1]) if (match := _NUMBER.search(layer)) else None


@dataclass(frozen=True)
class StoredLayer:
    fc1: Sequence[Projection]  # all of it, or the gate and the up projection
    fc2: Projection
    activation: Callable[[], Settings]  # with its parameters; not asked for if the caller knows
    settings: Settings  # the others. `gate_layout` is that of a fused FC1, or None if unknown


class Checkpoint(abc.ABC):
    """The MoE layers of a model's files. Get one from `open_checkpoint`.

    Attributes
    ----------
    path : pathlib.Path
        The file or the index.
    layers : list of str
        The names of the layers that have experts, in order.
    """

    def __init__(self, path: Path, layers: Iterable[str]) -> None:
        self.path = path
        self.layers = sorted(layers, key=lambda name: (_stack_of(name), number_of(name) or 0, name))

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path}: {len(self.layers)} layers of experts>"

    @abc.abstractmethod
    def _stored(self, layer: str) -> StoredLayer: ...

    def load(
        self,
        layer: int | str | None = None,
        *,
        framework: str = "numpy",
        experts: range | None = None,
        tp: tuple[int, int] | None = None,
        ep: tuple[int, int] | None = None,
        format: str | None = None,
        group_size: int | None = None,
        symmetric: bool = True,
        **settings: Any,
    ) -> Experts:
        """Load one layer, on the CPU.

        Parameters
        ----------
        layer : int or str, optional
            One of `layers`, or a number in the model's longest stack of them.
        framework : str
            "numpy", "torch" or "jax".
        experts : range, optional
            Read only these, which are then numbered from 0.
        tp, ep : (rank, size), optional
            Load only the shard that `Experts.shard` would give.
        format, group_size, symmetric
            Quantize while reading, as `quantize` does. By default the weights stay as stored.
        **settings
            Keywords of `Experts`, in place of the file's. With `activation`, no config is needed.

        Returns
        -------
        Experts
        """
        convert, quantizer = converter_for(framework), quantizer_for(format, group_size, symmetric)
        with blame(self.path):
            stored = self._stored(self._find(layer))
            experts = _checked_range(stored, experts)
            settings = _settings(stored, experts, settings)
            if tp is not None or ep is not None:
                shard = _read_shard(stored, experts, quantizer, settings, tp, ep)
                return map_arrays(convert, shard)
            fc1, fc2 = (gather(parts, experts, quantizer) for parts in (stored.fc1, [stored.fc2]))
            return map_arrays(convert, Experts(fc1, fc2, **settings))

    def _require_whole(self) -> None:
        """For a job that reads everything, so that it fails before it starts."""
        if not self.layers:
            raise ValueError(f"{self.path}: {_NO_EXPERTS}")

    def _main_stacks(self) -> list[str]:
        """Draft heads, vision towers and the like number their layers too, but have fewer."""
        sizes = collections.Counter(map(_stack_of, self.layers))
        most = max(sizes.values(), default=0)
        return [name for name in self.layers if sizes[_stack_of(name)] == most]

    def _find(self, layer: int | str | None) -> str:
        if not self.layers:
            raise ValueError(_NO_EXPERTS)
        if layer is None or isinstance(layer, str):
            matches = [name for name in self.layers if layer in (None, name)]
        else:
            matches = [n for n in self._main_stacks() if number_of(n) == operator.index(layer)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise ValueError(f"layer must name one of {listed(matches)}, got {layer!r}")
        raise ValueError(
            f"layer {layer!r} is dense or does not exist; experts are in {listed(self.layers)}"
        )


def _stack_of(layer: str) -> str:
    return _NUMBER.split(layer)[0]


def listed(names: Sequence[str]) -> str:
    quoted = [repr(name) for name in names]
    return ", ".join(quoted if len(quoted) <= 4 else (*quoted[:3], "...", quoted[-1]))


def _read_shard(
    stored: StoredLayer,
    experts: range,
    quantizer: Quantizer | None,
    settings: Settings,
    tp: tuple[int, int] | None,
    ep: tuple[int, int] | None,
) -> Experts:
    from ..sharding.layer import Cut
    from ..sharding.ranges import expert_range

    held = expert_range(len(experts), ep)
    # A rank without experts still needs their shapes and formats.
    read = experts[held.start : held.stop] or experts[:1]
    projections = stored.fc1, [stored.fc2]
    # Weights that take no memory, so that the layer is validated as a whole.
    shapes = ((len(experts), *gather(parts, read[:1], None).shape[1:]) for parts in projections)
    cut = Cut(Experts(*(np.broadcast_to(np.float32(0), s) for s in shapes), **settings), tp, ep)
    if tp is None:  # what can be used in place stays mapped
        weights = [gather(parts, read, quantizer) for parts in projections]
    else:
        cuts = zip(projections, (cut.fc1, cut.fc2), strict=True)
        weights = [gather(parts, read, quantizer, part_of) for parts, part_of in cuts]
    return cut.around(*(select(w, range(len(held))) for w in weights))


def _settings(stored: StoredLayer, experts: range, given: Settings) -> Settings:
    found = stored.settings | ({} if "activation" in given else stored.activation())
    if (limit := found.get("limit")) is not None and not np.all(np.asarray(limit, float) >= 0):
        raise ValueError(f"the activation's limit must not be negative or NaN, got {limit}")
    expert_map = found.pop("expert_map", None)
    if expert_map is not None and len(experts) != stored.fc2.count:
        raise ValueError("experts cannot be used with a saved shard, which has an expert_map")
    found = {k: select(v, experts) if hasattr(v, "shape") else v for k, v in found.items()}
    found["expert_map"] = expert_map
    if len(stored.fc1) == 2:
        found["gate_layout"] = "gate_up"
    elif not getattr((found | given)["activation"], "is_gated", False):
        found["gate_layout"] = None
    found["fc1_bias"] = gather_bias(stored.fc1, experts)
    found["fc2_bias"] = gather_bias([stored.fc2], experts)
    return found | given


def _checked_range(stored: StoredLayer, experts: range | None) -> range:
    counts = {part.name: part.count for part in (*stored.fc1, stored.fc2)}
    if set(counts.values()) != {count := stored.fc2.count}:
        raise ValueError(f"the projections must have the same number of experts, got {counts}")
    if experts is None:
        return range(count)
    if not (isinstance(experts, range) and 0 <= experts.start < experts.stop <= count and experts):
        raise ValueError(f"experts must be a range within the layer's {count}, got {experts!r}")
    return experts
