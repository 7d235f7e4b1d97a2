"""Each op's arguments and outputs, stated once for every framework.

The order of arrays, and that of attributes, is the one that bindings/arguments.h reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from . import _core

type Array = Any  # of NumPy, torch, JAX or CuPy
type Arrays = Sequence[Array | None]
type Attributes = Sequence[int | float | str]
# A shape, and a dtype or its name. None stands for an output that these arguments do not give.
type Spec = tuple[Sequence[int], Any] | None
type Describe = Callable[[Array], _core.Tensor]


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    arrays: tuple[str, ...]
    attributes: tuple[str, ...]  # each as "type name"
    outputs: tuple[str, ...]
    specs: Callable[[Arrays, Attributes, Describe], Sequence[Spec]]
    # The export that validates the inputs without running. If the op takes a workspace after its
    # outputs, this also gives the size.
    check: str | None = None
    has_workspace: bool = False
    gives_number: bool = False  # its outputs are scratch memory, so it can only run at once


def described(arrays: Arrays, attributes: Attributes, describe: Describe) -> list[Any]:
    """The arguments for a function of `_core`."""
    return [*(None if array is None else describe(array) for array in arrays), *attributes]


def _prefixed(prefix: str, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(
        "".join((kind, space, prefix, name))
        for kind, space, name in (entry.rpartition(" ") for entry in names)
    )


def _from_core(
    plan: Callable[[list[Any]], Sequence[Spec]],
) -> Callable[[Arrays, Attributes, Describe], Sequence[Spec]]:
    return lambda arrays, attributes, describe: plan(described(arrays, attributes, describe))


def _size(array: Array, axis: int) -> Any:
    """The op refuses a bad rank itself, so here it must only not fail first."""
    return array.shape[axis] if array is not None and array.ndim > axis else 0


def _layer_specs(arrays: Any, attributes: Any, _: Describe) -> list[Spec]:
    x, stage = arrays[0], attributes[_STAGE]
    if stage == WHOLE and not attributes[0]:
        return [(x.shape, x.dtype)]
    hidden, inner = (attributes[_FC2_ROWS + i] or _size(arrays[_FC2_DATA], 1 + i) for i in (0, 1))
    tokens, dtype = _size(arrays[_IDS], 0), attributes[4]
    if stage == FC1:
        return [((tokens, _size(arrays[_IDS], 1), inner), "float32")]
    # An expert's output may exceed fp16's range even when the weighted sum does not.
    return [((tokens, hidden), "float32" if stage == FC2 and dtype == "float16" else dtype)]


def _sort_specs(arrays: Any, attributes: Any, _: Describe) -> list[Spec]:
    tokens, slots = _size(arrays[0], 0), _size(arrays[0], 1)
    experts = min(max(attributes[0], 0), 1 << 16)
    return [((tokens, slots), "int32"), ((tokens * slots,), "int32"), ((experts + 1,), "int32")]


def _combine_specs(arrays: Any, attributes: Any, _: Describe) -> list[Spec]:
    return [((_size(arrays[2], 0), _size(arrays[0], 1)), attributes[0] or arrays[0].dtype)]


def _activate_specs(arrays: Any, attributes: Any, _: Describe) -> list[Spec]:
    x = arrays[0]
    return [((_size(x, 0), _size(x, 1) // (2 if attributes[1] else 1)), x.dtype)]


def _bgmv_specs(arrays: Any, attributes: Any, _: Describe) -> list[Spec]:
    matrices, weights, ids = arrays[1:4]
    slots = (_size(ids, 1),) if weights is None else ()
    return [((_size(ids, 0), *slots, _size(matrices, 2)), attributes[0])]


def _tail_specs(arrays: Any, attributes: Any, _: Describe) -> list[Spec]:
    x, given = arrays[0], arrays[-1] is not None
    shape = _size(x, 0), _size(x, max(x.ndim - 1, 0))
    rows: list[Spec] = [(shape, attributes[0]) if wanted else None for wanted in attributes[-3:]]
    quantizer = attributes[3 : 3 + len(ENCODE.attributes)]
    if not quantizer[0]:
        return [*rows, None, None, None, None]
    *codes, global_scale = _core.encoded_specs(
        [_core.Tensor("float32", [1, *map(int, shape)]), None, *quantizer]
    )
    return [*rows, *codes, None if given else global_scale]


def _route_specs(arrays: Any, attributes: Any, _: Describe) -> list[Spec]:
    # The op refuses a bad rank or top_k itself, so here they must only not fail first.
    logits = arrays[0]
    shape = (
        (logits.shape[0], max(min(attributes[0], logits.shape[1]), 0)) if logits.ndim == 2 else ()
    )
    return [(shape, "float32"), (shape, "int32"), None]


def _dequantize_specs(arrays: Any, attributes: Any, _: Describe) -> list[Spec]:
    return [((arrays[0].shape[0], attributes[1], attributes[2]), "float32")]


_CODES = ("codes", "scales", "zeros", "global_scale")
_CODES_ATTRIBUTES = ("str format", "int columns", "int group_size", "int scale_layout")
_WEIGHTS = ("data", "scales", "zeros", "global_scale", "scale_bounds")
_WEIGHTS_ATTRIBUTES = ("str format", "int rows", "int columns")
PER_EXPERT = ("alpha", "beta", "limit", "fc1_input_scale", "fc2_input_scale")
EXPERTS = (
    *_prefixed("fc1_", _WEIGHTS),
    *_prefixed("fc2_", _WEIGHTS),
    "fc1_bias",
    "fc2_bias",
    *PER_EXPERT,
)

LORA = ("fc1_a", "fc1_b", "fc2_a", "fc2_b")
WHOLE, FC1, FC2 = range(3)  # of the C++ enum Stage

FUSED_MOE = Op(
    "fused_moe",
    (
        "x",
        *_prefixed("x_", _CODES[1:]),
        "topk_weights",
        "topk_indices",
        "expert_map",
        *LORA,
        "lora_indices",
        "slots",
        *EXPERTS,
    ),
    (
        *_prefixed("x_", (*_CODES_ATTRIBUTES, "str dtype")),
        "str activation_quant",
        "int batch_invariant",
        "int pdl",
        "int tuning",
        "int stage",
        *_prefixed("fc1_", _WEIGHTS_ATTRIBUTES),
        *_prefixed("fc2_", _WEIGHTS_ATTRIBUTES),
        "int activation",
        "str gate_layout",
        "int weight_input",
    ),
    ("out",),
    _layer_specs,
    check="workspace_size",
    has_workspace=True,
)
TUNE = replace(FUSED_MOE, name="tune", gives_number=True)
_IDS, _FC2_DATA = map(FUSED_MOE.arrays.index, ("topk_indices", "fc2_data"))
_STAGE, _FC2_ROWS = map(FUSED_MOE.attributes.index, ("int stage", "int fc2_rows"))
ROUTE = Op(
    "route",
    ("logits", "bias"),
    (
        "int top_k",
        "str score",
        "int renormalize",
        "str bias_on",
        "int n_group",
        "int topk_group",
        "str group_score",
        "float scale",
    ),
    ("topk_weights", "topk_indices", "routing_replay_out"),
    _route_specs,
    check="check_routing",
)
ENCODE = Op(
    "encode",
    ("values", "given_global_scale"),
    (
        "str format",
        "int group_size",
        "int block_rows",
        "int symmetric",
        "int per_token",
        "str scale_rule",
        "int scale_layout",
    ),
    _CODES,
    _from_core(_core.encoded_specs),
)
DECODE = Op("decode", _CODES, _CODES_ATTRIBUTES, ("out",), _from_core(_core.decoded_specs))
PACK = Op(
    "pack",
    _CODES,
    _CODES_ATTRIBUTES,
    _prefixed("packed_", _WEIGHTS),
    _from_core(_core.packed_specs),
)
DEQUANTIZE = Op("dequantize", _WEIGHTS, _WEIGHTS_ATTRIBUTES, ("out",), _dequantize_specs)

SORT = Op(
    "sort",
    ("topk_indices", "expert_map", "expert_mask", "live_tokens"),
    ("int num_experts",),
    ("ids", "routes", "offsets"),
    _sort_specs,
)
COMBINE = Op("combine", ("rows", "topk_weights", "ids"), ("str dtype",), ("out",), _combine_specs)
ACTIVATE = Op(
    "activate",
    ("x", *PER_EXPERT[:3]),
    ("int activation", "str gate_layout"),
    ("out",),
    _activate_specs,
)
BGMV = Op(
    "bgmv",
    ("x", "matrices", "topk_weights", "topk_indices", "lora_indices"),
    ("str dtype",),
    ("out",),
    _bgmv_specs,
)

MAX_PEERS = 8
TAIL_OUTPUTS = ("total", "residual", "norm")
FUSED_TAIL = Op(
    "fused_tail",
    ("x", "topk_weights", "ids", "shared", "residual", "gamma", "given_global_scale"),
    (
        "str dtype",
        "float eps",
        "float gamma_offset",
        *ENCODE.attributes,
        *(f"int buffer_{rank}" for rank in range(MAX_PEERS)),
        *("int ranks", "int rank", "int buffer_bytes", "int blocks", "float timeout"),
        *(f"int wants_{name}" for name in TAIL_OUTPUTS),
    ),
    _prefixed("out_", (*TAIL_OUTPUTS, *_CODES)),
    _tail_specs,
)

OPS = (
    FUSED_MOE,
    ROUTE,
    ENCODE,
    DECODE,
    PACK,
    DEQUANTIZE,
    SORT,
    COMBINE,
    ACTIVATE,
    BGMV,
    FUSED_TAIL,
)
