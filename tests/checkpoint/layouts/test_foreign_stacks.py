"""Experts that other libraries store stacked in one tensor."""

import pytest
import torch

from fp8train import checkpoint
from fp8train.checkpoint.importing import import_checkpoint
from fp8train.checkpoint.sources import open_source
from tests.checkpoint.helpers import decode_layer
from tests.checkpoint.layouts.test_foreign import DEEPSEEK, E4M3, grouped, write
from tests.checkpoint.layouts.test_published import FP8, spread
from tests.support import assert_same_bits, assert_same_state

UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
MODELOPT = {"quant_method": "modelopt"}


def stack(*shape):
    return (10 * torch.randn(3, *shape)).to(E4M3)


def records(tmp_path, tensors, config, expected):
    """The stacks' records, once the source and its native copy are seen to give `expected`."""
    source, file = write(tmp_path / "in", tensors, config), tmp_path / "native.safetensors"
    import_checkpoint(source, file)
    for path in (source, file):
        assert_same_state(dict(sorted(checkpoint.load_dequantized(path).items())), expected)
    stacks = open_source(source).quantized
    for key, entry in stacks.items():
        assert entry.shape == expected[key].shape and entry.record.groups == 3
        matrix = expected[key][2].t() if entry.record.transposed else expected[key][2]
        assert_same_bits(entry.member(2).dequantize(), matrix.contiguous())
    return {key: entry.record for key, entry in stacks.items()}


@pytest.mark.parametrize("key", [UP, "experts.weight"])
@pytest.mark.parametrize(
    ("config", "suffix", "stored", "aligned", "scheme", "transposed"),
    [
        (FP8, "_scale_inv", (3, 1, 1), (3, 1, 1), "tensor", False),
        (grouped(strategy="tensor"), "_scale", (3, 1), (3, 1, 1), "tensor", False),
        (grouped(strategy="channel"), "_scale", (3, 8, 1), (3, 8, 1), "row", False),
        (grouped(strategy="channel"), "_scale", (3, 1, 20), (3, 1, 20), "row", True),
        (grouped(strategy="channel"), "_scale", (3, 20), (3, 1, 20), "row", True),
    ],
)
def test_each_way_to_scale_a_stack(
    key, config, suffix, stored, aligned, scheme, transposed, tmp_path
):
    data, scales = stack(8, 20), torch.rand(stored)
    expected = {key: data.float() * scales.view(aligned)}
    record = records(tmp_path, {key: data, key + suffix: scales}, config, expected)[key]
    assert (record.scheme.kind, record.transposed) == (scheme, transposed)


def test_blocks_lie_as_the_data_does(tmp_path):
    data, scales, bias = stack(130, 300), torch.rand(3, 2, 3), torch.randn(3, 300)
    tensors = {UP: data, f"{UP}_scale_inv": scales, f"{UP}_bias": bias}
    expected = {UP: data.float() * spread(scales, (128, 128), data.shape), f"{UP}_bias": bias}
    assert not records(tmp_path, tensors, DEEPSEEK, expected)[UP].transposed


@pytest.mark.parametrize("inner", [8, 16, 24])
def test_llama_4_as_transformers_quantizes_it_for_fbgemm(inner, tmp_path):
    """`down_proj_scale` is shaped like a scale per stored row, even where that would fit."""
    from transformers import Llama4TextConfig
    from transformers.integrations.fbgemm_fp8 import FbgemmFp8Llama4TextExperts

    config = Llama4TextConfig(hidden_size=16, intermediate_size=inner, num_local_experts=3)
    shapes = FbgemmFp8Llama4TextExperts(config).state_dict()
    tensors = {f"experts.{k}": torch.rand(v.shape).to(v.dtype) for k, v in shapes.items()}
    expected = {k: tensors[k].float() * tensors[f"{k}_scale"].view(3, 1, -1) for k in (DOWN, UP)}
    found = records(tmp_path, tensors, {"quant_method": "fbgemm_fp8"}, expected)
    assert found[UP].transposed and found[DOWN].transposed


