"""Keeps arrays allocated until their operations are over, though the caller may drop them."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ._chores import Chore
from ._errors import Error


class _Held(NamedTuple):
    owners: object
    until: int  # the number of an operation


# What closed communicators held for streams that had not passed their failed operations.
_stranded: list[_Held] = []


class KeepAlive:
    """Holds the arrays of one communicator. `progress` gives its issued and retired operations."""

    def __init__(self, progress: Callable[[], tuple[int, int]]) -> None:
        self._progress = progress
        self._held: collections.deque[_Held] = collections.deque()
        # Those of calls under way. If Ctrl-C cuts a call short, its arrays stay here.
        self._issuing: dict[int, object] = {}
        # Reentrant, because a signal handler or a finalizer can run while it is held.
        self._lock = threading.RLock()
        self._later = Chore(self._release_later)

    @property
    def busy(self) -> bool:
        return bool(self._held or self._issuing)

    @contextlib.contextmanager
    def during(self, owners: object) -> Iterator[None]:
        """Holds `owners` until the plain calls and the waits inside the block have retired."""
        self._issuing[id(owners)] = owners
        try:
            yield
        finally:
            with contextlib.suppress(Error):  # closed meanwhile, or forked
                issued, retired = self._progress()
                with self._lock:
                    self._held.append(_Held(owners, issued))
                del self._issuing[id(owners)]
                self.release(retired)
                self._later.schedule()

    def release(self, retired: int) -> None:
        """Drops the arrays of the operations up to number `retired`."""
        dropped = []  # freed outside the lock, since freeing GPU memory can block
        with self._lock:
            while self._held and self._held[0].until <= retired:
                dropped.append(self._held.popleft())

    def close(self) -> None:
        """Drops what it can. The rest stays allocated, since nothing will say when it is free."""
        self.release(self._progress()[1])
        with self._lock:
            _stranded.extend(self._held)
            self._held.clear()

    def _release_later(self) -> None:
        """Lets go of the last arrays even if no further call comes."""
        self.release(self._progress()[1])
        if self._held:
            self._later.schedule()
