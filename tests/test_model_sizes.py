"""A GPU's plans at the sizes of real models, where shared memory and the count of SMs decide."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import moekern as mk
from layers import FORMATS, GATE_LAYOUTS, TOLERANCE, everywhere, rows_of

pytestmark = [pytest.mark.cuda, pytest.mark.kernels]

MOST_WEIGHTS, TOKENS = 400 << 20, 300
ROUNDED_TOLERANCE = 0.12  # against a reference that does not round its inputs to FP8

# Most sizes of models are round, and some are not.
sizes = st.builds(
    lambda base, factor, extra: base * factor + extra,
    st.sampled_from([128, 256, 1024]),
    st.integers(1, 14),
    st.sampled_from([0, 0, 64, 16, 8]),
)
precisions = st.sampled_from(
    [(format, None) for format in [*FORMATS, "plain", "plain"]]
    + 4 * [("fp8", "fp8"), ("mxfp4", "fp8")]
)


def make_call(format, dtype, top_k, hidden, inner, layout):
    """On the GPU, since the host would take seconds. Also returns the result in float64."""
    torch.manual_seed(hidden + inner)
    count = min(2 * top_k, max(MOST_WEIGHTS // (3 * hidden * inner), 1))

    def weights(rows, columns):
        w = (torch.randn(count, rows, columns, device="cuda") / columns**0.5).to(dtype)
        q = w if format == "plain" else mk.quantize(w, format)
        return q, w if format == "plain" else mk.dequantize(q)

    (fc1, w1), (fc2, w2) = weights(2 * inner, hidden), weights(hidden, inner)
    x = torch.randn(TOKENS, hidden, device="cuda").to(dtype)
    ids = torch.randint(count, (TOKENS, top_k), dtype=torch.int32, device="cuda")
    shares = 0.2 + torch.rand(TOKENS, top_k, device="cuda")
    expected = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(count):
        both = x.double() @ w1[expert].double().T
        halves = (both[:, ::2], both[:, 1::2]) if layout == "interleaved" else both.chunk(2, 1)
        gate, up = halves[::-1] if layout == "up_gate" else halves
        outputs = (gate * gate.sigmoid() * up) @ w2[expert].double().T
        expected += (shares * (ids == expert)).sum(1, keepdim=True) * outputs
    experts = mk.Experts(fc1, fc2, activation=mk.ActivationType.Swiglu, gate_layout=layout)
    return [x, experts, shares, ids], expected


def assert_close(y, expected, limit):
    expected = expected[: len(y)].double()
    assert ((y - expected).norm(dim=1) <= limit * expected.norm(dim=1)).all()


def check_plans(call, limit, lora_indices=None, **options):
    """Returns the result of the whole batch, once its first tokens agree with it in every plan."""

    def run(tokens, **plan):
        indices = None if lora_indices is None else lora_indices[:tokens]
        rows = rows_of(call, slice(0, tokens))
        return mk.fused_moe(*rows, lora_indices=indices, **options, **plan)

    y = run(TOKENS)
    for tokens in (1, 2, 3, 8, 17, 64, TOKENS):
        plans = [run(tokens, tuning=everywhere(variant)) for variant in range(8)]
        assert (torch.stack([*plans, run(tokens, pdl=False)]) == y[:tokens]).all()
        assert_close(run(tokens, batch_invariant=False), y, limit)
    return y


@example(("plain", None), "bfloat16", 8, 2048, 768, "gate_up")
@example(("int8", None), "bfloat16", 8, 4096, 512, "gate_up")
@example(("int4", None), "bfloat16", 1, 4096, 256, "up_gate")
@example(("fp8", "fp8"), "bfloat16", 8, 7168, 256, "gate_up")
@example(("mxfp4", "fp8"), "bfloat16", 2, 4096, 14336, "interleaved")
@given(
    precisions,
    st.sampled_from(["bfloat16", "bfloat16", "float16"]),
    st.sampled_from([1, 2, 4, 6, 8, 10, 16]),
    sizes,
    sizes.filter(lambda size: size < 4200),
    st.sampled_from(GATE_LAYOUTS),
)
def test_every_plan(precision, dtype, top_k, hidden, inner, layout):
    format, rounding = precision
    call, expected = make_call(format, getattr(torch, dtype), top_k, hidden, inner, layout)
    limit = ROUNDED_TOLERANCE if rounding else TOLERANCE[dtype]
    assert_close(check_plans(call, limit, activation_quant=rounding), expected, limit)

    x, experts, _, ids = call
    count = experts.fc1.shape[0]
    shapes = (16, hidden), (2 * inner, 16), (16, inner), (hidden, 16)
    lora = mk.LoRA(*(x.new_empty(2, count, *s).normal_(0, s[1] ** -0.5) for s in shapes))
    check_plans(call, limit, ids[:, 0] % 3 - 1, lora=lora, activation_quant=rounding)
