"""The weights and the activation of one layer."""

import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from . import frameworks, options
from ._core import ActivationType
from .pytree import Pytree
from .quantization import Quantized, data_of, weight_arguments
from .signatures import EXPERTS, PER_EXPERT, Array, Arrays, Attributes


@dataclass(frozen=True, eq=False, repr=False)
class Experts(Pytree):
    """The experts of one layer. Expert `e` computes `fc2[e] @ activation(fc1[e] @ x + b1) + b2`.

    Parameters
    ----------
    fc1 : array or Quantized
        `[E, 2 * I, H]` for a gated activation, otherwise `[E, I, H]`. Arrays are used in place.
    fc2 : array or Quantized
        `[E, H, I]`, in any format.
    activation : ActivationType
    gate_layout : str, optional
        Required if gated: "gate_up" or "up_gate" for two ranges of rows, or "interleaved" for
        gate and up by turns.
    fc1_bias, fc2_bias : array, optional
        One for each row of the weights.
    alpha, beta, limit : float or array, optional
        One, or `[E]`, for the activations whose formula has them.
    fc1_input_scale, fc2_input_scale : float or array, optional
        A checkpoint's static scales, one or `[E]`, for `activation_quant` to use.
    weight_input : bool
        Multiply an expert's input by its routing weight, and not its output, as Llama 4 does.
    expert_map : array, optional
        int32 `[ids]`, if these are only some of a layer's experts: each id's index among them, or
        -1. `shard` sets it.
    """

    STATIC = ("activation", "gate_layout", "weight_input")

    fc1: Array | Quantized
    fc2: Array | Quantized
    _: KW_ONLY
    activation: ActivationType
    gate_layout: str | None = None
    fc1_bias: Array | None = None
    fc2_bias: Array | None = None
    alpha: Array | float | None = None
    beta: Array | float | None = None
    limit: Array | float | None = None
    fc1_input_scale: Array | float | None = None
    fc2_input_scale: Array | float | None = None
    weight_input: bool = False
    expert_map: Array | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.activation, ActivationType):
            raise TypeError(
                f"Experts: activation must be an ActivationType, got {self.activation!r}"
            )
        options.text("Experts: gate_layout", self.gate_layout)
        like = data_of(self.fc2)
        framework = frameworks.of(like, "Experts: fc2")
        for name in PER_EXPERT:
            object.__setattr__(self, name, options.per_expert(getattr(self, name), like))
        if not framework.is_compiling():
            self._check_expert_map(like)
            frameworks.query("check_experts", EXPERTS, *self._arguments())

    def _check_expert_map(self, like: Array) -> None:
        if (ids := self.expert_map) is None:
            return
        frameworks.common(("fc2", "Experts: expert_map"), (like, ids))
        if options.type_name(ids.dtype) != "int32":
            raise TypeError(f"Experts: expert_map must be int32, got {ids.dtype}")
        if ids.ndim != 1 or not ids.shape[0]:
            raise ValueError(f"Experts: expert_map must be [ids], got {list(ids.shape)}")

    def __repr__(self) -> str:
        def summary(weights: Array | Quantized) -> str:
            kind = (
                weights.format if isinstance(weights, Quantized) else getattr(weights, "dtype", "")
            )
            return f"{kind}{list(getattr(weights, 'shape', ()))}"

        return f"Experts({summary(self.fc1)}, {summary(self.fc2)}, {self.activation.name})"

    def shard(
        self, *, tp: tuple[int, int] | None = None, ep: tuple[int, int] | None = None
    ) -> "Experts":
        """Copy out one rank's part of the layer, without changing the value of any weight.

        A shard takes the layer's expert ids, and the outputs of all shards add up to the layer's.

        Parameters
        ----------
        tp : (rank, size), optional
            Divides I, in multiples of 32 if there are enough. FC2's bias stays with rank 0.
        ep : (rank, size), optional
            Divides the experts into runs, whose lengths differ by at most one.

        Returns
        -------
        Experts
            In the same framework and on the same device.
        """
        from .sharding.layer import shard_experts

        return shard_experts(self, tp, ep)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `load_experts` maps into memory.

        Parameters
        ----------
        path : str or path
            It is replaced only once the new file is whole.
        """
        from .checkpoints.files import published
        from .checkpoints.saved import write_experts

        if (target := Path(path).expanduser()).is_dir():
            raise IsADirectoryError(f"save: {target} is a folder")
        with published(target) as draft:
            write_experts(self, draft)

    def _arguments(self) -> tuple[Arrays, Attributes]:
        fc1, fc1_attributes = weight_arguments(self.fc1)
        fc2, fc2_attributes = weight_arguments(self.fc2)
        return (
            *fc1,
            *fc2,
            self.fc1_bias,
            self.fc2_bias,
            self.alpha,
            self.beta,
            self.limit,
            self.fc1_input_scale,
            self.fc2_input_scale,
        ), (
            *fc1_attributes,
            *fc2_attributes,
            int(self.activation),
            self.gate_layout or "",
            int(self.weight_input),
        )
