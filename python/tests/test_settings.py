"""Caps and the release threshold under the frameworks. Each test has a process of its own."""

import pytest

import usmm
from usmm import _caps, _pools

MIB = 1 << 20

TORCH = """
import time, torch, usmm
usmm.torch.install()
def tensor(mib):
    try:
        torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
        print("granted")
    except torch.OutOfMemoryError:
        print("refused")
"""

CUPY = """
import cupy, time, usmm
pool = cupy.get_default_memory_pool()
def array(mib):
    try:
        cupy.empty(mib << 20, "u1")
        print("granted")
    except cupy.cuda.memory.OutOfMemoryError:
        print("refused")
"""


def test_set_max_size_stays_under_the_operators_cap(program):
    source = """
import usmm
for size in ("1GiB", None, "8MiB", 0):
    usmm.set_max_size(size, "cpu")
    print(usmm.stats("cpu").max_size >> 20)
"""
    assert program(source, USMM_MAX_SIZE="64MiB") == ["64", "64", "8", "64"]


def test_a_refused_cap_is_forgotten():
    device = _pools.open_device("cpu")
    block = usmm.allocate("8MiB", "cpu", "host")
    with pytest.raises(usmm.Error, match="cannot be capped"):
        usmm.set_max_size("1MiB", "cpu", "host")
    _caps.set_cap(device, "host", "torch", 64 * MIB)
    usmm.set_max_size("128MiB", "cpu", "host")
    assert usmm.stats("cpu", "host").max_size == 64 * MIB
    _caps.set_cap(device, "host", "torch", 0)
    assert usmm.stats("cpu", "host").max_size == 128 * MIB
    usmm.set_max_size(None, "cpu", "host")
    usmm.free(block)


def test_no_framework_lifts_the_operators_cap(torch, cupy, program):
    source = """
usmm.cupy.install()
for fraction in (0.9, 1.0):
    torch.cuda.set_per_process_memory_fraction(fraction)
    pool.set_limit(fraction=fraction)
    tensor(2048), array(2048)
tensor(512)
"""
    assert program(TORCH + CUPY + source, USMM_MAX_SIZE="1GiB") == ["refused"] * 4 + ["granted"]


def test_the_fraction_and_set_max_size_do_not_lift_each_other(torch, program):
    source = """
usmm.set_max_size("256MiB")
for fraction in (0.9, 1.0):
    torch.cuda.set_per_process_memory_fraction(fraction)
    tensor(512)
torch.cuda.set_per_process_memory_fraction((256 << 20) / torch.cuda.mem_get_info()[1])
for size in ("8GiB", None):
    usmm.set_max_size(size)
    tensor(512)
torch.cuda.set_per_process_memory_fraction(0.0)
tensor(1)
torch.cuda.set_per_process_memory_fraction(1.0)
tensor(512)
"""
    assert program(TORCH + source) == ["refused"] * 5 + ["granted"]


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_fraction_in_pytorchs_settings_is_kept(torch, program, variable):
    fraction = (256 << 20) / torch.cuda.mem_get_info()[1]
    settings = f"roundup_power2_divisions:[256:1,>:2], per_process_memory_fraction: {fraction}"
    source = "tensor(512), tensor(128), usmm.set_max_size(None), tensor(512)"
    assert program(TORCH + source, **{variable: settings}) == ["refused", "granted", "refused"]


def test_a_fraction_in_pytorchs_settings_caps_every_device(monkeypatch):
    caps = []
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "a:b, per_process_memory_fraction: 0.25")
    monkeypatch.setattr(usmm.torch, "_total_bytes", lambda device: (device + 1) << 30)
    monkeypatch.setattr(usmm.torch._pools, "open_device", str)
    monkeypatch.setattr(usmm.torch._caps, "set_cap", lambda *cap: caps.append(cap))
    usmm.torch._apply_configured_fraction(2)
    assert caps == [
        ("cuda:0", "device", "torch", 256 << 20),
        ("cuda:1", "device", "torch", 512 << 20),
    ]


@pytest.mark.parametrize("value", ["1.5", "-1", "nan", "half", ""])
def test_a_bad_fraction_in_pytorchs_settings_is_named(monkeypatch, value):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"per_process_memory_fraction:{value}")
    with pytest.raises(usmm.Error, match="PYTORCH_CUDA_ALLOC_CONF: per_process_memory_fraction"):
        usmm.torch._configured_fraction()


@pytest.mark.parametrize("way", ["bytes", "percent", "set before", "set after"])
def test_cupys_limit_is_kept(cupy, program, way):
    percent = 100 * (256 << 20) / cupy.cuda.runtime.memGetInfo()[1]
    limit = {"bytes": str(256 << 20), "percent": f"{percent}%"}.get(way, "0")
    source = f"""
if {way == "set before"}: pool.set_limit(256 << 20)
usmm.cupy.install()
if {way == "set after"}: cupy.empty(1 << 30, "u1"), pool.set_limit(256 << 20)
array(512), array(200), usmm.set_max_size(None), array(512)
print(usmm.stats().reserved_bytes <= 258 << 20)
pool.set_limit(0)
array(512)
"""
    expected = ["refused", "granted", "refused", "True", "granted"]
    assert program(CUPY + source, CUPY_GPU_MEMORY_LIMIT=limit) == expected


def test_cupys_limit_may_be_below_what_is_in_use_and_spares_tensors(torch, cupy, program):
    source = """
usmm.cupy.install()
kept = cupy.empty(512 << 20, "u1")
pool.set_limit(256 << 20)
array(1)
del kept
array(256), array(257)
"""
    printed = program(CUPY + source + TORCH + "tensor(1024), array(128), array(257)")
    assert printed == ["refused", "granted", "refused", "granted", "granted", "refused"]


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_the_release_threshold_spares_a_loop_and_applies_after_it(request, program, framework):
    request.getfixturevalue(framework)
    start = {
        "torch": TORCH + "ones = lambda size: torch.ones(size, device='cuda')",
        "cupy": CUPY + "usmm.cupy.install(); ones = lambda size: cupy.ones(size, 'f4')",
    }[framework]
    source = """
ones(10).sum().item()
ones(1 << 28).sum().item()
least, end = 1 << 40, time.monotonic() + 1.5
while time.monotonic() < end:
    ones(1 << 28).sum().item()
    time.sleep(0.01)
    least = min(least, usmm.stats().reserved_bytes)
end = time.monotonic() + 10
while usmm.stats().reserved_bytes > 64 << 20 and time.monotonic() < end:
    time.sleep(0.05)
print(least >= 1 << 30, usmm.stats().reserved_bytes <= 64 << 20)
"""
    assert program(start + source, USMM_RELEASE_THRESHOLD="64MiB") == ["True", "True"]
