"""Converted `nn.MultiheadAttention`, against torch's own module and against `Fp8Linear`."""

import copy
import pickle
import warnings
from pathlib import Path
from random import Random
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import fp8train
from fp8train import Fp8Linear, checkpoint, convert, health
from fp8train.callback import state as callback_state
from fp8train.kernels import reference
from fp8train.recipes import CurrentScaling, DelayedScaling
from fp8train.recipes.base import GEMMS
from fp8train.recipes.names import resolve
from tests.layer_support import train
from tests.support import RECIPES, assert_close, assert_same_bits, assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
UNQUANTIZED = CurrentScaling(high_precision=GEMMS)


def pair(recipe, size=32, **options):
    """Converted attention and its plain twin, with biases that are not zero."""
    plain = nn.MultiheadAttention(size, 2, **options)
    for name, parameter in plain.named_parameters():
        if "bias" in name:
            nn.init.normal_(parameter, std=0.1)
    convert(ours := copy.deepcopy(plain), recipe)
    return ours, plain


def inputs(form, module, queries=(5, 3), keys=(7, 3)):
    query = torch.randn(*queries, module.embed_dim, requires_grad=True)
    key, value = (torch.randn(*keys, n, requires_grad=True) for n in (module.kdim, module.vdim))
    return {"self": (query,) * 3, "cross": (query, key, key), "apart": (query, key, value)}[form]


def results(module, tensors, **options):
    """The output and the attention weights, then the gradients of inputs and parameters."""
    torch.manual_seed(1)
    outputs = [one for one in module(*tensors, **options) if one is not None]
    loss = sum((one * torch.randn(one.shape)).sum() for one in outputs)
    return [*outputs, *torch.autograd.grad(loss, [*tensors, *module.parameters()])]


class Seq2Seq(nn.Module):
    """Packed self-attention, packed cross-attention, and separate weights."""

    def __init__(self):
        super().__init__()
        self.core = nn.Transformer(32, 2, 1, 1, 32, dropout=0.0, batch_first=True)
        self.pool = nn.MultiheadAttention(32, 2, kdim=16, vdim=16)

    def forward(self, x):
        x = self.core(x, x[:8])
        return self.pool(x, x[:, :16], x[:, 16:], need_weights=False)[0]


def seq2seq(recipe="delayed", **options):
    torch.manual_seed(0)
    convert(model := Seq2Seq(), recipe, **options)
    return model


def everything(model):
    return {**model.state_dict(), **fp8train.fp8_state_dict(model)}


def counting(name):
    return mock.patch.object(reference, name, wraps=getattr(reference, name))


@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_unquantized_it_equals_torchs_module():
    for seed in range(200):
        compare_a_random_call(Random(seed))


def compare_a_random_call(random):
    def flags(*names):
        return {name: random.random() < 0.5 for name in names}

    def mask(*shape):
        hidden = (torch.rand(shape) < 0.3) & (torch.arange(shape[-1]) > 0)
        return random.choice([hidden, torch.randn(shape).masked_fill(hidden, -torch.inf)])

    form = random.choice(["self", "cross", "apart"])
    built = flags("bias", "add_bias_kv", "add_zero_attn", "batch_first")
    if form != "self" and random.random() < 0.5:
        built |= {"kdim": 6, "vdim": 6 if form == "cross" else 10}
    ours, plain = pair(UNQUANTIZED, 8, dropout=random.choice([0.0, 0.3]), **built)
    batch, keys = random.choice([(), (1,), (3,)]), 5 if form == "self" else 7
    shapes = [(*batch, n) if built["batch_first"] else (n, *batch) for n in (5, keys)]
    called = flags("need_weights", "average_attn_weights")
    causal = {"attn_mask": torch.ones(5, keys, dtype=torch.bool).triu(1), "is_causal": True}
    per_head = mask(2 * (batch or (1,))[0], 5, keys)
    called |= random.choice([{}, causal, {"attn_mask": mask(5, keys)}, {"attn_mask": per_head}])
    called |= random.choice([{}, {"key_padding_mask": mask(*batch, keys)}])
    tensors, training = inputs(form, plain, *shapes), random.random() < 0.7
    got, expected = (results(one.train(training), tensors, **called) for one in (ours, plain))
    torch.testing.assert_close(got, expected, msg=lambda text: f"{form} {built} {called}: {text}")


