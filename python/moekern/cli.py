"""Fused Mixture-of-Experts layers: inspect this build, time a layer, or convert a checkpoint."""

import argparse
import functools
import itertools
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import _core
from ._core import ActivationType, capabilities
from .checkpoints import Checkpoint, open_checkpoint
from .checkpoints.projection import quantizer_for
from .experts import Experts
from .layer import explain, fused_moe
from .pytree import map_arrays
from .quantization import BITS
from .routing import route

_BENCH_SECONDS, _BENCH_BATCHES = 0.5, 16
_BENCH_SHAPE = {"experts": 128, "hidden": 2048, "inner": 768}


def _info(args: argparse.Namespace) -> None:
    found = capabilities()
    print(f"moekern {found.version} in {_core.library_path()}")
    print(f"CPU: {found.cpu_isa}, {found.cpu_threads} threads")
    print(f"GPUs: {', '.join(found.cuda_devices) or found.cuda_error}")
    print("\nThe type that the kernels multiply in, by weights and x:")
    cases = [s for s in found.support if s.activation_quant == "none"]
    columns = list(dict.fromkeys(f"{s.device} {s.dtype}" for s in cases))
    print(f"{'':10}", *(f"{column:14}" for column in columns))
    for format in dict.fromkeys(s.format for s in cases):
        print(f"{format:10}", *(f"{s.operand:14}" for s in cases if s.format == format))


def _open(args: argparse.Namespace) -> Checkpoint:
    prepacked = {None: None, "raw": False, "prepacked": True}[args.onnx_layout]
    return open_checkpoint(args.source, revision=args.revision, prepacked=prepacked)


def _quantizing(args: argparse.Namespace) -> dict[str, Any]:
    return {"format": args.format, "group_size": args.group_size, "symmetric": not args.asymmetric}


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {"activation": ActivationType[args.activation]} if args.activation else {}
    return given | ({"gate_layout": args.gate_layout} if args.gate_layout else {})


def _convert(args: argparse.Namespace) -> None:
    from .checkpoints.convert import convert

    quantizer_for(**_quantizing(args))  # refuses bad options before any download
    convert(checkpoint := _open(args), args.out, **_quantizing(args), **_settings(args))
    size = sum(file.stat().st_size for file in args.out.expanduser().iterdir())
    print(f"Wrote {len(checkpoint.layers)} layers of experts to {args.out}, {size / 1e6:.0f} MB")


def _random_layer(args: argparse.Namespace, rng: np.random.Generator) -> Experts:
    for name in ("layer", "revision", "onnx_layout", "activation", "gate_layout"):
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs a source")
    count, hidden, inner = (getattr(args, name) or size for name, size in _BENCH_SHAPE.items())
    quantizer = quantizer_for(**_quantizing(args))

    def projection(rows: int, columns: int) -> Any:
        one = (rng.standard_normal((1, rows, columns), "float32") / columns**0.5).astype(args.dtype)
        return map_arrays(lambda a: a.repeat(count, axis=0), quantizer(one) if quantizer else one)

    fc1, fc2 = projection(2 * inner, hidden), projection(hidden, inner)
    return Experts(fc1, fc2, activation=ActivationType.Swiglu, gate_layout="gate_up")


def _stored_layer(args: argparse.Namespace) -> Experts:
    if given := next((name for name in _BENCH_SHAPE if getattr(args, name)), None):
        raise ValueError(f"--{given} is for a random layer, and a source has its own")
    checkpoint = _open(args)
    layer = args.layer if args.layer is not None else next(iter(checkpoint.layers), None)
    return checkpoint.load(layer, **_quantizing(args), **_settings(args))


