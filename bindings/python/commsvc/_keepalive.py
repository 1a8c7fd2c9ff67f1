"""Keeps arrays allocated until their operations are over, though the caller may drop them."""

import collections
import threading
from collections.abc import Callable, Mapping
from typing import Any

from . import _abi
from ._chores import Chore
from ._errors import Error

_Held = tuple[int, object]  # the number of an operation, and what is held until it has retired

# What closed communicators held for streams that had not passed their failed operations.
_stranded: list[_Held] = []


class KeepAlive:
    """Holds the arrays of one communicator. `progress` counts its issued and retired operations."""

    def __init__(self, progress: Callable[[], _abi.Stats]) -> None:
        self._progress = progress
        self._held: collections.deque[_Held] = collections.deque()
        # Those of calls under way. If Ctrl-C cuts a call short, its arrays stay here.
        self._issuing: dict[object, object] = {}
        # Reentrant, because a signal handler or a finalizer can run while it is held.
        self._lock = threading.RLock()
        self._later = Chore(self._release_later)

    @property
    def busy(self) -> bool:
        return bool(self._held or self._issuing)

    @property
    def is_waited_for(self) -> bool:
        """Whether a stream had yet to pass one of the operations, at the last `release`."""
        return bool(self._held)

    def _issued(self, ticket: object) -> None:
        try:
            progress = self._progress()
        except Error:  # closed meanwhile, or forked
            return
        self._held.append((progress.issued, self._issuing[ticket]))
        del self._issuing[ticket]
        self._later.schedule()
        self._drop(progress.retired)

    def _drop(self, retired: int) -> None:
        held, dropped = self._held, []  # freed outside the lock, since freeing GPU memory can block
        with self._lock:
            while held and held[0][0] <= retired:
                dropped.append(held.popleft())

    def release(self) -> None:
        """Drops the arrays of the operations that have retired."""
        self._drop(self._progress().retired)

    def close(self) -> None:
        """Drops what it can. The rest stays allocated, since nothing will say when it is free."""
        self.release()
        with self._lock:
            while self._held:
                _stranded.append(self._held.popleft())

    def _release_later(self) -> None:
        """Lets go of the last arrays even if no further call comes."""
        self.release()
        if self._held:
            self._later.schedule()


def holding(owners: Mapping[KeepAlive, object], issue: Callable[..., None], *args: Any) -> None:
    """Calls `issue(*args)`, and holds `owners` until its plain calls and waits have retired."""
    ticket = object()
    for keep, held in owners.items():
        keep._issuing[ticket] = held
    try:
        issue(*args)
    finally:
        for keep in owners:
            keep._issued(ticket)
