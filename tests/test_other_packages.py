"""Agreement with independent implementations: torchao, gguf, ONNX Runtime and transformers."""

import numpy as np
import pytest
import torch

import moekern as mk
from benchmarks.qmoe import QMoE
from fronts import Front
from layers import assert_same_bits, make_call, normal, row_errors
from moekern.frameworks import to_numpy
from packages import module_or_skip

TORCH = Front("torch", "cpu")


def wide_values(dtype="float32"):
    rng = np.random.default_rng(0)
    sizes = 2.0 ** rng.uniform(-12, 12, (256, 16)).repeat(32, axis=1)
    return (normal(rng, 256, 512) * sizes).astype(dtype)


def as_bytes(tensor):
    return to_numpy(tensor.contiguous().view(torch.uint8))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp6", "mxfp4"])
@pytest.mark.parametrize("rule", ["floor", "round_up"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_mx_quantizers_match_torchao(device, format, rule, dtype):
    mx = module_or_skip("torchao.prototype.mx_formats.mx_tensor")
    element = {"mxfp8": torch.float8_e4m3fn, "mxfp6": "fp6_e2m3", "mxfp4": torch.float4_e2m1fn_x2}[
        format
    ]
    mode = {"floor": mx.ScaleCalculationMode.FLOOR, "round_up": mx.ScaleCalculationMode.RCEIL}[rule]
    x = wide_values(dtype)
    scales, codes = map(as_bytes, mx.to_mx(TORCH.put(x), element, 32, mode))
    if format == "mxfp6":  # torchao keeps a code in each byte
        bits = np.unpackbits(codes[..., None], axis=-1, count=6, bitorder="little")
        codes = np.packbits(bits.reshape(len(x), -1), axis=-1, bitorder="little")
    ours = mk.encode(device.put(x), format, scale_rule=rule)
    assert_same_bits(ours.scales, scales.reshape(len(x), -1))
    assert_same_bits(ours.codes, codes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("per_token", [False, True])
def test_nvfp4_matches_torchao(device, dtype, per_token):
    nv = module_or_skip("torchao.prototype.mx_formats.nvfp4_tensor")
    rng = np.random.default_rng(1)
    x = (normal(rng, 64, 512) * rng.uniform(0.1, 10, (64, 1))).astype(dtype)
    ours = mk.encode(device.put(x), "nvfp4", per_token=per_token)
    for rows in np.split(np.arange(64), 64 if per_token else 1):
        part = TORCH.put(x[rows])
        factor = nv.per_tensor_amax_to_scale(part.abs().max())
        scales, codes = map(as_bytes, nv.nvfp4_quantize(part, 16, factor))
        assert to_numpy(ours.global_scale).flat[rows[0]] == factor.item()
        assert_same_bits(to_numpy(ours.scales)[rows], scales)
        assert_same_bits(to_numpy(ours.codes)[rows], codes)


def test_fp8_matches_torchao(device):
    primitives = module_or_skip("torchao.quantization.quant_primitives")
    x = wide_values()
    for block in ([1, 128], [128, 128], [1, 512], [256, 512]):
        scales = primitives._choose_scale_float8(TORCH.put(x), block)
        codes = primitives._quantize_affine_float8(TORCH.put(x), scales)
        ours = mk.encode(device.put(x), "fp8", block_rows=block[0], group_size=block[1])
        assert_same_bits(ours.scales, scales)
        assert_same_bits(ours.codes, as_bytes(codes))


def test_the_tall_swizzle_matches_torchao(device):
    utilities = module_or_skip("torchao.prototype.mx_formats.utils")
    x = device.put(wide_values()[:150, :352])
    linear = TORCH.put(to_numpy(mk.encode(x, "mxfp4").scales))
    swizzled = mk.encode(x, "mxfp4", scale_layout=mk.ScaleLayout.SWIZZLED_128x4).scales
    assert_same_bits(swizzled, utilities.to_blocked(linear).flatten())


def test_mxfp4_matches_gguf(device):
    gguf = pytest.importorskip("gguf")
    kind, x = gguf.GGMLQuantizationType.MXFP4, wide_values()
    blocks = gguf.quants.quantize(x, kind)
    ours = mk.encode(device.put(x), "mxfp4")
    assert_same_bits(ours.scales, blocks[:, ::17])
    np.testing.assert_array_equal(
        to_numpy(mk.dequantize(ours)), gguf.quants.dequantize(blocks, kind)
    )


# At 2 and 8 bits ONNX Runtime rounds its activations to int8, which is most of the difference.
@pytest.mark.parametrize(("bits", "tolerance"), [(4, 5e-6), (2, 0.04), (8, 0.04)])
@pytest.mark.parametrize("group_size", [32, 128])
def test_integer_layers_match_onnx_runtime(device, bits, tolerance, group_size):
    rng = np.random.default_rng(2)
    dense = TORCH.put([normal(rng, 6, 256, 384, scale=0.05), normal(rng, 6, 384, 128, scale=0.1)])
    fc1, fc2 = (mk.encode(w, f"int{bits}", group_size=group_size) for w in dense)
    packed = (
        mk.Quantized.from_codes(c.format, to_numpy(c.codes), to_numpy(c.scales)) for c in (fc1, fc2)
    )
    experts = mk.Experts(*packed, activation=mk.ActivationType.Swiglu, gate_layout="gate_up")
    x, _, weights, ids = call = make_call(experts, 40, dtype="float32")
    weights /= weights.sum(axis=1, keepdims=True)
    theirs = QMoE(fc1, fc2, 2, "fp32").bind(*TORCH.put([x, weights, ids]))()
    assert row_errors(device.fused_moe(*call), to_numpy(theirs).astype("float64")).max() < tolerance


def test_grouped_routing_matches_deepseek_in_transformers(device):
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    torch.manual_seed(0)
    config = deepseek.DeepseekV3Config(hidden_size=256)
    router = deepseek.DeepseekV3TopkRouter(config).requires_grad_(False)
    router.weight.copy_(torch.eye(256))
    bias, logits = router.e_score_correction_bias.normal_(0, 0.2), torch.randn(50, 256)
    _, expected_weights, expected_ids = router(logits)
    weights, ids = device.route(
        to_numpy(logits),
        8,
        score="sigmoid",
        bias=to_numpy(bias),
        n_group=8,
        topk_group=4,
        scale=2.5,
    )
    expected = torch.zeros(50, 256).scatter(1, expected_ids, expected_weights)
    np.testing.assert_allclose(np.take_along_axis(expected.numpy(), ids, 1), weights, rtol=1e-5)
