"""Generate text with a real model, on transformers' own experts and on moekern's."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekern.hf

PROMPT_TOKENS = 512


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call().flatten()[-1].item()  # waits for the device
    return time.perf_counter() - start


def report(
    label: str, model: Any, tokenizer: Any, args: argparse.Namespace, text: Any, baseline: Any
) -> None:
    chat = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    ).to(args.device)

    def generate(count: int) -> Any:
        return model.generate(**prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count)

    answer = tokenizer.decode(generate(args.tokens)[0, -args.tokens :], skip_special_tokens=True)
    decode = statistics.median(
        seconds(lambda: generate(args.tokens + 1)) - seconds(lambda: generate(1)) for _ in range(3)
    )
    prefill = statistics.median(
        seconds(lambda: model(text, logits_to_keep=1).logits) for _ in range(3)
    )
    predicted = model(text).logits.float().log_softmax(-1)
    divergence = (baseline.exp() * (baseline - predicted)).sum(-1).mean()
    print(
        f"{label:24} decode {args.tokens / decode:6.1f} tokens/s"
        f"   prefill {text.numel() / prefill:7.0f} tokens/s"
        f"   KL from eager {divergence:.4f}\n    {answer!r}"
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model: Any = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16, experts_implementation="eager"
    )
    model.to(args.device)
    from pydoc_data.topics import topics  # prose that every Python has

    text = (
        tokenizer(topics["execmodel"], return_tensors="pt")
        .input_ids[:, :PROMPT_TOKENS]
        .to(args.device)
    )
    baseline = model(text).logits.float().log_softmax(-1)

    for name in ("eager", "grouped_mm", "moekern"):
        model.set_experts_implementation(name)
        report(f"{name}, bf16", model, tokenizer, args, text, baseline)
    moekern.hf.quantize(model, "int4", group_size=32)
    report("moekern, int4", model, tokenizer, args, text, baseline)


if __name__ == "__main__":
    main()
