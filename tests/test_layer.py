"""The layer against float64: every format, activation, option and kind of shape."""

import dataclasses
import itertools

import numpy as np
import pytest

import fronts
import moekern as mk
from layers import (
    ACTIVATIONS,
    BF16,
    FORMATS,
    GATE_LAYOUTS,
    PLAIN,
    TOLERANCE,
    assert_same_bits,
    check,
    make_call,
    make_experts,
    normal,
    row_errors,
    rows_of,
)
from moekern import ActivationType

pytestmark = pytest.mark.kernels


def exact_in_bf16(weights):
    """A GPU rounds each weight to bf16, which can tip a large activation to its next code.

    test_bounds.py takes these formats as they come, with limits that allow for no such tipping.
    """
    powers = np.ldexp(np.sign(weights.scales), np.frexp(weights.scales.astype("float32"))[1] - 1)
    return dataclasses.replace(weights, scales=powers.astype(weights.scales.dtype))


def check_small_and_large(device, experts, dtype="bfloat16", **options):
    """A batch, and its last tokens by themselves, which take other kernels."""
    call = make_call(experts, 75, dtype=dtype)
    y = check(device, call, **options)
    for count in (0, 1, 5):
        rows = slice(75 - count, 75)
        assert_same_bits(device.fused_moe(*rows_of(call, rows), **options), y[rows])


@pytest.mark.parametrize("format", PLAIN + FORMATS)
@pytest.mark.parametrize("shape", [(5, 384, 160), (3, 150, 77)], ids=["aligned", "ragged"])
def test_every_entry_of_the_support_table(device, format, shape):
    entries = [
        e for e in mk.capabilities().support if (e.device, e.format) == (device.device, format)
    ]
    assert len(entries) == 18
    experts = make_experts(format, shape=shape)
    if format in ("int5", "int6"):
        experts = dataclasses.replace(
            experts, fc1=exact_in_bf16(experts.fc1), fc2=exact_in_bf16(experts.fc2)
        )
    for entry in entries:
        rounding = None if entry.activation_quant == "none" else entry.activation_quant
        check_small_and_large(device, experts, entry.dtype, activation_quant=rounding)
        if shape[1] == 384:
            plan = mk.explain(
                *device.put(make_call(experts, 1, dtype=entry.dtype)), activation_quant=rounding
            )
            assert plan.count(f"multiplied in {entry.operand}") == 2


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: a.name)
@pytest.mark.parametrize("format", PLAIN + FORMATS)
def test_run_time_options_pairwise(device, activation, format):
    """Each activation meets each format, and the other options rotate beneath them."""
    turn = ACTIVATIONS.index(activation) + 5 * (PLAIN + FORMATS).index(format)
    experts = make_experts(
        format,
        shape=[(4, 272, 144), (4, 200, 88), (4, 264, 304), (4, 131, 48), (4, 256, 128)][turn % 5],
        activation=activation,
        gate_layout=GATE_LAYOUTS[turn % 3],
        biases=(turn % 4 >= 2, turn % 2 == 1),
        weight_input=turn % 7 == 0,
        scale=2,
    )
    check_small_and_large(device, experts, format if format in PLAIN else "bfloat16")


@pytest.mark.parametrize("format", ["int4", "bfloat16", "int8"])
@pytest.mark.parametrize("layout", GATE_LAYOUTS)
@pytest.mark.parametrize("biases", list(itertools.product([False, True], repeat=2)), ids=str)
def test_gate_layouts_and_biases(device, format, layout, biases):
    check_small_and_large(device, make_experts(format, gate_layout=layout, biases=biases))


