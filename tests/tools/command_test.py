"""Runs the `usmm` command as a user would: command_test.py PROGRAM [TEST...]."""

import csv
import fcntl
import functools
import html.parser
import json
import os
import resource
import shutil
import stat
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROGRAM = sys.argv.pop(1)
DATA = Path(__file__).parent / "data"
TRACES = [
    Path(__file__).parents[2] / "traces" / f"{name}.csv"
    for name in ["gat-train", "gpt2-train", "llama-decode", "resnet50-train"]
]
HEADER = "op,id,bytes,stream\n"
SMALL = HEADER + "alloc,0,1000,0\nalloc,1,3000000,1\nfree,0,1000,1\nalloc,2,7,\n"


@functools.cache
def count_and_peak(path):
    """Works the figures out apart from usmm's own reader."""
    count = live = peak = 0
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            count += row["op"] == "alloc"
            live += int(row["bytes"] or 0) * {"alloc": 1, "free": -1}.get(row["op"], 0)
            peak = max(peak, live)
    return count, peak


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def write(self, text, name="trace.csv"):
        (self.folder / name).write_text(text)
        return self.folder / name

    def usmm(self, *arguments, status=0, **settings):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("USMM_")}
        done = subprocess.run(
            [PROGRAM, *map(str, arguments)],
            env={**environment, "USMM_DEVICE": "cpu", **settings},
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def json(self, *arguments, **settings):
        return json.loads(self.usmm(*arguments, "--json", **settings).stdout)


class Commands(Case):
    def test_info_shows_lowered_limits_and_accounts_for_backends(self):
        info = self.json("info", USMM_MAX_ALLOC_SIZE="1.5m", USMM_MAX_LOCAL_MEM_SIZE="4k")
        (cpu,) = (device for device in info["devices"] if device["id"] == "cpu")
        self.assertEqual(
            cpu["max_alloc_size"], dict.fromkeys(["host", "device", "shared"], 3 << 19)
        )
        self.assertEqual(cpu["local_mem_size"], 4096)
        self.assertGreater(cpu["global_mem_size"], 1 << 28)
        text = self.usmm("info").stdout
        for missing in info["unavailable"]:
            self.assertIn(f"{missing['backend']} is unavailable: {missing['reason']}", text)

    def test_check_passes(self):
        checked = self.json("check", "--device", "cpu")
        self.assertGreater(checked["cases"], 1000)
        self.assertEqual(checked["failed"], 0)
        self.assertIn(
            f"{checked['cases']} cases, 0 failed", self.usmm("check", "--device=cpu").stdout
        )

    def test_every_way_of_replaying_gives_the_same_figures(self):
        trace = self.write(SMALL)
        for options in ["", "--strategy driver", "--backing slabs", "--plain", "--streams 3"]:
            with self.subTest(options):
                ran = self.json("replay", trace, "--verify", "--passes=2", *options.split())
                self.assertEqual((ran["allocations"], ran["peak_live_bytes"]), (3, 3001000))
                self.assertEqual(ran["pools"][0]["peak_live_bytes"], 3001000)
                self.assertEqual((ran["left_live"], ran["verified"]), (2, True))
                self.assertEqual(len(ran["ns_per_pair_by_pass"]), 2)
                self.assertGreater(ran["ns_per_pair"], 0)
        self.assertIn("2.86 MiB (3001000 bytes)", self.usmm("replay", trace).stdout)

    def test_replay_follows_settings_unless_an_option_is_given(self):
        trace = self.write(SMALL)
        ran = self.json("replay", trace, USMM_STRATEGY="driver")
        self.assertEqual(ran["pools"][0]["strategy"], "driver")
        self.usmm("replay", trace, status=1, USMM_MAX_SIZE="2m")
        self.usmm("replay", trace, "--max-size=1g", USMM_MAX_SIZE="2m")

    def test_a_refusal_names_the_line_and_the_reason(self):
        for size in [0, 2**64 - 1]:
            done = self.usmm("replay", self.write(f"{SMALL}alloc,3,{size},0\n"), "--json", status=1)
            self.assertIn("line 6: invalid size", done.stderr)
            self.assertEqual(json.loads(done.stdout)["error"]["requested_bytes"], size)

    def test_bad_usage_names_the_argument(self):
        trace = self.write(SMALL)
        bad = self.write(HEADER + "alloc,0,many,0\n", "bad.csv")
        for arguments, named in [
            ([], "replay"),
            (["frobnicate"], "frobnicate"),
            (["replay"], "TRACE"),
            (["replay", "missing.csv"], "missing.csv: cannot be read"),
            (["replay", bad], 'bad.csv: line 2: bytes "many"'),
            (["replay", trace, "--device", "tpu:0"], "--device tpu:0"),
            (["info", "--device", "cuda:99"], "--device cuda:99"),
            (["replay", trace, "--max-size", "lots"], '--max-size: "lots"'),
            (["replay", trace, "--strategy", "best"], '--strategy: "best"'),
            (["replay", trace, "--streams", "0"], "--streams"),
            (["report", trace], "--output"),
            (["report", trace, "-o", trace], "the trace itself"),
            (["report", trace, "-o", self.folder / "none/a.html"], "No such file"),
        ]:
            with self.subTest(arguments):
                self.assertIn(named, self.usmm(*arguments, status=2).stderr)
        self.assertEqual(trace.read_text(), SMALL)
        self.assertIn("USMM_MAX_SIZE", self.usmm("info", status=2, USMM_MAX_SIZE="x").stderr)

    def test_a_trace_of_version_1_stays_readable(self):
        ran = self.json("replay", DATA / "version-1.csv", "--verify")
        figures = count_and_peak(DATA / "version-1.csv")
        self.assertEqual((ran["allocations"], ran["peak_live_bytes"]), figures)
        self.assertEqual((ran["format_version"], ran["recorded_refusals"]), (1, 1))
        self.assertFalse(ran["cut_short"])

    def test_a_cut_trace_replays_and_says_so(self):
        done = self.usmm("replay", self.write(SMALL + "free,1,30"), "--json")
        self.assertIn("cut short", done.stderr)
        self.assertEqual(json.loads(done.stdout)["allocations"], 3)

    def test_a_recording_replays_to_the_same_peak(self):
        recording = self.folder / "run.csv"
        first = self.json("replay", TRACES[0], USMM_TRACE=recording)
        second = self.json("replay", recording)
        for figure in ["allocations", "peak_live_bytes", "cut_short"]:
            self.assertEqual(first[figure], second[figure])

    def test_a_second_process_records_beside_the_first(self):
        recording = self.write("the parent's rows", "run.csv")
        with open(recording) as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            self.usmm("replay", self.write(SMALL), USMM_TRACE=recording)
        self.assertEqual(recording.read_text(), "the parent's rows")
        (beside,) = self.folder.glob("run.*.csv")
        self.assertEqual(count_and_peak(beside), (3, 3001000))


class Bounds(Case):
    def check_each_trace(self, options, bound):
        memory = self.json("info", "--device=cpu")["devices"][0]["global_mem_size"]
        for trace in TRACES:
            with self.subTest(trace.stem):
                count, peak = count_and_peak(trace)
                if bound(peak) > memory:
                    self.skipTest(f"the CPU device has only {memory} bytes")
                ran = self.json("replay", trace, *options(peak))
                self.assertEqual((ran["allocations"], ran["peak_live_bytes"]), (count, peak))
                self.assertLessEqual(ran["peak_reserved_bytes"], bound(peak))

    def test_verified_within_a_tenth(self):
        self.check_each_trace(lambda _: ["--verify"], lambda peak: 1.10 * peak)

    def test_verified_under_a_tight_cap(self):
        def cap(peak):
            return int(1.01 * peak) + (32 << 20)

        self.check_each_trace(lambda peak: ["--verify", "--max-size", cap(peak)], cap)

    def test_128_streams_within_a_quarter(self):
        self.check_each_trace(lambda _: ["--streams=128"], lambda peak: 1.25 * peak)

    def test_plain_calls_within_a_quarter(self):
        self.check_each_trace(lambda _: ["--plain"], lambda peak: 1.25 * peak)

    def test_a_cap_below_the_peak_is_named_with_the_figures(self):
        for trace in TRACES:
            with self.subTest(trace.stem):
                cap = count_and_peak(trace)[1] // 4
                done = self.usmm("replay", trace, "--max-size", cap, "--json", status=1)
                self.assertEqual(json.loads(done.stdout)["error"]["limit_bytes"], cap)
                self.assertRegex(done.stderr, r"line \d+: out of memory")
                for word in ["cap", "live", "cached", "pending"]:
                    self.assertIn(word, done.stderr)


class Document(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements = []
        self.texts = []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag == "script" and data.startswith("{"):
            self.data = json.loads(data)
        elif self.lasttag not in ("script", "style"):
            self.texts.append(data)


class Page(Case):
    HOSTILE = '</script><img src=x onerror="document.title=1"><!-- $DATA'

    def draw(self, trace):
        self.usmm("report", trace, "-o", self.folder / "page.html")
        return Document((self.folder / "page.html").read_text())

    def hostile_trace(self):
        with open(self.folder / "<i>.csv", "w", newline="") as file:
            csv.writer(file).writerows(
                [
                    ["op", "id", "bytes", "stream", "tag", "note"],
                    ["alloc", 0, 3 << 20, 0, self.HOSTILE, ""],
                    ["alloc", 1, 1 << 20, 0, "'=SUM(A1,A2)", ""],
                    ["refused", "", 5, 0, "", "<u>no</u>"],
                    ["free", 0, "", 0, "", ""],
                ]
            )
        return file.name


class Report(Page):
    def test_figures_of_a_real_trace_add_up(self):
        count, peak = count_and_peak(TRACES[0])
        data = self.draw(TRACES[0]).data
        self.assertEqual(max(sum(sample["live"]) for sample in data["byEvent"]), peak)
        self.assertTrue(all(s["reserved"] >= sum(s["live"]) for s in data["byEvent"]))
        self.assertEqual(sum(run["amount"]["bytes"] for run in data["map"]), peak)
        self.assertEqual(sum(size["blocks"] for size in data["sizes"]), count)
        self.assertEqual(sum(data["byEvent"][-1]["live"]), data["leaked"]["bytes"])

    def test_the_page_needs_no_other_file_and_tags_add_no_element(self):
        page = self.draw(self.hostile_trace())
        self.assertEqual([a for _, a in page.elements if "src" in a or "href" in a], [])
        self.assertEqual(page.data["groups"], [self.HOSTILE, "=SUM(A1,A2)"])

    def test_a_recorded_layout_is_drawn_as_it_is(self):
        data = self.draw(DATA / "version-1.csv").data
        self.assertIn(data["map"][0]["address"], (DATA / "version-1.csv").read_text())
        self.assertTrue(data["byTime"])

    def test_traces_that_are_empty_or_cannot_be_replayed_are_drawn(self):
        self.assertEqual(self.draw(self.write(HEADER)).data["events"], 0)
        data = self.draw(self.write(f"{SMALL}alloc,3,{2**62},0\n")).data
        self.assertEqual((data["events"], data["map"]), (5, []))
        self.assertIn("line 6: invalid size", data["note"])


class Output(Case):
    def report(self, output, room=resource.RLIM_INFINITY, **options):
        return subprocess.run(
            [PROGRAM, "report", DATA / "version-1.csv", "-o", output],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options},
            check=False,
        )

    def assert_whole(self, page):
        self.assertRegex(page, r"(?is)\A<!doctype html>.*</html>\s*\Z")

    def test_a_full_disk_leaves_things_as_they_were(self):
        os.link(self.write("old", "linked.html"), self.folder / "link.html")
        os.link(self.write("old" * 100_000, "long.html"), self.folder / "long-link.html")
        (self.folder / "symlink.html").symlink_to(self.write("old", "plain.html"))
        before = {path: path.read_text() for path in self.folder.iterdir()}
        for output in [*before, self.folder / "new.html"]:
            done = self.report(output, room=1000)
            self.assertEqual({path: path.read_text() for path in self.folder.iterdir()}, before)
            self.assertEqual(done.returncode, 2)
            self.assertIn("too large", done.stderr)

    def test_links_and_permissions_stay(self):
        page = self.write("old", "page.html")
        page.chmod(0o640)
        (self.folder / "symlink.html").symlink_to("page.html")
        (self.folder / "dangling.html").symlink_to("new.html")
        linked = self.write("old" * 100_000, "linked.html")
        os.link(linked, self.folder / "link.html")
        for name in ["symlink.html", "dangling.html", "link.html"]:
            self.assertEqual(self.report(self.folder / name, umask=0o002).returncode, 0)
        self.assert_whole(page.read_text())
        self.assertEqual(linked.read_text(), page.read_text())
        self.assertEqual(stat.S_IMODE(page.stat().st_mode), 0o640)
        self.assertEqual(stat.S_IMODE((self.folder / "new.html").stat().st_mode), 0o664)

    def test_pipes_and_open_files_are_written_to(self):
        self.assert_whole(self.report("/dev/stdout").stdout)
        self.assert_whole(self.report("/dev/stderr").stderr)
        for name in ["stdout", "stderr"]:
            with open(self.folder / name, "w+") as file:
                self.assertEqual(self.report(f"/dev/{name}", **{name: file}).returncode, 0)
                file.seek(0)
                self.assert_whole(file.read())

    def test_a_failed_write_to_standard_output_is_reported(self):
        with open("/dev/full", "w") as full:
            self.assertEqual(self.report("/dev/stdout", stdout=full).returncode, 2)
            for arguments in [["--version"], ["--help"], ["info", "--device", "cpu"]]:
                done = subprocess.run(
                    [PROGRAM, *arguments], stdout=full, stderr=subprocess.PIPE, check=False
                )
                self.assertEqual(done.returncode, 2, arguments)
                self.assertIn(b"No space left", done.stderr)


class Browser(Page):
    def test_the_page_draws_itself_and_shows_tags_as_text(self):
        self.draw(self.hostile_trace())
        command = [
            "chromium",
            "--headless",
            "--no-sandbox",  # Containers have none to give.
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            f"--user-data-dir={self.folder / 'profile'}",
            "--enable-logging=stderr",
            "--dump-dom",
            (self.folder / "page.html").as_uri(),
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
        self.assertNotIn("CONSOLE", done.stderr)
        page = Document(done.stdout)
        for text in [self.HOSTILE, "=SUM(A1,A2)", "<u>no</u>", "<i>.csv", "4 MiB", "75.0%"]:
            self.assertIn(text, page.texts)
        names = [name for name, _ in page.elements]
        self.assertFalse({"img", "u"} & set(names))
        self.assertEqual((names.count("table"), names.count("g")), (4, 2))


if __name__ == "__main__":
    if sys.argv[1:] == ["Browser"] and not shutil.which("chromium"):
        print("Skipped: chromium is not installed.")
        sys.exit(77)
    unittest.main(verbosity=2)
