"""Arrays on the GPU."""

import ctypes
import gc
import threading
import time
import unittest
import weakref
from array import array

import commsvc
from commsvc import ArgumentError
from harness import announce, eventually, in_threads, ranks, wait_for
from test_host_arrays import OnlyDLPack, check_torch_types
from test_strided import check_strided


class Driver:
    """A GPU through the driver alone, which is all that the fake has."""

    def __init__(self, device=0):
        self.library, self.context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), device)
        self.call("cuCtxPushCurrent_v2", self.context)

    def call(self, name, *arguments):
        wide = [ctypes.c_size_t(a) if isinstance(a, int) else a for a in arguments]
        result = self.library[name](*wide)
        assert result == 0, f"{name} returned {result}"

    def new(self, name, argument):
        handle = ctypes.c_void_p()
        self.call(name, ctypes.byref(handle), argument)
        return handle.value


class Floats:
    def __init__(self, driver, values, stream=None):
        self.driver, self.host, self.stream = driver, array("f", values), stream
        self.address = driver.new("cuMemAlloc_v2", 4 * len(values))
        self.copy(self.address, self.host.buffer_info()[0])
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (len(values),),
            "typestr": "<f4",
            "data": (self.address, False),
            "stream": stream,
        }

    def copy(self, to, source):
        self.driver.call("cuMemcpyAsync", to, source, 4 * len(self.host), self.stream or 1)
        self.driver.call("cuStreamSynchronize", self.stream or 1)

    def tolist(self):
        self.copy(self.host.buffer_info()[0], self.address)
        return list(self.host)


class Part:
    """Some of `Floats`, in the shape and strides of a NumPy view."""

    def __init__(self, floats, view, offset):
        self.floats, self.view, self.offset = floats, view, offset
        self.__cuda_array_interface__ = floats.__cuda_array_interface__ | {
            "shape": view.shape,
            "strides": view.strides,
            "data": (floats.address + offset, False),
        }

    def _of(self, view):
        return Part(self.floats, view, self.offset + view.ctypes.data - self.view.ctypes.data)

    def __getitem__(self, index):
        return self._of(self.view[index])

    @property
    def T(self):
        return self._of(self.view.T)

    def read(self):
        import numpy as np

        floats = self.floats
        floats.copy(floats.host.buffer_info()[0], floats.address)
        return np.ndarray(self.view.shape, "f4", floats.host, self.offset, self.view.strides)


class ArrayInterface(unittest.TestCase):
    @ranks(2, "gpu", "numpy")
    def test_strided(self):
        driver = Driver()

        def convert(x):
            return Part(Floats(driver, array("f", x.tobytes())), x, 0)

        check_strided(self, commsvc.init(), convert, Part.read)

    @ranks(2, "gpu")
    def test_uses_the_arrays_stream_and_keeps_it_alive(self):
        driver, comm = Driver(), commsvc.init()
        stream = driver.new("cuStreamCreate", 1)
        src, dst = Floats(driver, [comm.rank, 2], stream), Floats(driver, [0, 0], stream)
        watch = weakref.ref(src)
        if comm.rank == 1:
            wait_for("returned")
        comm.allreduce(src, dst)
        del src
        gc.collect()
        if comm.rank == 0:
            self.assertIsNotNone(watch())
            announce("returned")
        self.assertEqual(dst.tolist(), [1, 4])
        eventually(lambda: watch() is None)
        self.assertEqual(comm.stats().on_gpu, 1)

        other = Floats(driver, [0, 0])
        self.assertRaisesRegex(ArgumentError, "different streams", comm.allreduce, dst, other)
        comm.allreduce(dst, other, stream=stream)
        commsvc.synchronize(stream)
        self.assertEqual(other.tolist(), [2, 8])

    @ranks(2, "gpu")
    def test_requests_and_groups_keep_arrays_alive_for_their_stream(self):
        driver, comm = Driver(), commsvc.init()
        stream, peer = driver.new("cuStreamCreate", 1), 1 - comm.rank

        def by_request(src, dst):
            comm.iallreduce(src, dst).wait(stream)

        def by_group(src, dst):
            with commsvc.group():
                status = comm.recv(dst, peer)
                comm.ssend(src, peer)
            self.assertRaisesRegex(ArgumentError, "not known", lambda: status.source)

        for issue, want in ((by_request, 3), (by_group, peer + 1)):
            src, dst = Floats(driver, [comm.rank + 1], stream), Floats(driver, [0], stream)
            watch = weakref.ref(src)
            if comm.rank == 1:
                wait_for(issue.__name__)
            issue(src, dst)
            del src
            gc.collect()
            if comm.rank == 0:
                self.assertIsNotNone(watch())
                announce(issue.__name__)
            self.assertEqual(dst.tolist(), [want])
            eventually(lambda watch=watch: watch() is None)

    @ranks(1, "gpu")
    def test_one_thread_without_a_context_drives_endpoints(self):
        driver, endpoints = Driver(), commsvc.init().create_endpoints(3)
        arrays = [Floats(driver, [rank + 1]) for rank in range(3)]

        def drive(_):
            with commsvc.group():
                for comm, x in zip(endpoints, arrays, strict=True):
                    comm.allreduce(x)
            with commsvc.group():
                requests = [c.iallreduce(x) for c, x in zip(endpoints, arrays, strict=True)]
            commsvc.waitall(requests, stream=0)

        in_threads(drive, [None])
        self.assertEqual([x.tolist() for x in arrays], [[18]] * 3)

    @ranks(3, "gpu")
    def test_split_by_device(self):
        comm = commsvc.init()
        if comm.rank != 1:
            Driver()
        shared = comm.split_type("device", key=-comm.rank)
        self.assertEqual(shared and (shared.rank, shared.size), [(1, 2), None, (0, 2)][comm.rank])

    @ranks(2, "gpu")
    def test_default_stream_from_a_thread_without_a_context(self):
        driver, comm, host = Driver(), commsvc.init(), array("f", [0])
        x = Floats(driver, [1.5])
        thread = threading.Thread(target=comm.allreduce, args=(x, host))
        thread.start()
        thread.join()
        comm.synchronize()
        self.assertEqual(host[0], 3)