@pytest.mark.parametrize("dtype", PLAIN)
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        (ActivationType.SwigluBias, {"alpha": 1.702, "beta": 1.0, "limit": 7.0}),
        (
            ActivationType.SwigluBias,
            {"alpha": np.linspace(0.5, 3, 6), "beta": [0, 1, 2, -1, -2, 3]},
        ),
        (ActivationType.Swiglu, {"limit": np.linspace(1, 6, 6).astype(BF16)}),
        (ActivationType.SwigluStep, {"limit": np.float32(2)}),
        (ActivationType.SwigluStep, {}),
        (ActivationType.Situ, {"alpha": 2, "beta": np.arange(1, 7, dtype="float32")}),
    ],
)
def test_activation_parameters(device, dtype, activation, parameters):
    experts = make_experts(activation=activation, scale=5, biases=(True, False), **parameters)
    check_small_and_large(device, experts, dtype)


@pytest.mark.parametrize("format", ["int8", "int4", "int2", "fp8"])
@pytest.mark.parametrize("group_size", [16, 32, 64, 128, -1])
@pytest.mark.parametrize("dtype", PLAIN)
def test_group_sizes(device, format, group_size, dtype):
    for symmetric in (True, format == "fp8"):
        options = {"group_size": group_size, "symmetric": symmetric}
        check_small_and_large(
            device, make_experts(format, shape=(3, 592, 176), quantize=options), dtype
        )


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("scale_dtype", PLAIN)
@pytest.mark.parametrize("shift", [None, "zeros", "offsets"])
def test_checkpoint_scales_and_zero_points(device, bits, scale_dtype, shift):
    rng = np.random.default_rng(2)

    def projection(rows, columns):
        groups = (4, rows, columns // 128)
        scales = normal(rng, *groups, scale=2.0 ** (1 - bits) / columns**0.5, dtype=scale_dtype)
        points = rng.integers(0, 2**bits, groups, dtype=np.uint8)
        shifts = {
            "zeros": points,
            "offsets": (-scales.astype("float32") * points).astype(scale_dtype),
        }
        return mk.Quantized.from_codes(
            f"int{bits}",
            rng.integers(0, 256, (4, rows, columns * bits // 8), dtype=np.uint8),
            scales,
            global_scale=rng.uniform(0.5, 2, (4, 2)).astype("float32"),
            **({shift: shifts[shift]} if shift else {}),
        )

    experts = mk.Experts(
        projection(512, 384),
        projection(384, 256),
        activation=ActivationType.Swiglu,
        gate_layout="up_gate",
    )
    for dtype in PLAIN:
        check_small_and_large(device, experts, dtype)


@pytest.mark.parametrize(
    "formats",
    [
        ("int4", "int8"),
        ("bfloat16", "mxfp4"),
        ("nvfp4", "float32"),
        ("float16", "int2"),
        ("mxfp6", "fp8"),
    ],
)
@pytest.mark.parametrize("dtype", PLAIN)
def test_projections_may_differ(device, formats, dtype):
    check_small_and_large(device, make_experts(formats[0], fc2_format=formats[1]), dtype)


@pytest.mark.parametrize("format", ["int4", "bfloat16", "mxfp6", "fp8"])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 32, 16),
        (2, 1025, 24),
        (3, 40, 1407),
        (7, 2880, 192),
        (2, 4304, 80),
        (2, 96, 4112),
        (300, 64, 32),
    ],
    ids=str,
)
def test_shapes(device, format, shape):
    check_small_and_large(device, make_experts(format, shape=shape))


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (60, 4), (512, 22), (2048, 32), (4096, 80)])
def test_many_experts_and_slots(device, experts, top_k):
    layer = make_experts(shape=(experts, 64, 32))
    for tokens in (1, 2, 20):
        check(device, make_call(layer, tokens, top_k))


def scalar_layer(gate, up, down, dtype, **options):
    fc1, fc2 = np.array([[[gate], [up]]], dtype), np.array([[[down]]], dtype)
    experts = mk.Experts(
        fc1, fc2, activation=ActivationType.Swiglu, **{"gate_layout": "gate_up"} | options
    )
    return np.ones((1, 1), dtype), experts, np.ones((1, 1), "float32"), np.zeros((1, 1), "int32")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (scalar_layer(1, 2, 1, "float32"), 1.4621),
        (scalar_layer(1, 2, 1, "float32", gate_layout="up_gate"), 1.7616),
        (scalar_layer(20, 20, 1, "float32", limit=10), 99.995),
        (scalar_layer(-np.inf, 2, 1, "float32"), 0),
        (scalar_layer(300, 300, 2**-7, "float16"), 703),
    ],
)
def test_values_worked_out_by_hand(device, call, expected):
    assert device.fused_moe(*call).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: a.name)
