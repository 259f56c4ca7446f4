import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from fp8train import convert
from fp8train.demo.data import TrainingBatches, load_text, validation_batches
from fp8train.demo.model import ByteModel, continue_text


def test_the_model_is_a_llama():
    ours = ByteModel(width=32, depth=1, heads=2, hidden=48)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    llama = LlamaForCausalLM(
        LlamaConfig(vocab_size=256, num_hidden_layers=1, rms_norm_eps=1e-5, **shape)
    )
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    block = ours.blocks[0]
    q, k, v = block.attention.qkv[1].weight.chunk(3)
    layer = {
        "self_attn.q_proj.weight": q,
        "self_attn.k_proj.weight": k,
        "self_attn.v_proj.weight": v,
        "self_attn.o_proj.weight": block.attention.o_proj.weight,
        "input_layernorm.weight": block.attention.qkv[0].weight,
        "post_attention_layernorm.weight": block.mlp_norm.weight,
        **block.mlp.state_dict(prefix="mlp."),
    }
    llama.load_state_dict(
        {f"model.layers.0.{key}": value for key, value in layer.items()}
        | {"model.embed_tokens.weight": ours.embedding.weight}
        | {"model.norm.weight": ours.norm.weight, "lm_head.weight": ours.lm_head.weight}
    )
    tokens = torch.randint(256, (2, 9))
    torch.testing.assert_close(ours(tokens), llama(tokens).logits)


def test_fusion_applies_to_it():
    report = str(convert(ByteModel(32, 2, 2, 48), fuse=True))
    assert "qkv (2): norm fused" in report and "mlp (2): SwiGLU fused" in report


def test_a_sample_holds_no_control_characters():
    sample = continue_text(ByteModel(8, 1, 2, 8), torch.tensor([65, 27, 66]), 20, 4, seed=0)
    assert sample.startswith("A B") and sample.replace("\n", "").isprintable()


def test_ranks_share_one_order_of_batches():
    tokens = torch.arange(200, dtype=torch.uint8)
    whole = torch.stack(list(TrainingBatches(tokens, 5, 4, steps=3, seed=0)))
    assert whole.shape == (3, 4, 6) and (whole.diff() == 1).all()
    for rank in range(2):
        share = TrainingBatches(tokens, 5, 4, steps=3, seed=0, rank=rank, ranks=2, step=1)
        assert torch.equal(torch.stack(list(share)), whole[1:, rank::2])


def test_the_shortest_text_that_is_accepted_trains_and_validates(tmp_path):
    (path := tmp_path / "a.txt").write_text("a" * 81 + "b" * 9)
    text, held_out = load_text(str(path), context=8)
    [batch] = validation_batches(held_out, 8, batch_size=4, most=8)
    assert batch.tolist() == [[ord("b")] * 9] * 4 and set(text.tolist()) == {ord("a")}
    path.write_text("a" * 89)
    with pytest.raises(ValueError, match=r"has 89 bytes, but model\.context=8 needs 90 or more"):
        load_text(str(path), context=8)
