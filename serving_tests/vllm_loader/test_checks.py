"""Each check fails on a folder that is spoiled in a way that vLLM accepts."""

import contextlib
import ipaddress
import json

import huggingface_hub
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.usage.usage_lib import is_usage_stats_enabled

from serving_tests.vllm_loader import checks
from serving_tests.vllm_loader.server import Server
from serving_tests.vllm_loader.trainer import Case, Trainer

LAYER = "model.layers.0."


@contextlib.contextmanager
def editing(folder):
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    yield tensors, config["quantization_config"]
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("model", "recipe", "key"),
    [
        ("llama", "rowwise", "self_attn.k_proj.weight_scale"),
        ("llama", "nvfp4", "mlp.up_proj.weight_packed"),
        ("qwen3_moe", "delayed", "mlp.experts.2.down_proj.input_scale"),
    ],
)
def test_a_missing_tensor(model, recipe, key, tmp_path):
    folder = Trainer(Case(model, recipe), tmp_path).export()
    with editing(folder) as (tensors, _):
        del tensors[LAYER + key]
    with pytest.raises(AssertionError, match=rf"left unloaded: \['[^']*{key.split('.')[-1]}'\]"):
        Server(folder)


@pytest.mark.parametrize(
    ("model", "recipe", "key", "check", "message"),
    [
        ("llama", "rowwise", "input_layernorm.weight", checks.weights, "weights"),
        ("qwen3_5", "nvfp4", "linear_attn.in_proj_z.weight_global_scale", checks.weights, "_qkv"),
        ("qwen3_moe", "blockwise", "mlp.experts.3.up_proj.weight_scale", checks.weights, "ert 3"),
        ("llama", "delayed", "self_attn.v_proj.input_scale", checks.input_scales, "input scale"),
        ("llama", "rowwise", "mlp.down_proj.weight_scale", checks.outputs, "output.*down_proj"),
        ("qwen3_moe", "rowwise", "mlp.experts.1.down_proj.weight_scale", checks.outputs, "experts"),
    ],
)
def test_a_tensor_that_is_5_percent_too_large(model, recipe, key, check, message, tmp_path):
    trainer = Trainer(Case(model, recipe), tmp_path)
    folder = trainer.export()
    with editing(folder) as (tensors, _):
        tensors[LAYER + key] *= 1.05
    with pytest.raises(AssertionError, match=f"wrong.*{message}"):
        check(Server(folder), trainer)


def test_static_input_scales_that_are_dropped(tmp_path):
    trainer = Trainer(Case("llama", "delayed"), tmp_path)
    folder = trainer.export()
    with editing(folder) as (tensors, config):
        for key in [key for key in tensors if key.endswith("input_scale")]:
            del tensors[key]
        for group in config["config_groups"].values():
            group["input_activations"] |= {"strategy": "token", "dynamic": True}
    server = Server(folder)
    checks.weights(server, trainer)
    with pytest.raises(AssertionError, match="wrong input scale"):
        checks.input_scales(server, trainer)


@pytest.mark.parametrize("part", ["mlp.gate", "mlp.experts"])
def test_a_router_or_bf16_experts_that_are_not_ignored(part, tmp_path):
    trainer = Trainer(Case("qwen3_moe", "rowwise", options={"exclude": "*.experts"}), tmp_path)
    folder = trainer.export()
    with editing(folder) as (tensors, config):
        config["ignore"] = [name for name in config["ignore"] if part not in name.replace("\\", "")]
        for group in config["config_groups"].values():
            group["targets"] = ["Linear"]
    with pytest.raises(AssertionError, match=f"left unloaded.*{part}"):
        Server(folder)

    with editing(folder) as (tensors, _):
        for key in [key for key in tensors if f".{part}." in key]:
            tensors[f"{key}_scale"] = torch.ones(len(tensors[key]), 1)
    with pytest.raises(AssertionError, match=f"wrong precision.*{part}"):
        checks.precisions(Server(folder), trainer)


def test_nothing_leaves_the_machine(tmp_path):
    Server(Trainer(Case("llama", "rowwise"), tmp_path).export())
    assert not is_usage_stats_enabled() and huggingface_hub.is_offline_mode()
    sockets = psutil.Process().net_connections()
    ends = [end for socket in sockets for end in (socket.laddr, socket.raddr) if end]
    assert ends and all(ipaddress.ip_address(end.ip).is_loopback for end in ends)
