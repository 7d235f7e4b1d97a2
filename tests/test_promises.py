"""Same bits, isolation between tokens, and bounded memory."""

import concurrent.futures
import dataclasses

import numpy as np
import pytest

import moekern as mk
from layers import (
    ACTIVATIONS,
    BF16,
    FORMATS,
    PLAIN,
    assert_matches_reference,
    assert_same_bits,
    check,
    make_call,
    make_experts,
    make_weights,
    repeated,
    rows_of,
)

pytestmark = pytest.mark.kernels

CASES = [
    ("int4", "bfloat16"),
    ("bfloat16", "bfloat16"),
    ("float16", "float16"),
    ("int4", "float32"),
    ("mxfp4", "bfloat16"),
    ("fp8", "float16"),
]
cases = pytest.mark.parametrize(("format", "dtype"), CASES)


@cases
def test_a_token_does_not_depend_on_its_batch(device, format, dtype):
    call = make_call(
        make_experts(format, shape=(2, 640, 384), biases=(True, True)), 600, dtype=dtype
    )
    y = check(device, call)
    on_device = device.put(call)
    # Every token goes to both experts, so these sizes meet every tile width.
    for tokens in [*range(1, 35), *range(40, 160, 8), 121, 129, 145, 241, 289]:
        rows = slice(tokens, 2 * tokens)
        assert_same_bits(mk.fused_moe(*rows_of(on_device, rows)), y[rows])


def test_chunks_give_the_same_bits(device):
    call = make_call(make_experts(shape=(40, 64, 32)), 9000, top_k=32)
    assert "for 9000 tokens" not in mk.explain(*device.put(call))
    y = device.fused_moe(*call)
    rows = np.arange(0, 9000, 103)
    assert_same_bits(check(device, rows_of(call, rows)), y[rows])
    codes = mk.encode(call[0], "mxfp8", scale_layout=mk.ScaleLayout.SWIZZLED_128x4)
    decoded = mk.dequantize(codes).astype(BF16)
    assert_same_bits(device.fused_moe(codes, *call[1:]), device.fused_moe(decoded, *call[1:]))


def test_repeats_give_the_same_bits(device):
    for tokens in (4, 300):
        call = device.put(make_call(make_experts(), tokens, top_k=4))
        first = mk.fused_moe(*call)
        for _ in range(30):
            assert_same_bits(mk.fused_moe(*call), first)


@cases
@pytest.mark.usefixtures("restore_threads")
def test_thread_counts_give_the_same_bits(format, dtype):
    call = make_call(make_experts(format), 150, dtype=dtype)
    results = []
    for threads in (1, 2, 3, 16):
        mk.set_num_threads(threads)
        assert mk.capabilities().cpu_threads == threads
        results.append(mk.fused_moe(*call))
        assert_same_bits(results[-1], results[0])


def test_python_threads_may_share_experts(device):
    experts = make_experts()
    shared = device.put(experts)
    calls = [make_call(experts, tokens, seed=tokens) for tokens in (1, 3, 40, 200) * 6]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda c: device.fused_moe(c[0], shared, *c[2:]), calls))
    for call, y in zip(calls, results, strict=True):
        assert_same_bits(y, device.fused_moe(*call))


@cases
@pytest.mark.parametrize("copies", [1, 30])
def test_ids_outside_the_layer_are_skipped_and_repeats_add(device, format, dtype, copies):
    call = make_call(make_experts(format, biases=(True, True)), 5 * copies, top_k=3, dtype=dtype)
    ids = [[0, -1, 5], [6, 2, 2], [-1, 6, -(2**31)], [2**31 - 1, 1, 1 << 16], [3, 3, 3]]
    call[3] = np.tile(np.int32(ids), (copies, 1))
    call[2][(call[3] < 0) | (call[3] > 5)] = np.nan
    assert not check(device, call)[2].any()


