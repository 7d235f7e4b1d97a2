"""The layer's stages as ops."""

import numpy as np
import pytest
import torch

import moekern as mk
from fronts import TORCH_CUDA
from graphs import capture
from layers import (
    ACTIVATIONS,
    BF16,
    FORMATS,
    GATE_LAYOUTS,
    PLAIN,
    TOLERANCE,
    assert_same_bits,
    check,
    make_call,
    make_experts,
    normal,
    row_errors,
)
from moekern import ActivationType, stages
from moekern.frameworks import to_numpy
from moekern.reference.layer import activate

pytestmark = pytest.mark.kernels


def chain(x, experts, weights, topk_indices, activation_quant=None, **selection):
    ids = stages.sort(topk_indices, experts.fc1.shape[0], **selection).ids
    h = stages.fc1(x, experts, weights, ids, activation_quant=activation_quant)
    rows = stages.fc2(h, experts, ids, dtype=x.dtype, activation_quant=activation_quant)
    return stages.combine(rows, None if experts.weight_input else weights, ids, dtype=x.dtype)


def check_chain(front, experts, dtype="bfloat16", sizes=(0, 1, 60), **options):
    for tokens in sizes:
        call = make_call(experts, tokens, top_k=3, dtype=dtype)
        call[3][::4, 1] = 99
        assert_same_bits(chain(*front.put(call), **options), front.fused_moe(*call, **options))


@pytest.mark.parametrize("format", PLAIN + FORMATS)
@pytest.mark.parametrize("dtype", PLAIN)
@pytest.mark.parametrize("shape", [(4, 256, 160), (4, 131, 77)], ids=str)
def test_chained_they_give_the_bits_of_the_layer(device, format, dtype, shape):
    check_chain(device, make_experts(format, shape=shape, biases=(True, True)), dtype)


@pytest.mark.parametrize("rounding", ["int8", "fp8", "mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4"])
def test_chained_with_rounded_activations(device, format, rounding):
    check_chain(device, make_experts(format, biases=(True, True)), activation_quant=rounding)


@pytest.mark.parametrize(
    "options",
    [{"activation": ActivationType.Relu2}, {"weight_input": True}, {"gate_layout": "interleaved"}],
    ids=str,
)
def test_chained_in_every_front_end(front, options):
    check_chain(front, make_experts(biases=(True, True), **options), sizes=(7,))


@pytest.mark.parametrize(("tokens", "experts"), [(0, 3), (1, 1), (37, 5), (4100, 70), (9, 0)])
def test_sort(device, tokens, experts):
    given = np.random.default_rng(0).integers(-2, experts + 2, (5, tokens), dtype=np.int32)
    ids, routes, offsets = map(to_numpy, stages.sort(device.put(given).T, experts))
    buckets = np.where((given >= 0) & (given < experts), given, experts).T
    np.testing.assert_array_equal(ids, np.where(buckets < experts, buckets, -1))
    np.testing.assert_array_equal(routes, np.argsort(buckets.ravel(), kind="stable"))
    np.testing.assert_array_equal(offsets, [(buckets < e).sum() for e in range(experts + 1)])


@pytest.mark.parametrize("live", [0, 3, 99, -1])
def test_masks_maps_and_live_tokens(front, live):
    x, experts, weights, _ = make_call(make_experts(shape=(3, 64, 64)), 8, top_k=3)
    given = np.random.default_rng(1).integers(-1, 7, (8, 3), dtype=np.int32)
    mask, table = np.int32([0, 1, 1, 0, 0, 1]), np.int32([-1, 0, 1, -1, -1, 2])
    local = np.int32([*table, -1])[given]
    local[max(live, 0) :] = -1
    expected = check(front, [x, experts, weights, local])
    x[max(live, 0) :] = np.nan
    for selection in ({"expert_mask": mask}, {"expert_map": table}):
        selection = front.put(selection | {"live_tokens": np.int32([live])})
        assert_same_bits(chain(*front.put([x, experts, weights, given]), **selection), expected)


@pytest.mark.cuda
def test_one_graph_serves_padded_batches():
    call = TORCH_CUDA.put(make_call(make_experts(), 40))
    live = torch.tensor(40, dtype=torch.int32, device="cuda")
    whole = chain(*call, live_tokens=live)
    with capture(graph := torch.cuda.CUDAGraph()):
        y = chain(*call, live_tokens=live)
    for count in (1, 17, 40, 0):
        live.fill_(count)
        graph.replay()
        assert_same_bits(y[:count], whole[:count])
        assert not y[count:].any()


