"""`cutlass_fused_moe` and `to_experts`, against FlashInfer's formulas."""

import enum
import inspect

import numpy as np
import pytest
import torch

import moekern as mk
from flashinfer_calls import EXPERTS, HIDDEN, INNER, NUMBERS, ROUNDING, TOP_K, Call, exact
from graphs import assert_replays
from layers import ROUNDED_TOLERANCE, TOLERANCE, assert_same_bits, row_errors
from moekern.interop import flashinfer as fi
from moekern.interop.flashinfer import tuning

MODES = list(ROUNDING)
GPT_OSS = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 1.5}


@pytest.fixture
def on(torch_front):
    return torch_front.device


def run(call, device, **changes):
    return fi.cutlass_fused_moe(**call.on(device, **changes))[0]


def assert_close(y, expected, call):
    assert y.dtype == call.dtype
    rounding, name = ROUNDING[call.mode], str(call.dtype).removeprefix("torch.")
    errors = row_errors(y, expected)
    assert (errors <= (ROUNDED_TOLERANCE[rounding] if rounding else TOLERANCE[name])).all(), errors
    # Values seldom round the other way, whereas not rounding at all would show in every row.
    assert len(errors) < 9 or np.median(errors) <= 0.02


def check(call, device, **changes):
    assert_close(run(call, device, **changes), call.expected(), call)


def subset(function, arguments):
    return {k: v for k, v in arguments.items() if k in inspect.signature(function).parameters}


def test_parameters_are_in_flashinfers_order():
    expected = """input token_selected_experts token_final_scales fc1_expert_weights
        fc2_expert_weights output_dtype quant_scales fc1_expert_biases fc2_expert_biases input_sf
        swiglu_alpha swiglu_beta swiglu_limit tp_size tp_rank ep_size ep_rank cluster_size
        cluster_rank output enable_alltoall use_deepseek_fp8_block_scale use_w4_group_scaling
        use_mxfp8_act_scaling min_latency_mode use_packed_weights use_wfp4afp8_humming
        tune_max_num_tokens enable_pdl activation_type swizzled_input_sf use_fused_finalize
        profile_ids workspace_buffer"""
    assert inspect.getfullargspec(fi.cutlass_fused_moe).args == expected.split()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "activation, options",
    [
        ("Swiglu", {"tokens": 1}),
        ("Swiglu", {"tokens": 130, "biases": True, "dtype": torch.float16}),
        ("Swiglu", {"biases": True, "linear": True, **GPT_OSS}),
        ("Relu2", {}),
    ],
)
def test_modes(on, mode, activation, options):
    check(Call(mode, activation, **options), on)


@pytest.mark.parametrize("mode", MODES)
def test_no_tokens(on, mode):
    arguments = Call(mode, linear=True).on(on)
    for name in arguments.keys() & {
        "input",
        "input_sf",
        "token_selected_experts",
        "token_final_scales",
    }:
        arguments[name] = arguments[name][:0]
    assert fi.cutlass_fused_moe(**arguments)[0].shape == (0, HIDDEN)


@pytest.mark.parametrize("activation", ["Swiglu", "Relu2"])
@pytest.mark.parametrize("mode", ["nvfp4", "mxfp8"])
def test_sizes_that_end_inside_a_tile_of_scales(on, mode, activation):
    check(Call(mode, activation, shape=(160, 96)), on)


@pytest.mark.parametrize(
    "activation, parameters",
    [
        *((name, {}) for name in NUMBERS),
        ("SwigluBias", GPT_OSS),
        ("SwigluStep", {"swiglu_limit": 1.0}),
        ("Situ", {"situ_beta": 1.0, "situ_linear_beta": 2.0}),
    ],
)
def test_activations_by_number_and_by_name(on, activation, parameters):
    call = Call("plain", activation, dtype=torch.float32, biases=True, **parameters)
    check(call, on)
    for kind in (fi.ActivationType, mk.ActivationType, enum.Enum("Other", list(NUMBERS))):
        assert_same_bits(run(call, on, activation_type=kind[activation]), run(call, on))


@pytest.mark.parametrize(
    "mode", ["nvfp4", "mxfp4-fp8", "mxfp4-mxfp8", "mxfp8", "w4a16", "w4a8", "deepseek"]
)
@pytest.mark.parametrize(
    "activation, other, why",
    [("Relu2", "Swiglu", "Relu2 is not gated"), ("Swiglu", "Relu2", "Swiglu is gated")],
)
def test_scales_of_the_other_gatedness_are_refused(mode, activation, other, why):
    with pytest.raises(ValueError, match=rf"FC1's quant_scales\[[01]\].* because {why}"):
        run(Call(mode, activation), "cpu", quant_scales=Call(mode, other).arguments["quant_scales"])


