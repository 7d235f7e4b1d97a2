"""Importing this registers `experts_implementation="moekern"` in transformers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from . import quantization
from ._core import ActivationType
from .experts import Experts
from .frameworks import torch as _registered  # noqa: F401  (before any graph is compiled)
from .layer import fused_moe
from .reference.layer import activate

NAME = "moekern"

__all__ = ["quantize"]


def _gate_layout(module: Any) -> str | None:
    if not module.has_gate:
        return None
    return "gate_up" if module.is_concatenated else "interleaved"


def _candidates(module: Any) -> Iterator[tuple[ActivationType, dict[str, float]]]:
    def setting(name: str) -> dict[str, float]:
        values = (getattr(module, attribute, None) for attribute in (name, f"swiglu_{name}"))
        return next(({name: float(v)} for v in values if isinstance(v, int | float)), {})

    for activation in ActivationType:
        if activation.is_gated == module.has_gate and activation != ActivationType.InvalidType:
            yield activation, {}
    if module.has_gate:
        yield ActivationType.SwigluBias, setting("limit")
        yield (
            ActivationType.SwigluBias,
            {"alpha": 1.702, "beta": 1.0} | setting("alpha") | setting("limit"),
        )
        yield ActivationType.SwigluStep, setting("limit")


def _identify_activation(module: Any) -> tuple[ActivationType, dict[str, float]]:
    """Neither the config nor the class name can be trusted, so this tries the module's function."""
    columns = module.down_proj.shape[1 if module.is_transposed else 2] * (
        2 if module.has_gate else 1
    )
    # From where the two forms of GELU differ to far beyond any clamp.
    spreads = np.repeat([0.5, 2, 8, 64, 1024], -(-64 // columns))[:, None]
    probe = (np.random.default_rng(0).standard_normal((len(spreads), columns)) * spreads).astype(
        "float32"
    )
    function = module._apply_gate if module.has_gate else module.act_fn
    with torch.no_grad(), torch.autocast(module.down_proj.device.type, enabled=False):
        seen = function(torch.tensor(probe, device=module.down_proj.device)).double().cpu().numpy()
    for activation, parameters in _candidates(module):
        expected = activate(probe.astype("float64"), activation, _gate_layout(module), **parameters)
        if np.allclose(seen, expected, rtol=1e-5, atol=1e-6 * spreads**2):
            return activation, parameters
    raise NotImplementedError(
        f"moekern has no activation that matches that of {type(module).__name__}"
    )


def _weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare(module: Any) -> tuple[int, tuple[tuple[str, float], ...]]:
    """Once for each module: find its activation, and put transposed weights in row order."""
    if "_moekern_activation" not in vars(module):
        activation, parameters = _identify_activation(module)
        for name in _weight_names(module) if module.is_transposed else ():
            # The shape and the values stay as they are, so other implementations still work.
            weights = getattr(module, name)
            with torch.inference_mode(weights.is_inference()):
                weights.data = weights.data.mT.contiguous().mT
        module._moekern_activation = int(activation), tuple(parameters.items())
    return module._moekern_activation  # type: ignore[no-any-return]


_ACTIVATIONS = {int(activation): activation for activation in ActivationType}


def _weights(module: Any, device: torch.device) -> list[Any]:
    if hasattr(module, "_moekern_weights"):
        if module._moekern_weights[0].codes.device != device:
            module._moekern_weights = [weights.to(device) for weights in module._moekern_weights]
        return module._moekern_weights  # type: ignore[no-any-return]
    stored = [getattr(module, name) for name in _weight_names(module)]
    return [weights.mT for weights in stored] if module.is_transposed else stored


def _experts(module: Any, device: torch.device) -> Experts:
    activation, parameters = getattr(module, "_moekern_activation", None) or _prepare(module)
    biases = [
        getattr(module, f"{name}_bias") if module.has_bias else None
        for name in _weight_names(module)
    ]
    fc1, fc2 = _weights(module, device)
    options: dict[str, Any] = dict(parameters)
    return Experts(
        fc1,
        fc2,
        activation=_ACTIVATIONS[activation],
        gate_layout=_gate_layout(module),
        fc1_bias=biases[0],
        fc2_bias=biases[1],
        **options,
    )


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    experts, ids = _experts(module, hidden_states.device), top_k_index.int()
    if not getattr(module, "has_post_expert_norm", False):
        return fused_moe(hidden_states, experts, top_k_weights, ids)  # type: ignore[no-any-return]
    # The norm lies between an expert and its weight, so each slot runs as a token of its own.
    rows, ids = hidden_states.repeat_interleave(ids.shape[1], dim=0), ids.reshape(-1, 1)
    outputs = fused_moe(rows, experts, torch.ones_like(ids, dtype=torch.float32), ids)
    local = ids.clamp(0, module.num_experts - 1)
    normed = torch.where(
        ids == local, module._apply_post_expert_norm(outputs, local[:, 0].long()), 0
    )
    terms = normed.view(*top_k_weights.shape, hidden_states.shape[1]) * top_k_weights[..., None]
    return terms.sum(dim=1).to(hidden_states.dtype)


def _refuse_saving(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    raise RuntimeError(
        f"{prefix[:-1]} holds experts that moekern quantized, which a state dict would leave out; "
        "keep the original checkpoint"
    )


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
    modules = [
        m for m in model.modules() if hasattr(m, "is_concatenated") and hasattr(m, "down_proj")
    ]
    if not modules:
        raise ValueError(
            f"{type(model).__name__} has no dense experts that use transformers' experts interface"
        )
    # All that can be refused is, before any weights are given up.
    quantized = []
    for module in modules:
        _prepare(module)
        dense = _weights(module, module.down_proj.device)
        quantized.append([quantization.quantize(w.detach(), format, **options) for w in dense])
    model.set_experts_implementation(NAME)
    for module, weights in zip(modules, quantized, strict=True):
        module._moekern_weights = weights
        module.register_state_dict_pre_hook(_refuse_saving)
        for name in _weight_names(module):
            delattr(module, name)


ExpertsInterface.register(NAME, _forward)
