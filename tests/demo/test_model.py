import pytest
import torch

from fp8train import convert
from fp8train.demo.data import TrainingBatches, load_text, validation_batches
from fp8train.demo.model import ByteModel, continue_text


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
