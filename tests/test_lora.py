"""Adapters inside the layer, and their products alone."""

import dataclasses

import numpy as np
import pytest

import moekern as mk
from layers import (
    BF16,
    FORMATS,
    GATE_LAYOUTS,
    PLAIN,
    ROUNDED_TOLERANCE,
    TOLERANCE,
    assert_same_bits,
    make_call,
    make_experts,
    make_lora,
    normal,
    row_errors,
    rows_of,
)
from moekern import ActivationType
from moekern.frameworks import to_numpy

pytestmark = pytest.mark.kernels


def make_indices(tokens):
    return np.resize(np.int32([1, -1, 0, 3, 2, 2**31 - 1, 1, -(2**31)]), tokens)


def check_lora(front, experts, lora, dtype="bfloat16", activation_quant=None):
    call, indices = make_call(experts, 50, dtype=dtype), make_indices(50)
    call[3][4, 0] = -1
    rounding = {"activation_quant": activation_quant}
    y = front.fused_moe(*call, lora=lora, lora_indices=indices, **rounding)
    expected = mk.reference.fused_moe(*call, lora=lora, lora_indices=indices, **rounding)
    limit = ROUNDED_TOLERANCE[activation_quant] if activation_quant else TOLERANCE[dtype]
    assert row_errors(y, expected).max() <= limit
    without, plain = front.fused_moe(*call, **rounding), (indices < 0) | (indices > 2)
    assert_same_bits(y[plain], without[plain])
    assert row_errors(without[~plain], expected[~plain]).min() > 0.3
    for rows in (slice(0, 0), slice(0, 1), slice(1, 6)):
        part = front.fused_moe(
            *rows_of(call, rows), lora=lora, lora_indices=indices[rows], **rounding
        )
        assert_same_bits(part, y[rows])


@pytest.mark.parametrize("format", PLAIN + FORMATS)
@pytest.mark.parametrize("dtype", PLAIN)
def test_over_every_format(device, format, dtype):
    experts = make_experts(format, shape=(4, 256, 160), biases=(True, True))
    check_lora(device, experts, make_lora(experts, dtype=dtype), dtype)


@pytest.mark.parametrize("ranks", [(1, 1), (8, 5), (24, 64), (128, 128)], ids=str)
@pytest.mark.parametrize("layout", GATE_LAYOUTS)
@pytest.mark.parametrize("own_a", [False, True])
def test_ranks_and_gate_layouts(device, ranks, layout, own_a):
    experts = make_experts(shape=(3, 1100, 77) if own_a else (3, 192, 1104), gate_layout=layout)
    check_lora(device, experts, make_lora(experts, ranks, own_a=own_a))


@pytest.mark.parametrize(
    "options", [{"activation": ActivationType.Relu2}, {"weight_input": True}], ids=str
)
def test_other_layers(device, options):
    experts = make_experts(biases=(True, True), **options)
    check_lora(device, experts, make_lora(experts))


@pytest.mark.parametrize(
    ("format", "rounding"), [("fp8", "fp8"), ("mxfp4", "fp8"), ("int4", "int8"), ("nvfp4", "nvfp4")]
)
def test_adapters_see_activations_before_they_are_rounded(device, format, rounding):
    experts = make_experts(format, biases=(True, False))
    check_lora(device, experts, make_lora(experts, own_a=True), activation_quant=rounding)


def test_every_front_end(front):
    experts = make_experts()
    check_lora(front, experts, make_lora(experts))


def test_strided_adapters_and_mapped_ids(mutable_front):
    experts = make_experts()
    call, lora, indices = (
        make_call(experts, 9),
        make_lora(experts, dtype="float32"),
        make_indices(9),
    )
    expected = mk.reference.fused_moe(*call, lora=lora, lora_indices=indices)
    turned = (mutable_front.put(a.swapaxes(2, 3).copy()).swapaxes(2, 3) for a in lora._flatten()[0])
    call[3] = 5 - call[3]
    given = mutable_front.put({"lora_indices": indices, "expert_map": np.int32([5, 4, 3, 2, 1, 0])})
    y = mk.fused_moe(*mutable_front.put(call), lora=mk.LoRA(*turned), **given)
    assert row_errors(y, expected).max() < TOLERANCE["bfloat16"]


