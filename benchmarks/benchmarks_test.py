"""Runs the benchmark briefly on the CPU, and judges made-up figures. No test looks at a time."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

import report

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

    def test_waste_is_what_exceeds_the_live_bytes(self):
        figures = {
            "usmm": {"peak_live_bytes": [100], "peak_reserved_bytes": [106]},
            "peer": {"peak_live_bytes": [100], "peak_reserved_bytes": [110]},
        }
        [(_, measured, met)] = report.targets({"rows": [row("memory", figures)]})
        self.assertEqual((measured, met), ("6.0% against 10.0%", False))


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

        page = self.folder / "page.md"
        page.write_text("a\n<!-- begin cpu: written by publish.py -->\nSTALE\n<!-- end cpu -->\nz")
        self.assertEqual(self.call("publish.py", result, "--page", page).returncode, 0)
        self.assertRegex(page.read_text(), r"(?s)^a\n.*\| tiny .*\nz$")
        self.assertNotIn("STALE", page.read_text())
        self.assertIn(
            "tiny", ElementTree.parse(self.folder / "performance-cpu.svg").getroot().itertext()
        )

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
