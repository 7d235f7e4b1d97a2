"""The fused tail: on one rank, on ranks that share a GPU, and across processes."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import moekern as mk
from fronts import TORCH_CUDA, Front
from graphs import capture
from layers import BF16, PLAIN, TOLERANCE, assert_same_bits, normal, row_errors
from moekern import ScaleLayout
from moekern.frameworks import to_numpy

ALL = ("total", "residual", "norm")


def make_inputs(tokens, hidden, dtype="bfloat16", terms=3, seed=0):
    """The arguments that differ between ranks, and those that do not."""
    rng, common = np.random.default_rng(seed), np.random.default_rng(99)
    own = {
        "x": normal(rng, tokens, terms, hidden, dtype=dtype),
        "topk_weights": normal(rng, tokens, terms),
        "ids": rng.integers(-1, 4, (tokens, terms), dtype=np.int32),
        "shared": normal(rng, tokens, hidden, dtype=dtype),
    }
    own["x"][own["ids"] < 0] = np.nan
    return own, {
        "residual": normal(common, tokens, hidden, dtype=dtype),
        "gamma": normal(common, hidden),
        "eps": 0.25,
    }


def assert_near(results, expected, dtype="bfloat16"):
    for actual, wanted in zip(results, expected, strict=False):
        assert to_numpy(actual).dtype == dtype
        assert (row_errors(actual, wanted) < TOLERANCE[dtype]).all()


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", PLAIN)
@pytest.mark.parametrize("shape", [(0, 64), (5, 7), (3, 1000), (9, 2880), (2, 16384)], ids=str)
@pytest.mark.parametrize("terms", [3, 9])
def test_every_step(device, dtype, shape, terms):
    own, common = make_inputs(*shape, dtype, terms)
    arguments = own | common | {"gamma_offset": 1.0}
    results = mk.fused_tail(**device.put(arguments), outputs=ALL)
    assert_near(results, mk.reference.fused_tail(**arguments), dtype)
    last = {k: v[-1:] if k != "gamma" and hasattr(v, "ndim") else v for k, v in arguments.items()}
    assert_same_bits(mk.fused_tail(**device.put(last)).norm, results.norm[-1:])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("eps", [0, 1e-37, 1e-6])
@pytest.mark.parametrize("hidden", [7, 16384])
def test_the_norm_of_rows_whose_squares_leave_float32(device, dtype, eps, hidden):
    rng = np.random.default_rng(0)
    sizes = np.float32([1e-35, 1e-22, 1e-19, 1e-15, 1, 1e15, 1e18, 1e30, 3e37])[:, None]
    x, gamma = (normal(rng, len(sizes), hidden) * sizes).astype(dtype), normal(rng, hidden)
    norm = mk.fused_tail(device.put(x), gamma=device.put(gamma), eps=eps).norm
    assert_near([norm], mk.reference.fused_tail(x, gamma=gamma, eps=eps)[2:], dtype)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((), "total"),
        (("residual",), "residual"),
        (("gamma",), "norm"),
        (("shared", "residual", "gamma"), "residual norm"),
    ],
)
def test_steps_and_outputs_are_optional(front, given, expected):
    own, common = make_inputs(4, 96)
    arguments = {name: (own | common)[name] for name in given} | {"x": own["shared"][::-1].copy()}
    results = mk.fused_tail(**front.put(arguments))
    assert [
        name for name, array in results._asdict().items() if array is not None
    ] == expected.split()
    wanted = dict(zip(ALL, mk.reference.fused_tail(**arguments), strict=True))
    assert_near(
        [getattr(results, n) for n in expected.split()], [wanted[n] for n in expected.split()]
    )


def test_dense_rows_by_expert_in_float32(mutable_front):
    rng = np.random.default_rng(1)
    rows, weights = normal(rng, 20, 5, 80), normal(rng, 20, 5)
    by_token = [a.swapaxes(0, 1) for a in mutable_front.put([rows, weights])]
    total = mk.fused_tail(by_token[0], topk_weights=by_token[1], dtype="float16").total
    assert_near([total], [np.einsum("eth,et->th", rows.astype("float64"), weights)], "float16")


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8", {}),
        ("fp8", {"group_size": -1}),
        ("mxfp6", {}),
        *(("mxfp8", {"scale_layout": layout, "scale_rule": "round_up"}) for layout in ScaleLayout),
        *(("nvfp4", {"scale_layout": layout, "global_scale": 0.01}) for layout in ScaleLayout),
        ("nvfp4", {"per_token": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(0, 32), (1, 256), (133, 203)], ids=str)
def test_codes_are_those_of_encode(device, format, options, shape):
    own, common = make_inputs(*shape)
    results = mk.fused_tail(**device.put(own | common), format=format, outputs=["norm"], **options)
    expected = mk.encode(results.norm, format, **options)
    for name in ("codes", "scales"):
        assert_same_bits(getattr(results.codes, name), getattr(expected, name))
    assert_same_bits(mk.dequantize(results.codes), mk.dequantize(expected))


def test_refusals():
    x = np.ones((2, 32), BF16)
    for error, message, arguments in [
        (ValueError, "H must be", {"x": np.ones((1, 16385), BF16)}),
        (ValueError, "norm cannot be used without gamma", {"outputs": ["norm"]}),
        (ValueError, "outputs must be among", {"outputs": "norm"}),
        (ValueError, "topk_weights cannot be used", {"topk_weights": x}),
        (ValueError, r"residual must be \[T=2, H=32\]", {"residual": x[:1]}),
        (ValueError, "nvfp4 needs global_scale or per_token", {"format": "nvfp4"}),
        (ValueError, "int4 cannot be used", {"format": "int4"}),
        (ValueError, "without a format", {"per_token": True}),
        (ValueError, "eps must not be negative", {"eps": -1}),
        (TypeError, "peers must be Peers", {"peers": [x]}),
    ]:
        with pytest.raises(error, match=message):
            mk.fused_tail(**{"x": x} | arguments)


def expected_over_ranks(inputs):
    total = sum(mk.reference.fused_tail(**own)[0] for own, _ in inputs)
    return mk.reference.fused_tail(total, **inputs[0][1])


class SharedCard:
    """Ranks that are streams of one GPU."""

    def __init__(self, size, timeout=20.0):
        shape = size, mk.Peers.buffer_bytes(size, 4 * 4096, blocks=6)
        buffers = list(torch.zeros(shape, dtype=torch.uint8, device="cuda"))
        self.peers = [mk.Peers(buffers, r, blocks=6, timeout=timeout) for r in range(size)]
        self.streams = [torch.cuda.Stream() for _ in range(size)]

    def each(self, function, ranks=None):
        torch.cuda.synchronize()
        results = []
        for rank, stream in enumerate(self.streams[:ranks]):
            with torch.cuda.stream(stream):
                results.append(function(rank))
        torch.cuda.synchronize()
        return results

    def run(self, arguments, **options):
        def call(rank, peers):
            return mk.fused_tail(**arguments[rank], peers=peers, **options)

        self.each(lambda rank: call(rank, None), len(arguments))  # fills each stream's memory pool
        return self.each(lambda rank: call(rank, self.peers[rank]), len(arguments))


@pytest.mark.cuda
@pytest.mark.parametrize("size", [2, 4, 8])
def test_ranks_get_the_same_bits_in_one_shot_or_two(size):
    card = SharedCard(size)
    for tokens, hidden, dtype in [
        (1, 4096, "bfloat16"),
        (0, 64, "bfloat16"),
        (7, 203, "float16"),
        (101, 4096, "bfloat16"),
        (37, 4001, "float32"),
    ]:
        inputs = [make_inputs(tokens, hidden, dtype, seed=rank) for rank in range(size)]
        arguments = TORCH_CUDA.put([own | common for own, common in inputs])
        results = card.run(arguments, outputs=ALL, format="mxfp8")
        card.peers[0].check()
        assert_near(results[0], expected_over_ranks(inputs), dtype)
        for other in results[1:]:
            assert_same_bits(other.norm, results[0].norm)
            assert_same_bits(other.codes.codes, results[0].codes.codes)
        last = [
            {k: v[-1:] if k != "gamma" and hasattr(v, "ndim") else v for k, v in a.items()}
            for a in arguments
        ]
        assert_same_bits(card.run(last)[-1].norm, results[0].norm[-1:])


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [3, 200])
def test_graphs_replay_and_negative_zero_is_a_value(tokens):
    card = SharedCard(4)
    xs = torch.zeros(4, tokens, 1024, dtype=torch.bfloat16, device="cuda")
    card.run([{"x": x} for x in xs])
    graphs, totals = [torch.cuda.CUDAGraph() for _ in xs], []
    for x, graph, peers in zip(xs, graphs, card.peers, strict=True):
        with capture(graph):
            totals.append(mk.fused_tail(x, peers=peers).total)
    for value in (1.0, -0.0, 3.0, -0.0, -2.0):
        xs.fill_(value)
        card.each(lambda rank: graphs[rank].replay())
        for total in totals:
            assert_same_bits(total, torch.full_like(total, 4 * value))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ([(3, 64)], "did not arrive"),
        ([(3, 64), (3, 80)], "disagreed"),
        ([(9, 64), (0, 64)], "disagreed"),
    ],
)
def test_a_missing_or_differing_rank_is_an_error(shapes, cause):
    card = SharedCard(2, timeout=0.3 if len(shapes) == 1 else 20)
    results = card.run([{"x": torch.ones(shape, device="cuda")} for shape in shapes])
    assert results[0].total.isnan().all()
    for peers in card.peers:
        with pytest.raises(RuntimeError, match=cause):
            peers.check()


def run_rank(rank, size, store, device):
    from moekern.distributed.tail import connect, fused_tail

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    peers = connect(2 * 512, blocks=4, timeout=60) if device == "cuda" else None
    for tokens in (5, 0, 1):
        inputs = [make_inputs(tokens, 512, seed=seed) for seed in range(size)]
        arguments = Front("torch", device).put(inputs[rank][0] | inputs[rank][1])
        assert_near(fused_tail(**arguments, outputs=ALL), expected_over_ranks(inputs))
        if peers:
            assert_near(
                mk.fused_tail(**arguments, peers=peers, outputs=ALL), expected_over_ranks(inputs)
            )
            peers.check()
    del peers
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes(torch_front, tmp_path):
    torch.multiprocessing.spawn(run_rank, (2, tmp_path / "store", torch_front.device), 2)
