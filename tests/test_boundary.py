"""Changed arguments at the TVM-FFI exports, where no Python wrapper stands in the way."""

import contextlib
import random
from unittest import mock

import numpy as np
import pytest

import moekern as mk
from layers import FORMATS, GATE_LAYOUTS, row_errors
from moekern import _core, frameworks
from moekern.frameworks.numpy import describe
from moekern.signatures import EXPERTS, FUSED_MOE, OPS, WHOLE
from ops import OPS as CASES
from placements import Guarded

NAMES = ["layer-int6-offsets", "layer-lora-ragged", "layer-codes", "stages-ragged", "bgmv-ragged"]
NAMES += ["activate", "route-groups", "encode-nvfp4", "quantize-int4", "quantize-fp8", "tail"]
TYPES = ["float32", "float16", "bfloat16", "float64", "int32", "int64", "int16", "int8", "uint8"]
INTEGERS = [-(2**63), -(2**31), -1, 0, 1, 2, 3, 7, 16, 129, 2**31, 2**32 + 1, 2**63 - 1]
TEXTS = ["", "x" * 300, "é", "float32", "bfloat16", "int32", "max", *FORMATS, *GATE_LAYOUTS]


def guarded(array):
    placement = Guarded(at_end=True)
    placement.start(None, array)
    moved = placement.place("", array.shape, array.dtype.name, True)
    moved[...] = array
    return moved


def raw_calls(name):
    """Each op that the case runs, with its inputs, attributes, outputs and workspace by name."""
    real, calls = frameworks.run, []

    def record(op, arrays, attributes, given=()):
        outputs = real(op, arrays, attributes, given)
        names = (*op.arrays, *op.attributes, *(f"out {name}" for name in op.outputs))
        arguments = dict(zip(names, (*arrays, *attributes, *outputs), strict=True))
        if op.has_workspace:
            size = frameworks.query(op.check, op.arrays, arrays, attributes)
            arguments["out workspace"] = np.zeros(4 * size, np.uint8)
        calls.append((op, {k: guarded(v) if is_array(v) else v for k, v in arguments.items()}))
        return outputs

    call = CASES[name](3, 0)
    with mock.patch.object(frameworks, "run", record):
        call()
    return calls


def is_array(value):
    return isinstance(value, np.ndarray)


@np.errstate(all="ignore")
def replacements(value):
    if not is_array(value):
        yield from TEXTS if isinstance(value, str) else INTEGERS
        yield from (None, float("nan"), -1.5, "text", 1, guarded(np.ones(1, "float32")))
        return
    yield from (None, 0, "text")
    yield from (guarded(value.astype(float).astype(t)) for t in TYPES if t != value.dtype)
    yield from (value[None], value[..., None], value.reshape(-1), value.T)
    yield np.broadcast_to(value.flat[0], value.shape)
    for axis, size in enumerate(value.shape):
        for other in {0, 1, size - 1, size + 1, 2 * size} - {size}:
            yield guarded(np.resize(value, (*value.shape[:axis], other, *value.shape[axis + 1 :])))
        huge = *value.shape[:axis], 2**32 + size, *value.shape[axis + 1 :]
        yield np.broadcast_to(value.flat[0], huge)


def run(op, arguments, poison):
    """The outputs, or None after a refusal, which must have written nothing."""
    outputs = {k: v for k, v in arguments.items() if k.startswith("out ") and is_array(v)}
    outputs = {k: v for k, v in outputs.items() if v.flags.writeable}
    for array in outputs.values():
        array.view(f"u{array.itemsize}")[...] = poison
    values = [describe(v) if is_array(v) else v for v in arguments.values()]
    try:
        _core.call(op.name, values)
    except (TypeError, ValueError) as error:
        assert len(str(error)) > 15, error
        assert all((a.view(f"u{a.itemsize}") == poison).all() for a in outputs.values())
        return None
    except RuntimeError as error:
        # TVM-FFI asks the caller's framework for a missing workspace, and here there is none.
        assert arguments["out workspace"] is None, error
        return None
    return {k: v.copy() for k, v in outputs.items() if k != "out workspace"}


