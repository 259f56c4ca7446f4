import copy
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.overrides import TorchFunctionMode

from fp8train import Fp8SwiGLU, checkpoint, convert, quantize, revert
from fp8train.checkpoint import loading
from fp8train.checkpoint.importing import import_checkpoint
from fp8train.checkpoint.storage.paths import Location
from fp8train.checkpoint.training import training_state
from fp8train.recipes import CurrentScaling, DelayedScaling
from tests.checkpoint.helpers import llama, mlp, snapshot, step, tokens, trained, trained_llama
from tests.support import RECIPES, assert_close, assert_same_bits, assert_same_state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fp8.safetensors"


def frozen_copy(model, path, build=mlp, **options):
    checkpoint.save(model, path)
    with torch.device("meta"):
        frozen = build().to(next(model.parameters()).dtype)
    checkpoint.load(frozen, path, frozen=True, **options)
    return frozen.eval()


@pytest.mark.parametrize("target", ["plain", "converted", "meta"])
def test_load_fills_a_model_with_the_rounded_weights(target, path):
    checkpoint.save(trained("mxfp8"), path, shard_size=6000)
    model = mlp().to("meta" if target == "meta" else "cpu")
    if target == "converted":
        convert(model)
    model[0].weight.requires_grad_(False)
    weight = model[2].weight
    checkpoint.load(model, path)
    assert_same_state(snapshot(model), checkpoint.load_dequantized(path))
    assert (model[0].weight.requires_grad, model[2].weight.requires_grad) == (False, True)
    assert target == "meta" or model[2].weight is weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", RECIPES)
def test_frozen_equals_eval_mode_and_saves_the_same_bytes(recipe, dtype, path, tmp_path):
    model = trained(recipe, mlp().to(dtype)).eval()
    frozen = frozen_copy(model, path)
    for x in (
        torch.randn(2, 5, 141),
        torch.randn(141, 3).t(),
        torch.randn(141),
        torch.ones(0, 141),
    ):
        assert_same_bits(frozen.train()(x.to(dtype)), model(x.to(dtype)))
    with torch.autocast("cpu"):
        assert_same_bits(frozen[0](x := torch.randn(3, 141)), model[0](x))
    checkpoint.save(frozen, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("recipe", RECIPES)
def test_frozen_takes_half_the_memory_and_never_holds_a_wide_weight(recipe, path):
    checkpoint.save(trained(recipe, nn.Linear(256, 512, bias=False)), path)
    layer, widest = nn.Linear(256, 512, bias=False, device="meta"), []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if type(out) is torch.Tensor and not out.is_meta:
                widest.append(out.untyped_storage().nbytes())
            return out

    with Watch():
        checkpoint.load(layer, path, frozen=True)
    held = sum(tensor.nbytes for tensor in (*layer.parameters(), *layer.buffers()))
    assert 0 < max(widest) <= held <= (0.29 if recipe == "nvfp4" else 0.52) * 2 * 256 * 512


@pytest.mark.parametrize("recipe", RECIPES)
def test_frozen_passes_gradients(recipe, path):
    model = trained(recipe, nn.Linear(141, 131))
    frozen = frozen_copy(model, path, lambda: nn.Linear(141, 131))
    x, grad = torch.randn(17, 141, requires_grad=True), torch.randn(17, 131)
    frozen(x).backward(grad)
    expected = grad @ quantize(model.weight, recipe).dequantize()
    assert_close(x.grad, expected, recipe)
    if recipe in ("rowwise", "mxfp8"):
        assert_same_bits(x.grad, expected)
    torch.testing.assert_close(frozen.bias.grad, grad.sum(0))


@pytest.mark.parametrize("recipe", ["delayed", "blockwise", "nvfp4"])
def test_frozen_survives_casts_copies_and_compilation(recipe, path):
    model = trained(recipe).eval()
    frozen, x = frozen_copy(model, path), torch.randn(4, 141, requires_grad=True)
    for twin in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert_same_bits(twin(x), model(x))
    compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(x), model(x))
    assert_same_bits(*(torch.autograd.grad(f(x).square().sum(), x)[0] for f in (compiled, frozen)))
    before = frozen[0].quantized_weight().dequantize()
    frozen.to(torch.bfloat16)
    assert_same_bits(frozen[0].quantized_weight().dequantize(), before)
    assert frozen(x.bfloat16()).dtype == frozen[0].weight.dtype == torch.bfloat16
    assert frozen.to("meta")(x.bfloat16().to("meta")).shape == (4, 35)


