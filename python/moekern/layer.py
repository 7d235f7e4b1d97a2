"""The fused layer."""

from . import frameworks, options
from .experts import Experts
from .lora import LoRA
from .quantization import Codes
from .signatures import FUSED_MOE, TUNE, WHOLE, Array, Arrays, Attributes

_NO_LORA = (None,) * 4


def layer_arguments(
    x: Array | Codes,
    experts: Experts,
    topk_weights: Array,
    topk_indices: Array,
    activation_quant: str | None,
    expert_map: Array | None = None,
    lora: LoRA | None = None,
    lora_indices: Array | None = None,
    batch_invariant: bool = True,
    pdl: bool = True,
    tuning: int = 0,
    stage: int = WHOLE,
    dtype: str = "",
    slots: Array | None = None,
) -> tuple[Arrays, Attributes]:
    if not isinstance(experts, Experts):
        raise TypeError(f"fused_moe: experts must be an Experts, got {type(experts).__name__}")
    if not (lora is None or isinstance(lora, LoRA)):
        raise TypeError(f"fused_moe: lora must be a LoRA, got {type(lora).__name__}")
    if expert_map is None:
        expert_map = experts.expert_map
    elif experts.expert_map is not None:
        raise ValueError("fused_moe: expert_map cannot be used with experts that have their own")
    arrays, attributes = experts._arguments()
    rounding = options.text("fused_moe: activation_quant", activation_quant)
    if isinstance(x, Codes):
        x_arrays, x_attributes = x._arguments()
        x_attributes = (*x_attributes, options.text("fused_moe: x.dtype", x.dtype))
    else:
        x_arrays, x_attributes = (x, None, None, None), ("", 0, 0, 0, dtype)
    adapters = _NO_LORA if lora is None else (lora.fc1_a, lora.fc1_b, lora.fc2_a, lora.fc2_b)
    plan = int(batch_invariant), int(pdl), options.integer("fused_moe: tuning", tuning), stage
    return (
        (
            *x_arrays,
            topk_weights,
            topk_indices,
            expert_map,
            *adapters,
            lora_indices,
            slots,
            *arrays,
        ),
        (*x_attributes, rounding, *plan, *attributes),
    )


def fused_moe(
    x: Array | Codes,
    experts: Experts,
    topk_weights: Array,
    topk_indices: Array,
    *,
    activation_quant: str | None = None,
    expert_map: Array | None = None,
    lora: LoRA | None = None,
    lora_indices: Array | None = None,
    batch_invariant: bool = True,
    pdl: bool = True,
    tuning: int = 0,
    out: Array | None = None,
    workspace: Array | None = None,
) -> Array:
    """Run each token through its experts, and add their weighted outputs.

    Parameters
    ----------
    x : array or Codes
        bfloat16, float16 or float32 `[T, H]`. If already quantized, it is not rounded again.
    experts : Experts
    topk_weights : array
        Floating point `[T, k]`.
    topk_indices : array
        int32 `[T, k]`. Ids outside the layer are skipped, and repeated ones add.
    activation_quant : str, optional
        Round the input of both GEMMs to "int8", "fp8", "mxfp8", "mxfp4" or "nvfp4".
    expert_map : array, optional
        int32 `[ids]`, where `experts` holds only some: each id's index among them, or -1.
        A shard brings its own, and takes no other.
    lora : LoRA, optional
    lora_indices : array, optional
        int32 `[T]`: each token's adapter. One out of range means none.
    batch_invariant : bool
        False lets a GPU split long sums, so that a token's bits depend on the batch size.
    pdl : bool
        Whether a GPU's kernels may start before those ahead of them end.
    tuning : int
        From `tune`.
    out : array, optional
        Receives the result. It must not overlap an input.
    workspace : array, optional
        uint8, of at least `workspace_size` bytes. By default it is allocated for the call.

    Returns
    -------
    Array
        `[T, H]`, of the same kind and dtype as `x`.
    """
    arrays, attributes = layer_arguments(
        x,
        experts,
        topk_weights,
        topk_indices,
        activation_quant,
        expert_map,
        lora,
        lora_indices,
        batch_invariant,
        pdl,
        tuning,
    )
    given = () if out is None and workspace is None else (out, workspace)
    return frameworks.run(FUSED_MOE, arrays, attributes, given)[0]


def workspace_size(
    x: Array | Codes,
    experts: Experts,
    topk_weights: Array,
    topk_indices: Array,
    *,
    activation_quant: str | None = None,
    lora: LoRA | None = None,
    lora_indices: Array | None = None,
) -> int:
    """Return the scratch bytes that `fused_moe` needs. They also serve any smaller batch.

    Parameters
    ----------
    x, experts, topk_weights, topk_indices, activation_quant, lora, lora_indices
        As for `fused_moe`. No value is read.

    Returns
    -------
    int
    """
    arguments = layer_arguments(
        x, experts, topk_weights, topk_indices, activation_quant, None, lora, lora_indices
    )
    return int(frameworks.query("workspace_size", FUSED_MOE.arrays, *arguments))


def explain(
    x: Array | Codes,
    experts: Experts,
    topk_weights: Array,
    topk_indices: Array,
    *,
    activation_quant: str | None = None,
    lora: LoRA | None = None,
    lora_indices: Array | None = None,
    batch_invariant: bool = True,
    tuning: int = 0,
) -> str:
    """Describe the kernels that `fused_moe` would run.

    Parameters
    ----------
    x, experts, topk_weights, topk_indices, activation_quant, lora, lora_indices
        As for `fused_moe`. No value is read.
    batch_invariant, tuning
        Likewise.

    Returns
    -------
    str
    """
    arguments = layer_arguments(
        x,
        experts,
        topk_weights,
        topk_indices,
        activation_quant,
        None,
        lora,
        lora_indices,
        batch_invariant,
        tuning=tuning,
    )
    return str(frameworks.query("explain", FUSED_MOE.arrays, *arguments))


def tune(
    x: Array | Codes,
    experts: Experts,
    topk_weights: Array,
    topk_indices: Array,
    *,
    activation_quant: str | None = None,
    expert_map: Array | None = None,
    batch_invariant: bool = True,
) -> int:
    """Time the GPU's plans for batches up to the size of this one. No plan changes any bits.

    It waits for the device, so call it outside graph capture, `torch.compile` and `jax.jit`.

    Parameters
    ----------
    x, experts, topk_weights, topk_indices, activation_quant, expert_map, batch_invariant
        As for `fused_moe`: a sample of the largest batch, with typical routing.

    Returns
    -------
    int
        For `fused_moe(tuning=)`, with any layer of this shape. 0, as on a CPU, is the default plan.
    """
    arguments = layer_arguments(
        x,
        experts,
        topk_weights,
        topk_indices,
        activation_quant,
        expert_map,
        batch_invariant=batch_invariant,
    )
    number: Array = frameworks.run(TUNE, *arguments)[0]
    return int(number)
