"""Converting the models that people train: transformers, PEFT, accelerate and torch's own."""

import copy
import functools
import pickle
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from accelerate import cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D

from fp8train import Fp8Linear, convert, fp8_state_dict, revert
from fp8train.kernels import reference
from fp8train.recipes import resolve
from tests.support import RECIPES, assert_close, assert_same_bits, assert_same_state

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 96}
TOKENS = torch.randint(3, 96, (4, 16), generator=torch.Generator().manual_seed(0))


def llama(**options):
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=1, **options))


def bert():
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return hf.BertForMaskedLM(hf.BertConfig(**TEXT, **dropout))


def vit():
    return hf.ViTForImageClassification(
        hf.ViTConfig(**SIZES, image_size=16, patch_size=4, num_labels=32)
    )


def gpt2():
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=2, **dropout, **ends)
    )


def inputs_for(model):
    if model.main_input_name == "input_ids":
        return {"input_ids": TOKENS, "labels": TOKENS}
    pixels = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    return {"pixel_values": pixels, "labels": torch.tensor([0, 9, 20, 9])}


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def train(model, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(steps):
        loss = model(**inputs_for(model)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def through_lone_layers(model, recipes):
    """Route the named layers through `Fp8Linear`s that share nothing, without `convert`."""

    def forward(lone, layer, x):
        weight = layer.weight.t() if isinstance(layer, Conv1D) else layer.weight
        return functional_call(lone, {"weight": weight, "bias": layer.bias}, x)

    for name, recipe in recipes.items():
        layer, lone = model.get_submodule(name), Fp8Linear(1, 1)
        lone._configure(resolve(recipe), "auto", name)  # the name keys stochastic rounding
        layer.forward = functools.partial(forward, lone, layer)


def counting_gemms():
    return mock.patch.object(reference, "matmul", wraps=reference.matmul)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "build, layers, skipped",
    [
        (llama, 14, {"output head"}),
        (bert, 12, {"output head"}),
        (vit, 12, {"output head", "a convolution"}),
        (gpt2, 8, {"output head"}),
    ],
)
def test_every_converted_layer_runs_in_fp8_and_is_close(build, layers, skipped, recipe):
    model = build()
    plain, fp32 = copy.deepcopy(model), copy.deepcopy(model)
    report = convert(model, recipe)
    assert (len(report.converted), set(report.skipped.values())) == (layers, skipped)

    def check(layer, inputs, output):
        exact = (Conv1D if isinstance(layer, Conv1D) else nn.Linear).forward(layer, *inputs)
        assert_close(output, exact, recipe)

    for name in report.converted:
        model.get_submodule(name).register_forward_hook(check)
    with counting_gemms() as gemms:
        got = model(**inputs_for(model))
        got.loss.backward()
    assert gemms.call_count == 3 * layers
    through_lone_layers(plain, report.converted)
    expected = plain(**inputs_for(plain))
    expected.loss.backward()
    # Depth may amplify the layers' errors, so no bound holds for every model. Equality does.
    assert_same_bits(got.logits, expected.logits)
    assert_same_bits(gradient(model), gradient(plain))
    if build is not vit:  # whose class token sees the image through the layers alone
        expected = fp32(**inputs_for(fp32))
        expected.loss.backward()
        assert_close(got.logits, expected.logits, recipe)
        assert_close(gradient(model), gradient(fp32), recipe)


@pytest.mark.parametrize("build", [llama, bert, vit, gpt2])
def test_training_tracks_fp32_and_saves_a_plain_model(build, tmp_path):
    model = build()
    plain = copy.deepcopy(model)
    convert(model, fuse=True)
    losses, expected = train(model, 8), train(plain, 8)
    assert losses[0] - losses[-1] == pytest.approx(expected[0] - expected[-1], rel=0.1)
    model.save_pretrained(tmp_path)
    assert_same_state(type(plain).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("recipe", RECIPES)
def test_conv1d_equals_a_linear_layer_with_the_transposed_weight(recipe):
    conv, linear = Conv1D(24, 40), nn.Linear(40, 24)
    linear.load_state_dict({"weight": conv.weight.t(), "bias": conv.bias})
    results, x = [], torch.randn(9, 40)
    for layer in (conv, linear):
        convert(layer, recipe)
        own = x.clone().requires_grad_()
        out = layer(own)
        out.square().sum().backward()
        grad = layer.weight.grad
        results.append({"out": out, "x": own.grad, "w": grad.t() if layer is conv else grad})
    assert_same_state(*results)
    assert isinstance(conv, Conv1D) and isinstance(conv, Fp8Linear)
    assert convert(conv, recipe).converted == {"": recipe}
    assert_same_bits(pickle.loads(pickle.dumps(conv))(x), conv(x))
    revert(conv)
    assert type(conv) is Conv1D


@pytest.mark.parametrize("build", [llama, gpt2])
def test_generate_with_and_without_a_cache_leaves_the_scales_alone(build):
    model = build()
    convert(model, "rowwise")  # a token's scale is its own, so a cache changes nothing
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    with counting_gemms() as gemms:
        cached = model.eval().generate(TOKENS[:1], **options)
    assert gemms.call_count == 6 * sum(isinstance(m, Fp8Linear) for m in model.modules())
    assert torch.equal(cached, model.generate(TOKENS[:1], use_cache=False, **options))

    convert(model)
    train(model.train(), 1)
    state = fp8_state_dict(model)
    model.eval().generate(TOKENS[:1], **options)
    assert_same_state(fp8_state_dict(model), state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_gradient_checkpointing_changes_no_bit(reentrant):
    model, plain = llama(), llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for one in (model, plain):
        convert(one, fuse=True)
    assert train(model, 2) == train(plain, 2)
    assert_same_state(fp8_state_dict(model), fp8_state_dict(plain))


def test_llama_compiles_whole():
    torch.compiler.reset()
    model, eager = (llama(use_cache=False) for _ in range(2))
    for one in (model, eager):
        del one.model.layers[1]
        convert(one, fuse=True)
    model.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert train(model, 4) == pytest.approx(train(eager, 4), rel=1e-4)


def with_lora(model, targets="all-linear", **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("build, layers", [(llama, 14), (gpt2, 8)])
def test_lora_in_either_order(build, layers, fuse):
    base = build()
    options = {"fan_in_fan_out": build is gpt2}
    plain, after = (with_lora(copy.deepcopy(base), **options) for _ in range(2))
    report = convert(after, fuse=fuse)
    assert len(report.converted) == layers and all(".base_layer" in n for n in report.converted)
    assert set(report.skipped.values()) == {"adapter", "output head"}
    convert(base, fuse=fuse)
    before = with_lora(base, **options)

    through_lone_layers(plain, report.converted)
    for model in (plain, after, before):
        model(**inputs_for(model)).loss.backward()
    assert_same_bits(gradient(before), gradient(after))
    assert_same_bits(gradient(after), gradient(plain))
    assert train(before, 2) == train(after, 2)
    assert all(v > 0 for k, v in fp8_state_dict(before).items() if k.endswith("e4m3.gain"))


def test_lora_on_some_layers_keeps_the_fused_mlp_and_merges():
    model = llama()
    convert(model, fuse=True)
    model = with_lora(model, ["q_proj", "up_proj"])
    with mock.patch.object(reference, "cast", wraps=reference.cast) as cast:
        expected = model(TOKENS).logits
    assert sum(call.args[-1] is not None for call in cast.call_args_list) == 2
    merged = model.merge_and_unload()
    assert type(merged.model.layers[0].mlp.up_proj) is Fp8Linear
    assert_close(merged(TOKENS).logits, expected, "delayed")


def test_lora_merges_into_a_converted_conv1d_the_right_way_round():
    model = gpt2()
    plain = copy.deepcopy(model)
    convert(model)
    merged = [with_lora(m, fan_in_fan_out=True).merge_and_unload() for m in (model, plain)]
    assert_same_state(*(one.state_dict() for one in merged))


def test_patterns_and_default_skips_see_through_peft():
    model = with_lora(llama(), ["q_proj", "v_proj"], modules_to_save=["lm_head"])
    report = convert(model, include="*.q_proj", exclude="*.v_proj")
    prefix = "base_model.model.model.layers.0.self_attn."
    assert prefix + "q_proj.base_layer" in report.converted
    assert report.skipped[prefix + "q_proj.lora_A.default"] == "adapter"
    assert report.skipped[prefix + "v_proj.base_layer"] == "excluded"
    assert not any("lm_head" in name for name in report.converted)


@pytest.mark.parametrize("hook_first", [False, True])
def test_accelerate_hooks_in_either_order(hook_first):
    class Double(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    layer, x = nn.Linear(16, 16), torch.randn(4, 16)
    plain, fp8 = copy.deepcopy(layer), copy.deepcopy(layer)
    convert(fp8)
    steps = [lambda: add_hook_to_module(layer, Double()), lambda: convert(layer)]
    for apply in steps if hook_first else reversed(steps):
        apply()
    assert_same_bits(layer(x), 2 * fp8(x))
    revert(layer)
    assert_same_bits(layer(x), 2 * plain(x))
    remove_hook_from_module(layer)
    convert(layer)
    assert_same_bits(layer(x), fp8(x))


@pytest.mark.parametrize("offload_first", [False, True])
def test_a_model_that_accelerate_offloads(offload_first):
    model, resident = llama().eval(), llama().eval()
    convert(resident)
    steps = [lambda: cpu_offload(model, torch.device("cpu")), lambda: convert(model, fuse=True)]
    for apply in steps if offload_first else reversed(steps):
        apply()
    assert model.model.layers[0].mlp.down_proj.weight.is_meta
    with torch.no_grad():
        assert_same_bits(model(TOKENS).logits, resident(TOKENS).logits)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", ["train", "eval", "eval with padding"])
def test_transformer_encoder_never_takes_the_fast_path_around_fp8(mode):
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).train(mode == "train")
    plain = copy.deepcopy(model)
    report = convert(model)
    names = "self_attn.in_proj_weight", "self_attn.out_proj", "linear1", "linear2"
    assert list(report.converted) == [f"layers.{i}.{name}" for i in (0, 1) for name in names]
    assert report.fp8_share == 1
    padding = torch.arange(10) >= torch.tensor([[10], [6], [3]]) if "padding" in mode else None
    x = torch.randn(3, 10, 32)
    with torch.set_grad_enabled(mode == "train"), counting_gemms() as gemms:
        got, expected = (one(x, src_key_padding_mask=padding) for one in (model, plain))
    assert gemms.call_count == 8
    assert_close(got, expected, "delayed")
