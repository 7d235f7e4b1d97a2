"""Replaces the parameters of experts modules with weights that moekern holds."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import quantization
from ..experts import Experts
from ..layer import fused_moe
from ..offload import SplitExperts, budget_bytes
from ..pytree import map_arrays
from .backend import NAME, dense_experts, is_dense, parameter_names


def _as_integers(array: Tensor) -> Tensor:
    return array.view(getattr(torch, f"int{8 * array.itemsize}"))


class Packed(nn.Module):
    """Follows its model to any device. As integers, its arrays count as memory but escape casts."""

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self._keep(experts)

    def _keep(self, experts: Experts) -> None:
        self.experts = experts
        arrays: list[Tensor] = []
        map_arrays(arrays.append, experts)
        for index, array in enumerate(arrays):
            self.register_buffer(f"array_{index}", _as_integers(array), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Packed":
        self._keep(map_arrays(lambda a: fn(_as_integers(a)).view(a.dtype), self.experts))
        return self

    def extra_repr(self) -> str:
        return repr(self.experts)

    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return fused_moe(x, self.experts, weights, ids)  # type: ignore[no-any-return]


class Split(nn.Module):
    def __init__(self, experts: SplitExperts) -> None:
        super().__init__()
        self.experts = experts

    def extra_repr(self) -> str:
        return repr(self.experts)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return self.experts(x, weights, ids)


def _refuse_saving(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    raise RuntimeError(
        f"{prefix[:-1]} has experts that moekern holds, which a state dict would leave out; "
        "keep the original checkpoint, or write one with `moekern convert`"
    )


def hold(module: Any, holder: Packed | Split) -> None:
    if not hasattr(module, NAME):
        module.register_state_dict_pre_hook(_refuse_saving)
        for name in parameter_names(module):
            delattr(module, name)
    setattr(module, NAME, holder)


def _current_experts(module: Any) -> Experts:
    if not hasattr(module, NAME):
        if hasattr(module.down_proj, "device_mesh"):
            raise ValueError("experts that are spread over processes must stay parameters")
        return map_arrays(Tensor.detach, dense_experts(module))
    held = module.moekern.experts
    return held.experts if isinstance(held, SplitExperts) else held


def _require_any(model: Any, modules: list[Any], kind: str) -> None:
    if not modules:
        raise ValueError(
            f"{type(model).__name__} has no {kind} that use transformers' experts interface"
        )


def _replace(model: Any, modules: list[Any], holders: Sequence[Packed | Split]) -> None:
    """Takes finished holders, so that all that can fail has, before any weights are given up."""
    model.set_experts_implementation(NAME)
    for module, holder in zip(modules, holders, strict=True):
        hold(module, holder)


def quantize(model: Any, format: str, **options: Any) -> None:
    """Quantize a model's experts in place, free their dense weights, and run them on moekern.

    Parameters
    ----------
    model : transformers.PreTrainedModel
    format : str
        As for `moekern.quantize`.
    **options
        Passed on to `moekern.quantize`.
    """

    def quantized(dense: Experts) -> Packed:
        fc1, fc2 = (quantization.quantize(w, format, **options) for w in (dense.fc1, dense.fc2))
        return Packed(dataclasses.replace(dense, fc1=fc1, fc2=fc2))

    modules = list(filter(is_dense, model.modules()))
    _require_any(model, modules, "dense experts")
    _replace(model, modules, [quantized(_current_experts(module)) for module in modules])


def offload(
    model: Any,
    gpu_budget: int | str,
    *,
    device: str | torch.device = "cuda",
    stream_from: int | None = None,
) -> list[SplitExperts]:
    """Move a model to the GPU, but for the experts beyond a budget, which run on the CPU.

    Parameters
    ----------
    model : transformers.PreTrainedModel
    gpu_budget : int or str
        The GPU memory for the experts of all layers, which share it in proportion to their sizes.
    device, stream_from
        As for `moekern.offload.SplitExperts`.

    Returns
    -------
    list[SplitExperts]
        One for each layer.
    """
    modules = [m for m in model.modules() if is_dense(m) or hasattr(m, NAME)]
    _require_any(model, modules, "experts")
    budget, layers = budget_bytes(gpu_budget), [_current_experts(m).to("cpu") for m in modules]
    remaining, splits = sum(experts.nbytes for experts in layers), []
    for experts in layers:
        share = budget * experts.nbytes // remaining
        splits.append(SplitExperts(experts, share, device=device, stream_from=stream_from))
        # What is too little for one more expert goes to the later layers.
        budget -= experts.nbytes * splits[-1].capacity // len(splits[-1].counts)
        remaining -= experts.nbytes
    _replace(model, modules, [Split(split) for split in splits])
    model.to(device)
    return splits
