"""moekern's own files. `python tests/test_saved.py` writes the one in tests/data again."""

import importlib.util
import json
import mmap
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import moekern as mk
from layers import (
    FORMATS,
    PLAIN,
    TOLERANCE,
    assert_same_bits,
    check,
    make_call,
    make_experts,
    row_errors,
)
from moekern import ActivationType
from moekern.pytree import map_arrays

ROOT = Path(__file__).parent.parent
LAYOUT_1 = ROOT / "tests/data/layout-1.safetensors"


def pattern(start, *shape, below=256):
    """Arithmetic, since a random generator's stream may change between NumPy's versions."""
    index = np.arange(start, start + np.prod(shape)).reshape(shape)
    return (index**3 % 65521 % below).astype("uint8")


def codes_of_layout_1():
    scales = (pattern(1, 2, 40, 2) / 2**14).astype("float16")
    zeros, factors = pattern(2, 2, 40, 2, below=16), np.float32([0.01, 0.02])
    return [
        mk.Codes("int4", pattern(99, 2, 40, 32), scales, zeros=zeros),
        mk.Codes(
            "nvfp4", pattern(77, 2, 64, 10), pattern(3, 2, 64, 2, below=99), global_scale=factors
        ),
    ]


def layer_of_layout_1():
    fc1, fc2 = (
        mk.Quantized.from_codes(
            c.format, c.codes, c.scales, zeros=c.zeros, global_scale=c.global_scale
        )
        for c in codes_of_layout_1()
    )
    options = {"fc1_bias": (pattern(4, 2, 40) / 256).astype("bfloat16"), "limit": [0.5, 2]}
    return mk.Experts(
        fc1, fc2, activation=ActivationType.SwigluBias, gate_layout="up_gate", **options
    )


def assert_same_layer(actual, expected):
    assert actual._flatten()[1] == expected._flatten()[1]
    assert actual.nbytes == expected.nbytes
    map_arrays(assert_same_bits, actual, expected)


def test_layout_1_still_means_the_same(device):
    experts = mk.load_experts(LAYOUT_1)
    for weights, codes in zip((experts.fc1, experts.fc2), codes_of_layout_1(), strict=True):
        assert_same_bits(mk.dequantize(weights), mk.dequantize(codes))
    assert_same_layer(experts, layer_of_layout_1())
    check(device, make_call(experts, 5))


def rich(format):
    options = {"limit": [1, 2, 3], "beta": 0.5, "fc2_input_scale": 0.25, "weight_input": True}
    return make_experts(
        format, shape=(3, 96, 40), gate_layout="interleaved", biases=(True, True), **options
    )


@pytest.mark.parametrize("format", PLAIN + FORMATS)
def test_round_trip(device, format, tmp_path):
    experts, path = rich(format), tmp_path / "layer.safetensors"
    device.put(experts).save(path)
    loaded = mk.load_experts(path)
    assert_same_layer(loaded, experts)
    x, _, *routes = make_call(experts, 5)
    assert_same_bits(device.fused_moe(x, loaded, *routes), device.fused_moe(x, experts, *routes))


def test_every_front_end_saves_and_runs(front, tmp_path):
    experts = make_experts("fp8", fc2_format="bfloat16", activation=ActivationType.Relu2)
    front.put(experts).save(tmp_path / "layer")
    framework = front.framework.replace("cupy", "numpy")
    loaded = mk.load_experts(tmp_path / "layer", framework=framework).to(front.device)
    x, _, *routes = call = make_call(experts, 5)
    assert_same_bits(mk.fused_moe(front.put(x), loaded, *front.put(routes)), check(front, call))


def test_it_is_mapped_and_never_written_through(tmp_path):
    rich("int4").save(path := tmp_path / "layer.safetensors")
    before, owner = path.read_bytes(), mk.load_experts(path).fc1.codes
    owner[:] = 0
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)
    assert path.read_bytes() == before


