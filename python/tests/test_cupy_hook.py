"""The CuPy hook's own logic, on the CPU device: CuPy's memory classes, with stand-in streams."""

import ctypes
import sys
import threading
import types
import weakref

import pytest

import usmm
from usmm import _core, _cupy_limit, _pools

MIB = 1 << 20


class Stream:
    ptr = 0


@pytest.fixture
def hook():
    real = pytest.importorskip("cupy").cuda
    state = types.SimpleNamespace(stream=Stream(), error=real.memory.OutOfMemoryError)
    cuda = types.SimpleNamespace(
        runtime=types.SimpleNamespace(getDevice=lambda: 0, getDeviceCount=lambda: 1),
        get_current_stream=lambda device: state.stream,
        Stream=Stream,
        **{name: getattr(real, name) for name in ("memory", "BaseMemory", "MemoryPointer")},
    )
    state.limit, state.applied = ctypes.c_size_t(), []
    limits = types.SimpleNamespace(
        address=lambda _: ctypes.addressof(state.limit),
        apply=lambda _, limit: state.applied.append(limit),
    )
    state.allocate = _core.cupy_allocator(cuda, lambda _: _pools.open_device("cpu"), limits)
    return state


def test_a_block_lives_as_long_as_its_memory(hook):
    before = usmm.stats("cpu").live_bytes
    memory = hook.allocate(1000)
    assert (memory.mem.ptr, memory.mem.size, memory.device_id) == (memory.ptr, 1000, 0)
    assert hook.allocate(0).ptr == 0
    assert usmm.stats("cpu").live_bytes == before + 1024
    inside = memory + 10
    del memory
    assert usmm.stats("cpu").live_bytes == before + 1024
    del inside
    assert usmm.stats("cpu").live_bytes == before


def test_a_stream_lives_as_long_as_its_blocks_but_not_for_ever(hook):
    first = weakref.ref(hook.stream)
    memory = hook.allocate(1000)
    for _ in range(100):
        hook.stream = Stream()
        hook.allocate(1000)
    assert first() is not None
    del memory
    assert first() is None


def test_garbage_is_collected_before_memory_runs_out(hook, cap):
    cap(16 * MIB, "cpu")
    cycle = [hook.allocate(10 * MIB)]
    cycle.append(cycle)
    del cycle
    kept = hook.allocate(10 * MIB)
    for size in (10 * MIB, 2**62):
        with pytest.raises(hook.error, match="usmm: "):
            hook.allocate(size)
    assert kept.ptr != 0


def test_a_refused_free_is_reported(hook, monkeypatch):
    reports = []
    monkeypatch.setattr("sys.unraisablehook", lambda report: reports.append(str(report.exc_value)))
    memory = hook.allocate(1000)
    usmm.free(memory.ptr)
    del memory
    assert len(reports) == 1
    assert "freed" in reports[0]


def test_blocks_are_aligned_for_textures(hook):
    blocks = [hook.allocate(size) for size in range(1, 5000, 97)]
    assert {block.ptr % 512 for block in blocks} == {0}


def test_the_limit_counts_arrays_and_may_change_at_any_time(hook):
    kept = [hook.allocate(MIB)]
    hook.limit.value = 2 * MIB
    kept.append(hook.allocate(MIB))
    for size in (1, 2**64 - 1):
        with pytest.raises(hook.error, match="CuPy's limit of 2 MiB"):
            hook.allocate(size)
    kept.pop()
    kept.append(hook.allocate(MIB))
    hook.limit.value = 0
    kept.append(hook.allocate(4 * MIB))
    assert hook.applied == [2 * MIB, 0]


def test_a_request_that_the_pool_refuses_takes_nothing_from_the_limit(hook, cap):
    hook.limit.value = 32 * MIB
    cap(16 * MIB, "cpu")
    with pytest.raises(hook.error, match="cap"):
        hook.allocate(30 * MIB)
    assert hook.allocate(8 * MIB).ptr != 0


def test_other_threads_run_during_a_request_that_may_wait(hook):
    hook.allocate(1)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The other thread now runs only if this one releases the GIL.
    try:
        other.start()
        go.set()
        # Each of these needs new memory.
        kept = [hook.allocate(MIB) for _ in range(2000) if not ran]
        ran_meanwhile = bool(ran)
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert ran_meanwhile, len(kept)


def test_the_limit_is_found_in_cupys_pool():
    pool_type = pytest.importorskip("cupy").cuda.memory.SingleDeviceMemoryPool
    pool = pool_type.__new__(pool_type)
    pool.set_limit(size=12345)
    address = id(pool) + _cupy_limit.limit_offset(pool_type)
    assert ctypes.c_size_t.from_address(address).value == 12345
