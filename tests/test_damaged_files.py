"""Files whose headers hypothesis has changed: each is refused by name, or loads and runs right."""

import contextlib
import functools
import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

import moekern as mk
import writers
from layers import make_call, make_experts, normal, row_errors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

VALUES = [None, True, -1, 0, 1, 3, 16, 64, 2**31, 2**64, 10**400, 0.5, float("nan"), float("inf")]
VALUES += ["", "x", "\0", "U8", "I32", "F16", "F64", "BOOL", "int8", "Relu", "gptq", "fp8", "group"]
VALUES += [[], [0], [1, 1], [[]], [-1, -1], [2**40, 2**40], ["x"], {}, {"x": None}]


def nodes(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from nodes(tree[key])


def change_json(draw, text):
    tree = json.loads(text)
    places = list(nodes(tree))
    parent, key = places[draw(st.integers(0, len(places) - 1))]
    old, kind = parent[key], draw(st.sampled_from(["value", "value", "drop", "similar"]))
    if key == "moekern":
        parent[key] = change_json(draw, old)
    elif kind == "drop":
        del parent[key]
    elif kind == "value":
        parent[key] = draw(st.sampled_from(VALUES))
    elif key == "shape" and old:  # of the same size, so that it gets past the first checks
        flat = int(np.prod(old))
        parent[key] = draw(st.sampled_from([old[::-1], [flat], [1, *old], [*old, 1], [1, flat]]))
    else:
        parent[key] = draw(st.sampled_from([p[k] for p, k in places if type(p[k]) is type(old)]))
        with contextlib.suppress(ValueError):
            return json.dumps(tree)
        parent[key] = None  # it would have contained itself
    return json.dumps(tree)


def change_bytes(draw, content, header):
    at = draw(st.integers(0, header - 1))
    kind = draw(st.sampled_from(["byte", "byte", "bit", "bit", "word", "cut"]))
    if kind == "cut":
        return content[: draw(st.sampled_from([at, len(content) - 1 - at]))]
    new = {
        "byte": st.sampled_from([b"\0", b"\1", b"\2", b"\x09", b"\x7f", b"\xff"]),
        "bit": st.integers(0, 7).map(lambda bit: bytes([content[at] ^ 1 << bit])),
        "word": st.sampled_from([b"\xff" * 8, bytes(8), b"\xff\xff\xff\x7f"]),
    }
    new = draw(new[kind])
    return content[:at] + new + content[at + len(new) :]


def change(draw, path, content):
    if path.suffix == ".json":
        return change_json(draw, content).encode()
    if path.suffix != ".safetensors":
        return change_bytes(draw, content, min(len(content), 520))
    end = 8 + int.from_bytes(content[:8], "little")
    if draw(st.integers(0, 3)) == 3:
        return change_bytes(draw, content, end)
    header = change_json(draw, content[8:end]).encode()
    return len(header).to_bytes(8, "little") + header + content[end:]


def write_saved(folder):
    experts = make_experts(shape=(2, 64, 32), fc2_format="nvfp4", biases=(True, True), limit=3)
    experts.save(folder / "model.safetensors")


def write_transformers(writer, folder, shards=1):
    tensors, config, _ = writers.one_by_one(writer, shape=(2, 128, 128))
    writers.write_folder(folder, tensors, config, shards)


def write_gpt_oss(folder):
    tensors = {}
    for role, rows in (("gate_up_proj", 64), ("down_proj", 32)):
        parts, _, scheme = writers.gpt_oss_mxfp4(writers.matrix(0, 2 * rows, 32).view(2, rows, 32))
        parts["bias"] = writers.matrix(1, 2, rows)
        tensors |= {f"model.layers.1.mlp.experts.{role}_{k}": v for k, v in parts.items()}
    config = {"model_type": "gpt_oss", "swiglu_limit": 7.0, "quantization_config": scheme}
    writers.write_folder(folder, tensors, config)


def write_gguf(folder):
    import test_gguf

    test_gguf.write(
        folder / "model.gguf", {"gate": "Q4_K", "up": "Q4_K", "down": "Q8_0"}, limits=[7, 7]
    )


def write_onnx(folder):
    import test_onnx

    test_onnx.write(folder / "model.onnx", 4, False, outside=True, **test_onnx.SWIGLU)


def write_adapter(folder):
    rng, stem = np.random.default_rng(0), "base_model.model.layers.1.experts"
    tensors = {
        f"{stem}.{expert}.{role}.lora_{half}.weight": normal(rng, *shape, scale=0.2)
        for expert in range(2)
        for role in writers.ROLES
        for half, shape in (("A", (4, 32)), ("B", (32, 4)))
    }
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "peft_version": "0.19.1", "r": 4, "lora_alpha": 8}
    config |= {"rank_pattern": {"up_proj": 4}, "alpha_pattern": {"down_proj": 2}}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"use_rslora": False}))


def _in_transformers(writer, *arguments, shards=1):
    return functools.partial(write_transformers, lambda w: writer(w, *arguments), shards=shards)


WRITERS = {
    "saved": write_saved,
    "sharded": _in_transformers(writers.plain, torch.bfloat16, shards=2),
    "fp8": _in_transformers(writers.block_fp8),
    "gptq": _in_transformers(writers.gptq),
    "awq": _in_transformers(writers.awq),
    "compressed": _in_transformers(writers.compressed, "W4A16_ASYM"),
    "gpt-oss": write_gpt_oss,
    "gguf": write_gguf,
    "onnx": write_onnx,
    "adapter": write_adapter,
}


@pytest.fixture(scope="module", params=WRITERS)
def folder(request, tmp_path_factory):
    WRITERS[request.param](folder := tmp_path_factory.mktemp(request.param))
    assert_runs(*load(folder))
    return folder


def load(folder):
    if not (folder / "adapter_config.json").exists():
        return mk.load_experts(folder), {}
    experts = make_experts("float32", shape=(2, 32, 32))
    lora = mk.load_lora(folder, 1, experts=experts)
    return experts, {"lora": lora, "lora_indices": np.zeros(3, np.int32)}


def assert_runs(experts, options):
    call = make_call(experts, 3, dtype="float32")
    y, expected = mk.fused_moe(*call, **options), mk.reference.fused_moe(*call, **options)
    # Data that is read from another place may be any number, or none.
    ordinary = (abs(expected) < 1e6).all(axis=1) & (abs(expected).max(axis=1) > 1e-6)
    assert (row_errors(y, expected)[ordinary] < 1e-3).all()


@given(st.data())
def test_a_changed_header(folder, data):
    files = sorted(path for path in folder.iterdir() if path.suffix != ".data")
    path = data.draw(st.sampled_from(files))
    original = path.read_bytes()
    changed = change(data.draw, path, original)
    try:
        path.unlink()  # an earlier layer may still be mapped
        path.write_bytes(changed)
        try:
            loaded = load(folder)
        except (ValueError, FileNotFoundError) as error:
            assert str(folder) in str(error), error
        else:
            assert_runs(*loaded)
    finally:
        path.unlink()
        path.write_bytes(original)
