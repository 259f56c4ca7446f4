"""Exporting a live PEFT model. PEFT's own merge of a copy says what should come out."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from fp8train import checkpoint, convert
from fp8train.checkpoint import saving
from fp8train.checkpoint.contents import Quantized
from fp8train.checkpoint.huggingface import adapters
from tests.checkpoint.helpers import largest_allocation, llama, snapshot, tokens, trained_llama
from tests.distributed.common import mesh
from tests.distributed.launch import on_ranks
from tests.experts_support import mixture
from tests.support import assert_same_bits, assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")


def adapted(model, targets, **options):
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def frozen(model, target, folder):
    checkpoint.save(model, folder / "m.safetensors")
    checkpoint.load(target, folder / "m.safetensors", frozen=True)
    return target


def read(model):
    """Every tensor under each of its names, and quantized ones as they were before rounding."""

    def job(contents):
        contents = adapters.merged(model, contents)
        found = {key: contents.entries[contents.owner(key)] for key in contents.all_keys()}
        return {
            key: (
                e.unquantized(torch.float32, master=True) if isinstance(e, Quantized) else e
            ).read()
            for key, e in found.items()
        }

    return saving.with_contents(model, job)


def assert_merges_as_peft(model):
    before = snapshot(model)
    got = read(model)
    assert_same_state(snapshot(model), before)
    torch.testing.assert_close(got, dict(copy.deepcopy(model).merge_and_unload().state_dict()))


@pytest.mark.parametrize(
    ("base", "format"),
    [
        ("plain", "compressed-tensors"),
        ("delayed", "compressed-tensors"),
        ("frozen nvfp4", "compressed-tensors"),
        ("frozen blockwise", "deepseek"),
        ("frozen rowwise", "bf16"),
    ],
)
def test_the_export_is_that_of_the_merged_model(base, format, tmp_path):
    model = llama() if base == "plain" else trained_llama(base.split()[-1])
    model = frozen(model, llama(), tmp_path) if "frozen" in base else model
    model = adapted(model, ["q_proj", "v_proj", "down_proj"], modules_to_save=["model.norm"])
    model.base_model.model.model.norm.modules_to_save["default"].weight.data += 1
    before = snapshot(model)
    with torch.autocast("cpu"):
        checkpoint.export(model, tmp_path / "live", format=format)
    assert_same_state(snapshot(model), before)
    checkpoint.export(model.merge_and_unload(), tmp_path / "merged", format=format)
    for name in ("model.safetensors", "config.json"):
        assert len({(tmp_path / out / name).read_bytes() for out in ("live", "merged")}) == 1


@pytest.mark.parametrize("seed", range(8))
def test_layers_and_options_merge_as_in_peft(seed):
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(seed)
    model = nn.ModuleDict({"table": nn.Embedding(16, 16), "linear": nn.Linear(16, 16)})
    model.update({"turned": Conv1D(16, 16), "line": nn.Conv1d(4, 6, 3)})
    model.update({"image": nn.Conv2d(4, 6, 3), "point": nn.Conv2d(4, 6, 1), "own": nn.Linear(4, 4)})
    if seed % 2:
        convert(model, "rowwise", include=["linear", "turned"])
    model = adapted(model, ["table", "linear", "turned", "line", "image"], use_rslora=seed > 3)
    options = {"lora_bias": True, "init_lora_weights": False, "modules_to_save": ["own"]}
    targets = ["linear", "image", "point"]
    model.add_adapter("second", peft.LoraConfig(r=1 + seed, target_modules=targets, **options))
    model.base_model.model["own"].modules_to_save["second"].weight.data += 1
    model.base_model.set_adapter([["default"], ["second"], ["default", "second"]][seed % 3])
    assert_merges_as_peft(model)


@pytest.mark.parametrize("recipe", [None, "rowwise"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_adapted_experts_merge_a_matrix_at_a_time(family, recipe):
    model = mixture(family, num_hidden_layers=1)
    if recipe:
        convert(model, recipe)
    router = "mlp.gate.weight" if family == "qwen3_moe" else "mlp.router.weight"
    targets = ["experts.gate_up_proj", "experts.down_proj", router]
    assert_merges_as_peft(model := adapted(model, ["q_proj"], target_parameters=targets))

    def one_expert(contents):
        entry = adapters.merged(model, contents).entries["model.layers.0.mlp.experts.gate_up_proj"]
        return largest_allocation(lambda: (entry.master if recipe else entry.part)(3))

    assert saving.with_contents(model, one_expert) == 80 * 48 * 4


def test_experts_merge_the_way_round_that_peft_built_their_adapter():
    """PEFT 0.18 takes every stack for `[experts, in, out]`, as later ones do with this flag."""
    experts = (model := mixture(num_hidden_layers=1)).model.layers[0].mlp.experts
    experts.is_transposed = True
    model = adapted(model, ["q_proj"], target_parameters=["experts.down_proj"])
    experts.is_transposed = False
    assert_merges_as_peft(model)


@pytest.mark.parametrize("base", ["rowwise", "nvfp4", "frozen mxfp8"])
@pytest.mark.filterwarnings("ignore:adapter 'default' leaves")
def test_an_adapted_mixture_streams_and_exports_in_its_scheme(base, tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "moe_intermediate_size": 32}
    convert(model := mixture(**sizes), base.split()[-1])
    model = frozen(model, mixture(**sizes), tmp_path) if "frozen" in base else model
    model = adapted(model, "all-linear")
    streamed = dict(checkpoint.iter_weights(model))
    assert "model.layers.0.mlp.experts.4.down_proj.weight_scale" in streamed
    checkpoint.export(model.merge_and_unload(), tmp_path / "merged")
    written = load_file(tmp_path / "merged" / "model.safetensors")
    assert_same_state(dict(sorted(streamed.items())), dict(sorted(written.items())))


@pytest.mark.parametrize(
    ("targets", "exclude"),
    [(["q_proj", "v_proj"], None), ("all-linear", None), ("all-linear", "*.experts")],
)
@pytest.mark.filterwarnings("ignore:adapter 'default' leaves")
def test_lora_on_a_frozen_mixture_trains_merges_and_exports(targets, exclude, tmp_path):
    convert(source := mixture(num_hidden_layers=1), "rowwise", exclude=exclude)
    base = frozen(source, mixture(num_hidden_layers=1), tmp_path)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=targets))
    assert any("experts.lora_A" in key for key in model.state_dict()) == bool(exclude)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(tokens(), labels=tokens()).loss)
        losses[-1].backward()
        optimizer.step()
    loss = model(tokens(), labels=tokens()).loss
    checkpoint.export(model, tmp_path / "live", format="bf16")
    checkpoint.export(model.merge_and_unload(), tmp_path / "merged", format="bf16")
    live, merged = (type(source).from_pretrained(tmp_path / out) for out in ("live", "merged"))
    assert_same_state(live.state_dict(), merged.state_dict())
    assert abs(live(tokens(), labels=tokens()).loss - loss) < 0.2 * (losses[0] - loss)


@pytest.mark.filterwarnings("ignore:Model (has|with) `tie_word_embeddings", "ignore:.*not tied")
@pytest.mark.parametrize("include", [None, "lm_head"])
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_a_tied_weight_changes_only_its_own_side(target, include, tmp_path):
    model = trained_llama("rowwise", include=include)
    expected = dict.fromkeys(["lm_head", "embed_tokens"], model.lm_head.weight.detach().clone())
    layer = dict(adapted(model, [target]).named_modules())
    layer = next(module for name, module in layer.items() if name.endswith(target))
    expected[target] = expected[target] + layer.get_delta_weight("default")
    checkpoint.export(model, tmp_path / "out", format="bf16")
    served = type(model).from_pretrained(tmp_path / "out")
    assert_same_bits(served.lm_head.weight, expected["lm_head"].bfloat16())
    assert_same_bits(served.model.embed_tokens.weight, expected["embed_tokens"].bfloat16())


def test_merged_disabled_and_absent_adapters_add_nothing():
    plain = snapshot(base := llama())
    assert saving.with_contents(base, lambda whole: adapters.merged(base, whole) is whole)
    model = adapted(base, ["q_proj"], modules_to_save=["model.norm"])
    base.model.norm.modules_to_save["default"].weight.data += 1
    with model.disable_adapter():
        assert_same_state(read(model), plain)
    expected = read(model)
    assert_same_state(
        read(nn.ModuleDict({"net": base})), {f"net.{k}": v for k, v in expected.items()}
    )
    model.merge_adapter()
    assert_same_state(read(model), expected)
    with model.disable_adapter(), pytest.raises(ValueError, match="call unmerge_adapter"):
        read(model)


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(use_dora=True), r"q_proj' has a DoraLinearVariant.*merge_and_unload"),
        (peft.LoraConfig(lora_bias=True), "no bias of its own"),
        (peft.LoraConfig(trainable_token_indices=[1]), "TrainableTokensWrapper.*merge_and_unload"),
        (peft.IA3Config(), r"peft\.tuners\.ia3.*merge_and_unload"),
        (peft.AdaLoraConfig(total_step=2), "SVDLinear.*merge_and_unload"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "learned prompts"),
    ],
)
def test_other_kinds_of_adapter_are_refused(config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        checkpoint.export(peft.get_peft_model(llama(), config), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@on_ranks(2)
def test_a_sharded_model_exports_what_one_process_does(tmp_path):
    from torch.distributed.fsdp import fully_shard

    convert(model := mixture(num_hidden_layers=1), "rowwise")
    model = adapted(model, ["q_proj"], target_parameters=["experts.down_proj"])
    if dist.get_rank() == 0:
        checkpoint.export(model, tmp_path / "single", format="bf16")
    fully_shard(model.base_model.model.model.layers[0], mesh=mesh())
    checkpoint.export(fully_shard(model, mesh=mesh()), tmp_path / "sharded", format="bf16")
    files = (tmp_path / out / "model.safetensors" for out in ("single", "sharded"))
    assert len({file.read_bytes() for file in files}) == 1
