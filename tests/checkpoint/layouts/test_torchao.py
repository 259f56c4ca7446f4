"""Files that torchao wrote, against its own dequantization."""

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import (
    Float8Tensor,
    Float8WeightOnlyConfig,
    Int8Tensor,
    PerBlock,
    PerRow,
    PerTensor,
)

from fp8train import checkpoint
from fp8train.checkpoint.sources import open_source
from tests.checkpoint.helpers import llama, tokens
from tests.checkpoint.layouts.test_foreign import E4M3, imported, write
from tests.support import assert_close, assert_same_bits

# A power of two, since torchao multiplies in another order.
GLOBAL = torch.tensor(2.0**-9)


def saved(folder, tensor, key="fc.weight"):
    tensors, header = flatten_tensor_state_dict({key: tensor})
    return write(folder, tensors, metadata=header)


def test_a_sharded_folder_from_transformers(tmp_path):
    from transformers import TorchAoConfig

    (original := llama()).save_pretrained(tmp_path / "plain")
    config = TorchAoConfig(Float8WeightOnlyConfig(set_inductor_config=False))
    theirs = type(original).from_pretrained(tmp_path / "plain", quantization_config=config)
    theirs.save_pretrained(source := tmp_path / "fp8", max_shard_size=60_000)
    assert len(open_source(source).files) > 1 and len(open_source(source).layers) == 7
    checkpoint.load(ours := llama(), source)
    for key, value in theirs.state_dict().items():
        assert_same_bits(ours.state_dict()[key], value.dequantize())
    checkpoint.load(ours, source, frozen=True)
    assert_close(ours(tokens()).logits, theirs(tokens()).logits, "row")


@pytest.mark.parametrize(
    ("scheme", "quantize"),
    [
        ("tensor", lambda w: Float8Tensor.from_hp(w, granularity=PerTensor())),
        ("tensor", lambda w: Float8Tensor.from_hp(w, torch.float8_e5m2, PerTensor())),
        ("row", lambda w: Float8Tensor.from_hp(w, granularity=PerRow())),
        ("block", lambda w: Float8Tensor.from_hp(w, granularity=PerBlock([128, 128]))),
        ("mxfp8", lambda w: MXTensor.to_mx(w, E4M3)),
        ("mxfp8", lambda w: MXTensor.to_mx(w[:130, :96].clone(), E4M3, is_swizzled_scales=True)),
        ("nvfp4", lambda w: NVFP4Tensor.to_nvfp4(w)),
        ("nvfp4", lambda w: NVFP4Tensor.to_nvfp4(w, 16, GLOBAL, is_swizzled_scales=True)),
    ],
)
def test_each_scheme(scheme, quantize, tmp_path):
    source = saved(tmp_path / "in", tensor := quantize(torch.randn(256, 256)))
    assert open_source(source).layers["fc.weight"].record.scheme.kind == scheme
    assert_same_bits(imported(source, tmp_path), tensor.dequantize(torch.float32))


@pytest.mark.parametrize(
    ("quantize", "transposed"),
    [
        (lambda w: Float8Tensor.from_hp(w, granularity=PerTensor()), False),
        (lambda w: Float8Tensor.from_hp(w, granularity=PerRow()), False),
        (lambda w: Float8Tensor.from_hp(w, granularity=PerRow(1)), True),
        (lambda w: MXTensor.to_mx(w, E4M3, is_swizzled_scales=True), False),
        (lambda w: NVFP4Tensor.to_nvfp4(w, 16, GLOBAL, is_swizzled_scales=True), False),
    ],
)
def test_stacks(quantize, transposed, tmp_path):
    source = saved(tmp_path, tensor := quantize(torch.randn(3, 128, 128)), key := "experts.down")
    assert open_source(source).quantized[key].record.transposed == transposed
    assert_same_bits(checkpoint.load_dequantized(source)[key], tensor.dequantize(torch.float32))


@pytest.mark.parametrize(("key", "dim"), [("fc.weight", 0), ("attention.in_proj_weight", 1)])
def test_what_no_layer_holds_is_dequantized(key, dim, tmp_path):
    tensor = Float8Tensor.from_hp(torch.randn(16, 16), granularity=PerRow(dim))
    with pytest.warns(UserWarning, match="read dequantized"):
        loaded = checkpoint.load_dequantized(saved(tmp_path, tensor, key))
    assert_same_bits(loaded[key], tensor.dequantize())


@pytest.mark.parametrize(
    ("quantize", "message"),
    [
        (lambda w: Int8Tensor.from_hp(w, PerRow()), "Int8Tensor"),
        (lambda w: MXTensor.to_mx(w, torch.float4_e2m1fn_x2), "MXTensor of float4_e2m1fn_x2"),
        (lambda w: MXTensor.to_mx(w, "fp6_e2m3"), "MXTensor of fp6_e2m3"),
    ],
)
def test_other_types_are_refused(quantize, message, tmp_path):
    with pytest.raises(ValueError, match=rf"the type of tensor 'fc\.weight' is '{message}"):
        open_source(saved(tmp_path, quantize(torch.randn(32, 32))))


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("fc.weight", "header does not say how"),
        ("fc._weight_scale", r"'fc\.weight_scale' is missing"),
        ("fc._weight_per_tensor_scale", r"'fc\.weight_scale_2' is missing"),
        ("fc._weight_qdata", "or lacks its data"),
    ],
)
def test_a_tensor_that_lacks_a_part_is_refused(lost, message, tmp_path):
    tensor = NVFP4Tensor.to_nvfp4(torch.randn(32, 32), 16, GLOBAL)
    parts = flatten_tensor_state_dict({"fc.weight": tensor})
    tensors, header = ({k: v for k, v in part.items() if k != lost} for part in parts)
    with pytest.raises(ValueError, match=message):
        open_source(write(tmp_path, tensors, {"quant_method": "torchao"}, header))