def sum_slowly_produced(test, comm, elements):
    """A slow producer and a consumer on a side stream, with tensors that are dropped at once."""
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        total = torch.zeros(elements, device="cuda")
        for step in range(4):
            torch.cuda._sleep(20_000_000 * comm.rank)
            out = torch.empty_like(total)
            comm.allreduce(torch.full_like(total, step + comm.rank), out)
            total += out
        test.assertTrue(bool((total == 6 * comm.size + 4 * sum(range(comm.size))).all()))
    comm.synchronize()


class PyTorch(unittest.TestCase):
    @ranks(4, "real gpu", "torch")
    def test_types_streams_and_views(self):
        import torch

        comm = commsvc.init()
        check_torch_types(self, comm, "cuda")
        sum_slowly_produced(self, comm, 1 << 22)
        x, stream = torch.ones(4, 3, device="cuda"), torch.cuda.Stream()
        self.assertRaisesRegex(ArgumentError, "not contiguous", comm.alltoall, x.t())
        stream.wait_stream(torch.cuda.current_stream())
        comm.allreduce(x[1], stream=stream)
        comm.barrier(torch.cuda.default_stream())
        commsvc.synchronize(stream)
        self.assertEqual(x[:, 0].tolist(), [1, 4, 1, 1])
        self.assertEqual(comm.stats().staged, 0)

    @ranks(2, "real gpu", "torch")
    def test_messages_and_requests(self):
        import torch

        comm = commsvc.init()
        check_strided(self, comm, lambda a: torch.from_numpy(a).cuda(), lambda t: t.cpu().numpy())
        peer, stream = 1 - comm.rank, torch.cuda.Stream()
        for elements in (5, 1 << 22):
            with torch.cuda.stream(stream):
                total = torch.zeros(elements, device="cuda")
                for step in range(4):
                    torch.cuda._sleep(20_000_000 * comm.rank)
                    into, out = torch.empty_like(total), torch.full_like(total, step + comm.rank)
                    request = comm.irecv(into, peer)
                    comm.isend(out, peer)
                    del out
                    request.wait(stream)
                    total += into
                self.assertTrue(bool((total == 6 + 4 * peer).all()))
        comm.synchronize()

    @ranks(2, "real gpu", "torch", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    def test_expandable_segments_are_staged(self):
        comm = commsvc.init()
        sum_slowly_produced(self, comm, 12 << 20)  # over three pieces of 20 MiB
        self.assertIn("virtual memory", comm.stats().reason)

    @ranks(2, "real gpu", "torch", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    def test_memory_pool_is_staged(self):
        comm = commsvc.init()
        sum_slowly_produced(self, comm, 3 << 20)
        self.assertIn("memory pool", comm.stats().reason)

    @ranks(2, "real gpu", "torch")
    def test_peer_that_exits_releases_the_stream(self):
        import torch

        comm, x = commsvc.join("short-lived", commsvc.init().rank, 2), torch.ones(9, device="cuda")
        if comm.rank == 1:
            wait_for("called")
            return
        comm.allreduce(x)
        announce("called")
        torch.cuda.synchronize()
        self.assertRaisesRegex(commsvc.PeerLostError, "allreduce #1", comm.check)

    @ranks(2, "real gpu", "torch")
    def test_broken_context_fails_every_rank(self):
        import torch

        comm, x = commsvc.init(), torch.ones(9, device="cuda")
        false = torch.zeros((), dtype=torch.bool, device="cuda")
        torch._assert_async(~false)
        comm.allreduce(x)
        comm.synchronize()
        if comm.rank == 0:
            torch.cuda._sleep(500_000_000)
            torch._assert_async(false)
        with self.assertRaises(commsvc.CudaError if comm.rank == 0 else commsvc.AbortedError):
            comm.allreduce(x)
            comm.synchronize()


class CuPy(unittest.TestCase):
    @ranks(3, "real gpu", "cupy")
    def test_arrays_and_streams(self):
        import cupy

        comm = commsvc.init()
        for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
            with stream:
                time.sleep(0.05 * comm.rank)
                x = cupy.arange(1000, dtype="float16") % 50 + comm.rank
                comm.allreduce(x)
                comm.allreduce(OnlyDLPack(x), op="avg", stream=stream)
                self.assertTrue(bool((x == 3 * (cupy.arange(1000) % 50) + 3).all()))
        comm.synchronize()
        self.assertEqual(comm.stats().on_gpu, 4)
        check_strided(self, comm, cupy.asarray, cupy.asnumpy)
        check_strided(self, comm, cupy.asarray, cupy.asnumpy, OnlyDLPack)
