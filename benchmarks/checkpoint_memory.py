"""Extra memory and time of save, export and import, by file size. Linux only.

    python benchmarks/checkpoint_memory.py [--megabytes 200 2000] [--shard-megabytes 64]

Each operation runs in a process of its own, after a warm-up on a one-layer model. Extra memory is
the process's peak resident size less its resident size just before the operation. The largest
size needs twice as much memory, and three times as much disk. Exits with 1 if an operation
needs two shards or more.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from fp8train import checkpoint, convert
from fp8train.checkpoint.importing import import_checkpoint

WIDTH = 1024
LAYER_BYTES = 10 * WIDTH**2  # four square matrices, and three of twice that size
OPERATIONS = ("save", "export", "import")


def build(layers: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=8,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    noise = torch.randn(2 * WIDTH**2, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.view(-1).copy_(noise[: parameter.numel()])
    convert(model, "rowwise")
    return model


def prepare(operation: str, folder: Path, layers: int, shard_size: int) -> Callable[[], object]:
    """Each operation reads what the one before it wrote."""
    saved, served = folder / "saved.safetensors", folder / "served"
    if operation == "export":
        return lambda: checkpoint.export(saved, served, base=folder, shard_size=shard_size)
    if operation == "import":
        return lambda: import_checkpoint(served, folder / "in.safetensors", shard_size=shard_size)
    model = build(layers)
    model.config.save_pretrained(folder)
    return lambda: checkpoint.save(model, saved, shard_size=shard_size)


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(operation: str, folder: Path, layers: int, shard_size: int) -> tuple[int, float, float]:
    warnings.simplefilter("ignore")
    prepare(operation, folder / "warm-up", 1, shard_size)()
    run = prepare(operation, folder / "timed", layers, shard_size)
    before, wall, cpu = resident("VmRSS"), time.perf_counter(), time.process_time()
    run()
    return resident("VmHWM") - before, time.perf_counter() - wall, time.process_time() - cpu


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--shard-megabytes", type=int, default=64)
    args = parser.parse_args()
    shard_size, worst = args.shard_megabytes * 10**6, 0.0
    print("operation  file MB  extra MB  shards  wall s  CPU s  CPU s/GB")
    for megabytes in args.megabytes:
        layers = max(1, round(megabytes * 10**6 / LAYER_BYTES))
        size = layers * LAYER_BYTES
        with tempfile.TemporaryDirectory() as folder:
            for operation in OPERATIONS:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    job = (operation, Path(folder), layers, shard_size)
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
