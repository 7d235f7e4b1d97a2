"""Time a SwiGLU layer beside the machine's floor and the peers that are installed.

Prints microseconds per call, as a Markdown table. Implementations take turns on the same weights,
which come from memory and not from a cache, and each is first checked against float64.
"""

import argparse
import contextlib
import importlib.util
import itertools
import statistics

import numpy as np
import torch

import moekern as mk

from . import peers
from .timing import Floor, timer
from .workload import (
    PLAIN,
    SHAPES,
    Batch,
    Implementation,
    Layer,
    Shape,
    UnsupportedError,
    make_batches,
    make_layer,
)

POOL_BYTES = 300 << 20  # several times the largest cache
WRONG = 0.3  # a wrong layout gives about 1, and 4-bit activations about 0.2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--shape", nargs="+", default=["qwen"], help=f"E,k,H,I, or one of {', '.join(SHAPES)}")
    add("--format", nargs="+", default=["int4"], help="such as bf16, fp16, fp32, int4g32 or mxfp4")
    add("--activation-quant")
    add("--tokens", nargs="+", type=int, default=[1, 8, 64, 512])
    add("--skew", type=float, default=0.0, help="the Zipf exponent of the experts' popularity")
    add("--peers", nargs="*", help="by default, all that are installed")
    add("--rounds", type=int, default=5)
    args = parser.parse_args()
    known = peers.PEERS[args.device]
    if args.peers is None:
        args.peers = [name for name in known if importlib.util.find_spec(name)]
    if set(args.peers) - set(known):
        parser.error(f"the peers on {args.device} are {', '.join(known)}")
    return args


def check(name: str, implementation: Implementation, layer: Layer, batch: Batch) -> None:
    x, weights, ids = (array[-1:] for array in batch)
    expected = mk.reference.fused_moe(x, layer.experts(), weights, ids)
    actual = implementation(*batch)()[-1:].double().cpu().numpy()
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error < (WRONG if layer.activation_quant else 0.02):
        raise SystemExit(f"{name} is off by {error:.3f}")


def compare(args: argparse.Namespace, shape_name: str, format: str, floor: Floor) -> None:
    shape = SHAPES.get(shape_name) or Shape(*map(int, shape_name.split(",")))
    layers: list[Layer] = []
    while sum(layer.nbytes for layer in layers) < POOL_BYTES:
        layers.append(make_layer(shape, format, args.activation_quant, args.device))
    copies = {"moekern": [peers.moekern(layer) for layer in layers]}
    for name in args.peers:
        with contextlib.suppress(UnsupportedError):
            copies[name] = [peers.PEERS[args.device][name](layer) for layer in layers]

    for tokens in args.tokens:
        batches = make_batches(
            shape, tokens, args.skew, PLAIN.get(format, torch.bfloat16), args.device
        )
        timers = {}
        for name, implementations in copies.items():
            check(name, implementations[0], layers[0], batches[0])
            timers[name] = timer(
                [bind(*batch) for bind in implementations for batch in batches], args.device
            )
        rounds = [{name: turn() for name, turn in timers.items()} for _ in range(args.rounds)]
        times = {name: statistics.median(r[name] for r in rounds) * 1e6 for name in timers}
        ours = times.pop("moekern")
        others = [f"{times[name]:.1f}" if name in times else "" for name in args.peers]
        gain = f"{min(times.values()) / ours:.2f}" if times else ""
        print_row(
            shape_name,
            format,
            tokens,
            f"{floor(layers[0], batches) * 1e6:.1f}",
            f"{ours:.1f}",
            *others,
            gain,
        )


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell!s:>9}" for cell in cells), "|", flush=True)


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    floor = Floor(args.device, torch.bfloat16)
    print(mk.capabilities())
    print(
        f"Floor: {floor.bytes_per_second / 1e9:.0f} GB/s, "
        f"{floor.operations_per_second / 1e12:.2f} TFLOP/s in bf16\n"
    )
    header = ["shape", "format", "tokens", "floor", "moekern", *args.peers, "speed-up"]
    print_row(*header)
    print_row(*["---:"] * len(header))
    for shape, format in itertools.product(args.shape, args.format):
        compare(args, shape, format, floor)


main()
