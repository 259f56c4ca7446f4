import datetime
import fractions
import os
import threading
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from omegaconf import DictConfig, OmegaConf

from fp8train import FP8Callback, checkpoint, fp8_state_dict, quantize
from fp8train.checkpoint import SafetensorsCheckpoint
from fp8train.checkpoint.importing import import_checkpoint
from fp8train.checkpoint.training import training_state
from tests.checkpoint.helpers import llama, mlp, open_file, snapshot, tokens
from tests.support import assert_same_bits, assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Module(pl.LightningModule):
    def __init__(self, rate=0.01, extra=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        torch.manual_seed(0)
        self.net = mlp()

    def train_dataloader(self):
        rows = torch.randn(16, 141, generator=torch.Generator().manual_seed(0))
        return torch.utils.data.DataLoader(rows, batch_size=8)

    def training_step(self, batch):
        self.log("distance", float(abs(self.current_epoch - 1)))
        return (self.net(batch) - 1).square().mean()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def fit(module, epochs, *callbacks, resume=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=list(callbacks), **quiet, **options
    )
    trainer.fit(module, ckpt_path=resume)
    return trainer


@pytest.fixture
def no_pickle(monkeypatch):
    for name in ("save", "load"):
        monkeypatch.delattr(torch, name)


@pytest.mark.parametrize(
    ("recipe", "where"), [("delayed", "local"), ("nvfp4", "asynchronous"), ("delayed", "remote")]
)
def test_resuming_is_exact(recipe, where, tmp_path, no_pickle, monkeypatch):
    folder = f"memory://{tmp_path.name}" if where == "remote" else tmp_path
    threads, write = set(), training_state.write
    monkeypatch.setattr(
        training_state, "write", lambda *a: (threads.add(threading.current_thread()), write(*a))
    )
    fit(whole := Module(), 4, FP8Callback(recipe), enable_checkpointing=False)
    last = f"{folder}/last.safetensors" if where == "remote" else "last"
    for epochs, resume in ((2, None), (4, last)):
        saver = SafetensorsCheckpoint(folder, save_last=True)
        plugins = [AsyncCheckpointIO()] if where == "asynchronous" else None
        module, steps = Module(), []
        module.on_train_batch_start = lambda *_, steps=steps: steps.append(1)
        fit(module, epochs, FP8Callback(recipe), saver, resume=resume, plugins=plugins)
        assert len(steps) == 4
    assert_same_state(snapshot(module), snapshot(whole))
    assert_same_state(fp8_state_dict(module), fp8_state_dict(whole))
    assert (threading.main_thread() in threads) == (where != "asynchronous")


def test_top_k_best_and_load_from_checkpoint(tmp_path, no_pickle):
    extra = {"path": Path("a"), "dtype": torch.bfloat16, "every": datetime.timedelta(1)}
    saver = SafetensorsCheckpoint(tmp_path, "{epoch}", monitor="distance", save_top_k=2)
    trainer = fit(module := Module(0.02, extra), 4, FP8Callback(), saver)
    assert sorted(os.listdir(tmp_path)) == [
        f"epoch={epoch}{kind}.safetensors" for epoch in (0, 1) for kind in (".fp8", "")
    ]
    final = snapshot(module)
    trainer.test(dataloaders=[0], ckpt_path="best", verbose=False)
    assert not torch.equal(final["net.0.weight"], module.net[0].weight)
    best = checkpoint.load_from_checkpoint(Module, tmp_path / "epoch=1.safetensors", rate=0.5)
    assert_same_state(snapshot(best), snapshot(module))
    assert best.hparams == {"rate": 0.5, "extra": extra}
    with pytest.raises(ValueError, match="holds weights but no training state"):
        checkpoint.load_from_checkpoint(Module, tmp_path / "epoch=1.fp8.safetensors")
    data = bytearray((best_path := Path(saver.best_model_path)).read_bytes())
    data[-1] ^= 4
    best_path.write_bytes(data)
    with pytest.raises(ValueError, match=r"epoch=1\.safetensors: tensor '.*' is damaged"):
        checkpoint.load_from_checkpoint(Module, best_path)


class Configured(Module):
    def __init__(self, config):
        super(Module, self).__init__()
        self.save_hyperparameters(config, logger=False)
        self.net, self.config = mlp(), config


def test_hyperparameters_in_a_dict_config(tmp_path):
    module = Configured(OmegaConf.create({"rate": 0.1, "same": "${rate}"}))
    fit(module, 1, saver := SafetensorsCheckpoint(tmp_path))
    config = checkpoint.load_from_checkpoint(Configured, saver.best_model_path).config
    assert isinstance(config, DictConfig) and config.same == 0.1


def test_hyperparameters_that_refer_to_a_parent_config(tmp_path):
    root = OmegaConf.create({"rate": 0.5, "model": {"rate": 0.1, "same": "${rate}"}})
    savers = SafetensorsCheckpoint(tmp_path, "a"), SafetensorsCheckpoint(tmp_path, "b")
    fit(Module(extra=root.model), 1, savers[0])
    fit(Configured(root.model), 1, savers[1])
    nested = checkpoint.load_from_checkpoint(Module, tmp_path / "a.safetensors").hparams.extra
    whole = checkpoint.load_from_checkpoint(Configured, tmp_path / "b.safetensors").config
    assert nested.same == whole.same == 0.5


@pytest.mark.parametrize("plugin", [TorchCheckpointIO, AsyncCheckpointIO])
def test_a_new_last_checkpoint_replaces_the_link_and_not_its_target(plugin, tmp_path):
    options = {"dirpath": tmp_path, "filename": "{epoch}", "enable_version_counter": False}
    fit(Module(), 1, FP8Callback(), SafetensorsCheckpoint(save_last="link", **options))
    before = {file: file.read_bytes() for file in tmp_path.glob("epoch=0*")}
    assert len(before) == 2 and [f.is_symlink() for f in tmp_path.glob("last*")] == [True, True]
    saver = SafetensorsCheckpoint(save_last=True, save_top_k=0, **options)
    fit(module := Module(0.02), 1, FP8Callback(), saver, plugins=[plugin()])
    assert {file: file.read_bytes() for file in before} == before
    for file in ("last.safetensors", "last.fp8.safetensors"):
        bias = checkpoint.load_dequantized(tmp_path / file)["net.0.bias"]
        assert_same_bits(bias, module.net[0].bias)


def test_a_value_that_needs_pickle_is_named_before_the_first_step(tmp_path):
    module = Module(extra=[fractions.Fraction(1, 2)])
    with pytest.raises(TypeError, match=r"\['hyper_parameters'\]\['extra'\]\[0\] is a Fraction"):
        fit(module, 1, SafetensorsCheckpoint(tmp_path))
    assert module.global_step == 0


def test_a_users_own_io_keeps_the_other_checkpoints(tmp_path):
    class Own(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            saved.append(Path(path).name)

    saved, savers = [], [SafetensorsCheckpoint(tmp_path, "a", every_n_train_steps=2)]
    with pytest.warns(UserWarning, match="Own handles only paths that do not end in"):
        fit(Module(), 1, *savers, pl.callbacks.ModelCheckpoint(tmp_path, "b"), plugins=[Own()])
    assert (saved, os.listdir(tmp_path)) == (["b.ckpt"], ["a.safetensors"])


def test_a_strategy_with_its_own_format_is_refused():
    trainer = pl.Trainer(accelerator="cpu", devices=1, strategy=ModelParallelStrategy())
    with pytest.raises(ValueError, match=r"ModelParallelStrategy .* use ModelCheckpoint"):
        SafetensorsCheckpoint().setup(trainer, Module(), "fit")


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_from_the_callback_to_a_compact_file_and_back_to_equal_swizzled_bytes(recipe, tmp_path):
    from torchao.prototype.mx_formats.utils import to_blocked

    fit(module := Module(), 1, FP8Callback(recipe), pl.callbacks.ModelCheckpoint(tmp_path, "a"))
    compact = open_file(tmp_path / "a.fp8.safetensors")[0]["net.0.weight_scale"]
    assert compact.shape == (131, {"mxfp8": 5, "nvfp4": 9}[recipe])
    checkpoint.load(frozen := mlp(), tmp_path / "a.fp8.safetensors", frozen=True)
    trained, loaded = quantize(module.net[0].weight, recipe), frozen[0].quantized_weight()
    assert_same_bits(loaded.scales, trained.scales)
    assert_same_bits(loaded.scales, to_blocked(compact).flatten())
    assert_same_bits(loaded.data, trained.data)


class Language(Module):
    def __init__(self, rate=0.01, extra=None):
        super().__init__(rate, extra)
        self.net = llama()

    def training_step(self, batch):
        return self.net(tokens(), labels=tokens()).loss


@pytest.mark.parametrize("saver", [pl.callbacks.ModelCheckpoint, SafetensorsCheckpoint])
@pytest.mark.filterwarnings("ignore:.*has no tokenizer")
def test_a_lightning_checkpoint_is_a_source_like_its_fp8_file(saver, tmp_path):
    module = Language(extra=[Path("a"), OmegaConf.create({"b": [1]})])
    callback = FP8Callback({"margin": 3}, include="*lm_head")
    fit(module, 1, callback, saver := saver(tmp_path, "a"))
    import_checkpoint(saver.best_model_path, tmp_path / "b.safetensors")
    assert (tmp_path / "b.safetensors").read_bytes() == (
        tmp_path / "a.fp8.safetensors"
    ).read_bytes()
    module.net.config.save_pretrained(tmp_path / "base")
    for source, out in ((module, "c"), (saver.best_model_path, "d")):
        with pytest.warns(UserWarning, match="since it is tied"):
            checkpoint.export(source, tmp_path / out, base=tmp_path / "base")
    assert len({(tmp_path / out / "model.safetensors").read_bytes() for out in "cd"}) == 1


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_are_opened_weights_only(tmp_path):
    file = tmp_path / "a.ckpt"
    torch.save({"state_dict": mlp().state_dict(), "x": MakesAFolder(tmp_path / "made")}, file)
    for read in (checkpoint.load_dequantized, lambda f: checkpoint.load_from_checkpoint(Module, f)):
        with pytest.raises(ValueError, match=r"a\.ckpt holds more than tensors .*mkdir"):
            read(file)
    assert os.listdir(tmp_path) == ["a.ckpt"]
    file.write_bytes(file.read_bytes()[:999])
    with pytest.raises(ValueError, match=r"a\.ckpt is truncated or damaged"):
        checkpoint.load_dequantized(file)
