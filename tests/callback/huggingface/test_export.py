"""Exporting the Trainer's folders gives what exporting the live model does, with PEFT too."""

import shutil

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

import fp8train
from fp8train import FP8TrainerCallback, checkpoint, fp8_state_dict
from fp8train.cli import main
from tests.callback.huggingface.support import (
    ARGUMENTS,
    DOWN,
    FP8_FILE,
    SIZES,
    TOKENS,
    assert_same_export,
    assert_same_run,
    llama,
    tokenizer,
    trained,
)
from tests.checkpoint.huggingface.support import all_notes, export
from tests.support import relative_error


def assert_exports_as(source, model, tmp_path, base=None, **options):
    notes = export(source, tmp_path / "got", base=base, force=True, **options)
    export(model, tmp_path / "expected", force=True, **options)
    assert_same_export(tmp_path / "got", tmp_path / "expected")
    return notes


def mixtral():
    config = transformers.MixtralConfig(
        vocab_size=48, num_key_value_heads=2, num_local_experts=2, **SIZES
    )
    return transformers.MixtralForCausalLM(config)


def neox():
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=48, **SIZES))


def test_the_command_uses_the_trained_scales_and_the_folders_tokenizer(tmp_path):
    callback = FP8TrainerCallback({"name": "delayed", "margin": 2}, save_fp8=False)
    model = trained(tmp_path / "run", callback, extra={"processing_class": tokenizer()}).model
    assert main(["export", str(tmp_path / "run/checkpoint-4"), str(tmp_path / "out")]) == 0
    amax = fp8_state_dict(model)[f"{DOWN}.input.e4m3.history"].max()
    scale = load_file(tmp_path / "out/model.safetensors")[f"{DOWN}.input_scale"]
    assert scale.item() == pytest.approx(amax.item() * 4 / 448, rel=1e-6)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("w5").input_ids == [5]
    served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert relative_error(served(TOKENS).logits.float(), model.eval()(TOKENS).logits) < 0.1
    for options in ({"format": "bf16"}, {"recipe": "mxfp8"}):
        assert assert_exports_as(tmp_path / "run/checkpoint-4", model, tmp_path, **options) == []


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (mixtral, {}),
        (neox, {"include": "*"}),
        (lambda: llama(tie_word_embeddings=True), {"recipe": "nvfp4", "include": "lm_head"}),
    ],
    ids=["experts", "renamed", "tied"],
)
def test_layers_are_found_under_their_names_on_disk(build, options, tmp_path):
    model = trained(tmp_path / "run", FP8TrainerCallback(**options), build(), max_steps=2).model
    assert_exports_as(tmp_path / "run/checkpoint-2", model, tmp_path)


def test_the_output_directory_stands_for_its_model(tmp_path):
    run, best = tmp_path / "run", {"load_best_model_at_end": True, "greater_is_better": True}
    [note] = assert_exports_as(run, trained(run).model, tmp_path)
    assert "checkpoint-4 is exported" in note
    trainer = trained(run, eval_strategy="steps", eval_steps=2, **best)
    [note] = assert_exports_as(run, trainer.model, tmp_path)
    assert "checkpoint-2 is exported" in note
    with pytest.raises(ValueError, match="is the source"):
        checkpoint.export(run, run, force=True)
    file, best_step = run / "checkpoint-4/trainer_state.json", '"best_global_step": '
    file.write_text(file.read_text().replace(f"{best_step}2", f'{best_step}"2"'), "utf-16")
    with pytest.raises(ValueError, match="best_global_step must be a number or null, got '2'"):
        checkpoint.export(run, tmp_path / "refused")
    trainer = trained(run, max_steps=3, save_strategy="no")
    trainer.save_model()
    assert assert_exports_as(run, trainer.model, tmp_path) == []


def test_a_module_around_the_model_brings_its_config(tmp_path):
    class Around(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = llama()

        def forward(self, input_ids, labels):
            return self.inner(input_ids, labels=labels)

    model = trained(tmp_path / "run", model=Around(), max_steps=2).model
    assert_exports_as(tmp_path / "run/checkpoint-2", model, tmp_path)


@pytest.fixture
def base(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def load(base, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(base, **options)


def lora(**changes):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | changes)


def test_sft_with_lora_resumes_exactly_and_exports_merged(base, tmp_path):
    def sft(resume=None):
        torch.manual_seed(0)
        trainer = trl.SFTTrainer(
            load(base),
            trl.SFTConfig(str(tmp_path / "run"), logging_steps=2, **ARGUMENTS),
            train_dataset=datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()}),
            processing_class=tokenizer(),
            peft_config=lora(task_type="CAUSAL_LM", lora_dropout=0.1),
            callbacks=[FP8TrainerCallback(health_every=1)],
        )
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    whole, last = sft(), tmp_path / "run/checkpoint-4"
    histories = [v for k, v in fp8_state_dict(whole.model).items() if "grad.e5m2.history" in k]
    assert len(histories) == 7 and max(int(one.count_nonzero()) for one in histories) == 4
    # TRL's own figures stay with the loss.
    log = whole.state.log_history
    assert [row["step"] for row in log if "loss" in row and "num_tokens" in row] == [2, 4]
    assert [row["step"] for row in log if "fp8/recast_rate" in row] == [1, 2, 3, 4]
    assert_same_run(sft(str(tmp_path / "run/checkpoint-2")), whole)

    assert not (last / "model.safetensors").exists()
    for options in ({}, {"format": "bf16"}):
        assert assert_exports_as(last, whole.model, tmp_path, **options) == []
    merged = peft.PeftModel.from_pretrained(load(base), last).merge_and_unload()
    expected = merged.get_submodule(DOWN).weight.bfloat16()
    assert torch.equal(load_file(tmp_path / "got/model.safetensors")[f"{DOWN}.weight"], expected)
    rounded = checkpoint.load_dequantized(last / FP8_FILE)[f"{DOWN}.weight"]
    assert (
        relative_error(rounded, expected)
        < 0.04
        < relative_error(llama().get_submodule(DOWN).weight, expected)
    )


