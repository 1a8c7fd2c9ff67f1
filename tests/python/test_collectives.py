"""The collectives, on the standard library's arrays."""

import ctypes
import gc
import threading
import unittest
import weakref
from array import array

import commsvc
from commsvc import IN_PLACE, ArgumentError
from harness import announce, eventually, ranks, wait_for


def ints(*values):
    return array("i", values)


class Collectives(unittest.TestCase):
    def result(self, collective, src, dst, *arguments, **keywords):
        collective(src, dst, *arguments, **keywords)
        return list(src if dst is None or dst is IN_PLACE else dst)

    @ranks(3)
    def test_separate_buffers(self):
        comm, result = commsvc.init(), self.result
        r, root = comm.rank, comm.rank == 1
        src = ints(10 * r + 1, 10 * r + 2, 10 * r + 3)
        comm.barrier()
        self.assertEqual(result(comm.allreduce, src, ints(0, 0, 0)), [33, 36, 39])
        self.assertEqual(result(comm.allgather, ints(r), ints(9, 9, 9)), [0, 1, 2])
        self.assertEqual(result(comm.reduce_scatter, src, ints(0), op="avg"), [11 + r])
        self.assertEqual(result(comm.alltoall, src, ints(0, 0, 0)), [1 + r, 11 + r, 21 + r])
        self.assertEqual(result(comm.scatter, src if root else None, ints(0), root=1), [11 + r])
        got = result(comm.reduce, src, ints(0, 0, 0), "max", root=1)
        self.assertEqual(got, [21, 22, 23] if root else [0, 0, 0])
        got = result(comm.gather, ints(r), ints(9, 9, 9) if root else None, root=1)
        self.assertEqual(got, [0, 1, 2] if root else [r])
        text = b"root" if root else bytearray(4)
        comm.bcast(text, root=1)
        self.assertEqual(text, b"root")

    @ranks(3)
    def test_in_place(self):
        comm, result = commsvc.init(), self.result
        r, root = comm.rank, comm.rank == 2

        def mine():
            return ints(10 * r + 1, 10 * r + 2, 10 * r + 3)

        self.assertEqual(result(comm.allreduce, mine(), None), [33, 36, 39])
        self.assertEqual(result(comm.allreduce, IN_PLACE, mine(), "min"), [1, 2, 3])
        self.assertEqual(result(comm.alltoall, mine(), None), [1 + r, 11 + r, 21 + r])
        self.assertEqual(result(comm.allgather, IN_PLACE, mine()), [1, 12, 23])
        self.assertEqual(result(comm.reduce_scatter, IN_PLACE, mine())[0], 33 + 3 * r)
        got = result(comm.reduce, mine(), None, root=2)
        self.assertEqual(got, [33, 36, 39] if root else list(mine()))
        got = result(comm.gather, *((IN_PLACE, mine()) if root else (ints(r), None)), root=2)
        self.assertEqual(got, [0, 1, 23] if root else [r])
        got = result(comm.scatter, *((mine(), IN_PLACE) if root else (None, ints(0))), root=2)
        self.assertEqual(got, [21, 22, 23] if root else [21 + r])

    @ranks(2)
    def test_other_buffers(self):
        comm = commsvc.init()
        doubles = (ctypes.c_double * 2)(0.5, comm.rank)
        self.assertEqual(self.result(comm.allreduce, doubles, None), [1.0, 1.0])
        halves = array("H", [0x3F80])
        self.assertEqual(self.result(comm.allreduce, halves, None, dtype="bfloat16"), [0x4000])
        self.assertEqual(self.result(comm.allreduce, ints(), ints()), [])
        window = ints(1, 2, 3)
        comm.allreduce(memoryview(window)[1:2])
        self.assertEqual(list(window), [1, 4, 3])

    @ranks(2)
    def test_wrong_arguments(self):
        comm = commsvc.init()
        x = ints(1, 2, 3, 4)
        for message, call in {
            "src is a list, not an array": lambda: comm.allreduce([1, 2]),
            "dst is read-only": lambda: comm.allreduce(bytearray(2), b"ab"),
            "not contiguous": lambda: comm.allreduce(memoryview(x)[::2]),
            "src is int32, but dst is float32": lambda: comm.allreduce(x, array("f", x)),
            "dst has 4 elements, but needs 8": lambda: comm.allgather(x, ints(*x)),
            "3 elements, which do not divide among 2": lambda: comm.alltoall(ints(1, 2, 3)),
            "op 'mean' is not one of": lambda: comm.allreduce(x, op="mean"),
            "op None is not one of": lambda: comm.allreduce(x, op=None),
            "minloc is not defined on int32": lambda: comm.allreduce(x, op="minloc"),
            "dtype 'half' is not one of": lambda: comm.allreduce(x, dtype="half"),
            "not whole float64 values": lambda: comm.allreduce(ints(1), dtype="float64"),
            "root 2 is not": lambda: comm.bcast(x, root=2),
            "root 4294967296 is out of range": lambda: comm.bcast(x, root=2**32),
            "'fast' is not a stream": lambda: comm.allreduce(x, stream="fast"),
            "overlap": lambda: comm.allreduce(memoryview(x)[:3], memoryview(x)[1:]),
            "only the root": lambda: comm.gather(IN_PLACE, x, root=1 - comm.rank),
            "timeout must be above 0": lambda: commsvc.join("x", 0, 1, timeout=0),
            "without NUL": lambda: commsvc.join("x\0y", 0, 1),
        }.items():
            self.assertRaisesRegex(ArgumentError, message, call)
        self.assertEqual(comm.stats().issued, 0)
        self.assertEqual(self.result(comm.allreduce, x, None), [2, 4, 6, 8])

    @ranks(2)
    def test_host_stream_orders_functions_and_operations(self):
        comm, x, seen = commsvc.init(), ints(0), []
        with commsvc.HostStream() as stream:
            stream.enqueue(x.__setitem__, 0, comm.rank + 1)
            comm.allreduce(x, stream=stream)
            stream.enqueue(lambda: seen.append(x[0]))
            stream.enqueue(lambda: 1 / 0)
            self.assertRaises(ZeroDivisionError, stream.synchronize)
        self.assertEqual(seen, [3])
        self.assertRaisesRegex(ArgumentError, "closed", comm.barrier, stream)

    @ranks(2)
    def test_arrays_live_until_their_operation_is_over(self):
        comm, total = commsvc.init(), ints(0)
        stream, gate = commsvc.HostStream(), threading.Event()
        stream.enqueue(gate.wait)
        src = ints(21)
        watch = weakref.ref(src)
        comm.allreduce(src, total, stream=stream)
        self.assertRaises(BufferError, src.extend, range(1000))
        del src
        gc.collect()
        self.assertIsNotNone(watch())
        gate.set()
        eventually(lambda: watch() is None)  # with no further call
        self.assertEqual(total[0], 42)

    @ranks(2)
    def test_failures_are_exceptions(self):
        rank = commsvc.init().rank
        with commsvc.join("mismatch", rank, 2) as comm:
            with self.assertRaisesRegex(commsvc.MismatchError, "rank 0 has 1, rank 1 has 2"):
                comm.allreduce(ints(*range(rank + 1)))
            self.assertRaises(commsvc.MismatchError, comm.check)
        self.assertRaisesRegex(ArgumentError, "freed", comm.barrier)
        self.assertRaises(TimeoutError, commsvc.join, f"alone {rank}", 0, 2, timeout=0.1)

        comm, stream = commsvc.join("leaving", rank, 2), commsvc.HostStream()
        if rank == 0:
            with self.assertRaises(KeyError), comm:
                comm.barrier(stream)
                comm.barrier(stream)
                wait_for("called")
                raise KeyError
        else:
            comm.barrier()
            announce("called")
            eventually(lambda: self.raises(commsvc.AbortedError, comm.check))

    def raises(self, kind, function):
        try:
            function()
        except kind:
            return True
        return False

    @ranks(2)
    def test_init_and_finalize(self):
        world = commsvc.init()
        self.assertIs(commsvc.init(), world)
        commsvc.finalize()
        commsvc.finalize()
        self.assertRaises(ArgumentError, world.barrier)
        self.assertEqual(self.result(commsvc.init().allreduce, ints(1), None), [2])
