"""Operations that are recorded once and started many times."""

import copy
import gc
import unittest
import weakref
from array import array

import commsvc
import kits
from commsvc import ArgumentError
from harness import announce, eventually, interrupt, ints, launch, ranks, wait_for
from kits import neighbours, ramp, summed_ramps


def check_persistent(test, comm, kit):
    left, right = neighbours(comm)
    for length in (3, 70_001):
        src, total, halo = (kit.make([0] * length) for _ in range(3))
        with commsvc.record() as step:
            comm.allreduce(src, total)
            comm.recv(halo, left, tag=5)
            comm.send(src, right, tag=5)
        for run in range(4):
            kit.assign(src, ramp(length, run + comm.rank))
            step.start()
            step.wait()
            comm.allreduce(eager := kit.make([run]))
            test.assertTrue(total.tolist() == summed_ramps(length, run, comm.size), (length, run))
            test.assertTrue(halo.tolist() == ramp(length, run + left), (length, run))
            test.assertEqual(eager.tolist(), [run * comm.size])
        step.free()
    comm.synchronize()


class Runs(unittest.TestCase):
    @ranks(3)
    def test_host_arrays(self):
        for kit in (kits.Host(), kits.Allocated()):
            check_persistent(self, commsvc.init(), kit)

    @ranks(3, "gpu")
    def test_device_arrays_and_a_mix(self):
        comm = commsvc.init()
        check_persistent(self, comm, kits.Device())
        check_persistent(self, comm, (kits.Device, kits.Pooled, kits.Host)[comm.rank]())

    @ranks(2)
    def test_start_holds_back_nothing_and_test_tells(self):
        comm, x = commsvc.init(), ints(1)
        with commsvc.record() as step:
            comm.allreduce(x)
        if comm.rank == 1:
            wait_for("tested")
        step.start()
        if comm.rank == 0:
            self.assertFalse(step.test())
            self.assertRaises(ArgumentError, step.start)
            self.assertRaises(ArgumentError, step.free)
            announce("tested")
        eventually(step.test)
        step.start()
        step.wait()
        self.assertEqual(x, ints(4))

    @ranks(2)
    def test_on_a_host_stream(self):
        comm, x, seen = commsvc.init(), ints(1), []
        with commsvc.record() as step:
            comm.allreduce(x)
        with commsvc.HostStream() as stream:
            for _ in range(5):
                step.start(stream)
                step.wait(stream)
                stream.enqueue(lambda: seen.append(x[0]))
            step.free()
        self.assertEqual(seen, [2, 4, 8, 16, 32])

    @ranks(2, "numpy")
    def test_strided_arrays_and_made_operators(self):
        import numpy as np

        comm, grid, x = commsvc.init(), np.zeros((3, 4)), np.zeros(2)
        peer = 1 - comm.rank
        with commsvc.record() as step:
            comm.sendrecv(grid[:, 0], peer, grid[0, 1:], peer, recv_tag=0)
            comm.allreduce(x, op=commsvc.PreMulSum(0.5))
        for run in range(3):
            grid[:, 0], x[:] = np.arange(3) + run + comm.rank, run + comm.rank
            step.start()
            step.wait()
            self.assertEqual(grid[0, 1:].tolist(), ramp(3, run + peer))
            self.assertEqual(x.tolist(), [run + 0.5] * 2)

    @ranks(1)
    def test_one_thread_records_for_its_endpoints(self):
        endpoints, xs = commsvc.init().create_endpoints(3), [ints(rank) for rank in range(3)]
        with commsvc.record() as step:
            for comm, x in zip(endpoints, xs, strict=True):
                comm.allreduce(x)
        for _ in range(2):
            step.start()
            step.wait()
        self.assertEqual(xs, [ints(9)] * 3)


