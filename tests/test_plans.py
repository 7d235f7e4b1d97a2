"""The options that choose among a GPU's kernels, and the FP8 tensor cores."""

import numpy as np
import pytest

import moekern as mk
from bounds import assert_within_bounds, halves
from fronts import TORCH_CUDA
from layers import (
    ACTIVATIONS,
    GATE_LAYOUTS,
    assert_matches_reference,
    assert_same_bits,
    check,
    everywhere,
    make_call,
    make_experts,
    normal,
    row_errors,
    rows_of,
)
from moekern import ActivationType
from moekern.frameworks import to_numpy

pytestmark = pytest.mark.kernels

FP8 = {"activation_quant": "fp8"}
CASES = [("int4", {}), ("bfloat16", {}), ("int8", {}), ("fp8", FP8), ("mxfp4", FP8)]
cases = pytest.mark.parametrize(("format", "options"), CASES, ids=str)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("format", "options", "inner"), [*((*case, 320) for case in CASES), ("fp8", FP8, 384)], ids=str
)
def test_every_plan_gives_the_same_bits(format, options, inner):
    experts = make_experts(format, shape=(3, 704, inner), biases=(True, True))
    call = make_call(experts, 700)
    y = check(TORCH_CUDA, call, **options)
    on_device = TORCH_CUDA.put(call)
    for variant in range(8):
        for tokens in [*range(1, 20), *range(24, 400, 8), 700]:
            part = rows_of(on_device, slice(0, tokens))
            actual = mk.fused_moe(*part, tuning=everywhere(variant), **options)
            assert_same_bits(actual, y[:tokens])
    plans = {mk.explain(*rows_of(on_device, [0]), tuning=everywhere(v), **options) for v in (0, 1)}
    assert len(plans) == 2


@cases
def test_tuning_changes_no_bits(front, format, options):
    call = front.put(make_call(make_experts(format), 70))
    tuning = mk.tune(*call, **options)
    assert type(tuning) is int
    assert 0 <= tuning < (8**8 if front.device == "cuda" else 1)
    y = to_numpy(mk.fused_moe(*call, **options))
    for tokens in (1, 7, 70):
        part = rows_of(call, slice(0, tokens))
        assert_same_bits(mk.fused_moe(*part, tuning=tuning, **options), y[:tokens])


def test_a_tuning_is_a_natural_number(device):
    call = make_call(make_experts(), 1)
    with pytest.raises(ValueError, match="tuning must be"):
        device.fused_moe(*call, tuning=-1)
    with pytest.raises(TypeError, match="tuning must be an integer"):
        device.fused_moe(*call, tuning=1.5)
    assert mk.tune(*device.put(rows_of(call, slice(0, 0)))) == 0


@cases
@pytest.mark.parametrize("tokens", [1, 200])
def test_launches_need_not_overlap(device, format, options, tokens):
    call = make_call(make_experts(format), tokens)
    expected = check(device, call, **options)
    assert_same_bits(device.fused_moe(*call, pdl=False, **options), expected)


@pytest.mark.parametrize("format", ["int4", "bfloat16", "float16", "nvfp4", "int8"])
@pytest.mark.parametrize("layout", GATE_LAYOUTS)
@pytest.mark.parametrize("hidden", [2048, 7168, 4304])
def test_split_sums_are_right_and_repeat(device, format, layout, hidden):
    experts = make_experts(format, shape=(3, hidden, 48), gate_layout=layout, biases=(True, True))
    call = make_call(experts, 2, dtype="float16" if format == "float16" else "bfloat16")
    y = device.fused_moe(*call, batch_invariant=False)
    assert_matches_reference(y, call)
    for _ in range(3):
        assert_same_bits(device.fused_moe(*call, batch_invariant=False), y)


@pytest.mark.parametrize("format", ["int4", "bfloat16"])
@pytest.mark.parametrize("tokens", [9, 24])
def test_split_sums_of_an_expert_with_many_routes(device, format, tokens):
    call = make_call(make_experts(format, shape=(2, 2048, 48)), tokens)
    assert_matches_reference(device.fused_moe(*call, batch_invariant=False), call)


