"""The `moekern` command."""

import functools
import os
import re
import signal
import subprocess
import sys

import pytest
import torch

import moekern as mk
import writers
from layers import FORMATS, assert_same_bits
from moekern.cli import main
from moekern.pytree import map_arrays


@pytest.fixture
def source(tmp_path):
    plain = functools.partial(writers.plain, dtype=torch.bfloat16)
    tensors, config, _ = writers.one_by_one(plain, layers=(1, 2))
    return writers.write_folder(tmp_path / "source", tensors, config, shards=2)


def run(*arguments):
    main([str(argument) for argument in arguments])


def test_info(capsys):
    run("info")
    text = capsys.readouterr().out
    assert f"moekern {mk.__version__}" in text and mk.capabilities().cpu_isa in text
    assert [format for format in FORMATS if f"\n{format} " not in text] == []


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_left_is_no_error(unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        command = [sys.executable, "-m", "moekern", "info"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


def test_bench(torch_front, source, capsys, monkeypatch):
    monkeypatch.setattr("moekern.cli._BENCH_SECONDS", 0)
    options = ["--top-k", 2, "--tokens", 1, 5, "--format", "int4", "--device", torch_front.device]
    for layer in ([source], ["--experts", 3, "--hidden", 256, "--inner", 128]):
        run("bench", *layer, *options)
        text = capsys.readouterr().out
        assert "Experts(int4[3, 256, 256], int4[3, 256, 128], Swiglu)" in text
        assert re.findall(r"(\d+) tokens +[1-9]\d* us", text) == ["1", "5"]


def test_convert(source, tmp_path, capsys):
    (source / "tokenizer.json").write_text("{}")
    out = tmp_path / "new/out"
    run("convert", source, out, "--format", "int4", "--group-size", 32, "--asymmetric")
    assert "2/2" in capsys.readouterr().err
    for layer in (1, 2):
        expected = mk.load_experts(source, layer, format="int4", group_size=32, symmetric=False)
        map_arrays(assert_same_bits, mk.load_experts(out, layer), expected)
    for name in ("tokenizer.json", "config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()


def test_an_unknown_family_needs_an_activation(source, tmp_path):
    (source / "config.json").write_text('{"model_type": "novel", "hidden_act": "silu"}')
    with pytest.raises(SystemExit, match="does not know the activation of 'novel'"):
        run("convert", source, tmp_path / "out")
    run("convert", source, tmp_path / "out", "--activation", "Geglu")
    assert mk.load_experts(tmp_path / "out", 1).activation == mk.ActivationType.Geglu


STOP_IN_THE_SECOND_LAYER = """
import os, signal, sys
from moekern import cli
from moekern.checkpoints import convert

def write(experts, path, write=convert.write_experts):
    write(experts, path)
    if path.name == "experts-00001.safetensors":
        os.kill(os.getpid(), int(sys.argv[1]))

signal.signal(signal.SIGINT, signal.default_int_handler)
convert.write_experts = write
cli.main(sys.argv[2:])
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_no_output(source, tmp_path, number):
    arguments = [str(int(number)), "convert", source, tmp_path / "out"]
    result = subprocess.run([sys.executable, "-c", STOP_IN_THE_SECOND_LAYER, *arguments])
    assert result.returncode in (128 + number, -number)
    left = [path.name[:9] for path in tmp_path.iterdir() if path != source]
    assert left == [".moekern-"] * (number == signal.SIGKILL)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("convert source source", "exists, and is not an empty folder"),
        ("convert source source/config.json", "exists, and is not an empty folder"),
        ("convert absent out", "absent does not exist"),
        ("convert source out --format mxfp4 --group-size 64", "group_size must be 32"),
        ("convert source out --asymmetric", "without a format"),
        ("bench source --layer 0", "layer 0 is dense"),
        ("bench source --top-k 4", "top_k"),
        ("bench source --hidden 64", "--hidden is for a random layer"),
        ("bench --layer 1", "--layer needs a source"),
        ("bench --device tpu", "--device must be"),
    ],
)
def test_bad_arguments_change_nothing(source, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match=f"moekern: .*{cause}"):
        run(*arguments.split())
    assert sorted(tmp_path.rglob("*")) == before