@pytest.mark.parametrize("average", [False, True])
def test_nested_tensors_equal_torchs_fast_path(average):
    ours, plain = (one.eval() for one in pair(UNQUANTIZED, batch_first=True))
    x = torch.nested.nested_tensor([torch.randn(n, 32) for n in (3, 6, 1)])
    with torch.no_grad():
        got, expected = (one(x, x, x, average_attn_weights=average) for one in (ours, plain))
    torch.testing.assert_close(got[0].unbind(), expected[0].unbind())
    torch.testing.assert_close(got[1], expected[1])


@pytest.mark.parametrize("form", ["self", "cross", "apart"])
@pytest.mark.parametrize(
    "recipe", [*RECIPES, CurrentScaling(recompute_weight=True, high_precision=["grad_weight"])]
)
def test_each_projection_has_the_bits_of_a_linear_layer(recipe, form):
    recipe = resolve(
        {"name": recipe, "stochastic_rounding": False} if recipe == "nvfp4" else recipe
    )
    ours, _ = pair(recipe)
    tensors = inputs(form, ours)
    projected = torch.cat([one.flatten(0, 1) for one in ours._projections(*tensors)]).sum(0)
    sizes = {"self": [96], "cross": [32, 64], "apart": [32] * 3}[form]
    outputs = [
        torch.func.functional_call(
            Fp8Linear(32, len(w), recipe=recipe), {"weight": w, "bias": b}, x
        )
        for x, w, b in zip(
            tensors, ours.in_proj_weight.split(sizes), ours.in_proj_bias.split(sizes), strict=False
        )
    ]
    expected = torch.cat([one.flatten(0, 1) for out in outputs for one in out.split(32, -1)]).sum(0)
    assert_same_bits(projected, expected)
    leaves, grad = [*tensors, ours.in_proj_weight, ours.in_proj_bias], torch.randn(32)
    grads = (torch.autograd.grad(one, leaves, grad) for one in (projected, expected))
    for one, other in zip(*grads, strict=True):
        assert_same_bits(one, other)


@pytest.mark.parametrize("need_weights", [False, True])
def test_under_autocast_it_is_close_to_torchs_module_in_its_dtypes(need_weights):
    ours, plain = pair("rowwise", kdim=16, vdim=48, add_bias_kv=True)
    tensors, padding = inputs("apart", plain), torch.arange(7) > torch.tensor([[6], [3], [4]])
    with torch.autocast("cpu"):
        got, expected = (one(*tensors, padding, need_weights) for one in (ours, plain))
    for one, other in zip(got[: 1 + need_weights], expected, strict=False):
        assert one.dtype == other.dtype
        assert_close(one, other, "rowwise")


def test_bad_input_is_refused_before_any_cast():
    (ours, _), x = pair("delayed"), torch.randn(5, 3, 32)
    nested = torch.nested.nested_tensor([x[0]])
    for error, text, tensors, options in [
        (ValueError, "as many values as keys", (x, x, x[:4]), {}),
        (ValueError, "of one batch size", (x, x[:, :1], x[:, :1]), {}),
        (ValueError, r"\[32, 32, 32\] features", (x[..., :8], x, x), {}),
        (ValueError, r"\[5, 5\] or \[6, 5, 5\]", (x, x, x), {"attn_mask": x[:, :1, :5]}),
        (ValueError, r"mask must have shape \[3, 5\]", (x, x, x), {"key_padding_mask": x[..., 0]}),
        (TypeError, "bool or float", (x, x, x), {"attn_mask": x[:, 0, :5].long()}),
        (TypeError, "use autocast", (x, x.half(), x.half()), {}),
        (RuntimeError, "needs attn_mask", (x, x, x), {"is_causal": True}),
        (ValueError, "nested tensor only", (nested,) * 3, {}),
    ]:
        with counting("cast") as casts, pytest.raises(error, match=text):
            ours(*tensors, **options)
        assert not casts.called


