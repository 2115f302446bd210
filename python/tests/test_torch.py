"""PyTorch programs on a GPU."""

import ctypes
import gc
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import train

import usmm

MIB = 1 << 20
TINY = train.Model(layers=2, width=128, vocabulary=512, batch=4, longest=64)
STALL_CYCLES = 100_000_000  # Some tens of milliseconds.


def full(torch, value, size=4 * MIB):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def new_stream(torch, external):
    if not external:
        return torch.cuda.Stream()
    handle = ctypes.c_void_p()
    torch.cuda.synchronize()  # Makes the context current.
    assert ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), 1) == 0
    return torch.cuda.ExternalStream(handle.value)


def test_losses_equal_those_under_pytorchs_allocator(torch):
    with train.worker("default", True) as theirs, train.worker("usmm", True) as ours:
        runs = [worker.submit(train.train, train.MODELS["small"], 40) for worker in (theirs, ours)]
        expected, got = (run.result().losses for run in runs)
    assert got == expected
    assert got[-1] < got[0]


def test_a_recorded_run_replays_to_the_same_peak(torch, python, tmp_path):
    program = """
import train, usmm
usmm.torch.install()
train.train(train.MODELS["small"], 5)
print(usmm.stats().peak_live_bytes, usmm.stats().allocations)
"""
    path = tmp_path / "run.csv"
    environment = {**os.environ, "USMM_TRACE": str(path)}
    recorded = python("-c", program, env=environment, cwd=os.path.dirname(train.__file__))
    replayed = json.loads(python("-m", "usmm", "replay", path, "--verify", "--json").stdout)
    assert recorded.stdout.split() == [str(replayed[k]) for k in ("peak_live_bytes", "allocations")]


@pytest.mark.parametrize("external", [False, True])
def test_record_stream_covers_work_that_is_queued_after_it(torch, external):
    side = new_stream(torch, external)
    copies = []
    for value in range(5):
        source = full(torch, value)
        source.record_stream(side)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(STALL_CYCLES)
            copies.append(source.clone())
        del source
        full(torch, 255)
    torch.cuda.synchronize()
    assert [copy.unique().tolist() for copy in copies] == [[value] for value in range(5)]


def test_an_adopted_external_stream_reuses_its_blocks_at_once(torch):
    stream = new_stream(torch, external=True)
    usmm.torch.adopt_stream(stream)
    with torch.cuda.stream(stream):
        assert len({full(torch, 1, 64 * MIB).data_ptr() for _ in range(100)}) <= 2


