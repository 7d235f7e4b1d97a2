"""Bad input gets an error that names the cause."""

import dataclasses

import numpy as np
import pytest

import fronts
import moekern as mk
from layers import BF16, make_call, make_experts, make_weights
from moekern import ActivationType
from moekern.frameworks import to_numpy


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("index", "value", "error", "message"),
    [
        (
            3,
            zeros(4, 2, dtype="int16"),
            TypeError,
            "fused_moe: topk_indices must be int32, got int16",
        ),
        (
            3,
            zeros(5, 2, dtype="int32"),
            ValueError,
            r"topk_indices must be \[T=4, k\], got \[5, 2\]",
        ),
        (3, zeros(4, 2000, dtype="int32"), ValueError, "k must be from 0 to 1024, got 2000"),
        (2, zeros(4, 3), ValueError, r"topk_weights must be \[T=4, k=2\], got \[4, 3\]"),
        (2, None, TypeError, "topk_weights is required"),
        (2, [[1.0, 1.0]] * 4, TypeError, "topk_weights must be a .* array like x"),
        (0, zeros(4, 319), ValueError, r"x must be \[T, H=320\], got \[4, 319\]"),
        (0, zeros(1, 4, 320), ValueError, r"x must be \[T, H=320\], got \[1, 4, 320\]"),
        (
            0,
            zeros(4, 320, dtype="int32"),
            TypeError,
            "x must be bfloat16, float16 or float32, got int32",
        ),
        (0, "text", TypeError, "x must be a NumPy, torch, JAX or CuPy array, got str"),
        (1, None, TypeError, "experts must be an Experts, got NoneType"),
    ],
)
def test_fused_moe_arguments(front, index, value, error, message):
    call = make_call(make_experts(), 4)
    call[index] = value
    with pytest.raises(error, match=message):
        front.fused_moe(*call)


def test_int64_ids(mutable_front):
    x, experts, weights, ids = make_call(make_experts(), 4)
    with pytest.raises(TypeError, match="topk_indices must be int32, got int64"):
        mutable_front.fused_moe(x, experts, weights, ids.astype("int64"))


@pytest.mark.parametrize("rounding", ["int4", "fp16", ""])
def test_unknown_activation_quant(front, rounding):
    with pytest.raises(ValueError, match="activation_quant must be"):
        front.fused_moe(*make_call(make_experts(), 4), activation_quant=rounding)


def test_static_scales_cannot_serve_mx_formats(device):
    with pytest.raises(ValueError, match="static input scale cannot be used with mxfp8"):
        device.fused_moe(*make_call(make_experts(fc2_input_scale=1), 4), activation_quant="mxfp8")


def test_bad_outputs_are_refused_and_left_alone(mutable_front):
    put = mutable_front.put
    call = put(make_call(make_experts(), 4))
    size, out = mk.workspace_size(*call), put(np.ones((4, 320), BF16))
    for options, error, message in [
        ({"out": call[0]}, ValueError, "out must not overlap x"),
        ({"out": out[:3]}, ValueError, r"out must be \[T=4, H=320\], got \[3, 320\]"),
        ({"out": put(zeros(4, 320))}, TypeError, "out must be bfloat16, got float32"),
        (
            {"out": out, "workspace": put(zeros(size - 1, dtype="uint8"))},
            ValueError,
            f"workspace must hold {size} bytes, got {size - 1}",
        ),
        ({"workspace": put(zeros(0, dtype="uint8"))}, ValueError, "workspace must hold"),
        ({"workspace": put(zeros(size))}, TypeError, "workspace must be uint8"),
        (
            {"workspace": put(zeros(2 * size, dtype="uint8"))[::2]},
            ValueError,
            "workspace must be contiguous",
        ),
        (
            {"workspace": call[1].fc1.codes.reshape(-1)},
            ValueError,
            "workspace must not overlap fc1 codes",
        ),
    ]:
        with pytest.raises(error, match=message):
            mk.fused_moe(*call, **options)
    assert (to_numpy(out) == 1).all()


def test_unwritable_outputs():
    call = make_call(make_experts(), 4)
    out = zeros(4, 320, dtype=BF16)
    with pytest.raises(ValueError, match="out must not overlap itself"):
        mk.fused_moe(*call, out=np.lib.stride_tricks.as_strided(out, strides=(2, 2)))
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out must be writable"):
        mk.fused_moe(*call, out=out)


def test_jax_has_no_outputs_to_write(jax_front):
    with pytest.raises(TypeError, match="out cannot be used with JAX"):
        jax_front.fused_moe(*make_call(make_experts(), 4), out=zeros(4, 320, dtype=BF16))


@pytest.mark.cuda
def test_mixed_devices():
    call = make_call(make_experts(), 4)
    on_gpu, on_cpu = fronts.TORCH_CUDA.put(call), fronts.Front("torch", "cpu").put(call)
    with pytest.raises(
        ValueError, match="topk_indices must be on the same device as fc2 codes, cuda:0, got cpu"
    ):
        mk.fused_moe(*on_gpu[:3], on_cpu[3])


