"""Fine-tune SmolLM2-135M in FP8, export it for servers, and check what transformers loads.

    pip install '.[export]' compressed-tensors
    python examples/finetune_and_export.py

The text is the reference manual that ships with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8train import FP8Callback, checkpoint, fp8_state_dict


class LanguageModel(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        # from_pretrained leaves a model in eval mode, where no history is kept.
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


def load_windows(name, context, held_out):
    """Windows of tokens for training, and some from the last tenth of the text."""
    paragraphs = (part for _, page in sorted(topics.items()) for part in page.split("\n\n"))
    text = "\n\n".join(dict.fromkeys(paragraphs))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    windows = tokens.unfold(0, context, context)
    cut = len(windows) * 9 // 10
    return windows[:cut], windows[torch.linspace(cut, len(windows) - 1, held_out).long()]


@torch.no_grad()
def loss_of(model, windows):
    windows = windows.to(model.device)
    return model.eval()(windows, labels=windows).loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--out", type=Path, default=Path("runs/smollm2"))
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--held-out", type=int, default=8, help="windows to evaluate on")
    args = parser.parse_args()

    pl.seed_everything(0)
    train, held_out = load_windows(args.model, args.context, args.held_out)
    module = LanguageModel(args.model)
    losses = {"before fine-tuning, fp32": loss_of(module.model, held_out)}

    trainer = pl.Trainer(
        max_steps=args.steps,
        devices=1,
        callbacks=[FP8Callback()],
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(module.train(), DataLoader(train, batch_size=2, shuffle=True))
    histories = {k: v for k, v in fp8_state_dict(module).items() if k.endswith(".history")}
    for key, history in histories.items():
        if (history > 0).sum() != min(args.steps, history.shape[1]):
            raise SystemExit(f"{key} did not advance on every step: {history.tolist()}")
    print(f"All {len(histories)} amax histories advanced on every step.")

    # The callback writes final.fp8.safetensors beside it, with the histories' input scales.
    trainer.save_checkpoint(args.out / "final.ckpt", weights_only=True)
    fp8_file, folder = args.out / "final.fp8.safetensors", args.out / "served"
    checkpoint.export(fp8_file, folder, base=args.model, force=True)
    losses["fp8train, eval mode"] = in_eval = loss_of(module.model, held_out)

    frozen = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    checkpoint.load(frozen, fp8_file, frozen=True, static_inputs=True)
    losses["fp8train, static input scales"] = ours = loss_of(frozen, held_out)

    served = AutoModelForCausalLM.from_pretrained(folder)
    schemes = [m.quantization_scheme for m in served.modules() if hasattr(m, "input_scale")]
    if 3 * len(schemes) != len(histories) or any(s.input_activations.dynamic for s in schemes):
        raise SystemExit("transformers does not quantize every layer's input with a static scale")
    losses["transformers, default loader"] = theirs = loss_of(served, held_out)

    for name, loss in losses.items():
        print(f"held-out loss, {name}: {loss:.4f}")
    print(f"gap to fp8train under the same scales: {theirs / ours - 1:+.2%}")
    print(f"gap to fp8train in eval mode: {theirs / in_eval - 1:+.2%}")
    if not abs(theirs / ours - 1) < 0.01:
        raise SystemExit("the export's loss is more than 1% from fp8train's")


if __name__ == "__main__":
    main()
