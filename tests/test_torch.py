import dataclasses

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils import _pytree

import fronts
import moekern as mk
from graphs import capture
from layers import assert_matches_reference, assert_same_bits, make_call, make_experts, normal
from moekern import layer


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("format", ["int4", "bfloat16"])
def test_opcheck(torch_front, format):
    call = torch_front.put(make_call(make_experts(format, biases=(True, False)), 5))
    y = mk.fused_moe(*call)
    arrays, attributes = layer.layer_arguments(*call, None)
    workspace = y.new_empty(mk.workspace_size(*call), dtype=torch.uint8)
    routing = (y.float(), None, 2, "softmax", 1, "score", 1, 1, "top2", 1.0)
    for op, arguments in [
        (torch.ops.moekern.fused_moe, (*arrays, *attributes)),
        (torch.ops.moekern.fused_moe_out, (*arrays, *attributes, y.zero_(), workspace.zero_())),
        (torch.ops.moekern.route, routing),
    ]:
        # The other checks compare workspaces, whose contents vary from run to run on a GPU.
        only = (
            {"test_utils": ("test_schema", "test_faketensor")}
            if "out" in op.__name__.split("_")
            else {}
        )
        assert set(torch.library.opcheck(op, arguments, **only).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_batch_size(torch_front):
    experts = torch_front.put(make_experts())
    counter = CompileCounterWithBackend("inductor")

    def block(x, experts):
        return x + mk.fused_moe(x, experts, *mk.route(x[:, :6], 2))

    compiled = torch.compile(block, fullgraph=True, backend=counter)
    for tokens in (3, 17, 200):
        x = torch_front.put(normal(np.random.default_rng(tokens), tokens, 320, dtype="bfloat16"))
        torch._dynamo.mark_dynamic(x, 0)
        assert_same_bits(compiled(x, experts), block(x, experts))
    assert counter.frame_count == 1


def test_everything_can_happen_inside_a_compiled_graph(torch_front):
    x, dense, weights, ids = torch_front.put(make_call(make_experts("bfloat16"), 5))

    def block(x, w1, w2, out):
        experts = mk.Experts(
            mk.quantize(w1, "int4"),
            mk.dequantize(mk.quantize(w2, "nvfp4")),
            activation=mk.ActivationType.SwigluBias,
            gate_layout="up_gate",
            limit=1.5,
        )
        mk.fused_moe(x, experts, weights, ids, activation_quant="fp8", out=out)
        return out

    arguments = x, dense.fc1, dense.fc2
    out = torch.zeros_like(x)
    torch.compile(block, fullgraph=True, backend="aot_eager")(*arguments, out)
    assert_same_bits(out, block(*arguments, torch.zeros_like(x)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("trained", ["x", "fc1", "topk_weights"])
def test_backward_raises(torch_front, compiled, trained):
    call = make_call(make_experts("bfloat16"), 5)
    x, experts, weights, ids = torch_front.put(call)
    {"x": x, "fc1": experts.fc1, "topk_weights": weights}[trained].requires_grad_()
    function = (
        torch.compile(mk.fused_moe, fullgraph=True, backend="aot_eager")
        if compiled
        else mk.fused_moe
    )
    y = function(x, experts, weights, ids)
    assert_matches_reference(y, call)
    with pytest.raises(RuntimeError, match="no backward pass"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="no backward pass"):
        mk.fused_moe(x, experts, weights, ids, out=torch.empty_like(x))


def test_experts_are_pytrees(torch_front):
    call = make_call(make_experts(), 5)
    x, experts, weights, ids = torch_front.put(call)
    copy = _pytree.tree_map_only(torch.Tensor, torch.clone, experts)
    assert copy.fc1.codes.data_ptr() != experts.fc1.codes.data_ptr()
    assert_matches_reference(mk.fused_moe(x, copy, weights, ids), call)


def test_a_lazily_negated_view(torch_front):
    x, *rest = torch_front.put(make_call(make_experts(), 5, dtype="float32"))
    assert_same_bits(mk.fused_moe(torch.complex(x, x).conj().imag, *rest), mk.fused_moe(-x, *rest))


def test_flush_to_zero_on_the_calling_thread_changes_nothing():
    x, experts, weights, ids = make_call(
        make_experts("float32", activation=mk.ActivationType.Identity), 40, dtype="float32"
    )
    call = fronts.Front("torch", "cpu").put([x * np.float32(1e-38), experts, weights, ids])
    expected = mk.fused_moe(*call)
    torch.set_flush_denormal(True)
    try:
        y = mk.fused_moe(*call)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(y, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [1, 100])
def test_cuda_graph_replays_with_new_inputs(tokens):
    front, experts = fronts.TORCH_CUDA, make_experts()
    call = front.put(make_call(experts, tokens))
    with capture(graph := torch.cuda.CUDAGraph()):
        y = mk.fused_moe(*call)
    for seed in (2, 3):
        front.fused_moe(*make_call(experts, 2000))
        new = make_call(experts, tokens, seed=seed)
        for index in (0, 2, 3):
            call[index].copy_(front.put(new[index]))
        graph.replay()
        assert_same_bits(y, front.fused_moe(*new))


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [1, 500])
def test_side_streams_see_what_was_written_just_before(tokens):
    source = fronts.TORCH_CUDA.put(make_call(make_experts(biases=(True, True)), tokens))
    expected = mk.fused_moe(*source)
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream() for _ in range(3)] * 4:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000)
            experts = dataclasses.replace(source[1], fc2_bias=source[1].fc2_bias * 1)
            results.append(mk.fused_moe(source[0] * 1, experts, source[2] * 1, source[3] * 1))
    torch.cuda.synchronize()
    for y in results:
        assert_same_bits(y, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [1, 6, 300])
def test_chained_layers_share_a_workspace(tokens):
    x, experts, _, _ = call = fronts.TORCH_CUDA.put(
        make_call(make_experts(biases=(True, True)), tokens)
    )
    workspace = x.new_empty(mk.workspace_size(*call), dtype=torch.uint8)

    def chain(x, between):
        for _ in range(4):
            x = mk.fused_moe(x, experts, *mk.route(x[:, :6], 2), workspace=workspace)
            between()
        return x

    expected = chain(x, torch.cuda.synchronize)
    with capture(graph := torch.cuda.CUDAGraph()):
        y = chain(x, lambda: None)
    for _ in range(20):
        workspace.fill_(255)
        graph.replay()
        assert_same_bits(y, expected)
