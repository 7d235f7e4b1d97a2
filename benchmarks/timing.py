"""Timers, and the floor that the machine sets."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from .workload import Batch, Layer

type Timer = Callable[[], float]  # takes one turn, and returns seconds per call
TURN_SECONDS = 0.02


def timer(calls: Sequence[Callable[[], object]], device: str) -> Timer:
    """Wall time on the CPU, and the replay of a CUDA graph on a GPU."""

    def run_all() -> None:
        for call in calls:
            call()

    run_all()
    cycle = run_all
    if device != "cpu":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run_all()
        cycle = graph.replay

    def now() -> float:
        if device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds(cycles: int) -> float:
        start = now()
        for _ in range(cycles):
            cycle()
        return (now() - start) / cycles

    cycles = max(1, int(TURN_SECONDS / seconds(1)))

    def turn() -> float:
        time.sleep(
            0.25 if device == "cpu" else 0.05
        )  # until other libraries' threads stop spinning
        return min(seconds(cycles), seconds(cycles)) / len(calls)

    return turn


class Floor:
    """The time to read the experts in use, or to multiply at the rate of a large dense GEMM."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        memory = torch.ones(2**28, device=device)
        size = 2048 if device == "cpu" else 8192
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        reading, multiplying = (
            timer([memory.sum], device),
            timer([lambda: matrix @ matrix.T], device),
        )
        self.bytes_per_second = memory.nbytes / min(reading() for _ in range(3))
        self.operations_per_second = 2 * size**3 / min(multiplying() for _ in range(3))

    def __call__(self, layer: Layer, batches: Sequence[Batch]) -> float:
        experts, _, hidden, intermediate = layer.shape
        used = statistics.mean(len(ids.unique()) for _, _, ids in batches)
        operations = 6 * hidden * intermediate * batches[0][2].numel()
        return max(
            layer.nbytes * used / experts / self.bytes_per_second,
            operations / self.operations_per_second,
        )