def test_a_tensor_outlives_its_busy_external_stream(torch):
    driver = ctypes.CDLL("libcuda.so.1")
    seen = torch.zeros(10, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    for value in range(10):
        handle = ctypes.c_void_p()
        assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            source = full(torch, value)
            torch.cuda._sleep(STALL_CYCLES)
            seen[value].copy_(source[0])
        assert driver.cuStreamDestroy_v2(handle) == 0
        del source
    torch.cuda.synchronize()
    assert seen.tolist() == list(range(10))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_load_pinned_batches(torch):
    data = torch.arange(256 * 1024).reshape(256, 1024)
    total = torch.zeros((), dtype=torch.int64, device="cuda")
    loader = torch.utils.data.DataLoader(data, batch_size=8, num_workers=2, pin_memory=True)
    side = torch.cuda.Stream()
    for _ in range(2):
        for batch in loader:
            assert batch.is_pinned()
            with torch.cuda.stream(side):
                on_device = batch.cuda(non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            on_device.record_stream(torch.cuda.current_stream())
            total += on_device.sum()
    assert total.item() == 2 * data.sum().item()


def test_a_graphed_training_step_matches_eager_and_spares_other_tensors(torch):
    tokens = torch.randint(TINY.vocabulary, (TINY.batch, TINY.longest), device="cuda")

    def make_step():
        network = train.build(TINY, dropout=0)
        optimizer = torch.optim.SGD(network.parameters(), lr=0.1)

        def step():
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(
                network(tokens).flatten(0, 1), tokens.flatten()
            )
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    eager = make_step()
    expected = [eager().item() for _ in range(13)][3:]
    step, side = make_step(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        loss = step()
    fresh = [full(torch, 7, 1000 << shift) for shift in range(14)]
    with torch.cuda.stream(side):
        fresh += [full(torch, 7, 1000 << shift) for shift in range(14)]
    torch.cuda.synchronize()
    got = [(graph.replay(), loss.item())[1] for _ in range(10)]
    assert got == pytest.approx(expected, rel=1e-3)
    assert all(bool((tensor == 7).all()) for tensor in fresh)


@pytest.mark.parametrize("external", [False, True])
def test_a_capture_over_two_streams_survives_frees_and_empty_cache(torch, external):
    x, doomed, side = full(torch, 1), full(torch, 0), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=new_stream(torch, external)):
        torch.cuda.empty_cache()
        del doomed
        a = x + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            a.record_stream(side)
            b = a * 2
        del a
        c = x + 10
        torch.cuda.current_stream().wait_stream(side)
        y = b + c
    x.fill_(2)
    graph.replay()
    assert y.unique().tolist() == [18]


def test_the_memory_of_dead_graphs_comes_back(torch):
    x = full(torch, 1, 64 * MIB)
    reserved = []
    for _ in range(30):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x + 1 + 1 + 1 + 1 + 1 + 1
        graph.replay()
        assert y[0].item() == 7
        reserved.append(torch.cuda.memory_reserved())
        del graph, y
    assert max(reserved) <= reserved[0] + 256 * MIB


def test_graphed_callables_that_name_one_pool(torch):
    layers = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).cuda() for _ in "ab"]
    x = torch.randn(8, 64, device="cuda", requires_grad=True)
    (expected,) = torch.autograd.grad(layers[1](layers[0](x)).sum(), x)
    samples = tuple((torch.randn_like(x).requires_grad_(),) for _ in layers)
    first, second = torch.cuda.make_graphed_callables(tuple(layers), samples)
    for _ in range(3):
        (got,) = torch.autograd.grad(second(first(x)).sum(), x)
        torch.testing.assert_close(got, expected)


