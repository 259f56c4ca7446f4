"""Converting transformers' mixtures of experts: every family, whole models, and the report."""

import copy
import importlib
import inspect
import json
import pickle
import re
import types
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from accelerate import cpu_offload

from fp8train import convert, fp8_state_dict, load_fp8_state_dict, revert
from fp8train.callback.state import capture, restore
from fp8train.conversion import estimate
from fp8train.modules.base import fp8_weights
from fp8train.recipes.base import GEMMS
from tests.experts_support import EXPERTS, HIDDEN, WIDTH, experts_of, mixture, results, routed
from tests.support import assert_close, assert_same_bits, assert_same_state, relative_error

pytestmark = pytest.mark.slow

FAMILIES = ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3"]
TOKENS = torch.randint(3, 96, (4, 16), generator=torch.Generator().manual_seed(0))
FIRST, SECOND = "model.layers.0.mlp.experts", "model.layers.1.mlp.experts"


def loss(model, tokens=TOKENS):
    return model(tokens, labels=tokens, use_cache=False).loss


def gradients(model):
    model.zero_grad()
    loss(model).backward()
    return {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


def train(model, steps, optimizer):
    for _ in range(steps):
        optimizer.zero_grad()
        (last := loss(model)).backward()
        optimizer.step()
    return last.item()


def decorated_classes():
    for file in sorted(Path(hf.__file__).parent.glob("models/*/modeling_*.py")):
        pattern = r"^@use_experts_implementation.*\nclass (\w+)"
        for name in re.findall(pattern, file.read_text("utf-8"), re.MULTILINE):
            module = f"transformers.models.{file.parent.name}.{file.stem}"
            yield getattr(importlib.import_module(module), name)


class AnyConfig:
    """Small values for whatever a family's experts ask of their config."""

    _experts_implementation = "eager"
    moe_latent_size = None

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        kinds = {"limits": [1.0], "eps": 1e-3, "_act": "silu", "experts": EXPERTS}
        kinds |= {"intermediate|ffn": WIDTH, "hidden": HIDDEN}
        return next((value for key, value in kinds.items() if re.search(key, name)), 1.5)


def test_every_family_with_the_interface_equals_its_own_loop():
    data, seen = routed(20), 0
    for cls in decorated_classes():
        layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(cls).parameters else {}
        module, seen = cls(AnyConfig(), **layer), seen + 1
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter, std=0.15)
        expected = results(module, *data)
        convert(module, {"high_precision": GEMMS})
        got = results(module, *data)
        assert all(relative_error(got[name], expected[name]) < 1e-5 for name in got), cls
        assert len(convert(module, "rowwise").converted) == 2
        assert 0.01 < relative_error(module(*data[:3]), expected["output"]) < 0.1, cls
    assert seen > 40


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_model_converts_saves_as_it_was_and_reverts(family, tmp_path):
    plain, model = mixture(family), mixture(family)
    parameters, types_before = list(model.parameters()), [type(one) for one in model.modules()]
    report = convert(model, {"high_precision": GEMMS})
    assert {f"{FIRST}.gate_up_proj", f"{FIRST}.down_proj"} < report.converted.keys()
    assert set(report.skipped.values()) == {"mixture-of-experts router", "output head"}
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    got, expected = gradients(model), gradients(plain)
    assert all(relative_error(got[name], expected[name]) < 1e-4 for name in expected)

    convert(model, "blockwise")
    assert 1e-6 < abs(loss(model) / loss(plain) - 1) < 1e-2
    assert model.generate(TOKENS[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 18)
    for name, one in (("plain", plain), ("fp8", model)):
        one.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "fp8" / file).read_bytes() == (tmp_path / "plain" / file).read_bytes()

    revert(model)
    assert [type(one) for one in model.modules()] == types_before
    assert vars(model.get_submodule(FIRST)).keys() == vars(plain.get_submodule(FIRST)).keys()
    assert_same_bits(loss(model), loss(plain))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_it_learns_as_the_baseline_does_and_resumes_exactly(family):
    plain, model, resumed = (mixture(family) for _ in range(3))
    convert(model), convert(resumed)
    optimizers = [torch.optim.AdamW(m.parameters(), lr=3e-3) for m in (plain, model, resumed)]
    train(model, 12, optimizers[1])
    resumed.load_state_dict(model.state_dict())
    optimizers[2].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))
    load_fp8_state_dict(resumed, fp8_state_dict(model))
    resumed.gradient_checkpointing_enable()
    last = train(model, 3, optimizers[1])
    assert last == train(resumed, 3, optimizers[2]) < 3.6
    assert last == pytest.approx(train(plain, 15, optimizers[0]), rel=0.02)
    assert_same_state(resumed.state_dict(), model.state_dict())
    assert_same_state(fp8_state_dict(resumed), fp8_state_dict(model))


