"""The error bounds of docs/promises.md.

Each GEMM is judged on the input that it was given: FC1 on x, and FC2 on the device's own
intermediate. So a value that rounds to a neighbouring code is no excuse for anything.
"""

import dataclasses
import itertools

import numpy as np

import moekern as mk
from layers import BF16, TOLERANCE
from moekern import stages
from moekern.frameworks import to_numpy
from moekern.reference.formats import floats, matrix, round_rows
from moekern.reference.layer import activate

UNIT = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24}
SUM_UNIT = 2.0**-23  # tensor cores truncate
ACTIVATION_ERROR = 2.0**-15
TIE = 2.0**-20  # a quotient in float32 is nearer than this to the exact one
FP16_REACH = 2.0**-19
UNDERFLOW = {"bfloat16": 2.0**-100, "float16": 2.0**-25, "float32": 2.0**-100}


@dataclasses.dataclass
class Estimate:
    """Exact values, how far a result may be from them, and the part of that which is for ties."""

    value: np.ndarray
    bound: np.ndarray
    ties: np.ndarray

    def share_of_bound(self, actual):
        """The largest error of an element, as a share of its bound."""
        return (abs(floats(actual) - self.value) / self.bound).max(initial=0)

    def row_error(self, actual):
        """The largest relative error of a token, in the 2-norm."""
        excess = np.maximum(abs(floats(actual) - self.value) - self.ties, 0)
        error, size = (np.sqrt((a**2).sum(tuple(range(1, a.ndim)))) for a in (excess, self.value))
        return (error / (size + 1e-300)).max(initial=0)


def _magnitudes(weights, expert):
    """With zero points or offsets, a weight counts as the largest that its group can hold."""
    if getattr(weights, "zeros", None) is None:
        return abs(matrix(weights, expert))
    ends = (dataclasses.replace(weights, codes=np.full_like(weights.codes, c)) for c in (0, 255))
    return np.maximum(*(abs(matrix(end, expert)) for end in ends))


def _value(experts, name, expert):
    array = getattr(experts, name)
    return None if array is None else float(array[expert])


def _project(experts, name, expert, rows, factor, dtype, rounding):
    weights, bias = getattr(experts, name), getattr(experts, f"{name}_bias")
    w, sizes = matrix(weights, expert), _magnitudes(weights, expert)
    doubt = np.zeros_like(rows)
    if rounding:
        scale = _value(experts, f"{name}_input_scale", expert)
        tilts = itertools.product((1 - TIE, 1 + TIE), repeat=2)
        others = [round_rows(rows, rounding, scale, tilt) for tilt in tilts]
        rows = round_rows(rows, rounding, scale)
        doubt = abs(others - rows).max(axis=0)
    inputs, operand = abs(rows) + doubt, "bfloat16" if rounding else dtype
    if operand == "float16":
        sizes = np.maximum(sizes, FP16_REACH * sizes.max())
        inputs = np.maximum(inputs, FP16_REACH * inputs.max(axis=1, keepdims=True))
    added = 0 if bias is None else floats(bias[expert])
    # A weight is rounded up to three times and an input once; then come the sum and the epilogue.
    relative = 4 * UNIT[operand] + (w.shape[1] + 8) * SUM_UNIT
    ties = abs(factor) * (doubt @ abs(w).T)
    bound = relative * abs(factor) * (inputs @ sizes.T) + SUM_UNIT * abs(added) + ties
    return Estimate(factor * (rows @ w.T) + added, bound, ties)


def _activated(experts, expert, raw):
    names = ("alpha", "beta", "limit")
    parameters = {n: v for n in names if (v := _value(experts, n, expert)) is not None}
    layout, columns = experts.gate_layout, np.arange(raw.value.shape[1])
    second = columns % 2 if layout == "interleaved" else columns >= len(columns) // 2

    def apply(h):
        return activate(h, experts.activation, layout, **parameters)

    def reach(radius):
        corners = itertools.product((-1, 1), repeat=2)
        moved = [apply(raw.value + radius * np.where(second, *signs)) for signs in corners]
        return abs(moved - value).max(axis=0)

    value = apply(raw.value)
    spread = reach(raw.bound)
    bound = spread + ACTIVATION_ERROR * (abs(value) + spread) + UNDERFLOW["float32"]
    return Estimate(value, bound, reach(raw.ties) if raw.ties.any() else 0 * value)


def _routes(experts, ids):
    for expert in range(experts.fc1.shape[0]):
        if (where := np.nonzero(ids == expert))[0].size:
            yield expert, where


def _empty(shape, floor):
    return Estimate(np.zeros(shape), np.full(shape, floor), np.zeros(shape))


@np.errstate(all="ignore")
def first_half(call, rounding):
    """The intermediate, `[T, k, I]`."""
    x, experts, weights, ids = call
    h = _empty((*ids.shape, experts.fc2.shape[2]), UNDERFLOW["float32"])
    for expert, where in _routes(experts, ids):
        factor = floats(weights)[where][:, None] if experts.weight_input else 1
        raw = _project(experts, "fc1", expert, floats(x)[where[0]], factor, x.dtype.name, rounding)
        h.value[where], h.bound[where], h.ties[where] = vars(
            _activated(experts, expert, raw)
        ).values()
    return h


@np.errstate(all="ignore")
def second_half(call, rounding, h):
    """The result that follows from the intermediate `h`."""
    x, experts, weights, ids = call
    dtype = x.dtype.name
    y = _empty(x.shape, UNDERFLOW[dtype])
    # An expert's output is rounded, then the weighted sum at each step, then the result.
    relative = 2 * UNIT[dtype] + ids.shape[1] * SUM_UNIT
    for expert, where in _routes(experts, ids):
        term = _project(experts, "fc2", expert, floats(h)[where], 1, dtype, rounding)
        weight = 1 if experts.weight_input else floats(weights)[where][:, None]
        bound = term.bound + relative * (abs(term.value) + term.bound)
        np.add.at(y.value, where[0], weight * term.value)
        np.add.at(y.bound, where[0], abs(weight) * bound)
        np.add.at(y.ties, where[0], abs(weight) * term.ties)
    return y


def halves(front, call, rounding=None):
    """Runs the layer, and gives each half's estimate with the device's result."""
    on_device = front.put(call)
    h = to_numpy(stages.fc1(*on_device, activation_quant=rounding))
    y = to_numpy(mk.fused_moe(*on_device, activation_quant=rounding))
    on_fp8_cores = "multiplied in e4m3" in mk.explain(*on_device, activation_quant=rounding)
    given = h.astype(BF16) if on_fp8_cores else h
    return (first_half(call, rounding), h), (second_half(call, rounding, given), y)


def assert_within_bounds(results):
    shares = [estimate.share_of_bound(actual) for estimate, actual in results]
    assert all(share <= 1 for share in shares), f"the halves use {shares} of their bounds"
    return max(shares)


def assert_typical(results, dtype, rounding):
    errors = [estimate.row_error(actual) for estimate, actual in results]
    limit = TOLERANCE["bfloat16" if rounding else dtype]
    assert all(error <= limit for error in errors), f"the halves are off by {errors}"
    return max(errors)
