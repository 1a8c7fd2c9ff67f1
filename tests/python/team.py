"""Tests that share one launch, for processes that are slow to start. Its ranks run this file."""

import contextlib
import faulthandler
import functools
import gc
import sys
import tempfile
import traceback
import unittest
from pathlib import Path

from harness import PATIENCE, eventually, launch, load, method_of, need, uses_gpu


class Team:
    """`size` ranks that call `prepare(rank)` once, and then run its tests one after another.

    Each test gets a communicator of its own, and passes or fails on its own. If the ranks die,
    new ones run the rest.
    """

    def __init__(self, size, *needs, prepare=lambda rank: None):
        self.size, self.needs, self.prepare = size, needs, prepare
        self.waiting, self.failures = [], {}

    def test(self, *needs, ranks=None, last=False):
        """Makes `method(self, comm)` a test for the first `ranks`. A `last` one may spoil them."""

        def decorate(method):
            @functools.wraps(method)
            def parent(test):
                need(*parent.needs)
                if test.id() not in self.waiting and test.id() not in self.failures:
                    self.waiting.append(test.id())
                while test.id() not in self.failures:
                    self._launch()
                if failure := self.failures.pop(test.id()):
                    test.fail(failure)

            parent.team, parent.needs = self, (*self.needs, *needs)
            parent.ranks, parent.last = ranks or self.size, last
            return uses_gpu(parent) if {"gpu", "real gpu"} & set(parent.needs) else parent

        return decorate

    def choose(self, tests):
        """Says which tests the next launch is to run."""
        for test in sorted(tests, key=lambda test: method_of(test).last):
            with contextlib.suppress(unittest.SkipTest, AssertionError):
                need(*method_of(test).needs)
                self.waiting.append(test.id())

    def _launch(self):
        with tempfile.TemporaryDirectory() as folder:
            job = launch(self.size, __file__, folder, *self.waiting, timeout=None)
            while self.waiting:
                test_id = self.waiting.pop(0)
                paths = [Path(folder, f"{test_id}.{rank}") for rank in range(self.size)]
                reports = [path.read_text() for path in paths if path.exists()]
                died = len(reports) < self.size or (job.returncode and not self.waiting)
                if died:
                    reports.append(f"The ranks ended with status {job.returncode}:\n{job.stdout}")
                self.failures[test_id] = "".join(reports)
                if died:
                    break


def run_test(test, world):
    """Returns the exceptions of this rank, those of finalizers included."""
    method, errors = method_of(test), []
    sys.unraisablehook = lambda raised: errors.append(raised.exc_value)
    if comm := world.split(0 if world.rank < method.ranks else None):
        try:
            with comm:  # an exception aborts it, which releases the other ranks
                method.__wrapped__(test, comm)
        except Exception as error:
            errors.append(error)
    gc.collect()
    sys.unraisablehook = sys.__unraisablehook__
    return "".join(line for error in errors for line in traceback.format_exception(error))


def run_rank(folder, *test_ids):
    import commsvc

    faulthandler.enable()
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    world = commsvc.init()
    method_of(load(test_ids[0])).team.prepare(world.rank)
    for test_id in test_ids:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        text = run_test(load(test_id), world)
        Path(folder, f"{test_id}.{world.rank}").write_text(text and f"\nRank {world.rank}: {text}")
        # Without commsvc, whose timeout is shorter than a test may take.
        eventually(lambda i=test_id: len(list(Path(folder).glob(f"{i}.*"))) == world.size)


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
