"""usmm as PyTorch's CUDA allocator."""

import contextlib
import ctypes
import functools
import os
import re
from pathlib import Path
from typing import Any

from usmm import _caps, _core, _pools
from usmm._errors import Error

_HOOK_PATH = str(Path(_core.__file__).parent / "lib" / "libusmm_torch.so")

_SMALLEST_CAP = 64 << 10

# The statistics of PyTorch's own allocator, all of which torch.cuda.memory_summary expects.
_STATS_BY_POOL = (
    "active",
    "active_bytes",
    "allocated_bytes",
    "allocation",
    "inactive_split",
    "inactive_split_bytes",
    "requested_bytes",
    "reserved_bytes",
    "segment",
)
_COUNTERS = (
    "max_split_size",
    "num_alloc_retries",
    "num_device_alloc",
    "num_device_free",
    "num_ooms",
    "num_sync_all_streams",
)


@functools.cache
def install() -> None:
    """Makes usmm allocate all CUDA tensors. Call it before the first use of CUDA.

    It starts no driver, so the process may still fork. A second call does nothing.
    """
    import torch

    _check(_hook().usmm_torch_bind(), "unsupported")
    if torch.cuda.is_initialized():
        raise Error(
            "PyTorch has already started its own allocator; "
            "call usmm.torch.install() before the first use of CUDA",
            "unsupported",
        )
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        _HOOK_PATH, "usmm_torch_alloc", "usmm_torch_free"
    )
    allocator.allocator().set_reset_fn(_address("usmm_torch_empty_cache"))
    allocator.allocator().set_begin_allocate_to_pool(_address("usmm_torch_begin_pool"))
    allocator.allocator().set_end_allocate_to_pool_fn(_address("usmm_torch_end_pool"))
    allocator.allocator().set_release_pool(_address("usmm_torch_release_pool"))
    torch.cuda.memory.change_current_allocator(allocator)
    _hook().usmm_torch_complete_allocator()
    _report_captures(torch.cuda.CUDAGraph)

    # Under a pluggable allocator these raise, or do nothing. Every public function for statistics
    # and caps goes through them, under whatever name a program has imported it.
    for name, replacement in {
        "_cuda_memoryStats": _memory_stats,
        "_cuda_resetPeakMemoryStats": _pools.reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": lambda device: None,
        "_cuda_getMemoryFraction": _get_memory_fraction,
        "_cuda_setMemoryFraction": _set_memory_fraction,
        "_accelerator_getDeviceStats": _memory_stats,
        "_accelerator_resetPeakStats": _pools.reset_peaks,
        "_accelerator_resetAccumulatedStats": lambda device: None,
    }.items():
        setattr(torch._C, name, replacement)
    _pools.follow_current_device(lambda: f"cuda:{torch.cuda.current_device()}")

    # CuPy's limit is for its arrays, and must not bind tensors now that they share the pool.
    _caps.ignore("cupy")
    # PyTorch's own allocator reads its settings at the same moment.
    torch.cuda._lazy_call(lambda: _apply_configured_fraction(torch._C._cuda_getDeviceCount()))


def adopt_stream(stream: Any) -> None:
    """Promises that a torch.cuda.ExternalStream is never destroyed.

    Its tensors are then freed in its order, like those of PyTorch's own streams. Without the
    promise their memory is reused only after all earlier work on the device has finished.
    """
    handle = ctypes.c_void_p(stream.cuda_stream)
    _check(_hook().usmm_torch_adopt_stream(stream.device.index, handle), "invalid argument")


@functools.cache
def _hook() -> ctypes.CDLL:
    hook = ctypes.CDLL(_HOOK_PATH)
    hook.usmm_torch_bind.restype = ctypes.c_char_p
    hook.usmm_torch_adopt_stream.restype = ctypes.c_char_p
    return hook


def _address(function: str) -> int | None:
    return ctypes.cast(_hook()[function], ctypes.c_void_p).value


def _check(reason: bytes | None, code: str) -> None:
    if reason is not None:
        raise Error(reason.decode(errors="backslashreplace"), code)


def _report_captures(graph_class: Any) -> None:
    """Tells the hook what PyTorch does not: that a capture has begun, and that it has failed."""
    begin, end = graph_class.capture_begin, graph_class.capture_end

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        begin(*args, **kwargs)
        _hook().usmm_torch_capture_began()

    @functools.wraps(end)
    def capture_end(*args: Any, **kwargs: Any) -> None:
        try:
            end(*args, **kwargs)
        except BaseException:
            _hook().usmm_torch_capture_failed()
            raise

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end


def _stat(current: int = 0, peak: int = 0) -> dict[str, int]:
    return {"current": current, "peak": peak, "allocated": 0, "freed": 0}


def _memory_stats(device: int) -> dict[str, Any]:
    """The pool's figures in PyTorch's form, with 0 for those that usmm does not keep."""
    stats = _pools.stats(device)
    result: dict[str, Any] = dict.fromkeys(_COUNTERS, 0)
    for name in ("oversize_allocations", "oversize_segments"):
        result[name] = _stat()
    for name in _STATS_BY_POOL:
        result[name] = {"all": _stat(), "large_pool": _stat(), "small_pool": _stat()}
    for name in ("active_bytes", "allocated_bytes", "requested_bytes"):
        result[name]["all"] = _stat(stats.live_bytes, stats.peak_live_bytes)
    result["reserved_bytes"]["all"] = _stat(stats.reserved_bytes, stats.peak_reserved_bytes)
    for name in ("active", "allocation"):
        result[name]["all"].update(
            current=stats.live_blocks,
            allocated=stats.allocations,
            freed=stats.allocations - stats.live_blocks,
        )
    return result


def _total_bytes(device: int) -> int:
    return _pools.open_device(f"cuda:{device}").info.global_mem_size


def _get_memory_fraction(device: int) -> float:
    return _pools.stats(device).max_size / _total_bytes(device) or 1.0


def _set_memory_fraction(fraction: float, device: int) -> None:
    # To usmm a cap of 0 is no cap, and to PyTorch it is no memory.
    size = 0 if fraction >= 1 else max(_SMALLEST_CAP, int(fraction * _total_bytes(device)))
    _caps.set_cap(_pools.open_device(f"cuda:{device}"), "device", "torch", size)


def _configured_fraction() -> float:
    """The per_process_memory_fraction in PyTorch's settings. The older variable comes first."""
    name = "PYTORCH_CUDA_ALLOC_CONF"
    if name not in os.environ:
        name = "PYTORCH_ALLOC_CONF"
    settings = "".join(os.environ.get(name, "").split())
    values = re.findall(r"(?:^|,)per_process_memory_fraction:([^,]*)", settings) or ["1"]
    with contextlib.suppress(ValueError):
        if 0 <= float(values[-1]) <= 1:
            return float(values[-1])
    raise Error(
        f"{name}: per_process_memory_fraction is '{values[-1]}', not a number from 0 to 1",
        "invalid setting",
    )


def _apply_configured_fraction(device_count: int) -> None:
    if (fraction := _configured_fraction()) < 1:
        for device in range(device_count):
            _set_memory_fraction(fraction, device)
