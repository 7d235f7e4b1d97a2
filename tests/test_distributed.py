"""Real processes over gloo, and JAX devices, against the float64 reference of the whole layer."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import moekern as mk
import ranks
from fronts import TORCH_CUDA
from layers import (
    ROUNDED_TOLERANCE,
    TOLERANCE,
    assert_matches_reference,
    assert_same_bits,
    make_call,
    make_experts,
    make_lora,
    row_errors,
    rows_of,
)
from moekern.distributed import AllReduceExperts, AllToAllExperts
from test_lora import make_indices

EXAMPLES = Path(__file__).parent.parent / "examples"
TOKENS = 23


def call_of(dtype="float32", format="fp8", count=7):
    experts = make_experts(format, shape=(count, 200, 384), biases=(True, True), limit=2.0)
    call = make_call(experts, TOKENS, 3, dtype)
    call[3][1:5, 0] = [-1, count, 2**31 - 1, -(2**31)]
    call[3][6], call[3][7] = -1, 1  # no expert at all, and the same one thrice
    return call


def cases_for(size):
    def case(kind, tp, call=None, rows=None, options=None, **settings):
        # Unequal shares, and none for the first rank.
        edges = [0, 0, *[1, 9][: size - 2], TOKENS] if size > 1 else [0, TOKENS]
        own = [slice(*edges[rank : rank + 2]) for rank in range(size)]
        rows = rows or (own if kind is AllToAllExperts else [slice(None)] * size)
        given = {"call": call or call_of(), "options": options or {}, "settings": settings}
        return {"kind": kind, "tp": min(tp, size), "rows": rows, **given}

    lora = {"lora": make_lora(call_of()[1]), "lora_indices": make_indices(TOKENS)}
    cases = {
        "reduce, tp": case(AllReduceExperts, size),
        "reduce in fp16": case(AllReduceExperts, 2, call_of("float16"), sum_dtype="float16"),
        "exchange, fp8": case(AllToAllExperts, 1, dispatch_format="fp8"),
        "exchange, mxfp8": case(AllToAllExperts, 1, call_of("bfloat16"), dispatch_format="mxfp8"),
        "exchange, one token each": case(
            AllToAllExperts, 1, rows=[slice(rank + 8, rank + 9) for rank in range(size)]
        ),
    }
    for name, kind in (("reduce", AllReduceExperts), ("exchange", AllToAllExperts)):
        cases |= {
            f"{name}, ep": case(kind, 1),
            f"{name}, tp and ep": case(kind, 2, call_of("bfloat16", "int4")),
            f"{name}, ranks without experts": case(kind, 1, call_of(count=3)),
            f"{name}, no tokens": case(kind, 1, rows=[slice(0)] * size),
            f"{name}, lora": case(kind, 2, options=lora),
            f"{name}, int8": case(kind, 2, options={"activation_quant": "int8"}),
        }
    return cases


def assert_right(y, case, rank):
    x, *rest = case["call"]
    rows, options = case["rows"][rank], case["options"]
    assert y.dtype == x.dtype
    rounding = options.get("activation_quant")
    limit = ROUNDED_TOLERANCE[rounding] if rounding else TOLERANCE[x.dtype.name]
    if format := case["settings"].get("dispatch_format"):
        x = mk.dequantize(mk.encode(x, format))
    assert (row_errors(y, mk.reference.fused_moe(x, *rest, **options)[rows]) <= limit).all()


def processes(count):
    # They are forked from one fresh process, so that torch is imported once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    return ProcessPoolExecutor(count, context)


@pytest.fixture(scope="module", params=[2, 4])
def world(request, tmp_path_factory):
    size, store = request.param, tmp_path_factory.mktemp("gloo") / "store"
    cases = cases_for(size)
    with processes(size) as pool:
        jobs = [pool.submit(ranks.over_gloo, r, size, store, cases, call_of()) for r in range(size)]
        results = [job.result() for job in jobs]
    assert len({result["pid"] for result in results}) == size
    return cases, results


@pytest.mark.parametrize("name", cases_for(2))
def test_every_rank_matches_the_whole_layer(world, name):
    cases, results = world
    for rank, result in enumerate(results):
        assert_right(result[name], cases[name], rank)
        if cases[name]["kind"] is AllReduceExperts:
            assert_same_bits(result[name], results[0][name])


def test_an_exchanged_token_has_the_same_bits_in_any_batch_and_on_any_rank(world):
    _, results = world
    whole = np.concatenate([result["exchange, ep"] for result in results])
    alone = np.concatenate([result["exchange, one token each"] for result in results])
    assert_same_bits(alone, whole[8 : 8 + len(results)])


def test_groups_within_the_world(world):
    _, results = world
    for rank, result in enumerate(results):
        exchanged, reduced = result["pairs"]
        assert_matches_reference(exchanged, rows_of(call_of(), slice(rank, None, len(results))))
        assert_matches_reference(reduced, rows_of(call_of(), slice(rank // 2, None, 2)))


def test_every_rank_hears_of_a_mistake(world):
    causes = [
        "shard must have an expert_map",
        'dispatch_format must be "fp8" or "mxfp8"',
        "the shards must add up to a layer",
        "all ranks must agree on",
        "topk_indices must be int32",
        "no backward pass",
        "no backward pass",
    ]
    for result in world[1]:
        for cause, message in zip(causes, result["refusals"], strict=True):
            assert cause in message


def test_four_jax_devices():
    call = x, experts, weights, ids = call_of()
    with processes(1) as pool:
        results = pool.submit(ranks.over_jax_devices, call, [1, 2, 4]).result()
    for tp in (1, 2, 4):
        total, parts = results[tp]
        assert_matches_reference(total, call)
        for rank in range(4):
            shard = experts.shard(**ranks.place_of(rank, 4, tp))
            assert_same_bits(parts[rank], mk.fused_moe(x, shard, weights, ids))


@pytest.mark.cuda
def test_one_rank_over_nccl(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for case in cases_for(1).values():
            assert_right(ranks.run_case(case, TORCH_CUDA), case, 0)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("launcher", "script", "lines"),
    [
        (
            "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2",
            "torchrun.py",
            6,
        ),
        ("", "shard_map.py", 2),
    ],
    ids=["torchrun", "shard_map"],
)
def test_example(launcher, script, lines):
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher.split(), EXAMPLES / script]
    done = subprocess.run(
        command, env=os.environ | on_cpu, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    errors = [float(line.split()[-1]) for line in done.stdout.splitlines() if " error " in line]
    assert len(errors) == lines
    assert 0 < min(errors) <= max(errors) <= TOLERANCE["bfloat16"]
