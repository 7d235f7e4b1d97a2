"""Shapes, formats and options that hypothesis draws, against the float64 reference."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moekern as mk
import ops
from bounds import UNIT, assert_within_bounds, halves
from fronts import NUMPY
from layers import (
    ACTIVATIONS,
    FORMATS,
    GATE_LAYOUTS,
    PLAIN,
    ROUNDED_TOLERANCE,
    assert_same_bits,
    make_weights,
    normal,
    rows_of,
)
from moekern import ActivationType, stages
from moekern.frameworks import to_numpy
from placements import Guarded, placed

pytestmark = pytest.mark.kernels

one_of = st.sampled_from
seeds, dtypes = st.integers(0, 2**32 - 1), one_of(PLAIN)
near_tiles = st.builds(
    int.__add__, one_of([8, 16, 32, 48, 64, 128, 192, 256, 384]), one_of([0, 0, 0, -1, 1, 8])
)
widths = near_tiles | st.integers(1, 300)
batches = one_of([*range(1, 10), 0]) | st.integers(10, 70)
ranks = one_of([8, 16, 24, 64, 128]) | st.integers(1, 128)
PARAMETERS = {
    ActivationType.Swiglu: ("alpha", "beta", "limit"),
    ActivationType.SwigluBias: ("alpha", "beta", "limit"),
    ActivationType.SwigluStep: ("limit",),
    ActivationType.Situ: ("alpha", "beta"),
}


def fenced():
    return placed(Guarded(at_end=True))


@st.composite
def quantizers(draw, format):
    options = {}
    if format.startswith("int") or format == "fp8":
        options["group_size"] = draw(one_of([None, 16, 32, 64, 128, -1]))
    if format.startswith("int"):
        options["symmetric"] = draw(st.booleans())
    if format.startswith("mx"):
        options["scale_rule"] = draw(one_of(["floor", "round_up"]))
    return options


@st.composite
def layer_calls(draw):
    rng, dtype = np.random.default_rng(draw(seeds)), draw(dtypes)
    count, hidden, inner = draw(st.integers(1, 5)), draw(widths), draw(widths)
    activation, rounding = draw(one_of(ACTIVATIONS)), draw(st.none() | one_of([*ROUNDED_TOLERANCE]))
    rows, formats = inner * (1 + activation.is_gated), one_of(FORMATS + PLAIN)
    first = draw(formats)
    fc1, fc2 = (
        make_weights(rng, shape, format, **draw(quantizers(format)))
        for shape, format in [
            ((count, rows, hidden), first),
            ((count, hidden, inner), draw(st.just(first) | formats)),
        ]
    )
    parameters = PARAMETERS.get(activation, ()) if draw(st.booleans()) else ()
    optional = {name: rng.uniform(0.5, 3, count) for name in parameters}
    optional["fc1_bias"] = normal(rng, count, rows, dtype=draw(dtypes))
    optional["fc2_bias"] = normal(rng, count, hidden, dtype=draw(dtypes))
    if unit := {"int8": 1 / 127, "fp8": 1 / 448, "nvfp4": 1 / 2688}.get(rounding):
        optional |= {f"fc{n}_input_scale": rng.uniform(1, 9, count) * unit for n in (1, 2)}
    experts = mk.Experts(
        fc1,
        fc2,
        activation=activation,
        gate_layout=draw(one_of(GATE_LAYOUTS)) if activation.is_gated else None,
        weight_input=draw(st.booleans()),
        **{name: value for name, value in optional.items() if draw(st.booleans())},
    )
    slots = draw(batches), draw(one_of([1, 2, 3, 4, 5] * 2 + [0]))
    x = normal(rng, slots[0], hidden, scale=draw(one_of([1, 1e-3, 4])), dtype=dtype)
    ids = rng.choice([*range(count)] * 4 + [-1, count, 2**31 - 1], slots).astype(np.int32)
    return [x, experts, normal(rng, *slots, dtype=draw(dtypes)), ids], rounding


@settings(max_examples=4 * settings().max_examples)
@given(layer_calls(), st.slices(70))
def test_the_layer(device, drawn, rows):
    call, rounding = drawn
    with fenced():
        results = halves(device, call, rounding)
    assert_within_bounds(results)
    part = device.fused_moe(*rows_of(call, rows), activation_quant=rounding)
    assert_same_bits(part, results[1][1][rows])


def check_elements(device, call, dtype):
    """For results of about 1, where a short row may cancel."""
    with fenced():
        results = call.results(device)
    for actual, expected in zip(results, call.reference(**call.arguments), strict=False):
        limit = (4 * UNIT[dtype] + 1e-5) * (1 + abs(expected).max(initial=0))
        np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=limit)


@given(batches, seeds, one_of(FORMATS), widths, widths, dtypes, ranks, one_of(GATE_LAYOUTS))
def test_adapters(device, tokens, seed, format, hidden, inner, dtype, rank, gate_layout):
    shape = ops.EXPERTS, hidden, inner
    call = ops.layer(tokens, seed, format, shape, dtype, rank=rank, gate_layout=gate_layout)
    check_elements(device, call, dtype)


@given(batches, seeds, widths, ranks | st.just(140), widths | st.just(1030), dtypes)
def test_bgmv(device, tokens, seed, inputs, rank, outputs, dtype):
    check_elements(device, ops.bgmv(tokens, seed, inputs, rank, outputs, dtype), dtype)


@given(batches, seeds, widths | st.integers(1, 5000), dtypes, st.data())
def test_the_tail(device, tokens, seed, hidden, dtype, data):
    format = data.draw(one_of(["fp8", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]))
    options = {"format": format, "per_token": format == "nvfp4", **data.draw(quantizers(format))}
    if format != "fp8":
        options["scale_layout"] = data.draw(one_of(mk.ScaleLayout))
    call = ops.tail(tokens, seed, hidden, dtype, **options)
    # The norm of a short row magnifies what its sum lost.
    steps = dataclasses.replace(call, reference=lambda **a: call.reference(**a)[: 2 + (hidden > 7)])
    check_elements(device, steps, dtype)
    *_, norm, codes, values = call.results(device)
    expected = mk.encode(norm, **options)
    assert_same_bits(codes, expected.codes)
    assert_same_bits(values, mk.dequantize(expected))


@given(st.data(), seeds, batches, st.integers(1, 9), st.integers(1, 70) | st.just(400))
def test_route(device, data, seed, tokens, groups, size):
    rng, kept = np.random.default_rng(seed), data.draw(st.integers(1, groups))
    choices = {
        "score": one_of(["softmax", "sigmoid", "sqrt_softplus", "identity"]),
        "bias_on": one_of(["score", "logit"]),
        "group_score": one_of(["top2", "max"]),
        "scale": one_of([1.0, 2.5]),
        "top_k": st.integers(1, min(kept * size, 40)),
    }
    options = data.draw(st.fixed_dictionaries(choices)) | {"n_group": groups, "topk_group": kept}
    options["renormalize"] = options["score"] != "identity" and data.draw(st.booleans())
    options["bias"] = normal(rng, groups * size) if data.draw(st.booleans()) else None
    logits = normal(rng, tokens, groups * size, dtype=data.draw(dtypes))
    with fenced():
        weights, indices = device.route(logits, **options)
    expected_weights, expected_indices = mk.reference.route(logits, **options)
    # Keys that differ by less than float32 resolves may come in either order.
    clear = np.ones(tokens, bool)
    for _ in range(8 * (options["bias"] is not None or kept < groups)):
        shaken = logits.astype(float) + 1e-5 * rng.standard_normal(logits.shape)
        shaken_options = options | {"bias": None}
        if options["bias"] is not None:
            shaken_options["bias"] = options["bias"] + 1e-6 * rng.standard_normal(groups * size)
        clear &= (mk.reference.route(shaken, **shaken_options)[1] == expected_indices).all(axis=1)
    np.testing.assert_array_equal(indices[clear], expected_indices[clear])
    np.testing.assert_allclose(weights[clear], expected_weights[clear], rtol=1e-5)
    assert all(len(set(row)) == len(row) for row in indices.tolist())


# The distance between two codes, at most, as a share of the largest magnitude under one scale.
STEP = {"fp8": 1 / 14, "mxfp8": 1 / 4, "mxfp6": 1 / 7, "mxfp4": 1 / 2, "nvfp4": 1 / 2}


@given(st.data(), seeds, one_of(FORMATS), st.integers(0, 3), widths, widths, dtypes)
def test_quantizers(device, data, seed, format, count, rows, columns, dtype):
    size = data.draw(one_of([1, 1e-3] if dtype == "float16" else [1, 1e-20, 1e20]))
    w = normal(np.random.default_rng(seed), count, rows, columns, scale=size, dtype=dtype)
    options = data.draw(quantizers(format))
    with fenced():
        q = mk.quantize(device.put(w), format, **options)
        values = to_numpy(mk.dequantize(q))
    assert_same_bits(values, mk.dequantize(mk.quantize(NUMPY.put(w), format, **options)))
    peak = abs(w.astype(float)).max(initial=0)
    np.testing.assert_allclose(values, mk.reference.dequantize(q), rtol=0, atol=2e-7 * peak)
    # The search for an integer's scale may clip an outlier.
    step = STEP.get(format) or 0.3 + 2.0 ** (1 - mk.quantization.BITS[format])
    np.testing.assert_allclose(values, w.astype(float), rtol=0, atol=step * peak)


@given(seeds, st.integers(0, 3000), st.integers(0, 9), st.integers(0, 300))
def test_sort(device, seed, tokens, top_k, count):
    given_ids = np.random.default_rng(seed).integers(-2, count + 2, (tokens, top_k), np.int32)
    with fenced():
        ids, routes, offsets = map(to_numpy, stages.sort(device.put(given_ids), count))
    used = (given_ids >= 0) & (given_ids < count)
    keys = np.where(used, given_ids, count).ravel()
    np.testing.assert_array_equal(ids, np.where(used, given_ids, -1))
    np.testing.assert_array_equal(routes, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(offsets, np.searchsorted(np.sort(keys), np.arange(count + 1)))
