"""Small experts modules of real transformers families, and an fp64 loop that says what they do."""

import importlib

import torch
from transformers import AutoConfig, AutoModelForCausalLM

HIDDEN, WIDTH, EXPERTS, CHOICES = 48, 40, 5, 2

_SHARED = {"vocab_size": 96, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
_SHARED |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
_SHARED |= {"num_experts_per_tok": CHOICES, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_LATENT |= {"v_head_dim": 16, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}


def config_of(family, experts=EXPERTS, **options):
    own = {
        "qwen3_moe": {"num_experts": experts, "moe_intermediate_size": WIDTH},
        "mixtral": {"num_local_experts": experts},
        "gpt_oss": {"num_local_experts": experts, "head_dim": 16},
        "deepseek_v3": {"n_routed_experts": experts, "moe_intermediate_size": WIDTH, **_LATENT},
    }
    return AutoConfig.for_model(family, **{**_SHARED, **own[family], **options})


def mixture(family="qwen3_moe", **options):
    """A whole causal language model, the same on every call."""
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config_of(family, **options))


class _Swish(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x * torch.sigmoid(x * (1 + self.weight))


def _custom(**flags):
    """A class of our own under transformers' decorator, for flags that few families set."""
    from transformers.integrations.moe import use_experts_implementation

    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, _Swish()
            self.up_proj = torch.nn.Parameter(torch.empty(EXPERTS, WIDTH, HIDDEN))
            self.down_proj = torch.nn.Parameter(torch.empty(EXPERTS, HIDDEN, WIDTH))

    return use_experts_implementation(**flags)(Experts)


class _Normed:
    def _apply_post_expert_norm(self, y, ids):
        return torch.nn.functional.rms_norm(y, (HIDDEN,), eps=1e-3) * self.gains[ids]


# Plain SwiGLU; another activation; transposed with biases and a gate of its own; no gate, with a
# parameter in the activation; a norm after each expert.
KINDS = ["swiglu", "geglu", "gpt_oss", "ungated", "normed"]


def experts_of(kind, **options):
    torch.manual_seed(0)
    if kind == "gpt_oss":
        cls = importlib.import_module("transformers.models.gpt_oss.modeling_gpt_oss").GptOssExperts
        module = cls(config_of("gpt_oss", **options))
    elif kind == "ungated":
        module = _custom(has_gate=False)(config_of("mixtral"))
    else:
        cls = importlib.import_module("transformers.models.mixtral.modeling_mixtral").MixtralExperts
        cls = type("Normed", (_Normed, cls), {}) if kind == "normed" else cls
        act = "gelu" if kind == "geglu" else "silu"
        module = cls(config_of("mixtral", hidden_act=act, **options))
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.15)
    if kind == "normed":
        module.has_post_expert_norm = True
        module.gains = torch.nn.Parameter(torch.rand(EXPERTS, HIDDEN) + 0.5)
    module.config._experts_implementation = "grouped_mm"
    return module


def routed(tokens=150, seed=0, experts=EXPERTS, hidden=HIDDEN, choices=CHOICES):
    """States, ids, routing weights and an output gradient. Expert 1 stays idle."""
    random = {"generator": torch.Generator().manual_seed(seed)}
    scores = torch.rand(tokens, experts, **random).index_fill(1, torch.tensor(1), -1)
    weights, ids = scores.topk(choices)
    return (
        torch.randn(tokens, hidden, **random),
        ids,
        weights,
        torch.randn(tokens, hidden, **random),
    )


def by_loop(module, x, ids, weights):
    """What the module computes, one expert at a time."""
    out = x * 0 + weights.sum(1, keepdim=True) * 0

    def project(name, expert, rows):
        weight = getattr(module, name)[expert]
        rows = rows @ (weight if module.is_transposed else weight.t())
        return rows + getattr(module, f"{name}_bias")[expert] if module.has_bias else rows

    for expert in range(len(module.down_proj)):
        token, choice = torch.where(ids == expert)
        if module.has_gate:
            h = module._apply_gate(project("gate_up_proj", expert, x[token]))
        else:
            h = module.act_fn(project("up_proj", expert, x[token]))
        y = project("down_proj", expert, h)
        if getattr(module, "has_post_expert_norm", False):
            y = module._apply_post_expert_norm(y, ids[token, choice])
        out = out.index_add(0, token, y * weights[token, choice, None])
    return out


def results(module, x, ids, weights, grad, call=None):
    """The output, and the gradients of the states, the routing weights and each parameter."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    out = (module if call is None else call)(x, ids, weights)
    trained = {name: one for name, one in module.named_parameters() if one.requires_grad}
    inputs = {"states": x, "routing": weights, **trained}
    grads = torch.autograd.grad(out, list(inputs.values()), grad.to(out.dtype))
    return {"output": out.detach(), **dict(zip(inputs, grads, strict=True))}
