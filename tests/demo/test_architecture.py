"""The demo model against the models of transformers that it is exported as."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from fp8train.checkpoint.saving import with_contents
from fp8train.demo.architecture import config_for, renamed
from fp8train.demo.config import ModelConfig


@st.composite
def shapes(draw):
    heads, experts = draw(st.integers(1, 3)), draw(st.integers(0, 4))
    return ModelConfig(
        width=2 * heads * draw(st.integers(1, 5)),
        depth=draw(st.integers(1, 2)),
        heads=heads,
        hidden=draw(st.integers(1, 140)),
        experts=experts,
        top_k=draw(st.integers(1, max(1, experts))),
    )


@settings(max_examples=10)
@given(shapes())
@example(ModelConfig(width=32, depth=11, heads=2, hidden=48))
@example(ModelConfig(width=32, heads=2, hidden=48, experts=4, top_k=2))
def test_transformers_computes_the_same_logits(shape):
    torch.manual_seed(0)
    ours = shape.build()
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    theirs = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**config_for(shape)), experts_implementation="eager"
    )
    entries = with_contents(ours, lambda contents: renamed(contents, shape)).entries
    theirs.load_state_dict({key: entry.read() for key, entry in entries.items()})
    tokens = torch.randint(256, (2, 9))
    torch.testing.assert_close(theirs(tokens).logits, ours(tokens))