def test_threads_free_each_others_tensors(torch):
    def make(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = full(torch, value % 200, 1000 + 5003 * value) + 1
            torch.cuda.current_stream().synchronize()
        return tensor

    with ThreadPoolExecutor(8) as threads:
        for value, tensor in enumerate(threads.map(make, range(500))):
            assert tensor.unique().tolist() == [value % 200 + 1]


@pytest.mark.parametrize("setting", ["USMM_STRATEGY=driver", "USMM_BACKING=slabs", "USMM_GUARD=1"])
def test_training_under_other_settings(torch, setting, monkeypatch):
    monkeypatch.setenv(*setting.split("="))
    with train.worker("usmm") as worker:
        losses = worker.submit(train.train, TINY, 20).result().losses
    assert losses[-1] < losses[0]


def test_guard_mode_reports_an_overrun(torch, python):
    program = """
import ctypes, torch, usmm
usmm.torch.install()
x = torch.ones(100, dtype=torch.uint8, device="cuda")
ctypes.CDLL("libcuda.so.1").cuMemsetD8_v2(ctypes.c_void_p(x.data_ptr()), 0, ctypes.c_size_t(101))
torch.cuda.synchronize()
del x
torch.ones(1, device="cuda")
"""
    done = python("-c", program, status=1, env={**os.environ, "USMM_GUARD": "1"})
    assert "written past its end" in done.stderr


def test_compile(torch):
    network = train.build(TINY, dropout=0)
    compiled = torch.compile(network)
    tokens = torch.randint(TINY.vocabulary, (TINY.batch, TINY.longest), device="cuda")
    gradients = []
    for model in (network, compiled):
        network.zero_grad()
        model(tokens).square().mean().backward()
        gradients.append(network[0].weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-5)


def test_cudnn_benchmark(torch):
    convolution = torch.nn.Conv2d(16, 32, 3)
    images = torch.randn(8, 16, 64, 64)
    expected = convolution(images)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        got = convolution.cuda()(images.cuda())
        got.sum().backward()
    torch.testing.assert_close(got.cpu(), expected, rtol=1e-3, atol=1e-3)


def test_one_rank_of_nccl(torch, tmp_path):
    distributed = torch.distributed
    distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        x = torch.arange(MIB, device="cuda")
        gathered = torch.empty_like(x)
        distributed.all_gather_into_tensor(gathered, x, async_op=True).wait()
        distributed.all_reduce(gathered)
        assert torch.equal(gathered, x)

        tokens = torch.randint(TINY.vocabulary, (TINY.batch, TINY.longest), device="cuda")
        plain, wrapped = train.build(TINY, dropout=0), train.build(TINY, dropout=0)
        for network in (plain, torch.nn.parallel.DistributedDataParallel(wrapped)):
            for _ in range(3):
                network(tokens).square().mean().backward()
        torch.testing.assert_close(wrapped[0].weight.grad, plain[0].weight.grad)
    finally:
        distributed.destroy_process_group()


def test_out_of_memory_is_pytorchs_exception_and_training_goes_on(torch, cap):
    cap(1024 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. usmm: .*cap"):
        train.train(train.MODELS["large"], 1)
    gc.collect()
    with pytest.raises(torch.OutOfMemoryError, match="usmm: "):
        torch.empty(1 << 50, dtype=torch.uint8, device="cuda")
    losses = train.train(TINY, 20).losses
    assert losses[-1] < losses[0]


def test_a_full_device_is_out_of_memory_too(torch):
    with pytest.raises(torch.OutOfMemoryError, match="usmm: "):
        full(torch, 0, torch.cuda.mem_get_info()[1] - MIB)
    assert full(torch, 3).unique().tolist() == [3]


def test_pytorchs_own_statistics_and_caps_work(torch):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    live, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    assert torch.empty(0, device="cuda").sum() == 0
    full(torch, 1, 1024 * MIB)
    assert torch.cuda.memory_allocated() == live == torch.accelerator.memory_allocated()
    assert torch.cuda.max_memory_allocated() == live + 1024 * MIB
    assert "Allocated memory" in torch.cuda.memory_summary()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved + 128 * MIB

    full(torch, 1, 1024 * MIB)
    torch.cuda.synchronize()
    assert usmm.trim() >= 896 * MIB

    torch.cuda.set_per_process_memory_fraction(0.25)
    try:
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.25)
        with pytest.raises(torch.OutOfMemoryError, match="cap"):
            full(torch, 0, torch.cuda.mem_get_info()[1] // 3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_raw_blocks_lazy_clones_and_resized_storage(torch):
    gc.collect()
    live = torch.cuda.memory_allocated()
    address = torch.cuda.caching_allocator_alloc(1000, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == live + 1024
    torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == live

    original = full(torch, 1, 10)
    clone = torch._lazy_clone(original).add_(1).resize_(MIB)
    assert (original[0].item(), clone[0].item(), clone.device.index) == (1, 2, 0)


def test_install_starts_no_driver_and_must_come_first(torch, python):
    fork_after_install = """
import os, torch, usmm
usmm.torch.install()
usmm.torch.install()
if os.fork() == 0:
    print(torch.ones(3, device="cuda").sum().item(), usmm.stats().allocations > 0, flush=True)
    os._exit(0)
os.wait()
"""
    assert python("-c", fork_after_install).stdout == "3.0 True\n"
    too_late = "import torch, usmm; torch.ones(1, device='cuda'); usmm.torch.install()"
    assert "before the first use of CUDA" in python("-c", too_late, status=1).stderr


def test_exit_with_live_tensors_and_arrays_is_silent(torch, cupy, python):
    program = """
import cupy, torch, usmm
usmm.torch.install()
usmm.cupy.install()
with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream():
    kept = torch.ones(1000, device="cuda"), cupy.ones(1000)
"""
    assert python("-c", program).stderr == ""
