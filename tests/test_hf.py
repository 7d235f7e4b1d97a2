"""The transformers backend, against the eager experts of tiny random models."""

import copy

import pytest
import torch

import moekern.hf
from layers import row_errors
from tiny_models import EXPERTS, FAMILIES, HIDDEN, distance, outputs, tiny


@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_eager(torch_front, family):
    model, tokens = tiny(family, torch_front.device)
    expected = outputs(model, tokens)
    model.set_experts_implementation("moekern")
    assert 0 < distance(model, tokens, expected) < 1e-4
    assert all(layer.experts for layer in moekern.hf.report(model))
    model.set_experts_implementation("eager")
    assert distance(model, tokens, expected) < 1e-4


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "nemotron_h", "ergo", "muse_spark_text"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-6), (torch.bfloat16, 1e-2)])
@torch.no_grad()
def test_slots_of_other_ranks_add_nothing(torch_front, family, dtype, tolerance):
    model, _ = tiny(family)
    module = model.get_submodule(moekern.hf.report(model)[-1].name).to(dtype)
    x, weights = torch.randn(12, HIDDEN).to(dtype), (torch.rand(12, 3) + 0.1).to(dtype)
    ids = torch.rand(12, EXPERTS).argsort()[:, :3]
    ids[::2, 1], weights[::2, 1] = EXPERTS, 0
    exact = copy.deepcopy(module).double()
    expected = exact(x.double(), ids % EXPERTS, weights.double()).numpy()
    model.set_experts_implementation("moekern")
    inputs = [tensor.to(torch_front.device) for tensor in (x, ids, weights)]
    y = module.to(torch_front.device)(*inputs)
    assert y.dtype == dtype
    assert row_errors(y, expected).max() < tolerance
    assert module(*(tensor[:0] for tensor in inputs)).shape == (0, HIDDEN)


def test_a_clamp_beyond_the_probe_is_kept():
    model, _ = tiny("deepseek_v4")
    model.set_experts_implementation("moekern")
    model.model.layers[0].mlp.experts.limit = 1e6
    assert moekern.hf.report(model)[0].experts.limit[0] == 1e6


def test_the_report_gives_reasons():
    model, _ = tiny("mixtral")
    assert moekern.hf.report(model)[0].reason == "experts_implementation is 'eager'"
    model.set_experts_implementation("moekern")
    model.model.layers[1].mlp.experts.act_fn = torch.nn.Mish()
    assert str(moekern.hf.report(model)).splitlines() == [
        "model.layers.0.mlp.experts: moekern, "
        "Experts(torch.float32[4, 96, 64], torch.float32[4, 64, 48], Swiglu)",
        "model.layers.1.mlp.experts: left alone: "
        "moekern has no activation that matches that of MixtralExperts",
    ]
    model.model.layers[0].to(torch.float8_e4m3fn)
    assert "load it with moekern.hf.from_pretrained" in moekern.hf.report(model)[0].reason
    assert "does not use transformers' experts" in str(moekern.hf.report(tiny("llama4_text")[0]))


@pytest.mark.parametrize("before", ["nothing", "a call", "quantizing"])
def test_compiled(torch_front, before):
    if before == "nothing" and torch.__version__ < "2.13":
        pytest.skip("older compilers cannot pass a module to a constant function")
    torch.compiler.reset()
    model, _ = tiny("granitemoe", torch_front.device)
    blocks = [layer.block_sparse_moe for layer in model.model.layers]
    blocks[1].experts.act_fn = torch.nn.GELU()  # so that the first one's graph must not serve it
    x = torch.randn(1, 9, 64, device=torch_front.device)
    if before == "quantizing":
        moekern.hf.quantize(model, "int4")
    expected = [block(x) for block in blocks]
    model.set_experts_implementation("moekern")
    for block, y in zip(blocks, expected, strict=True):
        if before == "a call":
            block(x)
        compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x), y, rtol=1e-4, atol=1e-4)


def test_training_raises():
    model, tokens = tiny("mixtral")
    model.set_experts_implementation("moekern")
    with pytest.raises(RuntimeError, match="no backward pass"):
        model(tokens, labels=tokens).loss.backward()


def test_an_unknown_activation_is_refused_and_nothing_is_lost():
    model, tokens = tiny("mixtral")
    model.model.layers[1].mlp.experts.act_fn = torch.nn.Mish()
    expected = outputs(model, tokens)
    with pytest.raises(
        NotImplementedError, match="no activation that matches that of MixtralExperts"
    ):
        moekern.hf.quantize(model, "int4")
    assert (outputs(model, tokens) == expected).all()


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_quantize(torch_front, family, tmp_path):
    model, tokens = tiny(family)
    rounded = copy.deepcopy(model)
    for name, parameter in rounded.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            weights = parameter.data.mT if family == "gpt_oss" else parameter.data
            weights.copy_(moekern.dequantize(moekern.quantize(weights, "int4", group_size=16)))
    moekern.hf.quantize(model, "int4", group_size=16)
    assert not any(name.endswith("experts.down_proj") for name, _ in model.named_parameters())
    actual = outputs(model.to(torch_front.device), tokens.to(torch_front.device))
    assert row_errors(actual, outputs(rounded, tokens)).max() < 1e-4
    with pytest.raises(RuntimeError, match="a state dict would leave out"):
        model.save_pretrained(tmp_path)


def test_packed_experts_are_counted_and_survive_casts():
    model, tokens = tiny("gpt_oss")
    moekern.hf.quantize(model, "fp8")
    layers = [layer.experts for layer in moekern.hf.report(model)]
    parameters = sum(parameter.nbytes for parameter in model.parameters())
    assert model.get_memory_footprint() - parameters >= sum(layer.nbytes for layer in layers)
    copied = copy.deepcopy(model)
    assert distance(copied, tokens, outputs(model, tokens)) == 0
    assert torch.equal(moekern.hf.report(copied.half())[0].experts.fc1.scales, layers[0].fc1.scales)


@pytest.mark.parametrize("family", ["gpt_oss", "muse_spark_text"])
@pytest.mark.parametrize("format", [None, "int4"])
def test_offload(torch_front, family, format):
    model, tokens = tiny(family)
    model.set_experts_implementation("moekern")
    if format:
        moekern.hf.quantize(model, format)
    expected, each = outputs(model, tokens), moekern.hf.report(model)[0].experts.nbytes // EXPERTS
    layers = moekern.hf.offload(model, 3 * each, device=torch_front.device)
    assert [layer.capacity for layer in layers] == [1, 2]
    assert model.device.type == torch_front.device
    assert distance(model, tokens, expected) < 1e-4
    assert all(layer.counts.sum() == 2 * tokens.numel() for layer in layers)
    assert [layer.experts for layer in moekern.hf.report(model)] == layers
