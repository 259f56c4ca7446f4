"""A folder in vLLM's own model class, through its config parser, loader and weight reload."""

import contextlib
import gc
from unittest import mock

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.v1.worker.workspace import init_workspace_manager

import serving_tests.vllm_loader.stand_ins  # noqa: F401

UNWRITTEN = 0xFF  # NaN in every float type, and in E8M0


def stored_parameters(model):
    """All parameters but attention's, which are optional KV-cache scales and derived copies."""
    for name, module in model.named_modules():
        if not isinstance(module, Attention | MLAAttention):
            yield from module.named_parameters(name, recurse=False)


class _Loader(DefaultModelLoader):
    """Finds what the folder leaves unwritten, which vLLM does not report in a quantized model."""

    def load_weights(self, model, model_config):
        raw = {name: p.data[..., None].view(torch.uint8) for name, p in stored_parameters(model)}
        for data in raw.values():
            data.fill_(UNWRITTEN)
        super().load_weights(model, model_config)
        # In packed FP4 that byte is a valid pair, so there it takes a whole row of them.
        runs = {name: data[..., 0] if "packed" in name else data for name, data in raw.items()}
        unloaded = [name for name, data in runs.items() if (data == UNWRITTEN).all(-1).any()]
        assert not unloaded, f"left unloaded: {unloaded}"


class Server:
    def __init__(self, folder):
        arguments = EngineArgs(
            model=str(folder),
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=256,
            compilation_config={"custom_ops": ["none"]},
        )
        # The engine, which is never started, would need Triton for the CPU.
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            self.config = arguments.create_engine_config()
        with set_current_vllm_config(self.config):
            if not torch.distributed.is_initialized():
                store = folder.parent / "process-group"
                distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
                init_workspace_manager(torch.device("cpu"))
            distributed.destroy_model_parallel()  # only a mixture's config makes the expert group
            distributed.ensure_model_parallel_initialized(1, 1)
            gc.freeze()  # or the loader's two collections would take most of its time
            loader = _Loader(self.config.load_config)
            self.model = loader.load_model(self.config, self.config.model_config)

    @contextlib.contextmanager
    def running(self):
        with (
            torch.no_grad(),
            set_current_vllm_config(self.config),
            set_forward_context(None, self.config),
        ):
            yield

    def reload(self, weights):
        with self.running():
            reload_weights(self.config, self.model, weights, None, is_checkpoint_format=True)
