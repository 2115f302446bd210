"""Other Python threads run while a call waits for the GPU."""

import pytest

# The device's only free memory waits for a host function, which needs the GIL.
SETUP = """
import cupy, time, torch, usmm
usmm.torch.install()
usmm.cupy.install()
usmm.set_max_size("256MiB")
torch.empty(1, device="cuda"), cupy.empty(1)
with cupy.cuda.Stream(non_blocking=True) as stream:
    busy = cupy.empty(200 << 20, "u1")
    stream.launch_host_func(time.sleep, 0.5)
    del busy
start = time.monotonic()
"""


@pytest.mark.parametrize(
    "call",
    [
        "cupy.empty(240 << 20, 'u1')",
        "torch.empty(240 << 20, dtype=torch.uint8, device='cuda')",
        "torch.cuda.caching_allocator_alloc(240 << 20)",
        "torch.cuda.empty_cache()",
        "torch.cuda.set_per_process_memory_fraction(0.0005)",
        "usmm.allocate('240MiB')",
        "usmm.set_max_size('32MiB')",
    ],
)
def test_a_wait_for_memory_releases_the_gil(torch, cupy, program, call):
    (seconds,) = program(f"{SETUP}{call}\nprint(time.monotonic() - start)\nstream.synchronize()")
    assert 0.1 < float(seconds) < 8
