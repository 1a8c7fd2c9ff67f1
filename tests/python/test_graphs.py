"""The capture of CUDA graphs, through the driver alone."""

import gc
import unittest
import weakref

import commsvc
import kits
from driver import DeviceBytes
from harness import announce, eventually, ranks, wait_for
from kits import neighbours, ramp, summed_ramps


class Replays(unittest.TestCase):
    @ranks(3, "gpu")
    def test_every_kind_of_call_with_eager_ones_between(self):
        comm = commsvc.init()
        kit, (left, right) = kits.Pooled() if comm.rank == 2 else kits.Device(), neighbours(comm)
        src, total, halo, again, exposed = (kit.make([0] * 1001) for _ in range(5))
        window = comm.create_window(exposed)
        with commsvc.record() as step:
            comm.allreduce(halo, again)
        with kit.driver.capture(kit.stream) as replay:
            request = comm.iallreduce(src, total)
            with commsvc.group():
                comm.recv(halo, left, tag=0)
                comm.send(src, right)
            step.start()
            window.put_signal(halo, left)
            window.wait_signal(right)
            step.wait()
            request.wait(kit.stream)
        for run in range(10):
            src.assign(ramp(1001, run + comm.rank))
            replay()
            self.assertTrue(total.tolist() == again.tolist() == summed_ramps(1001, run, 3), run)
            self.assertTrue(halo.tolist() == ramp(1001, run + left), run)
            self.assertTrue(exposed.tolist() == src.tolist(), run)
            comm.allreduce(eager := kit.make([run]))
            self.assertEqual(eager.tolist(), [3 * run])
        comm.synchronize()
        step.free()
        window.free()

    @ranks(2, "gpu")
    def test_virtual_memory_is_direct_only_if_registered(self):
        comm, kit = commsvc.init(), kits.Device()
        x = kit.make([1] * 100_000, kit.driver.virtual(1))
        for way, want in (("staged", 4), ("direct", 16)):
            with kit.driver.capture(kit.stream) as replay:
                comm.allreduce(x)
                self.assertEqual(comm.last_path().recv, way)
            replay()
            replay()
            self.assertEqual(set(x.tolist()), {want})
            comm.register(x)
        comm.synchronize()
        self.assertEqual(comm.last_path().processor, "gpu")

    @ranks(2, "gpu")
    def test_memory_that_the_graph_allocates(self):
        comm, kit = commsvc.init(), kits.Device()
        x = kit.make([1, 2])
        with kit.driver.capture(kit.stream) as replay:
            address = kit.driver.new("cuMemAllocAsync", 8, kit.stream)
            temporary = type("Temporary", (), {})()
            temporary.__cuda_array_interface__ = x.__cuda_array_interface__ | {
                "data": (address, False)
            }
            comm.allreduce(x, temporary)
            comm.allreduce(temporary, x)
            kit.driver.call("cuMemFreeAsync", address, kit.stream)
        replay()
        replay()
        self.assertEqual(x.tolist(), [16, 32])
        comm.synchronize()

    @ranks(2, "gpu")
    def test_a_failure_releases_every_replay(self):
        comm, kit = commsvc.init(), kits.Device()
        x = kit.make([1])
        with kit.driver.capture(kit.stream) as replay:
            comm.allreduce(x)
        replay()
        self.assertEqual(x.tolist(), [2])
        if comm.rank == 1:
            wait_for("replayed")
            comm.abort()
        for _ in range(3):
            replay()
        announce("replayed")
        self.assertRaises(commsvc.AbortedError, commsvc.synchronize, kit.stream)
        replay()
        kit.driver.call("cuStreamSynchronize", kit.stream)


class Captures(unittest.TestCase):
    @ranks(1, "gpu")
    def test_arrays_are_not_kept_so_that_a_pool_can_reuse_them(self):
        comm, kit = commsvc.init(), kits.Device()
        sources, dst = [kit.make([n]) for n in range(3)], kit.make([0])
        watches = [weakref.ref(x) for x in sources]
        with kit.driver.capture(kit.stream):
            comm.allreduce(sources.pop(), dst)
            comm.iallreduce(sources.pop(), dst).wait(kit.stream)
            with commsvc.group():
                comm.allreduce(sources.pop(), dst)
            self.assertEqual([watch() for watch in watches], [None] * 3)

    @ranks(2, "gpu")
    def test_nothing_that_is_freed_meanwhile_breaks_one(self):
        comm, kit = commsvc.init(), kits.Device()
        driver, x, side = kit.driver, kit.make([1]), kit.driver.new("cuStreamCreate", 1)
        allocations = [commsvc.alloc(100, "device") for _ in range(2)]
        in_flight = [DeviceBytes(driver, bytearray(8)) for _ in range(2)]
        addresses = [memory.address for memory in allocations + in_flight]
        with commsvc.record() as step:
            comm.allreduce(x)
        step.device_handle()
        recorded = weakref.ref(step._recorded)

        # Rank 0's operations end, and the package drops their arrays, once it is capturing.
        if comm.rank == 1:
            wait_for("capturing")
        comm.allreduce(in_flight.pop(), stream=side)
        comm.iallreduce(in_flight.pop(), stream=side)
        if comm.rank == 1:
            comm.synchronize()
        with driver.capture(kit.stream) as replay:
            announce("capturing")
            comm.allreduce(x)
            del step, allocations[0]
            gc.collect()
            eventually(lambda: recorded() is None and not driver.is_allocated(addresses[0]))
            del allocations[0]
            commsvc.trim()
            eventually(lambda: not any(map(driver.is_allocated, addresses)))
            comm.register(commsvc.alloc(100, "device"))
            comm.check()
            comm.allreduce(x)
        replay()
        self.assertEqual(x.tolist(), [4])
        comm.synchronize()
