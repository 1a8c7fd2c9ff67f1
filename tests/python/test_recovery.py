"""Changing the timeout, and going on without a rank."""

import math
import unittest

import commsvc
from harness import eventually, ints, ranks


def has_failed(comm: commsvc.Communicator) -> bool:
    try:
        comm.check()
    except commsvc.Error:
        return True
    return False


class Recovery(unittest.TestCase):
    @ranks(3)
    def test_timeout_and_shrink(self) -> None:
        comm = commsvc.init().dup()
        if comm.rank == 0:
            eventually(lambda: has_failed(comm))
            comm.close()
            return
        self.assertRaises(commsvc.ArgumentError, setattr, comm, "timeout", -1)
        comm.timeout = 0.25
        self.assertEqual(comm.timeout, 0.25)
        self.assertRaisesRegex(TimeoutError, "never called", comm.barrier)
        comm.timeout = math.inf
        smaller, survivors = comm.shrink()
        self.assertEqual((survivors, smaller.timeout), ([1, 2], math.inf))
        smaller.allreduce(x := ints(comm.rank))
        self.assertEqual((smaller.rank, x[0]), (comm.rank - 1, 3))