def check_fp8(device, experts, dtype="bfloat16"):
    call = make_call(experts, 170, dtype=dtype)
    y = check(device, call, **FP8)
    for count in (1, 3, 8, 9):
        assert_same_bits(device.fused_moe(*rows_of(call, slice(0, count)), **FP8), y[:count])


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@pytest.mark.parametrize("inner", [48, 200, 320, 512])
@pytest.mark.parametrize(
    "options",
    [
        *({"gate_layout": layout} for layout in GATE_LAYOUTS),
        {"activation": ActivationType.Relu2},
        {"activation": ActivationType.SwigluBias, "alpha": 1.702, "beta": 1.0, "limit": 2.0},
        {"weight_input": True},
        {"fc1_input_scale": [0.004, 0.01, 0.02], "fc2_input_scale": [0.02, 0.01, 0.005]},
    ],
    ids=str,
)
def test_fp8_activations_with_each_option(device, format, inner, options):
    check_fp8(device, make_experts(format, shape=(3, 400, inner), biases=(True, True), **options))


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@pytest.mark.parametrize("shape", [(3, 3136, 48), (3, 48, 4304), (3, 2048, 2064)], ids=str)
@pytest.mark.parametrize("scales", [{}, {"fc1_input_scale": [0.004, 0.01, 0.02]}], ids=str)
@pytest.mark.cuda
def test_one_token_splits_long_fp8_rows_and_keeps_its_bits(format, shape, scales):
    call = make_call(make_experts(format, shape=shape, biases=(True, True), **scales), 40, top_k=3)
    call[3][1, 0] = -1
    assert_within_bounds(halves(TORCH_CUDA, call, "fp8"))
    call = TORCH_CUDA.put(call)
    alone = [to_numpy(mk.fused_moe(*rows_of(call, [token]), **FP8)) for token in range(40)]
    assert_same_bits(np.concatenate(alone), mk.fused_moe(*call, **FP8))


@pytest.mark.slow
@pytest.mark.parametrize("activation", [a for a in ACTIVATIONS if a.is_gated], ids=str)
@pytest.mark.parametrize("layout", GATE_LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 144, 128), (3, 592, 256)], ids=str)
def test_wide_fp8_tiles_have_the_bits_of_narrow_ones(device, activation, layout, shape):
    experts = make_experts("fp8", shape=shape, activation=activation, gate_layout=layout)
    call = make_call(experts, 400)
    # Some of these values lie on a tie between two codes, which only the bounds allow for.
    assert_within_bounds(halves(device, call, "fp8"))
    plan = mk.explain(*device.put(call), **FP8)
    assert ("tokens in registers" in plan) == ("wgmma" in plan)
    narrow = [device.fused_moe(*rows_of(call, slice(i, i + 50)), **FP8) for i in range(0, 400, 50)]
    assert_same_bits(device.fused_moe(*call, **FP8), np.concatenate(narrow))


