"""Folders that llmcompressor and ModelOpt wrote, against their own dequantization."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

from fp8train import checkpoint
from serving_tests import models
from serving_tests.producers import writers

SCHEMES = {
    "llmcompressor": ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "NVFP4", "NVFP4A16"),
    "modelopt": (
        "FP8_DEFAULT",
        "FP8_PER_CHANNEL_PER_TOKEN",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY",
        "MXFP8_DEFAULT",
        "NVFP4_DEFAULT",
    ),
}
# compressed-tensors dequantizes in bf16. A wrong FP8 code is off by at least 2^-4.
WEIGHT_TOLERANCE = {"llmcompressor": 2**-8, "modelopt": 1e-6}
CASES = [
    (model, producer, scheme)
    for model in ("llama", "qwen3_moe", "mixtral")
    for producer, schemes in SCHEMES.items()
    for scheme in schemes
    if (model, producer) != ("mixtral", "llmcompressor")
]


class Published:
    """A producer's folder, and a plain model with the weights that the producer reads in it."""

    def __init__(self, model, producer, scheme, home):
        self.producer, self.scheme, self.folder = producer, scheme, home / "quantized"
        plain = home / "plain"
        models.pretrained(model, plain)
        tensors = getattr(writers, producer)(plain, scheme, self.folder)
        assert tensors.keys() == load_file(plain / "model.safetensors").keys()
        save_file({k: v.contiguous() for k, v in tensors.items()}, plain / "model.safetensors")
        self.reference = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)

    def load(self, **options):
        model = AutoModelForCausalLM.from_config(self.reference.config, dtype=torch.float32)
        checkpoint.load(model, self.folder, **options)
        return model.eval()

    def check(self, state):
        rtol = WEIGHT_TOLERANCE[self.producer]
        torch.testing.assert_close(
            dict(state), self.reference.state_dict(), rtol=rtol, atol=0, check_dtype=False
        )


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def published(request, tmp_path_factory):
    return Published(*request.param, tmp_path_factory.mktemp("published"))


def test_a_plain_load_gives_the_producers_weights(published):
    published.check(published.load().state_dict())


def test_a_frozen_load_keeps_them_quantized_and_computes_with_them(published, tmp_path):
    frozen = published.load(frozen=True)
    assert not [
        key for key, _ in frozen.named_parameters() if key.endswith(("proj.weight", "proj"))
    ]
    checkpoint.save(frozen, tmp_path / "frozen.safetensors")
    published.check(checkpoint.load_dequantized(tmp_path / "frozen.safetensors"))

    # Frozen layers round their inputs, by about 2.7% in FP8 and 9.5% in NVFP4. Experts do so
    # for the gate, the up and the down projection.
    rounding = 0.12 if "NVFP4" in published.scheme else 0.035
    torch.manual_seed(1)
    for name, module in published.reference.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, nn.Linear):
            arguments, limit = [torch.randn(64, module.in_features)], rounding
        elif name.endswith(".experts"):
            shares, ids = torch.rand(64, module.num_experts).topk(2)
            arguments, limit = [torch.randn(64, module.hidden_dim), ids, shares], 2 * rounding
        else:
            continue
        with torch.no_grad():
            got = frozen.get_submodule(name)(*arguments)
            assert models.distance(got, module(*arguments)) < limit, name


def test_llmcompressors_half_renamed_mixtral_is_refused(tmp_path):
    """It has `block_sparse_moe` with `up_proj`, so transformers leaves the experts random."""
    model, folder = models.pretrained("mixtral", tmp_path / "plain"), tmp_path / "quantized"
    writers.llmcompressor(tmp_path / "plain", "FP8_DYNAMIC", folder)
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert "model.layers.0.mlp.experts.gate_up_proj" in report["missing_keys"]
    with pytest.raises(ValueError, match=r"experts\.gate_up_proj' is not in the file"):
        checkpoint.load(model, folder)


@pytest.mark.parametrize("case", [CASES[1], CASES[-1]], ids="-".join)
def test_one_changed_code_fails_the_comparison(case, tmp_path):
    published = Published(*case, tmp_path)
    tensors = load_file(file := published.folder / "model.safetensors")
    tensors["model.layers.1.self_attn.o_proj.weight"].view(torch.uint8)[3, 5] ^= 1
    save_file(tensors, file)
    with pytest.raises(AssertionError, match="Mismatched elements: 1 /"):
        published.check(published.load().state_dict())