def test_a_frozen_layer_refuses_bad_input_and_edits(path):
    frozen = frozen_copy(trained("current"), path)
    with pytest.raises(ValueError, match=r"last dimension is 141, got shape \[2, 3\]"):
        frozen(torch.ones(2, 3))
    with pytest.raises(TypeError, match=r"got torch\.int64"):
        frozen(torch.ones(2, 141, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="no high-precision weight"):
        frozen[0].weight.data.mul_(2)
    with pytest.raises(ValueError, match="cannot be written into a frozen layer"):
        checkpoint.load(frozen, path)
    other = trained("nvfp4").eval()
    checkpoint.save(other, path)
    checkpoint.load(frozen, path, frozen=True)
    assert_same_bits(frozen(x := torch.randn(2, 141)), other(x))


def test_layers_in_high_precision_stay_so_in_a_converted_target(path):
    exact = CurrentScaling(high_precision=["forward"])
    model = nn.Sequential(*mlp(), nn.Linear(35, 8))
    model = trained("mxfp8", model, overrides={"0": exact}, exclude="3").eval()
    checkpoint.save(model, path)
    target = nn.Sequential(*mlp(), nn.Linear(35, 8))
    convert(target, "delayed")
    checkpoint.load(target, path, frozen=True)
    assert_same_bits(target(x := torch.randn(4, 141)), model(x))


def test_a_parametrized_weight_is_saved_as_its_value(path):
    def build():
        model = mlp()
        weight_norm(model[0])
        return model

    model, x = trained("rowwise", build()).eval(), torch.randn(4, 141)
    for target in (build, mlp):
        assert_same_bits(frozen_copy(model, path, target)(x), model(x))
    with pytest.raises(ValueError, match=r"'0\.weight' cannot be written into a parametrized"):
        checkpoint.load(build(), path)


def test_fused_and_torch_modules_freeze(path):
    model, x = Fp8SwiGLU(32, 48).eval(), torch.randn(2, 4, 32)
    assert_same_bits(frozen_copy(model, path, lambda: Fp8SwiGLU(32, 48))(x), model(x))

    def build():
        return nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)

    convert(model := build().eval())
    with torch.no_grad():
        assert_same_bits(frozen_copy(model, path, build)(x), model(x))


def test_static_inputs_clip_at_the_saved_scale(path):
    layer = nn.Linear(4, 4, bias=False)
    nn.init.eye_(layer.weight)
    convert(layer, DelayedScaling(margin=1))
    checkpoint.save(layer, path)
    with pytest.raises(ValueError, match="has no static input scales"):
        checkpoint.load(nn.Linear(4, 4, bias=False), path, frozen=True, static_inputs=True)
    step(layer, 0 * layer(torch.full((1, 4), 3.5)).sum())
    frozen = frozen_copy(layer, path, lambda: nn.Linear(4, 4, bias=False), static_inputs=True)
    out = frozen(torch.tensor([1.0, 2.0, 7.0, 100.0]))
    torch.testing.assert_close(out, torch.tensor([1.0, 2.0, 7.0, 7.0]))


@pytest.mark.parametrize("include", [None, "lm_head"])
def test_a_meta_llama_takes_the_file_of_its_lightning_module(include, path, tmp_path):
    model = trained_llama("delayed", include=include).eval()
    frozen = frozen_copy(nn.ModuleDict({"net": model}), path, llama)
    assert_same_bits(frozen(tokens()).logits, model(tokens()).logits)
    checkpoint.save(nn.ModuleDict({"net": frozen}), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    checkpoint.load(plain := llama(), path)
    assert plain.lm_head.weight is plain.model.embed_tokens.weight
    assert_same_bits(plain.lm_head.weight, model.lm_head.weight)


def test_gpt2_keeps_its_transposed_weights(path):
    from transformers import GPT2Config, GPT2LMHeadModel

    def build():
        return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=48, n_layer=1, n_head=2))

    model = trained_llama("mxfp8", build()).eval()
    assert_same_bits(frozen_copy(model, path, build)(tokens()).logits, model(tokens()).logits)
    key = "transformer.h.0.mlp.c_fc.weight"
    expected = quantize(model.state_dict()[key].t(), "mxfp8").dequantize().t()
    assert_same_bits(checkpoint.load_dequantized(path)[key], expected)


