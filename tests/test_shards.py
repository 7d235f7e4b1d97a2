"""Shards keep every weight's value, and their outputs add up to the layer's."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

import moekern as mk
import writers
from fronts import Front
from layers import (
    FORMATS,
    GATE_LAYOUTS,
    ROUNDED_TOLERANCE,
    TOLERANCE,
    assert_matches_reference,
    assert_same_bits,
    make_call,
    make_experts,
    make_lora,
    normal,
    row_errors,
)
from moekern import ActivationType, stages
from moekern.frameworks import to_numpy
from moekern.offload import SplitExperts
from moekern.pytree import map_arrays
from test_lora import make_indices
from test_quantize import factored
from test_saved import assert_same_layer

SCHEMES = [
    *((format, {}) for format in ["bfloat16", *FORMATS]),
    ("int4", {"group_size": 64, "symmetric": False}),
    ("int4", {"group_size": -1}),
    ("fp8", {"group_size": -1, "block_rows": -1}),
    ("fp8", {"group_size": 32}),
]


def places(tp, ep):
    for t, e in itertools.product(range(tp), range(ep)):
        yield ({"tp": (t, tp)} if tp > 1 else {}) | ({"ep": (e, ep)} if ep > 1 else {})


def rich(format="int4", count=5, hidden=72, inner=200, **options):
    spread = np.linspace(0.5, 2, count, dtype="float32")
    parameters = {"alpha": spread, "beta": spread - 1, "limit": 2 * spread}
    shape = count, hidden, inner
    return make_experts(format, shape=shape, biases=(True, True), **parameters, **options)


def values(weights):
    return mk.dequantize(weights) if isinstance(weights, mk.Quantized) else weights


def assert_lossless(experts, size):
    shards = [experts.shard(**place) for place in places(size, 1)]
    fc2 = np.concatenate([values(shard.fc2) for shard in shards], axis=2)
    np.testing.assert_array_equal(fc2, values(experts.fc2))
    halves = 2 if experts.gate_layout in ("gate_up", "up_gate") else 1
    parts = [np.split(values(shard.fc1), halves, axis=1) for shard in shards]
    fc1 = np.concatenate([part[half] for half in range(halves) for part in parts], axis=1)
    np.testing.assert_array_equal(fc1, values(experts.fc1))
    return shards


def assert_adds_up(experts, tp, ep, run=mk.fused_moe, dtype="float32", tokens=20, **options):
    call = x, _, weights, ids = make_call(experts, tokens, 3, dtype)
    ids[1:5, 0] = [-1, experts.fc2.shape[0], 2**31 - 1, -(2**31)][: tokens - 1]
    shards = [experts.shard(**place) for place in places(tp, ep)]
    total = sum(to_numpy(run(x, s, weights, ids, **options)).astype("float64") for s in shards)
    rounding = options.get("activation_quant")
    limit = ROUNDED_TOLERANCE[rounding] if rounding else TOLERANCE[dtype]
    assert row_errors(total, mk.reference.fused_moe(*call, **options)).max() <= limit


@pytest.mark.parametrize(("format", "quantize"), SCHEMES, ids=str)
@pytest.mark.parametrize(("inner", "size"), [(768, 8), (200, 3), (75, 4), (21, 5)])
def test_every_format(format, quantize, inner, size):
    experts = rich(format, 3, inner=inner, quantize=quantize)
    assert_lossless(experts, size)
    assert_adds_up(experts, size, 2)


@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4"])
def test_the_kernels_of_each_device_run_cut_groups(device, format):
    experts = rich(format, 3, 256, 768)
    for tokens in (1, 70):
        assert_adds_up(experts, 8, 2, device.fused_moe, "bfloat16", tokens)


def test_a_rank_without_experts_gives_zeros(device):
    x, experts, weights, ids = make_call(rich(count=3), 70)
    shard = experts.shard(tp=(0, 2), ep=(3, 4))
    assert shard.fc2.shape[0] == 0
    for rows in (slice(1), slice(None)):
        y = device.fused_moe(x[rows], shard, weights[rows], ids[rows])
        assert_same_bits(y, np.zeros_like(x[rows]))


def test_a_shard_stays_in_its_framework(front):
    x, experts, weights, ids = make_call(rich(fc2_format="bfloat16"), 9)
    place = {"tp": (1, 2), "ep": (1, 2)}
    shard = front.put(experts).shard(**place)
    assert_same_layer(shard, experts.shard(**place))
    y = mk.fused_moe(front.put(x), shard, *front.put([weights, ids]))
    assert_same_bits(y, front.fused_moe(x, experts.shard(**place), weights, ids))


def test_torch_compiles_a_call_with_a_shard():
    x, experts, weights, ids = Front("torch", "cpu").put(make_call(rich(), 9))
    call = x, experts.shard(ep=(1, 2)), weights, ids
    y = torch.compile(mk.fused_moe, fullgraph=True, backend="eager")(*call)
    assert_matches_reference(y, [to_numpy(x), *call[1:]])


@pytest.mark.parametrize("format", ["fp8", "int5", "float32"])
@pytest.mark.parametrize("layout", [*GATE_LAYOUTS, None])
@pytest.mark.parametrize("weight_input", [False, True])
def test_gate_layouts(format, layout, weight_input):
    activation = ActivationType.Geglu if layout else ActivationType.Relu2
    options = {"activation": activation, "gate_layout": layout, "weight_input": weight_input}
    experts = make_experts(format, shape=(5, 72, 384), biases=(True, True), **options)
    for size in (3, 4):
        assert_lossless(experts, size)
        assert_adds_up(experts, size, 3)


def test_the_shares():
    def inner(total, size):
        experts = rich("bfloat16", inner=total)
        return [experts.shard(**place).fc2.shape[2] for place in places(size, 1)]

    assert inner(768, 8) == [96] * 8
    assert inner(200, 3) == [96, 64, 40]
    maps = [rich().shard(**place).expert_map.tolist() for place in places(1, 3)]
    assert maps == [[0, 1, -1, -1, -1], [-1, -1, 0, 1, -1], [-1, -1, -1, -1, 0]]


@pytest.mark.parametrize(("size", "panels", "groups"), [(2, 6, 3), (4, 24, 3), (8, 12, 3)])
def test_fp8_blocks_are_cut_only_where_they_must_be(size, panels, groups):
    for shard in assert_lossless(rich("fp8", 2, 256, 768), size):
        assert shard.fc1.scales.shape[1:3] == (panels, 2)
        assert shard.fc2.scales.shape[1:3] == (2, groups)


@pytest.mark.parametrize(("cell", "group"), [("int8", 16), ("int16", 32), ("int16", 16)])
@pytest.mark.parametrize("size", [2, 4, 16])
def test_factored_scales(cell, group, size):
    rng = np.random.default_rng(7)
    codes = rng.integers(0, 256, (2, 384, 192), dtype=np.uint8)
    scales, offsets = (factored(rng, cell, (2, 384, 384 // group))[0] for _ in range(2))
    q = mk.Quantized.from_codes("int4", codes, scales, offsets=offsets)
    experts = mk.Experts(q, q, activation=ActivationType.Silu)
    shard = assert_lossless(experts, size)[1]
    assert_adds_up(experts, size, 1, tokens=5)
    cuts_runs = size == 16 or (size == 4 and (cell, group) != ("int16", 16))
    assert shard.fc2.scales.dtype == ("float32" if cuts_runs else cell)


def with_two_global_scales(layout):
    rng = np.random.default_rng(3)

    def weights(rows, columns):
        codes = rng.integers(0, 256, (3, rows, columns // 2), dtype=np.uint8)
        zeros = rng.integers(4, 12, (3, rows, columns // 64), dtype=np.uint8)
        scales, factors = normal(rng, *zeros.shape, scale=0.02), normal(rng, 3, 2)
        return mk.Quantized.from_codes("int4", codes, scales, zeros=zeros, global_scale=factors)

    activation = ActivationType.Swiglu
    return mk.Experts(weights(640, 64), weights(64, 320), activation=activation, gate_layout=layout)


@pytest.mark.parametrize("layout", GATE_LAYOUTS)
@pytest.mark.parametrize("size", [2, 5])
def test_zero_points_and_two_global_scales(layout, size):
    assert_lossless(experts := with_two_global_scales(layout), size)
    assert_adds_up(experts, size, 2)


def test_static_input_scales():
    scales = np.float32([0.004, 0.03, 0.01, 0.2, 0.02])
    experts = rich("int8", fc1_input_scale=scales, fc2_input_scale=scales[::-1])
    assert_adds_up(experts, 3, 2, activation_quant="int8")


def test_a_shard_can_be_sharded_and_owns_its_weights():
    experts = rich("bfloat16", 8, inner=256)
    twice = experts.shard(tp=(1, 2), ep=(1, 2)).shard(tp=(0, 2), ep=(1, 2))
    assert_same_layer(twice, experts.shard(tp=(2, 4), ep=(3, 4)))
    shard = experts.shard(ep=(0, 2))
    assert not np.shares_memory(shard.fc1, experts.fc1)
    assert not np.shares_memory(shard.fc2, experts.fc2)


def test_the_reference_and_the_stages_take_global_ids():
    def staged(x, shard, weights, topk_indices):
        ids = stages.sort(topk_indices, 5).ids
        rows = stages.fc2(stages.fc1(x, shard, weights, ids), shard, ids, dtype=x.dtype)
        return stages.combine(rows, weights, ids)

    assert_adds_up(rich(), 2, 3, mk.reference.fused_moe)
    assert_adds_up(rich(), 2, 3, staged)


@pytest.mark.parametrize("layout", [*GATE_LAYOUTS, None])
@pytest.mark.parametrize(("tp", "ep"), [(3, 1), (1, 6), (2, 2)])
def test_lora(layout, tp, ep):
    activation = ActivationType.Swiglu if layout else ActivationType.Silu
    experts = make_experts(shape=(5, 72, 200), activation=activation, gate_layout=layout)
    lora, indices = make_lora(experts, (8, 4), own_a=bool(layout)), make_indices(20)
    call = x, _, weights, ids = make_call(experts, 20, dtype="float32")
    total = np.zeros(x.shape)
    for place in places(tp, ep):
        part = lora.shard(**place, gate_layout=layout)
        total += mk.fused_moe(
            x, experts.shard(**place), weights, ids, lora=part, lora_indices=indices
        )
    expected = mk.reference.fused_moe(*call, lora=lora, lora_indices=indices)
    assert row_errors(total, expected).max() <= TOLERANCE["float32"]


@pytest.mark.parametrize("format", ["nvfp4", "bfloat16"])
def test_saved_shards_and_shards_of_a_saved_layer(tmp_path, format):
    (experts := rich(format, 3)).save(whole := tmp_path / "whole")
    for place in [*places(2, 4), *places(1, 2)]:
        (shard := experts.shard(**place)).save(part := tmp_path / "part")
        assert_same_layer(mk.load_experts(part), shard)
        assert_same_layer(mk.load_experts(whole, **place), shard)
    experts.shard(ep=(0, 2)).save(part)
    assert_same_layer(mk.load_experts(part, ep=(1, 2)), experts.shard(ep=(1, 3)))
    with pytest.raises(ValueError, match="experts cannot be used with a saved shard"):
        mk.load_experts(part, experts=range(1))


@pytest.mark.parametrize(
    ("writer", "options"),
    [
        (writers.block_fp8, {}),
        (writers.awq, {"limit": [1, 2, 3], "framework": "torch"}),
        (writers.block_fp8, {"format": "int4", "experts": range(1, 3)}),
    ],
)
def test_loading_one_shard(tmp_path, writer, options):
    tensors, config, _ = writers.one_by_one(writer, (3, 128, 384))
    folder = writers.write_folder(tmp_path, tensors, config)
    whole = mk.load_experts(folder, **options)
    for place in [{"tp": (1, 4)}, {"ep": (1, 4)}, {"ep": (3, 4)}, {"tp": (1, 3), "ep": (0, 2)}]:
        assert_same_layer(mk.load_experts(folder, **place, **options), whole.shard(**place))


def test_whole_fp8_blocks_of_a_checkpoint_stay_blocks(tmp_path):
    tensors, config, _ = writers.one_by_one(writers.block_fp8, (2, 256, 512))
    shard = mk.load_experts(writers.write_folder(tmp_path, tensors, config), tp=(1, 2))
    assert (shard.fc1.scales.shape, shard.fc2.scales.shape) == ((2, 4, 2, 16), (2, 2, 2, 16))


def test_loading_opens_no_file_of_other_ranks_experts(tmp_path):
    tensors, config, _ = writers.one_by_one(writers.block_fp8, (3, 128, 128))
    folder = writers.write_folder(tmp_path, tensors, config, shards=len(tensors))
    expected = mk.load_experts(folder).shard(ep=(2, 3))
    for name, file in zip(tensors, sorted(folder.glob("*.safetensors")), strict=True):
        if ".experts.2." not in name:
            file.unlink()
    assert_same_layer(mk.load_experts(folder, ep=(2, 3)), expected)


def test_concatenated_shards_split_back_into_layers():
    x, experts, weights, ids = make_call(rich("fp8", inner=192), 9)
    shards = [experts.shard(**place) for place in places(2, 2)]
    joined = mk.sharding.concatenate(shards)
    for rank, shard in enumerate(shards):
        part = map_arrays(lambda array, rank=rank: np.split(array, 4)[rank], joined)
        assert_same_bits(mk.fused_moe(x, part, weights, ids), mk.fused_moe(x, shard, weights, ids))


def test_refusals():
    x, experts, weights, ids = make_call(rich(), 3)
    shard, lora = experts.shard(ep=(0, 2)), make_lora(experts)
    for error, message, action in [
        (TypeError, r"tp must be two integers, \(rank, size\)", lambda: experts.shard(tp=2)),
        (ValueError, "ep must be .* 0 <= rank < size", lambda: experts.shard(ep=(2, 2))),
        (ValueError, "at most I=200 ranks, got 201", lambda: experts.shard(tp=(0, 201))),
        (ValueError, "gate_layout must be that of the layer", lambda: lora.shard(tp=(0, 2))),
        (ValueError, "must have no expert_map", lambda: SplitExperts(shard, 0, device="cpu")),
        (
            ValueError,
            "expert_map cannot be used with experts that have their own",
            lambda: mk.fused_moe(x, shard, weights, ids, expert_map=shard.expert_map),
        ),
        (
            TypeError,
            "expert_map must be int32, got int64",
            lambda: dataclasses.replace(experts, expert_map=np.arange(5)),
        ),
        (
            ValueError,
            "unequal parts of the two",
            lambda: with_two_global_scales("interleaved").shard(tp=(1, 3)),
        ),
        (
            ValueError,
            "shards 0 and 1 must have one shape",
            lambda: mk.sharding.concatenate([experts.shard(**p) for p in places(2, 1)]),
        ),
    ]:
        with pytest.raises(error, match=message):
            action()
