"""What a transformers config says about a model's experts, read without transformers."""

import math
from typing import Any

from .._core import ActivationType
from .checkpoint import Settings

type Config = dict[str, Any]

GPT_OSS = {"activation": ActivationType.SwigluBias, "alpha": 1.702, "beta": 1.0, "limit": 7.0}

# Only these are read unasked: a config may name one activation while the model's code has another.
_KNOWN = """afmoe aria axk1 axk2 bailing_hybrid beam cohere2_moe deepseek_ocr2 deepseek_v2
    deepseek_v3 deepseek_v32 deepseek_v4 diffusion_gemma dots1 dots3_note ergo ernie4_5_moe
    ernie4_5_vl_moe exaone_moe flex_olmo flint gemma4 glm4_moe glm4_moe_lite glm4v_moe glm5_next
    glm_moe_dsa gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe
    hy_v3 hy_v4 hy_v4_vl inkling inkling2 inkling2_loop jamba kimi_k2 kimi_linear kolibri1
    kolibri1_1 laguna lara_mini lfm2_moe llama4 longcat_flash mellum mimo_v2_flash minicpm5_moe
    minimax minimax_m2 minimax_m3_vl mistral4 mistral_large4 mixtral muse_spark nemotron_h olmoe
    openai_privacy_filter phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe
    qwen3_vl_moe qwen4_exp qwen4_moe solar_open step3p5 step3p7 unlimited_ocr zaya"""
_TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
# The name of a function, and what it makes without and with a gate.
_FUNCTIONS = {
    "silu": (ActivationType.Silu, ActivationType.Swiglu),
    "swish": (ActivationType.Silu, ActivationType.Swiglu),
    "gelu": (ActivationType.Gelu, ActivationType.Geglu),
    "gelu_new": (ActivationType.GeluTanh, ActivationType.GegluTanh),
    "gelu_pytorch_tanh": (ActivationType.GeluTanh, ActivationType.GegluTanh),
    "relu": (ActivationType.Relu, None),
    "relu2": (ActivationType.Relu2, None),
}


def text_config(config: Config) -> Config:
    """A multimodal model nests that of its language model."""
    for key in _TEXT_CONFIGS:
        if isinstance(nested := config.get(key), dict):
            config = config | {key: value for key, value in nested.items() if value is not None}
    return config


def belongs(config: Config, *families: str) -> bool:
    """A family includes its variants, such as "llama4_text"."""
    return f"{config.get('model_type')}_".startswith(tuple(f"{name}_" for name in families))


def is_known(config: Config) -> bool:
    return str(config.get("model_type")).removesuffix("_text") in _KNOWN.split()


def number(key: str, value: Any) -> Any:
    """A config's number, or list of them. JSON does not tell 128 from 128.0."""
    if isinstance(value, list):
        return [number(key, item) for item in value]
    if value is not None and (not isinstance(value, int | float) or math.isnan(value)):
        raise ValueError(f"the config's {key} must be a number, got {value!r}")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _numbers(config: Config, **keys: str) -> Settings:
    """Those that the config has."""
    return {name: number(k, config[k]) for name, k in keys.items() if config.get(k) is not None}


def expert_count(config: Config) -> int:
    """0 if the config does not say."""
    return next((config[key] for key in _COUNTS if isinstance(config.get(key), int)), 0)


def settings_of(config: Config, fc1_name: str = "") -> Settings:
    if not is_known(config):
        return {}
    # Inkling's are in two ranges where they have transformers' name.
    inkling = fc1_name == "w13" and belongs(config, "inkling", "inkling2")
    interleaved = inkling or belongs(config, "gpt_oss")
    return {
        "gate_layout": "interleaved" if interleaved else "gate_up",
        "weight_input": belongs(config, "llama4"),
    }


def activation_of(config: Config, layer: int | None) -> Settings:
    if "model_type" not in config:
        raise ValueError("no config.json with a model_type lies beside it, so pass activation=")
    if not is_known(config):
        raise ValueError(
            f"moekern does not know the activation of {config['model_type']!r}, so pass activation="
        )
    if belongs(config, "ergo", "muse_spark"):
        raise ValueError(
            f"{config['model_type']} normalises each expert's output, which only moekern.hf does"
        )
    # These families' experts do not follow `hidden_act`, which says "silu" for gpt-oss.
    if belongs(config, "gpt_oss", "openai_privacy_filter", "minimax_m3"):
        return GPT_OSS | _numbers(config, alpha="swiglu_alpha", limit="swiglu_limit")
    if belongs(config, "inkling2"):
        caps = _numbers(config, alpha="mlp_gate_softcap", beta="mlp_up_softcap")
        return {"activation": ActivationType.Situ, **caps}

    activation = _plain_activation(config)
    clamps = {key: value for key, value in config.items() if "swiglu" in key and value}
    if activation == ActivationType.Swiglu:
        if belongs(config, "deepseek_v4", "glm5_next", "hy_v4"):
            given = _numbers(config, limit="swiglu_limit")
            return {"activation": ActivationType.SwigluBias, "limit": 10.0} | given
        if belongs(config, "step3p5", "step3p7", "bailing_hybrid"):
            limits = clamps.get("swiglu_limits") or clamps.get("expert_swiglu_limit_list")
            return clamped_after(number("limit", limits[layer]) if limits else None)
    if clamps:
        raise ValueError(
            f"moekern does not know how {config['model_type']} applies {', '.join(clamps)}, so "
            "pass activation= and its parameters"
        )
    return {"activation": activation}


def clamped_after(limit: float | None) -> Settings:
    """No limit, or 0, stands for a layer that does not clamp."""
    if not limit:
        return {"activation": ActivationType.Swiglu}
    return {"activation": ActivationType.SwigluStep, "limit": limit}


def _plain_activation(config: Config) -> ActivationType:
    gated = not belongs(config, "nemotron_h")
    if not gated:
        name = config.get("mlp_hidden_act", "relu2")
    elif belongs(config, "gemma4", "diffusion_gemma"):
        name = config.get("hidden_activation", "gelu_pytorch_tanh")
    else:
        name = config.get("hidden_act") or config.get("hidden_activation") or "silu"
    activation = _FUNCTIONS.get(name, (None, None))[gated]
    if activation is None:
        raise ValueError(f"moekern has no {'gated ' * gated}activation for the config's {name!r}")
    return activation
