"""The monitor under torch.compile."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fp8train.health import HealthWarning, monitor
from tests.health.helpers import blocks, mlp, train
from tests.support import assert_same_state

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def figures(watcher):
    """Without the counts of a shared input, which each layer's graph notes for itself."""
    return [
        {**row, "casts": 0, "recasts": row["recasts"] / row["casts"]}
        if row["layer"].endswith(("gate_proj", "up_proj")) and row["operand"] == "input"
        else row
        for row in watcher.operands
    ]


@pytest.mark.parametrize(("recipe", "reentrant"), [("delayed", False), ("nvfp4", None)])
def test_one_graph_serves_all_blocks_and_steps_and_sees_what_eager_sees(recipe, reentrant):
    results, compiler = [], CompileCounterWithBackend("aot_eager")
    for compiled in (False, True):
        model = blocks(recipe, reentrant, depth=2)
        watcher = monitor(model, every=2)
        for block in model if compiled else ():
            block.compile(fullgraph=True, backend=compiler)
        train(model, watcher, 4, microbatches=2)
        results.append((model.state_dict(), figures(watcher)))
    assert compiler.frame_count == 1
    assert_same_state(results[1][0], results[0][0])
    assert results[1][1] == results[0][1]


def test_a_non_finite_value_is_traced_through_a_compiled_model():
    model = mlp("mxfp8")
    model[2].bias.data[0] = math.nan
    watcher = monitor(model, every=2)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with pytest.warns(HealthWarning, match="input of layer '4', at step 1"):
        train(compiled, watcher, 2)


def test_the_operator_is_registered_soundly():
    model = mlp("rowwise")
    watcher, caster, x = monitor(model), model[0]._casters["input"], torch.randn(4, 24)
    q, probe = caster.cast(x, True, False, False).rowwise, caster.observer
    arguments = (probe.chain, probe.key, x, [q.data, q.scales, *[None] * 4], None, "", [])
    checks = ("test_faketensor", "test_autograd_registration")
    torch.library.opcheck(torch.ops.fp8train.observe, arguments, test_utils=checks)
    assert probe.tracks[0].casts > 0
    watcher.close()
