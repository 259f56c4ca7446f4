"""FP8 with the Hugging Face Trainer, on a tiny Llama. It needs transformers and accelerate.

Pass a checkpoint folder, such as llama-fp8/checkpoint-20, to resume from it.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import fp8train
from fp8train import checkpoint

STATE = "fp8_state.safetensors"


class Scales(TrainerCallback):
    """Keeps the scales equal across ranks, and saves them with each checkpoint."""

    def on_train_begin(self, args, state, control, model, optimizer, **kwargs):
        self.attached = fp8train.attach(model, optimizer)

    def on_save(self, args, state, control, model, **kwargs):
        if args.should_save:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            save_file(fp8train.fp8_state_dict(model), folder / STATE)

    def on_train_end(self, args, state, control, **kwargs):
        self.attached.remove()


torch.manual_seed(0)
shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=1, **shape))
print(fp8train.convert(model))

resumed = sys.argv[1] if len(sys.argv) > 1 else None
if resumed:
    fp8train.load_fp8_state_dict(model, load_file(Path(resumed, STATE)))

text = torch.tensor(list(Path(__file__).read_bytes()))
rows = [{"input_ids": row, "labels": row} for row in text.unfold(0, 32, 4)]
arguments = TrainingArguments(
    "llama-fp8",
    max_steps=30,
    learning_rate=1e-2,
    logging_steps=10,
    save_steps=20,
    report_to="none",
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Scales()])
trainer.train(resume_from_checkpoint=resumed)
if trainer.is_world_process_zero():
    checkpoint.save(model, "llama-fp8/model.fp8.safetensors")
