#!/usr/bin/env python3
"""Times usmm and its peers in one run, and says which targets are met.

The exit status is 0 whatever the figures are, 1 if usmm failed a row, and 2 for bad usage.
"""

import argparse
import json
import os
import re
import sys
import time
from contextlib import closing
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path

import plan
import report
from workers import Workers

ROOT = Path(__file__).resolve().parent.parent


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], required=True)
    add("--rows", nargs="+", default=["*"], metavar="GLOB", help="such as 'speed/*' or '*/gpt2*'")
    add("--allocators", nargs="+", default=["*"], metavar="GLOB", help="such as 'usmm*' 'rmm-*'")
    add("--traces", nargs="+", type=Path, metavar="CSV", help="default: all in traces/")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    add("--bin", type=Path, default=ROOT / "build/bin", metavar="DIR", help="the built workers")
    add(
        "--limit",
        type=float,
        default=0.8,
        metavar="SECONDS",
        help="an allocator starts no further round of a trace after this long, "
        "and is stopped after 20 times as long on any row (default: %(default)s)",
    )
    add("--quick", action="store_true", help="shrink all but the traces, only to see that they run")
    add("--list", action="store_true", help="print the rows and their allocators, and stop")
    return parser


def matches(name: str, globs: list[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def shrink(workload: plan.Workload) -> plan.Workload:
    if workload.trace:
        return workload
    if workload.pattern == "pin":
        return replace(workload, max_bytes=64 * plan.MIB)
    return replace(
        workload, live=min(workload.live, 20), streams=min(workload.streams, 10), steps=200
    )


def describe_host() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else os.uname().machine}, {len(os.sched_getaffinity(0))} cores"


def measure(rows: list[plan.Row], workers: Workers) -> list[report.Result]:
    """Rows with the same workload share its figures, which are taken back to back."""
    names: dict[plan.Workload, dict[str, None]] = {}
    for row in rows:
        running = (name for name in row.allocators if name in workers.about)
        names.setdefault(row.workload, {}).update(dict.fromkeys(running))
    figures = {}
    try:
        for number, workload in enumerate(names, 1):
            if sys.stderr.isatty():
                print(f"Workload {number} of {len(names)}", end="\r", file=sys.stderr)
            figures[workload] = workers.measure(workload, list(names[workload]))
    except KeyboardInterrupt:
        print(f"Interrupted after {len(figures)} of {len(names)} workloads.", file=sys.stderr)
    return [
        asdict(row)
        | {
            "id": row.id,
            "figures": {k: v for k, v in figures[row.workload].items() if k in row.allocators},
        }
        for row in rows
        if row.workload in figures
    ]


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    traces = args.traces or [
        *sorted(ROOT.glob("traces/*.csv")),
        *sorted(ROOT.glob("traces/*/*.csv")),
    ]
    for trace in traces:
        if not trace.is_file():
            parser.error(f"no such trace: {trace}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"no such folder: {args.json.parent}")
    rows = [
        replace(row, workload=shrink(row.workload)) if args.quick else row
        for row in plan.rows(traces, gpu=args.device != "cpu")
        if matches(row.id, args.rows) and matches(row.subject, args.allocators)
    ]
    if not rows:
        parser.error("no row matches --rows and has its usmm among --allocators; see --list")
    if args.list:
        print("\n".join(f"{row.id}: {' '.join(row.allocators)}" for row in rows))
        return 0

    start = time.monotonic()
    wanted = dict.fromkeys(name for row in rows for name in row.allocators)
    names = [name for name in wanted if matches(name, args.allocators)]
    with closing(Workers(names, plan.programs(args.bin), args.device, args.limit)) as workers:
        runnable = [row for row in rows if row.subject in workers.about]
        if not runnable:
            name = rows[0].subject
            parser.exit(1, f"{name} cannot run from {args.bin}: {workers.missing[name]}\n")
        results = measure(runnable, workers)
    run = {
        "device": args.device,
        "host": describe_host(),
        "seconds": time.monotonic() - start,
        "seconds_by_allocator": workers.seconds,
        "allocators": workers.about,
        "missing": workers.missing,
        "left_out": [row.id for row in rows if row.id not in {each["id"] for each in results}],
        "rows": results,
    }
    for row in results:
        ratio = report.ratio(row)
        row |= {"ratio": ratio and asdict(ratio), "met": report.meets(row)}
    run["targets"] = [{"target": a, "measured": b, "met": c} for a, b, c in report.targets(run)]
    if args.json:
        args.json.write_text(json.dumps(run, indent=1) + "\n")
    print(report.render(run))
    return any("error" in row["figures"][row["subject"]] for row in results)


if __name__ == "__main__":
    sys.exit(main())