def test_scale_state_without_experts_loads():
    old, new = mixture(), mixture()
    convert(old, exclude="*.experts"), convert(new)
    for model in (old, new):
        train(model, 1, torch.optim.SGD(model.parameters(), lr=0.1))
    saved = fp8_state_dict(old)
    assert f"experts such as '{FIRST}.gate_up_proj'" in restore(new, capture(old))
    assert load_fp8_state_dict(new, saved) == []
    state = fp8_state_dict(new)
    assert_same_state({key: state.pop(key) for key in saved}, saved)
    assert state and not any(value.any() for value in state.values())


@pytest.mark.parametrize(
    "pattern", [SECOND, f"{SECOND}.down_proj", "*.1.mlp", "*.1.*.gate_up_proj"]
)
def test_a_pattern_takes_one_layers_experts_whole(pattern):
    model, data = mixture(), routed()[:3]
    before = [model.get_submodule(name)(*data) for name in (FIRST, SECOND)]
    report = convert(model, exclude=pattern)
    assert [name for name, why in report.skipped.items() if why == "excluded"] == [
        f"{SECOND}.gate_up_proj",
        f"{SECOND}.down_proj",
    ]
    after = [model.get_submodule(name)(*data) for name in (FIRST, SECOND)]
    assert list(map(torch.equal, before, after)) == [False, True]
    recipes = convert(model, overrides={pattern: "mxfp8"}).converted
    assert [recipes[f"{name}.down_proj"] for name in (FIRST, SECOND)] == ["delayed", "mxfp8"]


@pytest.mark.parametrize(
    ("options", "recipe", "overruled"),
    [
        ({"include": "*.down_proj", "exclude": "*.gate_up_proj"}, None, "down_proj"),
        ({"exclude": "*", "include": ["*.q_proj", "*.down_proj"]}, None, "down_proj"),
        (
            {"overrides": {"*.down_proj": "mxfp8", "*.0.*.gate_up_proj": "rowwise"}},
            "rowwise",
            "down_proj",
        ),
        ({"overrides": {"*.down_proj": "mxfp8"}}, "mxfp8", "gate_up_proj"),
        (
            {"overrides": {"*.gate_up_proj": "rowwise", "*.down_proj": "mxfp8"}},
            "mxfp8",
            "gate_up_proj",
        ),
    ],
)
def test_the_report_says_when_one_weight_decides_for_the_other(options, recipe, overruled):
    report = convert(mixture(), **options)
    assert {report.converted.get(f"{FIRST}.{n}") for n in ("gate_up_proj", "down_proj")} == {recipe}
    assert f"2 weights, such as '{FIRST}.{overruled}', followed the other" in str(report)
    assert "followed" not in str(convert(mixture(), overrides={"*.experts": "mxfp8"}))


def test_a_decorated_class_with_other_names_or_another_registry_is_reported():
    from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

    def experts(names, **options):
        class Experts(torch.nn.Module):
            def __init__(self, config):
                super().__init__()
                for name in names:
                    self.register_parameter(name, torch.nn.Parameter(torch.ones(2, 4, 4)))

        return use_experts_implementation(**options)(Experts)(AnyConfig())

    own = type("Own", (ExpertsInterface,), {"_global_mapping": {}})()
    others = experts(["w1"]), experts(["gate_up_proj", "down_proj"], experts_interface=own)
    report = convert(torch.nn.Sequential(*others, torch.nn.Linear(4, 4)))
    assert list(report.skipped) == ["0.w1", "1.gate_up_proj", "1.down_proj"]


def test_the_models_config_stays_shared_and_its_implementation_does_not_undo_fp8():
    model = mixture()
    convert(model)
    expected, experts = loss(model), model.get_submodule(FIRST)
    model.config.note, experts.config.reply = "later", "seen"
    assert model.config.reply == "seen"
    model.set_experts_implementation("eager")
    assert experts.config.note == "later" and "fp8train" not in json.dumps(model.config.to_dict())
    for other in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits(loss(other), expected)


