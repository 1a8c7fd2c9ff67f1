"""Frees what the caller has dropped, in the background.

A finalizer cannot: it may run during a capture, or between two calls that a stream is waiting for,
and freeing GPU memory waits for every stream.
"""

import collections
import contextlib
import functools
import os
import weakref
from collections.abc import Callable

from . import _chores
from ._chores import Chore
from ._errors import Error

# A function returns True if it is too early, and it should be called again.
_Free = Callable[[], bool | None]

_due: collections.deque[_Free] = collections.deque()


@functools.cache
def _chore() -> Chore:
    return Chore(_finish)


def after(owner: object, free: _Free) -> None:
    """Calls `free` soon after `owner` has gone, unless the process is ending."""
    weakref.finalize(owner, _add, free, _chore()).atexit = False  # type: ignore[misc]


def _add(free: _Free, chore: Chore) -> None:
    _due.append(free)
    chore.schedule()


def finish() -> None:
    """Frees what is due now, and what that leaves without an owner."""
    _chores.run(_finish)


def _finish() -> None:
    early = []
    try:
        while _due:
            free = _due.popleft()
            with contextlib.suppress(Error):  # a failure sticks to its communicator
                if free():
                    early.append(free)
            del free
    finally:
        for free in early:
            _add(free, _chore())


os.register_at_fork(after_in_child=_due.clear)
