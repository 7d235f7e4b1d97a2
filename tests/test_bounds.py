"""Every precision against its error bounds. With -s, it prints how near each comes."""

import dataclasses

import numpy as np
import pytest

import moekern as mk
from bounds import assert_typical, assert_within_bounds, halves
from fronts import NUMPY
from layers import FORMATS, PLAIN, ROUNDED_TOLERANCE, make_call, make_experts, normal
from moekern import ActivationType

pytestmark = pytest.mark.kernels

PRECISIONS = [*((dtype, None) for dtype in PLAIN), *(("bfloat16", r) for r in ROUNDED_TOLERANCE)]
PRECISIONS += [("float16", "fp8"), ("float32", "int8")]
precisions = pytest.mark.parametrize(("dtype", "rounding"), PRECISIONS)


@precisions
def test_random_layers(device, dtype, rounding):
    shares, errors = [], []
    for seed, format in enumerate(PLAIN + FORMATS):
        for shape in [(3, 384, 160), (3, 150, 77)]:
            experts = make_experts(format, shape=shape, seed=seed, biases=(seed % 2, seed % 3))
            results = halves(device, make_call(experts, 40, dtype=dtype, seed=seed), rounding)
            shares.append(assert_within_bounds(results))
            errors.append(assert_typical(results, dtype, rounding))
    print(f"\n{device} {dtype} {rounding}: {max(shares):.2f} of the bound, {max(errors):.1e} off")


def _outlier(w):
    w[..., ::37, :] *= 30
    return w


def _spread(w):
    return w * np.exp2(-np.arange(w.shape[1]) * 7 % -25).astype("float32")[:, None]


AWKWARD = {
    "one value dominates": _outlier,
    "rows far apart": _spread,
    "zero and tiny blocks": lambda w: (
        w * np.resize(np.float32([1, 0, 1e-30]).repeat(32), w.shape[2])
    ),
    "all zero": np.zeros_like,
    "errors of one sign": lambda w: np.full_like(w, 0.0123),
    "sums that cancel": lambda w: np.resize(np.float32([0.1, -0.1]), w.shape) + w / 1000,
}


@precisions
@pytest.mark.parametrize("data", AWKWARD)
def test_awkward_layers(device, dtype, rounding, data):
    """No fixed relative error holds for these."""
    rng = np.random.default_rng(0)
    for format in [dtype, *FORMATS]:
        w = [AWKWARD[data](normal(rng, 1, *s, scale=0.05)) for s in ((96, 272), (272, 48))]
        options = {"symmetric": False} if format in ("int2", "int6") else {}
        w = [a.astype(format) if format in PLAIN else mk.quantize(a, format, **options) for a in w]
        experts = mk.Experts(*w, activation=ActivationType.Swiglu, gate_layout="gate_up")
        call = make_call(experts, 12, top_k=1, dtype=dtype)
        call[0][:4] = np.float32([1.003, 0.3, -0.7, 0])[:, None]
        assert_within_bounds(halves(device, call, rounding))


def _without_last_column(weights):
    return weights * (np.arange(weights.shape[2]) < weights.shape[2] - 1).astype(weights.dtype)


MISTAKES = {
    "gate and up swapped": lambda e: {"gate_layout": "up_gate"},
    "no clamp": lambda e: {"limit": None},
    "no fc1 bias": lambda e: {"fc1_bias": None},
    "no fc2 bias": lambda e: {"fc2_bias": None},
    "a column of fc1 skipped": lambda e: {"fc1": _without_last_column(e.fc1)},
    "a column of fc2 skipped": lambda e: {"fc2": _without_last_column(e.fc2)},
}


@precisions
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_layer_breaks_both_bounds(dtype, rounding, mistake):
    experts = make_experts(dtype, shape=(2, 150, 77), biases=(True, True), limit=2)
    call = make_call(experts, 20, dtype=dtype)

    class Wrong:
        def put(self, call):
            return [call[0], dataclasses.replace(experts, **MISTAKES[mistake](experts)), *call[2:]]

    assert_within_bounds(halves(NUMPY, call, rounding))
    results = halves(Wrong(), call, rounding)
    with pytest.raises(AssertionError, match="of their bounds"):
        assert_within_bounds(results)
    with pytest.raises(AssertionError, match="are off by"):
        assert_typical(results, dtype, rounding)