def test_a_forward_that_may_bypass_the_interface_is_left_and_reported():
    model = mixture()
    first, second = model.get_submodule(FIRST), model.get_submodule(SECOND)
    first.forward = types.MethodType(lambda self, x, ids, weights: x, first)
    second.__class__ = type("Mine", (type(second),), {"forward": lambda self, x, ids, weights: x})
    skipped = convert(model).skipped
    assert skipped[f"{FIRST}.down_proj"] == "its forward was replaced"
    assert skipped[f"{SECOND}.down_proj"] == "Mine is a subclass of Qwen3MoeExperts"


def test_a_family_without_the_interface_is_reported():
    config = hf.Llama4TextConfig(num_hidden_layers=1)
    with torch.device("meta"):
        skipped = convert(hf.Llama4ForCausalLM(config)).skipped
    reason = skipped["model.layers.0.feed_forward.experts.down_proj"]
    assert reason == "fused expert weights, without transformers' experts interface"


def test_offloaded_experts_run_in_fp8():
    model, offloaded = mixture(), cpu_offload(mixture(), torch.device("cpu"))
    convert(model), convert(offloaded)
    with torch.no_grad():
        assert_same_bits(loss(offloaded), loss(model))


@pytest.mark.parametrize("converted_first", [False, True])
def test_lora_on_the_stacked_weights_trains_through_fp8(converted_first):
    def adapted(model):
        torch.manual_seed(1)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(target_modules=[], target_parameters=targets)
        return peft.get_peft_model(model, config)

    recipe, model = {"name": "rowwise", "cache_weight": True}, mixture()
    if converted_first:
        convert(model, recipe)
    model = adapted(model)
    adapter = f"base_model.model.{FIRST}.lora_A.default"
    assert [n for n in convert(adapted(mixture()), include=adapter).converted if "lora" in n] == [
        adapter
    ]
    assert not any(
        "experts" in n for n in convert(adapted(mixture()), exclude="*.experts.down_proj").converted
    )
    assert sum("experts" in name for name in convert(model, recipe).converted) == 4
    got, expected = gradients(model), gradients(adapted(mixture()))
    names = [name for name in expected if "lora_B" in name]
    ours, theirs = (torch.cat([grads[n].flatten() for n in names]) for grads in (got, expected))
    assert len(names) == 4 and 0.01 < relative_error(ours, theirs) < 0.25


def test_a_whole_model_compiles_to_one_graph():
    torch.compiler.reset()
    eager, model = mixture(num_hidden_layers=1), mixture(num_hidden_layers=1)
    convert(eager), convert(model)
    model.compile(fullgraph=True, backend="aot_eager")
    got, expected = gradients(model), gradients(eager)
    for name in expected:
        assert_close(got[name], expected[name], "delayed")


QWEN3_30B = hf.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)


@pytest.mark.parametrize(
    ("config", "attention", "experts"),
    [
        (QWEN3_30B, 2 * 2048 * (4096 + 512), 8 * 3 * 2048 * 768),
        (hf.MixtralConfig(), 2 * 4096 * (4096 + 1024), 2 * 3 * 4096 * 14336),
    ],
)
def test_all_but_the_head_and_the_routers_is_counted_as_fp8(config, attention, experts):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    layers, head = config.num_hidden_layers, config.vocab_size * config.hidden_size
    routers = layers * model.get_submodule(FIRST).num_experts * config.hidden_size
    quantized = layers * (attention + experts)
    assert convert(model).fp8_share == pytest.approx(quantized / (quantized + head + routers))
    assert convert(model, include="lm_head").fp8_share > 0.99


def test_the_estimate_counts_padding_and_the_casts_of_all_experts():
    with torch.device("meta"):
        module = experts_of("swiglu", experts=128, hidden_size=2048, intermediate_size=768)
    convert(module)
    weight, gpu = fp8_weights(module)["gate_up_proj"], estimate.rates_of(None)
    # 1,024 rows for each expert, 1,088 with padding. Casts move 4 bytes per element.
    size, bandwidth = 128 * 1536 * 2048, 0.9 * 3.35e12
    plain = 6 * 1024 * size / (0.8 * 989e12) + 4 * 128 * 1024 * 2048 / bandwidth  # and a gather
    gemms = 6 * 1088 * size / (2 * 0.61 * 989e12)
    casts = 4 * (size + 128 * 1088 * (1536 + 2048)) / bandwidth
    assert estimate.speedup(weight, 16384, gpu, 8 / 128) == pytest.approx(plain / (gemms + casts))
    assert "(slower than bf16)" in str(convert(module, tokens=4096))