@pytest.mark.parametrize("mode, index", [("fp8", 1), ("mxfp4-fp8", 2), ("nvfp4", 0), ("nvfp4", 3)])
def test_one_scale_stands_for_every_expert(on, mode, index):
    call = Call(mode)
    one, each = (list(call.arguments["quant_scales"]) for _ in range(2))
    one[index], each[index] = torch.tensor(25.0), torch.full([EXPERTS], 25.0)
    assert_same_bits(run(call, on, quant_scales=one), run(call, on, quant_scales=each))


def test_empty_w4a8_entries_stand_for_ones(on):
    call = Call("w4a8")
    s1, s2, a1, a2, z, _, d1, d2 = call.arguments["quant_scales"]
    ones = [s1, s2, torch.ones_like(a1), torch.ones_like(a2), z, z, d1, torch.ones_like(d2)]
    empty = run(call, on, quant_scales=[s1, s2, z, z, z, z, d1, torch.empty(0)])
    assert (
        row_errors(empty, exact(run(call, on, quant_scales=ones))).max() <= ROUNDED_TOLERANCE["fp8"]
    )


def test_missing_routing_weights_are_ones(on):
    call = Call()
    call.weights[:] = 1
    check(call, on, token_final_scales=None)


@pytest.mark.parametrize("mode, activation", [("plain", "Swiglu"), ("w4a8", "Relu2")])
def test_output_is_overwritten_and_returned(on, mode, activation):
    call = Call(mode, activation)
    arguments = call.on(on, output=torch.full((9, HIDDEN), torch.nan, dtype=call.dtype))
    result = fi.cutlass_fused_moe(**arguments)
    assert isinstance(result, list) and result[0] is arguments["output"]
    assert_close(result[0], call.expected(), call)


@pytest.mark.parametrize(
    "options",
    [
        {"enable_pdl": False},
        {"enable_pdl": True},
        {"use_fused_finalize": False},
        {"tune_max_num_tokens": 2},
        {"profile_ids": [-1, -1]},
        {"quant_scales": None},
    ],
)
def test_options_that_change_no_bits(on, options):
    assert_same_bits(run(Call(), on, **options), run(Call(), on))


def test_tensor_parallel_ranks_add_up(on):
    call, total = Call(dtype=torch.float32, biases=True), 0
    for rank, columns in enumerate(torch.arange(INNER).chunk(2)):
        rows = torch.cat([columns, columns + INNER])
        shard = {
            "fc1_expert_weights": call.fc1.weights[:, rows],
            "fc1_expert_biases": call.biases[0][:, rows],
            "fc2_expert_weights": call.fc2.weights[:, :, columns],
        }
        total += run(call, on, tp_size=2, tp_rank=rank, **shard)
    assert_close(total, call.expected(), call)


@pytest.mark.parametrize(
    "mode, activation", [("plain", "Swiglu"), ("fp8", "Swiglu"), ("w4a8", "Relu2")]
)
@pytest.mark.parametrize("rank", range(3))
def test_an_expert_parallel_rank_runs_its_own_ids(on, mode, activation, rank):
    call = Call(mode, activation, tokens=20, ids=3 * EXPERTS, biases=True)
    call.ids[:2] = [[-1, 2**31 - 1], [3 * EXPERTS, -(2**31)]]
    ids = torch.tensor(call.ids, dtype=torch.int32)
    y = run(call, on, token_selected_experts=ids, ep_size=3, ep_rank=rank, enable_alltoall=True)
    assert_close(y, call.expected(rank * EXPERTS), call)
    assert y.any() and not y[:2].any()


