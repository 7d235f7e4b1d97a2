"""Each limit of docs/promises.md: a right result at it, and a refusal one past it."""

import numpy as np
import pytest

import moekern as mk
import ops
from bounds import assert_within_bounds, halves
from layers import BF16, assert_same_bits, check, make_call, make_experts, repeated, rows_of
from moekern import ActivationType, stages
from moekern.frameworks import to_numpy

WIDEST, RELU = 2**20, {"activation": ActivationType.Relu}


@pytest.mark.parametrize("format", ["bfloat16", "nvfp4"])
@pytest.mark.parametrize("shape", [(1, WIDEST, 2), (1, 2, WIDEST)], ids=str)
def test_the_widest_layers(device, format, shape):
    call = make_call(make_experts(format, shape=shape), 2, top_k=1)
    results = halves(device, call)
    assert_within_bounds(results)
    # That bound is loose for so long a sum.
    assert all(estimate.row_error(actual) < 0.03 for estimate, actual in results)


def test_the_most_experts_and_slots(device):
    check(device, make_call(make_experts(shape=(4096, 32, 16)), 2, top_k=1024))


def test_the_highest_rank(device):
    call = ops.layer(3, 0, "int4", ops.RAGGED, rank=128)
    call.check(call.results(device))


def test_a_million_tokens(device):
    call = make_call(make_experts("bfloat16", shape=(2, 8, 8)), 61, top_k=1)
    order = np.resize(np.arange(61), 10**6)
    y = device.fused_moe(*rows_of(call, order))
    assert_same_bits(y, device.fused_moe(*call)[order])
    assert to_numpy(y).any()


@pytest.fixture
def zeros(device):
    """They take no memory."""
    return lambda *shape, dtype=BF16: repeated(device, np.zeros([1] * len(shape), dtype), *shape)


def test_the_workspace_of_a_large_model_is_bounded(device, zeros):
    experts = mk.Experts(
        zeros(384, 4096, 7168),
        zeros(384, 7168, 2048),
        activation=ActivationType.Swiglu,
        gate_layout="gate_up",
    )
    for tokens in (32_000, 320_000):
        routing = zeros(tokens, 8), zeros(tokens, 8, dtype="int32")
        size = mk.workspace_size(zeros(tokens, 7168), experts, *routing)
        assert 0 < size <= (2**28 if device.device == "cpu" else 2**30)


def layer_of(z, count=1, hidden=1, inner=1, tokens=1, top_k=1):
    experts = mk.Experts(z(count, inner, hidden), z(count, hidden, inner), **RELU)
    return z(tokens, hidden), experts, z(tokens, top_k), z(tokens, top_k, dtype="int32")


def with_rank(z, rank):
    lora = mk.LoRA(*(z(1, 1, *shape) for shape in [(rank, 1), (1, rank)] * 2))
    return mk.fused_moe(*layer_of(z), lora=lora, lora_indices=z(1, dtype="int32"))


def ids(z, *shape):
    return z(*shape, dtype="int32")


PAST_A_LIMIT = {
    "experts in fc2 must be from 0 to 4096, got 4097": lambda z: layer_of(z, count=4097),
    "columns in fc1 must be from 1 to 1048576": lambda z: layer_of(z, hidden=WIDEST + 1),
    "columns in fc2 must be from 1 to 1048576": lambda z: layer_of(z, inner=WIDEST + 1),
    "fused_moe: k must be from 0 to 1024": lambda z: mk.fused_moe(*layer_of(z, top_k=1025)),
    "rank of lora must be from 1 to 128, got 129": lambda z: with_rank(z, 129),
    "route: the number of experts must be from 1 to 4096": lambda z: mk.route(z(9, 4097), 8),
    "sort: k must be from 0 to 1024": lambda z: stages.sort(ids(z, 1, 1025), 8),
    "num_experts must be from 0 to 4096": lambda z: stages.sort(ids(z, 1, 1), 4097),
    "combine: H must be from 1 to 1048576": lambda z: stages.combine(
        z(0, 1, WIDEST + 1), None, ids(z, 0, 1)
    ),
    "activate: I must be from 0 to 1048576": lambda z: stages.activate(z(1, WIDEST + 1), **RELU),
    "bgmv_moe: k must be from 0 to 1024": lambda z: mk.bgmv_moe_shrink(
        z(1, 1), z(1, 1, 1, 1), ids(z, 1, 1025), ids(z, 1)
    ),
    "quantize: K must be from 1 to 1048576": lambda z: mk.encode(z(2**20, WIDEST + 1), "fp8"),
    "quantize: N must be from 0 to 2147483519": lambda z: mk.encode(z(2**31, 2**10), "fp8"),
    "experts in w must be from 0 to 4096": lambda z: mk.quantize(z(4097, 2**15, 2**15), "int4"),
    "k must be from 0 to 1024, got 2000": lambda z: stages.fc1(
        *layer_of(z, inner=2**14, tokens=2**20, top_k=2000)
    ),
    "fused_tail: H must be from 1 to 16384": lambda z: mk.fused_tail(z(1, 16385)),
    "must span at most 2\\^56 elements": lambda z: mk.workspace_size(*layer_of(z, tokens=2**57)),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_past_a_limit(zeros, message):
    with pytest.raises(ValueError, match=message):
        PAST_A_LIMIT[message](zeros)
