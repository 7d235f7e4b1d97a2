"""Random SwiGLU layers, and batches that keep their weights out of the caches."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import moekern as mk


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int


SHAPES = {
    "qwen": Shape(128, 8, 2048, 768),
    "mixtral": Shape(8, 2, 4096, 14336),
    "gptoss": Shape(32, 4, 2880, 2880),
    "dsv3": Shape(256, 8, 7168, 256),
    "small": Shape(32, 8, 1024, 512),
}
PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

type Batch = tuple[Tensor, Tensor, Tensor]  # x, topk_weights, topk_indices
# Does any conversion that a caller would not repeat, and returns the call to time.
type Implementation = Callable[[Tensor, Tensor, Tensor], Callable[[], Tensor]]


class UnsupportedError(Exception):
    """An implementation has no kernel for this case."""


@dataclass(frozen=True)
class Layer:
    """FC1 holds all gate rows, then all up rows."""

    shape: Shape
    format: str
    group_size: int | None
    activation_quant: str | None
    projections: list[Tensor | mk.Codes]

    def require(self, condition: bool) -> None:
        if not condition:
            raise UnsupportedError

    def codes(self) -> list[mk.Codes]:
        return [p for p in self.projections if isinstance(p, mk.Codes)]

    def experts(self) -> mk.Experts:
        packed = [
            mk.Quantized.from_codes(p.format, p.codes, p.scales, global_scale=p.global_scale)
            for p in self.codes()
        ]
        fc1, fc2 = packed or self.projections
        return mk.Experts(fc1, fc2, activation=mk.ActivationType.Swiglu, gate_layout="gate_up")

    @property
    def nbytes(self) -> int:
        return sum(projection.nbytes for projection in self.projections)


def make_layer(shape: Shape, name: str, activation_quant: str | None, device: str) -> Layer:
    """`name` is a format, with the group size of an integer one after a g, as in int4g32."""
    format, _, group = re.sub(r"g(\d+)$", r" \1", name).partition(" ")
    group_size = int(group) if group else None

    def projection(rows: int, columns: int) -> Tensor | mk.Codes:
        w = torch.empty(
            shape.experts, rows, columns, dtype=PLAIN.get(format, torch.bfloat16), device=device
        )
        w.normal_(0, columns**-0.5)
        return (
            w if format in PLAIN else mk.encode(w, format, group_size=group_size, block_rows=None)
        )

    sizes = (2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)
    return Layer(shape, format, group_size, activation_quant, [projection(*size) for size in sizes])


def make_batches(
    shape: Shape, tokens: int, skew: float, dtype: torch.dtype, device: str
) -> list[Batch]:
    """A cycle of batches, each on the experts that have gone unused the longest."""
    popularity = torch.arange(1.0, shape.experts + 1) ** -skew
    batches, first = [], 0
    for _ in range(max(2, 16 // tokens, -(-shape.experts // (tokens * shape.top_k)))):
        drawn = torch.multinomial(popularity.expand(tokens, -1), shape.top_k)
        used, ranks = drawn.unique(return_inverse=True)
        ids = ((first + ranks) % shape.experts).int()
        first += len(used)
        x, weights = torch.randn(tokens, shape.hidden), torch.randn(tokens, shape.top_k).softmax(1)
        batches.append((x.to(device, dtype), weights.to(device), ids.to(device)))
    return batches
