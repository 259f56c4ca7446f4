"""Which recipes keep a token's log-probability free of later tokens and of its batch.

Batches have one shape throughout, so any difference comes from a scale, and "free" is exact.
"""

import copy

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fp8train
from fp8train import checkpoint
from tests.experts_support import mixture

PREFIX, OUTLIER = 6, 2
HISTORY, TOKENS, OTHERS = torch.randint(
    3, 96, (3, 3, 12), generator=torch.Generator().manual_seed(1)
)
MODES = {"train", "eval", "frozen"}
# The recipe, the modes that are free, and whether train mode gives eval mode's values.
CASES = {
    "rowwise": ("rowwise", MODES, True),
    "blockwise": ("blockwise", MODES, True),
    "mxfp8": ("mxfp8", MODES, True),
    "current": ("current", set(), True),
    "nvfp4, current": ({"name": "nvfp4", "global_scaling": "current"}, set(), True),
    "delayed, no guard": ({"guard": False}, {"train", "static"}, False),
    "nvfp4, no guard": ({"name": "nvfp4", "guard": False}, {"train", "static"}, False),
    "delayed": ("delayed", {"static"}, False),
    "nvfp4": ("nvfp4", {"static"}, False),
}


def plain(family):
    """A token that no history has seen gives the MLP's or the experts' input a large channel."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 160, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    model = LlamaForCausalLM(config) if family == "dense" else mixture(num_hidden_layers=1)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[OUTLIER, 0] = 0.02
        block = model.model.layers[0]
        block.self_attn.o_proj.weight[0] = 0
        block.post_attention_layernorm.weight[0] = 30
    return model


def trained(family, recipe):
    """Of a mixture only the experts are converted, so that they alone can be the cause."""
    model = plain(family)
    fp8train.convert(model, recipe, exclude="*self_attn*" if family == "mixture" else ())
    model(HISTORY, labels=HISTORY).loss.backward()
    fp8train.update_scales(model)
    return model


@torch.no_grad()
def log_probabilities(model, tokens=TOKENS):
    return model(tokens).logits.log_softmax(-1)


def shifts(model, others):
    """The largest change at the start of the first sequence: by its end, and by the others."""
    later, batch = TOKENS.clone(), TOKENS.clone()
    later[0, PREFIX:], batch[1:] = others[0, PREFIX:], others[1:]
    before, *after = (log_probabilities(model, one)[0, :PREFIX] for one in (TOKENS, later, batch))
    return [float((one - before).abs().max()) for one in after]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", ["dense", "mixture"])
def test_which_modes_are_free(family, case, tmp_path):
    recipe, free, train_is_eval = CASES[case]
    model, path = trained(family, recipe), tmp_path / "model.safetensors"
    checkpoint.save(model, path)
    models = {"train": model, "eval": copy.deepcopy(model).eval()}
    for mode in ("frozen", "static") if "static" in free else ("frozen",):
        models[mode] = plain(family).eval()
        checkpoint.load(models[mode], path, frozen=True, static_inputs=mode == "static")
    others = OTHERS.index_fill(1, torch.tensor(range(PREFIX, 12, 2)), OUTLIER)
    for mode, one in models.items():
        found = shifts(one, others)
        assert found == [0, 0] if mode in free else min(found) > 1e-4, (mode, found)
    train, evaluated, frozen = (log_probabilities(models[m]) for m in ("train", "eval", "frozen"))
    assert torch.equal(evaluated, frozen)
    gap = float((train - evaluated).abs().max())
    assert gap == 0 if train_is_eval else gap > 1e-4, gap


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_train_mode_is_free_while_the_guard_rests(recipe):
    assert shifts(trained("dense", recipe), OTHERS) == [0, 0]
