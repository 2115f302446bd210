"""What MPI, NCCL and RDMA libraries see of usmm's blocks. docs/communication.md rests on these."""

import os
import shutil
import subprocess
import sys

import pytest

ASK_THE_DRIVER = """
import ctypes, cupy, usmm
usmm.cupy.install()
array = cupy.ones(256 << 20, "u1")
driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64(array.data.ptr)
base, size = ctypes.c_uint64(), ctypes.c_size_t()
assert driver.cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), address) == 0
print(base.value <= address.value and address.value + array.nbytes <= base.value + size.value)
print(driver.cuIpcGetMemHandle(ctypes.create_string_buffer(64), address) == 0)
"""

ONE_RANK_OF_NCCL = """
import torch, torch.distributed as distributed, usmm
usmm.torch.install()
distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
x = torch.arange(32 << 20, device="cuda")
gathered = torch.empty_like(x)
distributed.all_gather_into_tensor(gathered, x)
distributed.all_reduce(gathered)
print(torch.equal(gathered, x))
distributed.destroy_process_group()
"""

TWO_RANKS_OF_MPI = """
import cupy, usmm
from mpi4py import MPI
usmm.cupy.install()
expected = cupy.arange(32 << 20)
array = expected.copy() if MPI.COMM_WORLD.rank == 0 else cupy.zeros_like(expected)
cupy.cuda.runtime.deviceSynchronize()
if MPI.COMM_WORLD.rank == 0:
    MPI.COMM_WORLD.Send(array, 1)
else:
    MPI.COMM_WORLD.Recv(array, 0)
    print(bool((array == expected).all()))
"""

both_settings = pytest.mark.parametrize("shareable", ["0", "1"])


@both_settings
def test_only_a_shareable_block_is_one_range_with_an_ipc_handle(cupy, program, shareable):
    assert program(ASK_THE_DRIVER, USMM_SHAREABLE=shareable) == [str(shareable == "1")] * 2


@both_settings
def test_one_rank_of_nccl_moves_blocks_of_many_pages(torch, program, shareable):
    assert program(ONE_RANK_OF_NCCL, USMM_SHAREABLE=shareable)[-1] == "True"


@both_settings
def test_two_ranks_of_mpi_exchange_an_array(cupy, shareable):
    if shutil.which("ompi_info") is None:
        pytest.skip("Open MPI is not installed")
    build = subprocess.check_output(["ompi_info", "--parsable", "--all"], text=True)
    if "mpi_built_with_cuda_support:value:true" not in build:
        pytest.skip("this Open MPI is not CUDA-aware")
    pytest.importorskip("mpi4py")
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable]
    printed = subprocess.check_output(
        [*command, "-c", TWO_RANKS_OF_MPI],
        env={**os.environ, "USMM_SHAREABLE": shareable},
        text=True,
        timeout=60,
    )
    assert printed.split() == ["True"]
