"""The package's own functions, on the CPU device."""

import csv
import json
import os
import pickle

import pytest

import usmm

MIB = 1 << 20


def test_import_starts_no_framework_and_no_driver(python):
    program = "import sys, usmm; print(sorted(sys.modules), open('/proc/self/maps').read())"
    printed = python("-c", program).stdout
    assert all(name not in printed for name in ("'torch'", "'cupy'", "libcuda"))


def test_statistics_and_trim_follow_blocks():
    before = usmm.stats("cpu", "shared")
    block = usmm.allocate("3MiB", "cpu", "shared", alignment=4096)
    assert block % 4096 == 0
    assert usmm.stats("cpu", "shared").live_bytes == before.live_bytes + 3 * MIB
    usmm.free(block)
    assert usmm.stats("cpu", "shared").peak_live_bytes >= 3 * MIB
    assert usmm.stats("cpu", "shared").graph_bytes == 0
    usmm.reset_peaks("cpu", "shared")
    assert usmm.stats("cpu", "shared").peak_live_bytes == before.live_bytes
    assert usmm.trim(0, "cpu", "shared") >= 3 * MIB


def test_a_request_over_the_limit_is_refused_with_its_figures():
    limit = next(d for d in usmm.devices() if d.id == "cpu").max_alloc_size()
    with pytest.raises(usmm.Error) as caught:
        usmm.allocate(limit + 1, "cpu")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.requested_bytes) == ("invalid size", limit + 1)
    assert error.limit_bytes == limit


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"size": -1}, "-1"),
        ({"size": 2**64}, str(2**64)),
        ({"size": "plenty"}, "plenty"),
        ({"alignment": 24}, "24"),
        ({"kind": "pinned"}, "pinned"),
        ({"device": "tpu:0"}, "tpu"),
    ],
)
def test_a_bad_argument_is_named(arguments, named):
    with pytest.raises(usmm.Error, match=named):
        usmm.allocate(**{"size": 1, "device": "cpu", **arguments})


def test_every_free_is_checked():
    block = usmm.allocate(1000, "cpu")
    with pytest.raises(usmm.Error) as interior:
        usmm.free(block + 64)
    usmm.free(block)
    with pytest.raises(usmm.Error) as twice:
        usmm.free(block)
    assert (interior.value.code, twice.value.code) == ("interior pointer", "already freed")


def test_the_cap_holds_until_it_is_lifted(cap):
    cap(8 * MIB, "cpu")
    with pytest.raises(MemoryError, match="cap"):
        usmm.allocate("9MiB", "cpu")
    usmm.set_max_size(None, "cpu")
    usmm.free(usmm.allocate("9MiB", "cpu"))


def test_a_malformed_setting_is_named(python):
    program = "import usmm; usmm.stats('cpu')"
    done = python("-c", program, status=1, env={**os.environ, "USMM_MAX_SIZE": "\udcff"})
    assert "USMM_MAX_SIZE" in done.stderr


def test_a_tagged_trace_replays_with_the_bundled_command(tmp_path, python):
    path = tmp_path / "run.csv"
    with usmm.trace(path):
        with usmm.tag("outer"), usmm.tag("in,ner"):
            first = usmm.allocate(1000, "cpu")
        usmm.free(usmm.allocate(234, "cpu"))
        usmm.free(first)
    with path.open(newline="") as file:
        tags = [row["tag"] for row in csv.DictReader(file) if row["op"] == "alloc"]
    assert tags == ["outer/in,ner", ""]
    replayed = python("-m", "usmm", "replay", path, "--device", "cpu", "--verify", "--json")
    assert json.loads(replayed.stdout)["peak_live_bytes"] == 1234


def test_a_trace_that_cannot_be_written_is_an_error(tmp_path):
    with pytest.raises(usmm.Error, match="missing"):
        usmm.start_trace(tmp_path / "missing" / "run.csv")
