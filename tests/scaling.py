"""Prints how each op's time and the layer's workspace grow with ten times the batch."""

import time

import numpy as np

import fronts
import moekern as mk
import ops
from layers import make_call, make_experts

NAMES = ["layer-lora", "stages", "bgmv", "route-groups", "encode-fp8", "tail"]


def milliseconds(work, wait):
    times = []
    for _ in range(5):
        wait()
        start = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def measure(front, tokens, shape, wait):
    x, experts, *routing = make_call(make_experts(shape=shape), 512, top_k=8)
    orders = [np.resize(np.arange(512), size) for size in (tokens, 10 * tokens)]
    calls = [front.put([x[order], experts, *(a[order] for a in routing)]) for order in orders]
    sizes = [f"{mk.workspace_size(*call) / 2**20:.0f}" for call in calls]
    print(f"{front}, {tokens} tokens and ten times that: workspace {' and '.join(sizes)} MiB")
    works = {f"int4 layer {shape}": [lambda call=call: mk.fused_moe(*call) for call in calls]}
    for name in NAMES:
        works[name] = [ops.OPS[name](512, 0)[order].on(front) for order in orders]
    for name, pair in works.items():
        few, many = (milliseconds(work, wait) for work in pair)
        print(f"  {name}: {few:.3g} and {many:.3g} ms, {many / few:.1f} times")


if __name__ == "__main__":
    if mk.capabilities().cuda_devices:
        import torch

        measure(fronts.TORCH_CUDA, 8192, (16, 2048, 768), torch.cuda.synchronize)
    else:
        mk.set_num_threads(1)
        measure(fronts.NUMPY, 512, (16, 2048, 768), lambda: None)
