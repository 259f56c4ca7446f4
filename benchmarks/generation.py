"""CPU time of generation in plain eval mode, under `cached_weights`, and with frozen layers.

    python benchmarks/generation.py [--model NAME] [--recipe rowwise] [--tokens 16] [--repeats 3]

Each way samples the same tokens for four prompts, on one thread. The ways take turns, and each
one's least process time counts. That of `cached_weights` includes entering, the first cast and
leaving. The last line compares the tokens' log-probabilities with those of one pass in train mode.
Exits with 1 if the cache changes a bit of the logits.
"""

import argparse
import contextlib
import copy
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8train import cached_weights, checkpoint, convert

PROMPTS = ["The capital of France", "Once upon a time", "The sum of two", "A list of the"]
PROMPT_TOKENS = 4


def generate(model: Any, prompts: Tensor, tokens: int, cached: bool) -> Any:
    torch.manual_seed(0)
    with cached_weights(model) if cached else contextlib.nullcontext():
        return model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            output_logits=True,
            return_dict_in_generate=True,
            pad_token_id=0,
        )


@torch.no_grad()
def gaps(model: Any, output: Any) -> Tensor:
    """For each sampled token, how far train mode is from its log-probability when sampled."""
    sampled = output.sequences[:, PROMPT_TOKENS:, None]
    trained = model.train()(output.sequences).logits[:, PROMPT_TOKENS - 1 : -1]
    difference = trained.log_softmax(-1) - torch.stack(output.logits, 1).log_softmax(-1)
    return difference.gather(-1, sampled).abs()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--recipe", default="rowwise")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    encoded = AutoTokenizer.from_pretrained(args.model)(PROMPTS).input_ids
    prompts = torch.tensor([ids[:PROMPT_TOKENS] for ids in encoded])
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    frozen = copy.deepcopy(model)
    convert(model, args.recipe)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(model, Path(folder) / "model.safetensors")
        checkpoint.load(frozen, Path(folder) / "model.safetensors", frozen=True)

    ways = {"eval": (model, False), "cached_weights": (model, True), "frozen": (frozen, False)}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    outputs = {}
    for _ in range(args.repeats):
        for name, (one, cached) in ways.items():
            start = time.process_time()
            outputs[name] = generate(one, prompts, args.tokens, cached)
            seconds[name].append(time.process_time() - start)
    print("way             least CPU s  most CPU s  speed-up")
    for name, times in seconds.items():
        speedup = min(seconds["eval"]) / min(times)
        print(f"{name:14}  {min(times):11.2f}  {max(times):10.2f}  {speedup:8.2f}")
    gap = gaps(model, outputs["cached_weights"])
    print(f"train mode differs by {gap.mean():.4f} nats on average, and {gap.max():.4f} at most")
    plain, kept = (torch.stack(outputs[name].logits) for name in ("eval", "cached_weights"))
    return int(not torch.equal(plain, kept))


if __name__ == "__main__":
    raise SystemExit(main())
