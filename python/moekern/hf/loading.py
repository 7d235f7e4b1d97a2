"""Loads a transformers model whose experts never pass through transformers."""

import collections
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from ..checkpoints import families, open_checkpoint
from ..checkpoints.files import blame
from ..checkpoints.projection import quantizer_for
from ..checkpoints.safetensors import SafetensorsCheckpoint
from ..checkpoints.schemes import is_quantized
from ..experts import Experts
from ..interchange import as_torch
from ..offload import budget_bytes
from ..quantization import dequantize
from .backend import NAME, activation_of, dense_weights, is_dense
from .skeleton import WithoutExperts, modules_of_layers, tied_modules
from .weights import Packed, hold, offload, quantize


def from_pretrained(
    name: str | os.PathLike[str],
    format: str | None = None,
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    device: str | torch.device | None = None,
    gpu_budget: int | str | None = None,
    dtype: str | torch.dtype = "auto",
    attn_implementation: str | None = None,
    revision: str | None = None,
) -> Any:
    """Load a transformers model whose experts run on moekern. Quantized ones stay packed.

    Parameters
    ----------
    name : str or path
        A name on the hub or a folder, of safetensors or from `moekern convert`.
    format, group_size, symmetric
        Quantize the experts while loading, as `moekern.quantize` does.
    device : str or torch.device, optional
        By default the CPU, or with a `gpu_budget` "cuda".
    gpu_budget : int or str, optional
        The GPU memory for experts, as in "8GiB". The others run on the CPU: see `offload`.
    dtype, attn_implementation, revision
        As in transformers.

    Returns
    -------
    Any
        A `PreTrainedModel`, of the class that the config names.
    """
    quantizer_for(format, group_size, symmetric)
    budget = None if gpu_budget is None else budget_bytes(gpu_budget)
    device = torch.empty(0, device=device or ("cpu" if budget is None else "cuda")).device
    checkpoint = open_checkpoint(name, revision=revision)
    if not (isinstance(checkpoint, SafetensorsCheckpoint) and checkpoint.config):
        raise ValueError(
            f"{checkpoint.path}: from_pretrained needs safetensors with a config.json; "
            "load_experts reads single layers of other files"
        )
    with blame(checkpoint.path):
        _ = checkpoint.scheme  # refuses an unknown one by name
    skeleton = _skeleton(checkpoint)
    modules_of = _layers_to_read(checkpoint, skeleton, quantizing=format is not None)
    taken = {path for paths in modules_of.values() for path in paths}
    tied = {path: source for path, source in tied_modules(skeleton).items() if source in taken}
    model = _load_the_rest(
        checkpoint, skeleton, modules_of, [*taken, *tied], dtype, attn_implementation
    )
    model.name_or_path = model.config.name_or_path = os.fspath(name)

    options: dict[str, Any] = {"group_size": group_size, "symmetric": symmetric}
    for layer, paths in tqdm(modules_of.items(), "Loading experts", unit="layer", disable=None):
        modules = [skeleton.get_submodule(path) for path in paths]
        loaded = _read_layer(checkpoint, layer, modules, format=format, **options)
        for path, experts in zip(paths, loaded, strict=True):
            packed = Packed(experts.to(device) if budget is None else experts)
            hold(model.get_submodule(path), packed)
    for path, source in tied.items():
        hold(model.get_submodule(path), model.get_submodule(source).moekern)
    if format is not None and any(map(is_dense, model.modules())):
        quantize(model, format, **options)  # those that only transformers can read
    if budget is not None:
        offload(model, budget, device=device)
    return model.to(device)


def _skeleton(checkpoint: SafetensorsCheckpoint) -> Any:
    """The model with shapes but no weights."""
    config = transformers.AutoConfig.from_pretrained(
        checkpoint.folder.path, trust_remote_code=False
    )
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    fallback = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    kind: Any = next((kind for kind in named if hasattr(kind, "base_model_prefix")), fallback)
    if kind is None:
        raise ValueError(f"{checkpoint.path}: its config names no architecture in transformers")
    with torch.device("meta"):
        skeleton = kind(copy.deepcopy(config))
    if not (modules := list(filter(is_dense, skeleton.modules()))):
        raise ValueError(
            f"{checkpoint.path}: {kind.__name__} has no experts that use transformers' experts "
            "interface"
        )
    activation_of(modules[0])  # refuses before any weights are downloaded
    skeleton.stored_config = config  # a constructor writes its choices into the one that it gets
    return skeleton


