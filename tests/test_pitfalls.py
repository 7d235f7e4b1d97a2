"""Inputs that MoE kernels are known to get wrong, where no broader test has exactly them."""

import dataclasses

import numpy as np
import pytest

import moekern as mk
import ops
from layers import (
    BF16,
    assert_same_bits,
    check,
    make_call,
    make_experts,
    normal,
    row_errors,
)
from moekern.frameworks import to_numpy


def test_a_row_that_no_stride_suits(front):
    check(front, make_call(make_experts("bfloat16", shape=(2, 1025, 16)), 8))


@pytest.mark.parametrize("group_size", [-1, 32])
def test_int4_by_row_and_by_block_with_biases(front, group_size):
    check(
        front, make_call(make_experts(biases=(True, True), quantize={"group_size": group_size}), 5)
    )


def test_float32_parameters_beside_bfloat16_rows(front):
    x, gamma = normal(np.random.default_rng(0), 3, 64, dtype=BF16), np.full(64, 1.5, "float32")
    norm = mk.fused_tail(front.put(x), gamma=front.put(gamma)).norm
    assert row_errors(norm, mk.reference.fused_tail(x, gamma=gamma)[2]).max() < 2**-8


def test_padding_and_foreign_ids(front):
    call = make_call(make_experts(shape=(4, 64, 32)), 3)
    call[3] = np.int32([[0, -1], [4, 2], [-1, -1]])
    assert check(front, call).any(axis=1).tolist() == [True, True, False]
    assert front.fused_moe(call[0][:0], call[1], call[2][:0], call[3][:0]).shape == (0, 64)


def test_one_adapter_beside_base_tokens_and_a_shared_experts_id(front):
    call = ops.layer(3, 0, "int4", ops.ALIGNED, rank=8)
    call.shared["lora"] = mk.pytree.map_arrays(lambda array: array[:1], call.shared["lora"])
    call.rows["lora_indices"][:], call.rows["topk_indices"][:, 2] = (-1, 0, -1), ops.EXPERTS
    (y,) = call.check(call.results(front))
    base = front.fused_moe(**call.arguments | {"lora": None, "lora_indices": None})
    assert_same_bits(y[::2], base[::2])


def test_nan_padding_through_the_router_and_the_layer(front):
    x, experts, _, _ = make_call(make_experts(), 8)
    logits = normal(np.random.default_rng(0), 8, 6)
    clean = front.fused_moe(x, experts, *front.route(logits, 4))
    x[5:], logits[5:] = np.nan, np.nan
    weights, ids = front.route(logits, 4)
    assert all(len(set(row) & set(range(6))) == 4 for row in ids.tolist())
    assert_same_bits(front.fused_moe(x, experts, weights, ids)[:5], clean[:5])


@pytest.mark.parametrize("name", ["layer", "adapted", "stages"])
def test_an_intermediate_of_90_000_in_float16(device, name):
    fc1, fc2 = np.full((ops.EXPERTS, 32, 16), 300 / 16, "float16"), np.eye(16, dtype="float16")
    fc2 = np.resize(fc2 * np.float16(0.01), (ops.EXPERTS, 16, 16))
    shape = ops.EXPERTS, 16, 16
    if name == "stages":
        call = ops.chained_stages(1, 0, shape, "float16")
    else:
        call = ops.layer(1, 0, "float16", shape, "float16", rank=4 * (name == "adapted"))
    changes = {"fc1": fc1, "fc2": fc2, "fc1_bias": None, "fc2_bias": None}
    call.shared["experts"] = dataclasses.replace(call.shared["experts"], **changes)
    call.rows["x"][:], call.rows["topk_weights"][:] = 1, (1, 0, 0)
    if name == "adapted":
        call.shared["lora"].fc2_b[...] *= np.float16(0.001)
    assert to_numpy(call.check(call.results(device))[0]).mean() == pytest.approx(900, rel=0.1)


@pytest.mark.parametrize("format", ["int4", "bfloat16"])
def test_every_plan_at_one_token_of_many_experts(device, format):
    call = make_call(make_experts(format, shape=(256, 64, 256)), 1, top_k=8)
    expected, on_device = check(device, call), device.put(call)
    for plan in range(8):
        assert_same_bits(mk.fused_moe(*on_device, tuning=plan), expected)


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (60, 4), (384, 8), (512, 22), (2048, 32)])
def test_the_routers_of_unusual_models(device, experts, top_k):
    call = ops.route(4, 0, experts, "float32", top_k=top_k)
    call.check(call.results(device))
    assert device.route(np.zeros((1, experts), BF16), top_k)[1].tolist() == [[*range(top_k)]]
