"""Chooses the tests, runs them, and reports."""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import unittest
from pathlib import Path

from harness import FAKE_CUDA, HERE, REAL_GPU, ROOT, UCX, eventually, load, method_of, sidecar_pid


def parse_options():
    parser = argparse.ArgumentParser(description="Runs the Python tests.")
    parser.add_argument("words", nargs="*", help="run only tests whose names have one of these")
    parser.add_argument("-j", type=int, default=1, metavar="N", help="run N tests at a time")
    parser.add_argument("--gpu", action="store_true", help="run only tests that use the GPU")
    parser.add_argument("-v", action="store_true", help="name each test, with its launch's time")
    options = parser.parse_args()
    if options.j < 1:
        parser.error("-j must be 1 or more")
    return options


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def choose(options):
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{word}*" for word in options.words] or None
    tests = list(flatten(loader.discover(str(HERE))))
    if loader.errors:
        sys.exit("\n".join(loader.errors))
    return [t for t in tests if not options.gpu or hasattr(method_of(t), "uses_gpu")]


def batches(tests):
    """Returns lists of test ids: each team's, which take longest, and then one for each other."""
    teams, others = {}, []
    for test in tests:
        if team := getattr(method_of(test), "team", None):
            teams.setdefault(team, []).append(test.id())
        else:
            others.append([test.id()])
    return [*teams.values(), *others]


def run_batch(folder, ids):
    """Returns each test's id, verdict and explanation, and the seconds that they took."""
    # Each worker has a sidecar of its own, so its tests share no names or memory with others.
    os.environ["COMMSVC_SOCKET"] = f"{folder}/{os.getpid()}.sock"
    tests, outcomes, start = [load(test_id) for test_id in ids], [], time.monotonic()
    if team := getattr(method_of(tests[0]), "team", None):
        team.choose(tests)
    for test in tests:
        test.run(result := unittest.TestResult())
        if failures := result.failures + result.errors:
            outcomes.append((test.id(), "failed", "\n".join(text for _, text in failures)))
        elif result.skipped:
            outcomes.append((test.id(), "skipped", result.skipped[0][1]))
        else:
            outcomes.append((test.id(), "passed", ""))
    return outcomes, time.monotonic() - start


def run_all(tests, folder, jobs):
    lonely = [test for test in tests if hasattr(method_of(test), "alone")]
    with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        try:
            shared = batches(test for test in tests if test not in lonely)
            futures = [pool.submit(run_batch, folder, ids) for ids in shared]
            for future in concurrent.futures.as_completed(futures):
                yield future.result()
            for test in lonely:
                yield pool.submit(run_batch, folder, [test.id()]).result()
        finally:
            pool.shutdown(cancel_futures=True)


def stop_sidecar(path):
    with contextlib.suppress(OSError):
        os.kill(sidecar_pid(path), signal.SIGTERM)
        eventually(lambda: not os.path.exists(path + ".lock"))


def main():
    options, counts = parse_options(), {"passed": 0, "failed": 0, "skipped": 0}
    timeout = os.environ.get("COMMSVC_TEST_TIMEOUT", "60")
    os.environ.update(COMMSVC_TIMEOUT=timeout, PYTHONPATH=str(ROOT / "bindings/python"))
    # Any test may start the sidecar that a later one uses across nodes.
    os.environ["COMMSVC_UCX"] = UCX
    if not REAL_GPU:
        os.environ["LD_LIBRARY_PATH"] = str(FAKE_CUDA)
    if not (tests := choose(options)):
        sys.exit("no test matches")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        try:
            for outcomes, seconds in run_all(tests, folder, options.j):
                for test_id, verdict, text in outcomes:
                    counts[verdict] += 1
                    if verdict != "passed":
                        print(f"{verdict} {test_id}: {text}", flush=True)
                    elif options.v:
                        print(f"passed {test_id} ({seconds:.1f} s)", flush=True)
        finally:
            for path in Path(folder).glob("*.sock*"):
                if path.is_socket():
                    stop_sidecar(str(path))
    print("python: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    sys.exit(counts["failed"] > 0)
