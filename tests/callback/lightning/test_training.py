"""The callback under Lightning's training features. The oracle is a plain loop."""

import copy
import pickle

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn

from fp8train import FP8Callback, Fp8Linear, convert, fp8_state_dict
from tests.callback.lightning.support import (
    BATCHES,
    Model,
    Steps,
    assert_same_training,
    body,
    data,
    fit,
    history,
    trainer,
)
from tests.support import RECIPES, assert_same_state, relative_error


def plain_loop(recipe="delayed", accumulate=1, clip=None):
    model = Model()
    convert(model, recipe)
    optimizer = model.configure_optimizers()
    for count, x in enumerate(data(), start=1):
        (model.loss(x) / accumulate).backward()
        if count % accumulate == 0:
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return model


@pytest.mark.parametrize("recipe", RECIPES)
def test_equals_a_plain_loop_with_validation_between_steps(recipe):
    fit(model := Model(), FP8Callback(recipe), validation=data(), val_check_interval=1)
    assert_same_training(model, plain_loop(recipe))


@pytest.mark.parametrize("whole", [True, False], ids=["the module", "a part"])
def test_a_compiled_model_equals_an_eager_one_and_resumes(whole, tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compiled(model):
        if whole:
            return torch.compile(model, backend=backend, fullgraph=True)
        model.body.compile(backend=backend, fullgraph=True)
        return model

    torch._dynamo.reset()
    fit(compiled(Model()), FP8Callback()).save_checkpoint(path := tmp_path / "first.ckpt")
    resumed = fit(compiled(model := Model()), FP8Callback(), ckpt_path=path, max_epochs=2)
    resumed.save_checkpoint(tmp_path / "compiled.ckpt")
    fit(eager := Model(), FP8Callback(), max_epochs=2).save_checkpoint(tmp_path / "eager.ckpt")
    assert any("torch.ops.fp8train" in graph for graph in graphs)
    assert_same_training(model, eager)
    files = (tmp_path / f"{stem}.fp8.safetensors" for stem in ("compiled", "eager"))
    assert len({file.read_bytes() for file in files}) == 1


def test_accumulation_and_clipping():
    fit(model := Model(), FP8Callback(), accumulate_grad_batches=2, gradient_clip_val=0.1)
    assert_same_training(model, plain_loop(accumulate=2, clip=0.1))
    assert history(model)[::-1] == [x.abs().max().item() for x in data(batch_size=16)]


class BuiltInSetup(Model):
    def build(self):
        self.head = nn.Linear(16, 4)

    def setup(self, stage):
        if not hasattr(self, "body"):
            torch.manual_seed(0)
            del self.head
            super().build()


class BuiltInConfigureModel(BuiltInSetup):
    setup = pl.LightningModule.setup

    def configure_model(self):
        BuiltInSetup.setup(self, "fit")


class BuiltOnMeta(Model):
    def build(self):
        with torch.device("meta"):
            super().build()

    def configure_model(self):
        self.to_empty(device="cpu")
        self.load_state_dict(Model().state_dict())


@pytest.mark.parametrize("kind", [BuiltInSetup, BuiltInConfigureModel, BuiltOnMeta])
def test_layers_that_are_made_late(kind):
    fit(model := kind(), FP8Callback(include="body.*"))
    assert_same_training(model, plain_loop())


def test_fit_validate_test_and_predict_in_any_order():
    expected = plain_loop()
    untrained = Model()
    convert(untrained)
    stages = ["fit", "validate", "test", "predict"]
    # A balanced Latin square: each stage comes first once, and directly after each other once.
    for shift in range(4):
        order = [stages[(shift + offset) % 4] for offset in (0, 1, 3, 2)]
        model, runner, oracle = Model(), trainer(FP8Callback()), untrained
        for stage in order:
            if stage == "fit":
                runner.fit(model, data())
                oracle = expected
            elif stage == "predict":
                got = torch.cat(runner.predict(model, data()))
                assert torch.equal(got, torch.cat([oracle.eval()(x) for x in data()]))
            else:
                [got] = getattr(runner, stage)(model, data(), verbose=False)
                losses = [oracle.eval().loss(x).item() for x in data()]
                assert got["val_loss"] == pytest.approx(sum(losses) / BATCHES, rel=1e-6)
        assert_same_training(model, expected)


class WithSGD(Model):
    """Adam's second moment underflows in fp16."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("32-true", torch.float32),
        ("bf16-mixed", torch.bfloat16),
        ("bf16-true", torch.bfloat16),
        ("16-mixed", torch.float16),
        ("16-true", torch.float16),
    ],
)
def test_precisions(precision, dtype):
    def options():
        if precision != "16-mixed":
            return {"precision": precision}
        # By name, Lightning would swap it for bf16 on a CPU.
        return {"plugins": MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 256.0))}

    model, seen = WithSGD(), set()
    model.body[2].register_forward_hook(lambda _, x, y: seen.add(y.dtype))
    fit(model, FP8Callback(), **options())
    fit(plain := WithSGD(), **options())
    assert seen == {dtype}
    assert len(history(model, "body.0.grad.e5m2")) == BATCHES
    assert fp8_state_dict(model)["body.0.grad.e5m2.gain"].dtype == torch.float32
    start, got, expected = (m.body[0].weight.float() for m in (WithSGD(), model, plain))
    assert relative_error(got - start, expected - start) < 0.15  # two layers' worth of 8%


def test_a_step_that_the_grad_scaler_skips_leaves_scales_finite():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-16)
    fit(model := Model(), FP8Callback(), plugins=MixedPrecision("16-mixed", "cpu", scaler))
    assert len(history(model)) == BATCHES - 1
    tensors = {**fp8_state_dict(model), **model.state_dict()}
    assert all(tensor.isfinite().all() for tensor in tensors.values())


class TwoOptimizers(Model):
    def build(self):
        self.automatic_optimization = False
        self.first, self.second = body(), body()

    def training_step(self, x, batch_idx):
        for part, optimizer in zip((self.first, self.second), self.optimizers(), strict=True):
            if part is self.first or batch_idx % 2:
                with self.toggled_optimizer(optimizer):
                    self.manual_backward((self.second(self.first(x)) - x).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.first, self.second)]


def test_manual_optimization_advances_each_layer_with_its_own_optimizer():
    fit(model := TwoOptimizers(), FP8Callback())
    assert len(history(model, "first.0.weight.e4m3")) == BATCHES
    assert len(history(model, "second.0.weight.e4m3")) == BATCHES // 2


@pytest.mark.parametrize("order", [1, -1])
def test_stochastic_weight_averaging(order):
    class Snapshots(pl.Callback):
        weights = ()

        def on_train_epoch_start(self, trainer, pl_module):
            self.weights += (pl_module.body[0].weight.detach().clone(),)

    callbacks = [FP8Callback(), StochasticWeightAveraging(1e-2, swa_epoch_start=2)][::order]
    fit(model := Model(), snapshots := Snapshots(), *callbacks, max_epochs=3)
    assert len(history(model)) == 3 * BATCHES
    torch.testing.assert_close(model.body[0].weight, sum(snapshots.weights[1:]) / 2)


class Tunable(Model):
    batch_size = 8
    validation_step = pl.LightningModule.validation_step

    def train_dataloader(self):
        return data(self.batch_size)


@pytest.mark.parametrize("by", ["Tuner", "callback"])
@pytest.mark.parametrize("search", ["lr", "batch_size"])
def test_the_tuner_leaves_no_trace(search, by, tmp_path):
    model, runner = Tunable(), trainer(FP8Callback())
    if by == "Tuner" and search == "lr":
        Tuner(runner).lr_find(model, num_training=5, update_attr=False)
    elif by == "Tuner":
        Tuner(runner).scale_batch_size(model, steps_per_trial=2, max_trials=2)
    elif search == "lr":
        runner.callbacks.append(LearningRateFinder(num_training_steps=5, update_attr=False))
    else:
        runner.callbacks.append(BatchSizeFinder(steps_per_trial=2, max_trials=2))
    runner.fit(model)
    assert history(model)[::-1] == [x.abs().max().item() for x in model.train_dataloader()]
    assert not list(tmp_path.iterdir())


def test_a_trainer_from_the_pytorch_lightning_package(tmp_path):
    import pytorch_lightning as old

    class OldModel(Steps, old.LightningModule):
        pass

    saver = old.callbacks.ModelCheckpoint(tmp_path, "old")
    fit(model := OldModel(), FP8Callback(), saver, package=old)
    assert_same_training(model, plain_loop())
    assert (tmp_path / "old.fp8.safetensors").exists()
    with pytest.raises(TypeError, match=r"pytorch_lightning package needs it in one: callbacks=\["):
        old.Trainer(callbacks=FP8Callback())


def test_the_module_may_bring_the_callback():
    class Own(Model):
        def configure_callbacks(self):
            return FP8Callback()

    fit(model := Own())
    assert_same_training(model, plain_loop())


def test_the_trainer_and_the_module_still_pickle():
    runner = fit(model := Model(), FP8Callback(health_every=2))
    assert_same_training(copy.deepcopy(model), model)
    clone = pickle.loads(pickle.dumps(runner))
    assert isinstance(clone.lightning_module.body[0], Fp8Linear)
    [state] = (c.state_dict() for c in clone.callbacks if isinstance(c, FP8Callback))
    assert_same_state(state["scales"], fp8_state_dict(model))


def test_a_plain_loop_can_go_on_after_the_fit():
    runner = fit(model := Model(), FP8Callback())
    for count, optimizer in enumerate([runner.optimizers[0], model.configure_optimizers()], 1):
        model.loss(torch.randn(8, 16)).backward()
        optimizer.step()
        assert len(history(model)) == BATCHES + count
