"""One background thread, which tidies up after calls that have returned. When idle it sleeps."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable

from . import _capture
from ._errors import Error

_DELAY = 0.05
_due: "queue.SimpleQueue[Chore]" = queue.SimpleQueue()


class Chore:
    """A function that runs soon after it is scheduled, once for any number of times."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._scheduled = False
        _start()

    def schedule(self) -> None:
        """It takes no lock and starts no thread, so a finalizer may call it."""
        if not self._scheduled:
            self._scheduled = True
            _due.put(self)

    def _run(self) -> None:
        self._scheduled = False
        with contextlib.suppress(Error):  # its communicator has been closed
            self._function()


@functools.cache
def _start() -> None:
    threading.Thread(target=_serve, name="commsvc", daemon=True).start()


def _serve() -> None:
    while True:
        chores = [_due.get()]
        time.sleep(_DELAY)
        with contextlib.suppress(queue.Empty):
            while True:
                chores.append(_due.get_nowait())
        while chores:
            with _capture.relaxed():
                chores.pop()._run()
