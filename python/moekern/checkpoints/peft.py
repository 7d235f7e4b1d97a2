"""One PEFT adapter's LoRA matrices for a layer of experts, read without PEFT."""

import math
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .checkpoint import listed, number_of
from .files import blame
from .folder import PICKLE_SUFFIXES, locate
from .safetensors import DOWN, FIRST, SECOND
from .tensors import TensorFile

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ROLES = (*FIRST, *SECOND, *DOWN)
_INSIDE_EXPERTS = re.compile(r"(?:base_model\.model\.)?(?P<layer>(?:.+?\.)??experts)\.(?P<rest>.+)")
_PER_EXPERT = re.compile(rf"(\d{{1,4}})\.({'|'.join(_ROLES)})\.lora_([AB])\.weight")
_FUSED = re.compile(r"((?:base_layer\.)*)lora_([AB])\.weight")

# Those that are read, then those that only say which tensors exist or how they were trained. Any
# other that is set, such as use_dora, may change what the tensors mean.
_OPTIONS = """peft_type peft_version r lora_alpha use_rslora rank_pattern alpha_pattern
    target_parameters init_lora_weights
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias
    trainable_token_indices ensure_weight_tying fan_in_fan_out lora_dropout eva_config
    qalora_group_size megatron_config megatron_core task_type inference_mode auto_mapping
    base_model_name_or_path revision runtime_config"""
# The others, such as PiSSA, subtract from the base weights.
_KEEPS_BASE_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class Delta:
    """`b[e] @ a[e]` is added to the weights of the experts from `first` on. `b` is scaled."""

    role: str
    first: int
    a: NDArray[Any]
    b: NDArray[Any]

    def transposed(self) -> "Delta":
        return Delta(self.role, self.first, self.b.swapaxes(1, 2), self.a.swapaxes(1, 2))


class Adapter:
    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        folder, name = locate(source, revision)
        name = _WEIGHTS if name in (None, _CONFIG) else str(name)
        if not (folder.path / name).exists() and (folder.path / "adapter_model.bin").exists():
            name = "adapter_model.bin"
        if name.lower().endswith(PICKLE_SUFFIXES):
            raise ValueError(f"{folder.path / name}: this is a pickle, which moekern never opens")
        config_path, self.config = folder.file(_CONFIG), folder.json(_CONFIG)
        with blame(config_path):
            _require_plain_lora(self.config)
        self.file = TensorFile(folder.file(name))
        self.layers: dict[str, dict[str, str]] = {}
        for full in self.file.names:
            if match := _INSIDE_EXPERTS.fullmatch(full):
                self.layers.setdefault(match["layer"], {})[match["rest"]] = full
        self.dtypes: set[np.dtype[Any]] = set()  # of what has been read

    @property
    def may_be_transposed(self) -> bool:
        """Before 0.19.1, PEFT often put A on the output's side of a fused parameter."""
        version = self.config.get("peft_version") or ""
        return [*map(int, re.findall(r"\d+", version))] < [0, 19, 1] or "0.19.1.dev" in version

    def find(self, layer: int | str) -> str | None:
        names = sorted(name for name in self.layers if layer in (name, number_of(name)))
        if len(names) > 1:
            raise ValueError(f"layer must name one of {listed(names)}, got {layer!r}")
        return names[0] if names else None

    def read(self, layer: str) -> tuple[list[Delta], bool]:
        """The deltas, and whether they are those of fused parameters."""
        modules: dict[tuple[int, str], dict[str, str]] = {}
        wrappers: dict[str, dict[str, str]] = {}
        for rest, full in self.layers[layer].items():
            if match := _PER_EXPERT.fullmatch(rest):
                modules.setdefault((int(match[1]), match[2]), {})[match[3]] = full
            elif match := _FUSED.fullmatch(rest):
                wrappers.setdefault(match[1], {})[match[2]] = full
            else:
                raise ValueError(f"moekern cannot apply {full}, which is no LoRA matrix it knows")
        if modules and wrappers:
            raise ValueError(f"{layer} has LoRA matrices both for each expert and for all at once")
        if modules:
            return [
                self._delta(f"{layer}.{expert}.{role}", role, expert, names)
                for (expert, role), names in modules.items()
            ], False

        # The tensors do not name their parameters. A module's first is wrapped innermost.
        targets = tuple(f".{target}" for target in self.config.get("target_parameters") or ())
        roles = [role for role in _ROLES if f".{layer}.{role}".endswith(targets)]
        if len(roles) != len(wrappers):
            raise ValueError(
                f"{layer} has LoRA matrices for {len(wrappers)} parameters, but the projections "
                f"among target_parameters are {roles}"
            )
        nested = (wrappers[prefix] for prefix in sorted(wrappers, reverse=True))
        return [
            self._delta(f"{layer}.{role}", role, None, names)
            for role, names in zip(roles, nested, strict=True)
        ], True

    def _delta(self, target: str, role: str, expert: int | None, names: dict[str, str]) -> Delta:
        if missing := {"A", "B"} - names.keys():
            raise ValueError(f"lora_{missing.pop()} of {target} is missing")
        a, b = self.file[names["A"]], self.file[names["B"]]
        rank = self._setting("r", "rank_pattern", target)
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"the rank of {target} must be a positive integer, got {rank!r}")
        count = max(len(a) // rank, 1) if expert is None and a.ndim else 1
        if (a.ndim, b.ndim) != (2, 2) or not len(a) == b.shape[1] == count * rank:
            raise ValueError(
                f"the matrices of {target} do not have the config's rank of {rank}, got "
                f"{list(a.shape)} and {list(b.shape)}"
            )
        if not {a.dtype.name, b.dtype.name} <= {"bfloat16", "float16", "float32"}:
            raise ValueError(
                f"{target} must be bfloat16, float16 or float32, got {a.dtype} and {b.dtype}"
            )
        self.dtypes |= {a.dtype, b.dtype}
        alpha = self._setting("lora_alpha", "alpha_pattern", target)
        scaling = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        # A's rows go expert by expert, but B's columns rank by rank.
        b = b.reshape(-1, rank, count).transpose(2, 0, 1).astype(np.float32) * np.float32(scaling)
        return Delta(role, expert or 0, a.reshape(count, rank, -1), b)

    def _setting(self, name: str, patterns: str, target: str) -> Any:
        """A pattern is a regular expression for the last parts of a target's name."""
        for pattern, value in (self.config.get(patterns) or {}).items():
            with blame(f"{patterns} {pattern!r}", re.error):
                if re.search(rf"(?:^|\.)(?:{pattern})$", target):
                    return value
        return self.config[name]


def _require_plain_lora(config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise ValueError(f"peft_type must be 'LORA', got {config.get('peft_type')!r}")
    if unknown := sorted(k for k, value in config.items() if value and k not in _OPTIONS.split()):
        raise ValueError(f"moekern cannot apply an adapter with {' and '.join(unknown)}")
    if (start := config.get("init_lora_weights", True)) not in _KEEPS_BASE_WEIGHTS:
        raise ValueError(
            f"init_lora_weights={start!r} changes the base weights; have PEFT save it as plain LoRA"
        )
