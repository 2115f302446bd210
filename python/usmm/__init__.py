"""usmm as the GPU allocator of PyTorch and CuPy.

    import usmm
    usmm.torch.install()  # Or usmm.cupy.install(), or both: they share one pool.
    ...
    print(usmm.stats().peak_reserved_bytes)

Importing usmm imports neither framework, and does not start the GPU's driver.
"""

from usmm import _core
from usmm import cupy as cupy
from usmm import torch as torch
from usmm._core import DeviceInfo
from usmm._errors import Error, OutOfMemoryError
from usmm._pools import Stats, allocate, free, reset_peaks, set_max_size, stats, trim
from usmm._traces import start_trace, stop_trace, tag, trace

# Without `torch` and `cupy`, which a star import would put in place of the frameworks.
__all__ = [
    "DeviceInfo",
    "Error",
    "OutOfMemoryError",
    "Stats",
    "allocate",
    "devices",
    "free",
    "reset_peaks",
    "set_max_size",
    "start_trace",
    "stats",
    "stop_trace",
    "tag",
    "trace",
    "trim",
]
__version__ = _core.version()


def devices() -> list[DeviceInfo]:
    """Returns every device that usmm can open, the best first."""
    return _core.list_devices()
