"""The caps on a default pool. Each has its own source, and the lowest holds.

USMM_MAX_SIZE is not among them: the library keeps it as a ceiling on whatever is set here.
"""

import threading
from typing import Literal

from usmm import _core

Source = Literal["usmm", "torch", "cupy"]

# Reentrant, since a finalizer that runs while it is held may make a request.
_lock = threading.RLock()
_caps: dict[tuple[str, str], dict[Source, int]] = {}
_devices: dict[str, _core.Device] = {}
_ignored: set[Source] = set()


def set_cap(device: _core.Device, kind: str, source: Source, size: int) -> None:
    """Replaces the cap of one source, with 0 for none. A refused cap changes nothing."""
    pool = device.pool(kind)
    with _lock:
        caps = {**_caps.get(_key(device, kind), {}), source: size}
        in_force = [cap for name, cap in caps.items() if cap > 0 and name not in _ignored]
        pool.set_max_size(min(in_force, default=0))
        _caps[_key(device, kind)] = caps
        _devices[device.info.id] = device


def ignore(source: Source) -> None:
    """Stops a source from capping any pool."""
    with _lock:
        _ignored.add(source)
        for (device, kind), caps in list(_caps.items()):
            if caps.get(source):
                set_cap(_devices[device], kind, source, 0)


def _key(device: _core.Device, kind: str) -> tuple[str, str]:
    return device.info.id, kind.strip().lower()
