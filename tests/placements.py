"""Moves every buffer of an op, its outputs and workspace included, to an awkward place."""

import contextlib
import math
import mmap
import re
from unittest import mock

import numpy as np

import guard_pages
from layers import assert_same_bits
from moekern import frameworks
from moekern.quantization import BITS

_MAP_NORESERVE = 0x4000
_CONTIGUOUS = {
    "fused_moe": r"fc._(scales|zeros|scale_bounds)|workspace",
    "dequantize": "scales|zeros|scale_bounds",
    "pack": "packed_.*",
    "encode": "codes",
    "fused_tail": "out_codes",
    "sort": "ids|routes|offsets",
    "combine": "rows",
}


def reserve(like, size):
    """Bytes beside `like`. On the CPU, only those that are touched take memory."""
    if isinstance(like, np.ndarray):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        return np.frombuffer(mmap.mmap(-1, max(size, 1), flags), np.uint8)
    import torch

    return like.new_empty(size + -size % 16, dtype=torch.uint8)


def view(memory, offset, shape, dtype, strides=None):
    """`offset` counts bytes, and `strides` elements."""
    strides = strides or _compact(shape)
    if isinstance(memory, np.ndarray):
        itemsize = np.dtype(dtype).itemsize
        return np.ndarray(shape, dtype, memory, offset, [itemsize * s for s in strides])
    import torch

    return memory[offset:].view(getattr(torch, dtype)).as_strided(shape, strides)


def _compact(shape):
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _size(shape, dtype):
    return math.prod(shape) * np.dtype(dtype).itemsize


def _name(dtype):
    return str(dtype).removeprefix("torch.")


class Placement:
    """Plain memory that is filled with `poison`, with margins that must keep it."""

    MARGIN = 4096

    def __init__(self, poison=0xFF):
        self.poison = poison

    def start(self, op, like):
        self.op, self.like, self.regions = op, like, []

    def place(self, name, shape, dtype, contiguous):
        return self.embed(shape, dtype, _compact(shape))

    def embed(self, shape, dtype, strides, shift=0):
        itemsize = np.dtype(dtype).itemsize
        reach = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
        before, after = -sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
        memory = reserve(self.like, 2 * self.MARGIN + (shift + before + after + 1) * itemsize)
        memory[:] = self.poison
        offset = self.MARGIN + (shift + before) * itemsize
        self.regions.append(
            (
                memory,
                view(
                    memory,
                    offset,
                    (*shape, itemsize),
                    "uint8",
                    [*(s * itemsize for s in strides), 1],
                ),
            )
        )
        return view(memory, offset, shape, dtype, strides)

    def before_launch(self):
        pass

    def verify(self):
        for memory, inside in self.regions:
            inside[...] = self.poison
            assert (memory == self.poison).all(), f"{self.op.name} wrote outside a buffer"


class Guarded(Placement):
    """Each buffer's first or last byte is beside a page that faults. Its other end has a margin."""

    def __init__(self, at_end):
        super().__init__()
        self.at_end = at_end

    def place(self, name, shape, dtype, contiguous):
        size, on_cpu = _size(shape, dtype), isinstance(self.like, np.ndarray)
        memory = guard_pages.on_cpu(size) if on_cpu else guard_pages.on_gpu(size, name)
        memory[:] = self.poison
        offset = self.at_end * (len(memory) - size)
        self.regions.append((memory, memory[offset : offset + size]))
        return view(memory, offset, shape, dtype)


class Strided(Placement):
    KINDS = ("unaligned", "padded", "gaps", "transposed", "reversed")

    def __init__(self, kind, moves_weights):
        super().__init__()
        self.kind, self.moves_weights = kind, moves_weights

    def place(self, name, shape, dtype, contiguous):
        strides = _compact(shape)
        if contiguous or not shape or (name.endswith("_data") and not self.moves_weights):
            # A GPU refuses unaligned panels.
            shifts = name == "workspace" or (contiguous and isinstance(self.like, np.ndarray))
            return self.embed(shape, dtype, strides, shift=shifts)
        strides = {
            "unaligned": strides,
            "padded": _compact((*shape[:-1], shape[-1] + 16)),
            "gaps": [3 * stride for stride in strides],
            "transposed": _compact(shape[::-1])[::-1],
            "reversed": [-stride for stride in strides],
        }[self.kind]
        return self.embed(shape, dtype, strides, shift=self.kind == "unaligned")


