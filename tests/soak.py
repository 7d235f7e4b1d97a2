"""Prints, as JSON, what 100,000 calls add to the process.

`soak.py cpu` or `soak.py cuda`.
"""

import contextlib
import ctypes
import gc
import json
import mmap
import os
import sys
from pathlib import Path

import fronts
import moekern as mk
from layers import make_call, make_experts
from moekern import stages


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("other", ctypes.c_size_t * 7),
        ("used", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 2),
    )


def usage():
    """Resident memory alone would miss a small leak, which first fills the heap's gaps."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.synchronize()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    return {
        "resident": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE,
        "heap": mallinfo().used,
        "objects": sys.getallocatedblocks(),
        "threads": len(os.listdir("/proc/self/task")),
        "files": len(os.listdir("/proc/self/fd")),
        "gpu": torch.cuda.memory_reserved() if torch else 0,
    }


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
    print(json.dumps({name: amount - before[name] for name, amount in usage().items()}))


if __name__ == "__main__":
    main(sys.argv[1])
