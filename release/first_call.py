"""Check an installed package against float64, and print a hash of its result."""

import hashlib
import sys

import numpy as np

import moekern as mk

rng = np.random.default_rng(0)
w, x = rng.standard_normal((4, 256, 256), "float32"), rng.standard_normal((5, 256), "float32")
experts = mk.Experts(
    mk.quantize(w, "int4"), mk.quantize(w, "mxfp4"), activation=mk.ActivationType.Silu
)
routes = mk.route(x[:, :4], top_k=2)
y, expected = mk.fused_moe(x, experts, *routes), mk.reference.fused_moe(x, experts, *routes)
if not mk.__file__.startswith(sys.prefix):
    sys.exit(f"{mk.__file__} is not in {sys.prefix}")
if not (error := np.linalg.norm(y - expected) / np.linalg.norm(expected)) < 5e-6:
    sys.exit(f"the relative error is {error}")
print(hashlib.sha256(y.tobytes()).hexdigest()[:16])
