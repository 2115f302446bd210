"""The limit of CuPy's default pool, which CUPY_GPU_MEMORY_LIMIT and `set_limit` both set.

That pool's class is compiled, so its `set_limit` cannot be wrapped, and a call of `get_limit` would
cost as much as a whole request. The hook therefore reads the limit where CuPy keeps it.
"""

import contextlib
import ctypes
import gc
from collections.abc import Callable
from typing import Any

from usmm import _caps, _core
from usmm._errors import Error

_PAGE = 2 << 20
_UNSUPPORTED = "this version of CuPy is not supported: its memory pool differs"


class Limits:
    """Tells the hook where each device's limit is, and passes a changed one on to usmm's pool."""

    def __init__(self, cupy: Any, open_device: Callable[[int], _core.Device]) -> None:
        self._pool = cupy.get_default_memory_pool()
        self._type = cupy.cuda.memory.SingleDeviceMemoryPool
        self._offset = limit_offset(self._type)
        self._open_device = open_device

    def address(self, ordinal: int) -> int:
        """The address of a device's limit, which is valid as long as this object."""
        self._pool.get_limit()  # Creates the pool of each device.
        for pools in gc.get_referents(self._pool):
            if isinstance(pools, tuple) and isinstance(pools[ordinal], self._type):
                return id(pools[ordinal]) + self._offset
        raise Error(_UNSUPPORTED, "unsupported")

    def apply(self, ordinal: int, limit: int) -> None:
        """Makes the limit bound idle memory too, as CuPy's does. The hook counts the arrays."""
        device = self._open_device(ordinal)
        size = min(-(-limit // _PAGE) * _PAGE, device.info.global_mem_size)
        try:
            _caps.set_cap(device, "device", "cupy", size)
        except Error:
            # CuPy accepts a limit below what is in use. Then the pool at least stops growing.
            reserved = device.pool("device").stats()[1]
            with contextlib.suppress(Error):
                _caps.set_cap(device, "device", "cupy", max(size, reserved))


def limit_offset(pool_type: Any) -> int:
    """Finds the limit in an object of CuPy's SingleDeviceMemoryPool. It starts no driver."""
    marker = 0x0123_4567_89AB_CDEF
    probe = pool_type.__new__(pool_type)
    probe.set_limit(size=marker)
    word = ctypes.sizeof(ctypes.c_size_t)
    words = list((ctypes.c_size_t * (pool_type.__basicsize__ // word)).from_address(id(probe)))
    if words.count(marker) != 1:
        raise Error(_UNSUPPORTED, "unsupported")
    return words.index(marker) * word
