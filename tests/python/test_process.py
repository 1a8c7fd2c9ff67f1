"""Forks, signals and exits."""

import multiprocessing
import os
import signal
import threading
import time
import unittest
import warnings
from array import array

import commsvc
from harness import PATIENCE, announce, eventually, launch, ranks, wait_for


def join_and_sum(rank):
    x = array("d", [rank + 1])
    with commsvc.join("forked", rank, 2) as comm:
        comm.allreduce(x)
    assert x[0] == 3


class Forks(unittest.TestCase):
    @ranks(1)
    def test_import_fork_join(self):
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=join_and_sum, args=(rank,)) for rank in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join()
            self.assertEqual(child.exitcode, 0)

    @ranks(2)
    def test_init_fork_call(self):
        comm = commsvc.init()

        def child():
            self.assertRaises(commsvc.ForkedError, comm.barrier)
            self.assertRaises(commsvc.ForkedError, commsvc.init)

        warnings.simplefilter("ignore", DeprecationWarning)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        self.assertEqual(process.exitcode, 0)
        comm.barrier()

    def test_forked_child_does_not_keep_its_rank_alive(self):
        script = """if True:
            import commsvc, os, time
            comm = commsvc.init()
            if comm.rank == 1:
                if os.fork() == 0:
                    time.sleep(10)
                os._exit(0)
            try:
                comm.barrier()
            except commsvc.PeerLostError:
                print("lost")
        """
        job = launch(2, "-W", "ignore", "-c", script, COMMSVC_TIMEOUT="8")
        self.assertIn("lost\n", job.stdout)


class CtrlC(unittest.TestCase):
    """Without the interrupt, each wait would end in a TimeoutError a minute later."""

    def interrupt(self, wait, *arguments):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        self.assertRaises(KeyboardInterrupt, wait, *arguments)
        self.assertLess(time.monotonic() - start, PATIENCE / 4)

    @ranks(1)
    def test_while_joining(self):
        for _ in range(2):
            self.interrupt(commsvc.join, "interrupted", 0, 2)
        commsvc.join("interrupted", 0, 1).barrier()

    @ranks(2)
    def test_while_blocking(self):
        comm = commsvc.init()
        if comm.rank == 0:
            self.interrupt(comm.barrier)
            announce("interrupted")
        wait_for("interrupted")
        self.assertRaises(commsvc.AbortedError, comm.barrier)

    @ranks(2)
    def test_while_synchronizing_leaves_the_operation_running(self):
        comm, stream, x = commsvc.init(), commsvc.HostStream(), array("i", [1])
        if comm.rank == 1:
            wait_for("interrupted")
        comm.allreduce(x, stream=stream)
        if comm.rank == 0:
            self.interrupt(stream.synchronize)
            self.interrupt(comm.synchronize)
            announce("interrupted")
        stream.synchronize()
        self.assertEqual(x[0], 2)

    @ranks(2)
    def test_handler_that_does_not_raise_lets_the_wait_go_on(self):
        comm = commsvc.init()
        signal.signal(signal.SIGALRM, lambda *_: announce("handled"))
        if comm.rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        else:
            wait_for("handled")
        comm.barrier()
        self.assertEqual(comm.stats().retired, 1)

    @ranks(1)
    def test_abort_join_from_another_thread(self):
        errors = []

        def join():
            try:
                commsvc.join("aborted", 0, 2)
            except commsvc.Error as error:
                errors.append(type(error))

        threading.Thread(target=join).start()
        eventually(lambda: commsvc.abort_join("aborted") or errors)
        self.assertEqual(errors, [commsvc.AbortedError])


class Exits(unittest.TestCase):
    START = """if True:
        import array, commsvc, time
        comm, stream, x = commsvc.init(), commsvc.HostStream(), array.array("i", [5])
    """

    def test_exit_waits_for_what_is_in_flight(self):
        script = f"""{self.START}
        time.sleep(comm.rank)
        comm.allreduce(x, stream=stream)
        stream.enqueue(lambda: print("sum", x[0]))
        """
        job = launch(2, "-c", script)
        self.assertEqual((job.returncode, job.stdout), (0, "sum 10\nsum 10\n"))

    def test_uncaught_exception_does_not_wait_for_peers(self):
        script = f"""{self.START}
        if comm.rank == 0:
            comm.allreduce(x, stream=stream)
            raise KeyError("boom")
        time.sleep(1000)
        """
        job = launch(2, "-c", script, COMMSVC_TIMEOUT="off")
        self.assertEqual(job.returncode, 1)
        self.assertIn("KeyError: 'boom'", job.stdout)

    def test_missing_library_says_what_to_do(self):
        job = launch(1, "-c", "import commsvc; commsvc.init()", COMMSVC_LIBRARY="/nonexistent.so")
        self.assertIn("set COMMSVC_LIBRARY", job.stdout)
