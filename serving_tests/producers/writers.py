"""Each library quantizes a folder with its own tools, and dequantizes what it wrote."""

import json

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, ByT5Tokenizer

from serving_tests import models


def _decoded(folder, decode):
    """A folder's tensors under its own names, with `decode` applied to each quantized layer."""
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    layers = [key.removesuffix("weight_scale") for key in tensors if key.endswith(".weight_scale")]
    for layer in layers:
        keys = [key for key in tensors if key.startswith(layer) and not key.endswith(".bias")]
        parts = {key.removeprefix(layer): tensors.pop(key) for key in keys}
        tensors[f"{layer}weight"] = decode(parts)
    return tensors


def llmcompressor(source, scheme, folder):
    model = AutoModelForCausalLM.from_pretrained(source)
    samples = [{"input_ids": ids} for ids in models.batch(model)["input_ids"]]
    recipe = QuantizationModifier(
        targets="Linear", scheme=scheme, ignore=["lm_head", r"re:.*\.gate$"]
    )
    # It asks for a tokenizer, though the samples need none.
    oneshot(
        model,
        tokenizer=ByT5Tokenizer(),
        recipe=recipe,
        dataset=DataLoader(samples),
        pipeline="basic",
    )
    model.save_pretrained(folder, save_compressed=True)

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    (group,) = config["config_groups"].values()
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    written = QuantizationScheme.model_validate(group)
    return _decoded(folder, lambda parts: compressor.decompress(parts, written)["weight"])


def modelopt(source, scheme, folder):
    model = AutoModelForCausalLM.from_pretrained(source)
    batch = models.batch(model)
    mtq.quantize(model, getattr(mtq, f"{scheme}_CFG"), lambda m: m(input_ids=batch["input_ids"]))
    export_hf_checkpoint(model, export_dir=folder)
    return _decoded(folder, _modelopt_weight)


def _modelopt_weight(parts):
    data, scale = parts["weight"], parts["weight_scale"]
    if data.dtype == torch.uint8:
        packed = NVFP4QTensor((len(data), 2 * data.shape[1]), torch.float32, data)
        outer = parts["weight_scale_2"]
        return packed.dequantize(scale=scale, double_scale=outer, block_sizes={-1: 16})
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(data.shape, torch.float32, data).dequantize(scale=scale)
    matrix = FP8QTensor(data.shape, torch.float32, data)
    if scale.dim() == 4:
        return matrix.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return matrix.dequantize(scale=scale.reshape(-1, 1))
