"""Remembers what `moekern.tune` finds, since FlashInfer's callers do not pass it on."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import options
from ...layer import tune
from ...quantization import Codes, encode
from .experts import Converted

_PLANS: dict[tuple[Any, ...], int] = {}
_THREAD = threading.local()


@contextlib.contextmanager
def autotune(tune_mode: bool = True) -> Iterator[None]:
    """Inside it, `cutlass_fused_moe` times its plans for each new shape of layer on a GPU.

    Later calls with the same `tune_max_num_tokens` use the fastest. Timing waits for the device, so
    do it before capturing a graph. No plan changes any bits.

    Parameters
    ----------
    tune_mode : bool
        False turns timing off.

    Yields
    ------
    None
    """
    before, _THREAD.is_tuning = getattr(_THREAD, "is_tuning", False), tune_mode
    try:
        yield
    finally:
        _THREAD.is_tuning = before


def tuning_for(
    x: Tensor | Codes, layer: Converted, ids: Tensor, expert_map: Tensor | None, most_tokens: int
) -> int:
    if options.integer("tune_max_num_tokens", most_tokens) < 1:
        raise ValueError(f"tune_max_num_tokens must be positive, got {most_tokens}")
    is_tuning = getattr(_THREAD, "is_tuning", False)
    if not (ids.is_cuda and (is_tuning or _PLANS)):
        return 0
    experts, activation_quant = layer.experts, layer.activation_quant
    (count, _, hidden), top_k = experts.fc1.shape, ids.shape[1]
    count = count if expert_map is None else len(expert_map)
    kind = (x.format, x.dtype) if isinstance(x, Codes) else x.dtype
    key = repr(experts), kind, activation_quant, count, top_k, most_tokens, ids.device
    if is_tuning and key not in _PLANS:
        # A generator of its own leaves the caller's random numbers as they were.
        random: dict[str, Any] = {"device": ids.device, "generator": torch.Generator(ids.device)}
        values = torch.randn(most_tokens, hidden, **random)
        if isinstance(x, Codes):
            sample: Tensor | Codes = encode(values.to(getattr(torch, x.dtype)), x.format)
        else:
            sample = values.to(x.dtype)
        _PLANS[key] = tune(
            sample,
            experts,
            torch.rand(most_tokens, top_k, **random),
            torch.randint(count, (most_tokens, top_k), dtype=torch.int32, **random),
            activation_quant=activation_quant,
            expert_map=expert_map,
        )
    return _PLANS.get(key, 0)
