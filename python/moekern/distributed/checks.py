"""What the layers over a process group ask of their arguments, before any rank is kept waiting."""

from typing import Any

import torch
from torch import Tensor

from ..experts import Experts
from ..quantization import data_of


def check_shard(op: str, shard: Experts) -> None:
    if not isinstance(shard, Experts):
        raise TypeError(f"{op}: shard must be an Experts, got {type(shard).__name__}")
    if not isinstance(data := data_of(shard.fc2), Tensor):
        raise TypeError(f"{op}: shard must hold torch tensors, got {type(data).__name__}")


def refuse_gradients(op: str, *inputs: Any) -> None:
    """A collective cuts the graph, so a backward pass would skip the layer and not fail."""
    if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in inputs):
        raise RuntimeError(f"{op}: moekern has no backward pass; call it under torch.no_grad()")
