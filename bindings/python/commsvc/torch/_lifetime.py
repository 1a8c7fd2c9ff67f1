"""Keeps the Python half of a Work alive for as long as PyTorch's C++ code holds the other.

C++ that is handed a Work from Python, as DDP's reducer is, takes a reference to the C++ object
alone. Once the Python object has gone, `wait` is the base class's, which never returns. PyTorch
has no call that tells whether C++ holds a Work, so this module reads the reference count.
"""

import collections
import ctypes
import functools
import weakref

from .._chores import Chore

_held: collections.deque[object] = collections.deque()


def _is_held_by_cxx(work: object) -> bool:
    # A pybind11 instance starts with the C++ object's address, and a c10::intrusive_ptr_target
    # has its count right after the virtual table. One reference is the Python object's own.
    address = ctypes.c_size_t.from_address(id(work) + object.__basicsize__).value
    count = ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p))
    return bool(address and count.value > 1)


def keep_if_held(work: object) -> None:
    """For the work's finalizer, which this revives."""
    if _is_held_by_cxx(work):
        _held.append(work)
        chore().schedule()


def release() -> None:
    """Drops the works that nothing holds any more."""
    for _ in range(len(_held)):
        try:
            work = _held.popleft()
        except IndexError:  # another thread is here too
            return
        if not _is_held_by_cxx(work):
            # A finalizer runs only once, so a work that is back in Python's hands stays here.
            alive = weakref.ref(work)
            del work
            work = alive()
        if work is not None:
            _held.append(work)


@functools.cache
def chore() -> Chore:
    """It starts a thread, which a finalizer must not: so each group calls it first."""
    return Chore(release)