class Lifetimes(unittest.TestCase):
    def outlives_its_owner(self, comm, kit, stream):
        for end in ("free", "drop"):
            src, dst = kit.make([comm.rank + 1]), kit.make([0])
            with commsvc.record() as step:
                comm.allreduce(src, dst)
            watch = weakref.ref(src)
            del src
            if comm.rank == 1:
                wait_for(end)
            step.start(stream)
            step.wait(stream)
            if end == "free":
                step.free()
            del step
            gc.collect()
            if comm.rank == 0:
                commsvc.trim()  # which finishes what has been dropped
                self.assertIsNotNone(watch())
                announce(end)
            commsvc.synchronize(stream)
            self.assertEqual(dst.tolist(), [3])
            eventually(lambda watch=watch: watch() is None)

    @ranks(2)
    def test_arrays_last_until_a_host_stream_has_passed(self):
        self.outlives_its_owner(commsvc.init(), kits.Host(), commsvc.HostStream())

    @ranks(2, "gpu")
    def test_arrays_last_until_a_cuda_stream_has_passed(self):
        kit = kits.Device()
        self.outlives_its_owner(commsvc.init(), kit, kit.stream)

    @ranks(2)
    def test_dropped_between_start_and_wait(self):
        comm, src, dst = commsvc.init(), ints(1), ints(0)
        with commsvc.record() as step:
            comm.allreduce(src, dst)
        watch = weakref.ref(src)
        if comm.rank == 1:
            wait_for("dropped")
        step.start()
        del step, src
        if comm.rank == 0:
            commsvc.trim()
            self.assertIsNotNone(watch())
            announce("dropped")
        eventually(lambda: watch() is None)
        self.assertEqual(dst, ints(2))

    def test_exit_waits_for_enqueued_runs(self):
        script = (
            "import array, commsvc\n"
            "comm, x, stream = commsvc.init(), array.array('i', [1]), commsvc.HostStream()\n"
            "with commsvc.record() as step: comm.allreduce(x)\n"
            "for _ in range(10): step.start(stream); step.wait(stream)\n"
            "stream.enqueue(lambda: print(x[0]))"
        )
        job = launch(2, "-c", script)
        self.assertEqual((job.returncode, job.stdout.count("1024")), (0, 2), job.stdout)

    @ranks(1, "gpu", "numpy")
    def test_a_device_handle_is_one_value_and_keeps_it(self):
        import numpy as np

        comm, kit = commsvc.init(), kits.Device()
        with commsvc.record() as step:
            comm.allreduce(x := kit.make([1]), kit.make([0]))
        argument, watch = np.asarray(step.device_handle(parts=4)), weakref.ref(x)
        self.assertRaises(ArgumentError, step.device_handle, parts=5)
        del step, x
        commsvc.trim()
        self.assertEqual((argument.size, argument.nbytes, argument["parts"]), (1, 72, 4))
        self.assertIsNotNone(watch())
        del argument
        gc.collect()
        eventually(lambda: watch() is None)


class Errors(unittest.TestCase):
    @ranks(1)
    def test_what_cannot_be_recorded(self):
        comm, x = commsvc.init(), ints(1)
        for text, mistake in {
            "`i` form": lambda: comm.iallreduce(x),
            "another record": lambda: commsvc.record().__enter__(),
            "at once": lambda: comm.bcast_object(1),
            "a source and a tag": lambda: comm.recv(x, 0),
            "has not recorded": lambda: step.start(),
            "only plain operations": comm.dup,
        }.items():
            with self.assertRaisesRegex(ArgumentError, text), commsvc.record() as step:
                comm.barrier()
                mistake()
            self.assertRaisesRegex(ArgumentError, "has not recorded", step.start)
        comm.allreduce(x, y := ints(0))
        self.assertEqual(y, x)

    @ranks(1)
    def test_after_free_and_close(self):
        comm = commsvc.init()
        with commsvc.record() as first:
            comm.barrier()
        with commsvc.record() as second:
            comm.barrier()
        self.assertRaises(TypeError, copy.copy, first)
        first.free()
        first.free()
        for method in (first.start, first.wait, first.test, first.device_handle):
            self.assertRaisesRegex(ArgumentError, "has been freed", method)
        comm.close()
        self.assertRaises(ArgumentError, second.start)
        second.free()

    @ranks(2)
    def test_mismatch(self):
        comm = commsvc.init()
        with self.assertRaisesRegex(commsvc.MismatchError, "count"):
            with commsvc.record() as step:
                comm.allreduce(array("i", [0] * (comm.rank + 1)))
            step.start()
            step.wait()

    @ranks(2)
    def test_ctrl_c_in_a_wait(self):
        comm = commsvc.init()
        with commsvc.record() as step:
            comm.barrier()
        if comm.rank == 0:
            step.start()
            interrupt(self, step.wait)
            comm.abort()
            announce("interrupted")
        wait_for("interrupted")
        self.assertRaises(commsvc.Error, comm.barrier)
