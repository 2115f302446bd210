"""PyTorch graphs that share a private pool, on a GPU."""

import gc
import time

import pytest

import usmm

MIB = 1 << 20
SIZE = 64 * MIB


def full(torch, value):
    return torch.full((SIZE,), value, dtype=torch.uint8, device="cuda")


def settle(torch):
    """Gives the driver's thread the time to report dead graphs, and returns what is reserved."""
    gc.collect()
    for _ in range(3):
        torch.cuda.synchronize()
        time.sleep(0.05)
        usmm.trim()
    return torch.cuda.memory_reserved()


def hide_captures(torch, monkeypatch):
    """Makes captures begin as they do from C++, where the hook hears only PyTorch's own calls."""
    unreported = torch.cuda.CUDAGraph.capture_begin.__wrapped__
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", unreported)


def is_given_away(torch, address):
    """Whether new tensors get memory of the block at `address`."""
    torch.cuda.synchronize()
    time.sleep(0.1)
    fresh = [full(torch, 0) for _ in range(torch.cuda.memory_reserved() // SIZE + 2)]
    return any(abs(tensor.data_ptr() - address) < SIZE for tensor in fresh)


@pytest.mark.parametrize(
    "case",
    [
        "freed eagerly",
        "freed in the second capture",
        "pool handle",
        "keep_graph",
        "reset",
        "side stream",
        "backward thread",
        "capture begun in C++",
    ],
)
def test_a_block_stays_with_the_pool_until_its_last_graph_dies(torch, case, monkeypatch):
    if case == "capture begun in C++":
        hide_captures(torch, monkeypatch)
    weight, side = torch.ones(SIZE // 4, device="cuda", requires_grad=True), torch.cuda.Stream()
    before = settle(torch)
    first, second = (torch.cuda.CUDAGraph(keep_graph=case == "keep_graph") for _ in "ab")
    handle = torch.cuda.graph_pool_handle() if case == "pool handle" else None
    with torch.cuda.graph(first, pool=handle):
        if case == "side stream":
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                block = full(torch, 1)
            torch.cuda.current_stream().wait_stream(side)
            block.record_stream(torch.cuda.current_stream())
        elif case == "backward thread":
            (block,) = torch.autograd.grad((weight * 2).sum(), weight)
        else:
            block = full(torch, 1)
    address = block.data_ptr()
    with torch.cuda.graph(second, pool=handle or first.pool()):
        block.fill_(7)
        if case == "freed in the second capture":
            block = None
    del block
    if case == "reset":
        first.reset()
    else:
        del first

    assert not is_given_away(torch, address)
    settle(torch)
    second.replay()
    torch.cuda.synchronize()
    del second
    if case == "capture begun in C++":
        torch.cuda.empty_cache()
    assert settle(torch) < before + SIZE


def test_temporaries_stay_with_the_pool_too(torch):
    x, first, second = full(torch, 1), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    settle(torch)
    with torch.cuda.graph(first):
        address = (x + 1).data_ptr()
    with torch.cuda.graph(second, pool=first.pool()):
        x.add_(1)
    del first
    assert not is_given_away(torch, address)


def test_a_running_replay_keeps_the_pool_after_its_last_release(torch):
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    full(torch, 0)
    torch.cuda._sleep(1)
    settle(torch)
    with torch.cuda.graph(first):
        block = full(torch, 1)
    with torch.cuda.graph(second, pool=first.pool()):
        torch.cuda._sleep(1_000_000_000)
        block.fill_(7)
    with torch.cuda.stream(torch.cuda.Stream()):
        second.replay()
    del block, first, second
    fresh = []
    for _ in range(8):
        time.sleep(0.02)
        fresh.append(full(torch, 0))
    torch.cuda.synchronize()
    assert not any(tensor.any().item() for tensor in fresh)


def test_a_tensor_outlives_its_pool(torch):
    before = settle(torch)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        block = full(torch, 1)
    with torch.cuda.graph(second, pool=first.pool()):
        block.add_(full(torch, 2))
    first.replay()
    second.replay()
    del first, second
    assert settle(torch) < before + 2 * SIZE
    assert not is_given_away(torch, block.data_ptr())
    assert block.min().item() == block.max().item() == 3
    del block
    assert settle(torch) < before + SIZE


def test_graphs_that_come_and_go_beside_a_living_one_reuse_the_pools_memory(torch):
    x, first = full(torch, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        x.add_(1)
    before = settle(torch)
    for _ in range(8):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=first.pool()):
            x.add_(full(torch, 1))
        del graph
    assert settle(torch) < before + 2 * SIZE
    held = usmm.stats().graph_bytes
    assert held >= SIZE
    del first
    assert settle(torch) < before + SIZE
    assert usmm.stats().graph_bytes <= held - SIZE


@pytest.mark.parametrize("case", ["one stream", "a stream each", "captures begun in C++"])
def test_graphs_of_falling_size_take_the_largest_and_not_the_sum(torch, case, monkeypatch):
    if case == "captures begun in C++":
        hide_captures(torch, monkeypatch)
    x, out = torch.ones(8192, 8192, device="cuda"), torch.zeros(8192, device="cuda")
    before = settle(torch)
    pool, graphs = torch.cuda.graph_pool_handle(), {}
    for rows in range(8192, 0, -256):
        graphs[rows] = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream() if case == "a stream each" else None
        with torch.cuda.graph(graphs[rows], pool=pool, stream=stream):
            out[:rows] = (x[:rows] * 2).relu().sum(1)
    # The largest graph has two temporaries of the size of x.
    assert torch.cuda.memory_reserved() <= before + 2 * x.nbytes + SIZE
    for rows, graph in graphs.items():
        out.zero_()
        graph.replay()
        assert (out == 2 * 8192).sum().item() == rows


def test_out_of_memory_names_what_graphs_hold(torch, cap):
    settle(torch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(16 * SIZE, dtype=torch.uint8, device="cuda")
    cap(24 * SIZE)
    with pytest.raises(torch.OutOfMemoryError, match="held by graphs"):
        torch.ones(16 * SIZE, dtype=torch.uint8, device="cuda")


def test_a_tensor_of_a_dead_graph_stays_with_the_pool_for_a_later_capture(torch):
    x = full(torch, 1)
    first, second, third = (torch.cuda.CUDAGraph() for _ in "abc")
    with torch.cuda.graph(first):
        x.add_(1)
    with torch.cuda.graph(second, pool=first.pool()):
        block = full(torch, 1)
    del second
    settle(torch)
    with torch.cuda.graph(third, pool=first.pool()):
        block.fill_(7)
    address = block.data_ptr()
    del block
    assert not is_given_away(torch, address)


def test_dead_pools_serve_later_requests_with_no_empty_cache(torch, cap):
    settle(torch)
    cap(6 * SIZE)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in "ab"]
            for graph in graphs:
                graph.capture_begin(pool=pool)
                full(torch, 1)
                graph.capture_end()
            del graph, graphs
        assert torch.ones(4 * SIZE, dtype=torch.uint8, device="cuda")[-1].item() == 1


def test_a_graphed_callable_outlives_the_others_of_its_pool(torch):
    layers = [torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()).cuda() for _ in "ab"]
    x = torch.randn(512, 512, device="cuda", requires_grad=True)
    (expected,) = torch.autograd.grad(layers[1](x).sum(), x)
    samples = tuple((torch.randn_like(x).requires_grad_(),) for _ in layers)
    survivor = torch.cuda.make_graphed_callables(tuple(layers), samples)[1]
    del layers
    settle(torch)
    fresh = [torch.zeros(1 << shift, device="cuda") for shift in range(8, 24) for _ in range(4)]
    (got,) = torch.autograd.grad(survivor(x).sum(), x)
    torch.testing.assert_close(got, expected)
    assert not any(tensor.any().item() for tensor in fresh)


def test_the_cublas_workspace_of_a_dead_graph_stays_with_the_pool(torch):
    x, stream = torch.ones(64, 1 << 16, device="cuda"), torch.cuda.Stream()
    x @ x.T
    # From PyTorch 2.13, a graph that dies clears the workspaces itself.
    torch._C._cuda_clearCublasWorkspaces()
    settle(torch)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first, stream=stream):
        x @ x.T
    with torch.cuda.graph(second, pool=first.pool(), stream=stream):
        product = x @ x.T
    torch._C._cuda_clearCublasWorkspaces()
    del first
    time.sleep(0.1)
    fresh = [torch.zeros(1 << shift, device="cuda") for shift in range(14, 24) for _ in range(4)]
    second.replay()
    assert product.unique().tolist() == [1 << 16]
    assert not any(tensor.any().item() for tensor in fresh)


def test_the_memory_of_a_failed_capture_comes_back(torch, program):
    source = """
import time, torch, usmm
usmm.torch.install()
with torch.cuda.stream(torch.cuda.Stream()):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for fails in (torch.ones(1 << 28, device="cuda")[0].item, graph.capture_end):
        try:
            fails()
        except RuntimeError:
            print("failed")
del fails, graph
for _ in range(5):
    time.sleep(0.05)
    usmm.trim()
print(usmm.stats().reserved_bytes < 1 << 28)
"""
    assert program(source) == ["failed", "failed", "True"]


def test_a_graph_with_the_drivers_own_memory_nodes_shares_its_pool(torch, cupy, monkeypatch):
    hide_captures(torch, monkeypatch)
    runtime, first, second = cupy.cuda.runtime, torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        stream = torch.cuda.current_stream().cuda_stream
        runtime.freeAsync(runtime.mallocAsync(MIB, stream), stream)
        block = full(torch, 5)
    with torch.cuda.graph(second, pool=first.pool()):
        total = block + 2
    first.replay()
    second.replay()
    assert total[-1].item() == 7
    address = block.data_ptr()
    del block, first
    assert not is_given_away(torch, address)
