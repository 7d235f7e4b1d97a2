"""What needs a process of its own: imports, forks, and the kernels that the environment selects."""

import concurrent.futures
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import moekern as mk

TESTS = Path(__file__).parent


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=TESTS,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout.strip()


def test_a_numpy_call_needs_no_framework_and_no_compiler():
    program = """
import sys, fronts, layers
layers.check(fronts.NUMPY, layers.make_call(layers.make_experts(), 3))
print(sorted({"torch", "jax", "cupy", "transformers", "tvm_ffi"} & set(sys.modules)))
"""
    assert python("-c", program, PATH="", HOME="/nonexistent") == "[]"


FORK = """
import os, signal
{before}
if os.fork() == 0:
    signal.alarm(60)
    work()
    print("child is right", flush=True)
    os._exit(0)
assert os.wait()[1] == 0
work()
"""
WORK = """
def work():
    import fronts, layers, moekern
    moekern.set_num_threads(2)
    layers.check(fronts.NUMPY, layers.make_call(layers.make_experts(), 100))
"""
OPENMP = "import torch; torch.set_num_threads(2); torch.ones(1 << 22).exp()"


@pytest.mark.parametrize("before", ["work()", f"{OPENMP}; work()", OPENMP])
def test_fork(before):
    assert python("-c", WORK + FORK.format(before=before)) == "child is right"


@pytest.mark.cuda
def test_after_a_fork_the_cpu_works_and_the_gpu_gives_an_error():
    program = f"""{WORK}
import os, signal, fronts, layers, moekern, torch
call = fronts.TORCH_CUDA.put(layers.make_call(layers.make_experts(), 3))
out, workspace = moekern.fused_moe(*call), call[0].new_empty(1 << 20, dtype=torch.uint8)
if os.fork() == 0:
    signal.alarm(60)
    work()
    try:
        moekern.fused_moe(*call, out=out, workspace=workspace)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
assert os.wait()[1] == 0
layers.check(fronts.TORCH_CUDA, layers.make_call(layers.make_experts(), 3))
"""
    assert "initialization error" in python("-c", program)


def test_100_000_calls_leak_nothing(device):
    """Each op is called 10,000 times, so the smallest leak in one would take 320 KB."""
    growth = json.loads(python("soak.py", device.device))
    allowed = {"resident": 2**20, "heap": 2**16, "objects": 1000}
    assert all(amount <= allowed.get(name, 0) for name, amount in growth.items()), growth


def test_processes_may_start_at_once_and_write_no_file(tmp_path):
    (closed := tmp_path / "closed").mkdir(mode=0)
    program = "import fronts, layers as l; l.check(fronts.NUMPY, l.make_call(l.make_experts(), 3))"
    places = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(tmp_path))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: python("-c", program, PATH=str(closed), **places), range(8)))
    closed.rmdir()
    assert not list(tmp_path.iterdir())


def test_beside_torch_no_second_pool_is_started():
    program = f"""{WORK}
import os, layers
{OPENMP}
before = len(os.listdir("/proc/self/task"))
work()
print(len(os.listdir("/proc/self/task")) - before)
"""
    assert python("-c", program, OPENBLAS_NUM_THREADS="1") == "0"


def test_the_pool_follows_the_cpu_affinity():
    program = """
import os, fronts, layers, moekern
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
layers.check(fronts.NUMPY, layers.make_call(layers.make_experts(), 100))
print(moekern.capabilities().cpu_threads, len(os.listdir("/proc/self/task")))
"""
    assert python("-c", program, OPENBLAS_NUM_THREADS="1") == "1 1"


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(
        AssertionError, match="MOEKERN_CPU_ISA must be portable, avx2 or avx512, got sse"
    ):
        python("-c", "import moekern; moekern.capabilities()", MOEKERN_CPU_ISA="sse")


@pytest.mark.parametrize("isa", ["portable", "avx2"])
def test_narrower_instruction_sets(isa):
    if mk.capabilities().cpu_isa in ("portable", isa):
        pytest.skip("this process already runs it, or cannot")
    assert (
        python("-c", "import moekern; print(moekern.capabilities().cpu_isa)", MOEKERN_CPU_ISA=isa)
        == isa
    )
    python("-m", "pytest", "-qx", "-m", "kernels and not cuda", MOEKERN_CPU_ISA=isa)


@pytest.mark.cuda
def test_the_sm80_kernels():
    program = """
import fronts, layers, moekern
print(moekern.explain(*fronts.TORCH_CUDA.put(layers.make_call(layers.make_experts(), 100))))
"""
    assert "tiled gemm (mma.sync)" in python("-c", program, MOEKERN_CUDA_ARCH="sm_80")
    python("-m", "pytest", "-qx", "-m", "kernels and cuda", MOEKERN_CUDA_ARCH="sm_80")
