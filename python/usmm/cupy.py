"""usmm as CuPy's allocator of device memory."""

from usmm import _core, _pools


def install() -> None:
    """Makes usmm allocate all later arrays. Earlier ones stay valid in CuPy's own pool."""
    import cupy

    runtime = cupy.cuda.runtime
    backend = "hip" if runtime.is_hip else "cuda"
    allocator = _core.cupy_allocator(
        cupy.cuda, lambda ordinal: _pools.open_device(f"{backend}:{ordinal}")
    )
    cupy.cuda.set_allocator(allocator)
    _pools.follow_current_device(lambda: f"{backend}:{runtime.getDevice()}")
