"""The default pools, which the frameworks share: statistics, trim, caps and plain blocks."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Literal

from usmm import _caps, _core
from usmm._errors import Error

Kind = Literal["host", "device", "shared"]
Size = int | str
"""Bytes, or text such as "8GiB"."""
DeviceId = int | str | None
"""A CUDA ordinal, or an id such as "cuda:1" or "cpu". None is the framework's current device."""

# Without a framework, the empty id lets USMM_DEVICE or the library choose.
_current_device: Callable[[], str] = str


@dataclasses.dataclass(frozen=True)
class Stats:
    """A pool's figures. Reserved bytes are live, pending or cached."""

    live_bytes: int
    reserved_bytes: int
    pending_bytes: int
    cached_bytes: int
    peak_live_bytes: int
    peak_reserved_bytes: int
    live_blocks: int
    allocations: int
    max_size: int
    """The lowest cap, or 0 if there is none."""
    graph_bytes: int
    """The part of the pending and cached bytes that nothing else can use while a graph lives."""


def follow_current_device(current_device: Callable[[], str]) -> None:
    """Makes a framework's current device the default, so that each rank of a job sees its own."""
    global _current_device
    _current_device = current_device


# Keeps each device open, and with it the memory and the caps of its pools.
_open_devices: dict[str, _core.Device] = {}


def open_device(device_id: str) -> _core.Device:
    """The same device each time, until a reset. Its successor then has the same caps."""
    known = _open_devices.get(device_id)
    if known is not None and not known.was_reset():
        return known
    device = _core.open_device(device_id)
    # The library itself does this for CUDA devices, which the PyTorch hook may open first.
    if known is not None and not device.info.id.startswith("cuda:"):
        known.copy_caps_to(device)
    _open_devices[device_id] = device
    return device


def _device(device: DeviceId) -> _core.Device:
    if device is None:
        device = _current_device()
    return open_device(f"cuda:{device}" if isinstance(device, int) else str(device))


def _pool(device: DeviceId, kind: Kind) -> _core.Pool:
    return _device(device).pool(kind)


def _bytes(size: Size) -> int:
    number = _core.parse_size(size) if isinstance(size, str) else operator.index(size)
    if not 0 <= number < 2**64:
        raise Error(f"{number} is not a size from 0 to 2**64 - 1", "invalid size")
    return number


def stats(device: DeviceId = None, kind: Kind = "device") -> Stats:
    """Returns the pool's present figures."""
    return Stats(*_pool(device, kind).stats())


def reset_peaks(device: DeviceId = None, kind: Kind = "device") -> None:
    """Lowers both peaks to the present figures."""
    _pool(device, kind).reset_peaks()


def trim(keep: Size = 0, device: DeviceId = None, kind: Kind = "device") -> int:
    """Gives idle memory back until at most `keep` is reserved, and returns how much went.

    It does not wait for the device, so memory that queued work may still use stays.
    """
    return _pool(device, kind).trim(_bytes(keep))


def set_max_size(size: Size | None, device: DeviceId = None, kind: Kind = "device") -> None:
    """Caps the pool, for all frameworks together. None or 0 lifts this cap, and no other."""
    _caps.set_cap(_device(device), kind, "usmm", 0 if size is None else _bytes(size))


def allocate(size: Size, device: DeviceId = None, kind: Kind = "device", alignment: int = 0) -> int:
    """Returns the address of a new block, which is usable on any stream at once."""
    return _pool(device, kind).allocate(_bytes(size), _bytes(alignment))


def free(address: int) -> None:
    """Frees a block of `allocate`. It is not reused while work that is queued now may run."""
    _core.free(address)
