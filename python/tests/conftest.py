"""The tests run against the installed package. Those that need a GPU are skipped without one."""

import gc
import os
import subprocess
import sys

import pytest

import usmm


def _require_gpu():
    if not any(device.id.startswith("cuda") for device in usmm.devices()):
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session")
def torch():
    _require_gpu()
    module = pytest.importorskip("torch")
    usmm.torch.install()
    return module


@pytest.fixture(scope="session")
def cupy():
    _require_gpu()
    module = pytest.importorskip("cupy")
    usmm.cupy.install()
    return module


@pytest.fixture
def cap():
    """Caps the default pool at `room` more than is live, for one test."""

    def set_cap(room, device=None):
        gc.collect()
        usmm.set_max_size(usmm.stats(device).live_bytes + room, device)
        capped.append(device)

    capped = []
    yield set_cap
    for device in capped:
        usmm.set_max_size(None, device)


@pytest.fixture
def python():
    """Runs a fresh interpreter, and returns what it printed."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def program(python):
    """Runs source text with more variables in its environment, and returns the words it printed."""

    def run(source, **variables):
        return python("-c", source, env={**os.environ, **variables}).stdout.split()

    return run