def test_a_transformer_converts_whole_and_reverts():
    model, x = Seq2Seq(), torch.randn(24, 32)
    plain = copy.deepcopy(model)
    report = convert(model, tokens=64)
    assert (report.fp8_share, report.skipped) == (1, {})
    assert "32 -> 96" in str(report) and report.converted["pool.k_proj_weight"] == "delayed"
    assert_same_state(model.state_dict(), plain.state_dict())
    with counting("matmul") as gemms:
        assert_close(model(x), plain(x), "delayed")
    assert gemms.call_count == len(report.converted) + 1  # cross-attention takes two
    fp8train.revert(model)
    assert b"fp8train" not in pickle.dumps(model)
    assert_same_bits(model(x), plain(x))


def test_its_projections_follow_patterns_as_one():
    model = seq2seq()
    report = convert(model, exclude="pool.out_proj", overrides={"*.in_proj_weight": "rowwise"})
    assert set(report.skipped) == {"pool.out_proj", *(f"pool.{x}_proj_weight" for x in "qkv")}
    assert type(model.pool) is nn.MultiheadAttention
    assert report.converted["core.encoder.layers.0.self_attn.out_proj"] == "rowwise"
    assert "4 weights, such as 'core.encoder.layers.0.self_attn.out_proj', followed" in str(report)
    assert convert(Seq2Seq(), min_features=32).skipped.keys() == report.skipped.keys()


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_copies_pickles_and_saved_state_go_on_exactly(recipe):
    train(model := seq2seq(recipe), [0])
    resumed = seq2seq(recipe)
    resumed.load_state_dict(model.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fp8train.load_fp8_state_dict(resumed, fp8train.fp8_state_dict(model))
    others = [resumed, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for one in (model, *others):
        train(one, [1])
    for one in others:
        assert_same_state(everything(one), everything(model))
    histories = [v for k, v in fp8train.fp8_state_dict(model).items() if k.endswith("history")]
    assert all(history[-1].count_nonzero() == 2 for history in histories)


def test_a_released_run_resumes_and_is_told_that_attention_changed():
    file = Path(__file__).parents[1] / "version_1" / "converted.pt"
    model, _, scales = torch.load(file, weights_only=False)
    saved = callback_state.capture(model)
    convert(model, overrides={"1.linear1": "nvfp4", "1.linear2": "mxfp8"})
    with pytest.warns(UserWarning, match="attention such as '1.self_attn'.*name it in exclude"):
        assert fp8train.load_fp8_state_dict(model, scales) == []
    now = fp8train.fp8_state_dict(model)
    assert_same_state({key: now[key] for key in scales}, scales)
    assert "attention such as '1.self_attn'" in callback_state.restore(model, saved)


def test_both_caches_keep_the_bits_and_cast_each_part_once():
    cached, expected = (pair(DelayedScaling(cache_weight=on))[0] for on in (True, False))
    cached.load_state_dict(expected.state_dict())
    for form in ("cross", "cross", "self", "apart"):
        tensors = inputs(form, cached)
        assert_same_bits(cached(*tensors)[0], expected(*tensors)[0])
    tensors = inputs("cross", cached)
    with counting("cast") as casts:
        cached(*tensors)
    assert casts.call_count == 3  # the query, the keys, and the input of out_proj
    cached.eval(), expected.eval()
    with torch.no_grad(), fp8train.cached_weights(cached):
        for form, input_casts in [("cross", 3), ("self", 2), ("apart", 4)]:
            tensors = inputs(form, cached)
            cached(*tensors)
            with counting("cast") as casts:
                got = cached(*tensors)[0]
            assert casts.call_count == input_casts
            assert_same_bits(got, expected(*tensors)[0])


def test_it_compiles_to_one_graph_with_eager_results():
    eager, _ = pair(DelayedScaling(cache_weight=True))
    module = copy.deepcopy(eager)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        tensors, mask = inputs("cross", eager), torch.randn(5, 7)
        got, expected = (results(one, tensors, attn_mask=mask) for one in (compiled, eager))
        torch.testing.assert_close(got, expected)
        fp8train.update_scales(module), fp8train.update_scales(eager)
    assert_same_state(everything(module), everything(eager))


@pytest.mark.parametrize("convert_first", [False, True])
def test_a_lora_adapter_on_attention_gets_the_plain_models_gradients(convert_first):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["self_attn"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain, x = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0), torch.randn(8, 3, 32)
    ours = copy.deepcopy(plain) if convert_first else adapted(copy.deepcopy(plain))
    assert len(convert(ours, UNQUANTIZED).converted) == 4
    models = adapted(ours) if convert_first else ours, adapted(plain)
    trained = [[p for p in model.parameters() if p.requires_grad] for model in models]
    grads = (torch.autograd.grad(m(x), own, x) for m, own in zip(models, trained, strict=True))
    torch.testing.assert_close(*grads)


def test_health_sees_every_projection():
    model, names = seq2seq(), set(convert(Seq2Seq()).converted)
    with health.monitor(model, every=1) as monitor:
        train(model, [0])
        monitor.step()
    assert {row["layer"] for row in monitor.operands} == names
    comparison = health.compare_recipes(model, torch.randn(24, 32), recipes=["nvfp4", "rowwise"])
    assert comparison.errors.keys() == names
    errors = comparison.errors["core.decoder.layers.0.multihead_attn.in_proj_weight"]
    assert 0.01 < min(errors["rowwise"]) < errors["rowwise"].worst < errors["nvfp4"].worst
    assert "followed" not in str(convert(model, **comparison.propose(0.15)))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_frozen_model_computes_what_the_trained_one_did(recipe, tmp_path):
    train(model := seq2seq(recipe), [0])
    x, path = torch.randn(24, 32, requires_grad=True), tmp_path / "model.safetensors"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        checkpoint.save(model, path)
    expected = model.eval()(x)
    with torch.device("meta"):
        empty = Seq2Seq()
    for frozen in (empty, seq2seq("rowwise")):
        checkpoint.load(frozen, path, frozen=True)
        assert_same_bits(frozen(x), expected)
        assert not frozen.pool.q_proj_weight.requires_grad
        checkpoint.save(frozen, path)  # the next round reads this one
    assert_same_bits(pickle.loads(pickle.dumps(frozen))(x), expected)
    checkpoint.load(plain := Seq2Seq(), path)
    assert_same_bits(plain.pool.q_proj_weight, model.pool.q_proj_weight)
    assert_close(plain.pool.out_proj.weight, model.pool.out_proj.weight, recipe)


def test_a_file_warns_if_out_proj_cannot_give_the_recipe(tmp_path):
    ours, _ = pair("delayed")
    fp8train.revert(ours.out_proj)
    with pytest.warns(UserWarning, match="the file holds it unquantized"):
        checkpoint.save(ours, tmp_path / "model.safetensors")


def test_frozen_attention_passes_gradients_and_refuses_a_subclass(tmp_path):
    ours, plain = pair("delayed")
    checkpoint.save(ours, path := tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="attention that reads the weight itself"):
        checkpoint.load(type("Own", (nn.MultiheadAttention,), {})(32, 2), path, frozen=True)
    checkpoint.load(ours, path, frozen=True)
    tensors = inputs("apart", plain)
    got, expected = (torch.autograd.grad(m(*tensors)[0].sum(), tensors) for m in (ours, plain))
    for one, other in zip(got, expected, strict=True):
        assert_close(one, other, "delayed")


def test_lora_on_frozen_attention_is_refused_in_either_order(tmp_path):
    def adapted(model):
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["self_attn"]))

    checkpoint.save(seq2seq(), path := tmp_path / "bare.safetensors")
    checkpoint.load(frozen := Seq2Seq(), path, frozen=True)
    with pytest.raises(NotImplementedError, match=r"LoRA on nn\.MultiheadAttention"):
        adapted(frozen)
    checkpoint.save(adapted(seq2seq()), path := tmp_path / "adapted.safetensors")
    model, x = adapted(Seq2Seq()), torch.randn(24, 32)
    expected = model(x)
    with pytest.raises(ValueError, match="load without frozen=True"):
        checkpoint.load(model, path, frozen=True)
    torch.testing.assert_close(model(x), expected)


def test_its_state_loads_across_a_wrapper_without_a_warning():
    train(model := seq2seq(), [0])
    wrapped = torch.optim.swa_utils.AveragedModel(seq2seq())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fp8train.load_fp8_state_dict(wrapped, fp8train.fp8_state_dict(model))
    assert_same_state(fp8train.fp8_state_dict(wrapped.module), fp8train.fp8_state_dict(model))
