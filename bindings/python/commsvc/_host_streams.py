"""Host streams: queues that order operations and functions without a GPU."""

import ctypes
import itertools
from collections.abc import Callable
from types import TracebackType

from . import _abi, _exit
from ._errors import ArgumentError, Error
from ._library import call

# The host functions that have yet to finish, by the number that the library passes back.
_queued: dict[int, tuple["HostStream", Callable[[], object]]] = {}
_numbers = itertools.count(1)


def _run_queued(number: int) -> None:
    stream, function = _queued[number]
    try:
        if not stream._dropping:
            function()
    except BaseException as error:
        stream._raised.append(error)
    finally:
        del _queued[number]


_trampoline = _abi.HostFunction(_run_queued)


class HostStream:
    """A queue of operations and functions that run in order, off the caller's thread."""

    def __init__(self) -> None:
        self._handle = ctypes.c_void_p()
        self._raised: list[BaseException] = []
        call("stream_create", ctypes.byref(self._handle))
        self._open, self._dropping = True, False
        _exit.streams.add(self)

    def _live_handle(self) -> int:
        if not self._open:
            raise ArgumentError("the stream is closed")
        return self._handle.value or 0

    def enqueue(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        """Runs `function(*args, **kwargs)` in order. `synchronize` raises what it raises."""
        if not callable(function):
            raise ArgumentError(f"{function!r} is not callable")
        handle, number = self._live_handle(), next(_numbers)
        _queued[number] = (self, lambda: function(*args, **kwargs))
        try:
            call("stream_enqueue", handle, _trampoline, number)
        except Error:
            del _queued[number]
            raise

    def _has_functions(self) -> bool:
        return any(stream is self for stream, _ in _queued.copy().values())

    def _drop_functions(self) -> None:
        self._dropping = True

    def synchronize(self) -> None:
        """Waits for everything enqueued, and raises the first error since the last call."""
        call("stream_synchronize", self._live_handle())
        self._raise_from_functions()

    def _raise_from_functions(self) -> None:
        raised, self._raised = self._raised, []
        if raised:
            raise raised[0]

    def close(self) -> None:
        """Synchronizes the stream and frees it. Closing it again does nothing."""
        if not self._open:
            return
        try:
            call("stream_destroy", ctypes.byref(self._handle))
        finally:
            if self._handle.value == _abi.BLOCKING:
                self._open = False
                _exit.streams.discard(self)
        self._raise_from_functions()

    def __enter__(self) -> "HostStream":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # After an exception, what is queued may wait for ranks that will never call.
        if error is None:
            self.close()
