"""Trains a transformer on sequences of varying length, under usmm and PyTorch's own allocators.

    python python/benchmarks/train.py

Each allocator has a process of its own. They take turns on the GPU, so that all see the same drift.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

ALLOCATORS = ("default", "expandable", "usmm")


@dataclasses.dataclass(frozen=True)
class Model:
    layers: int
    width: int
    vocabulary: int
    batch: int
    longest: int


MODELS = {
    "small": Model(layers=4, width=256, vocabulary=4096, batch=8, longest=256),  # Host-bound.
    "large": Model(layers=12, width=768, vocabulary=32768, batch=16, longest=1024),  # GPU-bound.
}


@dataclasses.dataclass(frozen=True)
class Run:
    losses: list[float]
    step_ms: float
    peak_live_bytes: int
    peak_reserved_bytes: int


def worker(allocator: str, deterministic: bool = False) -> ProcessPoolExecutor:
    """Returns a fresh process that uses `allocator`."""
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, spawn, _set_up, (allocator, deterministic))


def _set_up(allocator: str, deterministic: bool) -> None:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{allocator == 'expandable'}"
    if deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    if allocator == "usmm":
        import usmm

        usmm.torch.install()
    torch.use_deterministic_algorithms(deterministic)
    # cuDNN's attention compiles a kernel for each new length, which would be most of the time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda.init()


def build(model: Model, dropout: float = 0.1) -> Any:
    """Returns the network, with the same weights every time."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    heads, hidden = model.width // 64, 4 * model.width
    with torch.device("cuda"):
        return nn.Sequential(
            nn.Embedding(model.vocabulary, model.width),
            *(
                nn.TransformerEncoderLayer(
                    model.width, heads, hidden, dropout, "gelu", batch_first=True, norm_first=True
                )
                for _ in range(model.layers)
            ),
            nn.LayerNorm(model.width),
            nn.Linear(model.width, model.vocabulary),
        )


def train(model: Model, steps: int, seed: int = 0) -> Run:
    """Trains from an empty cache, so the time includes the allocator's growth."""
    import torch

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    network = build(model)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-3)
    lengths = random.Random(seed)
    losses = []
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        shape = model.batch, lengths.randint(model.longest // 8, model.longest)
        tokens = torch.randint(model.vocabulary, shape, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(
                network(tokens).flatten(0, 1), (tokens // 2).flatten()
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    torch.cuda.synchronize()
    step_ms = (time.perf_counter() - start) * 1000 / steps
    stats = torch.cuda.memory_stats()
    return Run(
        torch.stack(losses).tolist(),
        step_ms,
        stats["requested_bytes.all.peak"],
        stats["reserved_bytes.all.peak"],
    )


def _measure(model: Model, steps: int, seed: int) -> Run:
    import torch

    run = train(model, steps, seed)
    torch.cuda.empty_cache()  # The next allocator gets the whole card too.
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="each has other sequence lengths")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    print("| Model | Allocator | ms a step: median (range) | Peak reserved, MiB | Over peak live |")
    print("|---|---|---|---|---|")
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(worker(name)) for name in ALLOCATORS}
        for label, model in MODELS.items():
            for warm_up in [w.submit(_measure, model, 10, -1) for w in workers.values()]:
                warm_up.result()
            runs: dict[str, list[Run]] = {name: [] for name in ALLOCATORS}
            for seed in range(options.rounds):
                for name, process in workers.items():
                    runs[name].append(process.submit(_measure, model, options.steps, seed).result())
            for name, results in runs.items():
                times = [run.step_ms for run in results]
                peaks = ", ".join(f"{run.peak_reserved_bytes >> 20}" for run in results)
                waste = statistics.mean(r.peak_reserved_bytes / r.peak_live_bytes for r in results)
                print(
                    f"| {label} | {name} | {statistics.median(times):.2f} "
                    f"({min(times):.2f} to {max(times):.2f}) | {peaks} | {waste:.3f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
