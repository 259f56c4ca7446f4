"""Fine-tune SmolLM2-135M at a small rate, in fp32 and in FP8. Skips runs that have a row."""

from pathlib import Path

import torch
from convergence import VARIANTS, append_row, read_rows
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8train
from fp8train.demo.data import TrainingBatches, load_text, validation_batches
from fp8train.demo.optimizer import MAX_GRAD_NORM, adamw_with_schedule

MODEL = "HuggingFaceTB/SmolLM2-135M"
RESULTS = Path(__file__).with_suffix(".csv")
CONTEXT, BATCH_SIZE, STEPS, LR = 128, 2, 100, 2e-5
RUNS = ("baseline", "delayed + Fp8AdamW + bf16", "Fp8AdamW")


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    """The head multiplies in fp32, which a CPU without bf16 units does faster."""
    hidden = model.model(windows[:, :-1]).last_hidden_state
    logits = nn.functional.linear(hidden.float(), model.lm_head.weight.float())
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def validate(model: nn.Module, batches: list[Tensor]) -> str:
    return f"{sum(loss_of(model.eval(), windows).item() for windows in batches) / len(batches):.5f}"


def fine_tune(variant: str) -> dict:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text, held_out = (
        torch.tensor(tokenizer(bytes(part.tolist()).decode(errors="ignore")).input_ids)
        for part in load_text(None, CONTEXT)
    )
    batches = validation_batches(held_out, CONTEXT, 8, most=8)
    recipe, _, kind, dtype = VARIANTS[variant]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    if recipe is not None:
        fp8train.convert(model, recipe, backend="reference")

    row = {"variant": variant, "first_val_loss": validate(model, batches)}
    optimizer, schedule = adamw_with_schedule(model, LR, STEPS, kind)
    for step, windows in enumerate(TrainingBatches(text, CONTEXT, BATCH_SIZE, STEPS, seed=0)):
        (loss := loss_of(model.train(), windows)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(variant, step, f"{loss.item():.4f}", flush=True)
    row["val_loss"] = validate(model, batches)
    master = getattr(optimizer, "master_weight", Tensor.detach)
    weights = {name: master(parameter) for name, parameter in model.named_parameters()}
    fp8train.revert(model)
    model.float().load_state_dict(weights, strict=False)
    row["master_val_loss"] = validate(model, batches)
    for parameter in model.parameters():
        parameter.data.copy_(parameter.bfloat16())
    return {**row, "bf16_val_loss": validate(model, batches)}


def main() -> None:
    torch.set_num_threads(1)
    done = {row["variant"] for row in read_rows(RESULTS)}
    for variant in (variant for variant in RUNS if variant not in done):
        append_row(RESULTS, fine_tune(variant))


if __name__ == "__main__":
    main()
