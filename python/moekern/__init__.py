"""A fused Mixture-of-Experts layer for CPUs and NVIDIA GPUs."""

from . import _runtime  # noqa: F401  (must come before _core)

# isort: split
from . import reference, sharding, stages
from ._core import (
    VERSION,
    ActivationType,
    Capabilities,
    ScaleLayout,
    Support,
    capabilities,
    set_num_threads,
)
from .checkpoints import Checkpoint, load_experts, load_lora, open_checkpoint
from .experts import Experts
from .layer import explain, fused_moe, tune, workspace_size
from .lora import LoRA, bgmv_moe, bgmv_moe_expand, bgmv_moe_shrink
from .quantization import Codes, Quantized, dequantize, encode, quantize
from .routing import route
from .tail import Peers, Tail, fused_tail

__version__ = VERSION

__all__ = [
    "ActivationType",
    "Capabilities",
    "Checkpoint",
    "Codes",
    "Experts",
    "LoRA",
    "Peers",
    "Quantized",
    "ScaleLayout",
    "Support",
    "Tail",
    "bgmv_moe",
    "bgmv_moe_expand",
    "bgmv_moe_shrink",
    "capabilities",
    "dequantize",
    "encode",
    "explain",
    "fused_moe",
    "fused_tail",
    "load_experts",
    "load_lora",
    "open_checkpoint",
    "quantize",
    "reference",
    "route",
    "set_num_threads",
    "sharding",
    "stages",
    "tune",
    "workspace_size",
]
