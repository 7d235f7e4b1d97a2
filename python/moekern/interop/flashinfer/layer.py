"""`cutlass_fused_moe`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import stages
from ...layer import fused_moe
from ...quantization import Codes
from .checks import (
    FLOATS,
    as_bytes,
    checked,
    refuse,
    refuse_serial_launch,
    require_backend,
    require_rank,
)
from .enums import ActivationType, activation_settings
from .experts import convert, weight_dtype
from .inputs import convert_input
from .min_latency import assign_slots
from .modes import E4M3, find_mode
from .tuning import tuning_for


def cutlass_fused_moe(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor | None,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output_dtype: torch.dtype,
    quant_scales: Sequence[Tensor] | None,
    fc1_expert_biases: Tensor | None = None,
    fc2_expert_biases: Tensor | None = None,
    input_sf: Tensor | None = None,
    swiglu_alpha: Tensor | None = None,
    swiglu_beta: Tensor | None = None,
    swiglu_limit: Tensor | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Tensor | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: ActivationType | int = ActivationType.Swiglu,
    swizzled_input_sf: bool = True,
    use_fused_finalize: bool | None = None,
    profile_ids: Sequence[int] | None = None,
    workspace_buffer: Tensor | None = None,
    *,
    clamped_relu2_limit: Tensor | None = None,
    situ_beta: Tensor | None = None,
    situ_linear_beta: Tensor | None = None,
    backend: str = "cutlass",
    nvfp4_4over6: Any = None,
) -> list[Tensor]:
    """Run a MoE layer given in FlashInfer's form, on a CPU or a GPU.

    Scales and 4-bit weights are repacked on every call. `to_experts` does that once.

    Parameters
    ----------
    input : Tensor
        `[T, H]`, floating point or e4m3, or NVFP4 as uint8 `[T, H / 2]`.
    token_selected_experts : Tensor
        int32 `[T, k]`, global ids. Those of other ranks are skipped.
    token_final_scales : Tensor or None
        `[T, k]`. None stands for ones.
    fc1_expert_weights, fc2_expert_weights : Tensor
        `[E, I, H]`, or if gated `[E, 2 * I, H]` with up before gate; and `[E, H, I]`. Codes of 4
        bits are packed along the last axis.
    output_dtype : torch.dtype
        That of `input`, unless it is quantized.
    quant_scales : list of Tensor or None
        The page on migrating lists them for each mode.
    fc1_expert_biases, fc2_expert_biases : Tensor, optional
        Only `tp_rank` 0 adds the second.
    input_sf : Tensor, optional
        The block scales of an MXFP8 or NVFP4 input.
    swiglu_alpha, swiglu_beta, swiglu_limit, situ_beta, situ_linear_beta : Tensor, optional
        `[E]`, for the activations that have them.
    tp_size, tp_rank, ep_size, ep_rank : int
        The weights are this rank's, and the caller adds the ranks' outputs.
    cluster_size, cluster_rank : int
        In `min_latency_mode`, the active experts are dealt out to the ranks of a cluster.
    output : Tensor, optional
        Receives the first result.
    enable_alltoall, use_fused_finalize : bool
        They allow unwritten rows and a varying order of summation. Either way every row is
        written, with the same bits each time.
    use_deepseek_fp8_block_scale, use_w4_group_scaling, use_mxfp8_act_scaling : bool
        With `use_packed_weights` and the dtypes, they select the mode.
    min_latency_mode : bool
        Run every active expert on all tokens, and leave the weighted sum to the caller.
    use_packed_weights : bool
        The 4-bit weights are INT4.
    tune_max_num_tokens : int
        The largest batch that `autotune` times. It is no limit on T.
    enable_pdl : bool, optional
        False turns programmatic dependent launch off for the layer's kernels.
    activation_type : ActivationType or int
    swizzled_input_sf : bool
        Whether `input_sf` is in the 128x4 layout, or linear.
    workspace_buffer : Tensor, optional
        Of at least `cutlass_fused_moe_workspace_size` bytes.
    use_wfp4afp8_humming, profile_ids, clamped_relu2_limit, backend, nvfp4_4over6
        Refused, except at their defaults.

    Returns
    -------
    list[Tensor]
        The output, `[T, H]`. In `min_latency_mode` there is a slot for each active expert, in order
        of id, and the list has the slots' rows `[E * T, H]`, their number `[1]`, their routing
        weights `[E, T]` and their ids `[E]`. Unused slots hold zeros, and the id -1.
    """
    require_backend(backend, "cutlass")
    refuse(
        use_wfp4afp8_humming=use_wfp4afp8_humming,
        profile_ids=any(tactic != -1 for tactic in profile_ids or ()),
        clamped_relu2_limit=clamped_relu2_limit,
        nvfp4_4over6=nvfp4_4over6,
    )
    require_rank("tp", tp_rank, tp_size)
    require_rank("ep", ep_rank, ep_size)
    require_rank("cluster", cluster_rank, cluster_size)
    if cluster_size > 1 and not min_latency_mode:
        raise ValueError(f"cluster_size must be 1 without min_latency_mode, got {cluster_size}")
    mode = find_mode(
        weight_dtype(fc1_expert_weights),
        fp8_input=getattr(input, "dtype", None) == E4M3,
        use_deepseek_fp8_block_scale=use_deepseek_fp8_block_scale,
        use_w4_group_scaling=use_w4_group_scaling,
        use_mxfp8_act_scaling=use_mxfp8_act_scaling,
        use_packed_weights=use_packed_weights,
    )
    settings = activation_settings(
        activation_type,
        swiglu_alpha=swiglu_alpha,
        swiglu_beta=swiglu_beta,
        swiglu_limit=swiglu_limit,
        situ_beta=situ_beta,
        situ_linear_beta=situ_linear_beta,
    )
    x = convert_input(mode, input, input_sf, swizzled_input_sf, output_dtype)
    ids = token_selected_experts
    checked("token_selected_experts", ids, [torch.int32], (len(input), "k"))
    if token_final_scales is None:
        token_final_scales = torch.ones_like(ids, dtype=torch.float32)
    routing = checked("token_final_scales", token_final_scales, FLOATS, ids.shape), ids

    scales = mode.named(quant_scales)
    if isinstance(x, Codes) and "q1" in scales:  # the caller has applied it
        scales["q1"] = input.new_ones((), dtype=torch.float32)
    weights = fc1_expert_weights, fc2_expert_weights
    biases = fc1_expert_biases, fc2_expert_biases
    layer = convert(mode, weights, scales, biases, settings, tp_rank)
    count, hidden, _ = fc2_expert_weights.shape
    if layer.fc1_channel_scale is not None:
        x = checked("input", x, FLOATS, ("T", hidden)) * layer.fc1_channel_scale.to(output_dtype)

    shape = len(input) * (count if min_latency_mode else 1), hidden
    output = input.new_empty(shape, dtype=output_dtype) if output is None else output
    checked("output", output, [output_dtype], shape)
    if min_latency_mode or layer.fc2_channel_scale is not None:
        why = "min_latency_mode" if min_latency_mode else "quant_scales[3] and this activation"
        refuse(f"cannot be used with {why}", workspace_buffer=workspace_buffer)
        refuse_serial_launch("enable_pdl", enable_pdl, input)

    first = ep_rank * count
    if min_latency_mode:
        slots = assign_slots(*routing, first, count, cluster_rank, cluster_size)
        rows = layer.unweighted_rows(x, slots.local_ids.repeat(len(input), 1), output_dtype)
        output.unflatten(0, (count, len(input))).copy_(rows.transpose(0, 1))
        return [output, slots.used, slots.scores, slots.global_ids]

    expert_map = None
    if ep_size > 1:  # indices outside the layer are skipped
        last = ep_size * count - first
        expert_map = torch.arange(-first, last, dtype=torch.int32, device=input.device)
    if layer.fc2_channel_scale is not None:
        local = stages.sort(ids, count, expert_map=expert_map).ids
        rows = layer.unweighted_rows(x, local, output_dtype)
        return [stages.combine(rows, routing[0], local, out=output)]
    fused_moe(
        x,
        layer.experts,
        *routing,
        activation_quant=mode.activation_quant,
        expert_map=expert_map,
        pdl=enable_pdl is None or bool(enable_pdl),
        tuning=tuning_for(x, layer, ids, expert_map, tune_max_num_tokens),
        out=output,
        workspace=None if workspace_buffer is None else as_bytes(workspace_buffer),
    )
    return [output]
