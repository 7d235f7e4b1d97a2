"""Stacks the adapters of one layer into a `LoRA`."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..experts import Experts
from ..interchange import converter_for
from ..lora import LoRA
from ..pytree import map_arrays
from .checkpoint import listed
from .files import blame
from .peft import Adapter, Delta
from .safetensors import DOWN, SECOND

type Source = str | os.PathLike[str]
type Sizes = dict[str, int]  # those that are known of E, H, I and "FC1's rows"

_ROWS = "FC1's rows"
_GATE_AND_UP = ("gate_up_proj", "input_linear", "w13")


def load_lora(
    adapters: Source | Sequence[Source],
    layer: int | str,
    *,
    experts: Experts | None = None,
    framework: str = "numpy",
    dtype: str | None = None,
    revision: str | None = None,
) -> LoRA:
    """Load what PEFT adapters add to one layer's experts, with their scaling folded into B.

    Lower ranks are padded with zeros, and what an adapter leaves alone is zeros.

    Parameters
    ----------
    adapters : str or path, or a sequence of them
        Folders, or names on the Hugging Face hub. `lora_indices` counts them in this order.
    layer : int or str
        Its number in the model, or its name. At least one adapter must change it.
    experts : Experts, optional
        The layer itself, for its shape and gate layout. It is needed where the adapters do not
        tell the shape. Without it, a gate and an up of their own are laid out as "gate_up".
    framework : str
        "numpy", "torch" or "jax".
    dtype : str, optional
        "bfloat16", "float16" or "float32". By default that of the files, or float32 if they differ.
    revision : str, optional
        A branch, tag or commit on the hub, for every adapter.

    Returns
    -------
    LoRA
        On the CPU.
    """
    convert = converter_for(framework)
    if not isinstance(layer, int | np.integer | str):
        raise TypeError(f"load_lora: layer must be a number or a name, got {layer!r}")
    if not isinstance(experts, Experts | None):
        raise TypeError(f"load_lora: experts must be an Experts, got {type(experts).__name__}")
    if dtype not in (None, "bfloat16", "float16", "float32"):
        raise ValueError(
            f'load_lora: dtype must be "bfloat16", "float16" or "float32", got {dtype!r}'
        )
    sources = [adapters] if isinstance(adapters, str | os.PathLike) else adapters
    opened = [Adapter(source, revision) for source in sources]

    sizes: Sizes = {}
    if experts is not None:
        sizes = dict(
            zip(("E", "H", "I", _ROWS), (*experts.fc2.shape, experts.fc1.shape[1]), strict=True)
        )
    stack = []
    for adapter in opened:
        with blame(adapter.file.path):
            deltas, sizes = _fitted(adapter, layer, sizes)
        stack.append(deltas)
    if not any(stack):
        known = sorted({name for adapter in opened for name in adapter.layers})
        raise ValueError(
            f"load_lora: no adapter changes the experts of layer {layer!r}; they change "
            f"{listed(known) or 'none'}"
        )
    dtypes = {stored for adapter in opened for stored in adapter.dtypes}
    result = dtype or (dtypes.pop() if len(dtypes) == 1 else "float32")
    layout = _gate_layout(experts, stack)
    return map_arrays(convert, _stacked(stack, _completed(sizes, stack), layout, result))


def _gate_layout(experts: Experts | None, stack: Sequence[Sequence[Delta]]) -> str:
    if experts is None or experts.gate_layout is None:
        return "gate_up"
    # transformers keeps gpt-oss interleaved, but splits what other checkpoints interleave.
    is_unclear = experts.gate_layout == "interleaved" and experts.activation.name != "SwigluBias"
    if is_unclear and any(delta.role in _GATE_AND_UP for deltas in stack for delta in deltas):
        raise ValueError(
            "load_lora: an adapter of a fused FC1 does not tell whether its rows are interleaved, "
            'so experts must be gpt-oss or have gate_layout="gate_up"'
        )
    return experts.gate_layout


def _fitted(adapter: Adapter, layer: int | str, sizes: Sizes) -> tuple[list[Delta], Sizes]:
    """Its deltas with A on the input's side, and `sizes` with what they tell."""
    if (name := adapter.find(layer)) is None:
        return [], sizes
    deltas, fused = adapter.read(name)
    # PEFT has put A on either side of a fused parameter, depending on its version and the model.
    readings = [deltas, [delta.transposed() for delta in deltas]] if fused else [deltas]
    fitting = [(r, found) for r in readings if (found := _sizes_with(r, fused, sizes))]
    if not fitting:
        shapes = sorted({f"{d.role} {[len(d.a), d.b.shape[1], d.a.shape[2]]}" for d in deltas})
        beside = ", ".join(f"{size}={value}" for size, value in sizes.items()) or "one another"
        raise ValueError(f"the deltas of {name}, {listed(shapes)}, do not fit {beside}")
    if len(fitting) > 1 and adapter.may_be_transposed:
        raise ValueError(
            f"PEFT before 0.19.1 does not record which side of {name} is the input, and the shapes "
            f"do not tell{'' if sizes else '; pass experts='}"
        )
    return fitting[0]


