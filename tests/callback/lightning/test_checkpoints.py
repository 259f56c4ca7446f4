"""Resuming, and the FP8 file beside each checkpoint."""

import functools
import pickletools
import zipfile

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from safetensors.torch import load_file

from fp8train import FP8Callback, checkpoint, convert, fp8_state_dict, quantize
from fp8train.callback.lightning import fp8_files
from fp8train.recipes import DelayedScaling
from tests.callback.lightning.support import (
    BATCHES,
    Model,
    assert_same_training,
    data,
    fit,
    history,
    trainer,
)
from tests.callback.lightning.test_training import BuiltInConfigureModel
from tests.support import RECIPES, assert_same_bits, assert_same_state


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_holds(fp8_file, weights, recipe="delayed"):
    saved = checkpoint.load_dequantized(fp8_file)
    assert saved.keys() == weights.keys()
    for key, value in weights.items():
        quantized = key in ("body.0.weight", "body.2.weight")
        assert_same_bits(saved[key], quantize(value, recipe).dequantize() if quantized else value)


def weights_in(path):
    return torch.load(path, weights_only=True)["state_dict"]


@pytest.mark.parametrize(
    ("recipe", "kind"), [*((recipe, Model) for recipe in RECIPES), ("nvfp4", BuiltInConfigureModel)]
)
def test_resumes_bit_for_bit(recipe, kind, tmp_path):
    fit(whole := kind(), FP8Callback(recipe), max_epochs=2)
    fit(kind(), FP8Callback(recipe), ModelCheckpoint(tmp_path, "half"))
    assert_holds("half.fp8.safetensors", weights_in("half.ckpt"), recipe)
    fit(resumed := kind(), FP8Callback(recipe), ckpt_path="half.ckpt", max_epochs=2)
    assert_same_training(resumed, whole)


def test_lightnings_file_loads_without_fp8train():
    fit(model := Model(), FP8Callback("nvfp4")).save_checkpoint("a.ckpt")
    with zipfile.ZipFile("a.ckpt") as archive:
        [name] = (name for name in archive.namelist() if name.endswith("data.pkl"))
        opcodes = list(pickletools.genops(archive.read(name)))
    modules = {argument.split()[0] for op, argument, _ in opcodes if op.name == "GLOBAL"}
    assert modules == {"collections", "torch", "torch._utils"}
    assert_same_state(Model.load_from_checkpoint("a.ckpt").state_dict(), model.state_dict())


def test_resuming_a_run_that_began_without_fp8(monkeypatch):
    fit(Model()).save_checkpoint("plain.ckpt")
    fit(model := Model(), FP8Callback())  # a history that belongs to other weights
    said = []
    monkeypatch.setattr("fp8train.callback.lightning.callback.rank_zero_info", said.append)
    fit(model, FP8Callback(), ckpt_path="plain.ckpt", max_epochs=2)
    fit(fresh := Model(), FP8Callback(), ckpt_path="plain.ckpt", max_epochs=2)
    assert said == ["fp8train: the checkpoint has no FP8 state, so scales start afresh."] * 2
    assert len(history(model)) == BATCHES
    assert_same_training(model, fresh)


@pytest.mark.parametrize(
    ("before", "after", "message", "steps_known"),
    [
        (
            "nvfp4",
            {"recipe": "delayed"},
            r"from nvfp4 to delayed\. Dropped: 6 amax histories \(body\.0\.input, .*\) and 2 round",
            (1, 1),
        ),
        ("mxfp8", {}, r"from mxfp8 to delayed\. No saved state is dropped", (1, 1)),
        (
            "delayed",
            {"recipe": DelayedScaling(formats="e4m3")},
            r"fields differ\. Dropped: 2 amax histories \(body\.0\.grad, body\.2\.grad\)\.",
            (2, 1),
        ),
        ("delayed", {"exclude": "body.2"}, "from delayed to high precision. Dropped: 3", (2, 2)),
    ],
)
def test_changing_recipe_on_resume_says_what_is_dropped(before, after, message, steps_known):
    fit(Model(), FP8Callback(before)).save_checkpoint("a.ckpt")
    with pytest.warns(UserWarning, match=message):
        fit(model := Model(), FP8Callback(**after), ckpt_path="a.ckpt", max_epochs=2)
    grad = f"body.0.grad.{model.body[0].recipe.scheme('grad').element}"
    assert [len(history(model)), len(history(model, grad))] == [n * BATCHES for n in steps_known]


def test_state_from_a_later_release_is_refused():
    fit(Model(), FP8Callback()).save_checkpoint("a.ckpt")
    saved = torch.load("a.ckpt")
    saved["callbacks"]["FP8Callback"]["scales"]["version"] += 1
    torch.save(saved, "a.ckpt")
    with pytest.raises(ValueError, match="upgrade fp8train"):
        fit(Model(), FP8Callback(), ckpt_path="a.ckpt", max_epochs=2)


def test_validating_a_checkpoint_restores_its_scales():
    fit(trained := Model(), FP8Callback()).save_checkpoint("a.ckpt")
    trainer(FP8Callback()).validate(model := Model(), data(), ckpt_path="a.ckpt", verbose=False)
    assert_same_training(model, trained)