def expected_layer(a):
    """What the changed arguments ask for, if the reference takes them."""
    if a["int stage"] != WHOLE or a["str x_format"]:
        return None

    def weights(name):
        arrays = [a[key] for key in EXPERTS[:10] if key.startswith(name)]
        static = a[f"str {name}_format"], a[f"int {name}_rows"], a[f"int {name}_columns"]
        return mk.Quantized(*static, *arrays) if static[0] else arrays[0]

    experts = mk.Experts(
        weights("fc1"),
        weights("fc2"),
        activation=mk.ActivationType(a["int activation"]),
        gate_layout=a["str gate_layout"] or None,
        weight_input=bool(a["int weight_input"]),
        **{name: a[name] for name in (*EXPERTS[10:], "expert_map")},
    )
    adapters = [a[name] for name in ("fc1_a", "fc1_b", "fc2_a", "fc2_b")]
    return mk.reference.fused_moe(
        a["x"],
        experts,
        a["topk_weights"],
        a["topk_indices"],
        activation_quant=a["str activation_quant"] or None,
        lora=None if adapters[0] is None else mk.LoRA(*adapters),
        lora_indices=a["lora_indices"],
    )


def judge(op, arguments):
    """Whether it ran. If so, it has written all its outputs, from its inputs alone."""
    if (first := run(op, arguments, 0)) is None:
        return False
    for name, array in run(op, arguments, 0x55).items():
        assert array.tobytes() == first[name].tobytes(), name
    # The reference's types refuse some values that the op may ignore or take as absent.
    with contextlib.suppress(TypeError):
        if op is FUSED_MOE and (expected := expected_layer(arguments)) is not None:
            limit = 0.2 if arguments["str activation_quant"] else 0.01
            with np.errstate(all="ignore"):
                errors = row_errors(first["out out"], expected)
            assert (errors[abs(expected).max(axis=1) < 6e4] <= limit).all()
    return True


@pytest.mark.parametrize("name", NAMES)
def test_one_or_two_changed_arguments(name):
    pick = random.Random(0)
    for op, arguments in raw_calls(name):
        assert judge(op, arguments)
        changes = [{key: new} for key, value in arguments.items() for new in replacements(value)]
        changes += [pick.choice(changes) | pick.choice(changes) for _ in range(200)]
        refused = 0
        for change in changes:
            try:
                refused += not judge(op, arguments | change)
            except Exception as error:
                shown = {k: (v.dtype, v.shape) if is_array(v) else v for k, v in change.items()}
                raise AssertionError(f"{op.name} with {shown}") from error
        assert refused > len(changes) / 4


@pytest.mark.parametrize("name", NAMES)
def test_missing_arguments(name):
    for op, arguments in raw_calls(name):
        for key in op.arrays:
            assert run(op, {k: v for k, v in arguments.items() if k != key}, 0) is None


def test_scales_without_a_format_are_refused():
    op, arguments = raw_calls("layer-lora-ragged")[0]
    assert not judge(op, arguments | {"x_scales": np.ones(1, "float32")})


def test_the_cases_reach_every_export():
    assert {op.name for name in NAMES for op, _ in raw_calls(name)} == {op.name for op in OPS}


def test_a_gpu_that_does_not_exist_is_an_error():
    def on_gpu(array):
        return _core.Tensor(array.dtype.name, array.shape, 99, array.ctypes.data)

    op, arguments = raw_calls("route-groups")[0]
    with pytest.raises(RuntimeError, match=r"cannot use CUDA|failed: invalid device ordinal"):
        _core.call(op.name, [on_gpu(v) if is_array(v) else v for v in arguments.values()])
    assert judge(op, arguments)
