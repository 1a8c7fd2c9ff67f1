"""Dense copies of the arrays whose memory an operation cannot use as it lies.

A copy is filled before its operation and written back after it, in the order of the stream. Outputs
are filled too, since a short message or a `v` collective writes only a part.
"""

import collections
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from . import _abi, _capture, _contexts, _copiers
from ._arrays import View
from ._chores import Chore
from ._copiers import DeviceCopier, IsDone
from ._errors import ArgumentError
from ._streams import Target


def substitute(view: View, written: bool) -> None:
    """Makes the view one of a dense copy."""
    if written and view.layout and view.layout.may_overlap:
        raise ArgumentError(f"{view.name} is written, but its elements overlap")
    if view.nbytes:
        view.copy = Copy(_copiers.for_view(view), view.owner, written)
        view.address = view.copy.copier.address
    view.layout = None


class Copy:
    def __init__(self, copier: _copiers.HostCopier | DeviceCopier, owner: object, written: bool):
        self.copier, self._owner, self.written = copier, owner, written


# The functions that CUDA streams are to call, by the number that the driver passes back.
_callbacks: dict[int, Callable[[], None]] = {}
# The copies that graphs replay. They stay, because nothing says when a graph is gone.
_captured: set[Copy] = set()
_numbers = itertools.count(1)
_trampoline = _abi.HostFunction(lambda number: _callbacks[number]())


class Copies:
    """Makes a communicator's copies, and keeps their memory until their streams pass them."""

    def __init__(self) -> None:
        self._enqueued: collections.deque[tuple[IsDone, Copy]] = collections.deque()
        self._lock = threading.RLock()
        self._later = Chore(self._release_later)

    def fill(self, views: Sequence[View], target: Target) -> None:
        for view in views:
            if (copy := view.copy) is not None:
                self._assign(copy, copy.copier.dense, copy.copier.array, target, views)

    def write_back(self, views: Sequence[View], target: Target) -> None:
        for view in views:
            if (copy := view.copy) is not None and copy.written:
                self._assign(copy, copy.copier.array, copy.copier.dense, target, views)

    def _assign(
        self, copy: Copy, to: Any, source: Any, target: Target, views: Sequence[View]
    ) -> None:
        copier, captured, number = copy.copier, target.is_capturing, 0
        if target.handle == _abi.BLOCKING:
            copier.assign(to, source)
            return
        if target.is_cuda and isinstance(copier, DeviceCopier):
            is_done = copier.enqueue(to, source, target.handle, captured)
        else:
            done = threading.Event()
            is_done = done.is_set

            def assign() -> None:
                try:
                    copier.assign(to, source)
                finally:
                    if not captured:
                        _callbacks.pop(number, None)
                    done.set()

            if target.host:
                target.host.enqueue(assign)
            else:
                _callbacks[number := next(_numbers)] = assign
                with target.entered(views):
                    _contexts.call("cuLaunchHostFunc", target.handle, _trampoline, number)
        if captured:
            _captured.add(copy)
        elif is_done is not None:
            self._enqueued.append((is_done, copy))
            self._later.schedule()
            self._release()

    def _release(self) -> None:
        with self._lock, _capture.relaxed():
            while self._enqueued and self._enqueued[0][0]():
                self._enqueued.popleft()

    def _release_later(self) -> None:
        if self.is_busy():
            self._later.schedule()

    def is_busy(self) -> bool:
        if self._enqueued:
            self._release()
        return bool(self._enqueued)

    def wait(self, check: Callable[[], None]) -> None:
        """Waits for the copies so far. `check` raises a failure that may be holding a stream."""
        for is_done, _ in self._enqueued.copy():
            while not is_done():
                check()
                time.sleep(0.0001)
