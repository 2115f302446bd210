#!/usr/bin/env python3
"""Records one of the programs in programs.py as a trace, from PyTorch's memory history."""

import argparse
import csv
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from programs import PROGRAMS


def to_rows(history: Iterable[dict[str, Any]]) -> Iterator[tuple[str, int, int, int]]:
    """A free stands where PyTorch knew that every stream was done with the block."""
    streams: dict[int, int] = {}
    live: dict[int, tuple[int, int, int]] = {}
    allocations = 0
    for event in history:
        if event["action"] == "alloc":
            stream = streams.setdefault(event["stream"], len(streams))
            live[event["addr"]] = (allocations, event["size"], stream)
            allocations += 1
            yield ("alloc", *live[event["addr"]])
        elif event["action"] == "free_completed":
            yield ("free", *live.pop(event["addr"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("folder", type=Path, help="receives PROGRAM.csv")
    parser.add_argument(
        "--allocations", type=int, default=25_000, help="stop after the step that reaches this many"
    )
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    torch.cuda.init()
    torch.set_default_device("cuda")
    torch.cuda.memory._record_memory_history(context=None, stacks="python")
    program, batch = PROGRAMS[args.program]
    for _ in program(batch):
        if torch.cuda.memory_stats()["allocation.all.allocated"] >= args.allocations:
            history = torch.cuda.memory._snapshot()["device_traces"][0]
            break

    with (args.folder / f"{args.program}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["op", "id", "bytes", "stream"])
        writer.writerows(to_rows(history))
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    print(f"{args.program}: peak of {peak} live bytes")


if __name__ == "__main__":
    main()
