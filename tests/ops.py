"""A call of every op, so that each promise is tested on all of them."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import pytest

import moekern as mk
from layers import (
    BF16,
    FORMATS,
    ROUNDED_TOLERANCE,
    TOLERANCE,
    assert_same_bits,
    make_call,
    make_experts,
    make_lora,
    make_weights,
    normal,
    row_errors,
)
from moekern import ActivationType, stages
from moekern.frameworks import to_numpy

EXPERTS, TOP_K, ADAPTERS = 4, 3, 2
ALIGNED, RAGGED = (EXPERTS, 256, 128), (EXPERTS, 101, 37)


@dataclasses.dataclass(frozen=True)
class Call:
    """`run` and `reference` take all the arguments, and give arrays with a row for each token."""

    rows: dict  # the arguments with a row for each token; the first is floating point
    shared: dict
    run: Callable
    reference: Callable  # for the first few results
    tolerance: float

    @property
    def arguments(self):
        return self.rows | self.shared

    def __call__(self):
        return self.run(**self.arguments)

    def __getitem__(self, tokens):
        return dataclasses.replace(self, rows={k: a[tokens] for k, a in self.rows.items()})

    def on(self, front):
        return dataclasses.replace(self, rows=front.put(self.rows), shared=front.put(self.shared))

    def results(self, front):
        return [to_numpy(result) for result in self.on(front)()]

    def check(self, results):
        for actual, expected in zip(results, self.reference(**self.arguments), strict=False):
            rows = len(expected), np.prod(expected.shape[1:], dtype=int)
            errors = row_errors(to_numpy(actual).reshape(rows), expected.reshape(rows))
            assert (errors <= self.tolerance).all(), f"row {errors.argmax()}: {errors.max():.3g}"
        return results


def assert_all_same_bits(actual, expected, rows=slice(None)):
    for one, other in zip(actual, expected, strict=True):
        assert_same_bits(one, other[rows])


def _routed(experts, tokens, dtype, seed):
    x, _, weights, ids = make_call(experts, tokens, TOP_K, dtype, seed)
    ids[1::5, 1] = -1
    return {"x": x, "topk_weights": weights, "topk_indices": ids}


def _adapters(tokens, seed):
    return np.resize(np.roll(np.int32([1, 0, -1, 1, 0]), seed), tokens)


def layer(tokens, seed, format, shape, dtype="bfloat16", rounding=None, rank=0, **options):
    experts = make_experts(format, shape=shape, biases=(True, True), seed=seed, **options)
    rows = _routed(experts, tokens, dtype, seed + 1)
    shared = {"experts": experts, "activation_quant": rounding}
    if rank:
        shared["lora"] = make_lora(
            experts, (rank, rank), dtype=dtype, adapters=ADAPTERS, seed=seed + 2
        )
        rows["lora_indices"] = _adapters(tokens, seed)
    return Call(
        rows,
        shared,
        lambda **arguments: [mk.fused_moe(**arguments)],
        lambda **arguments: [mk.reference.fused_moe(**arguments)],
        ROUNDED_TOLERANCE[rounding] if rounding else TOLERANCE[dtype],
    )


def layer_of_codes(tokens, seed):
    call = layer(tokens, seed, "mxfp4", ALIGNED)

    def encode(x):
        return mk.encode(x, "mxfp8", scale_layout=mk.ScaleLayout.SWIZZLED_128x4)

    return dataclasses.replace(
        call,
        run=lambda x, **rest: call.run(x=encode(x), **rest),
        reference=lambda x, **rest: call.reference(x=mk.dequantize(encode(x)), **rest),
    )


def layer_just_packed(tokens, seed):
    """The kernels that pack the weights come right before those that fetch them."""
    call = layer(tokens, seed, "bfloat16", ALIGNED)

    def packed(experts):
        fc1, fc2 = (mk.quantize(w, "nvfp4") for w in (experts.fc1, experts.fc2))
        return dataclasses.replace(experts, fc1=fc1, fc2=fc2)

    return dataclasses.replace(
        call,
        run=lambda experts, **rest: call.run(experts=packed(experts), **rest),
        reference=lambda experts, **rest: call.reference(experts=packed(experts), **rest),
    )


def chained_stages(tokens, seed, shape, dtype):
    def run(x, experts, topk_weights, topk_indices, activation_quant):
        ids = stages.sort(topk_indices, EXPERTS).ids
        h = stages.fc1(x, experts, topk_weights, ids)
        rows = stages.fc2(h, experts, ids, dtype=dtype)
        return [stages.combine(rows, topk_weights, ids, dtype=dtype), rows, h, ids]

    return dataclasses.replace(layer(tokens, seed, "int4", shape, dtype), run=run)


def activate(tokens, seed):
    x = normal(np.random.default_rng(seed), tokens, 2 * 77, scale=3, dtype=BF16)
    options = {"activation": ActivationType.SwigluBias, "gate_layout": "up_gate", "limit": 2.0}
    return Call(
        {"x": x},
        options,
        lambda **arguments: [stages.activate(**arguments)],
        lambda x, **rest: [mk.reference.layer.activate(x.astype(float), **rest)],
        TOLERANCE["bfloat16"],
    )


def bgmv(tokens, seed, inputs, rank, outputs, dtype):
    rng = np.random.default_rng(seed)
    rows = _routed(make_experts("float32", shape=(EXPERTS, inputs, 1)), tokens, dtype, seed + 1)
    rows["lora_indices"] = abs(_adapters(tokens, seed))
    shared = {
        "lora_a": normal(rng, ADAPTERS, EXPERTS, rank, inputs, scale=inputs**-0.5, dtype=dtype),
        "lora_b": normal(rng, ADAPTERS, EXPERTS, outputs, rank, dtype=dtype),
    }

    def run(x, lora_a, lora_b, topk_weights, **ids):
        shrunk = mk.bgmv_moe_shrink(x, lora_a, **ids)
        total = mk.bgmv_moe(x, lora_a, lora_b, topk_weights, **ids)
        return [total, mk.bgmv_moe_expand(shrunk, lora_b, **ids), shrunk]

    def reference(x, lora_a, lora_b, topk_weights, topk_indices, lora_indices):
        adapters, experts = np.broadcast_arrays(lora_indices[:, None], topk_indices)
        used = (adapters >= 0) & (adapters < ADAPTERS) & (experts >= 0) & (experts < EXPERTS)
        a, b = (m[adapters * used, experts * used].astype(float) for m in (lora_a, lora_b))
        shrunk = np.einsum("tjrc,tc,tj->tjr", a, x.astype(float), used)
        expanded = np.einsum("tjnr,tjr->tjn", b, shrunk)
        return [np.einsum("tjn,tj->tn", expanded, topk_weights), expanded, shrunk]

    return Call(rows, shared, run, reference, TOLERANCE[dtype])


def route(tokens, seed, experts, dtype, biased=False, **options):
    rng = np.random.default_rng(seed)
    bias = normal(rng, experts, scale=0.3) if biased else None
    return Call(
        {"logits": normal(rng, tokens, experts, dtype=dtype)},
        {"top_k": 5, "bias": bias, **options},
        lambda **arguments: list(mk.route(**arguments)),
        mk.reference.route,
        TOLERANCE["float32"],
    )


# What each format loses of normal values, in the 2-norm.
_LOSS = {"int8": 0.01, "int6": 0.04, "int5": 0.08, "int4": 0.16, "int2": 0.5}
_LOSS |= {"fp8": 0.05, "mxfp8": 0.07, "mxfp6": 0.05, "mxfp4": 0.22, "nvfp4": 0.16}


def encode(tokens, seed, format, columns, dtype="bfloat16", **options):
    def run(x):
        codes = mk.encode(x, format, **options)
        return [mk.dequantize(codes), codes.codes, codes.scales]

    x = normal(np.random.default_rng(seed), tokens, columns, dtype=dtype)
    return Call({"x": x}, {}, run, lambda x: [x.astype(float)], _LOSS[format])


def quantize(experts, seed, format, **options):
    """Here each expert counts as a token."""

    def run(w):
        q = mk.quantize(w, format, **options)
        return [mk.dequantize(q), q.codes, q.scales, q.scale_bounds]

    w = make_weights(np.random.default_rng(seed), (experts, 19, 139), "bfloat16")
    return Call({"w": w}, {}, run, lambda w: [w.astype(float)], _LOSS[format])


def tail(tokens, seed, hidden, dtype, **options):
    rng = np.random.default_rng(seed)
    rows = {
        "x": normal(rng, tokens, TOP_K, hidden, dtype=dtype),
        "topk_weights": normal(rng, tokens, TOP_K),
        "ids": np.resize(np.int32([0, 1, 2, 3, -1, 5]), (tokens, TOP_K)),
        "shared": normal(rng, tokens, hidden, dtype=dtype),
        "residual": normal(rng, tokens, hidden, dtype=dtype),
    }

    def run(**arguments):
        *steps, codes = mk.fused_tail(**arguments, outputs=("total", "residual", "norm"), **options)
        return [*steps, codes.codes, mk.dequantize(codes)]

    gamma = normal(rng, hidden, dtype=dtype)
    return Call(rows, {"gamma": gamma}, run, mk.reference.fused_tail, TOLERANCE[dtype])


_case = functools.partial
_CLAMPED = {"activation": ActivationType.SwigluBias, "alpha": 1.7, "beta": 1.0, "limit": 1.0}
LAYERS = {
    "bf16": _case(layer, format="bfloat16", shape=ALIGNED, **_CLAMPED),
    "int4": _case(layer, format="int4", shape=ALIGNED, gate_layout="up_gate"),
    "int2-ragged": _case(layer, format="int2", shape=RAGGED, gate_layout="interleaved"),
    "fp16-padded": _case(layer, format="float16", shape=(EXPERTS, 136, 72), dtype="float16"),
    "fp32-ragged": _case(layer, format="float32", shape=RAGGED, dtype="float32"),
    "int6-offsets": _case(
        layer, format="int6", shape=RAGGED, dtype="float16", quantize={"symmetric": False}
    ),
    "mxfp8-padded": _case(layer, format="mxfp8", shape=(EXPERTS, 144, 48), weight_input=True),
    "int8-by-int8": _case(layer, format="int8", shape=(EXPERTS, 544, 80), rounding="int8"),
    "fp8-by-fp8": _case(layer, format="fp8", shape=(EXPERTS, 272, 144), rounding="fp8"),
    "fp8-wide": _case(layer, format="fp8", shape=(3, 272, 384), rounding="fp8"),
    "mxfp4-by-fp8": _case(layer, format="mxfp4", shape=ALIGNED, rounding="fp8"),
    "nvfp4-by-nvfp4": _case(layer, format="nvfp4", shape=ALIGNED, rounding="nvfp4"),
    "mapped": _case(
        layer, format="int5", shape=ALIGNED, expert_map=np.int32([2, 0, 9, 1]), fc2_format="mxfp6"
    ),
    "lora": _case(layer, format="int4", shape=ALIGNED, rank=16),
    "lora-fp16": _case(
        layer,
        format="int4",
        shape=(EXPERTS, 136, 72),
        dtype="float16",
        rank=24,
        gate_layout="interleaved",
    ),
    "lora-ragged": _case(layer, format="float32", shape=RAGGED, dtype="float32", rank=3),
    "codes": layer_of_codes,
    "just-packed": layer_just_packed,
}
ROUTED = {
    **{f"layer-{name}": make for name, make in LAYERS.items()},
    "stages": _case(chained_stages, shape=ALIGNED, dtype="bfloat16"),
    "stages-ragged": _case(chained_stages, shape=RAGGED, dtype="float16"),
    "bgmv": _case(bgmv, inputs=256, rank=16, outputs=64, dtype="bfloat16"),
    "bgmv-short": _case(bgmv, inputs=104, rank=24, outputs=37, dtype="bfloat16"),
    "bgmv-ragged": _case(bgmv, inputs=139, rank=5, outputs=515, dtype="float32"),
}
# Each takes the number of tokens and a seed.
OPS = {
    **ROUTED,
    "activate": activate,
    "route": _case(route, experts=37, dtype="bfloat16"),
    "route-groups": _case(
        route, experts=600, dtype="float32", biased=True, score="sigmoid", n_group=6, topk_group=2
    ),
    "encode-int4": _case(encode, format="int4", columns=203, symmetric=False),
    "encode-fp8": _case(encode, format="fp8", columns=384),
    "encode-mxfp6": _case(encode, format="mxfp6", columns=203, dtype="float16"),
    "encode-nvfp4": _case(encode, format="nvfp4", columns=203, dtype="float32", per_token=True),
    **{f"quantize-{format}": _case(quantize, format=format) for format in FORMATS},
    "tail": _case(tail, hidden=256, dtype="bfloat16", format="fp8"),
    "tail-ragged": _case(
        tail,
        hidden=139,
        dtype="float32",
        format="mxfp4",
        scale_layout=mk.ScaleLayout.SWIZZLED_8x4,
    ),
}


def each_of(ops):
    return pytest.mark.parametrize("make", ops.values(), ids=ops)


every_op = each_of(OPS)