def test_saving_over_the_mapped_file_keeps_both_layers_and_the_permissions(tmp_path):
    rich("int4").save(path := tmp_path / "layer.safetensors")
    path.chmod(0o600)
    old = mk.load_experts(path)
    rich("int2").save(path)
    assert_same_layer(old, rich("int4"))
    assert_same_layer(mk.load_experts(path), rich("int2"))
    assert path.stat().st_mode & 0o777 == 0o600


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    rich("int4").save(path := tmp_path / "layer.safetensors")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rich("int2").save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same_layer(mk.load_experts(path), rich("int4"))


def test_part_of_a_saved_layer(tmp_path):
    rich("nvfp4").save(tmp_path / "layer")
    expected = map_arrays(lambda array: array[1:], rich("nvfp4"))
    assert_same_layer(mk.load_experts(tmp_path / "layer", experts=range(1, 3)), expected)


@pytest.fixture(scope="module")
def run_in_cpp(tmp_path_factory):
    """Builds examples/embed/saved.cpp against the TVM-FFI that the tests run on."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    program = tmp_path_factory.mktemp("cpp") / "saved"
    command = ["c++", "-std=c++17", ROOT / "examples/embed/saved.cpp", "-o", program]
    command += ["-Wl,--no-as-needed"]  # the two packages need not lie side by side
    for package, module in (("moekern", "moekern._core"), ("tvm_ffi", "tvm_ffi")):
        home = Path(importlib.util.find_spec(module).origin).parent
        command += [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", f"-l{package}"]
    subprocess.run(command, check=True)
    return lambda path: subprocess.run([program, path], capture_output=True, text=True)


@pytest.mark.parametrize("format", [*PLAIN, *FORMATS, None])
def test_cpp_runs_it(run_in_cpp, format, tmp_path):
    experts = rich(format) if format else layer_of_layout_1()
    experts.save(tmp_path / "layer")
    result = run_in_cpp(tmp_path / "layer" if format else LAYOUT_1)
    assert result.returncode == 0, result.stderr
    count, hidden, _ = experts.fc2.shape
    x = np.tile(np.sin(np.arange(hidden) + 1.0), (count, 1)).astype("float32")
    routes = np.full((count, 1), 0.5, "float32"), np.arange(count, dtype="int32")[:, None]
    expected = mk.reference.fused_moe(x, experts, *routes)
    assert row_errors(np.loadtxt(result.stdout.splitlines()), expected).max() < TOLERANCE["float32"]


def rewrite(path, change):
    with safetensors.safe_open(path, "numpy") as file:
        fields = json.loads(file.metadata()["moekern"])
    arrays = safetensors.numpy.load_file(path)
    change(fields, arrays)
    safetensors.numpy.save_file(arrays, path, {"moekern": json.dumps(fields)})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda fields, _: fields.update(layout=2), "layout version 2; this moekern reads 1"),
        (lambda fields, _: fields.update(activation="Mish"), "Mish"),
        (lambda fields, _: fields.update(novel=1), "novel|does not know"),
        (lambda fields, _: fields["fc1"].update(novel=1), "novel|does not know"),
        (lambda fields, _: fields["fc1"].update(rows=2**40), "fc1"),
        (lambda _, arrays: arrays.update(novel=np.ones(1, "float32")), "novel|does not know"),
        (lambda _, arrays: arrays.pop("fc2.scales"), "fc2 scales"),
        (None, "cut short"),
    ],
)
def test_both_readers_refuse_a_bad_file(run_in_cpp, change, cause, tmp_path):
    make_experts(shape=(2, 64, 32)).save(path := tmp_path / "layer.safetensors")
    rewrite(path, change) if change else path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=rf"layer\.safetensors.*({cause})"):
        mk.load_experts(path)
    result = run_in_cpp(path)
    assert result.returncode == 1
    assert any(words in result.stderr for words in cause.split("|")), result.stderr


if __name__ == "__main__":
    layer_of_layout_1().save(LAYOUT_1)
