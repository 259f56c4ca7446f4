"""Small models, and a reader of the native file that follows docs/file-format.md alone."""

import json

import ml_dtypes
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fp8train import convert
from tests.experts_support import experts_of, routed

# One recipe for each scheme.
SCHEMES = {
    "tensor": "delayed",
    "row": "rowwise",
    "block": "blockwise",
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
}


def mlp(sizes=(141, 131, 35)):
    """Ragged in every scheme, and with an odd number of E2M1 elements in a row."""
    return nn.Sequential(nn.Linear(*sizes[:2]), nn.LayerNorm(sizes[1]), nn.Linear(*sizes[1:]))


def step(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def trained(recipe, model=None, **options):
    model = mlp() if model is None else model
    convert(model, recipe, **options)
    first = next(m for m in model.modules() if isinstance(m, nn.Linear)).weight
    step(model, model(torch.randn(9, first.shape[1], dtype=first.dtype)).square().mean())
    return model


def llama(**fields):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
    return LlamaForCausalLM(LlamaConfig(**{**sizes, **fields}))


def tokens():
    return torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(1))


def trained_llama(recipe, model=None, **options):
    model = llama() if model is None else model
    convert(model, recipe, **options)
    step(model, model(tokens(), labels=tokens()).loss)
    return model


def trained_experts(kind, recipe, **options):
    """After one step, in which expert 1 saw no token."""
    convert(experts := experts_of(kind, **options), recipe)
    step(experts, experts(*routed(20)[:3]).square().mean())
    return experts


def snapshot(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def open_file(path):
    with safe_open(path, "pt") as file:
        names = file.keys()
        header = json.loads(file.metadata().get("fp8train", "null"))
        return {name: file.get_tensor(name).clone() for name in names}, header


def rewrite(path, edit):
    tensors, header = open_file(path)
    edit(tensors, header)
    save_file(tensors, path, {"format": "pt", "fp8train": json.dumps(header)})


def largest_allocation(call):
    """The bytes of the largest tensor that an operator makes, rather than views or writes to."""
    sizes = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(hasattr(kind, "device_mesh") for kind in types):
                return NotImplemented  # a DTensor then calls again, with its local tensors
            out = func(*args, **(kwargs or {}))
            fresh = not (func.is_view or func._schema.is_mutable)
            if fresh and type(out) is torch.Tensor and not out.is_meta:
                sizes.append(out.untyped_storage().nbytes())
            return out

    with Watch():
        call()
    return max(sizes)


def as_float(tensor, kind):
    return tensor.view(torch.uint8).numpy().view(kind).astype(np.float32)


def decode_layer(tensors, name, scheme, shape):
    rows, cols = shape
    scales = tensors[f"{name}.weight_scale"]
    if scheme == "nvfp4":
        packed = tensors[f"{name}.weight_packed"]
        codes = torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)
        values = as_float(codes, ml_dtypes.float4_e2m1fn)[:, :cols]
        scales = as_float(scales, ml_dtypes.float8_e4m3fn).repeat(16, 1)[:, :cols]
        return torch.from_numpy(values * scales / tensors[f"{name}.weight_global_scale"].numpy())
    values = as_float(tensors[f"{name}.weight"], ml_dtypes.float8_e4m3fn)
    if scheme == "mxfp8":
        scales = as_float(scales, ml_dtypes.float8_e8m0fnu).repeat(32, 1)[:, :cols]
    elif scheme == "block":
        scales = scales.float().numpy().repeat(128, 0).repeat(128, 1)[:rows, :cols]
    else:
        scales = scales.float().numpy()
    return torch.from_numpy(values * scales)


def read_by_the_manual(path):
    tensors, header = open_file(path)
    return {
        f"{name}.weight": decode_layer(tensors, name, layer["scheme"], layer["shape"])
        for name, layer in header["layers"].items()
    }