def _sizes_with(deltas: Sequence[Delta], fused: bool, known: Sizes) -> Sizes | None:
    """None if the deltas contradict each other or what is known."""
    sizes = dict(known)
    for delta in deltas:
        count, rows, columns = len(delta.a), delta.b.shape[1], delta.a.shape[2]
        if delta.role in DOWN:
            told = {"H": rows, "I": columns}
        elif delta.role in _GATE_AND_UP:
            told = {"H": columns, "I": rows // 2, _ROWS: rows}
        else:
            told = {"H": columns, "I": rows}
        told |= {"E": count} if fused else {}
        if any(sizes.setdefault(name, value) != value for name, value in told.items()):
            return None
    return sizes if sizes.get(_ROWS, sizes["I"]) in (sizes["I"], 2 * sizes["I"]) else None


def _completed(sizes: Sizes, stack: Sequence[Sequence[Delta]]) -> Sizes:
    deltas = [delta for deltas in stack for delta in deltas]
    count = max(delta.first + len(delta.a) for delta in deltas)
    if count > sizes.get("E", count):
        raise ValueError(
            f"load_lora: the layer has {sizes['E']} experts, but an adapter has {count}"
        )
    # Layers without a gate use these names too, for all of FC1.
    roles = {delta.role for delta in deltas} - {*DOWN}
    is_gated = len(roles) > 1 or not roles <= {"up_proj", "w1", "fc1"}
    if _ROWS not in sizes and not is_gated:
        raise ValueError("load_lora: the adapters do not tell whether FC1 is gated; pass experts=")
    if is_gated and sizes.get(_ROWS) == sizes["I"]:
        raise ValueError(
            f"load_lora: experts has no gate, but the adapters change {listed(sorted(roles))}"
        )
    return {"E": count, _ROWS: 2 * sizes["I"]} | sizes


def _stacked(stack: Sequence[Sequence[Delta]], sizes: Sizes, layout: str, dtype: Any) -> LoRA:
    hidden, inner, rows = sizes["H"], sizes["I"], sizes[_ROWS]
    fc1 = [delta for deltas in stack for delta in deltas if delta.role not in DOWN]
    fc2 = [delta for deltas in stack for delta in deltas if delta.role in DOWN]
    rank, fc2_rank = (max((d.a.shape[1] for d in part), default=1) for part in (fc1, fc2))
    a_count = 2 if any(delta.b.shape[1] < rows for delta in fc1) else 1
    fc1_a, fc1_b, fc2_a, fc2_b = (
        np.zeros((len(stack), sizes["E"], *shape), dtype)
        for shape in ((a_count * rank, hidden), (rows, rank), (fc2_rank, inner), (hidden, fc2_rank))
    )
    gate_and_up = {
        "gate_up": (slice(inner), slice(inner, None)),
        "up_gate": (slice(inner, None), slice(inner)),
        "interleaved": (slice(0, None, 2), slice(1, None, 2)),
    }[layout]

    for index, deltas in enumerate(stack):
        for delta in deltas:
            where, own = (index, slice(delta.first, delta.first + len(delta.a))), delta.a.shape[1]
            if delta.role in DOWN:
                fc2_a[where][:, :own], fc2_b[where][:, :, :own] = delta.a, delta.b
            elif delta.b.shape[1] < rows:
                half = int(delta.role in SECOND)
                fc1_a[where][:, half * rank : half * rank + own] = delta.a
                fc1_b[where][:, gate_and_up[half], :own] = delta.b
            else:
                for half in range(a_count):
                    fc1_a[where][:, half * rank : half * rank + own] = delta.a
                # No model that PEFT trains keeps up before gate.
                fc1_b[where][:, :, :own] = (
                    np.roll(delta.b, inner, 1) if layout == "up_gate" else delta.b
                )
    return LoRA(fc1_a, fc1_b, fc2_a, fc2_b)
