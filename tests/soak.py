"""Prints what 100,000 calls add in resident bytes, threads, open files and torch's GPU memory.

`soak.py cpu` or `soak.py cuda`.
"""

import contextlib
import gc
import mmap
import os
import sys
from pathlib import Path

import numpy as np

import fronts
import moekern as mk
from layers import make_call, make_experts
from moekern import stages


def usage():
    gc.collect()
    on_gpu = 0
    if torch := sys.modules.get("torch"):
        torch.cuda.synchronize()
        on_gpu = torch.cuda.memory_reserved()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    counts = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return np.array([resident, *counts, on_gpu])


def main(device):
    front = fronts.NUMPY if device == "cpu" else fronts.TORCH_CUDA
    mk.set_num_threads(2)
    x, experts, weights, ids = call = front.put(make_call(make_experts(shape=(2, 32, 16)), 2))
    large = front.put(make_call(make_experts(shape=(2, 256, 128)), 100))
    matrices, rows = x[None, None], x[None]

    def refused():
        with contextlib.suppress(TypeError):
            stages.combine(x[:, None], None, weights[:, :1])

    calls = [
        lambda: mk.fused_moe(*call),
        lambda: mk.route(x, 2),
        lambda: mk.encode(rows, "fp8"),
        lambda: mk.dequantize(experts.fc2),
        lambda: mk.fused_tail(x, residual=x),
        lambda: mk.bgmv_moe_shrink(x, matrices, ids, ids[:, 0]),
        lambda: stages.sort(ids, 2),
        lambda: stages.activate(x, mk.ActivationType.Gelu),
        lambda: mk.fused_moe(*call, activation_quant="int8"),
        refused,
    ]

    def run(count):
        for index in range(count):
            calls[index % len(calls)]()
            if index % 500 == 0:
                mk.fused_moe(*large)

    run(5_000)
    before = usage()
    run(100_000)
    print(*usage() - before)


if __name__ == "__main__":
    main(sys.argv[1])
