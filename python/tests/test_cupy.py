"""CuPy programs on a GPU."""

import threading

import pytest

import usmm

MIB = 1 << 20


@pytest.fixture(scope="module")
def slow_copy(cupy):
    """Copies the first element of an array some milliseconds after it starts."""
    source = """extern "C" __global__ void slow_copy(const volatile int* from, int* to) {
        for (long long start = clock64(); clock64() - start < 20000000;) {}
        *to = *from;
    }"""
    kernel = cupy.RawKernel(source, "slow_copy")
    kernel.compile()
    return lambda source, destination: kernel((1,), (1,), (source, destination))


def test_results_are_right_on_streams_that_come_and_go(cupy):
    usmm.reset_peaks()
    before = usmm.stats()
    sums = []
    for turn in range(300):
        count = 100_000 + 997 * turn
        with cupy.cuda.Stream(non_blocking=True):
            ordered = cupy.sort(cupy.arange(count, 0, -1))
            sums.append((count, (ordered - cupy.arange(count)).sum()))
    cupy.cuda.runtime.deviceSynchronize()
    assert all(int(total) == count for count, total in sums)
    assert usmm.stats().allocations > before.allocations + 1200
    assert usmm.stats().peak_reserved_bytes < before.reserved_bytes + 512 * MIB


@pytest.mark.filterwarnings("ignore:ExternalStream is deprecated")
@pytest.mark.parametrize("kind", ["own", "external", "per thread"])
def test_an_array_that_outlives_its_busy_stream_is_not_reused_early(cupy, slow_copy, kind):
    runtime = cupy.cuda.runtime
    seen = cupy.zeros(20, cupy.int32)
    runtime.deviceSynchronize()
    arrays = []

    def use_a_stream(turn):
        if kind == "external":
            stream = cupy.cuda.ExternalStream(runtime.streamCreateWithFlags(1))
        else:
            stream = cupy.cuda.Stream(non_blocking=True, ptds=kind == "per thread")
        with stream:
            arrays.append(cupy.full(MIB, turn, cupy.int32))
            slow_copy(arrays[-1], seen[turn:])
        if kind == "external":
            runtime.streamDestroy(stream.ptr)

    for turn in range(20):
        thread = threading.Thread(target=use_a_stream, args=(turn,))
        thread.start()
        thread.join()
        arrays.clear()
    runtime.deviceSynchronize()
    assert seen.tolist() == list(range(20))


def test_a_graphs_temporaries_go_to_no_one_else(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.ones(MIB)
        assert float(((x + 1) * 2)[0]) == 4  # Compiles the kernels.
        stream.begin_capture()
        y = (x + 1) * 2
        graph = stream.end_capture()
        fresh = [cupy.full(MIB, 9.0) for _ in range(8)]
        x.fill(2)
        graph.launch()
        assert bool((y == 6).all())
        assert all(bool((array == 9).all()) for array in fresh)


def test_out_of_memory_is_cupys_exception_and_work_goes_on(cupy, cap):
    cap(256 * MIB)
    for size in (512 * MIB, 1 << 50):
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="usmm: "):
            cupy.empty(size, cupy.uint8)
    assert int(cupy.ones(MIB).sum()) == MIB
    assert cupy.empty(0).sum() == 0


def test_cupy_and_pytorch_share_one_pool(cupy, torch, cap):
    cap(1024 * MIB)
    tensor = torch.ones(768 * MIB, dtype=torch.uint8, device="cuda")
    assert int(cupy.from_dlpack(tensor)[-1]) == 1
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(768 * MIB, cupy.uint8)
    del tensor
    array = cupy.full(768 * MIB, 2, cupy.uint8)
    assert torch.from_dlpack(array)[-1] == 2
    assert torch.cuda.memory_allocated() >= 768 * MIB


def test_textures_can_be_made_over_arrays_and_tensors(cupy, torch):
    texture, runtime = cupy.cuda.texture, cupy.cuda.runtime
    arrays = [cupy.empty(size, cupy.float32) for size in range(1, 400, 13)]
    arrays += [cupy.from_dlpack(torch.empty(size, device="cuda")) for size in range(1, 400, 13)]
    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    for array in arrays:
        resource = texture.ResourceDescriptor(
            runtime.cudaResourceTypeLinear, arr=array, chDesc=channel, sizeInBytes=array.nbytes
        )
        assert texture.TextureObject(resource, texture.TextureDescriptor()).ptr != 0