@pytest.mark.parametrize("mode", ["plain", "w4a8", "mxfp8", "nvfp4-packed"])
@pytest.mark.parametrize(
    "ep_rank, cluster_size, runs",
    [
        (0, 1, [[0, 2, 3]]),
        (1, 1, [[5]]),
        (2, 1, [[]]),
        (0, 2, [[0, 2], [3]]),
        (0, 3, [[0], [2], [3]]),
        (1, 2, [[5], []]),
    ],
)
def test_min_latency_mode(on, mode, ep_rank, cluster_size, runs):
    call = Call(mode, tokens=3, biases=True)
    call.ids = np.array([[3, 0], [2, 2], [5, -1]])
    for cluster_rank, active in enumerate(runs):
        arguments = call.on(on, token_selected_experts=torch.tensor(call.ids, dtype=torch.int32))
        output = torch.full((EXPERTS * 3, HIDDEN), torch.nan, dtype=call.dtype, device=on)
        rows, used, scores, ids = fi.cutlass_fused_moe(
            **arguments,
            min_latency_mode=True,
            ep_size=3,
            ep_rank=ep_rank,
            cluster_size=cluster_size,
            cluster_rank=cluster_rank,
            output=output if cluster_rank else None,
        )
        assert (rows is output) == bool(cluster_rank)
        assert (used.dtype, scores.dtype, ids.dtype) == (torch.int32, torch.float32, torch.int32)
        assert used.tolist() == [len(active)]
        assert ids.tolist() == active + [-1] * (EXPERTS - len(active))
        expected_rows, expected_scores = np.zeros((EXPERTS, 3, HIDDEN)), np.zeros((EXPERTS, 3))
        for slot, expert in enumerate(active):
            expected_rows[slot], expected_scores[slot] = (
                call.rows(expert % EXPERTS),
                call.scores(expert),
            )
        assert_close(rows, expected_rows.reshape(-1, HIDDEN), call)
        np.testing.assert_allclose(exact(scores), expected_scores, rtol=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_to_experts_as_the_docs_use_it(on, mode):
    call = Call(mode, biases=True)
    given = call.on(on)
    if mode == "nvfp4-packed":
        given["quant_scales"][0] = torch.tensor(128.0, device=on)
    experts, x = fi.to_experts(**subset(fi.to_experts, given)), given["input"]
    if "input_sf" in given:
        x = mk.Codes(
            ROUNDING[mode],
            x.view(torch.uint8),
            given["input_sf"].flatten(),
            global_scale=1 / given["quant_scales"][0] if mode == "nvfp4-packed" else None,
            scale_layout=mk.ScaleLayout.SWIZZLED_128x4,
        )
    else:
        x = x * given["quant_scales"][2] if mode == "w4a8" else x.to(call.dtype)
    routing = given["token_final_scales"], given["token_selected_experts"]
    y = mk.fused_moe(x, experts, *routing, activation_quant=ROUNDING[mode])
    assert_close(y, call.expected(), call)
    assert_same_bits(y, run(call, on))


def test_to_experts_refuses_a_scale_that_it_cannot_hold():
    with pytest.raises(ValueError, match=r"quant_scales\[3\] fits in Experts only"):
        fi.to_experts(**subset(fi.to_experts, Call("w4a8", **GPT_OSS).arguments))


@pytest.mark.parametrize("mode", MODES)
def test_workspace_buffer_of_the_stated_size(on, mode):
    call = Call(mode, tokens=40)
    given = call.on(on, ep_size=2)
    size = fi.cutlass_fused_moe_workspace_size(
        *(40, HIDDEN, INNER, 2 * EXPERTS, TOP_K),
        x_dtype=given["input"].dtype,
        weight_dtype=given["fc1_expert_weights"].dtype,
        device=on,
        **subset(fi.cutlass_fused_moe_workspace_size, given),
    )
    buffer = torch.full([size], 255, dtype=torch.uint8, device=on)
    is_hopper = on == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    expected = call.expected(through_bf16=is_hopper and mode in ("fp8", "deepseek", "mxfp4-fp8"))
    assert_close(fi.cutlass_fused_moe(**given, workspace_buffer=buffer)[0], expected, call)
    with pytest.raises(ValueError, match=f"workspace must hold {size} bytes"):
        fi.cutlass_fused_moe(**given, workspace_buffer=buffer[1:])


def scales_with(mode, index, entry):
    scales = Call(mode).arguments["quant_scales"]
    return {"quant_scales": [*scales[:index], entry, *scales[index + 1 :]]}


ONES = torch.ones(EXPERTS)


@pytest.mark.parametrize(
    "mode, changes, error, message",
    [
        ("w4a16", {"use_wfp4afp8_humming": True}, ValueError, "use_wfp4afp8_humming is not"),
        ("plain", {"profile_ids": [3, -1]}, ValueError, "profile_ids is not"),
        ("plain", {"clamped_relu2_limit": ONES[:1]}, ValueError, "clamped_relu2_limit is not"),
        ("nvfp4", {"nvfp4_4over6": object()}, ValueError, "nvfp4_4over6 is not"),
        ("plain", {"backend": "cake"}, ValueError, "backend must be 'cutlass'"),
        ("plain", {"activation_type": 11}, ValueError, "InvalidType is not"),
        ("plain", {"activation_type": 12}, ValueError, "ClampedRelu2 is not"),
        ("plain", {"activation_type": 13}, ValueError, "PowLU is not"),
        ("plain", {"activation_type": 14}, ValueError, "14 is not a valid ActivationType"),
        ("plain", {"activation_type": 6}, ValueError, "fc1_expert_weights .* Relu2 is not gated"),
        ("plain", {"situ_beta": ONES}, ValueError, "situ_beta cannot be used with Swiglu"),
        ("plain", {"activation_type": 10, "swiglu_beta": ONES}, ValueError, "swiglu_beta cannot"),
        ("plain", {"cluster_size": 2}, ValueError, "cluster_size must be 1 without min_latency"),
        ("plain", {"cluster_rank": 1}, ValueError, "cluster_rank must be from 0"),
        ("plain", {"tp_size": 2, "tp_rank": 2}, ValueError, "tp_rank must be from 0"),
        ("plain", {"ep_rank": -1}, ValueError, "ep_rank must be from 0"),
        ("plain", {"tune_max_num_tokens": 0}, ValueError, "tune_max_num_tokens must be positive"),
        ("plain", {"min_latency_mode": True, "workspace_buffer": ONES}, ValueError, "workspace_b"),
        ("plain", {"use_mxfp8_act_scaling": True}, ValueError, "no mode .* use_mxfp8_act_scaling"),
        ("plain", {"quant_scales": [ONES]}, ValueError, "0 entries in unquantized mode, got 1"),
        ("plain", {"input_sf": ONES}, ValueError, "input_sf cannot be used"),
        ("plain", {"output_dtype": torch.float16}, TypeError, "output_dtype must be torch.bfl"),
        ("plain", {"output": torch.ones(9, 8).bfloat16()}, ValueError, r"output must be \[9, 256"),
        ("plain", {"token_selected_experts": torch.ones(9, 2).long()}, TypeError, "token_sel"),
        ("plain", {"token_final_scales": torch.ones(9, 3)}, ValueError, "token_final_scales must"),
        ("plain", {"fc1_expert_weights": None}, TypeError, "fc1_expert_weights must be"),
        ("w4a16", {"use_w4_group_scaling": False}, ValueError, "no mode for weights of torch.ui"),
        ("fp8", {"input": torch.ones(9, HIDDEN)}, TypeError, "input must be torch.float8.* FP8"),
        ("fp8", {"quant_scales": None}, ValueError, "4 entries in FP8 mode, got 0"),
        ("fp8", scales_with("fp8", 2, ONES[:3]), ValueError, r"quant_scales\[2\] .* must be \[4\]"),
        ("fp8", scales_with("fp8", 0, None), TypeError, r"quant_scales\[0\] .* got NoneType"),
        ("mxfp8", {"input_sf": None}, TypeError, "input_sf must be .* MXFP8 mode"),
        ("mxfp8", {"swizzled_input_sf": False}, ValueError, r"input_sf must hold \[9, 8\]"),
        ("w4a8", scales_with("w4a8", 4, ONES), ValueError, "the zero points, must be empty"),
        ("w4a8", scales_with("w4a8", 0, torch.ones(4, 256, 2).half()), ValueError, "interleave_"),
    ],
)
def test_refusals(mode, changes, error, message):
    with pytest.raises(error, match=message):
        run(Call(mode), "cpu", **changes)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["plain", "mxfp4-mxfp8"])