def test_gate_and_up_may_have_a_scale_each(tmp_path):
    tensors = {UP: stack(16, 20), f"{UP}_scale_inv": torch.rand(3, 2, 1)}
    tensors |= {DOWN: stack(20, 8), f"{DOWN}_scale_inv": torch.rand(3, 1, 1)}
    tensors[f"{UP}_activation_scale"] = torch.tensor([1.0, 2.0, 3.0])
    expected = {
        DOWN: tensors[DOWN].float() * tensors[f"{DOWN}_scale_inv"],
        UP: tensors[UP].float() * tensors[f"{UP}_scale_inv"].repeat_interleave(8, 1),
    }
    found = records(tmp_path, tensors, FP8, expected)
    assert found[UP].scheme == found[DOWN].scheme and found[UP].static_inputs == (1, 2, 3)


@pytest.mark.parametrize(("algorithm", "shape"), [("FP8", ()), ("FP8_PER_CHANNEL_PER_TOKEN", (3,))])
def test_modelopt_scales_a_whole_stack_or_each_expert(algorithm, shape, tmp_path):
    data, scales = stack(8, 20), torch.rand(shape)
    tensors = {UP: data, f"{UP}_weight_scale": scales, f"{UP}_input_scale": torch.tensor(0.5)}
    expected = {UP: data.float() * scales.view(-1, 1, 1)}
    record = records(tmp_path, tensors, {**MODELOPT, "quant_algo": algorithm}, expected)[UP]
    assert record.scheme.kind == "tensor" and record.static_inputs == (0.5,) * 3


@pytest.mark.parametrize("modelopt", [False, True])
def test_nvfp4_stacks(modelopt, tmp_path):
    packed = torch.randint(256, (3, 8, 16), dtype=torch.uint8)
    scales = (torch.rand(3, 8, 2) + 1).to(E4M3)
    gains = torch.ones(3, 1) if modelopt else torch.rand(3, 1) + 1
    names = ("fc.weight_packed", "fc.weight_scale", "fc.weight_global_scale")
    layers = (dict(zip(names, one, strict=True)) for one in zip(packed, scales, gains, strict=True))
    values = torch.stack([decode_layer(layer, "fc", "nvfp4", (8, 32)) for layer in layers])
    if modelopt:  # it packs along the inputs, and then transposes
        tensors = {UP: packed.mT.contiguous(), f"{UP}_weight_scale": scales.mT.contiguous()}
        tensors[f"{UP}_weight_scale_2"] = torch.tensor(0.3)
        config, values = {**MODELOPT, "quant_algo": "NVFP4"}, (values.mT * 0.3).contiguous()
    else:
        tensors = {f"{UP}_packed": packed, f"{UP}_scale": scales, f"{UP}_global_scale": gains}
        config = grouped(num_bits=4, strategy="tensor_group", group_size=16)
    assert records(tmp_path, tensors, config, {UP: values})[UP].transposed == modelopt


@pytest.mark.parametrize(
    ("config", "others", "message"),
    [
        (DEEPSEEK, {}, "but its scale is missing"),
        (DEEPSEEK, {"_scale_inv": (2, 1, 2)}, r"must be torch\.float32 \[3, 1, 2\]"),
        (DEEPSEEK, {"_scale_inv": (3, 2, 1)}, r"must be torch\.float32 \[3, 1, 2\]"),
        (FP8, {"_scale": (3,), "_input_scale": (2,)}, r"_input_scale' must be"),
        (grouped(strategy="tensor"), {"_scale": (3,), "_zero_point": (3,)}, "does not read"),
        ({**MODELOPT, "quant_algo": "FP8_PB_WO"}, {"_weight_scale": (3, 1, 1, 2, 1)}, "must be"),
    ],
)
def test_stacks_that_would_be_read_wrongly_are_refused(config, others, message, tmp_path):
    tensors = {UP: stack(8, 200), **{UP + name: torch.ones(size) for name, size in others.items()}}
    with pytest.raises(ValueError, match=message):
        open_source(write(tmp_path, tensors, config))
