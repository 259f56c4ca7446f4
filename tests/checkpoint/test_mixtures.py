"""Whole mixtures of experts, through everything that reads or writes files."""

import re

import lightning.pytorch as pl
import pytest
import torch
from transformers import AutoModelForCausalLM

from fp8train import FP8Callback, checkpoint, convert, fp8_state_dict
from fp8train.cli import main
from tests.checkpoint.helpers import open_file, tokens, trained_llama
from tests.experts_support import config_of, mixture
from tests.support import assert_same_bits, assert_same_state

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*has no tokenizer")]

ONE = {"num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(family="qwen3_moe", recipe="delayed", **options):
    model = trained_llama(recipe, mixture(family, **ONE), **options)
    checkpoint.save(model, "m.safetensors")
    model.config.save_pretrained("base")
    return model.eval()


def frozen(family="qwen3_moe"):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config_of(family, **ONE))
    checkpoint.load(model, "m.safetensors", frozen=True)
    return model.eval()


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3"])
def test_a_mixture_loads_plain_converted_and_frozen_and_exports_as_bf16(family):
    model = saved(family)
    expected = checkpoint.load_dequantized("m.safetensors")
    convert(converted := mixture(family, **ONE), "rowwise")
    for target in (mixture(family, **ONE), converted):
        checkpoint.load(target, "m.safetensors")
        assert_same_state(target.state_dict(), expected)
    assert_same_bits(frozen(family)(tokens()).logits, model(tokens()).logits)

    checkpoint.export("m.safetensors", "out", format="bf16", base="base", shard_size=20000)
    served, info = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(info.values())
    for key, value in served.state_dict().items():
        assert_same_bits(value, expected[key].to(value.dtype))


def test_frozen_experts_generate_and_let_lora_train():
    from peft import LoraConfig, get_peft_model

    trained, model = saved(recipe="blockwise"), frozen()
    made = (one.generate(tokens(), max_new_tokens=2, do_sample=False) for one in (model, trained))
    assert_same_bits(*made)
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(model(tokens(), labels=tokens()).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.05


def test_a_version_1_file_leaves_the_experts_in_high_precision():
    model = saved(exclude="*.experts")
    assert open_file("m.safetensors")[1]["version"] == 1
    convert(converted := mixture(**ONE))
    checkpoint.load(converted, "m.safetensors", frozen=True)
    for target in (converted.eval(), frozen()):
        assert_same_bits(target(tokens()).logits, model(tokens()).logits)


def test_the_commands(capsys, tmp_path):
    saved()
    assert main(["inspect", "m.safetensors"]) == 0
    row = r"experts\.down_proj +5x48x40 +tensor e4m3 +delayed +\S+ to \S+ +9\.6 kB"
    assert re.search(row, out := capsys.readouterr().out) and "6 quantized layers" in out
    assert main(["import", "m.safetensors", "again.safetensors"]) == 0
    assert (tmp_path / "again.safetensors").read_bytes() == (
        tmp_path / "m.safetensors"
    ).read_bytes()
    assert main(["import", "m.safetensors", "wide", "--dequantize"]) == 0
    expected = checkpoint.load_dequantized("m.safetensors", torch.bfloat16)
    assert_same_state(checkpoint.load_dequantized("wide"), expected)
    assert main(["export", "m.safetensors", "served", "--base", "base"]) == 0
    assert main(["inspect", "served"]) == 0
    assert re.search(r"experts\.4\.up_proj +40x48 +tensor e4m3", capsys.readouterr().out)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = mixture("gpt_oss", **ONE)

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def fit(epochs, saver, resume=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [FP8Callback("nvfp4"), saver]
    trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **quiet)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(tokens(), 2), ckpt_path=resume)
    return module.state_dict() | fp8_state_dict(module)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("kind", [checkpoint.SafetensorsCheckpoint, pl.callbacks.ModelCheckpoint])
def test_a_run_resumes_exactly_and_its_checkpoint_reads_as_its_fp8_file(kind, tmp_path):
    file, masters = f"half/a{kind.FILE_EXTENSION}", fit(1, kind("half", "a"))
    assert_same_state(fit(2, kind("resumed"), file), fit(2, kind("whole")))
    assert main(["import", file, "imported.safetensors"]) == 0
    tensors, header = open_file("half/a.fp8.safetensors")
    assert len(header["stacks"]) == 2
    assert_same_state(open_file("imported.safetensors")[0], tensors)
    config_of("gpt_oss", **ONE).save_pretrained("base")
    checkpoint.export(file, "out", format="bf16", base="base")
    key = "model.layers.0.mlp.experts.gate_up_proj"
    assert_same_bits(checkpoint.load_dequantized("out")[key], masters[f"model.{key}"].bfloat16())
