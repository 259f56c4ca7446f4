"""Exports, in vLLM's loader."""

import pytest

from fp8train import checkpoint
from serving_tests.vllm_loader import checks
from serving_tests.vllm_loader.server import Server
from serving_tests.vllm_loader.trainer import RECIPES, Case, Trainer

NO_EXPERTS = {"options": {"exclude": "*.experts"}, "label": "bf16_experts"}
NO_TOWER = {"options": {"exclude": ["*.vision_tower", "*_projector"]}, "label": "bf16_tower"}
HEAD = {"options": {"include": "lm_head"}, "label": "head"}
SMALL_PAIR = ("*.in_proj_a", "*.in_proj_b")  # 16 rows each, so their blocks cannot be joined
MIX = {"*.0.self_attn": "blockwise", "*.1.self_attn": "mxfp8", "*.1.mlp": "nvfp4"}


def every_scheme(model):
    yield from (Case(model, recipe) for recipe in RECIPES)
    yield Case(model, "blockwise", "deepseek")
    yield Case(model, "rowwise", "bf16")
    yield Case(model, "delayed", options={"overrides": MIX}, label="mix")


CASES = [
    *every_scheme("llama"),
    Case("llama", "rowwise", **HEAD),
    Case("llama", "nvfp4", **HEAD),
    # vLLM has no head with block scales.
    Case("llama", "blockwise", plain=("lm_head",), **HEAD),
    Case("llama", "blockwise", "deepseek", plain=("lm_head",), **HEAD),
    Case(
        "llama",
        "rowwise",
        options={"exclude": "*.0.*.k_proj"},
        plain=("*.0.*.q_proj", "*.0.*.v_proj"),
        label="part_of_a_group",
    ),
    *every_scheme("qwen3_moe"),
    *every_scheme("mixtral"),
    Case("olmoe", "delayed"),
    Case("olmoe", "blockwise", "deepseek"),
    *(Case(model, "rowwise", **NO_EXPERTS) for model in ("qwen3_moe", "mixtral", "olmoe")),
    *(Case(model, "blockwise", "deepseek", **NO_EXPERTS) for model in ("qwen3_moe", "mixtral")),
    Case("llava", "delayed"),
    Case("llava", "rowwise", "bf16"),
    Case("llava", "rowwise", **HEAD),
    Case("llava", "rowwise", **NO_TOWER),
    Case("llava", "blockwise", "deepseek", **NO_TOWER),
    Case("llava", "rowwise", options={"overrides": MIX}, label="mix"),
    Case("qwen3_5", "nvfp4"),
    Case("qwen3_5", "delayed"),
    Case("qwen3_5", "blockwise", plain=SMALL_PAIR),
    Case("deepseek_v3", "blockwise", "deepseek"),
    Case("deepseek_v3", "blockwise"),
    Case("deepseek_v3", "rowwise"),
    Case("deepseek_v3", "nvfp4"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_vllm_holds_and_computes_what_was_trained(case, tmp_path):
    trainer = Trainer(case, tmp_path)
    checks.everything(Server(trainer.export()), trainer)


@pytest.mark.parametrize("case", [Case("llava", "rowwise"), Case("mixtral", "delayed")], ids=str)
def test_an_export_from_a_saved_file(case, tmp_path):
    trainer, file = Trainer(case, tmp_path), tmp_path / "last.fp8.safetensors"
    checkpoint.save(trainer.model, file)
    checkpoint.export(file, tmp_path / "served", base=tmp_path / "base")
    checks.everything(Server(tmp_path / "served"), trainer)
