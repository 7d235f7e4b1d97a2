"""Runs every GPU kernel on small inputs, for compute-sanitizer.

`every_kernel.py 2 5` runs part 2 of parts 0 to 4.
"""

import functools
import sys

import ops
from fronts import TORCH_CUDA
from layers import FORMATS

# Long rows go around the ring of stages, and these batches meet both MMAs and the clusters.
LONG = (ops.EXPERTS, 1152, 272)
CASES = [(name, make, (1, 5, 40)) for name, make in ops.OPS.items()]
for format, options in [
    *((format, {}) for format in ["bfloat16", *FORMATS]),
    *((format, {"dtype": "float16"}) for format in ("float16", "int4", "nvfp4")),
    *((format, {"rounding": "fp8"}) for format in ("fp8", "mxfp4")),
]:
    make = functools.partial(ops.layer, format=format, shape=LONG, **options)
    CASES.append((f"{format} {options}", make, (2, 23, 260) if "int4" in format else (2, 23)))
CASES.append(("clusters", functools.partial(ops.layer, format="bfloat16", shape=LONG), (300,)))
WIDE = functools.partial(ops.layer, format="fp8", shape=(ops.EXPERTS, 656, 384), rounding="fp8")
CASES.append(("wide fp8", WIDE, (170,)))
for format in ("fp8", "mxfp4"):
    for shape in ((ops.EXPERTS, 3136, 48), (ops.EXPERTS, 48, 3136)):
        make = functools.partial(ops.layer, format=format, shape=shape, rounding="fp8")
        CASES.append((f"{format} with K split, {shape}", make, (1,)))

if __name__ == "__main__":
    part, parts = map(int, sys.argv[1:] or (0, 1))
    for name, make, batches in CASES[::-1][part::parts]:
        for tokens in batches:
            call = make(tokens, 0)
            call.check(call.results(TORCH_CUDA))
        print(name, "is right", flush=True)
