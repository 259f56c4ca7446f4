"""`iter_weights` of a live model, through vLLM's reload in place."""

import pytest
import torch

from serving_tests.vllm_loader import checks
from serving_tests.vllm_loader.server import Server
from serving_tests.vllm_loader.trainer import RECIPES, Case, Trainer

CASES = [
    *(Case("llama", recipe) for recipe in RECIPES),
    *(Case("qwen3_moe", recipe) for recipe in RECIPES if recipe != "delayed"),
    Case("qwen3_moe", "delayed", served_as="current"),
    *(Case(model, "blockwise", "deepseek") for model in ("llama", "qwen3_moe", "deepseek_v3")),
    Case("mixtral", "rowwise"),
    Case("mixtral", "rowwise", "bf16"),
    Case("llava", "rowwise"),
    Case("qwen3_5", "nvfp4"),
]


def assert_same_bits(server, other):
    got, wanted = server.model.state_dict(), other.model.state_dict()
    assert got.keys() == wanted.keys()
    for key in got:
        pair = (state[key][..., None].contiguous().view(torch.uint8) for state in (got, wanted))
        assert torch.equal(*pair), f"differs from a fresh load: {key}"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_reload_after_a_step_equals_a_fresh_load(case, tmp_path):
    trainer = Trainer(case, tmp_path)
    server = Server(trainer.export("before"))
    trainer.step()
    with pytest.raises(AssertionError, match="wrong weights"):
        checks.weights(server, trainer)
    server.reload(trainer.weights())
    checks.everything(server, trainer)
    assert_same_bits(server, Server(trainer.export("after")))


def test_vllm_cannot_reload_experts_with_static_fp8_input_scales(tmp_path):
    """It compares them with parameters that are still on the meta device."""
    trainer = Trainer(Case("qwen3_moe", "delayed"), tmp_path)
    server = Server(trainer.export())
    with pytest.raises(RuntimeError, match="cannot be called on meta tensors"):
        server.reload(trainer.weights())


def test_a_layer_that_is_not_sent_fails_the_comparison(tmp_path):
    trainer = Trainer(Case("llama", "rowwise"), tmp_path)
    server = Server(trainer.export("before"))
    trainer.step()
    server.reload(pair for pair in trainer.weights() if "1.mlp.down_proj" not in pair[0])
    with pytest.raises(AssertionError, match=r"fresh load: model.layers.1.mlp.down_proj"):
        assert_same_bits(server, Server(trainer.export("after")))