class Far(Placement):
    """The last row of each input, and of one output, lies past 2^31 elements and 4 GiB."""

    PITCH = 1 << 21  # the inputs share one mapping, and each has its own part of every pitch

    def __init__(self, output):
        super().__init__()
        self.output = output

    def start(self, op, like):
        super().start(op, like)
        self.inputs, self.used = None, 0

    def place(self, name, shape, dtype, contiguous):
        written = name not in self.op.arrays
        if contiguous or (written and self.op.outputs.index(name) != self.output):
            return super().place(name, shape, dtype, contiguous)
        itemsize, strides = np.dtype(dtype).itemsize, _compact(shape)
        if (axis := next((i for i, size in enumerate(shape) if size > 1), None)) is None:
            return super().place(name, shape, dtype, contiguous)
        pitches = (2**31 * max(itemsize, 2) // self.PITCH) // (shape[axis] - 1) + 1
        strides[axis] = pitches * self.PITCH // itemsize
        if written:
            memory = reserve(self.like, (pitches * (shape[axis] - 1) + 1) * self.PITCH)
            return view(memory, 0, shape, dtype, strides)
        if self.inputs is None:
            self.inputs = reserve(self.like, 2**33 + 1024 * self.PITCH)
        offset, size = self.used, _size(shape[axis + 1 :], dtype)
        self.used += size + -size % 256
        assert self.used <= self.PITCH
        return view(self.inputs, offset, shape, dtype, strides)


class Packed(Placement):
    """All buffers lie in one `memory`."""

    def start(self, op, like):
        super().start(op, like)
        self.memory, self.used = reserve(like, 1 << 24), 0
        self.memory[:] = self.poison

    def place(self, name, shape, dtype, contiguous):
        offset, size = self.used, _size(shape, dtype)
        self.used += size + -size % 256
        return view(self.memory, offset, shape, dtype)


def _must_be_contiguous(op, name, attributes):
    if name.endswith("data") and name in op.arrays:
        format = attributes[op.attributes.index(f"str {name.removesuffix('data')}format")]
        return BITS.get(format, 8) < 8
    return bool(re.fullmatch(_CONTIGUOUS.get(op.name, ""), name))


@contextlib.contextmanager
def placed(placement):
    """Every op then runs on moved copies of its inputs, which it must leave unchanged."""
    real = frameworks.run

    def run(op, arrays, attributes, given=()):
        assert not given
        framework = frameworks.of(arrays[0])
        placement.start(op, arrays[0])

        def place(name, shape, dtype):
            contiguous = _must_be_contiguous(op, name, attributes)
            return placement.place(name, tuple(shape), _name(dtype), contiguous)

        inputs = list(arrays)
        for index, (name, array) in enumerate(zip(op.arrays, arrays, strict=True)):
            if array is not None:
                inputs[index] = place(name, array.shape, array.dtype)
                inputs[index][...] = array
        specs = zip(op.outputs, op.specs(inputs, attributes, framework.describe), strict=True)
        written = [spec and place(name, *spec) for name, spec in specs]
        if op.has_workspace:
            size = frameworks.query(op.check, op.arrays, inputs, attributes)
            written.append(place("workspace", [size], "uint8"))
        placement.before_launch()
        results = real(op, inputs, attributes, written)
        for moved, array in zip(inputs, arrays, strict=True):
            if array is not None:
                assert_same_bits(_copy(moved), _copy(array))
        results = [None if result is None else _copy(result) for result in results]
        placement.verify()
        return results

    with mock.patch.object(frameworks, "run", run):
        yield


def _copy(array):
    if isinstance(array, np.ndarray):
        return array.copy()
    return array.new_empty(array.shape).copy_(array)
