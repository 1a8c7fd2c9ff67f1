"""Allocation, registration, and the paths that data takes."""

import copy
import gc
import resource
import unittest
import weakref
from pathlib import Path

import commsvc
import kits
from commsvc import ArgumentError
from driver import PIECE
from harness import announce, eventually, ints, ranks, sidecar_pid, wait_for
from kits import ramp, summed_ramps
from test_host_arrays import TORCH

MIB = 1 << 20


def mapped_sizes(pid="self"):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines)
    return [int(end, 16) - int(start, 16) for start, end in spans]


class HostMemory(unittest.TestCase):
    @ranks(2, "numpy")
    def test_numpy_uses_it_directly_and_keeps_it(self):
        import numpy as np

        comm, x = commsvc.init(), np.frombuffer(commsvc.alloc(4 * MIB), "float32")[1:]
        commsvc.trim()
        self.assertEqual(x.ctypes.data % 256, 4)
        x[:] = comm.rank + 1
        comm.allreduce(x)
        self.assertTrue((x == 3).all())
        self.assertEqual(comm.last_path()[1:], ("direct", "cpu", ""))

        comm.iallreduce(ordinary := np.ones_like(x), x).wait()
        self.assertEqual(comm.last_path()[:3], ("staged", "direct", "cpu"))
        self.assertIn("host memory", comm.last_path().reason)
        self.assertTrue((x == 2 * ordinary).all())
        comm.barrier()
        self.assertEqual(comm.last_path()[:2], (None, None))

    @TORCH.test(ranks=1)
    def test_torch_uses_it_directly_and_keeps_it(self, comm):
        import torch

        x, y = (torch.frombuffer(commsvc.alloc(MIB), dtype=torch.bfloat16) for _ in range(2))
        commsvc.trim()
        comm.allreduce(x.fill_(3), y)
        self.assertTrue(bool((y == 3).all()))
        self.assertEqual(comm.last_path()[:2], ("direct", "direct"))

    @ranks(2)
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
            self.assertIn(size, mapped_sizes())
            announce("dropped")
        stream.synchronize()
        self.assertEqual(out, ints(2, 1))
        eventually(lambda: size not in mapped_sizes() + mapped_sizes(sidecar_pid()))

    @ranks(2)
    def test_trim_lets_go_at_once(self):
        comm = commsvc.init()
        x = commsvc.alloc(size := 3 * MIB + 4096 * (7 + comm.rank))
        comm.allreduce(x[:MIB])
        self.assertIn(size, mapped_sizes(sidecar_pid()))
        comm.barrier()
        del x
        commsvc.trim()
        self.assertNotIn(size, mapped_sizes() + mapped_sizes(sidecar_pid()))

    @ranks(1)
    def test_what_was_dropped_makes_room(self):
        commsvc.alloc(1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for _ in range(500):
            self.assertEqual(len(commsvc.alloc(100)), 100)

    @ranks(1)
    def test_arguments(self):
        self.assertEqual(len(commsvc.alloc(0)), 0)
        for text, arguments in {
            "out of range": (-1,),
            "must be an integer": (1.5,),
            "'host' or 'device'": (1, "cuda"),
        }.items():
            self.assertRaisesRegex(ArgumentError, text, commsvc.alloc, *arguments)
        self.assertRaises(commsvc.Error, commsvc.alloc, 1 << 62)
        self.assertRaisesRegex(commsvc.Error, "CUDA", commsvc.alloc, 1, "device")


class DeviceMemory(unittest.TestCase):
    @ranks(2, "gpu")
    def test_the_path_of_each_allocator(self):
        comm, kit, length = commsvc.init(), kits.Device(), 70_001
        memory, new = commsvc.alloc(4 * length, "device"), kit.driver.new
        for address, reason in (
            (memory.address, ""),
            (new("cuMemAlloc_v2", 4 * length), ""),
            (kit.driver.virtual(2) + PIECE - 400, ""),
            (new("cuMemAllocAsync", 4 * length, kit.stream), "memory pool"),
            (new("cuMemAllocManaged", 4 * length, 1), "managed memory"),
        ):
            x = kit.make(ramp(length, comm.rank), address)
            comm.register(x)
            comm.allreduce(x)
            self.assertTrue(x.tolist() == summed_ramps(length, 0, 2), reason)
            comm.synchronize()
            path = comm.last_path()
            self.assertEqual(path[1:3], ("staged", "cpu") if reason else ("direct", "gpu"), path)
            self.assertIn(reason, path.reason)

    @ranks(1, "gpu")
    def test_is_an_array_and_is_freed_when_dropped(self):
        comm, kit = commsvc.init(), kits.Device()
        memory, out = commsvc.alloc(8, "device"), kits.Host().make([0, 0])
        self.assertEqual((memory.nbytes, memory.address % 256), (8, 0))
        self.assertRaises(TypeError, copy.copy, memory)
        kit.make([1, 2], address := memory.address)
        comm.allreduce(memory, out, dtype="float32")
        del memory
        comm.synchronize()
        self.assertEqual(out.tolist(), [1, 2])
        eventually(lambda: not kit.driver.is_allocated(address))


class Registration(unittest.TestCase):
    @ranks(1)
    def test_keeps_the_array_until_each_is_undone(self):
        comm, x, y = commsvc.init(), ints(1), ints(2)
        watches = weakref.ref(x), weakref.ref(y)
        for array in (x, x, y):
            comm.register(array)
        del x, y, array
        for _ in range(2):
            gc.collect()
            comm.deregister(watches[0]())
        self.assertEqual([watch() for watch in watches], [None, ints(2)])
        self.assertRaisesRegex(ArgumentError, "not registered", comm.deregister, ints(3))
        comm.close()
        self.assertIsNone(watches[1]())

    @ranks(1, "numpy")
    def test_takes_strided_and_empty_arrays(self):
        import numpy as np

        comm, size = commsvc.init(), 3 * MIB + 4096 * 5
        grid = np.frombuffer(commsvc.alloc(size), "u1").reshape(-1, 4096)
        for part in (grid[:, -1], grid[:0]):
            comm.register(part)
            self.assertIn(size, mapped_sizes(sidecar_pid()))
            comm.deregister(part)
