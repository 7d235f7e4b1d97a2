"""The layer's formula."""

import math
from collections.abc import Callable

import numpy as np

from .._core import ActivationType
from ..experts import Experts
from ..frameworks import to_numpy
from ..lora import LoRA
from ..signatures import Array
from .formats import Floats, floats, matrix, round_rows


@np.errstate(over="ignore")
def sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def _times_share(x: Floats, share: Floats) -> Floats:
    return np.where(share == 0, 0, x * share)


def _silu(x: Floats, alpha: float = 1) -> Floats:
    return _times_share(x, sigmoid(alpha * x))


def _gelu(x: Floats) -> Floats:
    return _times_share(x, np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2)


def _gelu_tanh(x: Floats) -> Floats:
    return _times_share(x, sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _swiglu(
    g: Floats, u: Floats, alpha: float = 1, beta: float = 0, limit: float = math.inf
) -> Floats:
    return _silu(np.minimum(g, limit), alpha) * (np.clip(u, -limit, limit) + beta)


def _situ(g: Floats, u: Floats, alpha: float = 4, beta: float = 25) -> Floats:
    return alpha * np.tanh(g / alpha) * sigmoid(g) * beta * np.tanh(u / beta)


_ACTIVATIONS: dict[ActivationType, Callable[..., Floats]] = {
    ActivationType.Gelu: _gelu,
    ActivationType.Relu: lambda x: np.maximum(x, 0),
    ActivationType.Silu: _silu,
    ActivationType.Swiglu: _swiglu,
    ActivationType.Geglu: lambda g, u: _gelu(g) * u,
    ActivationType.SwigluBias: _swiglu,
    ActivationType.Relu2: lambda x: np.maximum(x, 0) ** 2,
    ActivationType.Identity: lambda x: x,
    ActivationType.SwigluStep: lambda g, u, limit=7: (
        np.minimum(_silu(g), limit) * np.clip(u, -limit, limit)
    ),
    ActivationType.GegluTanh: lambda g, u: _gelu_tanh(g) * u,
    ActivationType.GeluTanh: _gelu_tanh,
    ActivationType.Situ: _situ,
}


def activate(
    h: Floats, activation: ActivationType, gate_layout: str | None, **parameters: float
) -> Floats:
    """Apply an activation to FC1's output, `[rows, 2 * I]` if it is gated."""
    if gate_layout is None:
        operands = [h]
    elif gate_layout == "interleaved":
        operands = [h[:, 0::2], h[:, 1::2]]
    else:
        operands = np.split(h, 2, axis=1)[:: 1 if gate_layout == "gate_up" else -1]
    return _ACTIVATIONS[activation](*operands, **parameters)


def _delta(experts: Experts, lora: LoRA, name: str, adapter: int, index: int) -> Floats:
    a, b = (floats(getattr(lora, f"{name}_{half}")[adapter, index]) for half in "ab")
    if len(a) == b.shape[1]:
        return b @ a  # type: ignore[no-any-return]
    rows = np.arange(len(b))
    second = rows % 2 if experts.gate_layout == "interleaved" else rows >= len(b) // 2
    is_up = second != (experts.gate_layout == "up_gate")
    gate_a, up_a = np.split(a, 2)
    up: Floats = b @ up_a
    gate: Floats = b @ gate_a
    return np.where(is_up[:, None], up, gate)


def _expert(
    experts: Experts,
    index: int,
    x: Floats,
    weights: Floats,
    rounding: str | None,
    deltas: dict[str, Floats],
) -> Floats:
    def value(name: str) -> float | None:
        array = getattr(experts, name)
        return None if array is None else float(floats(array)[index])

    def project(name: str, rows: Floats, factor: Floats | float) -> Floats:
        added = rows @ deltas[name].T if deltas else 0
        if rounding:
            rows = round_rows(rows, rounding, value(f"{name}_input_scale"))
        bias = getattr(experts, f"{name}_bias")
        product: Floats = factor * (rows @ matrix(getattr(experts, name), index).T + added)
        return product if bias is None else product + floats(bias[index])

    parameters = {name: v for name in ("alpha", "beta", "limit") if (v := value(name)) is not None}
    h = project("fc1", x, weights if experts.weight_input else 1)
    y = project("fc2", activate(h, experts.activation, experts.gate_layout, **parameters), 1)
    return y if experts.weight_input else weights * y


@np.errstate(all="ignore")
def fused_moe(
    x: Array,
    experts: Experts,
    topk_weights: Array,
    topk_indices: Array,
    *,
    activation_quant: str | None = None,
    lora: LoRA | None = None,
    lora_indices: Array | None = None,
) -> Floats:
    """Run the layer, with nothing rounded but what `activation_quant` asks for.

    Parameters
    ----------
    x, experts, topk_weights, topk_indices, activation_quant, lora, lora_indices
        As for `moekern.fused_moe`.

    Returns
    -------
    Floats
        `[T, H]`.
    """
    rows, weights, ids = floats(x), floats(topk_weights), to_numpy(topk_indices)
    if experts.expert_map is not None:
        index_of = np.concatenate([to_numpy(experts.expert_map), [-1]])
        ids = index_of[ids.clip(-1, len(index_of) - 1)]
    y = np.zeros_like(rows)
    adapters = np.full(len(rows), -1) if lora is None else to_numpy(lora_indices)
    for index in np.unique(ids[(ids >= 0) & (ids < experts.fc1.shape[0])]).tolist():
        for adapter in np.unique(adapters[(ids == index).any(axis=1)]).tolist():
            tokens, slots = np.nonzero((ids == index) & (adapters == adapter)[:, None])
            deltas = {}
            if lora is not None and 0 <= adapter < len(lora.fc1_a):
                deltas = {n: _delta(experts, lora, n, adapter, index) for n in ("fc1", "fc2")}
            terms = _expert(
                experts, index, rows[tokens], weights[tokens, slots, None], activation_quant, deltas
            )
            np.add.at(y, tokens, terms)
    return y
