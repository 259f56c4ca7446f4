"""The peak bytes of a Hugging Face Llama's whole training step, beside other ways to train it."""

import contextlib
import functools
import gc
import importlib.util
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from fp8train.bench.live_bytes import LiveBytes
from fp8train.bench.memory import saved_bytes
from fp8train.bench.mixtures import has_transformers
from fp8train.bench.timing import Row
from fp8train.conversion.convert import convert
from fp8train.optim import Fp8AdamW
from fp8train.recipes import DelayedScaling

BASELINE = "fp32 AdamW under autocast"
_ATTENTION = "fp8train_causal"
_GPU_SHARE = 0.85  # of its memory that tensors may take; the allocator needs the rest


class Llama(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    vocabulary: int
    tied: bool
    length: int = 512  # of one sequence


LLAMAS = {
    "Llama-3-8B": Llama(32, 4096, 14336, 32, 8, 128256, tied=False),
    "Llama-3.2-1B": Llama(16, 2048, 8192, 32, 8, 128256, tied=True),
}


class Setup(NamedTuple):
    """One way to train. fp32 weights run under bf16 autocast."""

    dtype: torch.dtype
    optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer]
    prepare: Callable[[nn.Module], object] = lambda model: None
    meta: bool = False  # counted on `meta`, not on fake tensors, which no SwiGLU fuses


def _torchao_layers(model: nn.Module) -> None:
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")


def _torchao_adamw(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    from torchao.optim import AdamWFp8

    return AdamWFp8(parameters)


_adamw = functools.partial(torch.optim.AdamW, fused=True)
_fused = functools.partial(convert, fuse=True)
_recomputing = functools.partial(_fused, recipe=DelayedScaling(recompute_weight=True))
SETUPS = {
    "ours": Setup(torch.bfloat16, Fp8AdamW, _fused, meta=True),
    "recomputing": Setup(torch.bfloat16, Fp8AdamW, _recomputing, meta=True),
    BASELINE: Setup(torch.float32, _adamw),
    "bf16 AdamW": Setup(torch.bfloat16, _adamw),
    "torchao": Setup(torch.bfloat16, _torchao_adamw, _torchao_layers),
}


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Causal flash attention, as transformers' "sdpa" runs on a GPU.

    Without values to read, "sdpa" builds a dense mask, and on `meta` it keeps the scores too.
    """
    if query.is_meta:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        mixed, _ = flash(query, key, value, is_causal=True)
    else:
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
    return mixed.transpose(1, 2).contiguous(), None


def build(llama: Llama, setup: Setup, device: torch.device) -> nn.Module:
    from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig

    AttentionInterface.register(_ATTENTION, _attention)
    config = LlamaConfig(
        num_hidden_layers=llama.layers,
        hidden_size=llama.width,
        intermediate_size=llama.mlp_width,
        num_attention_heads=llama.heads,
        num_key_value_heads=llama.key_heads,
        vocab_size=llama.vocabulary,
        tie_word_embeddings=llama.tied,
        use_cache=False,
    )
    with device:
        model: Any = AutoModelForCausalLM.from_config(
            config, dtype=setup.dtype, attn_implementation=_ATTENTION
        )
    setup.prepare(model)
    return model.train()


def _autocast(setup: Setup, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    mixed = setup.dtype == torch.float32
    return torch.autocast(device.type, torch.bfloat16) if mixed else contextlib.nullcontext()


def training(llama: Llama, setup: Setup, batch: int, device: torch.device) -> Callable[[], None]:
    """A function that takes one step, in eager mode, and frees the gradients."""
    model = build(llama, setup, device)
    optimizer = setup.optimizer(model.parameters())
    ids = torch.randint(llama.vocabulary, (batch, llama.length), device=device)

    def step() -> None:
        with _autocast(setup, device):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@contextlib.contextmanager
def _without_memory(setup: Setup) -> Iterator[torch.device]:
    """`meta` has neither autocast nor torch's fused AdamW, so the peers take fake tensors."""
    if setup.meta:
        yield torch.device("meta")
        return
    # torchao compiles its optimizer's step.
    with FakeTensorMode(allow_non_fake_inputs=True), torch.compiler.set_stance("force_eager"):
        yield torch.device("cpu")


def counted_peak(llama: Llama, setup: Setup, batch: int) -> int:
    """Of the second step, since the first makes the optimizer's state only at its end."""
    with _without_memory(setup) as device, LiveBytes() as live:
        step = training(llama, setup, batch, device)
        step()
        live.reset_peak()
        step()
    return live.peak


def allocated_peak(llama: Llama, setup: Setup, batch: int) -> int:
    """The same on a GPU, from its allocator."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    step = training(llama, setup, batch, torch.device("cuda"))
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before


def _free_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


class Balance(NamedTuple):
    """A batch at which the baseline's state and activations weigh about the same."""

    batch: int
    state: int  # weights, gradients and both moments
    activations: int  # saved for backward, without autocast's copies of the weights


def balance(llama: Llama) -> Balance:
    setup = SETUPS[BASELINE]
    with _without_memory(setup) as device, _autocast(setup, device):
        model = build(llama, setup, device)
        batches = (torch.zeros(size, llama.length, dtype=torch.long) for size in (2, 3))
        fewer, more = (saved_bytes(model, ids, labels=ids) for ids in batches)
    state = 4 * sum(parameter.nbytes for parameter in model.parameters())
    batch = max(round(state / (more - fewer)), 1)
    return Balance(batch, state, batch * (more - fewer))


def peaks(device_name: str, llama: Llama, name: str) -> list[Row]:
    """From the allocator if every contender fits in the GPU, and otherwise counted."""
    case = f"whole step, {name}"
    if not has_transformers():
        return [{"case": case, "note": "transformers is not installed"}]
    setups, (batch, state, activations) = dict(SETUPS), balance(llama)
    notes = [f"baseline: {state / 2**30:.1f} GiB state, {activations / 2**30:.1f} GiB activations"]
    if importlib.util.find_spec("torchao") is None:
        del setups["torchao"]
        notes.append("torchao is not installed")
    sizes = {key: counted_peak(llama, setup, batch) for key, setup in setups.items()}
    method = "counted by storage"
    if device_name == "cuda" and max(sizes.values()) < _GPU_SHARE * _free_bytes():
        sizes = {key: allocated_peak(llama, setup, batch) for key, setup in setups.items()}
        method = "from the GPU's allocator"
    shape, recomputing = (batch, llama.length), sizes.pop("recomputing")
    return [
        {"case": case, "shape": shape, "bytes": sizes, "note": "; ".join([method, *notes])},
        {
            "case": "  with recompute_weight=True",
            "shape": shape,
            "bytes": sizes | {"ours": recomputing},
            "note": method,
        },
    ]
