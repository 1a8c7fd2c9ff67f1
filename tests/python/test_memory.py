"""Allocation, registration, and the paths that data takes."""

import copy
import gc
import resource
import weakref
from pathlib import Path

import pytest

import allocators
import commsvc
from allocators import ramp, summed_ramps
from commsvc import ArgumentError
from driver import PIECE
from helpers import announce, eventually, host_ranks, ints, numpy_ranks, sidecar_pid, wait_for
from test_host_arrays import torch_ranks

MIB = 1 << 20


def mapped_sizes(pid="self"):
    """Lists only shared memory, since a heap's mappings may have any size."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if "/memfd:" in line)
    return [int(end, 16) - int(start, 16) for start, end in spans]


class TestHostMemory:
    @pytest.mark.needs("numpy")
    @numpy_ranks(ranks=2)
    def test_numpy_uses_it_directly_and_keeps_it(self, comm):
        import numpy as np

        x = np.frombuffer(commsvc.alloc(4 * MIB), "float32")[1:]
        commsvc.trim()
        assert x.ctypes.data % 256 == 4
        x[:] = comm.rank + 1
        comm.allreduce(x)
        assert (x == 3).all()
        assert comm.last_path()[1:] == ("direct", "cpu", "")

        # On a stream the call goes to the sidecar, which takes each buffer on its own.
        with commsvc.HostStream() as stream:
            comm.allreduce(ordinary := np.ones_like(x), x, stream=stream)
            stream.synchronize()
        assert comm.last_path()[:3] == ("staged", "direct", "cpu")
        assert "host memory" in comm.last_path().reason
        assert (x == 2 * ordinary).all()
        comm.barrier()
        assert comm.last_path()[:2] == (None, None)

    @pytest.mark.needs("torch")
    @torch_ranks(ranks=1)
    def test_torch_uses_it_directly_and_keeps_it(self, comm):
        import torch

        x, y = (torch.frombuffer(commsvc.alloc(MIB), dtype=torch.bfloat16) for _ in range(2))
        commsvc.trim()
        comm.allreduce(x.fill_(3), y)
        assert bool((y == 3).all())
        assert comm.last_path()[:2] == ("direct", "direct")

    @pytest.mark.ranks(2)
    def test_is_freed_after_its_last_operation(self):
        comm, stream = commsvc.init(), commsvc.HostStream()
        size = 3 * MIB + 4096 * (7 + comm.rank)  # that of nothing else
        x, out = commsvc.alloc(size)[:8].cast("i"), ints(0, 0)
        x[:] = ints(1, comm.rank)
        if comm.rank == 1:
            wait_for("dropped")
        comm.allreduce(x, out, stream=stream)
        del x
        if comm.rank == 0:
            commsvc.trim()
            assert size in mapped_sizes()
            announce("dropped")
        stream.synchronize()
        assert out == ints(2, 1)
        eventually(lambda: size not in mapped_sizes() + mapped_sizes(sidecar_pid()))

    @pytest.mark.ranks(2)
    def test_trim_lets_go_at_once(self):
        comm = commsvc.init()
        x = commsvc.alloc(size := 3 * MIB + 4096 * (7 + comm.rank))
        comm.allreduce(x[:MIB])
        assert size in mapped_sizes(sidecar_pid())
        comm.barrier()
        del x
        commsvc.trim()
        assert size not in mapped_sizes() + mapped_sizes(sidecar_pid())

    @pytest.mark.ranks(1)
    def test_what_was_dropped_makes_room(self):
        commsvc.alloc(1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for _ in range(500):
            assert len(commsvc.alloc(100)) == 100

    @pytest.mark.ranks(1)
    def test_arguments(self):
        assert len(commsvc.alloc(0)) == 0
        for text, arguments in {
            "out of range": (-1,),
            "must be an integer": (1.5,),
            "'host' or 'device'": (1, "cuda"),
        }.items():
            with pytest.raises(ArgumentError, match=text):
                commsvc.alloc(*arguments)
        with pytest.raises(commsvc.Error):
            commsvc.alloc(1 << 62)
        with pytest.raises(commsvc.Error, match="CUDA"):
            commsvc.alloc(1, "device")


class TestDeviceMemory:
    @pytest.mark.gpu
    @pytest.mark.ranks(2)
    def test_the_path_of_each_allocator(self):
        comm, allocator, length = commsvc.init(), allocators.Device(), 70_001
        memory, new = commsvc.alloc(4 * length, "device"), allocator.driver.new
        for address, reason in (
            (memory.address, ""),
            (new("cuMemAlloc_v2", 4 * length), ""),
            (allocator.driver.virtual(2) + PIECE - 400, ""),
            (new("cuMemAllocAsync", 4 * length, allocator.stream), "memory pool"),
            (new("cuMemAllocManaged", 4 * length, 1), "managed memory"),
        ):
            x = allocator.make(ramp(length, comm.rank), address)
            comm.register(x)
            comm.allreduce(x)
            assert x.tolist() == summed_ramps(length, 0, 2), reason
            comm.synchronize()
            path = comm.last_path()
            assert path[1:3] == ("staged" if reason else "direct", "gpu"), path
            assert reason in path.reason

    @pytest.mark.gpu
    @pytest.mark.ranks(1)
    def test_is_an_array_and_is_freed_when_dropped(self):
        comm, allocator = commsvc.init(), allocators.Device()
        memory, out = commsvc.alloc(8, "device"), allocators.Host().make([0, 0])
        assert (memory.nbytes, memory.address % 256) == (8, 0)
        with pytest.raises(TypeError):
            copy.copy(memory)
        allocator.make([1, 2], address := memory.address)
        comm.allreduce(memory, out, dtype="float32")
        del memory
        comm.synchronize()
        assert out.tolist() == [1, 2]
        eventually(lambda: not allocator.driver.is_allocated(address))


class TestRegistration:
    @host_ranks(ranks=1)
    def test_keeps_the_array_until_each_is_undone(self, comm):
        x, y = ints(1), ints(2)
        watches = weakref.ref(x), weakref.ref(y)
        for array in (x, x, y):
            comm.register(array)
        del x, y, array
        for _ in range(2):
            gc.collect()
            comm.deregister(watches[0]())
        assert [watch() for watch in watches] == [None, ints(2)]
        with pytest.raises(ArgumentError, match="not registered"):
            comm.deregister(ints(3))
        comm.close()
        assert watches[1]() is None

    @pytest.mark.needs("numpy")
    @pytest.mark.ranks(1)
    def test_takes_strided_and_empty_arrays(self):
        import numpy as np

        comm, size = commsvc.init(), 3 * MIB + 4096 * 5
        grid = np.frombuffer(commsvc.alloc(size), "u1").reshape(-1, 4096)
        for part in (grid[:, -1], grid[:0]):
            comm.register(part)
            assert size in mapped_sizes(sidecar_pid())
            comm.deregister(part)
