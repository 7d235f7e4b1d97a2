"""Quantizes matrices with each format's own package, which also says what the result means.

A writer takes float32 `[N, K]`, and gives the tensors to store, their values and the config.
"""

import functools
import json
import types
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from packages import module_or_skip

ROLES = ("gate_proj", "up_proj", "down_proj")


def matrix(seed, rows, columns):
    """Blocks differ in size and matrices in range, so that a scale from the wrong place shows."""
    generator = torch.Generator().manual_seed(seed)
    spread = torch.rand(rows, -(-columns // 16), generator=generator).repeat_interleave(16, 1) + 0.2
    values = torch.randn(rows, columns, generator=generator) + 0.3
    return values * spread[:, :columns] * (1 + seed % 5) / (3 * columns**0.5)


def plain(w, dtype):
    return {"weight": w.to(dtype)}, w.to(dtype).float(), None


def block_fp8(w, scale_fmt="float"):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(scale_fmt=scale_fmt)
    quantizer = types.SimpleNamespace(quantization_config=config)
    # transformers takes whole blocks only. Zeros change no block's scale.
    padded = torch.nn.functional.pad(w, (0, -w.shape[1] % 128, 0, -w.shape[0] % 128))
    codes, scales = Fp8Quantize(quantizer).convert({"m.weight": padded}).values()
    values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    inside = (slice(w.shape[0]), slice(w.shape[1]))
    return {"weight": codes[inside], "weight_scale_inv": scales}, values[inside], config.to_dict()


def deepseek_fp4(w):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    mx = module_or_skip("torchao.prototype.mx_formats.mx_tensor")
    scales, codes = mx.to_mx(w, torch.float4_e2m1fn_x2, 32)
    codes = codes.view(torch.int8)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    return {"weight": codes, "scale": scales}, values, config


def modelopt_nvfp4(w):
    # ModelOpt 0.49 decorates one function with this, which torch 2.16 lacks.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        qtensor = module_or_skip("modelopt.torch.quantization.qtensor")
    codes, scales, factor = qtensor.NVFP4QTensor.quantize(w, 16)
    values = codes.dequantize(
        torch.float32, scale=scales, double_scale=factor, block_sizes={-1: 16}
    )
    stored = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return stored | {"input_scale": torch.tensor(0.5)}, values, config


def compressed(w, preset, **changes):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = ct.QuantizationArgs(**scheme.weights.model_dump() | changes)
    layer = torch.nn.Linear(w.shape[1], w.shape[0], bias=False).requires_grad_(False)
    layer.weight.copy_(w)
    ct.initialize_module_for_quantization(layer, scheme)

    block = args.block_structure or [len(w) if args.strategy == "tensor" else 1, args.group_size]
    pool = functools.partial(
        torch.nn.functional.max_pool2d,
        kernel_size=(block[0], block[1] if (block[1] or 0) > 0 else w.shape[1]),
        ceil_mode=True,
    )
    factor = None
    if hasattr(layer, "weight_global_scale"):
        factor = layer.weight_global_scale.copy_(generate_gparam(w.min(), w.max()))
    scales, zeros = calculate_qparams(-pool(-w[None])[0], pool(w[None])[0], args, factor)
    layer.weight_scale.copy_(scales.reshape(layer.weight_scale.shape))
    layer.weight_zero_point.copy_(zeros.reshape(layer.weight_scale.shape))
    compress_module(layer)
    stored = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    decompress_module(layer)
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, format=scheme.format)
    return stored, layer.weight.data, config.model_dump(mode="json")


def _grid(w, bits, group, symmetric):
    """Scales of few digits, with which the packages' float16 arithmetic is exact."""
    groups = w.view(len(w), -1, w.shape[1] if group == -1 else group)
    exponents = (groups.abs().amax(-1) / 2 ** (bits - 1)).log2().floor()
    generator = torch.Generator().manual_seed(0)
    scales = 2**exponents * (1 + torch.randint(4, exponents.shape, generator=generator) / 4)
    zeros = torch.randint(1, 2**bits, scales.shape, generator=generator)
    layer = torch.nn.Linear(w.shape[1], w.shape[0], bias=False).requires_grad_(False)
    layer.weight.copy_(w)
    return layer, scales, torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros


def gptq(w, version="gptq", bits=4, group=32, symmetric=False):
    suffix = {"gptq": "_zp", "gptq_v2": ""}[version]
    package = module_or_skip(f"auto_round_extension.torch.qlinear_torch{suffix}")
    packed = package.QuantLinear(bits, group, w.shape[1], w.shape[0], False)
    packed.device = "cpu"
    packed.pack(*_grid(w, bits, group, symmetric), device="cpu")
    config = {"quant_method": "gptq", "checkpoint_format": version, "bits": bits}
    config |= {"group_size": group, "sym": symmetric, "desc_act": False}
    stored = packed.state_dict() | {"g_idx": torch.arange(w.shape[1]).int() // packed.group_size}
    return stored, packed(torch.eye(w.shape[1])).T, config


def awq(w, group=32):
    package = module_or_skip("auto_round.export.formats.awq.utils")
    layer, scales, zeros = _grid(w, 4, group, False)
    packed = package.WQLinear_GEMM.from_linear(layer, 4, group, False, scales.T, zeros.T, "cpu")
    values = package.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group)
    config = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group}
    return packed.state_dict(), values.T, config


def gpt_oss_mxfp4(w):
    """`w` is `[E, N, K]` here."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    mx = module_or_skip("torchao.prototype.mx_formats.mx_tensor")
    scales, codes = (t.view(torch.uint8) for t in mx.to_mx(w, torch.float4_e2m1fn_x2, 32))
    blocks = codes.unflatten(-1, (-1, 16))
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    return {"blocks": blocks, "scales": scales}, values, {"quant_method": "mxfp4"}


def write_folder(folder, tensors, config, shards=1):
    """Tensors are dealt out in turn, so that each layer lies in every shard."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    file_of = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        own = {n: t.contiguous().clone() for n, t in tensors.items() if file_of[n] == file}
        save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return folder


def one_by_one(writer, shape=(3, 256, 128), layers=(1,), roles=ROLES):
    """The tensors and the config of a Qwen3 checkpoint, and the last layer's FC1 and FC2."""
    count, hidden, inner = shape
    tensors = {"model.layers.0.mlp.down_proj.weight": matrix(0, hidden, inner)}
    for layer in layers:
        values = {role: [] for role in roles}
        for expert in range(count):
            for role in roles:
                size = (hidden, inner) if role == roles[-1] else (inner, hidden)
                stored, value, scheme = writer(matrix(len(tensors) + expert, *size))
                prefix = f"model.layers.{layer}.mlp.experts.{expert}.{role}"
                tensors |= {f"{prefix}.{part}": tensor for part, tensor in stored.items()}
                values[role].append(value)
    config = {"model_type": "qwen3_moe", "hidden_act": "silu", "num_experts": count}
    config |= {"quantization_config": scheme} if scheme else {}
    *fc1, fc2 = (torch.stack(values[role]) for role in roles)
    return tensors, config, (torch.cat(fc1, dim=1), fc2)
