"""The function that transformers calls in place of an experts module's forward pass."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from .._core import ActivationType
from ..experts import Experts
from ..frameworks import torch as _registered  # noqa: F401  (before any graph is compiled)
from ..layer import fused_moe
from .activation import Found, gate_layout, identify

NAME = "moekern"

_ACTIVATIONS = {int(activation): activation for activation in ActivationType}
_PREPARES_WHILE_TRACING = torch.__version__ >= "2.13"


def uses_interface(module: Any) -> bool:
    return hasattr(module, "is_concatenated")


def is_dense(module: Any) -> bool:
    """transformers' own quantizers make modules that have the interface's flags too."""
    weights = getattr(module, "down_proj", None)
    plain = isinstance(weights, Tensor) and weights.is_floating_point() and weights.itemsize > 1
    return uses_interface(module) and plain


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def parameter_names(module: Any) -> list[str]:
    names = weight_names(module)
    return [*names, *(f"{name}_bias" for name in names if module.has_bias)]


def dense_weights(module: Any) -> list[Tensor]:
    stored = [getattr(module, name) for name in weight_names(module)]
    return [weights.mT for weights in stored] if module.is_transposed else stored


def activation_of(module: Any) -> Found:
    fc2 = dense_weights(module)[1]
    return identify(module, fc2.shape[2], torch.device("cpu") if fc2.is_meta else fc2.device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare(module: Any) -> None:
    """Once for each module: find its activation, and put transposed weights in row order."""
    if "_moekern_activation" not in vars(module):
        activation, parameters = activation_of(module)
        for name in weight_names(module) if module.is_transposed else ():
            # The shape and the values stay as they are, so other implementations still work.
            weights = getattr(module, name)
            with torch.inference_mode(weights.is_inference()):
                weights.data = weights.data.mT.contiguous().mT
        module._moekern_activation = int(activation), tuple(parameters.items())


def dense_experts(module: Any) -> Experts:
    # A compiled graph must be guarded by the attribute's value, and never by its absence.
    if _PREPARES_WHILE_TRACING or not hasattr(module, "_moekern_activation"):
        _prepare(module)
    activation, parameters = module._moekern_activation
    biases = [
        getattr(module, f"{name}_bias") if module.has_bias else None
        for name in weight_names(module)
    ]
    fc1, fc2 = dense_weights(module)
    options: dict[str, Any] = dict(parameters)
    return Experts(
        fc1,
        fc2,
        activation=_ACTIVATIONS[activation],
        gate_layout=gate_layout(module),
        fc1_bias=biases[0],
        fc2_bias=biases[1],
        **options,
    )


def _run(module: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    if hasattr(module, NAME):  # the weights that moekern holds in place of the module's
        return module.moekern.forward(x, weights, ids)  # type: ignore[no-any-return]
    return fused_moe(x, dense_experts(module), weights, ids)  # type: ignore[no-any-return]


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    ids = top_k_index.int()
    if not getattr(module, "has_post_expert_norm", False):
        return _run(module, hidden_states, top_k_weights, ids)
    # The norm lies between an expert and its weight, so each slot runs as a token of its own.
    rows, ids = hidden_states.repeat_interleave(ids.shape[1], dim=0), ids.reshape(-1, 1)
    outputs = _run(module, rows, torch.ones_like(ids, dtype=torch.float32), ids)
    local = ids.clamp(0, module.num_experts - 1)
    normed = torch.where(
        ids == local, module._apply_post_expert_norm(outputs, local[:, 0].long()), 0
    )
    terms = normed.view(*top_k_weights.shape, hidden_states.shape[1]) * top_k_weights[..., None]
    return terms.sum(dim=1).to(hidden_states.dtype)


ExpertsInterface.register(NAME, _forward)
