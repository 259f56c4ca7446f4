"""`cached_weights`. The oracle is always a copy of the model that runs outside any block."""

import contextlib
import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parametrizations
from transformers.pytorch_utils import Conv1D

import fp8train
from fp8train import Fp8GroupedLinear, Fp8Linear, cached_weights, fp8_state_dict
from fp8train.conversion import converters
from fp8train.modules.base import fp8_weights
from tests.caching_support import counted_casts
from tests.experts_support import experts_of, mixture, routed
from tests.modules.test_base import Fp8Stack, Stack
from tests.support import BACKENDS, RECIPES, assert_same_bits, assert_same_state

UNSEEN = "changed unseen within the block"


def converted(module, recipe):
    model = nn.Sequential(module)
    fp8train.convert(model, recipe)
    return module


def stack(recipe):
    own = converters.Converter(lambda cls: cls is Stack, Fp8Stack)
    with mock.patch.object(converters, "CONVERTERS", [*converters.CONVERTERS, own]):
        return converted(Stack(), recipe)


def rows(seed):
    return (torch.randn(5, 32, generator=torch.Generator().manual_seed(seed)) * (1 + seed),)


def grouped_rows(seed):
    """Each call reaches one more group, and none reaches the last."""
    return *rows(seed), torch.tensor([[5, 0, 0, 0], [2, 3, 0, 0], [0, 1, 4, 0]][seed % 3])


def routed_rows(seed):
    return routed(1 + seed, seed)[:3]


KINDS = {
    "linear": (lambda recipe: Fp8Linear(32, 24, recipe=recipe), rows),
    "conv1d": (lambda recipe: converted(Conv1D(24, 32), recipe), rows),
    "norm": (lambda recipe: fp8train.Fp8NormLinear(32, 24, recipe=recipe), rows),
    "swiglu": (lambda recipe: fp8train.Fp8SwiGLU(32, 24, recipe=recipe), rows),
    "grouped": (lambda recipe: Fp8GroupedLinear(4, 32, 24, recipe=recipe), grouped_rows),
    "experts": (lambda recipe: converted(experts_of("swiglu"), recipe), routed_rows),
    "transposed experts": (lambda recipe: converted(experts_of("gpt_oss"), recipe), routed_rows),
    "new kind": (stack, rows),
}


def build(kind="linear", recipe="delayed"):
    """A module with some history, a copy of it, and its inputs by seed."""
    make, inputs = KINDS[kind]
    model = make(recipe)
    with torch.no_grad():
        model(*inputs(0))
    fp8train.update_scales(model)
    return model, copy.deepcopy(model), inputs


def assert_alike(model, plain, inputs, seeds=(0,)):
    with torch.no_grad():
        for seed in seeds:
            assert_same_bits(model(*inputs(seed)), plain(*inputs(seed)))
    assert_same_state(fp8_state_dict(model), fp8_state_dict(plain))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_weight_is_cast_once_and_no_bit_changes(kind, recipe, training):
    model, plain, inputs = build(kind, recipe)
    model.train(training), plain.train(training)
    modes = [torch.inference_mode(), torch.no_grad(), torch.inference_mode()]
    with counted_casts(model) as casts, cached_weights(model):
        for seed, mode in enumerate(modes):
            with mode, torch.autocast("cpu", enabled=seed == 1):
                assert_same_bits(model(*inputs(seed)), plain(*inputs(seed)))
    assert casts == dict.fromkeys(fp8_weights(model), 1)
    assert_same_state(fp8_state_dict(model), fp8_state_dict(plain))


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_the_triton_kernels_leave_a_kept_cast_alone(backend, recipe):
    pytest.importorskip("triton")
    model = Fp8Linear(32, 24, recipe=recipe, backend=backend, device=BACKENDS[backend])
    plain = copy.deepcopy(model)
    with cached_weights(model):
        assert_alike(model, plain, lambda seed: (rows(seed)[0].to(BACKENDS[backend]),), range(2))