def test_chunks_keep_their_adapters(device):
    experts = make_experts(shape=(40, 64, 32))
    call, lora, indices = (
        make_call(experts, 4500, top_k=32),
        make_lora(experts, (8, 8)),
        make_indices(4500),
    )
    y = device.fused_moe(*call, lora=lora, lora_indices=indices)
    rows = np.arange(0, 4500, 211)
    assert_same_bits(
        device.fused_moe(*rows_of(call, rows), lora=lora, lora_indices=indices[rows]), y[rows]
    )


@pytest.mark.parametrize(("tokens", "adapters"), [(45, 40), (700, 3), (700, 1)])
def test_routes_that_share_their_matrices_get_the_bits_of_one_alone(device, tokens, adapters):
    experts = make_experts(shape=(5, 192, 96))
    call, lora = make_call(experts, tokens), make_lora(experts, (16, 24), adapters=adapters)
    call[3][::7, 1] = -1
    indices = np.random.default_rng(3).integers(-1, adapters, tokens, dtype=np.int32)
    y = device.fused_moe(*call, lora=lora, lora_indices=indices)
    expected = mk.reference.fused_moe(*call, lora=lora, lora_indices=indices)
    assert row_errors(y, expected).max() <= TOLERANCE["bfloat16"]
    for row in range(0, tokens, 23):
        alone = slice(row, row + 1)
        part = device.fused_moe(*rows_of(call, alone), lora=lora, lora_indices=indices[alone])
        assert_same_bits(part, y[alone])


def test_refusals():
    experts = make_experts()
    call, lora, indices = make_call(experts, 2), make_lora(experts), make_indices(2)
    for error, message, given, chosen in [
        (TypeError, "lora_indices", lora, None),
        (ValueError, "lora_indices cannot be used without lora", None, indices),
        (TypeError, "lora_indices must be int32", lora, indices.astype("int64")),
        (TypeError, "lora must be a LoRA", (1, 2), indices),
        (ValueError, "rank of lora must be", make_lora(experts, (129, 4)), indices),
        (
            ValueError,
            r"fc1_a must be .*R=16.* or have 2\*R rows",
            dataclasses.replace(lora, fc1_a=lora.fc1_a[:, :, :9]),
            indices,
        ),
        (
            ValueError,
            r"fc2_b must be \[adapters=3",
            dataclasses.replace(lora, fc2_b=lora.fc2_b[:2]),
            indices,
        ),
    ]:
        with pytest.raises(error, match=message):
            mk.fused_moe(*call, lora=given, lora_indices=chosen)


@pytest.mark.parametrize(
    ("tokens", "inputs", "rank", "outputs"), [(9, 256, 16, 1100), (3, 77, 5, 33), (0, 64, 8, 8)]
)
@pytest.mark.parametrize("per_route", [False, True])
def test_products_alone(front, tokens, inputs, rank, outputs, per_route):
    rng = np.random.default_rng(9)
    x = normal(rng, tokens, *[3][:per_route], inputs, dtype=BF16)
    a, b = normal(rng, 3, 4, rank, inputs, dtype=BF16), normal(rng, 3, 4, outputs, rank, dtype=BF16)
    ids, indices = rng.integers(-1, 5, (tokens, 3), dtype=np.int32), make_indices(tokens)
    weights = normal(rng, tokens, 3)
    used = ((ids >= 0) & (ids < 4) & ((indices >= 0) & (indices < 3))[:, None])[..., None]
    each_a, each_b = (m.astype("float64")[indices[:, None] % 3, ids % 4] for m in (a, b))
    rows = x.astype("float64").reshape(tokens, 3 if per_route else 1, inputs, 1)
    shrunk = (each_a @ rows)[..., 0] * used
    expanded = (each_b @ shrunk[..., None])[..., 0]
    total = (expanded * weights[..., None]).sum(axis=1)

    x, a, b, ids, indices, weights = front.put([x, a, b, ids, indices, weights])
    ours = mk.bgmv_moe_shrink(x, a, ids, indices)
    assert (row_errors(ours, shrunk) < 1e-5).all()
    assert (row_errors(mk.bgmv_moe_expand(ours, b, ids, indices), expanded) < 1e-5).all()
    assert (row_errors(mk.bgmv_moe_expand(ours, b, ids, indices, weights), total) < 1e-5).all()
    y = mk.bgmv_moe(x, a, b, weights, ids, indices)
    assert to_numpy(y).dtype == BF16
    assert (row_errors(y, total) < TOLERANCE["bfloat16"]).all()
