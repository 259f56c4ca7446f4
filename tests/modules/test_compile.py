"""FP8 layers under `torch.compile(fullgraph=True)`."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fp8train
from fp8train.kernels import reference
from fp8train.recipes import DelayedScaling
from tests.support import RECIPES, assert_same_bits, assert_same_state, relative_error

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = nn.Linear(32, 80, bias=False)
        self.up_proj = nn.Linear(32, 80, bias=False)
        self.down_proj = nn.Linear(80, 32, bias=False)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 16) for _ in range(3))

    def forward(self, x):
        return torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], dim=-1)


def one_layer():
    return nn.Sequential(nn.Linear(32, 24))


def build(factory, recipe="delayed", **options):
    torch.manual_seed(0)
    model = factory()
    fp8train.convert(model, recipe, **options)
    return model


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


def train(model, forward, shapes=((2, 12),) * 3):
    """The weights, scale state and last input gradient after one step per shape."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step, shape in enumerate(shapes):
        generator = torch.Generator().manual_seed(step)
        x = (torch.randn(*shape, 32, generator=generator) * (1 + step % 4)).requires_grad_()
        forward(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"x.grad": x.grad, **model.state_dict(), **fp8train.fp8_state_dict(model)}


def saved_bytes(forward, x):
    """The one-byte tensors that a call saves for backward, each storage once."""
    saved = {}

    def pack(tensor):
        if tensor.element_size() == 1:
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward(x)
    return sorted(tuple(tensor.shape) for tensor in saved.values())


@pytest.mark.parametrize("recipe", RECIPES)
def test_twenty_steps_of_any_batch_size_compile_once_and_equal_eager(recipe):
    # More than one block of tokens, since torch compiles a size of 1 separately.
    shapes = [(3 + step % 3, 45 + 19 * (step % 5)) for step in range(20)]
    model, eager = build(one_layer, recipe), build(one_layer, recipe)
    with torch._dynamo.config.patch(error_on_recompile=True):
        got = train(model, compiled(model, dynamic=True), shapes)
    assert_same_state(got, train(eager, eager, shapes))


@pytest.mark.parametrize("gemm", ["forward", "grad_input", "grad_weight"])
def test_a_gemm_in_high_precision_compiles_to_the_gradients_of_eager_mode(gemm):
    model, eager = (build(one_layer, {"high_precision": gemm}) for _ in range(2))
    shapes = [(12,)] * 2  # a matrix, so that nothing reshapes the output
    assert_same_state(train(model, compiled(model), shapes), train(eager, eager, shapes))


@pytest.mark.filterwarnings("error:.*never ran")
@pytest.mark.parametrize("recipe, fuse", [("delayed", True), ("nvfp4", False)])
def test_blocks_share_one_compiled_graph_but_not_their_state(recipe, fuse):
    def blocks():
        return nn.Sequential(Mlp(), Mlp(), Mlp())

    model, eager = (build(blocks, recipe, fuse=fuse) for _ in range(2))
    counter = CompileCounterWithBackend("aot_eager")
    for block in model:
        block.compile(backend=counter, fullgraph=True)
    assert_same_state(train(model, model), train(eager, eager))
    assert counter.frame_count == 1


def save_matmuls(_, operator, *args, **kwargs):
    wanted = operator is torch.ops.fp8train.matmul.default
    return CheckpointPolicy.MUST_SAVE if wanted else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTING = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, save_matmuls),
    },
}


@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("mode", CHECKPOINTING)
def test_activation_checkpointing_changes_no_bit(mode, compile_it):
    model, plain, options = build(Mlp), build(Mlp), CHECKPOINTING[mode]

    def forward(x):
        return checkpoint(model, x, **options)

    got = train(model, compiled(forward) if compile_it else forward)
    assert_same_state(got, train(plain, plain))


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_two_forwards_before_one_backward_lose_no_amax(recipe):
    model, eager = build(one_layer, recipe), build(one_layer, recipe)
    forward = compiled(model)
    got = train(model, lambda x: forward(100 * x) + 3 * forward(x / 2))
    assert_same_state(got, train(eager, lambda x: eager(100 * x) + 3 * eager(x / 2)))


def test_a_layer_called_twice_in_one_graph_loses_no_amax():
    def twice(model, x):
        return model(100 * x) + 3 * model(x / 2)

    model, eager = build(one_layer), build(one_layer)
    got = train(model, functools.partial(compiled(twice), model))
    assert_same_state(got, train(eager, functools.partial(twice, eager)))


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_siblings_cast_and_save_their_input_once_and_equal_unshared_layers(recipe):
    model = build(Siblings, recipe)
    forward = compiled(model)
    torch.manual_seed(0)
    unshared = Siblings()
    for layer in unshared.children():
        fp8train.convert(layer, recipe)
    assert_same_state(train(model, forward), train(unshared, unshared))

    x = torch.randn(2, 12, 32, requires_grad=True)
    with mock.patch.object(reference, "cast", wraps=reference.cast) as cast:
        saved = saved_bytes(forward, x)
    assert sorted(call.args[0].shape[0] for call in cast.call_args_list) == [16, 16, 16, 24]
    assert saved == [(32, 16)] * 3 + [(32, 32)]


def test_the_compiler_keeps_recomputation_in_backward():
    model = build(Mlp, DelayedScaling(recompute_weight=True), fuse=True)
    x = torch.randn(48, 32, requires_grad=True)
    assert saved_bytes(compiled(model), x) == saved_bytes(model, x) == [(32, 48)]


def test_validation_under_autocast_equals_eager_and_leaves_the_state():
    model = build(one_layer)
    before, x = train(model, model), torch.randn(5, 32)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(compiled(model.eval())(x), model(x))
    assert_same_state({**before, **fp8train.fp8_state_dict(model)}, before)


def test_inductor_tracks_eager():
    model, eager = (build(Mlp, fuse=True) for _ in range(2))
    counter = CompileCounterWithBackend("inductor")
    got = train(model, compiled(model, backend=counter), [(2, 12)] * 20)
    expected = train(eager, eager, [(2, 12)] * 20)
    assert counter.frame_count == 1
    for key in got.keys() - {"version"}:
        if key.endswith(".pending"):
            assert got[key] == 0
        else:
            assert relative_error(got[key], expected[key]) < 0.01, key


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_reads_no_value_on_the_host(recipe):
    class RefuseReads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            assert reads.isdisjoint(operator.tags), operator
            return operator(*args, **(kwargs or {}))

    model, x = build(Mlp, recipe), torch.randn(8, 32, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fp8train.attach(model, optimizer)
    with RefuseReads():
        model(x).sum().backward()
        optimizer.step()
        with pytest.raises(AssertionError, match="_local_scalar_dense"):
            x.sum().item()


@pytest.mark.parametrize("recipe", ["current", "blockwise", "nvfp4"])
def test_the_transpose_operator_passes_opcheck(recipe):
    q = fp8train.quantize(torch.randn(40, 150), recipe)
    arguments = (q.data, q.scales, q.scheme.key, 150, "auto", None)
    # The schema check compares inputs with allclose, which has no FP8 kernel.
    checks = ("test_faketensor", "test_autograd_registration")
    results = torch.library.opcheck(torch.ops.fp8train.transposed, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}