@pytest.mark.parametrize("kind", ["linear", "grouped"])
@pytest.mark.parametrize(
    "fields",
    [{"cache_weight": True}, {"recompute_weight": True}, {"high_precision": "forward"}],
    ids=str,
)
def test_training_within_the_block_is_unchanged(kind, fields):
    model, plain, inputs = build(kind, fields)
    with cached_weights(model):
        for one in (model, plain):
            optimizer = torch.optim.AdamW(one.parameters(), 0.1, fused=True)
            for seed in range(2):
                with torch.inference_mode():
                    before = one(*inputs(seed))
                x, *rest = inputs(seed)
                out = one(x.requires_grad_(), *rest)
                assert_same_bits(out, before)
                out.square().sum().backward()
                optimizer.step()
        assert_alike(model, plain, inputs)
    assert_same_state(model.state_dict(), plain.state_dict())


def step(model, closure=None):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step(closure)


def step_of_a_master_copy(model):
    master = nn.ParameterList([model.weight.detach().flatten().clone()])
    step(master)
    model.weight.data.copy_(master[0].view_as(model.weight))


def by_hand(model):
    model.weight.data.mul_(-1.5)
    fp8train.update_scales(model)


def negated(model):
    return {name: -value for name, value in model.state_dict().items()}


def rebind(model):
    for _ in range(2):  # the second may get the address that the first freed
        model.weight.data = model.weight.data.roll(1, -1)


def double_the_gains(model):
    state = fp8_state_dict(model)
    state["weight.e4m3.gain"] *= 1.3
    fp8train.load_fp8_state_dict(model, state)


# Compiled code follows these as well.
ANNOUNCED = {
    "step": step,
    "step of a master copy": step_of_a_master_copy,
    "update_scales": by_hand,
    "load": lambda model: model.load_state_dict(negated(model)),
    "load by assignment": lambda model: model.load_state_dict(negated(model), assign=True),
    "load scales": double_the_gains,
    "to": lambda model: model.to(torch.bfloat16).to(torch.float32),
    "mode": lambda model: model.train(not model.training),
}
CHANGES = ANNOUNCED | {
    "in place": lambda model: model.weight.detach()[0].neg_(),
    "new parameter": lambda model: setattr(model, "weight", nn.Parameter(-model.weight.detach())),
    "new data": rebind,
    "reset": lambda model: (torch.manual_seed(1), model.reset_parameters()),
}


@pytest.mark.parametrize("kind", ["linear", "grouped"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_within_the_block_renews_the_cast(kind, change):
    model, plain, inputs = build(kind)
    with counted_casts(model) as casts, cached_weights(model):
        assert_alike(model, plain, inputs)
        CHANGES[change](model), CHANGES[change](plain)
        assert_alike(model, plain, inputs, range(2))
        CHANGES[change](model)  # no call follows this one
    assert casts == {"": 2}


@given(st.lists(st.sampled_from([*CHANGES, "call", "call", "enter", "leave"]), max_size=12))
def test_any_order_of_calls_changes_and_blocks(actions):
    model, plain, inputs = build()
    blocks = []
    with cached_weights(model):
        for seed, action in enumerate(actions):
            if action == "enter":
                blocks.append(contextlib.ExitStack())
                blocks[-1].enter_context(cached_weights(model))
            elif action == "leave" and blocks:
                blocks.pop(0).close()
            elif action in CHANGES:
                CHANGES[action](model), CHANGES[action](plain)
            assert_alike(model, plain, inputs, [seed])
        for block in blocks:
            block.close()
    assert model._casters["weight"].cache is None


def test_a_cast_within_a_steps_closure_does_not_outlive_it():
    model, plain, inputs = build(recipe="rowwise")
    with cached_weights(model):
        step(model, torch.no_grad()(lambda: model(*inputs(0)).sum())), step(plain)
        assert_alike(model, plain, inputs)


@pytest.mark.parametrize("then", ["nothing", "step", "load", "to", "mode"])
@pytest.mark.parametrize("kind", ["linear", "grouped"])
def test_a_write_through_data_raises_whatever_follows(kind, then):
    model, _, inputs = build(kind)
    with pytest.raises(RuntimeError, match=UNSEEN), cached_weights(model), torch.no_grad():
        model(*inputs(0))
        model.weight.data.view(-1)[7] += 1e-3
        model(*inputs(0))
        CHANGES.get(then, id)(model)
    with cached_weights(model):
        assert_alike(model, copy.deepcopy(model), inputs)


def test_adapters_train_within_the_block_and_merge_outside_it():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(32, 24)), config).eval()
    fp8train.convert(model, "rowwise")
    plain = copy.deepcopy(model)
    with cached_weights(model):
        assert_alike(model, plain, rows)
        with model.disable_adapter(), plain.disable_adapter():
            assert_alike(model, plain, rows)
        step(model), step(plain)
        assert_alike(model, plain, rows)
    with pytest.raises(RuntimeError, match=f"0.base_layer.*{UNSEEN}"), cached_weights(model):
        assert_alike(model, plain, rows)
        model.merge_adapter()
    plain.merge_adapter()
    with cached_weights(model):
        assert_alike(model, plain, rows)


