"""The perplexity of a real model with its experts in each format."""

import argparse
import copy
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekern.hf

PASSAGES, PASSAGE_TOKENS = (
    ("execmodel", "exceptions", "import", "objects", "typesseq", "debugger"),
    512,
)
CASES: list[tuple[str, dict[str, Any]]] = [
    ("int8", {}),
    ("fp8", {}),
    ("mxfp8", {}),
    ("mxfp6", {}),
    ("nvfp4", {}),
    ("mxfp4", {}),
    ("int4", {"group_size": 128}),
    ("int4", {"group_size": 32}),
    ("int4", {"group_size": 32, "symmetric": False}),
    ("int2", {"group_size": 32}),
    ("int2", {"group_size": 32, "symmetric": False}),
]


def round_to_nearest(model: Any, bits: int, group_size: int = 32) -> None:
    """The usual baseline: each group's extremes go on the outermost codes."""
    for name, weights in model.named_parameters():
        if ".experts." in name:
            groups = weights.float().view(-1, group_size)
            low, high = groups.aminmax(dim=1, keepdim=True)
            step = ((high - low) / (2**bits - 1)).clamp(min=1e-30)
            weights.copy_((((groups - low) / step).round() * step + low).view_as(weights))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    name = parser.parse_args().model
    tokenizer = AutoTokenizer.from_pretrained(name)
    dense = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, experts_implementation="moekern"
    )
    texts = [
        tokenizer(topics[key], return_tensors="pt").input_ids[:, :PASSAGE_TOKENS]
        for key in PASSAGES
    ]
    targets = torch.cat([text[0, 1:] for text in texts])

    def predict(model: Any) -> torch.Tensor:
        return torch.cat([model(text).logits[0, :-1] for text in texts]).float().log_softmax(-1)

    baseline = predict(dense)

    def report(label: str, predicted: torch.Tensor) -> None:
        perplexity = torch.nn.functional.nll_loss(predicted, targets).exp()
        divergence = (baseline.exp() * (baseline - predicted)).sum(-1).mean()
        print(f"| {label} | {perplexity:.2f} | {divergence:.3f} |", flush=True)

    print(f"| Experts, {len(targets)} tokens | Perplexity | KL from bf16 |\n|---|---:|---:|")
    report("bf16", baseline)
    for format, options in CASES:
        moekern.hf.quantize(model := copy.deepcopy(dense), format, **options)
        report(
            ", ".join([format, *(f"{key}={value}" for key, value in options.items())]),
            predict(model),
        )
    for bits in (4, 2):
        round_to_nearest(model := copy.deepcopy(dense), bits)
        report(f"{bits}-bit round-to-nearest, groups of 32 with offsets", predict(model))


if __name__ == "__main__":
    main()
