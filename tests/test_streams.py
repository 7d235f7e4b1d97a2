"""Every op on a GPU: in graphs, on busy streams, after a late writer, and when CUDA fails."""

import numpy as np
import pytest
import torch

import fronts
import moekern as mk
from fronts import TORCH_CUDA
from graphs import assert_replays
from layers import assert_same_bits, check, make_call, make_experts
from ops import OPS, assert_all_same_bits, every_op
from placements import Packed, placed

pytestmark = pytest.mark.cuda

# Both give up after the time that they are told, whatever happens.
KERNELS = r"""
__device__ void pause(unsigned long long nanoseconds) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  now = start;
  for (int spins = 0; spins < 1 << 24 && now - start < nanoseconds; ++spins)
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) :: "memory");
}
extern "C" __global__ void hog(unsigned long long nanoseconds) { pause(nanoseconds); }
extern "C" __global__ void copy_late(uint4* to, const uint4* from, int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  pause(20000000);
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}
"""


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def kernels(cupy):
    return cupy.RawModule(code=KERNELS)


@every_op
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_graph_replays_after_a_large_call(make, tokens):
    given, new, large = (
        make(*size).on(TORCH_CUDA) for size in ((tokens, 0), (tokens, 1), (900, 2))
    )
    assert_replays(given.run, given.arguments, new.arguments, between=large)


def test_a_graph_of_one_token_keeps_to_its_own_memory():
    experts = make_experts()
    given, new, large = (
        TORCH_CUDA.put(make_call(experts, *size)) for size in ((1,), (1, 2, "bfloat16", 5), (4096,))
    )
    canaries = []

    def between():
        mk.fused_moe(*large)
        canaries.extend(given[0].new_full((1 << n,), 3) for n in range(6, 24) for _ in range(2))

    names = ("x", "experts", "topk_weights", "topk_indices")
    arguments = (dict(zip(names, call, strict=True)) for call in (given, new))
    assert_replays(lambda **call: [mk.fused_moe(**call)], *arguments, between=between)
    assert all((canary == 3).all() for canary in canaries)


class Late(Packed):
    """The kernel ahead lets the op start at once, and writes its buffers 20 ms later."""

    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def before_launch(self):
        self.values = self.memory[: self.used].clone()
        self.memory.zero_()
        addresses = (np.uint64(tensor.data_ptr()) for tensor in (self.memory, self.values))
        self.kernel((1,), (1024,), (*addresses, np.int32(self.used // 16)))


@every_op
@pytest.mark.parametrize("tokens", [1, 4, 70])
def test_nothing_is_touched_before_the_kernel_ahead_ends(cupy, kernels, make, tokens):
    call = make(tokens, 0).on(TORCH_CUDA)
    expected, late = call(), Late(kernels.get_function("copy_late"))
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)), placed(late):
            results = call()
        stream.synchronize()
    assert_all_same_bits(results, expected)


@pytest.mark.parametrize("spared", [0, 1, 7])
def test_streams_beside_one_that_hogs_the_multiprocessors(cupy, kernels, spared):
    """A persistent kernel then has few of its blocks running at a time."""
    wide = TORCH_CUDA.put(make_call(make_experts("bfloat16", shape=(2, 1024, 512)), 900))
    calls = [make(tokens, 0).on(TORCH_CUDA) for make in OPS.values() for tokens in (1, 200)]
    calls.append(lambda: [mk.fused_moe(*wide)])
    expected = [call() for call in calls]
    attributes, hog = cupy.cuda.Device().attributes, kernels.get_function("hog")
    shared = hog.max_dynamic_shared_size_bytes = attributes["MaxSharedMemoryPerBlockOptin"]
    blocks = attributes["MultiProcessorCount"] - spared
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    hogging = cupy.cuda.Stream(non_blocking=True)
    torch.cuda.synchronize()
    for index, call in enumerate(calls):
        with hogging:
            hog((blocks,), (1024,), (np.uint64(2_000_000),), shared_mem=shared)
        for stream in streams[index % 2 :]:
            with torch.cuda.stream(stream):
                results.append((call(), expected[index]))
    torch.cuda.synchronize()
    for actual, wanted in results:
        assert_all_same_bits(actual, wanted)


def test_a_failed_launch_is_an_error(cupy):
    """CUDA refuses the legacy stream while a stream that waits for it is being captured."""
    front, call = fronts.Front("cupy", "cuda"), make_call(make_experts(), 3)
    expected, on_device = check(front, call), front.put(call)
    buffers = {
        "out": cupy.empty_like(on_device[0]),
        "workspace": cupy.empty(mk.workspace_size(*on_device), "uint8"),
    }
    stream = cupy.cuda.Stream()
    stream.begin_capture()
    try:
        with pytest.raises(RuntimeError, match=r"a kernel launch failed: .*captur"):
            mk.fused_moe(*on_device, **buffers)
    finally:
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
            stream.end_capture()
    assert_same_bits(mk.fused_moe(*on_device, **buffers), expected)