def test_other_weights_in_a_functional_call_are_not_mistaken():
    model, plain, inputs = build(recipe="rowwise")
    with cached_weights(model), torch.no_grad():
        model(*inputs(0))
        got, expected = (
            torch.func.functional_call(one, negated(one), inputs(0)) for one in (model, plain)
        )
        assert_same_bits(got, expected)
        assert_alike(model, plain, inputs)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_outside_the_block(clone):
    model, plain, inputs = build()
    with cached_weights(model):
        assert_alike(model, plain, inputs)
        copied = clone(model)
        assert "cache" not in vars(copied._casters["weight"])
        for one in (copied, plain):
            one.weight.data.neg_()
            assert_alike(copied, copy.deepcopy(copied), inputs)
        assert_alike(copied, plain, inputs)


def test_an_inner_block_leaves_the_outer_ones_casts():
    model, plain, inputs = build("swiglu")
    with counted_casts(model) as casts, cached_weights(model):
        with cached_weights(model.up_proj), cached_weights(model):
            assert_alike(model, plain, inputs)
        assert_alike(model, plain, inputs)
    assert set(casts.values()) == {1}


@pytest.mark.parametrize("fails", [False, True])
def test_leaving_frees_the_casts_and_keeps_an_exception(fails):
    model, _, inputs = build(recipe={"cache_weight": True})
    expected = pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext()
    with expected, cached_weights(model), torch.no_grad():
        model(*inputs(0))
        codes = weakref.ref(model._casters["weight"].cache._made.rowwise.data)
        if fails:
            model.weight.data.neg_()
            raise ZeroDivisionError
    assert codes() is None
    assert_alike(model, copy.deepcopy(model), inputs)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def test_converting_again_and_reverting_within_the_block():
    model = nn.Sequential(Fp8Linear(32, 24))
    plain = copy.deepcopy(model)
    with cached_weights(model):
        for change in (id, lambda one: fp8train.convert(one, "mxfp8"), fp8train.revert):
            change(model), change(plain)
            assert_alike(model, plain, rows)


def test_a_model_that_was_built_in_inference_mode_or_is_not_finite():
    with torch.inference_mode():
        model = Fp8Linear(32, 24, recipe="rowwise")
        model.weight[0, 0] = torch.nan
        expected = model(*rows(0))
        with counted_casts(model) as casts, cached_weights(model):
            for _ in range(2):
                assert_same_bits(model(*rows(0)), expected)
    assert casts == {"": 1}


def test_a_parametrized_weight_is_left_out_with_a_warning():
    model = parametrizations.weight_norm(Fp8Linear(32, 24))
    plain = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="still quantized") as caught, cached_weights(model):
        assert_alike(model, plain, rows, range(2))
    assert caught[0].filename == __file__