def test_activations_element_by_element(device, activation):
    gates = np.concatenate([np.linspace(-9, 9, 1001), [0, 1e-20, -1e-6, 1e-3, 40, -40, 1e4, -1e4]])
    x = np.stack([gates, np.cos(gates) * 30], axis=1).astype("float32")
    fc1 = np.eye(2, dtype="float32")[None, : 1 + activation.is_gated]
    layout = "gate_up" if activation.is_gated else None
    experts = mk.Experts(
        fc1, np.ones((1, 2, 1), "float32"), activation=activation, gate_layout=layout
    )
    call = x, experts, np.ones((len(x), 1), "float32"), np.zeros((len(x), 1), "int32")
    np.testing.assert_allclose(
        device.fused_moe(*call), mk.reference.fused_moe(*call), rtol=2e-5, atol=1e-30
    )


@pytest.mark.parametrize("rounding", ["int8", "fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_activation_quant_is_honoured(device, rounding):
    call = make_call(make_experts("float32"), 40, dtype="float32")
    y = device.fused_moe(*call, activation_quant=rounding)
    rounded = row_errors(y, mk.reference.fused_moe(*call, activation_quant=rounding))
    exact = row_errors(y, mk.reference.fused_moe(*call))
    assert np.median(rounded) < 0.1 * np.median(exact)


@pytest.mark.parametrize(
    ("rounding", "unit"), [("fp8", 1 / 448), ("int8", 1 / 127), ("nvfp4", 1 / 2688)]
)
def test_static_input_scales(device, rounding, unit):
    """They are small enough to clip, so dynamic scales would give another result."""
    scales = {
        "fc1_input_scale": np.linspace(0.5, 2, 6, dtype="float32") * unit,
        "fc2_input_scale": 0.3 * unit,
    }
    check_small_and_large(device, make_experts("fp8", **scales), activation_quant=rounding)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8", {}),
        ("fp8", {"group_size": -1, "block_rows": -1}),
        ("int8", {}),
        ("mxfp8", {"scale_layout": mk.ScaleLayout.SWIZZLED_128x4}),
        ("mxfp4", {}),
        ("nvfp4", {"scale_layout": mk.ScaleLayout.SWIZZLED_8x4}),
        ("nvfp4", {"per_token": True}),
    ],
)
@pytest.mark.parametrize("dtype", PLAIN)
@pytest.mark.parametrize("tokens", [0, 3, 140])
def test_quantized_input(device, format, options, dtype, tokens):
    x, *rest = make_call(make_experts("mxfp4", fc1_input_scale=1e-6), tokens, dtype=dtype)
    codes = mk.encode(x, format, **options)
    values = mk.dequantize(codes)
    y = device.fused_moe(codes, *rest)
    assert y.dtype == dtype
    assert (row_errors(y, mk.reference.fused_moe(values, *rest)) < TOLERANCE[dtype]).all()
    # Only FC2's input is left to round: FC1's static scale would clip everything.
    errors = row_errors(device.fused_moe(codes, *rest, activation_quant="fp8"), y.astype("float64"))
    assert ((errors > 0.01) & (errors < 0.05)).all()


@pytest.mark.cuda
@pytest.mark.parametrize("format", PLAIN + FORMATS)
@pytest.mark.parametrize("dtype", PLAIN)
def test_the_cpu_and_the_gpu_agree(format, dtype):
    call = make_call(make_experts(format, biases=(True, True)), 75, dtype=dtype)
    on_cpu = fronts.NUMPY.fused_moe(*call).astype("float64")
    assert row_errors(fronts.TORCH_CUDA.fused_moe(*call), on_cpu).max() < TOLERANCE[dtype]
