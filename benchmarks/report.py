"""Turns a run's JSON into ratios, verdicts and tables. The tables are Markdown, padded to read."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

Run = dict[str, Any]
Result = dict[str, Any]  # A Row of plan.py, with "figures" for each allocator that ran.

TITLES = {
    "speed": "Speed: ns for one free and one allocation",
    "first-pass": "First pass over a trace, growth included: ms",
    "memory": "Memory: peak reserved over peak live, after four passes",
    "memory-plain": "The same with plain calls",
    "memory-streams": "The same with the blocks dealt to 128 streams",
    "tight-cap": "Under a cap of 1.01 x peak live + 32 MiB: ms for the first pass",
    "at-cap": "Under a cap of 1.03 x peak live: ns",
    "filled": "Under that cap, with a fill queued on every block: ns until the work is done",
    "filled-first": "The same for the first pass: ms",
    "pinning": "Pinning new host memory: ms",
    "interfaces": "Other interfaces: ns",
    "hooks": "Framework hooks: ns",
    "driver": "The driver strategy: ns",
    "paths": "Other paths: ns",
    "scale": "Many live blocks: ns",
}
METRICS = {
    "first-pass": "first_pass_ms",
    "tight-cap": "first_pass_ms",
    "filled-first": "first_pass_ms",
    "pinning": "pin_ms",
}
FILLED = ("filled", "filled-first")
# The tables of memory: the calls that each makes, and the most mean waste that it may show.
MEMORY = {
    "memory": ("async calls", 0.035),
    "memory-plain": ("plain calls", 0.07),
    "memory-streams": ("128 streams", 0.07),
}
WORST_WASTE = 0.08  # Of any one trace, with async calls.


def values(row: Result, name: str) -> list[float]:
    """An allocator's figure in each round. Empty if it did not run, or failed."""
    figures = row["figures"].get(name, {})
    if row["table"] not in MEMORY:
        return list(figures.get(METRICS.get(row["table"], "ns_per_pair"), []))
    live = row["figures"][row["subject"]].get("peak_live_bytes")
    return [peak / live[0] for peak in figures.get("peak_reserved_bytes", [])] if live else []


def median(row: Result, name: str) -> float:
    return statistics.median(values(row, name))


@dataclass(frozen=True)
class Ratio:
    """The best peer's figure over usmm's, so more is better. The ends pair the extreme rounds."""

    peer: str
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{_ratio(self.value)}x ({_ratio(self.low)} to {_ratio(self.high)})"


def ratio(row: Result, peers: list[str] | None = None) -> Ratio | None:
    ours = values(row, row["subject"])
    timed = [name for name in peers or row["peers"] if values(row, name)]
    if not ours or not timed:
        return None
    best = min(timed, key=lambda name: median(row, name))
    theirs = values(row, best)
    value = statistics.median(theirs) / statistics.median(ours)
    return Ratio(best, value, min(theirs) / max(ours), max(theirs) / min(ours))


def meets(row: Result) -> bool | None:
    """None if the row has no target, or no peer to judge it by."""
    if "error" in row["figures"][row["subject"]]:
        return False
    if row["table"] == "tight-cap":
        return True
    found = ratio(row)
    return bool(found.value >= row["target"]) if found and row["target"] else None


def table_rows(run: Run, table: str) -> list[Result]:
    return [row for row in run["rows"] if row["table"] == table]


def targets(run: Run) -> list[tuple[str, str, bool]]:
    """The targets that span rows: what each asks, what was measured, and whether it is met."""
    found = []
    speed = table_rows(run, "speed")
    if umf := [(r.value, row["name"]) for row in speed if (r := ratio(row, ["umf"]))]:
        least, name = min(umf)
        found.append(("No slower than UMF on any row", f"{_ratio(least)}x on {name}", least >= 1))
    traces = [r.value for row in speed if row["workload"]["trace"] and (r := ratio(row))]
    if traces:
        mean, goal = statistics.geometric_mean(traces), 2 if run["device"] == "cpu" else 4
        asked = f"{goal}x in the geometric mean of the traces"
        found.append((asked, f"{_ratio(mean)}x", mean >= goal))
    found += _waste_targets(run)
    scale = [row for row in table_rows(run, "scale") if values(row, "usmm")]
    if len(scale) == 2:
        growth = median(scale[1], "usmm") / median(scale[0], "usmm")
        found.append(("Under 2x the cost with 10x the blocks", f"{_ratio(growth)}x", growth < 2))
    for row in scale:
        for size in row["figures"]["usmm"].get("host_bytes_per_block", []):
            found.append(
                (f"Under 100 host bytes a block, {row['name']}", f"{size:.0f}", size < 100)
            )
    return found


