"""transformers' own expert parallelism, which hands the experts this rank's plain tensors."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import fp8train
from tests.distributed.common import count_all_reduces, from_all_ranks, mesh, whole
from tests.distributed.launch import on_ranks
from tests.experts_support import HIDDEN, mixture
from tests.support import assert_same_state, relative_error

# Without it, transformers shards plain tensors as it loads them, and has only the all-reduce.
DISPATCHES = hasattr(DistributedConfig, "ep_size")
# Without it, the plan alone chooses the exchange, and the models' own plans have the all-to-all.
HAS_CHOICE = hasattr(DistributedConfig, "ep_implementation")
needs_dispatch = pytest.mark.skipif(not DISPATCHES, reason="transformers has no token dispatch")
EXPERTS = 4


def whole_model(family="qwen3_moe"):
    return mixture(family, experts=EXPERTS, num_hidden_layers=1)


def loaded(family, path, **options):
    whole_model(family).save_pretrained(path / family)
    dist.barrier()
    config = DistributedConfig(**options)
    return AutoModelForCausalLM.from_pretrained(path / family, distributed_config=config).train()


def all_reducing(family, path):
    options = {"ep_size": 2, "tp_plan": {}} if DISPATCHES else {"enable_expert_parallel": True}
    if HAS_CHOICE:
        options["ep_implementation"] = "all_reduce"
    elif DISPATCHES:
        router = "router" if family == "gpt_oss" else "gate"
        plan = {router: "ep_router", "experts": "moe_tp_experts"}
        options["ep_plan"] = {f"model.layers.*.mlp.{name}": style for name, style in plan.items()}
    return loaded(family, path, tp_size=2, **options)


def block_of(model):
    return model.model.layers[0].mlp


def converted(model):
    fp8train.convert(model, exclude="*self_attn*")
    return model


def with_unit_weights(model):
    """As after an all-to-all: the experts get one row per choice, and never see its weight."""
    experts = block_of(model).experts
    forward = experts.forward

    def dispatched(x, ids, weights):
        rows = x.repeat_interleave(ids.shape[1], dim=0)
        out = forward(rows, ids.reshape(-1, 1), torch.ones(len(rows), 1))
        return (out.view(*ids.shape, -1) * weights[..., None]).sum(1)

    experts.forward = dispatched
    return model


def through_the_block(model, step):
    x, grad = torch.randn(2, 2, 16, HIDDEN, generator=torch.Generator().manual_seed(step))
    out = block_of(model)(x.requires_grad_())
    out = out[0] if isinstance(out, tuple) else out
    out.backward(grad)
    # transformers 5.15 does not sum the router's share of the input's gradient across ranks.
    return {"output": out, "input": x.grad} if DISPATCHES else {"output": out}


def gradients(model):
    """Of all experts, whether their shards are DTensors or plain."""
    found = {name: whole(p.grad) for name, p in block_of(model).experts.named_parameters()}
    return {
        name: grad if len(grad) == EXPERTS else torch.cat(from_all_ranks(grad))
        for name, grad in found.items()
    }


def assert_follows(model, single, run=through_the_block):
    """The weights stand still, since an all-to-all changes the order of their gradients' sums."""
    optimizers = [torch.optim.SGD(one.parameters(), 0, foreach=False) for one in (model, single)]
    fp8train.attach(model, optimizers[0])
    for step in range(2):
        got, expected = ({**run(one, step), **gradients(one)} for one in (model, single))
        for key in expected:
            assert relative_error(got[key], expected[key]) < 1e-6, key
        with count_all_reduces() as all_reduce:
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert all_reduce.call_count == 1
        state = fp8train.fp8_state_dict(model)
        assert_same_state(state, fp8train.fp8_state_dict(single))
    assert all(value.all() for key, value in state.items() if key.endswith("gain"))


@on_ranks(2)
def test_the_all_reduce_with_sentinels_follows_one_process(tmp_path):
    for family in ("qwen3_moe", "gpt_oss"):
        model = converted(all_reducing(family, tmp_path))
        assert block_of(model).experts.num_experts == 2
        through_the_block(model, 0)  # conversion alone has placed the experts
        model.zero_grad()
        assert_follows(model, converted(whole_model(family)))


@on_ranks(2)
def test_the_fp8_file_is_that_of_one_process_or_is_refused(tmp_path):
    model, single = converted(all_reducing("gpt_oss", tmp_path)), converted(whole_model("gpt_oss"))
    assert_follows(model, single)
    if not DISPATCHES:
        with pytest.raises(ValueError, match="experts"):
            fp8train.checkpoint.save(model, tmp_path / "sharded.safetensors")
        return
    for name, one in (("sharded", model), ("single", single)):
        fp8train.checkpoint.save(one, tmp_path / f"{name}.safetensors")
    dist.barrier()
    got, expected = (load_file(tmp_path / f"{name}.safetensors") for name in ("sharded", "single"))
    assert len(got["model.layers.0.mlp.experts.down_proj_input_scale"]) == EXPERTS
    assert_same_state(got, expected)


@needs_dispatch
@on_ranks(2)
def test_the_all_to_all_follows_one_process(tmp_path):
    for family in ("qwen3_moe", "gpt_oss"):
        model = loaded(family, tmp_path, tp_size=2, ep_size=2, tp_plan={})
        assert_follows(converted(model), with_unit_weights(converted(whole_model(family))))


@pytest.mark.skipif(not HAS_CHOICE, reason="transformers has no distributed.expert_parallel")
@on_ranks(2)
def test_a_model_that_is_sharded_after_conversion_needs_attach():
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    for mode in ("all_reduce", "all_to_all"):
        model, single = converted(whole_model()), converted(whole_model())
        plan = {f"experts.{name}": "grouped_gemm" for name in ("gate_up_proj", "down_proj")}
        plan["experts"] = "ep_dispatch_experts"
        apply_expert_parallelism(block_of(model), mesh(), mesh(), plan, mode)
        with pytest.raises(ValueError, match=r"4 experts, but weights for 2.*attach"):
            through_the_block(model, 0)
        assert_follows(model, with_unit_weights(single) if mode == "all_to_all" else single)


def through_the_model(model, step):
    """Each rank takes a sequence. One process takes all, and sums their losses as the ranks do."""
    random, ranks = torch.Generator().manual_seed(step), dist.get_world_size()
    ids = torch.randint(3, 96, (ranks, 1, 16), generator=random)
    if hasattr(model, "reshard"):
        model(ids[dist.get_rank()], labels=ids[dist.get_rank()]).loss.backward()
        return {}
    (model(ids[:, 0], labels=ids[:, 0]).loss * ranks).backward()
    for parameter in model.parameters():
        parameter.grad /= ranks
    return {}


@needs_dispatch
@on_ranks(2)
def test_fsdp2_on_top_follows_one_process(tmp_path):
    model = loaded("qwen3_moe", tmp_path, fsdp_size=2, ep_size=2)
    single = with_unit_weights(converted(whole_model()))
    assert_follows(converted(model), single, through_the_model)
