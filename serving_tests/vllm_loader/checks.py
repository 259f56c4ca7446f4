"""Compares what vLLM holds and computes with the trainer's master weights, through the oracle."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from serving_tests.models import distance
from serving_tests.vllm_loader import oracle
from serving_tests.vllm_loader.server import stored_parameters
from serving_tests.vllm_loader.stand_ins import dequantize

# Results are rounded to bf16, as are the operands in vLLM's emulation. Leaving an FP8 input
# unrounded would make a difference of about 2.7%.
OUTPUT_TOLERANCE = 0.006
HEADROOM = 2  # the recipes' default margin

RENAMED = {
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.": "",
    r"^vision_tower\.vision_model\.": "model.vision_tower.",
    r"^multi_modal_projector\.": "model.multi_modal_projector.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.routed_experts\.w13_weight$": ".gate_up_proj",
    r"\.routed_experts\.w2_weight$": ".down_proj",
}
JOINED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}


def sources(name):
    """The keys in transformers of the tensors that make up a parameter of vLLM, in order."""
    for pattern, new in RENAMED.items():
        name = re.sub(pattern, new, name)
    *parent, layer, leaf = name.split(".")
    return [".".join([*parent, member, leaf]) for member in JOINED.get(layer, [layer])]


@dataclasses.dataclass
class Matrix:
    """One weight as vLLM will multiply by it."""

    keys: list[str]
    expert: int | None
    values: torch.Tensor
    limit: torch.Tensor | None  # the largest input that a static scale holds

    def expected(self, trainer):
        masters = [trainer.model.get_parameter(key).detach() for key in self.keys]
        if self.expert is not None:
            masters = [stack[self.expert] for stack in masters]
        amax, recipes = torch.cat(masters).abs().max().float(), map(trainer.recipe, self.keys)
        return torch.cat([oracle.weight(*p, amax) for p in zip(masters, recipes, strict=True)])

    def input(self, trainer):
        """Tokens of different sizes, up to the largest that training saw."""
        x = torch.randn(24, self.values.shape[1]) * torch.empty(24, 1).uniform_(0.3, 1)
        x *= trainer.input_amax.get(self.keys[0], 1) / x.abs().max()
        return oracle.without_ties(x.bfloat16(), trainer.recipe(self.keys[0]), self.limit)

    def product(self, trainer, x):
        x = oracle.served_input(x, trainer.recipe(self.keys[0]), self.limit)
        return x @ self.expected(trainer).T


def _expert_layers(server):
    return ((n, m) for n, m in server.model.named_modules() if isinstance(m, RoutedExperts))


def _linear_layers(server):
    for name, module in server.model.named_modules():
        quantized_head = name.endswith("lm_head") and hasattr(module, "scheme")
        if quantized_head or (isinstance(module, LinearBase) and module.weight.dim() == 2):
            yield name, module


def _limit(scale, gain):
    return 448 * 6 / gain if gain is not None else None if scale is None else 448 * scale


def _dense(name, layer):
    def get(attribute):
        return getattr(layer, attribute, None)

    scales = get("weight_scale") if get("weight_scale_inv") is None else get("weight_scale_inv")
    data = layer.weight if layer.weight.is_contiguous() else layer.weight.T
    values = dequantize(data, scales, get("weight_block_size"), get("weight_global_scale"))
    limit = _limit(get("input_scale"), get("input_global_scale_inv"))
    return Matrix(sources(f"{name}.weight"), None, values, limit)


def _expert(name, layer, expert):
    kernel = layer.quant_method.moe_kernel.fused_experts
    config = kernel.quant_config
    for weight, limit in (
        ("w13_weight", _limit(config.a1_scale, config.a1_gscale)),
        ("w2_weight", _limit(config.a2_scale, config.a2_gscale)),
    ):
        values = kernel.matrix(getattr(layer, weight), expert, weight == "w2_weight")
        yield Matrix(sources(f"{name}.{weight}"), expert, values, limit)


def _matrices(server):
    for name, layer in _linear_layers(server):
        yield _dense(name, layer)
    for name, layer in _expert_layers(server):
        for expert in range(len(layer.w13_weight)):
            yield from _expert(name, layer, expert)


def precisions(server, trainer):
    """What was trained in high precision, such as a router, is held so; and nothing else is."""
    state = trainer.model.state_dict()
    for name, parameter in stored_parameters(server.model):
        for key in state.keys() & sources(name):
            recipe = trainer.recipe(key)
            wanted = {None: None, "nvfp4": torch.uint8}.get(recipe, torch.float8_e4m3fn)
            held = parameter.dtype if parameter.element_size() == 1 else None
            assert held == wanted, f"wrong precision: {name} is {parameter.dtype}, for {recipe}"


def weights(server, trainer):
    """Every tensor of the trainer is in the server, with the values that its recipe gives."""
    state, seen = trainer.model.state_dict(), set()
    for matrix in _matrices(server):
        same = torch.allclose(matrix.values, matrix.expected(trainer), rtol=1e-6, atol=0)
        assert same, f"wrong weights: {matrix.keys}, expert {matrix.expert}"
        seen.update(matrix.keys)
    for name, parameter in stored_parameters(server.model):
        if (keys := sources(name))[0] in state.keys() - seen:
            wanted = torch.cat([state[key] for key in keys]).to(parameter.dtype)
            assert torch.equal(parameter.flatten(), wanted.flatten()), f"wrong weights: {keys}"
            seen.update(keys)
    # LLaVA reads the tower before its last norm, so vLLM does not build that.
    assert not [key for key in state.keys() - seen if ".post_layernorm." not in key]


def input_scales(server, trainer):
    """Static scales cover the inputs that training saw, with the recipe's margin."""
    for matrix in _matrices(server):
        key = matrix.keys[0]
        static = trainer.recipe(key) in ("delayed", "nvfp4")
        assert (matrix.limit is not None) == static, f"wrong input scale: {key}"
        if static:
            # What enters the experts' second matrix is known here only in high precision.
            error = 0.25 if key.endswith("experts.down_proj") else 1e-6
            wanted = pytest.approx(HEADROOM * trainer.input_amax[key], rel=error)
            assert float(matrix.limit) == wanted, f"wrong input scale: {key}"


def outputs(server, trainer):
    """Each linear layer and each layer's experts compute what the oracle does."""
    torch.manual_seed(1)
    with server.running():
        for name, layer in _linear_layers(server):
            matrix = _dense(name, layer)
            x = matrix.input(trainer)
            got = layer.quant_method.apply(layer, x, None)
            error = distance(got, matrix.product(trainer, x))
            assert error < OUTPUT_TOLERANCE, f"wrong output: {name}"
        for name, layer in _expert_layers(server):
            experts = [tuple(_expert(name, layer, e)) for e in range(len(layer.w13_weight))]
            x, wanted = experts[0][0].input(trainer), 0
            shares, ids = torch.rand(len(x), len(experts)).topk(2)
            for expert, (first, second) in enumerate(experts):
                gate, up = first.product(trainer, x).chunk(2, -1)
                share = (shares * (ids == expert)).sum(1, keepdim=True)
                wanted += second.product(trainer, F.silu(gate) * up) * share
            got = layer.quant_method.apply(layer, x, shares, ids.int(), None, None)
            assert distance(got, wanted) < OUTPUT_TOLERANCE, f"wrong output: {name}"


def everything(server, trainer):
    for check in (precisions, weights, input_scales, outputs):
        check(server, trainer)
