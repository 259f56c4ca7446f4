"""Extra memory and time of save, export and import, by file size. Linux only.

    python benchmarks/checkpoint_memory.py [--megabytes 200 2000] [--shard-megabytes 64]
    python benchmarks/checkpoint_memory.py --experts

Each operation runs in a process of its own, after a warm-up on a one-layer model. Extra memory is
the process's peak resident size less its resident size just before the operation. The largest
size needs twice as much memory, and three times as much disk. Exits with 1 if an operation
needs two shards or more. With --experts, nearly all of the file is one layer's stacked experts,
it is exported as bf16, and import reads the native file.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

from fp8train import checkpoint, convert
from fp8train.checkpoint.importing import import_checkpoint

WIDTH = 1024
LAYER_BYTES = 10 * WIDTH**2  # four square matrices, and three of twice that size
EXPERT_BYTES = 3 * WIDTH**2
OPERATIONS = ("save", "export", "import")


def build(count: int, experts: bool) -> Any:
    """A model of `count` layers, or of one layer with `count` experts."""
    sizes: dict[str, Any] = {"vocab_size": 256, "hidden_size": WIDTH, "num_attention_heads": 8}
    config: Any = LlamaConfig(intermediate_size=2 * WIDTH, num_hidden_layers=count, **sizes)
    if experts:
        sizes |= {"num_local_experts": count, "num_experts_per_tok": 1}
        config = MixtralConfig(intermediate_size=WIDTH, num_hidden_layers=1, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config).bfloat16()
    noise = torch.randn(2 * WIDTH**2, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        for piece in parameter.data.view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)])
    convert(model, "rowwise")
    return model


def prepare(
    operation: str, folder: Path, count: int, shard_size: int, experts: bool
) -> Callable[[], object]:
    """Each operation reads what the one before it wrote."""
    saved, served = folder / "saved.safetensors", folder / "served"
    if operation == "export":
        format = "bf16" if experts else "compressed-tensors"
        return lambda: checkpoint.export(
            saved, served, format=format, base=folder, shard_size=shard_size
        )
    if operation == "import":
        source = saved if experts else served
        return lambda: import_checkpoint(source, folder / "in.safetensors", shard_size=shard_size)
    model = build(count, experts)
    model.config.save_pretrained(folder)
    return lambda: checkpoint.save(model, saved, shard_size=shard_size)


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(
    operation: str, folder: Path, count: int, shard_size: int, experts: bool
) -> tuple[int, float, float]:
    warnings.simplefilter("ignore")
    prepare(operation, folder / "warm-up", 1, shard_size, experts)()
    run = prepare(operation, folder / "timed", count, shard_size, experts)
    before, wall, cpu = resident("VmRSS"), time.perf_counter(), time.process_time()
    run()
    return resident("VmHWM") - before, time.perf_counter() - wall, time.process_time() - cpu


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--shard-megabytes", type=int, default=64)
    parser.add_argument("--experts", action="store_true")
    args = parser.parse_args()
    shard_size, worst = args.shard_megabytes * 10**6, 0.0
    print("operation  file MB  extra MB  shards  wall s  CPU s  CPU s/GB")
    for megabytes in args.megabytes:
        unit = EXPERT_BYTES if args.experts else LAYER_BYTES
        count = max(1, round(megabytes * 10**6 / unit))
        size = count * unit
        with tempfile.TemporaryDirectory() as folder:
            for operation in OPERATIONS:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    job = (operation, Path(folder), count, shard_size, args.experts)
                    extra, wall, cpu = pool.apply(measure, job)
                worst = max(worst, extra / shard_size)
                print(
                    f"{operation:9}  {size / 1e6:7.0f}  {extra / 1e6:8.0f}  "
                    f"{extra / shard_size:6.2f}  {wall:6.1f}  {cpu:5.1f}  {cpu * 1e9 / size:8.1f}",
                    flush=True,
                )
    return int(worst >= 2)


if __name__ == "__main__":
    raise SystemExit(main())
