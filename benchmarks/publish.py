#!/usr/bin/env python3
"""Rewrites the tables and charts of docs/performance.md from the JSON that run.py wrote.

A GPU run replaces the page's GPU part, and a CPU run its CPU part.
"""

import argparse
import json
import math
from html import escape
from pathlib import Path

import report

LEFT, WIDTH, TOP, PITCH = 130, 520, 46, 34  # The plot's place and its rows' height, in pixels.


def chart(run: report.Run) -> str:
    """usmm beside the best peer on each main row. Times span decades, so they are dots."""
    rows = [(row, r) for row in report.table_rows(run, "speed") if (r := report.ratio(row))]
    times = [report.median(row, name) for row, r in rows for name in ("usmm", r.peer)] or [100]
    low, high = math.floor(math.log10(min(times))), math.floor(math.log10(max(times))) + 1
    bottom = TOP + PITCH * len(rows)

    def place(ns: float) -> float:
        return round(LEFT + WIDTH * (math.log10(ns) - low) / (high - low), 1)

    def text(x: float, y: float, words: str, anchor: str, color: str = "#333") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{color}">{escape(words)}</text>'

    title = "Time for one free and one allocation: usmm (blue) and the fastest peer (grey)"
    shapes = ['<rect width="100%" height="100%" fill="white"/>', text(10, 22, title, "start")]
    for ns in (10**power for power in range(low, high + 1)):
        shapes.append(f'<path d="M{place(ns)} {TOP - 8}V{bottom}" stroke="#ddd"/>')
        shapes.append(text(place(ns), bottom + 16, f"{ns:,} ns", "middle"))
    for number, (row, ratio) in enumerate(rows):
        y = TOP + PITCH * number + PITCH // 2
        ours, theirs = (place(report.median(row, name)) for name in ("usmm", ratio.peer))
        shapes += [
            text(LEFT - 14, y + 4, row["name"], "end"),
            f'<path d="M{ours} {y}H{theirs}" stroke="#bbb" stroke-width="2"/>',
            f'<circle cx="{theirs}" cy="{y}" r="6" fill="#777"/>',
            f'<circle cx="{ours}" cy="{y}" r="6" fill="#1769d2"/>',
            text(max(ours, theirs) + 12, y + 4, f"{ratio.value:.1f}x {ratio.peer}", "start"),
        ]
    size = f'width="{LEFT + WIDTH + 150}" height="{bottom + 28}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    default = Path(__file__).resolve().parent.parent / "docs/performance.md"
    parser.add_argument("--page", type=Path, default=default)
    args = parser.parse_args()
    page = args.page.read_text()
    for path in args.runs:
        run = json.loads(path.read_text())
        part = "cpu" if run["device"] == "cpu" else "gpu"
        begin, end = f"<!-- begin {part}: written by publish.py -->", f"<!-- end {part} -->"
        before, _, rest = page.partition(begin)
        if end not in rest:
            parser.error(f"{args.page} lacks the lines {begin} and {end}")
        picture = args.page.with_name(f"performance-{part}.svg")
        picture.write_text(chart(run))
        image = f"![usmm and the fastest peer on each workload]({picture.name})"
        page = "\n\n".join([before + begin, image, report.render(run), rest[rest.index(end) :]])
    args.page.write_text(page)


if __name__ == "__main__":
    main()
