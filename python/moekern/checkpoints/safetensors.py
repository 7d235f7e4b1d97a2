"""Checkpoints as transformers lays them out, and the folders that `moekern convert` writes."""

import collections
import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import families, saved
from .checkpoint import Checkpoint, StoredLayer, number_of
from .files import blame
from .folder import Folder
from .projection import Matrix, Projection
from .schemes import Parts, Scheme
from .tensors import Shards, TensorFile

# Not transformers' name, so that it refuses a converted folder and does not make up its experts.
CONVERTED_INDEX = "moekern.index.json"

FIRST = ("gate_up_proj", "gate_proj", "input_linear", "w13", "w1", "fc1")
SECOND = ("up_proj", "w3", "fc3")
DOWN = ("down_proj", "output_linear", "w2", "fc2")
# The last two are Step's and Granite's. Other families give dense layers those names too.
_LAYER_ENDS = ("experts", r"moe(?=\.\w+_proj)", r"block_sparse_moe(?=\.\w+put_linear)")
_EXPERT_TENSOR = re.compile(
    rf"(?P<layer>(?:.+\.)?(?:{'|'.join(_LAYER_ENDS)}))(?:\.(?P<expert>\d{{1,9}}))?"
    rf"\.(?P<role>{'|'.join((*FIRST, *SECOND, *DOWN))})(?:[._](?P<part>[\w.]+))?"
)

# For each expert, or for None if they are stacked, the full name of each part.
_Names = dict[int | None, dict[str, str]]


def find_index(folder: Folder) -> str | None:
    names = (CONVERTED_INDEX, "model.safetensors.index.json")
    return next((name for name in names if (folder.path / name).is_file()), None)


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Folder, name: str) -> None:
        self.folder = folder
        self.file_of, self.saved = _contents(folder, name)
        self._roles = _find_layers(self.file_of)
        super().__init__(folder.path / name, self._roles.keys() | self.saved.keys())

    @functools.cached_property
    def config(self) -> families.Config:
        return families.text_config(self.folder.json("config.json"))

    @functools.cached_property
    def scheme(self) -> Scheme:
        # Early GPTQ and AWQ checkpoints describe themselves in files of their own.
        for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
            if not self.config.get("quantization_config") and (own := self.folder.json(name)):
                return Scheme({"quant_method": method} | own)
        return Scheme(self.config.get("quantization_config") or {})

    def tensors(self) -> Shards:
        return Shards(self.folder, self.file_of)

    def names_outside(self, layers: Iterable[str]) -> list[str]:
        """Every tensor but the experts of these layers."""
        roles = (names for layer in layers for names in self._roles.get(layer, {}).values())
        inside = {name for names in roles for parts in names.values() for name in parts.values()}
        return [name for name in self.file_of if name not in inside]

    def is_plain(self, layer: str) -> bool:
        """Whether its experts are floating-point tensors, which transformers can load."""
        roles = self._roles.get(layer, {}).values()
        found = {part for names in roles for parts in names.values() for part in parts}
        return layer not in self.saved and found <= {"weight", "bias"}

    def _require_whole(self) -> None:
        super()._require_whole()
        with blame(self.path):
            for name in sorted({*self.file_of.values(), *self.saved.values()}):
                TensorFile(self.folder.file(name))

    def _stored(self, layer: str) -> StoredLayer:
        if layer in self.saved:
            return saved.read_experts(TensorFile(self.folder.file(self.saved[layer])))
        roles, tensors = self._roles[layer], self.tensors()
        order = [role for role in (*FIRST, *SECOND, *DOWN) if role in roles]
        stacked = [
            {part: tensors[name] for part, name in roles[role].get(None, {}).items()}
            for role in order
        ]
        transposed = self._is_transposed(stacked[0].get("weight"), stacked[-1].get("weight"))
        *fc1, fc2 = (
            self._stacked(f"{layer}.{role}", parts, transposed)
            if parts
            else self._one_by_one(f"{layer}.{role}", roles[role], tensors)
            for role, parts in zip(order, stacked, strict=True)
        )
        # A lone shard may hold only the first experts of a layer.
        expected = families.expert_count(self.config) if layer in self._main_stacks() else 0
        if fc2.count < expected:
            raise ValueError(f"{layer} has {fc2.count} of the {expected} experts in config.json")
        activation = functools.partial(families.activation_of, self.config, number_of(layer))
        return StoredLayer(fc1, fc2, activation, families.settings_of(self.config, order[0]))

    def _is_transposed(self, fc1: NDArray[Any] | None, fc2: NDArray[Any] | None) -> bool:
        if fc1 is None or fc2 is None or fc2.ndim != 3 or fc2.dtype.kind in "iu":
            return False
        # The shapes tell only where there is a gate.
        _, inner, hidden = fc2.shape
        return fc1.shape[1:] == (hidden, 2 * inner) or families.belongs(self.config, "ergo")

    def _stacked(self, name: str, parts: Parts, transposed: bool) -> Projection:
        parts = {p: a.swapaxes(1, 2) if transposed and a.ndim == 3 else a for p, a in parts.items()}
        largest, bias = max(parts.values(), key=np.ndim), parts.get("bias")
        if largest.ndim < 3:
            raise ValueError(f"{name} must be [E, N, K], got {list(largest.shape)}")

        def read(expert: int) -> Matrix:
            return self.scheme.read({p: a[expert] if a.ndim else a for p, a in parts.items()})

        with blame(name):
            in_place = isinstance(read(0), np.ndarray) and not transposed
        return Projection(name, len(largest), read, bias, parts["weight"] if in_place else None)

    def _one_by_one(self, name: str, names: _Names, tensors: Shards) -> Projection:
        experts = range(len(names))
        if (absent := next((e for e in experts if e not in names), None)) is not None:
            raise ValueError(f"{name} of expert {absent} is missing")

        def read(expert: int) -> Matrix:
            return self.scheme.read({part: tensors[n] for part, n in names[expert].items()})

        with blame(name):
            biased = any("bias" in parts for parts in names.values())
            bias = np.stack([tensors[names[e]["bias"]] for e in experts]) if biased else None
        return Projection(name, len(experts), read, bias)


def _contents(folder: Folder, name: str) -> tuple[dict[str, str], dict[str, str]]:
    """The file of each tensor, and that of each layer which moekern saved."""
    if not name.endswith(".json"):
        file = TensorFile(folder.file(name))
        if saved.METADATA_KEY in file.metadata:
            return {}, {"experts": name}
        return dict.fromkeys(file.names, name), {}
    index = folder.json(name)
    maps: Any = index.get("weight_map"), index.get("experts", {})
    for files in maps:
        if not (isinstance(files, dict) and all(isinstance(f, str) for f in files.values())):
            raise ValueError(f"{folder.path / name}: it has no weight_map from tensors to files")
    return maps  # type: ignore[no-any-return]


def _find_layers(names: Iterable[str]) -> dict[str, dict[str, _Names]]:
    layers: dict[str, dict[str, _Names]] = collections.defaultdict(dict)
    for name in names:
        if match := _EXPERT_TENSOR.fullmatch(name):
            expert = int(match["expert"]) if match["expert"] else None
            parts = layers[match["layer"]].setdefault(match["role"], {}).setdefault(expert, {})
            parts[match["part"] or "weight"] = name
    return {
        layer: roles
        for layer, roles in layers.items()
        if len(roles.keys() & DOWN) == 1 and len(roles) in (2, 3)
    }