def test_state_may_be_loaded_by_hand_before_the_fit():
    fit(Model(), first := FP8Callback())
    (second := FP8Callback()).load_state_dict(first.state_dict())
    fit(model := Model(), second)
    assert len(history(model)) == 2 * BATCHES


class CountingIO(TorchCheckpointIO):
    saves = removals = 0

    def save_checkpoint(self, *args, **kwargs):
        self.saves += 1
        super().save_checkpoint(*args, **kwargs)

    def remove_checkpoint(self, path):
        self.removals += 1
        super().remove_checkpoint(path)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_fp8_file_comes_and_goes_with_its_checkpoint(asynchronous, tmp_path):
    own = CountingIO()
    saver = ModelCheckpoint(tmp_path, "{step}", "step", save_top_k=2, mode="max", save_last=True)
    plugin = AsyncCheckpointIO(own) if asynchronous else own
    fit(Model(), FP8Callback(), saver, max_epochs=3, plugins=plugin)
    stems = ["last", "step=12", "step=8"]
    assert names(tmp_path) == [
        stem + end for stem in stems for end in (".ckpt", ".fp8.safetensors")
    ]
    for stem in stems:
        assert_holds(f"{stem}.fp8.safetensors", weights_in(f"{stem}.ckpt"))
    assert (own.saves, own.removals) == (6, 1)


def test_with_safetensors_checkpoints(tmp_path):
    fit(whole := Model(), FP8Callback(), max_epochs=3)
    saver = functools.partial(checkpoint.SafetensorsCheckpoint, tmp_path, "{step}", save_last=True)
    fit(model := Model(), FP8Callback(), saver(), max_epochs=2)
    ends = (".fp8.safetensors", ".safetensors")
    assert names(tmp_path) == [stem + end for stem in ("last", "step=8") for end in ends]
    assert_holds("last.fp8.safetensors", model.state_dict())
    fit(resumed := Model(), FP8Callback(), saver(), ckpt_path="last", max_epochs=3)
    assert_same_training(resumed, whole)


@pytest.mark.parametrize("shard_size", [10**9, 700])
def test_a_linked_last_checkpoint(shard_size, tmp_path, monkeypatch):
    monkeypatch.setattr(
        checkpoint, "save", functools.partial(checkpoint.save, shard_size=shard_size)
    )
    fit(Model(), FP8Callback(), ModelCheckpoint(tmp_path, "{step}", save_last="link"), max_epochs=2)
    assert_holds("last.fp8.safetensors", weights_in("last.ckpt"))
    assert not list(tmp_path.glob("step=4*"))


def test_weights_only_and_remote_checkpoints():
    folder = "memory://fp8-callback-test"
    saver = ModelCheckpoint(folder, "{step}", save_weights_only=True)
    fit(model := Model(), FP8Callback(), saver, max_epochs=2)
    files = fsspec.filesystem("memory").ls(folder, detail=False)
    assert sorted(file.partition("step=")[2] for file in files) == ["8.ckpt", "8.fp8.safetensors"]
    assert_holds(f"{folder}/step=8.fp8.safetensors", model.state_dict())


def test_save_fp8_false(tmp_path):
    fit(Model(), FP8Callback(save_fp8=False), ModelCheckpoint(tmp_path, "a"))
    assert names(tmp_path) == ["a.ckpt"]


def test_weight_averaging_puts_the_average_in_the_file_and_resumes(tmp_path):
    def run(*more, **options):
        callbacks = (FP8Callback(), EMAWeightAveraging(decay=0.9), *more)
        fit(model := Model(), *callbacks, validation=data(), max_epochs=2, **options)
        return model

    whole = run()
    assert_same_training(run(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)), whole)
    saved = torch.load("epoch=0.ckpt")
    assert not torch.equal(*(saved[k]["head.bias"] for k in ("state_dict", "current_model_state")))
    assert_holds("epoch=0.fp8.safetensors", saved["state_dict"])
    assert_same_training(run(ckpt_path="epoch=0.ckpt"), whole)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_scales_are_compact_in_the_file_and_swizzled_again_on_load(recipe):
    fit(model := Model(), FP8Callback(recipe)).save_checkpoint("a.ckpt")
    live = quantize(model.body[2].weight.detach(), recipe)
    stored = load_file("a.fp8.safetensors")["body.2.weight_scale"]
    assert stored.shape == (16, 1 if recipe == "mxfp8" else 2)
    checkpoint.load(served := Model(), "a.fp8.safetensors", frozen=True)
    assert live.scales.shape == (512,)
    assert_same_bits(served.body[2].quantized_weight().scales, live.scales)


def test_a_model_that_was_converted_before_keeps_its_history():
    convert(model := Model())
    model.loss(torch.ones(8, 16)).backward()
    model.configure_optimizers().step()
    fit(model, FP8Callback())
    assert history(model)[BATCHES:] == [1.0]
    assert fp8_state_dict(model)["body.0.input.e4m3.pending"] == 0


@pytest.mark.parametrize(
    ("path", "stem"),
    [
        ("a/epoch=1-loss=0.25.ckpt", "a/epoch=1-loss=0.25"),
        ("a.b/loss=0.25", "a.b/loss=0.25"),
        ("s3://b/last.safetensors", "s3://b/last"),
        ("sharded.ckpt/", "sharded"),
    ],
)
def test_the_files_name(path, stem):
    assert fp8_files.beside(path) == f"{stem}.fp8.safetensors"
