"""Ends what is still in flight before the interpreter frees its arrays and stops running code.

The program can no longer be given an error here. So this thread takes none from the library, which
would release a stream that the failure holds; and one that was never raised gives the status 1.
"""

import atexit
import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Callable
from typing import Protocol

from . import _chores, _exit_status


class _Stream(Protocol):
    def _has_functions(self) -> bool: ...
    def _drop_functions(self) -> None: ...
    def _raise_from_functions(self) -> None: ...


class _Communicator(Protocol):
    def abort(self) -> None: ...
    def _wind_down(self) -> bool: ...
    def _is_drained(self) -> bool: ...
    def _check_at_exit(self) -> None: ...


streams: set[_Stream] = set()
communicators: set[_Communicator] = set()
# The owners of memory that other ranks or kernels can use without a call of this process.
exposed: set[object] = set()
# Each waits for threads of the package that use requests.
before_draining: list[Callable[[], None]] = []


@atexit.register
def _settle() -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(exposed))  # so that it outlives the modules
    busy = [comm for comm in list(communicators) if comm._wind_down()]
    # If this rank has failed, the others may never make the matching calls.
    if _exit_status.has_failed():
        _abort(busy)
    try:
        _drain(busy)
    except KeyboardInterrupt:
        _abort(busy)
    for stream in list(streams):
        with _exit_status.reporting():
            stream._raise_from_functions()
    for comm in list(communicators):
        with _exit_status.reporting():
            comm._check_at_exit()


def _abort(busy: list[_Communicator]) -> None:
    if busy:
        for stream in list(streams):
            stream._drop_functions()  # they would take an aborted operation's buffer for a result
    for comm in busy:
        comm.abort()


def _drain(busy: list[_Communicator]) -> None:
    # If a failure holds a stream meanwhile, the library ends the process without flushing.
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    for join_threads in before_draining:
        join_threads()
    while any(stream._has_functions() for stream in list(streams)):
        time.sleep(0.001)
    for comm in busy:
        while not _chores.run(comm._is_drained):
            time.sleep(0.001)


def _forget() -> None:
    streams.clear()
    communicators.clear()


os.register_at_fork(after_in_child=_forget)
