"""Random layers and batches, and comparisons with the float64 reference."""

import ml_dtypes
import numpy as np

import moekern as mk
from moekern import ActivationType
from moekern.frameworks import to_numpy

BF16 = ml_dtypes.bfloat16
PLAIN = ["bfloat16", "float16", "float32"]
FORMATS = sorted({entry.format for entry in mk.capabilities().support} - set(PLAIN))
ACTIVATIONS = [a for a in ActivationType if a != ActivationType.InvalidType]
GATE_LAYOUTS = ["gate_up", "up_gate", "interleaved"]

# Of a token's output, relative, in the 2-norm.
TOLERANCE = {"bfloat16": 1e-2, "float16": 1.5e-3, "float32": 5e-6}
# Against a reference that rounds likewise. What is left is values that round the other way.
ROUNDED_TOLERANCE = {"int8": 0.02, "fp8": 0.05, "mxfp8": 0.05, "mxfp4": 0.2, "nvfp4": 0.2}


def normal(rng, *shape, scale=1.0, dtype="float32"):
    return (rng.standard_normal(shape, dtype=np.float32) * np.float32(scale)).astype(dtype)


def make_weights(rng, shape, format, scale=1.0, **options):
    """Rows and groups differ in size, so that a scale from the wrong place shows."""
    experts, rows, columns = shape
    spread = rng.uniform(0.4, 1.6, (experts, rows, -(-columns // 16))).repeat(16, axis=2)[
        ..., :columns
    ]
    w = normal(rng, *shape, scale=scale / columns**0.5) * spread.astype("float32")
    return w.astype(format) if format in PLAIN else mk.quantize(w, format, **options)


def make_experts(
    format="int4",
    *,
    shape=(6, 320, 192),
    activation=ActivationType.Swiglu,
    gate_layout="gate_up",
    biases=(False, False),
    fc2_format=None,
    quantize=None,
    scale=1.0,
    seed=0,
    **options,
):
    rng = np.random.default_rng(seed)
    count, hidden, inner = shape
    rows = 2 * inner if activation.is_gated else inner
    return mk.Experts(
        make_weights(rng, (count, rows, hidden), format, scale, **(quantize or {})),
        make_weights(rng, (count, hidden, inner), fc2_format or format, **(quantize or {})),
        activation=activation,
        gate_layout=gate_layout if activation.is_gated else None,
        fc1_bias=normal(rng, count, rows) if biases[0] else None,
        fc2_bias=normal(rng, count, hidden, dtype=BF16) if biases[1] else None,
        **options,
    )


def make_lora(experts, ranks=(16, 16), *, own_a=False, dtype=BF16, adapters=3, seed=8):
    """As large as the weights, so that a missing or misplaced delta fails."""
    rng = np.random.default_rng(seed)
    (count, rows, hidden), inner = experts.fc1.shape, experts.fc2.shape[2]
    shapes = [
        (ranks[0] * (1 + own_a), hidden),
        (rows, ranks[0]),
        (ranks[1], inner),
        (hidden, ranks[1]),
    ]
    return mk.LoRA(
        *(normal(rng, adapters, count, *s, scale=s[1] ** -0.5, dtype=dtype) for s in shapes)
    )


def make_call(experts, tokens, top_k=2, dtype="bfloat16", seed=1):
    """The positional arguments of `fused_moe`, with skewed routing."""
    rng = np.random.default_rng(seed)
    count, _, hidden = experts.fc1.shape
    logits = normal(rng, tokens, count) + np.linspace(1.5, 0, count)
    ids = np.argsort(-logits, axis=1)[:, :top_k].astype(np.int32)
    weights = rng.uniform(0.2, 1, ids.shape).astype(np.float32)
    return [normal(rng, tokens, hidden, dtype=dtype), experts, weights, ids]


def repeated(front, array, *shape):
    """A broadcast view, which takes no more memory."""
    array = front.put(array)
    return array.expand(shape) if front.framework == "torch" else np.broadcast_to(array, shape)


def rows_of(call, rows):
    x, experts, weights, ids = call
    return [x[rows], experts, weights[rows], ids[rows]]


def everywhere(variant):
    """A tuning has an octal digit for each size of batch."""
    return int(str(variant) * 21, 8)


def row_errors(actual, expected):
    actual = to_numpy(actual).astype(np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=-1) / (np.linalg.norm(expected, axis=-1) + 1e-300)


def assert_matches_reference(y, call, activation_quant=None):
    dtype = call[0].dtype
    assert to_numpy(y).dtype == dtype
    errors = row_errors(y, mk.reference.fused_moe(*call, activation_quant=activation_quant))
    limit = ROUNDED_TOLERANCE[activation_quant] if activation_quant else TOLERANCE[dtype.name]
    assert (errors <= limit).all(), f"token {errors.argmax()} is off by {errors.max():.3g}"


def check(front, call, **options):
    y = front.fused_moe(*call, **options)
    assert_matches_reference(y, call, **options)
    return y


def assert_same_bits(actual, expected):
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert actual.dtype == expected.dtype
    bits = f"uint{8 * actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits), strict=True)