@pytest.mark.parametrize("tokens", [1, 3, 8, 9, 400])
def test_every_slot_on_one_expert_or_on_none(device, tokens):
    call = make_call(make_experts(shape=(8, 128, 64)), tokens, top_k=8)
    call[3][:] = 3
    check(device, call)
    call[3][:] = -1
    assert not device.fused_moe(*call).any()


def test_no_slots_and_no_experts(device):
    assert not device.fused_moe(*make_call(make_experts(), 3, top_k=0)).any()
    x, _, weights, ids = make_call(make_experts(), 3)
    y = device.fused_moe(x, make_experts(shape=(0, 320, 192)), weights, ids)
    assert y.shape == x.shape and not y.any()


@cases
@pytest.mark.parametrize("tokens", [8, 90])
@pytest.mark.parametrize("rounding", [None, "int8", "fp8", "mxfp4", "nvfp4"])
def test_bad_values_stay_in_their_rows(device, format, dtype, tokens, rounding):
    call = make_call(make_experts(format), tokens, dtype=dtype)
    clean = device.fused_moe(*call, activation_quant=rounding)
    call[0][1, 7], call[0][3, 0], call[0][4], call[2][6, 1] = (
        np.nan,
        np.inf,
        6e4 if dtype == "float16" else 1e30,
        np.nan,
    )
    y = device.fused_moe(*call, activation_quant=rounding)
    others = np.setdiff1d(np.arange(tokens), [1, 3, 4, 6])
    assert_same_bits(y[others], clean[others])
    assert np.isnan(y[[1, 6]].astype("float32")).all()
    assert not np.isfinite(y[3].astype("float32")).any()


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: a.name)
def test_no_activation_hides_a_nan(device, activation):
    call = make_call(make_experts(activation=activation), 2)
    call[0][1, 0] = np.nan
    assert np.isnan(device.fused_moe(*call).astype("float32")).all(axis=1).tolist() == [False, True]


@pytest.mark.parametrize("format", PLAIN + FORMATS)
@pytest.mark.parametrize("tokens", [2, 70])
def test_unused_experts_may_hold_anything(device, format, tokens):
    def weights(shape):
        w = make_weights(np.random.default_rng(3), shape, "float32")
        w[0], w[2] = np.nan, np.inf
        return w.astype(format) if format in PLAIN else mk.quantize(w, format)

    experts = dataclasses.replace(
        make_experts(), fc1=weights((3, 96, 328)), fc2=weights((3, 328, 48))
    )
    call = make_call(experts, tokens, top_k=1)
    call[3][:] = 1
    check(device, call)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_huge_and_tiny_scales(device, format, dtype, size):
    rng = np.random.default_rng(4)
    fc1, fc2 = (
        make_weights(rng, (3, 128, 256), format, size),
        make_weights(rng, (3, 256, 128), format, 1 / size),
    )
    for tokens in (2, 70):
        check(
            device,
            make_call(mk.Experts(fc1, fc2, activation=mk.ActivationType.Relu), tokens, dtype=dtype),
        )


@pytest.mark.parametrize("tokens", [2, 70])
def test_an_fp16_intermediate_may_exceed_fp16(device, tokens):
    experts = make_experts("float16", scale=400)
    experts = dataclasses.replace(experts, fc2=experts.fc2 / np.float16(256))
    assert np.abs(check(device, make_call(experts, tokens, dtype="float16"))).max() > 300


@cases
@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("shape", [(4, 320, 192), (4, 136, 72), (4, 101, 37)], ids=str)
def test_only_the_buffers_are_written_and_their_contents_do_not_matter(
    device, format, dtype, tokens, shape
):
    call = make_call(make_experts(format, shape=shape), tokens, dtype=dtype)
    call[3][1, 0] = -1
    expected, on_device = check(device, call), device.put(call)
    size = mk.workspace_size(*on_device)
    for poison in (0x00, 0x7F, 0xFF):
        scratch = device.put(np.full(size + 2001, poison, np.uint8))
        out = device.put(np.full((tokens + 2, shape[1] + 3), 7, dtype))
        mk.fused_moe(*on_device, out=out[1:-1, 1:-2], workspace=scratch[1001:-1000])
        assert_same_bits(out[1:-1, 1:-2], expected)
        out[1:-1, 1:-2] = 7
        assert (out == 7).all()
        assert (scratch[:1001] == poison).all() and (scratch[-1000:] == poison).all()
    assert_same_bits(on_device[0], call[0])


