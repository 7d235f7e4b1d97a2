"""FlashInfer's quantizers, layouts, router and `bgmv_moe`, against its formulas."""

import ml_dtypes
import numpy as np
import pytest
import torch

from flashinfer_calls import (
    E2M1,
    Call,
    e2m1,
    e2m1_bytes,
    exact,
    floats,
    folded,
    peaks,
    product,
    scale_bytes,
    swizzled,
    to_mx,
    to_nvfp4,
)
from graphs import assert_replays
from layers import ROUNDED_TOLERANCE, TOLERANCE, assert_same_bits, row_errors
from moekern.interop import flashinfer as fi

E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
LAYOUTS = list(fi.SfLayout)


@pytest.fixture
def on(torch_front):
    return torch_front.device


def sample(device, *shape):
    """Blocks differ in size, and the second row is zeros."""
    rng = np.random.default_rng(0)
    values = product(
        rng.standard_normal(shape), rng.uniform(0.1, 2, (*shape[:-1], shape[-1] // 16))
    )
    values[..., 1:2, :] = 0
    return floats(values, torch.bfloat16).to(device)


def arranged(cells, layout):
    if layout == fi.SfLayout.layout_linear:
        return torch.tensor(cells)
    return swizzled(cells, 128 if layout == fi.SfLayout.layout_128x4 else 8)


def assert_equal(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.cpu().view(torch.uint8), expected.cpu().view(torch.uint8))


def assert_nearest(codes, values):
    """A tie may go either way, as the quotient is rounded to float32 first."""
    codes = codes.cpu().numpy()
    elements = E2M1[np.stack([codes & 15, codes >> 4], -1).reshape(values.shape)]
    assert (np.abs(elements - values) <= np.abs(e2m1(values) - values) + 1e-5).all()


def over_scales(values, scales):
    return values / np.where(scales == 0, np.inf, scales).repeat(16, -1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nvfp4(on, layout):
    x = sample(on, 131, 96)
    codes, scales = fi.nvfp4_quantize(x, torch.tensor([256.0], device=on), layout)
    expected = to_nvfp4(exact(x), 256)[1]
    assert_equal(scales, arranged(scale_bytes(expected, E4M3), layout))
    assert_nearest(codes, over_scales(exact(x) * 256, expected))
    flags = layout != fi.SfLayout.layout_linear, layout == fi.SfLayout.layout_8x4
    for actual, wanted in zip(
        fi.fp4_quantize(x, 1 / 256, 16, False, *flags, True), (codes, scales), strict=True
    ):
        assert_equal(actual, wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("inverse", [1 / 2688, 1 / 1536])
def test_nvfp4_per_token(on, layout, inverse):
    x = sample(on, 131, 96)
    codes, scales, factors = fi.nvfp4_quantize_per_token_cute_dsl(
        x, torch.tensor(inverse, device=on), int(layout)
    )
    expected = peaks(exact(x), 96) * inverse
    np.testing.assert_allclose(exact(factors), expected[:, 0], rtol=2e-7)
    values = exact(x) / np.where(expected == 0, 1, expected)
    linear = fi.nvfp4_quantize_per_token_cute_dsl(x, inverse, 2)[1].cpu().numpy()
    assert_equal(scales, arranged(linear, layout))
    cells, ideal = linear.view(E4M3).astype(np.float64), peaks(values, 16) / 6
    assert (np.abs(cells - ideal) <= np.abs(to_nvfp4(values, 1)[1] - ideal) + 1e-6 * ideal).all()
    assert_nearest(codes, over_scales(values, cells))
    again = fi.nvfp4_quantize(x, inverse, layout, per_token_activation=True, out_scale=2.0)
    for actual, wanted in zip(again, (codes, scales, 2 * factors), strict=True):
        assert_equal(actual, wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mxfp4(on, layout):
    x = sample(on, 3, 45, 96)
    codes, scales = fi.mxfp4_quantize(x, sfLayout=layout)
    elements, expected = to_mx(exact(x), e2m1, 6)
    assert_equal(codes, e2m1_bytes(elements))
    assert_equal(scales, arranged(scale_bytes(expected.reshape(135, 3), E8M0), layout))


@pytest.mark.parametrize(
    "options, layout, width",
    [
        ({}, LAYOUTS[0], 96),
        ({"sf_swizzle_layout": LAYOUTS[1]}, LAYOUTS[1], 96),
        ({"is_sf_swizzled_layout": False, "alignment": 128}, LAYOUTS[2], 128),
    ],
)
def test_mxfp8(on, options, layout, width):
    x = sample(on, 131, 96)
    codes, scales = fi.mxfp8_quantize(x, **options)
    elements, expected = to_mx(np.pad(exact(x), ((0, 0), (0, width - 96))))
    assert_equal(codes, floats(elements, torch.float8_e4m3fn))
    assert_equal(scales, arranged(scale_bytes(expected, E8M0), layout).flatten())


def test_a_column_major_input_is_quantized_by_columns(on):
    x = sample(on, 48, 96)
    for actual, expected in zip(fi.fp4_quantize(x.T), fi.fp4_quantize(x), strict=True):
        assert_equal(actual.T, expected)


def test_quantizers_take_no_rows(on):
    x = sample(on, 2, 128)[:0]
    assert [t.shape for t in fi.nvfp4_quantize(x, 1.0)] == [(0, 64), (0, 8)]
    assert [t.shape for t in fi.mxfp8_quantize(x)] == [(0, 128), (0,)]
    assert [t.shape for t in fi.nvfp4_quantize_per_token_cute_dsl(x, 1.0)] == [
        (0, 64),
        (0, 8),
        (0,),
    ]


def test_the_quantizers_feed_the_layer(on):
    given = Call("nvfp4").on(on)
    given["quant_scales"][0] = torch.tensor(128.0, device=on)
    codes, scales = fi.fp4_quantize(given["input"], given["quant_scales"][0])
    packed = fi.cutlass_fused_moe(**given | {"input": codes, "input_sf": scales})[0]
    assert (
        row_errors(packed, exact(fi.cutlass_fused_moe(**given)[0])).max()
        <= ROUNDED_TOLERANCE["nvfp4"]
    )


def test_interleaving(on):
    rng = np.random.default_rng(0)
    cells = rng.integers(0, 256, (3, 192, 12), np.uint8)
    given = torch.tensor(cells, device=on)
    assert_equal(fi.interleave_moe_scales_for_sm90_mixed_gemm(given), folded(cells, 4, 16))
    halves = given.view(torch.bfloat16)
    expected = folded(cells.view(np.int16), 1, 8).view(torch.bfloat16)
    assert_equal(fi.interleave_moe_scales_for_sm90_mixed_gemm(halves, 128), expected)
    assert_equal(fi.block_scale_interleave(given[..., :10]), swizzled(cells[..., :10]).flatten())
    for kind in ("fp4", "int4"):  # the layer's tests give it raw codes
        assert_equal(fi.interleave_moe_weights_for_sm90_mixed_gemm(given, kind), given)


@pytest.mark.parametrize("n_group, topk_group", [(1, 1), (8, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_topk_deepseek(on, n_group, topk_group, dtype):
    rng = np.random.default_rng(0)
    scores, bias = floats(rng.standard_normal((7, 64)), dtype), floats(rng.normal(-1, 0.3, 64))
    values, ids = (
        torch.empty(7, 6, dtype=dtype, device=on),
        torch.empty(7, 6, dtype=torch.int32, device=on),
    )
    replay = torch.full((9, 6), -1, dtype=torch.int16, device=on)
    fi.fused_topk_deepseek(
        scores.to(on), bias.to(on), n_group, topk_group, 6, 2.5, values, ids, True, replay
    )

    s = 1 / (1 + np.exp(-exact(scores)))
    c = (s + exact(bias)).reshape(7, n_group, -1)
    places = np.argsort(np.argsort(-np.sort(c)[..., -2:].sum(-1)))
    best = np.argsort(-np.where(places[..., None] < topk_group, c, -np.inf).reshape(7, 64))[:, :6]
    chosen = np.take_along_axis(s, best, 1)
    assert ids.tolist() == best.tolist()
    assert replay.tolist() == best.tolist() + [[-1] * 6] * 2
    expected = 2.5 * chosen / chosen.sum(1, keepdims=True)
    assert row_errors(values, expected).max() <= TOLERANCE[str(dtype).removeprefix("torch.")]


def make_pairs(device, tokens=6, pairs=40, dtype=torch.bfloat16, seed=0):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return floats(rng.standard_normal(shape), dtype).to(device)

    def indices(count, size):
        # 2**32 would be 0 if it were cut to 32 bits.
        return torch.tensor(
            rng.choice([*range(count)] * 3 + [-1, -5, count, 2**32], size), device=device
        )

    return {
        "x": normal(tokens, 72),
        "lora_a_weights": [normal(2, 3, rank, 72) for rank in (8, 5)],
        "lora_b_weights": [normal(2, 3, out, rank) for out, rank in ((40, 8), (23, 5))],
        "sorted_token_ids": indices(tokens, pairs),
        "expert_ids": indices(3, pairs),
        "lora_indices": torch.tensor(
            [1, 0, -1, 2**32, 1, 2][:tokens], dtype=torch.int64, device=device
        ),
        "topk_weights": floats(rng.uniform(0.2, 1, pairs)).to(device),
        "num_experts": 3,
    }


@pytest.mark.parametrize("tokens, pairs", [(6, 40), (6, 0), (0, 0), (0, 3)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_bgmv_moe(on, tokens, pairs, dtype):
    given = make_pairs(on, tokens, pairs, getattr(torch, dtype))
    x, a, b, owners, experts, adapters, weights, _ = given.values()
    expected = np.zeros((tokens, 70))
    for t, e, weight in zip(owners.tolist(), experts.tolist(), weights.tolist(), strict=True):
        if 0 <= t < tokens and 0 <= e < 3 and 0 <= (n := int(adapters[t])) < 2:
            parts = [exact(b[s][n, e]) @ exact(a[s][n, e]) @ exact(x[t]) for s in range(2)]
            expected[t, :63] += weight * np.concatenate(parts)
    y = fi.bgmv_moe(*given.values(), output_dim=70)
    assert y.dtype == x.dtype and expected.any() == bool(tokens and pairs)
    assert (row_errors(y, expected) <= TOLERANCE[dtype]).all()
    assert_same_bits(fi.bgmv_moe(**given), y[:, :63])


X, BYTES = torch.ones(2, 32), torch.ones(1, 64, 4, dtype=torch.uint8)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: fi.fp4_quantize(X, None, 32), "sf_vec_size and sf_use_ue8m0 must"),
        (lambda: fi.fp4_quantize(X, 2.0, 32, True), "global_scale cannot be used with MXFP4"),
        (lambda: fi.fp4_quantize(X, X[0]), "global_scale must be one number"),
        (lambda: fi.fp4_quantize(X[:, :24]), "a multiple of 16"),
        (lambda: fi.fp4_quantize(X, None, 16, False, False, True), "is_sf_8x4_layout cannot"),
        (lambda: fi.fp4_quantize(X, nvfp4_4over6=object()), "nvfp4_4over6 is not"),
        (lambda: fi.mxfp4_quantize(X, "cute-dsl"), "backend must be"),
        (lambda: fi.nvfp4_quantize(X, 1.0, do_shuffle=True), "do_shuffle is not"),
        (lambda: fi.nvfp4_quantize(X, 1.0, sf_vec_size=32), "sf_vec_size must be 16"),
        (lambda: fi.nvfp4_quantize(X, 1.0, out_scale=2.0), "out_scale needs per_token"),
        (lambda: fi.nvfp4_quantize(X, 1.0, expanded_idx_to_permuted_idx=X), "expanded_idx_to"),
        (lambda: fi.mxfp8_quantize(X, alignment=48), "alignment must be"),
        (lambda: fi.interleave_moe_weights_for_sm90_mixed_gemm(BYTES, "fp4_fp8"), "quant_type"),
        (lambda: fi.interleave_moe_scales_for_sm90_mixed_gemm(BYTES[:, :48]), "got 48 and 128"),
        (lambda: fi.interleave_moe_scales_for_sm90_mixed_gemm(BYTES, 48), "group_size must"),
        (lambda: fi.fused_topk_deepseek(X, X[0], 1, 1, 2, 1.0, X, X.int()), "topk_values must"),
        (lambda: fi.bgmv_moe(**make_pairs("cpu"), output_dim=62), "output_dim must be at least"),
        (lambda: fi.bgmv_moe(**make_pairs("cpu") | {"num_experts": 4}), "lora_a_weights must"),
        (lambda: fi.bgmv_moe(**make_pairs("cpu") | {"lora_b_weights": []}), "for each slice"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.cuda
def test_serial_launch_is_refused_where_the_op_has_no_such_option():
    with pytest.raises(ValueError, match="enable_pdl=False"):
        fi.mxfp8_quantize(X.cuda(), enable_pdl=False)


@pytest.mark.cuda
def test_cuda_graph_replays_with_new_inputs():
    def work(**pairs):
        x, factor = pairs["x"][:, :64], pairs["topk_weights"][:1]
        values, ids = x.new_empty(6, 2), x.new_empty(6, 2, dtype=torch.int32)
        fi.fused_topk_deepseek(x, x[0], 4, 2, 2, 2.5, values, ids)
        per_token = fi.nvfp4_quantize_per_token_cute_dsl(x, 1 / 2688)
        quantized = *fi.fp4_quantize(x, factor), *fi.mxfp8_quantize(x), *per_token
        return fi.bgmv_moe(**pairs), values, ids, *quantized

    given, new = make_pairs("cuda"), make_pairs("cuda", seed=1)
    new |= {name: value for name, value in given.items() if isinstance(value, list)}
    assert_replays(work, given, new, assert_equal)
