"""Time what surrounds the layer on a GPU: the router, the quantizers, options and front ends."""

import argparse
import dataclasses
import functools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import tvm_ffi
from torch import Tensor

import moekern as mk
from moekern.frameworks import to_numpy
from moekern.pytree import map_arrays

from .timing import timer
from .workload import SHAPES, make_batches, make_layer

type Calls = Sequence[Callable[[], object]]


def microseconds(cases: dict[str, Calls], device: str = "cuda") -> dict[str, float]:
    timers = {name: timer(calls, device) for name, calls in cases.items()}
    rounds = [{name: turn() for name, turn in timers.items()} for _ in range(3)]
    return {name: statistics.median(r[name] for r in rounds) * 1e6 for name in timers}


def show(title: str, times: dict[str, float]) -> None:
    print(f"{title}:", ", ".join(f"{name} {value:.1f}" for name, value in times.items()))


def router() -> None:
    route = functools.partial(mk.route, top_k=8)
    groups: dict[str, Any] = {"score": "sigmoid", "n_group": 8, "topk_group": 4}
    groups["bias"] = torch.randn(256, device="cuda")
    for tokens in (1, 4096):
        logits = torch.randn(32, tokens, 256, device="cuda")
        cases: dict[str, Calls] = {
            "256 in groups": [functools.partial(route, each, **groups) for each in logits],
            "softmax of 128": [functools.partial(route, each[:, :128]) for each in logits],
        }
        show(f"route, {tokens} tokens, µs", microseconds(cases))


def quantizers() -> None:
    xs = torch.randn(6, 4096, 7168, device="cuda", dtype=torch.bfloat16)
    given = torch.ones(1, device="cuda")
    swizzled = mk.ScaleLayout.SWIZZLED_128x4
    encoders: dict[str, Callable[..., mk.Codes]] = {
        **{f: functools.partial(mk.encode, format=f) for f in ("fp8", "mxfp8", "mxfp6", "mxfp4")},
        "fp8 per token": lambda x: mk.encode(x, "fp8", group_size=-1),
        "mxfp4 swizzled": lambda x: mk.encode(x, "mxfp4", scale_layout=swizzled),
        "nvfp4 given a global scale": lambda x: mk.encode(x, "nvfp4", global_scale=given),
        "nvfp4 per token": lambda x: mk.encode(x, "nvfp4", per_token=True),
        "nvfp4": lambda x: mk.encode(x, "nvfp4"),
    }
    cases: dict[str, Calls] = {
        name: [functools.partial(encode, x) for x in xs] for name, encode in encoders.items()
    }
    times = microseconds(cases | {"copy": [x.clone for x in xs]})
    copy_rate = 2 * xs[0].nbytes / times["copy"]
    moved = {name: xs[0].nbytes + encode(xs[0]).nbytes for name, encode in encoders.items()}
    shares = {name: 100 * size / times[name] / copy_rate for name, size in moved.items()}
    show("encode, 4096 x 7168, % of a copy's bandwidth", shares)


def options() -> None:
    shape = SHAPES["qwen"]
    plain = make_layer(shape, "int4", None, "cuda").experts()
    biases = {
        f"{name}_bias": torch.randn(projection.shape[:2], device="cuda")
        for name, projection in (("fc1", plain.fc1), ("fc2", plain.fc2))
    }
    # Without a gate the same FC1 gives twice the columns, so these two differ only in the formula.
    wide = make_layer(shape._replace(intermediate=2 * shape.intermediate), "int4", None, "cuda")
    ungated = functools.partial(mk.Experts, plain.fc1, wide.experts().fc2)
    layers = {
        "Swiglu": plain,
        "biases": dataclasses.replace(plain, **biases),  # type: ignore[arg-type]
        "clamps": dataclasses.replace(plain, alpha=1.702, beta=1.0, limit=7.0),
        "Identity": ungated(activation=mk.ActivationType.Identity),
        "Relu2": ungated(activation=mk.ActivationType.Relu2),
    }
    x, weights, ids = make_batches(shape, 4096, 0, torch.bfloat16, "cuda")[0]
    chosen: dict[str, dict[str, Any]] = {
        "pdl=False": {"pdl": False},
        "batch_invariant=False": {"batch_invariant": False},
        "tuned": {"tuning": mk.tune(x, plain, weights, ids)},
    }
    variants = {name: (plain, given) for name, given in chosen.items()}
    variants |= {name: (layer, {}) for name, layer in layers.items()}
    for tokens in (1, 8, 512, 4096):
        batches = make_batches(shape, tokens, 0, torch.bfloat16, "cuda")
        cases: dict[str, Calls] = {
            name: [functools.partial(mk.fused_moe, b[0], layer, *b[1:], **given) for b in batches]
            for name, (layer, given) in variants.items()
        }
        show(f"qwen int4, {tokens} tokens, µs", microseconds(cases))


