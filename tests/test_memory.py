"""No op depends on where its buffers lie or on what they held, or touches anything beside them."""

import numpy as np
import pytest

import moekern as mk
from layers import (
    BF16,
    FORMATS,
    PLAIN,
    assert_same_bits,
    check,
    make_call,
    make_experts,
    normal,
    repeated,
    rows_of,
)
from moekern import stages
from moekern.frameworks import to_numpy
from ops import LAYERS, OPS, assert_all_same_bits, each_of, every_op
from placements import Far, Guarded, Placement, Strided, placed, reserve, view

pytestmark = pytest.mark.kernels


def assert_unmoved_by(placements, call):
    expected = call()
    for placement in placements:
        with placed(placement):
            assert_all_same_bits(call(), expected)


@every_op
def test_guard_pages(device, make):
    call = make(70, 0).on(device)
    for tokens in (0, 1, 2, 7, 70):
        assert_unmoved_by([Guarded(at_end=False), Guarded(at_end=True)], call[:tokens])


@pytest.mark.parametrize("name", ["int2-ragged", "fp16-padded", "fp8-by-fp8"])
def test_guard_pages_at_every_batch_size(device, name):
    call = LAYERS[name](129, 0).on(device)
    for tokens in range(1, 130):
        assert_unmoved_by([Guarded(at_end=True)], call[:tokens])


@pytest.mark.parametrize("format", PLAIN + FORMATS)
@pytest.mark.parametrize("shape", [(2, 1, 1), (2, 33, 17), (2, 64, 64), (2, 577, 65)], ids=str)
def test_guard_pages_beside_every_format(device, format, shape):
    call = device.put(make_call(make_experts(format, shape=shape, biases=(True, True)), 40))
    for options in ({}, {"activation_quant": "int8"}):
        expected = mk.fused_moe(*call, **options)
        for tokens, at_end in [(1, True), (9, True), (40, True), (40, False)]:
            with placed(Guarded(at_end)):
                y = mk.fused_moe(*rows_of(call, slice(tokens)), **options)
            assert_same_bits(y, expected[:tokens])


@every_op
@pytest.mark.parametrize("tokens", [3, 70])
def test_poisoned_outputs_workspaces_and_margins(device, make, tokens):
    assert_unmoved_by(map(Placement, (0x00, 0x7F, 0xFF)), make(tokens, 0).on(device))


def strides_on(device, **options):
    """torch has no negative strides."""
    kinds = [k for k in Strided.KINDS if k != "reversed" or device.framework != "torch"]
    return [Strided(kind, **options) for kind in kinds]


@every_op
@pytest.mark.parametrize("tokens", [3, 70])
def test_unaligned_and_strided_views(device, make, tokens):
    assert_unmoved_by(strides_on(device, moves_weights=False), make(tokens, 0).on(device))


@each_of(LAYERS)
@pytest.mark.parametrize("tokens", [3, 70])
def test_unaligned_and_strided_weights(device, make, tokens):
    """They may take another kernel, and so give other bits."""
    call = make(tokens, 0)
    for placement in strides_on(device, moves_weights=True):
        with placed(placement):
            results = call.results(device)
        call.check(results)


@pytest.mark.usefixtures("much_memory")
def test_rows_past_32_bit_offsets(device):
    for name, make in OPS.items():
        outputs = 7 if "tail" in name else 4 if "encode" in name else 2 if "route" in name else 1
        for tokens in (2, 24):
            assert_unmoved_by(map(Far, range(outputs)), make(tokens, 0).on(device))


@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("format", ["int4", "mxfp6", "fp8"])
def test_quantized_weights_past_32_bit_offsets(device, format):
    """Only the last expert is ever touched."""
    call = make_call(make_experts(format, shape=(1, 2048, 1088)), 70, top_k=1)
    expected, (x, small, weights, ids) = check(device, call), device.put(call)

    def last_of_many(array):
        shape, dtype = (4096, *array.shape[1:]), to_numpy(array[:0]).dtype.name
        many = view(reserve(array, 4096 * array.nbytes), 0, shape, dtype)
        many[-1] = array[0]
        return many

    large = mk.pytree.map_arrays(last_of_many, small)
    assert large.fc2.codes.nbytes > 2**32
    for tokens in (1, 70):
        y = mk.fused_moe(x[:tokens], large, weights[:tokens], ids[:tokens] + 4095)
        assert_same_bits(y, expected[:tokens])


@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("hidden", [1024, 1027])
def test_combine_past_32_bit_offsets(device, hidden):
    shape, rng = (2050, 1024, hidden), np.random.default_rng(0)
    last = device.put(normal(rng, 1, *shape[1:], dtype="bfloat16"))
    rows = view(reserve(last, 2 * np.prod(shape)), 0, shape, "bfloat16")
    rows[-1] = last[0]
    ids = np.full(shape[:2], -1, np.int32)
    ids[-1] = 0
    y = to_numpy(stages.combine(rows, None, device.put(ids), dtype="float32"))
    np.testing.assert_allclose(y[-1], to_numpy(last[0]).astype(float).sum(axis=0), atol=1e-3)
    assert not y[:-1].any()


@pytest.mark.slow
@pytest.mark.usefixtures("much_memory")
def test_a_batch_whose_routes_pass_32_bit_offsets(device):
    tokens = 37450
    experts = make_experts(shape=(8, 7168, 16), activation=mk.ActivationType.Silu)
    call = make_call(experts, 50, top_k=8)
    order = np.resize(np.arange(50), tokens)
    assert tokens * 8 * 7168 > 2**31
    assert_same_bits(device.fused_moe(*rows_of(call, order)), check(device, call)[order])


@pytest.mark.slow
@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_quantizers_past_32_bit_offsets(device, format):
    """What must be contiguous is written in full here: over 4 GiB of codes."""
    w = normal(np.random.default_rng(0), 1, 1040, 8192 // mk.quantization.BITS[format])
    one, many = (mk.quantize(repeated(device, w, n, *w.shape[1:]), format) for n in (1, 4096))
    assert many.codes.nbytes > 2**32
    for name in ("codes", "scales", "scale_bounds"):
        for expert in (0, 2048, 4095):
            assert_same_bits(getattr(many, name)[[expert]], getattr(one, name))


@pytest.mark.slow
@pytest.mark.usefixtures("much_memory")
def test_swizzled_scales_past_32_bit_offsets(device):
    """A row of one value has a scale and three zeros, and so do all 128 rows of a tile."""
    x, layout = np.full((1, 1), 3, BF16), mk.ScaleLayout.SWIZZLED_128x4
    tile, last = (
        mk.encode(repeated(device, x, rows, 1), "mxfp8", scale_layout=layout).scales
        for rows in (128, 1)
    )
    with placed(Placement()):
        scales = mk.encode(repeated(device, x, 2**29 + 129, 1), "mxfp8", scale_layout=layout).scales
    assert_same_bits(scales[2**31 : 2**31 + 512], tile)
    assert_same_bits(scales[2**31 + 512 :], last)
