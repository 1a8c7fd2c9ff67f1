"""The library's requests, and the arrays that they use, whether or not the caller keeps them."""

import collections
import contextlib
import ctypes
import threading
from collections.abc import Callable, Sequence

from . import _abi, _errors
from ._arrays import View
from ._chores import Chore
from ._dense import Copies
from ._errors import Error, TruncateError
from ._keepalive import KeepAlive
from ._library import call
from ._status import Status
from ._streams import NO_STREAM

# The unfinished requests that a round in the background looks at, so that many cost no more.
_TESTS_IN_A_ROUND = 64


class Pending:
    """One commsvc_request_t. The library writes `handle` itself, so Ctrl-C cannot lose it."""

    __slots__ = ("failure", "handle", "ledger", "outputs", "receives", "status", "views")

    def __init__(
        self, ledger: "Ledger", views: Sequence[View], status: Status, receives: bool
    ) -> None:
        self.ledger, self.views, self.status, self.receives = ledger, views, status, receives
        self.handle = ctypes.c_void_p()
        self.outputs: Sequence[View] = ()  # those that may have copies to write back
        # Not the exception, whose traceback would keep the caller's arrays alive.
        self.failure: tuple[int, str] | None = None
        ledger.live.add(self)

    def forget(self) -> None:
        self.handle.value, self.views, self.outputs = None, (), ()
        self.ledger.live.discard(self)

    def complete(self, status: _abi.Status, error: Error | None) -> None:
        """Takes note of a wait or a test that has freed the request, and returned `error`."""
        self.status._raw = status
        if error is not None and error.code == status.error:
            self.failure = (error.code, str(error))
        elif status.error:
            reason = "its message was longer than its buffer"
            if status.error != TruncateError.code:
                reason = "its communicator has failed, and check() says why"
            self.failure = (status.error, f"the request has failed: {reason}")
        try:
            if self.outputs and status.error in (0, TruncateError.code):
                self.ledger.copies.write_back(self.outputs, NO_STREAM)
        finally:
            self.forget()

    def test(self) -> bool:
        done = ctypes.byref(ctypes.c_int())
        return self._try(lambda handle, status: call("test", handle, done, status))

    def wait(self) -> None:
        self._try(lambda handle, status: call("waitall", 1, handle, status, _abi.BLOCKING))
        self.forget()

    def _try(self, completing: Callable[[object, object], None]) -> bool:
        if not self.handle:
            return True
        handle, status, error = ctypes.c_void_p(self.handle.value), _abi.Status(), None
        try:
            completing(ctypes.byref(handle), ctypes.byref(status))
        except Error as raised:
            if handle:
                raise
            error = raised
        finally:
            if not handle:
                self.complete(status, error)
            del error
        return not handle

    def check(self) -> None:
        if self.failure is not None:
            raise _errors.from_code(*self.failure, self.status)


class Ledger:
    """The requests of one communicator. It completes those that the caller has dropped."""

    def __init__(self, keep: KeepAlive, fail_communicator: Callable[[], None]) -> None:
        self.keep, self.fail_communicator = keep, fail_communicator
        self.copies = Copies()
        self.live: set[Pending] = set()
        self._dropped: collections.deque[Pending] = collections.deque()
        # A failure that the package has taken where it could not raise it.
        self._owed: tuple[int, str, Status | None] | None = None
        self._has_lost_data = False
        # Reentrant, because a signal handler or a finalizer can run while it is held.
        self._lock = threading.RLock()
        self._later = Chore(self._sweep_later)

    def drop(self, pending: Pending) -> None:
        """It takes no lock, so a finalizer may call it."""
        if pending.handle:
            self._dropped.append(pending)
            self._later.schedule()
        else:
            pending.forget()

    @property
    def has_dropped(self) -> bool:
        return bool(self._dropped)

    @property
    def owes(self) -> bool:
        return self._owed is not None

    def sweep_a_little(self) -> None:
        """Keeps pace with a caller that drops every request.

        This runs on the caller's thread, where an error from the library ends the hold on its
        streams. So it raises a failure of the communicator at once.
        """
        if self._lock.acquire(blocking=False):
            try:
                self._sweep(finished=2, unfinished=1)
            finally:
                self._lock.release()
        if (owed := self._owed) and owed[0] != TruncateError.code:
            self.check()

    def sweep(self, unfinished: int | None = None) -> None:
        with self._lock:
            count = len(self._dropped)
            self._sweep(count, unfinished or count)

    def _sweep(self, finished: int, unfinished: int) -> None:
        """Tests dropped requests in turn, until it has met either number of them."""
        for _ in range(len(self._dropped)):
            if not (finished and unfinished and self._dropped):
                break
            pending = self._dropped.popleft()
            try:
                pending.test()
            except _errors.ArgumentError:  # Ctrl-C came between a wait and its bookkeeping
                pending.forget()
            finally:
                if pending.handle:
                    self._dropped.append(pending)
                    self._later.schedule()
                    unfinished -= 1
                else:
                    finished -= 1
            if pending.failure:
                self.owe(*pending.failure, pending)

    def owe(self, code: int, message: str, request: Pending | None = None) -> None:
        """Keeps an error for `check`. A failure of the communicator comes before a truncation."""
        is_truncation = code == TruncateError.code
        if self._owed is None or not is_truncation:
            self._owed = code, message, request.status if request else None
        # A receive that the program has left unmatched loses nothing.
        if is_truncation or not (request and request.receives):
            self._has_lost_data = True

    def _sweep_later(self) -> None:
        self.sweep(_TESTS_IN_A_ROUND)
        if self._dropped:
            self._later.schedule()

    def check(self) -> None:
        """Raises, once, the error of a dropped request, which nothing else would report."""
        owed, self._owed, self._has_lost_data = self._owed, None, False
        if owed is not None:
            raise _errors.from_code(*owed)

    def check_at_exit(self) -> None:
        if self._owed and self._has_lost_data and not _errors.has_been_raised(*self._owed[:2]):
            self.check()

    def wait_for_all(self) -> None:
        """Completes the requests, but for those that another thread is waiting for."""
        for pending in self.live.copy():
            with contextlib.suppress(_errors.ArgumentError):
                pending.wait()
            if pending.failure:
                self.owe(*pending.failure, pending)

    def cancel_receives(self) -> None:
        for pending in self.live.copy():
            if pending.receives and pending.handle:
                with contextlib.suppress(Error):  # another thread has just completed it
                    call("cancel", pending.handle)
