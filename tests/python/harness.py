"""Runs the Python tests, with nothing but the standard library. Each test's ranks run this file."""

import contextlib
import functools
import importlib
import importlib.util
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
COMMAND = ROOT / "build/bin/commsvc"
FAKE_CUDA = ROOT / "build/test/fakecuda"
REAL_GPU = os.environ.get("COMMSVC_TEST_GPU") == "real"
PATIENCE = 120  # a guard against hangs, not a measure of speed

sys.path.insert(0, str(ROOT / "bindings/python"))


def need(*things):
    """Skips the test unless it has each of: "gpu", "real gpu", or a module's name."""
    for thing in things:
        if thing == "real gpu":
            if not REAL_GPU:
                raise unittest.SkipTest("it needs the real GPU (make test-gpu)")
            continue
        if thing == "gpu":
            present = REAL_GPU or (FAKE_CUDA / "libcuda.so.1").exists()
        else:
            present = importlib.util.find_spec(thing) is not None
        if not present:
            strict = os.environ.get("COMMSVC_TEST_STRICT")
            raise (AssertionError if strict else unittest.SkipTest)(f"{thing} is missing")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def announce(event):
    """With `wait_for`, orders ranks without commsvc."""
    Path(os.environ["TEST_EVENTS"], event).touch()


def wait_for(event):
    eventually(Path(os.environ["TEST_EVENTS"], event).exists)


def launch(n, *arguments, **env):
    """Runs Python in n ranks."""
    with tempfile.TemporaryDirectory() as events:
        return subprocess.run(
            [COMMAND, "run", "-n", str(n), sys.executable, *arguments],
            env=os.environ | {"TEST_EVENTS": events} | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=2 * PATIENCE,
        )


def ranks(n, *needs, **env):
    """Runs a test method in n processes."""

    def decorate(method):
        @functools.wraps(method)
        def parent(self):
            need(*needs)
            job = launch(n, __file__, "--rank", self.id(), **env)
            self.assertEqual(job.returncode, 0, job.stdout)
            self.assertEqual(job.stdout.count("the rank has passed\n"), n, job.stdout)
            self.assertNotIn("Exception ignored", job.stdout)

        return parent

    return decorate


def run_rank(test_id):
    module, case, method = test_id.split(".")
    test = getattr(importlib.import_module(module), case)(method)
    getattr(test, method).__wrapped__(test)
    print("the rank has passed")


def stop_sidecar(path):
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as s:
        s.connect(path)
        pid = struct.unpack("3i", s.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: not os.path.exists(path + ".lock"))


def main():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ.update(
            COMMSVC_SOCKET=f"{folder}/socket",
            COMMSVC_TIMEOUT="60",
            PYTHONPATH=str(ROOT / "bindings/python"),
        )
        if not REAL_GPU:
            os.environ["LD_LIBRARY_PATH"] = str(FAKE_CUDA)
        loader = unittest.TestLoader()
        loader.testNamePatterns = [f"*{word}*" for word in sys.argv[1:]] or None
        result = unittest.TextTestRunner().run(loader.discover(str(HERE)))
        stop_sidecar(os.environ["COMMSVC_SOCKET"])
    for test, reason in result.skipped:
        print(f"skipped {test.id()}: {reason}")
    failed, skipped = len(result.failures) + len(result.errors), len(result.skipped)
    passed = result.testsRun - failed - skipped
    print(f"python: {passed} passed, {failed} failed, {skipped} skipped")
    sys.exit(not result.wasSuccessful())


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        run_rank(sys.argv[2])
    else:
        main()