def test_the_workspace_is_monotonic_and_bounded(device):
    experts = device.put(make_experts(shape=(8, 7168, 32)))

    def size(tokens):
        x, weights, ids = (
            repeated(device, np.zeros(columns, dtype), tokens, columns)
            for columns, dtype in [(7168, BF16), (8, "float32"), (8, "int32")]
        )
        return mk.workspace_size(x, experts, weights, ids)

    sizes = [size(tokens) for tokens in (0, 1, 8, 9, 100, 4096, 8000, 9000, 32000, 10**7, 2**33)]
    assert sizes == sorted(sizes)
    assert sizes[1] < 2**20 and sizes[-1] < 2**30


@cases
@pytest.mark.parametrize("tokens", [3, 70])
def test_strided_inputs_give_the_same_bits(device, format, dtype, tokens):
    call = make_call(make_experts(format), tokens, dtype=dtype)
    expected = check(device, call)
    views = [
        lambda a: device.put(a.T.copy()).T,
        lambda a: device.put(a.repeat(2, axis=1))[:, ::2],
        lambda a: device.put(np.pad(a, [(0, 0), (1, 0)]))[:, 1:],
        lambda a: device.put(np.pad(a, [(0, 0), (8, 8)]))[:, 8:-8],
    ]
    for view in views:
        assert_same_bits(
            mk.fused_moe(view(call[0]), device.put(call[1]), view(call[2]), view(call[3])), expected
        )


@pytest.mark.parametrize("dtype", PLAIN)
@pytest.mark.parametrize("tokens", [3, 70])
def test_strided_weights(device, dtype, tokens):
    call = make_call(make_experts(dtype), tokens, dtype=dtype)
    x, experts, weights, ids = device.put(call)
    transposed = device.put(call[1].fc1.swapaxes(1, 2).copy()).swapaxes(1, 2)
    padded = device.put(np.pad(call[1].fc2, [(0, 0), (1, 2), (8, 16)], constant_values=np.nan))[
        :, 1:-2, 8:-16
    ]
    for change in ({"fc1": transposed}, {"fc2": padded}):
        assert_matches_reference(
            mk.fused_moe(x, dataclasses.replace(experts, **change), weights, ids), call
        )


@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("tokens", [1, 70])
def test_weights_beyond_4_gib(device, tokens):
    """Only the last expert is ever touched, so on the CPU the rest takes no memory."""
    call = make_call(make_experts("bfloat16", shape=(1, 1024, 512)), tokens, top_k=1)
    x, small, weights, ids = device.put(call)

    def last_of_many(w):
        shape = (4096, *w.shape[1:])
        many = w.new_empty(shape) if device.framework == "torch" else np.empty(shape, w.dtype)
        many[-1] = w[0]
        return many

    large = dataclasses.replace(small, fc1=last_of_many(small.fc1), fc2=last_of_many(small.fc2))
    assert large.fc1.nbytes == 2**33
    assert_same_bits(mk.fused_moe(x, large, weights, ids + 4095), check(device, call))


def test_wide_layers_give_the_same_bits(device):
    """On the CPU, FC1's output for this batch takes several waves."""
    call = make_call(
        make_experts(shape=(3, 64, 4096), weight_input=True, biases=(True, False)), 300
    )
    assert_same_bits(device.fused_moe(*rows_of(call, slice(290, 300))), check(device, call)[290:])
