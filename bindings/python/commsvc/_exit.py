"""Ends what is still in flight before the interpreter frees its arrays and stops running code."""

import atexit
import contextlib
import ctypes
import os
import sys
from typing import Protocol

from ._errors import Error


class _Stream(Protocol):
    def synchronize(self) -> None: ...


class _Communicator(_Stream, Protocol):
    def abort(self) -> None: ...
    def _wind_down(self) -> bool: ...


streams: set[_Stream] = set()
communicators: set[_Communicator] = set()
# The owners of memory that other ranks or kernels can use without a call of this process.
exposed: set[object] = set()


@atexit.register
def _settle() -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(exposed))  # so that it outlives the modules
    busy = [comm for comm in list(communicators) if comm._wind_down()]
    # After an uncaught exception, the other ranks may never make the matching calls.
    if hasattr(sys, "last_value"):
        for comm in busy:
            comm.abort()
    try:
        for pending in [*busy, *streams]:
            with contextlib.suppress(Error):  # the library has printed it
                pending.synchronize()
    except KeyboardInterrupt:
        for comm in busy:
            comm.abort()


def _forget() -> None:
    streams.clear()
    communicators.clear()


os.register_at_fork(after_in_child=_forget)
