"""The workers that live in Python: PyTorch and CuPy, with their own allocators or usmm's hook.

    frameworks.py ALLOCATOR TORCH_WORKER_LIBRARY DEVICE

They speak as harness/main.cc does.
"""

import csv
import ctypes
import importlib
import json
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

Script = list[tuple[int, int, Any]]  # A slot, its new size or 0 to free it, a stream to switch to.


def reply(**answer: object) -> None:
    print(json.dumps(answer), flush=True)


def serve_torch(library: str, *, hook: bool) -> None:
    if hook:
        importlib.import_module("usmm").torch.install()
        importlib.import_module("torch").cuda.init()
    ctypes.CDLL(library).main(2, (ctypes.c_char_p * 3)(b"torch", b"cuda", None))


def read_script(path: str, cupy: Any) -> tuple[Script, int]:
    """Also returns the number of allocations."""
    script: Script = []
    slots: dict[str, int] = {}
    streams = {"0": cupy.cuda.Stream.null}
    current = None
    with Path(path).open(newline="") as file:
        for row in csv.DictReader(file):
            if row["op"] == "free":
                script.append((slots[row["id"]], 0, None))
            elif row["op"] == "alloc":
                if row["stream"] not in streams:
                    streams[row["stream"]] = cupy.cuda.Stream(non_blocking=True)
                stream = streams[row["stream"]]
                slot = slots.setdefault(row["id"], len(slots))
                script.append((slot, int(row["bytes"]), None if stream is current else stream))
                current = stream
    return script, sum(1 for _, size, _ in script if size)


def play(script: Script, allocate: Any, times: list[int] | None = None) -> float:
    """Returns the seconds taken. Dropping a pointer is how CuPy frees it."""
    slots = [None] * len(script)
    clock = time.perf_counter_ns
    start = clock()
    for slot, size, stream in script:
        if stream is not None:
            stream.use()
        slots[slot] = allocate(size) if size else None
        if times is not None:
            times.append(clock())
    return (clock() - start) / 1e9


def serve_cupy(*, hook: bool) -> None:
    cupy = importlib.import_module("cupy")
    release = cupy.get_default_memory_pool().free_all_blocks
    if hook:
        usmm = importlib.import_module("usmm")
        usmm.cupy.install()
        release = usmm.trim
    cupy.cuda.runtime.deviceSynchronize()
    reply(about=f"CuPy {cupy.__version__}")
    scripts: dict[str, tuple[Script, int]] = {}
    for job in map(json.loads, sys.stdin):
        if job["trace"] not in scripts:
            scripts = {job["trace"]: read_script(job["trace"], cupy)}
        script, allocations = scripts[job["trace"]]
        first = play(script, cupy.cuda.alloc)
        second = play(script, cupy.cuda.alloc)
        p999 = 0
        if job["passes"] >= 3:
            times: list[int] = []
            play(script, cupy.cuda.alloc, times)
            p999 = sorted(b - a for a, b in pairwise(times))[-1 - len(times) // 1000]
        cupy.cuda.runtime.deviceSynchronize()
        release()
        reply(first_pass_ms=1e3 * first, ns_per_pair=[1e9 * second / allocations], p999_ns=p999)


def main() -> None:
    name, library, _ = sys.argv[1:]
    try:
        if name.endswith("torch"):
            serve_torch(library, hook=name != "torch")
        else:
            serve_cupy(hook=name != "cupy")
    except Exception as error:  # Whatever it is, run.py reports it and goes on.
        reply(error=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