def test_an_adapter_whose_base_has_moved(base, tmp_path):
    config = lora(target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head", "o_proj"])
    model = peft.get_peft_model(load(base, dtype=torch.bfloat16), config)
    callback = FP8TrainerCallback(exclude="*.down_proj.*")
    trained(tmp_path / "run", callback, model, max_steps=2)
    assert callback.report.skipped[f"base_model.model.{DOWN}.base_layer"] == "excluded"
    last = tmp_path / "run/checkpoint-2"
    assert not all_notes(last, tmp_path / "plain", format="bf16")
    assert (tmp_path / "plain/tokenizer.json").read_text() == (base / "tokenizer.json").read_text()

    moved = shutil.move(base, tmp_path / "moved")
    assert assert_exports_as(last, model, tmp_path, base=moved, format="bf16") == []
    [note] = assert_exports_as(last, model, tmp_path)
    assert "from its FP8 file" in note and "are not found" in note
    (last / FP8_FILE).unlink()
    with pytest.raises(ValueError, match=r"no FP8 file, and no master weights.* see --base"):
        checkpoint.export(last, tmp_path / "none")
    (last / "adapter_model.safetensors").write_bytes(b"cut off")
    with pytest.raises(ValueError, match=r"adapter_model\.safetensors is truncated"):
        checkpoint.export(last, tmp_path / "none", base=moved)


@pytest.mark.parametrize("kind", ["add_adapter", "resized", "pissa"])
def test_other_adapters(kind, base, tmp_path):
    model = load(base)
    if kind == "resized":
        model.resize_token_embeddings(64, mean_resizing=False)
    if kind == "add_adapter":
        model.add_adapter(lora())
    else:
        model = peft.get_peft_model(model, lora(init_lora_weights=kind == "resized" or kind))
    trained(tmp_path / "run", model=model, max_steps=2)
    notes = assert_exports_as(tmp_path / "run/checkpoint-2", model, tmp_path)
    assert ["changed the base's weights" in note for note in notes] == [True] * (kind == "pissa")


def test_adapters_that_cannot_be_merged_end_no_run(base, tmp_path):
    model = peft.get_peft_model(load(base), lora(use_dora=True))
    with pytest.warns(UserWarning, match="hold the adapters unmerged"):
        trained(tmp_path / "run", model=model, max_steps=2)
    saved = checkpoint.load_dequantized(tmp_path / "run/checkpoint-2" / FP8_FILE)
    assert saved.keys() == model.state_dict().keys()
    with pytest.raises(ValueError, match="merge_and_unload"):
        checkpoint.export(tmp_path / "run/checkpoint-2", tmp_path / "out")


def test_lora_on_a_frozen_base(tmp_path):
    fp8train.convert(converted := llama(), "rowwise")
    checkpoint.save(converted, tmp_path / "base.safetensors")

    def run(**options):
        checkpoint.load(frozen := llama(), tmp_path / "base.safetensors", frozen=True)
        model = peft.get_peft_model(frozen, lora(target_modules=["q_proj", "down_proj"]))
        with pytest.warns(UserWarning, match="frozen layers are not watched"):
            return trained(tmp_path / "run", FP8TrainerCallback(health_every=1), model, **options)

    whole = run()
    resumed = run(resume=tmp_path / "run/checkpoint-2")
    assert_same_run(resumed, whole)
    [note] = assert_exports_as(tmp_path / "run/checkpoint-4", whole.model, tmp_path)
    assert "frozen base" in note


def test_the_fp8_file_of_an_earlier_run_is_not_exported_for_this_one(tmp_path):
    def run(**options):
        model = peft.get_peft_model(llama(), lora())  # with no base on disk
        trained(tmp_path / "run", FP8TrainerCallback(**options), model, max_steps=2)

    run()
    run(recipe="rowwise", save_fp8=False)
    with pytest.raises(ValueError, match="has no FP8 file"):
        checkpoint.export(tmp_path / "run/checkpoint-2", tmp_path / "out")
