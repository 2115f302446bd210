"""What is measured: the allocators, the workloads, and the rows that compare them."""

import ctypes.util
import sys
from dataclasses import dataclass, replace
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True)
class Program:
    """A worker process. Allocators with the same one share it."""

    command: tuple[str, ...]
    needs: Path
    environment: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Workload:
    kind: str = "device"

    trace: str = ""  # A file to replay. Without one, the workload is churn.
    cap_factor: float = 0  # The pool's cap is this times the peak of live bytes, plus cap_extra.
    cap_extra: int = 0
    passes: int = 3  # 1 stops after growth, and 2 leaves out the percentile.

    # "other-thread" and "other-stream" say who frees; "query" only asks about interior pointers;
    # "weigh" also measures host memory; "pin" times one block of max_bytes from a new pool.
    # For a trace, "settle" gives only the peak of reserved memory over all its passes, and "fill"
    # queues a fill on each block and times each pass to the end of that work.
    pattern: str = ""
    live: int = 0  # Blocks, for each thread.
    min_bytes: int = 0
    max_bytes: int = 0
    threads: int = 1
    streams: int = 1  # For each thread. With more than 1, a trace's blocks are dealt to them.
    steps: int = 200_000  # In a round, unless they take longer than `seconds`.

    touch: bool = False  # Writes each block's first byte.
    seconds: float = 0.04


@dataclass(frozen=True)
class Row:
    table: str
    name: str
    workload: Workload
    subject: str = "usmm"
    peers: tuple[str, ...] = ()  # The target is against the best of these.
    target: float = 0  # The least ratio of that peer's figure to the subject's; 0 for none.
    others: tuple[str, ...] = ()  # Shown beside them.

    @property
    def id(self) -> str:
        return f"{self.table}/{self.name}"

    @property
    def allocators(self) -> tuple[str, ...]:
        return (self.subject, *self.peers, *self.others)


STREAM_ORDERED = ("torch", "torch-expandable", "cuda-pool", "rmm-pool", "rmm-binning", "rmm-arena")

# Each malloc's library, and settings that stop it from giving memory back, as usmm does not.
MALLOCS: dict[str, tuple[str, dict[str, str]]] = {
    "glibc": ("c", {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}),
    "jemalloc": ("jemalloc", {"MALLOC_CONF": "dirty_decay_ms:-1,oversize_threshold:0"}),
    "mimalloc": (
        "mimalloc",
        {
            "MIMALLOC_RESERVE_OS_MEMORY": "32GiB",  # Or each large block is its own mmap.
            "MIMALLOC_ALLOW_DECOMMIT": "0",
            "MIMALLOC_PURGE_DELAY": "-1",  # The same, from version 2.1.
        },
    ),
    "tcmalloc": (
        "tcmalloc_minimal",
        {"TCMALLOC_RELEASE_RATE": "0", "TCMALLOC_LARGE_ALLOC_REPORT_THRESHOLD": str(1 << 40)},
    ),
}


def programs(folder: Path) -> dict[str, Program]:
    """The worker of each allocator, given the folder of the built ones."""

    def built(name: str, **environment: str) -> Program:
        path = folder / f"usmm_bench_{name}"
        return Program((str(path),), path, tuple(environment.items()))

    def framework(name: str, **environment: str) -> Program:
        script, library = Path(__file__).with_name("frameworks.py"), folder / "usmm_bench_torch.so"
        command = (sys.executable, str(script), name, str(library))
        return Program(command, library if "torch" in name else script, tuple(environment.items()))

    found = {"usmm": built("usmm"), "harness": built("malloc"), "umf": built("umf")}
    for name in ("c", "std", "pmr", "bare", "plain", "driver", "uncapped"):
        found[f"usmm-{name}"] = built("usmm")
    for name in ("cuda-pool", "cuda-plain"):
        found[name] = built("cuda")
    for name in ("rmm-pool", "rmm-growing", "rmm-binning", "rmm-arena"):
        found[name] = built("rmm")
    for name in ("torch", "usmm-torch", "cupy", "usmm-cupy"):
        found[name] = framework(name)
    found["torch-expandable"] = framework("torch", PYTORCH_ALLOC_CONF="expandable_segments:True")
    for name, (library, settings) in MALLOCS.items():
        if name == "glibc":
            found[name] = built("malloc", **settings)
        elif soname := ctypes.util.find_library(library):
            found[name] = built("malloc", LD_PRELOAD=soname, **settings)
    return found


