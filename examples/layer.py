"""Build one INT4 layer of Qwen3-30B-A3B's shape, check it against float64, and time it."""

import time
from typing import Any

import ml_dtypes
import numpy as np

import moekern as mk

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
rng = np.random.default_rng(0)


def random_weights(rows: int, columns: int) -> mk.Quantized:
    codes = rng.integers(0, 256, (EXPERTS, rows, columns // 2), dtype=np.uint8)
    scales = rng.uniform(-0.4, 0.4, (EXPERTS, rows, columns // 128)) / columns**0.5
    return mk.Quantized.from_codes("int4", codes, scales.astype(ml_dtypes.bfloat16))


def main() -> None:
    capabilities = mk.capabilities()
    print(capabilities)
    xp: Any = np
    if capabilities.cuda_devices:
        import cupy

        xp = cupy

    def wait() -> float:
        if xp is not np:
            xp.cuda.runtime.deviceSynchronize()
        return time.perf_counter()

    experts = mk.Experts(
        random_weights(2 * INTERMEDIATE, HIDDEN),
        random_weights(HIDDEN, INTERMEDIATE),
        activation=mk.ActivationType.Swiglu,
        gate_layout="gate_up",
    ).to("cpu" if xp is np else "cuda")
    print(f"{experts}, {experts.nbytes / 1e6:.0f} MB")

    for tokens in (1, 64, 512):
        x = xp.asarray(rng.standard_normal((tokens, HIDDEN)).astype(ml_dtypes.bfloat16))
        # Many routings, so that the weights come from memory and not from a cache.
        logits = xp.asarray(rng.standard_normal((32, tokens, EXPERTS), dtype=np.float32))
        routings = [mk.route(batch, TOP_K) for batch in logits]

        weights, indices = routings[0]
        y = mk.fused_moe(x, experts, weights, indices)[-1].astype("float64")
        expected = xp.asarray(
            mk.reference.fused_moe(x[-1:], experts, weights[-1:], indices[-1:])[0]
        )
        error = float(((y - expected) ** 2).sum() / (expected**2).sum()) ** 0.5
        if not error < 0.01:
            raise SystemExit(f"{tokens} tokens: the relative error is {error}")

        start = wait()
        for routing in routings:
            mk.fused_moe(x, experts, *routing)
        seconds = (wait() - start) / len(routings)
        print(
            f"{tokens:4} tokens: {seconds * 1e3:7.3f} ms, {tokens / seconds:9,.0f} tokens/s, "
            f"error {error:.4f}"
        )


if __name__ == "__main__":
    main()