def test_autotune_times_the_largest_batch_once(mode, monkeypatch):
    batches, used = [], []

    def tune(x, experts, weights, ids, **options):
        batches.append(len(ids))
        return mk.tune(x, experts, weights, ids, **options) | 1

    def fused_moe(*arguments, **options):
        used.append(options["tuning"])
        return mk.fused_moe(*arguments, **options)

    monkeypatch.setattr(tuning, "tune", tune)
    monkeypatch.setattr(tuning, "_PLANS", {})
    monkeypatch.setattr(fi.layer, "fused_moe", fused_moe)
    call, options = Call(mode), {"tune_max_num_tokens": 64, "ep_size": 2}
    before = run(call, "cuda", **options)
    with fi.autotune():
        run(call, "cuda", **options)
        run(call, "cuda", **options)
    assert_same_bits(run(call, "cuda", **options), before)
    run(call, "cuda", tune_max_num_tokens=32)
    assert batches == [64]
    assert [bool(plan) for plan in used] == [False, True, True, True, False]


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{"ep_size": 2}, {"min_latency_mode": True, "cluster_size": 2}])
@pytest.mark.parametrize("mode", MODES)
def test_cuda_graph_replays_with_new_inputs(mode, options):
    given, new = (Call(mode, seed=seed, **GPT_OSS).on("cuda", **options) for seed in (1, 2))
    assert_replays(fi.cutlass_fused_moe, given, new)