def test_lora_trains_on_frozen_layers(path):
    from peft import LoraConfig, get_peft_model

    frozen = frozen_copy(trained_llama("mxfp8"), path, llama)
    model = get_peft_model(frozen, LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(8):
        losses.append(model(tokens(), labels=tokens()).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]
    assert all(p.count_nonzero() for name, p in model.named_parameters() if "lora_B" in name)
    assert model.merge_and_unload()(tokens(), labels=tokens()).loss < 0.9 * losses[0]


def test_a_meta_buffer_that_nothing_can_fill_is_refused(path):
    checkpoint.save(trained("current"), path)
    model = mlp()
    model[1].register_buffer("table", torch.ones(3), persistent=False)
    with pytest.raises(ValueError, match=r"buffer '1\.table' is on the meta device"):
        checkpoint.load(model.to("meta"), path, frozen=True)
    assert type(model[0]) is nn.Linear and model[0].weight.is_meta


@pytest.mark.parametrize("include", [None, "lm_head"])
def test_tensors_that_differ_cannot_fill_one_tied_weight(include, path):
    checkpoint.save(
        trained_llama("rowwise", llama(tie_word_embeddings=False), include=include), path
    )
    before = snapshot(model := llama())
    with pytest.raises(ValueError, match=r"'lm_head\.weight' differ, but the model ties them"):
        checkpoint.load(model, path)
    assert_same_state(snapshot(model), before)


@pytest.mark.parametrize("second", ["rowwise", "nvfp4"])
def test_layers_that_share_a_weight_load(second, path):
    def build():
        model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        model[1].weight = model[0].weight
        return model

    checkpoint.save(model := trained("rowwise", build(), overrides={"1": second}), path)
    checkpoint.load(target := build(), path)
    assert_same_bits(target[1].weight, quantize(model[0].weight, "rowwise").dequantize())


def test_two_copies_of_a_tied_weight_load(path):
    save_file(state := snapshot(llama()), path)
    checkpoint.load(model := llama(), path)
    assert_same_state(snapshot(model), state)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_offloaded_model_is_refused(frozen, path):
    """Its hooks would put the old weights back before each call."""
    from accelerate import cpu_offload

    checkpoint.save(trained("rowwise"), path)
    with pytest.raises(ValueError, match="offloaded by accelerate; load first"):
        checkpoint.load(cpu_offload(mlp(), torch.device("cpu")), path, frozen=frozen)


def test_one_shard_of_a_folder_is_not_taken_for_the_model(tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size=200_000)
    with pytest.raises(ValueError, match=r"is one of \d+ shards; name its folder or its index"):
        checkpoint.load_dequantized(next(tmp_path.glob("model-00001-*")))


def test_the_report_names_frozen_layers_as_such(path):
    model = nn.Sequential(*frozen_copy(trained("rowwise"), path), nn.Linear(35, 8))
    assert convert(model).skipped == dict.fromkeys("02", "a frozen layer")


def test_frozen_layers_equal_a_fused_model_once_it_is_unfused(path):
    model = trained_llama("delayed", llama().bfloat16(), fuse=True).eval()
    fused = model(tokens()).logits
    checkpoint.save(model, path)
    checkpoint.load(frozen := llama().bfloat16(), path, frozen=True)
    revert(model)
    convert(model)
    assert_same_bits(frozen(tokens()).logits, model(tokens()).logits)
    assert_close(frozen(tokens()).logits, fused, "delayed")


class Temperature(nn.Module):
    """Version 1 held the temperature, and later ones hold its logarithm."""

    def __init__(self, version, value=0.0):
        super().__init__()
        self._version, self.seen = version, []
        self.t, self.fc = nn.Parameter(torch.tensor(value)), nn.Linear(16, 16)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] != self._version:
            self.seen.append((metadata["version"], len(state)))
            state[prefix + "t"] = state[prefix + "t"].log()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def versioned(version, value=0.0):
    return nn.Sequential(nn.Linear(16, 16), Temperature(version, value), nn.BatchNorm1d(16))


@pytest.mark.parametrize("kind", ["native", "sharded", "pickle", "training", "imported"])
@pytest.mark.parametrize(("saved", "own"), [(2, 2), (1, 2), (2, 3)])
@pytest.mark.filterwarnings("error:.*_version")
def test_a_module_migrates_only_from_another_version(kind, saved, own, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "BATCH_SIZE", 4)
    convert(inner := versioned(saved, 2.0), "rowwise")
    outer, path = nn.ModuleDict({"model": torch.compile(inner, backend="eager")}), tmp_path / "m"
    if kind == "pickle":
        torch.save({"state_dict": outer.state_dict()}, path)
    elif kind == "training":
        training_state.write({"state_dict": outer.state_dict()}, Location.of(path))
    else:
        checkpoint.save(outer, path, shard_size=100 if kind == "sharded" else 10**6)
    if kind == "imported":
        import_checkpoint(path, path := tmp_path / "again")
    first, second = versioned(own), versioned(own)
    checkpoint.load(torch.compile(first, backend="eager"), path)
    nn.ModuleDict({"model": second}).load_state_dict(checkpoint.load_dequantized(path))
    for model in (first, second):
        assert model[1].t == (2.0 if saved == own else torch.tensor(2.0).log())
        assert model[1].seen == ([] if saved == own else [(saved, 3)])
        assert_same_bits(model[0].bias, inner[0].bias)


def test_a_migrating_module_sees_its_tied_tensors(tmp_path):
    source, target = versioned(2, 2.0), versioned(3)
    for model in (source, target):
        model[1].fc.bias = model[0].bias
    checkpoint.save(source, tmp_path / "m")
    checkpoint.load(target, tmp_path / "m")
    assert target[1].seen == [(2, 3)]
    assert_same_bits(target[0].bias, source[0].bias)


@pytest.mark.filterwarnings("error:.*_version")
def test_a_file_without_versions_is_at_version_1_with_a_warning(tmp_path):
    save_file(versioned(2, 2.0).state_dict(), tmp_path / "m")
    with pytest.warns(
        UserWarning, match="no module's _version, so '1' migrates .* 1 to 2"
    ) as notes:
        checkpoint.load(model := versioned(2), tmp_path / "m")
    assert model[1].seen == [(1, 3)] and notes[0].filename == __file__
    checkpoint.load(versioned(1), tmp_path / "m")  # BatchNorm is at version 2, and needs no warning