def rows(traces: list[Path], *, gpu: bool) -> list[Row]:
    def churn(live: int, min_bytes: int, max_bytes: int) -> Workload:
        workload = Workload(live=live, min_bytes=min_bytes, max_bytes=max_bytes)
        # Page faults die down slowly, so a warm-up cut short would be unfair to a malloc.
        return workload if gpu else replace(workload, touch=True, steps=500_000, seconds=0.5)

    main = {
        "pair": churn(1, 4 * KIB, 4 * KIB),
        "small": churn(10_000, 256, MIB),
        "large": churn(500, MIB, 64 * MIB),
        "many": churn(100_000, 256, 64 * KIB),
        "threads": replace(churn(1_000, 256, MIB), threads=8),
    }
    replays = {path.stem: Workload(trace=str(path), touch=not gpu) for path in traces}
    main |= replays
    peers = STREAM_ORDERED if gpu else tuple(MALLOCS)
    others = ("umf", "harness") if gpu else ("harness",)
    targets = {"large": 2, "small": 1 / 1.5, "many": 1 / 1.5}
    if gpu:
        targets = {"pair": 2.5, "small": 2, "large": 6, "many": 2, "threads": 15}
        targets |= dict.fromkeys(replays, 2.5)

    plan = [
        Row("speed", name, workload, "usmm", peers, targets.get(name, 0), others)
        for name, workload in main.items()
    ]
    for name in ("pair", "small", *list(replays)[:2]):
        plan += [
            Row("interfaces", f"C {name}", main[name], "usmm-c", peers, targets.get(name, 0)),
            Row("interfaces", f"bare handle {name}", main[name], "usmm-bare", peers, 2 * gpu),
        ]
    plan += _path_rows(main, gpu=gpu)
    for name, workload in replays.items():
        plan += _trace_rows(name, workload, gpu=gpu)
    return plan


def _path_rows(main: dict[str, Workload], *, gpu: bool) -> list[Row]:
    driver = ("cuda-plain",) if gpu else ("tcmalloc",)
    few = replace(main["small"], live=200, max_bytes=256 * KIB)  # About 8 MiB live.
    plan = []
    for kind, target in (("device", 100), ("host", 50), ("shared", 50)):
        for name, workload in (("pair", main["pair"]), ("churn", few)):
            workload = replace(workload, kind=kind)
            plan += [
                Row("paths", f"plain {kind} {name}", workload, "usmm-plain", driver, target * gpu),
                Row("paths", f"async {kind} {name}", workload, "usmm", driver),
            ]
    for name, subject in (("std::allocator", "usmm-std"), ("std::pmr on a stream", "usmm-pmr")):
        workload = replace(few, kind="host")
        plan.append(Row("interfaces", f"{name}, host", workload, subject, driver, 50 * gpu))

    if gpu:
        pin = Workload(kind="host", pattern="pin", max_bytes=2 * GIB)
        plan.append(Row("pinning", "2 GiB", pin, "usmm-plain", driver, 5))

    # PyTorch cannot free on another stream, and RMM's pool and arena lose to its bins here.
    peers = ("cuda-pool", "rmm-binning") if gpu else tuple(MALLOCS)
    small, many = main["small"], replace(main["many"], pattern="weigh", touch=False, seconds=0.15)
    for name, workload in (
        ("free by another thread", replace(small, pattern="other-thread", threads=2)),
        ("free on another stream", replace(small, pattern="other-stream")),
        ("1,000 streams", replace(small, streams=1000, max_bytes=64 * KIB)),
    ):
        plan.append(Row("paths", name, workload, "usmm", peers))
    asked = ("cuda-pool", "umf") if gpu else ()
    plan.append(Row("paths", "pointer query", replace(small, pattern="query"), "usmm", asked))
    for live in (100_000, 1_000_000):
        peers = ("rmm-binning",) if gpu else ()
        plan.append(Row("scale", f"{live:,} live", replace(many, live=live), "usmm", peers))
    return plan


def _trace_rows(name: str, trace: Workload, *, gpu: bool) -> list[Row]:
    expandable = ("torch-expandable",) if gpu else ()
    growing = ("torch", "cuda-pool", "umf") if gpu else ()
    sized = (*growing, "rmm-growing") if gpu else ()
    settle = replace(trace, pattern="settle", passes=4)
    plan = [
        Row("first-pass", name, trace, "usmm", expandable or tuple(MALLOCS), 1 * gpu, growing),
        Row("memory", name, settle, "usmm", expandable, 1 * gpu, sized),
        Row("memory-plain", name, settle, "usmm-plain"),
        Row("memory-streams", name, replace(settle, streams=128)),
        Row("tight-cap", name, replace(trace, cap_factor=1.01, cap_extra=32 * MIB, passes=1)),
        Row("at-cap", name, replace(trace, cap_factor=1.03), "usmm", expandable),
    ]
    if gpu:
        filled = replace(trace, pattern="fill", cap_factor=1.03, passes=2)
        plan += [
            Row("filled", name, filled, "usmm", ("usmm-uncapped",), 1 / 1.03, expandable),
            Row("filled-first", name, filled, "usmm", ("usmm-uncapped",), 1 / 1.15, expandable),
            Row("driver", name, trace, "usmm-driver", ("cuda-pool",), 1 / 1.2),
            Row("hooks", f"PyTorch {name}", trace, "usmm-torch", ("torch", *expandable), 2),
            Row("hooks", f"CuPy {name}", trace, "usmm-cupy", ("cupy",), 2),
        ]
    return plan
