"""What all frameworks have in common, and what is particular to NumPy and CuPy."""

import dataclasses
import pickle

import numpy as np
import pytest

import fronts
import moekern as mk
from layers import (
    PLAIN,
    assert_matches_reference,
    assert_same_bits,
    check,
    make_call,
    make_experts,
    normal,
    rows_of,
)
from moekern import ActivationType
from ops import assert_all_same_bits, every_op


@pytest.mark.parametrize("format", [*PLAIN, "int4", "fp8", "nvfp4"])
@pytest.mark.parametrize("tokens", [0, 1, 100])
def test_the_whole_job(front, format, tokens):
    rng, dtype = np.random.default_rng(0), format if format in PLAIN else "bfloat16"
    dense = front.put(
        [
            normal(rng, 6, 256, 192, scale=0.1, dtype=dtype),
            normal(rng, 6, 192, 128, scale=0.1, dtype=dtype),
        ]
    )
    fc1, fc2 = dense if format in PLAIN else (mk.quantize(w, format) for w in dense)
    bias = front.put(normal(rng, 6, 192))
    experts = mk.Experts(
        fc1,
        fc2,
        activation=ActivationType.SwigluBias,
        gate_layout="interleaved",
        fc2_bias=bias,
        limit=2,
    )
    x = normal(rng, tokens, 192, dtype=dtype)
    weights, ids = mk.route(front.put(normal(rng, tokens, 6)), 2)
    y = mk.fused_moe(front.put(x), experts, weights, ids)
    assert type(y) is type(weights) is type(bias)
    assert y.device == bias.device
    assert_matches_reference(y, [x, experts, weights, ids])
    assert mk.workspace_size(front.put(x), experts, weights, ids) > 0
    assert mk.explain(front.put(x), experts, weights, ids).startswith(
        front.device if tokens else "no expert"
    )


def test_routing_weights_in_the_dtype_of_x(front):
    x, experts, weights, ids = make_call(make_experts(), 5)
    check(front, [x, experts, weights.astype(x.dtype), ids])


def test_experts_are_immutable_and_picklable(front):
    call = make_call(make_experts(activation=ActivationType.SwigluBias, alpha=2), 3)
    experts = front.put(call[1])
    with pytest.raises(dataclasses.FrozenInstanceError):
        experts.alpha = 3
    copy = pickle.loads(pickle.dumps(experts))
    assert copy.nbytes == call[1].nbytes and copy.activation is ActivationType.SwigluBias
    assert_same_bits(front.fused_moe(call[0], copy, *call[2:]), check(front, call))


def test_the_numbers_of_the_enums_never_change():
    names = "Gelu Relu Silu Swiglu Geglu SwigluBias Relu2 Identity InvalidType"
    names += " SwigluStep GegluTanh GeluTanh Situ"
    assert [ActivationType(number).name for number in range(13)] == names.split()
    assert [mk.ScaleLayout(number).name for number in range(3)] == [
        "SWIZZLED_128x4",
        "SWIZZLED_8x4",
        "LINEAR",
    ]


@pytest.mark.cuda
@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_to_moves_the_same_bytes(framework):
    call = make_call(make_experts(activation=ActivationType.SwigluBias, alpha=2), 3)
    on_cpu, gpu = (
        fronts.Front(framework, "cpu").put(call[1]),
        fronts.Front(framework.replace("numpy", "cupy"), "cuda"),
    )
    moved = on_cpu.to("cuda")
    assert_matches_reference(gpu.fused_moe(call[0], moved, *call[2:]), call)
    back = moved.to("cpu").fc1.codes
    assert type(back) is type(on_cpu.fc1.codes)
    assert_same_bits(back, call[1].fc1.codes)


def test_numpy_weights_are_used_in_place_even_if_read_only(tmp_path):
    call = make_call(make_experts("float16"), 5, dtype="float16")
    np.save(tmp_path / "fc1.npy", call[1].fc1)
    mapped = np.load(tmp_path / "fc1.npy", mmap_mode="r")
    experts = dataclasses.replace(call[1], fc1=mapped)
    assert experts.fc1 is mapped
    call[0].flags.writeable = False
    assert_matches_reference(mk.fused_moe(call[0], experts, *call[2:]), call)


def test_numpy_reversed_broadcast_and_unaligned_inputs():
    call = make_call(make_experts(), 5, dtype="float32")
    y = check(fronts.NUMPY, call)
    assert_same_bits(mk.fused_moe(*rows_of(call, slice(None, None, -1))), y[::-1])
    check(fronts.NUMPY, [np.broadcast_to(call[0][0], call[0].shape), *call[1:]])
    unaligned = np.frombuffer(b"?" + call[0].tobytes(), "float32", offset=1).reshape(5, -1)
    assert_same_bits(mk.fused_moe(unaligned, *call[1:]), y)


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [2, 100])
def test_cupy_side_stream_and_capture(tokens):
    import cupy

    front = fronts.Front("cupy", "cuda")
    first, second = (make_call(make_experts(), tokens, seed=seed) for seed in (1, 2))
    call, later = front.put(first), front.put(second)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        eager = mk.fused_moe(*call)
        out, workspace = cupy.empty_like(eager), cupy.empty(mk.workspace_size(*call), "uint8")
        stream.begin_capture()
        mk.fused_moe(*call, out=out, workspace=workspace)
        graph = stream.end_capture()
        for index in (0, 2, 3):
            call[index][...] = later[index]
        graph.launch(stream)
        stream.synchronize()
    assert_matches_reference(eager, first)
    assert_matches_reference(out, second)


@every_op
def test_every_op_gives_the_bits_of_its_device(front, make):
    call = make(5, 0)
    next(iter(call.rows.values()))[3] = np.nan
    if "topk_indices" in call.rows:
        call.rows["topk_indices"][2] = -(2**31), 2**31 - 1, 0
    expected = call.results(fronts.NUMPY if front.device == "cpu" else fronts.TORCH_CUDA)
    assert_all_same_bits(call.results(front), expected)
