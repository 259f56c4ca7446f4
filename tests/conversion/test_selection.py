"""Which layers `convert` takes, and what its report says."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from fp8train import Fp8Linear, convert
from fp8train.recipes import DelayedScaling


def tree(**children):
    return nn.ModuleDict(children)


def block():
    attention = tree(q_proj=nn.Linear(16, 16), k_proj=nn.Linear(16, 8))
    return tree(attn=attention, mlp=tree(up=nn.Linear(16, 64), down=nn.Linear(64, 16)))


def model():
    return tree(layers=nn.ModuleList([block(), block()]), lm_head=nn.Linear(16, 100))


NAMES = [name for name, module in model().named_modules() if isinstance(module, nn.Linear)]


@pytest.mark.parametrize(
    "options, skipped",
    [
        ({}, ["lm_head"]),
        ({"include": "lm_head"}, []),
        ({"exclude": "*.k_proj"}, ["layers.0.attn.k_proj", "layers.1.attn.k_proj", "lm_head"]),
        ({"exclude": ["layers.1.mlp"]}, ["layers.1.mlp.up", "layers.1.mlp.down", "lm_head"]),
        ({"exclude": iter(["layers.[0].mlp.u?"])}, ["layers.0.mlp.up", "lm_head"]),
        ({"min_features": 16, "include": "layers.0"}, ["layers.1.attn.k_proj", "lm_head"]),
        ({"include": "*", "exclude": "layers.0.mlp.up"}, ["layers.0.mlp.up"]),
        (
            {"include": "*.up", "exclude": "*.mlp"},
            ["layers.0.mlp.down", "layers.1.mlp.down", "lm_head"],
        ),
    ],
)
def test_patterns(options, skipped):
    assert list(convert(model(), **options).skipped) == skipped


@given(st.sets(st.sampled_from(NAMES), max_size=7), st.sets(st.sampled_from(NAMES)))
def test_the_report_and_the_model_agree_with_the_sets_asked_for(exclude, include):
    target = model()
    report = convert(target, include=include, exclude=exclude)
    expected = (set(NAMES) - exclude - {"lm_head"}) | include
    assert {n for n, m in target.named_modules() if isinstance(m, Fp8Linear)} == expected
    assert report.converted.keys() == expected and report.skipped.keys() == set(NAMES) - expected


def test_the_narrower_override_wins_in_either_order():
    overrides = {"layers.1.mlp.up": "mxfp8", "layers.1": "current"}
    for ordered in (overrides, dict(reversed(overrides.items()))):
        converted = convert(model(), overrides=ordered).converted
        assert [converted[f"layers.{name}"] for name in ("0.mlp.up", "1.mlp.up", "1.mlp.down")] == [
            "delayed",
            "mxfp8",
            "current",
        ]


def test_an_override_of_a_skipped_layer_is_not_ignored_in_silence():
    report = convert(model(), overrides={"lm_head": "current"})
    assert "overrides matches 1 skipped layer, such as 'lm_head'; only include" in str(report)


def test_a_pattern_that_lacks_its_prefix_gets_a_hint():
    with pytest.raises(ValueError, match=r"'q_proj' matches no.* did you mean '\*\.q_proj'\?"):
        convert(model(), exclude="q_proj")


def test_names_ignore_compile_and_checkpoint_wrappers():
    target = model()
    target.layers[0] = checkpoint_wrapper(target.layers[0])
    report = convert(torch.compile(target), exclude="layers.0.mlp.up")
    assert [*report.skipped] == ["layers.0.mlp.up", "lm_head"]
    assert {*report.converted, *report.skipped} == set(NAMES)


@pytest.mark.parametrize(
    "children, heads",
    [
        ({"classifier": nn.Linear(8, 3)}, ["classifier"]),
        ({"value_head": nn.Linear(8, 1)}, ["value_head"]),
        ({"fc": nn.Linear(8, 3)}, ["fc"]),
        ({"embed": nn.Embedding(50, 8), "last": nn.Linear(8, 50)}, ["last"]),
        ({"embed": nn.Embedding(50, 8), "last": nn.Linear(8, 8)}, []),
        ({"blocks": nn.ModuleList([tree(out=nn.Linear(8, 8))])}, []),
        ({"multi_head": tree(query=nn.Linear(8, 8))}, []),
    ],
)
def test_heads(children, heads):
    report = convert(tree(body=nn.Linear(8, 8), **children))
    assert report.skipped == dict.fromkeys(heads, "output head")


def test_routers_are_skipped_and_experts_count_by_the_tokens_that_they_see():
    experts = nn.ModuleList(tree(gate=nn.Linear(8, 32)) for _ in range(4))
    moe = tree(gate=nn.Linear(8, 4), experts=experts)
    moe.top_k = 2
    report = convert(tree(moe=moe, router=tree(layer=nn.Linear(8, 4)), gate=nn.Linear(8, 8)))
    assert report.skipped == dict.fromkeys(
        ["moe.gate", "router.layer"], "mixture-of-experts router"
    )
    assert report.fp8_share == pytest.approx((2 * 256 + 64) / (2 * 256 + 64 + 2 * 32))


def test_what_cannot_be_converted_is_reported_even_if_included():
    class Masked(nn.Linear):
        pass

    target = tree(
        plain=nn.Linear(8, 8),
        masked=Masked(8, 8),
        lazy=nn.LazyLinear(8),
        wide=nn.Linear(8, 8, dtype=torch.float64),
        patched=nn.Linear(8, 8),
        packed=nn.Linear(8, 8),
        attention=type("Own", (nn.MultiheadAttention,), {})(8, 2),
        loose=nn.MultiheadAttention(8, 2).out_proj,
        conv=nn.Conv2d(8, 8, 3),
        gru=nn.GRUCell(8, 8),
    )
    target.patched.forward = lambda x: x
    target.packed.weight = nn.Parameter(TwoTensor(torch.ones(8, 8), torch.ones(8, 8)))
    assert convert(target, include="*").skipped == {
        "masked": "Masked is a subclass of nn.Linear",
        "lazy": "LazyLinear is a subclass of nn.Linear",
        "wide": "its parameters are torch.float64",
        "patched": "its forward was replaced",
        "packed": "its parameters are of type TwoTensor",
        "attention.out_proj": "Own is a subclass of nn.MultiheadAttention",
        "attention.in_proj_weight": "Own is a subclass of nn.MultiheadAttention",
        "loose": "NonDynamicallyQuantizableLinear is a subclass of nn.Linear",
        "conv": "a convolution",
        "gru.weight_ih": "a recurrent layer",
        "gru.weight_hh": "a recurrent layer",
    }


def test_the_share_of_work_agrees_with_torchs_flop_counter():
    target = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 24), nn.Linear(24, 8))
    flops = []
    for layer in target:
        with FlopCounterMode(display=False) as counter:
            layer(torch.randn(5, layer.in_features, requires_grad=True)).sum().backward()
        flops.append(counter.get_total_flops())
    two_of_three = DelayedScaling(high_precision="grad_weight")
    report = convert(target, exclude="2", overrides={"1": two_of_three})
    assert report.fp8_share == pytest.approx((flops[0] + flops[1] * 2 / 3) / sum(flops))


def test_the_printed_report():
    assert str(convert(model(), overrides={"layers.1.mlp.up": "rowwise"})).splitlines() == [
        "fp8train: 8 of 9 linear layers converted, 75.2% of the weights' matmul work",
        "  layers.*.attn.q_proj (2)   16 -> 16  delayed",
        "  layers.*.attn.k_proj (2)    16 -> 8  delayed",
        "  layers.0.mlp.up            16 -> 64  delayed",
        "  layers.*.mlp.down (2)      64 -> 16  delayed",
        "  layers.1.mlp.up            16 -> 64  rowwise",
        "  lm_head                   16 -> 100  skipped: output head",
        "Weights, gradients and optimizer state take 0.1 MB with torch's AdamW, and 0.1 MB with "
        "fp8train.optim.Fp8AdamW.",
        "Quantized weights kept for backward take 0.1 MB; the recipe field recompute_weight=True "
        "frees them, as FSDP does by default.",
        "Layers fed the same tensor cast and save it once: 2 groups.",
    ]


def test_saved_weights_and_estimates_of_a_large_model():
    with torch.device("meta"):
        target = tree(wide=nn.Linear(4096, 14336), narrow=nn.Linear(64, 64))
    text = str(convert(target, tokens=16384))
    wide, narrow = text.splitlines()[1:3]
    assert "estimated" in wide and "slower" not in wide and "(slower than bf16)" in narrow
    assert "take 58.7 MB" in text and "estimates, not measurements" in text
    assert "kept for backward" not in str(convert(target, DelayedScaling(recompute_weight=True)))


def test_the_report_says_how_fsdp_would_gather():
    overrides = {"*.mlp": {"name": "mxfp8", "fp8_all_gather": True}}
    notes = convert(model(), DelayedScaling(fp8_all_gather=True), overrides=overrides).notes
    assert [note for note in notes if note.startswith("FSDP")] == [
        "FSDP will gather 4 weights in FP8, from attach() on, if their shards allow.",
        "FSDP gathers 4 weights in high precision: mxfp8 quantizes the weight differently for "
        "forward and backward.",
    ]
