"""CUDA graphs."""

import contextlib
import gc

import torch

from layers import assert_same_bits
from moekern.pytree import Pytree, map_arrays


@contextlib.contextmanager
def capture(graph):
    """Collecting an earlier test's CUDA objects would end the capture, so the collector waits."""
    gc.disable()
    try:
        with torch.cuda.graph(graph):
            yield
    finally:
        gc.enable()


def assert_replays(work, given, new, compare=assert_same_bits, between=lambda: None):
    """Captures `work(**given)`, and replays it on the values of `new`."""
    expected = work(**new)
    with capture(graph := torch.cuda.CUDAGraph()):
        results = work(**given)
    between()
    for name, value in new.items():
        if isinstance(value, torch.Tensor | Pytree):
            map_arrays(_overwrite, given[name], value)
    graph.replay()
    for result, wanted in zip(results, expected, strict=True):
        compare(result, wanted)


def _overwrite(tensor, values):
    """An expanded tensor is written through the elements that it has."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor[once].copy_(values[once])