def _placement(device: str) -> tuple[Callable[[Any], Any], Callable[[], None]]:
    """How to move an array there, and how to wait for the device."""
    if device == "cpu":
        return np.asarray, lambda: None
    if not (gpus := capabilities().cuda_devices) and device.startswith("cuda"):
        raise ValueError(capabilities().cuda_error)
    if device not in (names := ["cpu", "cuda", *(f"cuda:{i}" for i in range(len(gpus)))]):
        raise ValueError(f"--device must be one of {', '.join(names)}, got {device}")
    import torch

    from .interchange import as_torch

    return lambda a: as_torch(a).to(device), functools.partial(torch.cuda.synchronize, device)


def _bench(args: argparse.Namespace) -> None:
    rng, (move, wait) = np.random.default_rng(0), _placement(args.device)
    experts = _stored_layer(args) if args.source else _random_layer(args, rng)
    experts, (count, hidden, _) = map_arrays(move, experts), experts.fc2.shape
    top_k = args.top_k or min(count, 8)
    print(f"{experts}, {experts.nbytes / 1e6:.0f} MB, top {top_k}")
    for tokens in args.tokens:
        x = move(rng.standard_normal((tokens, hidden), "float32").astype(args.dtype))
        # Routes change from call to call, so that the weights do not stay in a cache.
        logits = rng.standard_normal((_BENCH_BATCHES, tokens, count), "float32")
        routes = [route(move(batch), top_k) for batch in logits]
        times: list[float] = []
        deadline = time.perf_counter() + _BENCH_SECONDS
        for chosen in itertools.cycle(routes):
            if len(times) > 3 and time.perf_counter() > deadline:
                break
            start = time.perf_counter()
            fused_moe(x, experts, *chosen)
            wait()
            times.append(time.perf_counter() - start)
        seconds, kernels = statistics.median(times[1:]), explain(x, experts, *routes[0])
        rate = f"{seconds * 1e6:10.0f} us {tokens / seconds:10.0f} tokens/s"
        print(f"{tokens:6} tokens {rate}   {kernels.splitlines()[0]}", flush=True)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("moekern", description=__doc__)
    parser.add_argument("--version", action="version", version=_core.VERSION)
    commands = parser.add_subparsers(required=True, metavar="command")
    source = "a folder, a safetensors, GGUF or ONNX file, or a name on the Hugging Face hub"

    def command(run: Callable[[argparse.Namespace], None], text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(run.__name__.lstrip("_"), help=text, description=text)
        added.set_defaults(run=run)
        return added

    command(_info, "show the build, the devices and the kernels")
    bench = command(_bench, "time a checkpoint's layer, or a random one of Qwen3-30B-A3B's shape")
    bench.add_argument("source", nargs="?", help=source)
    bench.add_argument("--layer", type=int, help="by default the first with experts")
    bench.add_argument("--tokens", type=_positive, nargs="+", default=[1, 16, 512])
    bench.add_argument("--device", default="cpu", help='or "cuda", which needs torch')
    bench.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    bench.add_argument("--top-k", type=_positive, help="default 8, or all of fewer experts")
    for name, size in _BENCH_SHAPE.items():
        bench.add_argument(f"--{name}", type=_positive, help=f"of the random layer; default {size}")
    convert = command(_convert, "write a checkpoint again, with its experts ready to map and run")
    convert.add_argument("source", help=source)
    convert.add_argument("out", type=Path, help="a new folder")
    for each in (bench, convert):
        each.add_argument("--revision", help="a branch, tag or commit on the hub")
        each.add_argument("--onnx-layout", choices=["raw", "prepacked"], help="if not in the file")
        each.add_argument(
            "--activation",
            choices=ActivationType.__members__,
            metavar="NAME",
            help="such as Swiglu, for a family that moekern does not know",
        )
        each.add_argument("--gate-layout", help="likewise: gate_up, up_gate or interleaved")
        each.add_argument("--format", choices=BITS, help="by default the weights stay as they are")
        each.add_argument("--group-size", type=int, help="16, 32, 64, 128, or -1 for the row")
        each.add_argument("--asymmetric", action="store_true", help="give each group an offset")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(arguments)
    # As exceptions, so that unfinished output is removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        sys.exit(f"moekern: {error}")
