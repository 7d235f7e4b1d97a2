"""Runs an op at once, for the frameworks whose arrays are plain memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..signatures import Array, Arrays, Attributes, Describe, Op

_LARGE = 1 << 24  # elements of an output, beside which a second validation costs next to nothing


@dataclass(frozen=True)
class Eager:
    call: Callable[[str, Sequence[Any]], Any]  # an export, on what `convert` gives
    convert: Callable[[Arrays], Sequence[Any]]
    describe: Describe
    empty: Callable[[Array, Sequence[int], Any], Array]  # on the device of the first argument
    lends_allocator: bool = False  # to TVM-FFI, so that an export can get its own workspace

    def allocate(
        self,
        op: Op,
        arrays: Arrays,
        attributes: Attributes,
        given: Arrays,
        inputs: Sequence[Any] = (),
    ) -> list[Any]:
        """The caller's outputs, and new ones for the rest. Bad `inputs` get no large one."""
        outputs = [*given[: len(op.outputs)]] or [None] * len(op.outputs)
        for index, spec in enumerate(op.specs(arrays, attributes, self.describe)):
            if outputs[index] is None and spec is not None:
                if inputs and op.check and math.prod(spec[0]) >= _LARGE:
                    self.call(op.check, inputs)
                outputs[index] = self.empty(arrays[0], *spec)
        return outputs

    def run(self, op: Op, arrays: Arrays, attributes: Attributes, given: Arrays) -> Arrays:
        inputs = (*self.convert(arrays), *attributes)
        written = outputs = self.allocate(op, arrays, attributes, given, inputs)
        if op.has_workspace and op.check:
            workspace = given[-1] if given else None
            if workspace is None and not self.lends_allocator:
                workspace = self.empty(arrays[0], (self.call(op.check, inputs),), "uint8")
            written = [*outputs, workspace]
        result = self.call(op.name, (*inputs, *self.convert(written)))
        return [result] if op.gives_number else outputs