def test_a_model_needs_fp8_modules_but_they_may_be_frozen(tmp_path):
    model = nn.Sequential(nn.Linear(32, 24))
    with pytest.raises(ValueError, match="call convert"), cached_weights(model):
        pass
    with pytest.raises(TypeError, match=r"nn\.Module"), cached_weights(model.state_dict()):
        pass
    fp8train.convert(model.eval(), "rowwise")
    fp8train.checkpoint.save(model, tmp_path / "model.safetensors")
    frozen = nn.Sequential(nn.Linear(32, 24))
    fp8train.checkpoint.load(frozen, tmp_path / "model.safetensors", frozen=True)
    with cached_weights(frozen):
        assert_alike(frozen, model, rows)


def test_transformers_generates_the_same_scores():
    model = mixture(num_hidden_layers=1).eval()
    fp8train.convert(model, "rowwise")
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    prompt = torch.randint(3, 96, (2, 4))
    expected = model.generate(prompt, **options).logits
    with counted_casts(model) as casts, cached_weights(model):
        assert_same_bits(
            torch.stack(model.generate(prompt, **options).logits), torch.stack(expected)
        )
    assert casts == dict.fromkeys(fp8_weights(model), 1)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("kind, recipe", [("conv1d", "nvfp4"), ("grouped", "delayed")])
def test_compiled_code_casts_once_in_each_block_and_follows_changes(compiler, kind, recipe):
    model, plain, inputs = build(kind, recipe)
    model.compile(backend=compiler, fullgraph=True)
    for change in ("step", "load", "to"):
        with counted_casts(model) as casts, cached_weights(model):
            assert_alike(model, plain, inputs, range(2))
            CHANGES[change](model), CHANGES[change](plain)
            assert_alike(model, plain, inputs, range(3))
        assert casts == {"": 2} and compiler.frame_count == 2


@pytest.mark.slow
def test_compiled_and_eager_calls_share_a_cast_and_an_edit_in_place_raises(compiler):
    model, plain, inputs = build(recipe="rowwise")
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    with torch.no_grad():
        expected = compiled(*inputs(0))
        for calls in ((model, compiled), (compiled, model)):
            with counted_casts(model) as casts, cached_weights(compiled):
                for call in calls:
                    assert_same_bits(call(*inputs(0)), expected)
            assert casts == {"": 1}
        for first in (model, compiled):
            with pytest.raises(RuntimeError, match=UNSEEN), cached_weights(model):
                first(*inputs(0))
                model.weight.neg_()
                compiled(*inputs(0))
                model(*inputs(0))
        assert_same_bits(compiled(*inputs(0)), plain(*inputs(0)))
    assert compiler.frame_count == 3


@pytest.mark.slow
def test_compiled_code_does_not_mistake_other_weights_either(compiler):
    model, plain, inputs = build(recipe="rowwise")
    model.compile(backend=compiler, fullgraph=True)
    with cached_weights(model), torch.no_grad():
        assert_alike(model, plain, inputs, range(2))
        other = {name: nn.Parameter(value) for name, value in negated(model).items()}
        got, expected = (
            torch.func.functional_call(one, other, inputs(0)) for one in (model, plain)
        )
        assert_same_bits(got, expected)


@pytest.mark.slow
def test_compiled_blocks_share_their_graphs_under_checkpointing(compiler):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.Sequential(*(checkpoint_wrapper(Fp8Linear(32, 32)) for _ in range(3)))
    plain = copy.deepcopy(model)
    for block in model:
        block.compile(backend=compiler, fullgraph=True)
    with counted_casts(model) as casts, cached_weights(model):
        assert_alike(model, plain, rows, range(3))
    assert set(casts.values()) == {1} and compiler.frame_count == 2


@pytest.mark.slow
def test_an_exported_graph_holds_no_cast():
    model, plain, inputs = build(recipe="rowwise")
    with cached_weights(model.eval()), torch.no_grad():
        model(*inputs(0))
        exported = torch.export.export(model, inputs(0), strict=True).module()
    for one in (exported, plain.eval()):
        one.load_state_dict(negated(one))
    assert_same_bits(exported(*inputs(0)), plain(*inputs(0)))
