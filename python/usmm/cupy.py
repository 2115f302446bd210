"""usmm as CuPy's allocator of device memory."""

import functools
from collections.abc import Callable
from typing import Any

from usmm import _core, _cupy_limit, _pools


def install() -> None:
    """Makes usmm allocate all later arrays. Earlier ones stay valid in CuPy's own pool."""
    import cupy

    cupy.cuda.set_allocator(_allocator(cupy))
    runtime = cupy.cuda.runtime
    _pools.follow_current_device(lambda: _device_id(runtime, runtime.getDevice()))


# There is only one, because it counts the arrays for CuPy's limit.
@functools.cache
def _allocator(cupy: Any) -> Callable[[int], object]:
    runtime = cupy.cuda.runtime

    def open_device(ordinal: int) -> _core.Device:
        return _pools.open_device(_device_id(runtime, ordinal))

    return _core.cupy_allocator(cupy.cuda, open_device, _cupy_limit.Limits(cupy, open_device))


def _device_id(runtime: Any, ordinal: int) -> str:
    return f"{'hip' if runtime.is_hip else 'cuda'}:{ordinal}"