@pytest.mark.parametrize("scale_dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("scales", ["block", "row", "matrix", "group"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("inner", [192, 384])
def test_fp8_activations_with_each_kind_of_scale(device, scale_dtype, scales, dtype, inner):
    rng = np.random.default_rng(3)

    def projection(rows, columns):
        groups = -(-columns // 128)
        shape = {
            "block": (3, -(-rows // 128), groups),
            "row": (3, rows, 1),
            "matrix": (3,),
            "group": (3, rows, groups),
        }[scales]
        codes = normal(rng, 3, rows, columns, scale=8, dtype="float8_e4m3fn").view("uint8")
        factors = rng.uniform(0.3, 2, shape) / 8 / columns**0.5
        return mk.Quantized.from_codes("fp8", codes, factors.astype(scale_dtype))

    fc1, fc2 = projection(2 * inner, 448), projection(448, inner)
    experts = mk.Experts(fc1, fc2, activation=ActivationType.Swiglu, gate_layout="gate_up")
    check_fp8(device, experts, dtype)


def test_fp8_blocks_store_their_scales_once():
    q = mk.quantize(normal(np.random.default_rng(4), 2, 300, 256), "fp8")
    assert q.scales.shape == (2, 3, 2, 16)


@pytest.mark.parametrize("tokens", [1, 150])
def test_mxfp4_scales_far_apart_meet_fp8_activations(device, tokens):
    """FC2's rows and groups of columns span 2^60, and FC1 makes up for the columns."""
    rng = np.random.default_rng(5)
    by_column = 2.0 ** np.repeat([10, -20, 0, -5], 128)
    by_row = 2.0 ** rng.integers(-15, 15, (256, 1))
    fc1 = normal(rng, 1, 512, 256) / by_column[:, None]
    fc2 = normal(rng, 1, 256, 512) * by_column * by_row
    fc2[:, ::3, 32:64] = 0
    projections = (mk.quantize(w.astype("float32"), "mxfp4") for w in (fc1, fc2))
    experts = mk.Experts(*projections, activation=ActivationType.Identity)
    call = make_call(experts, tokens, top_k=1)
    y = device.fused_moe(*call, **FP8).astype("float64")
    expected = mk.reference.fused_moe(*call, **FP8)
    assert (row_errors(y / by_row.T, expected / by_row.T) < 0.05).all()


@pytest.mark.parametrize("tokens", [1, 150])
def test_a_group_of_zeros_may_have_any_scale_with_fp8_activations(device, tokens):
    w = normal(np.random.default_rng(6), 1, 64, 256, scale=1e-5)
    w[..., 32:64] = w[:, ::3, 128:224] = 0
    codes = mk.encode(w, "mxfp4")
    codes.scales[(w.reshape(1, 64, 8, 32) == 0).all(axis=3)] = 127
    fc2 = mk.Quantized.from_codes("mxfp4", codes.codes, codes.scales)
    fc1 = make_experts("mxfp4", shape=(1, 64, 256), activation=ActivationType.Relu).fc1
    experts = mk.Experts(fc1, fc2, activation=ActivationType.Relu)
    check(device, make_call(experts, tokens, top_k=1), **FP8)


@pytest.mark.parametrize("tokens", [1, 150])
def test_a_nan_scale_stays_in_its_row_with_fp8_activations(device, tokens):
    codes = mk.encode(normal(np.random.default_rng(6), 1, 64, 256), "mxfp4")
    codes.scales[0, 5, 2] = 255
    fc2 = mk.Quantized.from_codes("mxfp4", codes.codes, codes.scales)
    fc1 = make_experts("mxfp4", shape=(1, 64, 256), activation=ActivationType.Relu).fc1
    call = make_call(mk.Experts(fc1, fc2, activation=ActivationType.Relu), tokens, top_k=1)
    finite = np.isfinite(device.fused_moe(*call, **FP8).astype("float32"))
    assert (finite == (np.arange(64) != 5)).all()


@pytest.mark.parametrize("tokens", [1, 4, 200])
def test_ids_may_be_mapped_to_experts(front, tokens):
    call = make_call(make_experts(), tokens, top_k=4)
    table = np.int32([5, -1, 0, 9, 2, 2, 4, 1, 3, -(2**31)])
    ids = np.random.default_rng(7).integers(-1, 12, (tokens, 4), dtype=np.int32)
    ids[0] = 0, 4, 5, 11
    mapped = np.where((ids >= 0) & (ids < 10), table[ids % 10], -1).astype(np.int32)
    expected = check(front, [*call[:3], mapped])
    assert_same_bits(front.fused_moe(*call[:3], ids, expert_map=table), expected)
    with pytest.raises(TypeError, match="expert_map must be int32"):
        front.fused_moe(*call, expert_map=table.astype(np.int16))
