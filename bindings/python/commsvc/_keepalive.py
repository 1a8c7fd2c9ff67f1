"""Keeps arrays allocated until their operations are over, though the caller may drop them."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ._errors import Error

_CHECK_EVERY = 0.05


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
        self._watched = False

    @contextlib.contextmanager
    def during(self, owners: object) -> Iterator[None]:
        """Holds `owners` until the operation that is issued inside the block has retired."""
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
                self._watch()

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

    def _watch(self) -> None:
        with self._lock:
            start = bool(self._held) and not self._watched
            self._watched |= start
        if start:
            threading.Thread(target=self._release_later, name="commsvc", daemon=True).start()

    def _release_later(self) -> None:
        """Lets go of the last arrays even if no further call comes."""
        with contextlib.suppress(Error):
            while True:
                time.sleep(_CHECK_EVERY)
                self.release(self._progress()[1])
                with self._lock:
                    if not self._held:
                        self._watched = False
                        return
