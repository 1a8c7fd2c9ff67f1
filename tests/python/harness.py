"""Runs the Python tests, with nothing but the standard library. Each test's ranks run this file."""

import concurrent.futures
import ctypes.util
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
import threading
import time
import unittest
from array import array
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
COMMAND = ROOT / "build/bin/commsvc"
FAKE_CUDA = ROOT / "build/test/fakecuda"
_OWN_UCX = ROOT / "build/tools/lib/libucp.so.0"
UCX = os.environ.get("COMMSVC_TEST_UCX") or (str(_OWN_UCX) if _OWN_UCX.exists() else "")
REAL_GPU = os.environ.get("COMMSVC_TEST_GPU") == "real"
PATIENCE = 120  # a guard against hangs, not a measure of speed

sys.path.insert(0, str(ROOT / "bindings/python"))


def need(*things):
    """Skips the test unless it has each of: "gpu", "real gpu", "ucx", or a module's name."""
    for thing in things:
        if thing == "real gpu":
            if not REAL_GPU:
                raise unittest.SkipTest("it needs the real GPU (make test-gpu)")
            continue
        if thing == "gpu":
            present = REAL_GPU or (FAKE_CUDA / "libcuda.so.1").exists()
        elif thing == "ucx":
            present = bool(UCX or ctypes.util.find_library("ucp"))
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


def ints(*values):
    return array("i", values)


def in_threads(function, items):
    """Calls the function for each item, all at once, and returns the results."""
    with concurrent.futures.ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def interrupt(test, wait, *arguments):
    """Presses Ctrl-C during a wait, which would else end in a TimeoutError a minute later."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.monotonic()
    with test.assertRaises(KeyboardInterrupt):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        wait(*arguments)
    test.assertLess(time.monotonic() - start, PATIENCE / 4)


def announce(event):
    """With `wait_for`, orders ranks without commsvc."""
    Path(os.environ["TEST_EVENTS"], event).touch()


def wait_for(event):
    eventually(Path(os.environ["TEST_EVENTS"], event).exists)


def launch(n, *arguments, timeout=2 * PATIENCE, nodes=1, **env):
    """Runs Python in n ranks, among so many sidecars."""
    spread = []
    if nodes > 1:
        need("ucx")
        spread = [ROOT / "tests/on-nodes", str(nodes)]
        env = {"COMMSVC_SECRET": "a secret of the tests", "COMMSVC_INTERFACE": "lo"} | env
        env |= {"COMMSVC_NODE_TIMEOUT": "60"}
    with tempfile.TemporaryDirectory() as events:
        return subprocess.run(
            [*spread, COMMAND, "run", "-n", str(n), sys.executable, *arguments],
            env=os.environ | {"TEST_EVENTS": events} | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )


def launch_apart(*commands, **env):
    """Runs Python once for each list of arguments, with no launcher. Returns them as one job."""
    with tempfile.TemporaryDirectory() as events, tempfile.TemporaryFile("a+") as output:
        env = os.environ | {"TEST_EVENTS": events} | env
        programs = [
            subprocess.Popen(
                [sys.executable, *arguments],
                env=env | {"TEST_PROGRAM": str(number)},
                stdout=output,
                stderr=output,
            )
            for number, arguments in enumerate(commands)
        ]
        try:
            codes = [program.wait(2 * PATIENCE) for program in programs]
        finally:
            for program in programs:
                program.kill()
        output.seek(0)
        return subprocess.CompletedProcess(commands, max(codes, key=abs), output.read())


def uses_gpu(method):
    """Marks a test for --gpu. One that needs a GPU is marked already."""
    method.uses_gpu = True
    return method


def alone(method):
    """Marks a test that others would disturb, so that -j runs none beside it."""
    method.alone = True
    return method


def ranks(n, *needs, apart=False, **env):
    """Runs a test method in n processes. Those started `apart` have a number in $TEST_PROGRAM."""

    def decorate(method):
        @functools.wraps(method)
        def parent(self):
            need(*needs)
            command = [__file__, "--rank", self.id()]
            job = launch_apart(*[command] * n, **env) if apart else launch(n, *command, **env)
            self.assertEqual(job.returncode, 0, job.stdout)
            self.assertEqual(job.stdout.count("the rank has passed\n"), n, job.stdout)
            self.assertNotIn("Exception ignored", job.stdout)

        return uses_gpu(parent) if {"gpu", "real gpu"} & set(needs) else parent

    return decorate


def load(test_id):
    module, case, method = test_id.split(".")
    return getattr(importlib.import_module(module), case)(method)


def method_of(test):
    return getattr(test, test.id().rpartition(".")[2], None)


def run_rank(test_id):
    test = load(test_id)
    method_of(test).__wrapped__(test)
    print("the rank has passed")


def sidecar_pid(path=None):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as s:
        s.connect(path or os.environ["COMMSVC_SOCKET"])
        return struct.unpack("3i", s.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        run_rank(sys.argv[2])
    else:
        importlib.import_module("runner").main()