def _layers_to_read(
    checkpoint: SafetensorsCheckpoint, skeleton: Any, quantizing: bool
) -> dict[str, list[str]]:
    """With the modules that each fills. Dense ones that stay so are ordinary parameters."""
    # Only transformers knows how a new family's tensors become its modules' parameters.
    dense_too = quantizing and families.is_known(checkpoint.config)
    layers = [layer for layer in checkpoint.layers if dense_too or not checkpoint.is_plain(layer)]
    return modules_of_layers(skeleton, layers)


def _read_layer(
    checkpoint: SafetensorsCheckpoint, layer: str, modules: list[Any], **options: Any
) -> Iterator[Experts]:
    first = 0
    for module in modules:
        expected = [tuple(weights.shape) for weights in dense_weights(module)]
        part = range(first, first := first + expected[0][0]) if len(modules) > 1 else None
        activation, parameters = activation_of(module)
        settings: dict[str, Any] = {"activation": activation, **parameters, **options}
        experts = checkpoint.load(layer, framework="torch", experts=part, **settings)
        found = [tuple(weights.shape) for weights in (experts.fc1, experts.fc2)]
        if found != expected:
            raise ValueError(
                f"{checkpoint.path}: by its config, {layer} must be {expected}, got {found}"
            )
        if module.has_bias and (experts.fc1_bias is None or experts.fc2_bias is None):
            raise ValueError(f"{checkpoint.path}: {layer} lacks its biases")
        yield experts


def _load_the_rest(
    checkpoint: SafetensorsCheckpoint,
    skeleton: Any,
    layers: dict[str, list[str]],
    modules: list[str],
    dtype: Any,
    attn_implementation: str | None,
) -> Any:
    config, folder = skeleton.stored_config, checkpoint.folder
    options: dict[str, Any] = {}
    if modules:
        options["quantization_config"] = WithoutExperts(modules)
    if attn_implementation:
        options["attn_implementation"] = attn_implementation
    if skeleton.can_generate() and folder.files(["generation_config.json"]):
        options["generation_config"] = skeleton.generation_config.from_pretrained(folder.path)
    # Quantized layers that the model has no place for are those of draft heads.
    skipped = [
        name for name in checkpoint.layers if name in layers or not checkpoint.is_plain(name)
    ]
    expanded = (config.dtype or torch.float32) if dtype == "auto" else dtype
    expanded = getattr(torch, expanded, expanded) if isinstance(expanded, str) else expanded
    if expanded not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"dtype must be bfloat16, float16 or float32, got {expanded!r}")
    with blame(checkpoint.path):
        state = _state_dict(checkpoint, checkpoint.names_outside(skipped), expanded)
    model, outcome = type(skeleton).from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        experts_implementation=NAME,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(outcome["missing_keys"]):  # transformers would make them up
        raise ValueError(
            f"{checkpoint.path}: it lacks {len(missing)} of the model's tensors, or has them in "
            f"a form that moekern does not know; the first is {missing[0]}"
        )
    return model


def _state_dict(
    checkpoint: SafetensorsCheckpoint, names: list[str], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Attention and the other small matrices are expanded, since transformers runs them."""
    tensors, owners = checkpoint.tensors(), collections.defaultdict(list)
    for name in names:
        owners[name[: name.rfind(".") + 1]].append(name)
    state = {}
    for prefix, own in owners.items():
        parts = {name.removeprefix(prefix): tensors[name] for name in own}
        if is_quantized(parts):
            with blame(prefix[:-1]):
                matrix = checkpoint.scheme.read(parts)
                state[f"{prefix}weight"] = as_torch(dequantize(matrix)).to(dtype)  # type: ignore[arg-type]
            parts = {part: parts[part] for part in parts.keys() & {"bias"}}
        # Any other codes would be taken for values. The model reports them if it needs them.
        state |= {
            prefix + part: as_torch(array)
            for part, array in parts.items()
            if array.itemsize > 1 or array.dtype == bool
        }
    return state
