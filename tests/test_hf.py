"""The transformers backend, against the eager experts of tiny random models."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import moekern.hf
from layers import row_errors

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 48,
    "moe_intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny(family, device):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model.to(device), torch.randint(64, (2, 9), device=device)


@torch.no_grad()
def logits(model, tokens):
    return model(tokens).logits.double().cpu().numpy()


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe", "olmoe", "gpt_oss"])
def test_it_matches_eager(torch_front, family):
    model, tokens = tiny(family, torch_front.device)
    expected = logits(model, tokens)
    model.set_experts_implementation("moekern")
    assert 0 < row_errors(logits(model, tokens), expected).max() < 1e-4
    model.set_experts_implementation("eager")
    assert row_errors(logits(model, tokens), expected).max() < 1e-4


@pytest.mark.parametrize("called_before", [True, False])
def test_compiled(torch_front, called_before):
    if not called_before and torch.__version__ < "2.13":
        pytest.skip("older compilers cannot pass a module to a constant function")
    torch.compiler.reset()
    model, _ = tiny("granitemoe", torch_front.device)
    block, x = (
        model.model.layers[0].block_sparse_moe,
        torch.randn(1, 9, 64, device=torch_front.device),
    )
    expected = block(x)
    model.set_experts_implementation("moekern")
    if called_before:
        block(x)
    torch.testing.assert_close(
        torch.compile(block, fullgraph=True, backend="aot_eager")(x), expected, rtol=1e-4, atol=1e-4
    )


def test_training_raises():
    model, tokens = tiny("mixtral", "cpu")
    model.set_experts_implementation("moekern")
    with pytest.raises(RuntimeError, match="no backward pass"):
        model(tokens, labels=tokens).loss.backward()


def test_an_unknown_activation_is_refused_and_nothing_is_lost():
    model, tokens = tiny("mixtral", "cpu")
    model.model.layers[1].mlp.experts.act_fn = torch.nn.Mish()
    expected = logits(model, tokens)
    with pytest.raises(
        NotImplementedError, match="no activation that matches that of MixtralExperts"
    ):
        moekern.hf.quantize(model, "int4")
    assert (logits(model, tokens) == expected).all()


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_quantize(torch_front, family, tmp_path):
    model, tokens = tiny(family, "cpu")
    rounded = copy.deepcopy(model)
    for name, parameter in rounded.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            weights = parameter.data.mT if family == "gpt_oss" else parameter.data
            weights.copy_(moekern.dequantize(moekern.quantize(weights, "int4", group_size=16)))
    moekern.hf.quantize(model, "int4", group_size=16)
    assert not any(name.endswith("experts.down_proj") for name, _ in model.named_parameters())
    actual = logits(model.to(torch_front.device), tokens.to(torch_front.device))
    assert row_errors(actual, logits(rounded, tokens)).max() < 1e-4
    with pytest.raises(RuntimeError, match="a state dict would leave out"):
        model.save_pretrained(tmp_path)
