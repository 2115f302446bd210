"""How much memory PyTorch programs reserve, on a GPU. Each runs in a process of its own."""

MIB = 1 << 20

OFFLOAD = """
import os, random, torch
if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
    import usmm
    usmm.torch.install()
nn, WIDTH, LONGEST = torch.nn, 1024, 8192
blocks = [[nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)] for _ in range(12)]
network = nn.Sequential(*(layer for block in blocks for layer in block)).cuda()
side = torch.cuda.Stream()
# All activations go to one buffer of 128 MiB. That spoils the gradients, which nothing reads.
pinned = torch.zeros(LONGEST * 4 * WIDTH, pin_memory=True)

def offload(tensor):
    if tensor.shape[0] != length:  # A weight: lengths are odd.
        return tensor
    copy = pinned[: tensor.numel()].view(tensor.shape)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        copy.copy_(tensor.detach(), non_blocking=True)
    tensor.record_stream(side)
    return copy

def reload(tensor):
    return tensor.cuda(non_blocking=True)

random.seed(0)
for _ in range(30):
    length = random.randrange(1025, LONGEST, 2)
    with torch.autograd.graph.saved_tensors_hooks(offload, reload):
        loss = network(torch.randn(length, WIDTH, device="cuda")).sum()
    torch.cuda.current_stream().wait_stream(side)
    loss.backward()
    network.zero_grad()
    loss.item()
print(torch.cuda.max_memory_reserved())
"""


def test_offloading_on_a_side_stream_takes_no_more_than_expandable_segments(
    torch, program, monkeypatch
):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    (theirs,) = program(OFFLOAD, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    (ours,) = program(OFFLOAD)
    # Both depend on how far the host runs ahead of the copies.
    assert int(ours) <= 1.03 * int(theirs)


def test_small_tensors_that_outlive_the_large_ones_between_them_hold_little(torch, program):
    source = """
import torch, usmm
usmm.torch.install()
large, small = [], []
for _ in range(200):
    large.append(torch.empty(40_000_000, dtype=torch.uint8, device="cuda"))
    small.append(torch.empty(64 << 10, dtype=torch.uint8, device="cuda"))
del large
torch.cuda.empty_cache()
print(torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
"""
    live, reserved = map(int, program(source))
    assert live == 200 * (64 << 10)
    assert reserved <= 16 * MIB  # PyTorch's allocator holds 14.