def adapters() -> None:
    """On the CPU too."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    experts, _, hidden, inner = shape = SHAPES["qwen"]
    layer = make_layer(shape, "bf16", None, device).experts()
    sizes = (16, hidden), (2 * inner, 16), (16, inner), (hidden, 16)
    lora = mk.LoRA(
        *(torch.randn(8, experts, *s, device=device, dtype=torch.bfloat16) / 32 for s in sizes)
    )
    for tokens in (1, 64, 512):
        batches = make_batches(shape, tokens, 0, torch.bfloat16, device)
        plain = [functools.partial(mk.fused_moe, b[0], layer, *b[1:]) for b in batches]
        chosen = torch.randint(8, (len(batches), tokens), dtype=torch.int32, device=device)
        adapted = [
            functools.partial(call, lora=lora, lora_indices=c)
            for call, c in zip(plain, chosen, strict=True)
        ]
        products = [
            functools.partial(mk.bgmv_moe, b[0], lora.fc1_a, lora.fc1_b, *b[1:], c)
            for b, c in zip(batches, chosen, strict=True)
        ]
        cases: dict[str, Calls] = {"without": plain, "8 adapters of rank 16": adapted}
        cases["bgmv_moe on FC1's"] = products
        show(f"qwen bf16, {tokens} tokens, µs", microseconds(cases, device))


def tail() -> None:
    def separate(x: Tensor, weights: Tensor, residual: Tensor) -> object:
        added = mk.stages.combine(x, weights, ids[: len(x)]) + residual
        return added, mk.encode(torch.rms_norm(added, (7168,), gamma, 1e-6), "fp8")

    def fused(x: Tensor, weights: Tensor, residual: Tensor) -> object:
        return mk.fused_tail(x, topk_weights=weights, residual=residual, gamma=gamma, format="fp8")

    normal = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    gamma, ids = normal(7168), torch.zeros(1, 8, dtype=torch.int32, device="cuda")
    inputs = [(normal(1, 8, 7168), normal(1, 8), normal(1, 7168)) for _ in range(16)]
    cases: dict[str, Calls] = {
        f.__name__: [functools.partial(f, *each) for each in inputs] for f in (fused, separate)
    }
    show("combine, add, RMSNorm and fp8, one token, µs", microseconds(cases))
    xs = normal(3, 2, 4096, 7168)
    cases = {
        "copy": [x.clone for x in xs],
        "add": [functools.partial(mk.fused_tail, x, residual=r, gamma=gamma) for x, r in xs],
    }
    times = microseconds(cases)
    show(
        "4096 x 7168, % of a copy's bandwidth",
        {"add and RMSNorm": 100 * times["copy"] / times["add"]},
    )


def wall_time(call: Callable[[], Any], wait: Callable[[Any], object]) -> float:
    def turn(calls: int = 100) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls * 1e6

    return statistics.median(turn() for _ in range(15))


def front_ends() -> None:
    import cupy
    import jax

    shape = SHAPES["qwen"]
    x, weights, ids = make_batches(shape, 1, 0, torch.bfloat16, "cuda")[0]
    given = x, make_layer(shape, "int4", None, "cuda").experts(), weights, ids
    on_host = [map_arrays(to_numpy, argument) for argument in given]
    fronts: dict[str, tuple[Any, Any, Any]] = {
        "torch": (given, lambda f: f, lambda _: torch.cuda.synchronize()),
        "CuPy": ([map_arrays(cupy.asarray, a) for a in on_host], lambda f: f, cupy.asnumpy),
        "JAX, jitted": (jax.device_put(on_host), jax.jit, jax.block_until_ready),
    }
    for name, (arguments, prepare, wait) in fronts.items():
        layer = functools.partial(prepare(mk.fused_moe), *arguments)
        addition = functools.partial(prepare(lambda a: a + a), arguments[2])
        times = {"fused_moe": wall_time(layer, wait), "an addition": wall_time(addition, wait)}
        show(f"{name}, one token, µs of wall time", times)


def from_cpp() -> None:
    package, ffi = Path(mk._core.__file__).parent, Path(tvm_ffi.__file__).parent
    flags = [
        f"-{kind}{root / folder}"
        for root in (package, ffi)
        for kind, folder in (("I", "include"), ("L", "lib"))
    ]
    with tempfile.TemporaryDirectory() as folder:
        program, weights = Path(folder, "from_cpp"), Path(folder, "experts.safetensors")
        make_layer(SHAPES["qwen"], "int4", None, "cuda").experts().save(weights)
        source = Path(__file__).with_name("from_cpp.cpp")
        paths = [f"-Xlinker=-rpath={root / 'lib'}" for root in (package, ffi)]
        subprocess.run(
            ["nvcc", "-O2", source, *flags, *paths, "-lmoekern", "-o", program], check=True
        )
        subprocess.run([program, weights], check=True)


@torch.no_grad()
def main() -> None:
    parts = {
        part.__name__: part
        for part in (router, quantizers, options, adapters, tail, front_ends, from_cpp)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
