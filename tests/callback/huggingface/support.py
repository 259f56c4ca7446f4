"""A tiny Llama, and Trainers for it."""

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from fp8train import FP8TrainerCallback, fp8_state_dict
from tests.support import assert_same_state

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOKENS = torch.randint(2, 48, (24, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
ARGUMENTS = {
    "max_steps": 4,
    "save_steps": 2,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "report_to": "none",
    "use_cpu": True,
    "disable_tqdm": True,
}
DOWN = "model.layers.0.mlp.down_proj"
FP8_FILE = "fp8/model.fp8.safetensors"


@torch.random.fork_rng(devices=[])  # within `model_init`, a new seed would reorder the data
def llama(**changes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=48, **SIZES | changes))


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(48)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1"
    )


def trainer_for(out, callback=None, model=None, *, extra=None, **changes):
    """`callback` may be a list, and `extra` holds further arguments of the Trainer."""
    extra = extra or {}
    callback = FP8TrainerCallback() if callback is None else callback
    return transformers.Trainer(
        model if model is not None or "model_init" in extra else llama(),
        transformers.TrainingArguments(str(out), **ARGUMENTS | changes),
        train_dataset=ROWS,
        eval_dataset=ROWS[:4],
        callbacks=callback if isinstance(callback, list) else [callback],
        **extra,
    )


def trained(*args, resume=None, **options):
    trainer = trainer_for(*args, **options)
    trainer.train(resume_from_checkpoint=resume if resume in (None, True) else str(resume))
    return trainer


def steps_in_history(model):
    key = f"{DOWN}.grad.e5m2.history"
    return int(fp8_state_dict(model)[key].count_nonzero())


def assert_same_run(got, expected):
    assert_same_state(got.model.state_dict(), expected.model.state_dict())
    assert_same_state(fp8_state_dict(got.model), fp8_state_dict(expected.model))


def assert_same_export(got, expected):
    assert_same_state(*(load_file(folder / "model.safetensors") for folder in (got, expected)))