@pytest.mark.parametrize("format", ["bfloat16", "int4", "nvfp4"])
def test_fc1_has_twice_the_rows_only_if_gated(front, format):
    gated, plain = (
        front.put(make_experts(format, activation=a))
        for a in (ActivationType.Swiglu, ActivationType.Relu2)
    )
    with pytest.raises(
        ValueError,
        match=r"fc1 must be \[E=6, 2\*I=384, H=320\] because Swiglu is gated, got \[6, 192, 320\]",
    ):
        dataclasses.replace(gated, fc1=plain.fc1)
    with pytest.raises(
        ValueError, match=r"fc1 must be \[E=6, I=192, H=320\] because Relu2 is not gated"
    ):
        dataclasses.replace(plain, fc1=gated.fc1)
    if format != "bfloat16":
        with pytest.raises(ValueError, match=r"fc1 scales must be .* because Relu2 is not gated"):
            dataclasses.replace(plain, fc1=dataclasses.replace(plain.fc1, scales=gated.fc1.scales))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"activation": ActivationType.InvalidType},
            ValueError,
            "valid ActivationType, got InvalidType",
        ),
        ({"activation": 3}, TypeError, "activation must be an ActivationType, got 3"),
        (
            {"gate_layout": None},
            ValueError,
            "gate_layout must be one of .* because Swiglu is gated",
        ),
        ({"gate_layout": "gateup"}, ValueError, 'gate_layout must be one of .* got "gateup"'),
        (
            {"activation": ActivationType.Relu, "fc1": zeros(6, 192, 320)},
            ValueError,
            "Relu is not gated",
        ),
        (
            {"activation": ActivationType.Geglu, "limit": 7},
            ValueError,
            "limit cannot be used with Geglu",
        ),
        ({"alpha": zeros(5)}, ValueError, r"alpha must be \[E=6\], got \[5\]"),
        (
            {"fc1_bias": zeros(6, 192)},
            ValueError,
            r"fc1_bias must be \[E=6, 2\*I=384\] because Swiglu",
        ),
        ({"fc2_bias": zeros(320)}, ValueError, r"fc2_bias must be \[E=6, H=320\]"),
        ({"fc2": zeros(320, 192)}, ValueError, r"fc2 must be \[E, H, I\], got \[320, 192\]"),
        (
            {"fc2": zeros(6, 320, 192, dtype="uint8")},
            TypeError,
            "fc2 must be bfloat16, float16 or float32, got uint8",
        ),
        ({"fc2": zeros(4097, 1, 1)}, ValueError, "number of experts in fc2 must be from 0 to 4096"),
        ({"fc2": None}, TypeError, "fc2 must be a NumPy"),
    ],
)
def test_experts_arguments(front, change, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(front.put(make_experts()), **front.put(change))


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("int3", {}, 'format must be one of "int8", .* got "int3"'),
        ("int4", {"group_size": 48}, "group_size must be 16, 32, 64, 128 or the whole row"),
        ("int4", {"group_size": 0}, "group_size must not be 0"),
        ("mxfp4", {"group_size": 64}, "group_size must be 32 for mxfp4, got 64"),
        ("nvfp4", {"symmetric": False}, "symmetric=False cannot be used with nvfp4"),
        ("int8", {"scale_rule": "round_up"}, "scale_rule cannot be used with int8"),
        ("int8", {"block_rows": 128}, "block_rows must be 1"),
    ],
)
def test_quantize_arguments(front, format, options, message):
    with pytest.raises(ValueError, match=message):
        mk.quantize(front.put(zeros(2, 16, 256)), format, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"scales": zeros(2, 15, 2)},
            ValueError,
            r"scales must be \[E=2, N=16, groups=2\], got \[2, 15, 2\]",
        ),
        ({"scales": zeros(2, 16, 3)}, ValueError, "got 3 groups for K=256"),
        ({"group_size": 64}, ValueError, r"scales must be \[E=2, N=16, groups=4\]"),
        ({"codes": zeros(2, 16, 128, dtype="int8")}, TypeError, "codes must be uint8, got int8"),
        ({"codes": zeros(16, 128, dtype="uint8")}, ValueError, r"codes must be \[E, N, K\]"),
        ({"columns": 250}, ValueError, r"codes must be \[E, N, bytes=125\]"),
        ({"zeros": zeros(2, 16, 1, dtype="uint8")}, ValueError, "zeros must be"),
        ({"zeros": zeros(2, 16, 2), "offsets": zeros(2, 16, 2)}, ValueError, "not both"),
        ({"global_scale": zeros(2, 16)}, ValueError, r"global_scale must be \[E, 2\]"),
        ({"format": "mxfp4"}, TypeError, "scales must be uint8, got float32"),
    ],
)
def test_from_codes_arguments(front, change, error, message):
    arguments = {
        "format": "int4",
        "codes": zeros(2, 16, 128, dtype="uint8"),
        "scales": zeros(2, 16, 2),
    }
    with pytest.raises(error, match=message):
        mk.Quantized.from_codes(**front.put(arguments | change))


def test_forged_weights_cannot_reach_a_kernel(device):
    q = device.put(make_weights(np.random.default_rng(0), (2, 32, 256), "int4"))
    for change in (
        {"rows": 64},
        {"columns": 512},
        {"format": "mxfp6"},
        {"scales": q.scales[:1]},
        {"codes": q.codes[:, :1]},
    ):
        with pytest.raises(ValueError, match="must be"):
            mk.dequantize(dataclasses.replace(q, **change))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k must be from 1 to 12, got 0"),
        ({"top_k": 10**12}, "top_k must be from 1 to 12"),
        ({"top_k": 4, "n_group": 4}, "top_k must be from 1 to 3, got 4"),
        ({"n_group": 5}, "n_group must divide E=12, got 5"),
        ({"topk_group": 2}, "topk_group must be from 1 to 1, got 2"),
        ({"score": "tanh"}, 'score must be one of "softmax"'),
        ({"bias": zeros(11)}, r"bias must be \[E=12\]"),
        ({"logits": zeros(12)}, r"logits must be \[T, E\], got \[12\]"),
    ],
)
def test_route_arguments(front, options, message):
    with pytest.raises(ValueError, match=message):
        front.route(**{"logits": zeros(3, 12), "top_k": 2} | options)
