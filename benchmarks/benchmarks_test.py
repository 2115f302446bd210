"""Runs the benchmark briefly on the CPU, and judges made-up figures. No test looks at a time."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from xml.etree import ElementTree

import plan
import report
from workers import Workers

HERE = Path(__file__).parent


def row(table, figures, target=0, name="x"):
    peers = [each for each in figures if each != "usmm"]
    return {
        "table": table,
        "name": name,
        "subject": "usmm",
        "peers": peers,
        "target": target,
        "figures": figures,
    }


class VerdictTest(unittest.TestCase):
    def test_the_ratio_is_against_the_fastest_peer_that_ran(self):
        figures = {
            "usmm": {"ns_per_pair": [40, 50, 100]},
            "slow": {"ns_per_pair": [10, 900, 900]},
            "fast": {"ns_per_pair": [100, 150, 200]},
            "broken": {"error": "no"},
        }
        self.assertEqual(report.ratio(row("speed", figures)), report.Ratio("fast", 3, 1, 5))
        self.assertIs(report.meets(row("speed", figures, target=3)), True)
        self.assertIs(report.meets(row("speed", figures, target=3.01)), False)

    def test_a_target_with_no_peer_has_no_verdict(self):
        self.assertIsNone(report.meets(row("speed", {"usmm": {"ns_per_pair": [1]}}, target=2)))

    def test_a_failure_of_usmm_is_a_miss(self):
        self.assertIs(report.meets(row("tight-cap", {"usmm": {"error": "out of memory"}})), False)

    def waste_verdicts(self, table, *reserved):
        """Over traces of 1000 live bytes. None stands for one that failed."""
        sizes = ({"peak_live_bytes": [1000], "peak_reserved_bytes": [each]} for each in reserved)
        figures = (each if each["peak_reserved_bytes"][0] else {"error": "no"} for each in sizes)
        rows = [row(table, {"usmm": each}, name=f"t{i}") for i, each in enumerate(figures)]
        return [(measured, met) for _, measured, met in report.targets({"rows": rows})]

    def test_waste_is_what_exceeds_the_live_bytes_in_the_mean_and_at_worst(self):
        self.assertEqual(
            self.waste_verdicts("memory", 1000, 1090, 1000), [("3.0%", True), ("9.0% on t1", False)]
        )
        self.assertEqual(
            self.waste_verdicts("memory", 1030, 1050), [("4.0%", False), ("5.0% on t1", True)]
        )
        for table in ("memory-plain", "memory-streams"):
            self.assertEqual(self.waste_verdicts(table, 1010, 1110), [("6.0%", True)])
            self.assertEqual(self.waste_verdicts(table, 1050, 1110), [("8.0%", False)])

    def test_a_failed_trace_cannot_improve_the_mean_waste(self):
        self.assertEqual(self.waste_verdicts("memory-plain", 1010, None), [("1.0%", False)])

    def test_the_traces_need_a_greater_mean_on_a_gpu(self):
        figures = {"usmm": {"ns_per_pair": [10]}, "peer": {"ns_per_pair": [30]}}
        rows = [row("speed", figures) | {"workload": {"trace": "x.csv"}}]
        for device, met in (("cpu", True), ("cuda", False)):
            [(_, *verdict)] = report.targets({"device": device, "rows": rows})
            self.assertEqual(verdict, ["3.00x", met])

    def test_the_cost_of_a_cap_and_pinning_are_judged_and_shown(self):
        figures = {
            "filled/t": {
                "usmm": {"ns_per_pair": [104], "first_pass_ms": [114]},
                "usmm-uncapped": {"ns_per_pair": [100], "first_pass_ms": [100]},
                "torch-expandable": {"error": "out of memory"},
            },
            "pinning/2 GiB": {"usmm-plain": {"pin_ms": [200]}, "cuda-plain": {"pin_ms": [1200]}},
        }
        figures["filled-first/t"] = figures["filled/t"]
        rows = [
            asdict(each) | {"id": each.id, "figures": figures[each.id]}
            for each in plan.rows([Path("t.csv")], gpu=True)
            if each.id in figures
        ]
        run = {"allocators": {}, "host": "", "seconds": 0, "left_out": [], "missing": {}}
        text = report.render(run | {"rows": rows})
        self.assertRegex(text, r"failed \| +\+4.0% \| +\+3% MISSED")
        self.assertRegex(text, r"\+14.0% \| +\+15% met")
        self.assertRegex(text, r"6.00x .* 5x met")
        self.assertNotIn("A peer wins", text)


class CommandTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.trace = self.folder / "tiny.csv"
        self.trace.write_text(
            "op,id,bytes,stream\nalloc,0,536870912,0\nalloc,1,100,1\nfree,0,536870912,0\n"
            "alloc,2,4096,0\nfree,1,100,1\n"
        )

    def call(self, script, *arguments):
        command = [sys.executable, "-B", HERE / script, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def bench(self, *arguments):
        # A preloaded malloc would clash with a sanitizer's.
        return self.call(
            "run.py",
            *("--device", "cpu", "--quick", "--limit", "10", "--bin", os.environ["WORKERS"]),
            *("--traces", self.trace, "--allocators", "usmm*", "glibc", "harness", *arguments),
        )

    def test_every_row_runs_and_is_published(self):
        result = self.folder / "run.json"
        done = self.bench("--json", result)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        run = json.loads(result.read_text())
        self.assertEqual((run["missing"], run["left_out"]), ({}, []))
        rows = {each["id"]: each["figures"] for each in run["rows"]}
        self.assertEqual([name for name in rows if "error" in str(rows[name])], [])
        self.assertEqual(len(rows["speed/threads"]["glibc"]["ns_per_pair"]), 3)
        self.assertEqual(rows["memory/tiny"]["usmm"]["peak_live_bytes"][0], 536870912 + 100)
        for table, subject in (("memory-plain", "usmm-plain"), ("memory-streams", "usmm")):
            [reserved] = rows[f"{table}/tiny"][subject]["peak_reserved_bytes"]
            self.assertGreater(reserved, 536870912)

        page = self.folder / "page.md"
        page.write_text("a\n<!-- begin cpu: written by publish.py -->\nSTALE\n<!-- end cpu -->\nz")
        self.assertEqual(self.call("publish.py", result, "--page", page).returncode, 0)
        self.assertRegex(page.read_text(), r"(?s)^a\n.*\| tiny .*\nz$")
        self.assertNotIn("STALE", page.read_text())
        self.assertIn(
            "tiny", ElementTree.parse(self.folder / "performance-cpu.svg").getroot().itertext()
        )

    def test_the_workloads_that_only_a_gpu_run_has_work_too(self):
        self.trace.write_text("op,id,bytes,stream\nalloc,0,8388608,0\nfree,0,8388608,0\n")
        workloads = {each.id: each.workload for each in plan.rows([self.trace], gpu=True)}
        names = ["usmm", "usmm-uncapped", "usmm-plain"]
        with closing(Workers(names, plan.programs(Path(os.environ["WORKERS"])), "cpu", 10)) as them:
            too_tight = replace(workloads["filled/tiny"], cap_factor=0.5)
            filled = them.measure(too_tight, names[:2])
            pin = replace(workloads["pinning/2 GiB"], max_bytes=256 * plan.MIB)
            pinned = them.measure(pin, names[2:])
        self.assertIn("error", filled["usmm"])
        self.assertEqual(len(filled["usmm-uncapped"]["ns_per_pair"]), 3)
        self.assertEqual(len(pinned["usmm-plain"]["pin_ms"]), 3)

    def test_a_failed_row_is_reported_and_the_rest_go_on(self):
        self.trace.write_text("op,id,bytes,stream\nfree,7,100,0\n")
        done = self.bench("--rows", "speed/tiny", "paths/pointer query")
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stdout, r"usmm failed on speed/tiny: .*line 2")
        self.assertRegex(done.stdout, r"\| pointer query +\| +\d")

    def test_a_filter_that_matches_nothing_is_bad_usage(self):
        self.assertEqual(self.bench("--rows", "nothing").returncode, 2)


if __name__ == "__main__":
    unittest.main()
