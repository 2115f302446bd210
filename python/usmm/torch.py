"""usmm as PyTorch's CUDA allocator."""

import ctypes
import functools
from pathlib import Path
from typing import Any

from usmm import _core, _pools
from usmm._errors import Error

_HOOK_PATH = str(Path(_core.__file__).parent / "lib" / "libusmm_torch.so")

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
    allocator.allocator().set_begin_allocate_to_pool(_address("usmm_torch_begin_capture"))
    torch.cuda.memory.change_current_allocator(allocator)
    _hook().usmm_torch_complete_allocator()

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


def adopt_stream(stream: Any) -> None:
    """Promises that a torch.cuda.ExternalStream is never destroyed.

    Its tensors are then freed in its order, like those of PyTorch's own streams. Without the
    promise they are freed in batches, each of which waits for the device.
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
    size = None if fraction >= 1 else max(1, int(fraction * _total_bytes(device)))
    _pools.set_max_size(size, device)