@pytest.mark.parametrize("tokens", [2, 50])
def test_weighted_rows_go_to_their_slots(mutable_front, tokens):
    call = make_call(make_experts(shape=(4, 72, 64), biases=(True, True)), tokens)
    call[3][0, 1] = -1
    slots = (
        np.random.default_rng(2)
        .permutation(2 * tokens + 3)[: 2 * tokens]
        .astype(np.int32)
        .reshape(-1, 2)
    )
    slots[1] = -1, 2 * tokens + 3
    x, experts, weights, ids, on_device, out = mutable_front.put(
        [*call, slots, np.full((2 * tokens + 3, 72), 7, "float32")]
    )
    h = stages.fc1(x, experts, weights, ids)
    assert not to_numpy(h)[0, 1].any()
    assert stages.fc2(h, experts, ids, topk_weights=weights, slots=on_device, out=out) is out
    expected = np.full(out.shape, 7.0)
    for (token, slot), row in np.ndenumerate(slots):
        if token != 1 and call[3][token, slot] >= 0:
            one = [call[0][[token]], call[1], *(a[[token]][:, [slot]] for a in call[2:])]
            expected[row] = mk.reference.fused_moe(*one)[0]
    assert row_errors(out, expected).max() < TOLERANCE["bfloat16"]
    assert ((to_numpy(out) == 7).all(axis=1) == (expected == 7).all(axis=1)).all()


@pytest.mark.parametrize("dtype", PLAIN)
@pytest.mark.parametrize(
    "shape", [(0, 2, 8), (3, 0, 8), (5, 9, 1), (5, 3, 131), (4, 2, 256)], ids=str
)
def test_combine(device, dtype, shape):
    rng = np.random.default_rng(3)
    rows, weights = normal(rng, *shape, dtype=dtype), normal(rng, *shape[:2])
    ids = rng.integers(-1, 3, shape[:2], dtype=np.int32)
    expected = (rows.astype("float64") * (weights * (ids >= 0))[..., None]).sum(axis=1)
    rows[ids < 0] = np.nan
    y = stages.combine(*device.put([rows, weights, ids]), dtype="float32")
    np.testing.assert_allclose(to_numpy(y), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: a.name)
@pytest.mark.parametrize(("rows", "columns"), [(0, 8), (3, 0), (5, 1), (3, 77), (2, 256)])
def test_activations_alone(device, activation, rows, columns):
    layout = GATE_LAYOUTS[columns % 3] if activation.is_gated else None
    parameters = (
        {"alpha": 1.702, "beta": 1.0, "limit": 2.0} if activation.name == "SwigluBias" else {}
    )
    x = normal(np.random.default_rng(4), rows, columns * (1 + activation.is_gated), scale=2)
    y = stages.activate(device.put(x), activation, gate_layout=layout, **parameters)
    expected = activate(x.astype("float64"), activation, layout, **parameters)
    np.testing.assert_allclose(to_numpy(y), expected, rtol=2e-5, atol=1e-6, strict=False)
    assert (
        to_numpy(stages.activate(device.put(x.astype(BF16)), activation, gate_layout=layout)).dtype
        == BF16
    )


def test_refusals():
    x, experts, weights, ids = make_call(make_experts(), 2)
    h = stages.fc1(x, experts, weights, ids)
    table = np.int32([0])
    for error, message, call in [
        (
            ValueError,
            "expert_map cannot be used with expert_mask",
            lambda: stages.sort(ids, 2, expert_map=table, expert_mask=table),
        ),
        (ValueError, "num_experts must be", lambda: stages.sort(ids, -1)),
        (TypeError, "topk_indices must be int32", lambda: stages.sort(ids.astype("int64"), 2)),
        (ValueError, "slots need an out", lambda: stages.fc2(h, experts, ids, slots=ids)),
        (ValueError, "h must be .*I=192", lambda: stages.fc2(h[..., :9], experts, ids)),
        (ValueError, r"h must begin with \[T, k\]", lambda: stages.fc2(h[:1], experts, ids)),
        (TypeError, "dtype must be bfloat16", lambda: stages.fc2(h, experts, ids, dtype="int8")),
        (ValueError, "gate_layout must be", lambda: stages.activate(x, ActivationType.Swiglu)),
        (
            ValueError,
            "Swiglu is gated",
            lambda: stages.activate(x[:, :3], ActivationType.Swiglu, gate_layout="gate_up"),
        ),
        (
            ValueError,
            "alpha cannot be used",
            lambda: stages.activate(x, ActivationType.Relu, alpha=1),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
