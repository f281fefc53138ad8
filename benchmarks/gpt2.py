"""GPT-2 generating in float32 on the CPU, with and without `tune_module`. It needs transformers, and the model.

    python benchmarks/gpt2.py

The two take turns in one process, and a ratio is the median over those pairs, so that load on the host hits both.
"""

import argparse
import copy
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import disttune

PROMPTS = (
    "The fastest way to multiply two matrices on a modern processor is to",
    "When the last train had left the station, the old porter sat down and",
    "A good recipe for bread needs only flour, water, salt and time, but",
    "In the first year of the expedition, the crew found that the ice had",
)


def generate(model: torch.nn.Module, inputs: dict[str, torch.Tensor], count: int) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    with torch.inference_mode():
        tokens = model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0)
    return tokens, time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=32, help="new ones, for each prompt")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    # Both read the same weights, so that neither has better pages.
    tuned = disttune.tune_module(copy.deepcopy(plain, {id(weight): weight for weight in plain.parameters()}))
    batches = [tokenizer(PROMPTS[:size], return_tensors="pt", padding=True) for size in (1, len(PROMPTS))]
    start = time.perf_counter()
    with disttune.autotune():
        for inputs in batches:
            generate(tuned, inputs, 2)
    print(f"{options.model}, float32, {torch.get_num_threads()} threads: tuned in {time.perf_counter() - start:.0f} s")

    status = 0
    for inputs in batches:
        seconds, outputs = {plain: [], tuned: []}, []
        for turn in range(options.rounds + 1):
            for model in (plain, tuned) if turn % 2 else (tuned, plain):
                with disttune.autotune(False, strict=True):
                    tokens, took_s = generate(model, inputs, options.tokens)
                outputs.append(tokens)
                seconds[model] += [took_s] if turn else []  # the first turn warms up
        ratios = [theirs / ours for theirs, ours in zip(seconds[plain], seconds[tuned], strict=True)]
        rates = [len(tokens) * options.tokens / statistics.median(seconds[model]) for model in (plain, tuned)]
        is_same = all(torch.equal(tokens, other) for other in outputs)
        status |= not is_same
        print(
            f"batch of {len(tokens)}: {rates[0]:.1f} tokens/s untuned, {rates[1]:.1f} tuned, "
            f"{statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"{'the same' if is_same else 'OTHER'} tokens"
        )
    return status


if __name__ == "__main__":
    sys.exit(main())
