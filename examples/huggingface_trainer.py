"""FP8 with the Hugging Face Trainer, on a tiny Llama. It needs transformers and accelerate.

Pass a checkpoint folder, such as llama-fp8/checkpoint-20, to resume from it. Afterwards, try
`fp8train report llama-fp8` and `fp8train export llama-fp8 served`.
"""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from fp8train import FP8TrainerCallback

torch.manual_seed(0)
shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=1, **shape))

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
callback = FP8TrainerCallback(health_every=10)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
trainer.train(resume_from_checkpoint=sys.argv[1] if len(sys.argv) > 1 else None)