def _waste_targets(run: Run) -> list[tuple[str, str, bool]]:
    """A trace that failed has no figure to count, so it makes its table's targets a miss."""
    found = []
    for table, (calls, most) in MEMORY.items():
        rows = table_rows(run, table)
        ran = [row for row in rows if values(row, row["subject"])]
        if not ran:
            continue
        wastes = {row["name"]: median(row, row["subject"]) - 1 for row in ran}
        mean, complete = statistics.mean(wastes.values()), len(ran) == len(rows)
        asked = f"Mean waste at most {100 * most:g}%, {calls}"
        found.append((asked, f"{mean:.1%}", complete and mean <= most))
        if table == "memory":
            worst, name = max((waste, name) for name, waste in wastes.items())
            asked = f"Waste at most {WORST_WASTE:.0%} on each trace, {calls}"
            found.append((asked, f"{worst:.1%} on {name}", complete and worst <= WORST_WASTE))
    return found


def _ratio(value: float) -> str:
    return f"{value:,.{max(0, 2 - math.floor(math.log10(max(value, 1))))}f}"


def _verdict(met: bool | None) -> str:
    return {True: "met", False: "MISSED", None: ""}[met]


def _figure(row: Result, name: str) -> str:
    if not values(row, name):
        return "failed" if "error" in row["figures"].get(name, {}) else ""
    value = median(row, name)
    if row["table"] in MEMORY:
        return f"{value:.3f}"
    return f"{value:,.1f}" if value < 10 else f"{value:,.0f}"


def _tail(row: Result, name: str) -> str:
    return "".join(f"{each:,.0f}" for each in row["figures"].get(name, {}).get("p999_ns", []))


def _cells(run: Run, row: Result) -> dict[str, str]:
    subject, found = row["subject"], ratio(row)
    cells = {"Row": row["name"], "usmm": _figure(row, subject)}
    if row["table"] == "at-cap":
        free = [each for each in table_rows(run, "speed") if each["name"] == row["name"]]
        cells["usmm with no cap"] = _figure(free[0], subject) if free else ""
    if row["table"] in ("speed", "first-pass", *MEMORY, *FILLED):
        cells |= {name: _figure(row, name) for name in row["peers"] + row["others"]}
    else:
        shown = [found.peer] if found else [name for name in row["peers"] if name in row["figures"]]
        cells["Best peer"] = ", ".join(f"{name} {_figure(row, name)}" for name in shown)
    if row["table"] in MEMORY:
        cells["Ratio"] = f"{found.value:.3f}x" if found else ""
    elif row["table"] in FILLED:
        cells["Cost of the cap"] = f"{1 / found.value - 1:+.1%}" if found else ""
    else:
        cells["Ratio (spread)"] = str(found or "")
    if row["table"] not in (*MEMORY, *FILLED, *METRICS):
        tails = [_tail(row, subject), *([_tail(row, found.peer)] if found else [])]
        cells["99.9% usmm / peer"] = " / ".join(tails)
    target = f"{row['target']:.2f}".rstrip("0").rstrip(".") + "x" if row["target"] else ""
    if row["table"] in FILLED:
        target = f"{1 / row['target'] - 1:+.0%}"
    cells["Target"] = f"{target} {_verdict(meets(row))}".strip()
    return cells


def _table(rows: list[dict[str, str]]) -> str:
    """Leaves out the columns that are empty."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [names] + [[row[name] for name in names] for row in rows]
    widths = [max(3, *(len(line[i]) for line in lines)) for i in range(len(names))]
    lines.insert(1, ["-" * widths[0]] + ["-" * (width - 1) + ":" for width in widths[1:]])
    padded = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def render(run: Run) -> str:
    about = (text for name, text in run["allocators"].items() if name != "harness")
    versions = ", ".join(dict.fromkeys(about))
    parts = [f"{versions}. Host: {run['host']}. The run took {run['seconds']:.0f} s."]
    for table, title in TITLES.items():
        if rows := table_rows(run, table):
            parts += [f"### {title}", _table([_cells(run, row) for row in rows])]
    if spanning := targets(run):
        cells = [{"Target": a, "Measured": b, "Verdict": _verdict(c)} for a, b, c in spanning]
        parts += ["### Targets over several rows", _table(cells)]

    verdicts = [met for row in run["rows"] if (met := meets(row)) is not None]
    verdicts += [met for _, _, met in spanning]
    notes = [f"{sum(verdicts)} of {len(verdicts)} targets are met."]
    rivalled = (row for row in run["rows"] if row["table"] not in FILLED)  # Their peer is usmm.
    lost = [row["id"] for row in rivalled if (r := ratio(row)) and r.value < 1]
    if lost:
        notes.append(f"A peer wins on: {'; '.join(lost)}.")
    if run["left_out"]:
        notes.append(f"Not measured: {'; '.join(run['left_out'])}.")
    notes += [f"{name} did not run: {why}." for name, why in run["missing"].items()]
    failures: dict[tuple[str, str], list[str]] = {}
    for row in run["rows"]:
        for name, figures in row["figures"].items():
            if "error" in figures:  # The JSON has the whole message.
                sentence = figures["error"].partition("\n")[0].partition(". ")[0]
                failures.setdefault((name, sentence), []).append(row["id"])
    notes += [f"{name} failed on {'; '.join(ids)}: {why}" for (name, why), ids in failures.items()]
    return "\n\n".join([*parts, "### Summary", "\n".join(f"- {note}" for note in notes)])
