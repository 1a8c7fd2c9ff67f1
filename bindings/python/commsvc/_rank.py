"""What every part of a communicator needs: its handle, a way to issue operations, and its end."""

import contextlib
import ctypes
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec, Protocol, TypeVar

from . import _abi, _exit, _exit_status, _group, _streams
from ._arrays import View
from ._errors import AbortedError, ArgumentError, Error, TruncateError
from ._keepalive import KeepAlive, holding
from ._library import c_int, call, interrupted
from ._pending import Ledger, Pending
from ._requests import Request
from ._status import Status

_STATS_BYTES = ctypes.sizeof(_abi.Stats)
_UNUSED_TAG = 2**31 - 1


class Stats(NamedTuple):
    """What a rank's operations have done so far; see commsvc_stats_t."""

    issued: int
    retired: int
    on_gpu: int
    on_cpu: int
    staged: int
    reason: str


@dataclasses.dataclass(slots=True)
class Operation:
    """A checked call, which can be made in its plain form or its `i` form."""

    name: str
    arguments: Sequence[object]  # those before the communicator or the window
    target: _streams.Target
    views: list[View]
    status: Status | None = None  # of a receive

    @property
    def has_copies(self) -> bool:
        for view in self.views:  # noqa: SIM110, since a generator is slower
            if view.copy is not None:
                return True
        return False


class Rank:
    def __init__(self, handle: int | None) -> None:
        """Without a handle it is unusable, until `_open` gives it one."""
        self._opened: tuple[int, int, int] | None = None  # handle, rank and size
        self._unusable = "the communicator is not made until its group ends"
        self._closed = self._aborted = self._shrunk = False
        self._keep = KeepAlive(self._read_stats)
        self._ledger = Ledger(self._keep, self._fail_untold)
        # What lets go of its windows and registered arrays, once it has left.
        self._on_leaving: dict[object, Callable[[], None]] = {}
        # It and the open communicators that have been made from it, or with it.
        self._family: set[Rank] = set()
        if handle:
            self._open(handle, self._family)

    def _open(self, handle: int, family: set["Rank"]) -> None:
        rank, size = ctypes.c_int(), ctypes.c_int()
        call("comm_rank", handle, ctypes.byref(rank))
        call("comm_size", handle, ctypes.byref(size))
        self._opened, self._family = (handle, rank.value, size.value), family
        family.add(self)
        _exit.communicators.add(self)
        _exit_status.watch()

    def _refuse(self) -> NoReturn:
        raise ArgumentError(self._unusable)

    @property
    def _handle(self) -> int:
        return (self._opened or self._refuse())[0]

    @property
    def rank(self) -> int:
        return (self._opened or self._refuse())[1]

    @property
    def size(self) -> int:
        return (self._opened or self._refuse())[2]

    def __reduce__(self) -> str:
        raise TypeError("a commsvc.Communicator cannot be copied or pickled")

    def _is_root(self, root: int) -> bool:
        if not 0 <= c_int("root", root) < self.size:
            raise ArgumentError(f"root {root} is not one of the ranks 0 to {self.size - 1}")
        return root == self.rank

    # ---- Issuing ----

    def _run(self, operation: Operation, window: ctypes.c_void_p | None = None) -> None:
        group = _group.current()
        if not operation.has_copies or isinstance(group, _group.Recording):
            self._issue(operation, window, group)
            return
        copies, views, target = self._ledger.copies, operation.views, operation.target
        if group:
            self._issue(operation, window, group)
            group.fills.append(functools.partial(copies.fill, views, target))
            group.write_backs.append(functools.partial(copies.write_back, views, target))
            return
        copies.fill(views, target)
        try:
            self._issue(operation, window, None)
        except TruncateError:
            copies.write_back(views, target)
            raise
        copies.write_back(views, target)

    def _issue(
        self, operation: Operation, window: ctypes.c_void_p | None, group: _group.Group | None
    ) -> None:
        name, target, views = operation.name, operation.target, operation.views
        stream = target.handle
        blocks = stream == _abi.BLOCKING
        if target.host:
            target.host._admit(self._ledger)
        if isinstance(group, _group.Recording):
            group.views[self._ledger] += views
            stream, blocks = _abi.BLOCKING, False
        arguments = [*operation.arguments, self._handle if window is None else window, stream]
        if operation.status is not None:
            arguments.insert(-1, operation.status._raw if blocks else None)
        # A graph's arrays are its owner's to keep, as are those of its kernels.
        lasts = stream != _abi.BLOCKING and not target.is_capturing
        if group:
            (group.lasting[self._keep] if lasts else group.held).append(operation)
        if stream == _abi.BLOCKING:
            call(name, *arguments)
        elif lasts and not group:
            holding({self._keep: views}, target.call, views, name, arguments)
        else:
            target.call(views, name, arguments)

    def _start(self, *operations: Operation, window: ctypes.c_void_p | None = None) -> Request:
        group = _group.current()
        if isinstance(group, _group.Recording):
            raise ArgumentError("an `i` form cannot be recorded: use the plain one")
        on = self._handle if window is None else window
        if host := operations[0].target.host:
            host._admit(self._ledger)
        receives = operations[-1].name == "recv"
        parts = [Pending(self._ledger, o.views, o.status or Status(), receives) for o in operations]
        request = Request(*parts)
        if group:
            group.held.append((request, operations))
        # Copying or freeing could break a capture.
        elif self._ledger.has_dropped and not operations[0].target.is_capturing:
            self._ledger.sweep_a_little()
        for o, part in zip(operations, parts, strict=True):
            if o.has_copies:
                # A send may share the views of its sendrecv's receive.
                part.outputs = () if o.name == "send" else o.views
                fill = functools.partial(self._ledger.copies.fill, o.views, o.target)
                if group:
                    group.fills.append(fill)
                else:
                    fill()
            arguments = (*o.arguments, on, o.target.handle, part.handle)
            o.target.call(o.views, _abi.i_form(o.name), arguments)
        return request

    # ---- Waiting, failure and the end ----

    def synchronize(self) -> None:
        """Waits for this rank's operations, requests included; raises if one has failed."""
        try:
            call("comm_synchronize", self._handle)
        finally:
            self._keep.release()
            self._ledger.sweep()
        self._ledger.copies.wait(self.check)
        self._ledger.check()

    def check(self) -> None:
        """Raises the communicator's error, if it has failed. It does not wait."""
        call("comm_error", self._handle)
        self._ledger.check()

    def abort(self) -> None:
        """Fails the communicator on every rank, which releases its streams and waiting callers."""
        self._aborted = True
        call("comm_abort", self._handle)

    def _fail_untold(self) -> None:
        """Fails the communicator on every rank. Unlike `abort`, it leaves the streams held."""
        with contextlib.suppress(Error):
            interrupted("probe", self.rank, _UNUSED_TAG, self._handle, None)

    def _check_at_exit(self) -> None:
        """Raises a failure of which the program has neither heard nor chosen to take care."""
        action = ctypes.c_int()
        call("comm_get_on_failure", self._handle, ctypes.byref(action))
        if action.value == _abi.FAILURE_HOLD and not (self._aborted or self._shrunk):
            self._ledger.check_at_exit()

    def _read_stats(self) -> _abi.Stats:
        stats = _abi.Stats(_STATS_BYTES)
        call("comm_stats", self._handle, stats)
        return stats

    def stats(self) -> Stats:
        s = self._read_stats()
        reason = s.reason.decode(errors="replace")
        return Stats(s.issued, s.retired, s.on_gpu, s.on_cpu, s.staged, reason)

    def _wind_down(self) -> bool:
        """Cancels the receives that nobody waits for, and says whether arrays may be in use."""
        self._ledger.cancel_receives()
        self._keep.release()
        return self._keep.busy or bool(self._ledger.live) or self._ledger.copies.is_busy()

    def _is_drained(self) -> bool:
        """Waits for the requests, and says whether the streams have passed too, or never will.

        It takes errors, so it is only for the background thread.
        """
        try:
            self._ledger.wait_for_all()
            self._keep.release()
            call("comm_error", self._handle)
        except Error:
            return True
        return not (self._keep.is_waited_for or self._ledger.live or self._ledger.copies.is_busy())

    def close(self) -> None:
        """Cancels each unmatched `irecv`, waits for the other operations, and leaves.

        Closing it again does nothing.
        """
        if self._closed or self._opened is None:
            return
        _group.refuse("close")
        with contextlib.suppress(*([AbortedError] if self._aborted else [])):
            try:
                # The library could wait too, but then nothing could tell which arrays are free.
                if self._wind_down():
                    self.synchronize()
            except KeyboardInterrupt:
                self.abort()
                raise
            finally:
                self._keep.close()
                self._closed = True
                self._family.discard(self)
                _exit.communicators.discard(self)
                try:
                    self._free()
                finally:
                    while self._on_leaving:
                        self._on_leaving.popitem()[1]()
            self._ledger.check()

    def _free(self) -> None:
        call("comm_free", ctypes.byref(ctypes.c_void_p(self._handle)))


class _Issuer(Protocol):
    def _run(self, operation: Operation, /) -> None: ...
    def _start(self, operation: Operation, /) -> Request: ...


_P = ParamSpec("_P")
_R = TypeVar("_R", bound=_Issuer)


def forms(
    describe: Callable[Concatenate[_R, _P], Operation],
) -> tuple[Callable[Concatenate[_R, _P], None], Callable[Concatenate[_R, _P], Request]]:
    """Makes an operation's plain method and its `i` method, from one that checks the arguments."""

    def plain(self: _R, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        self._run(describe(self, *args, **kwargs))

    def started(self: _R, /, *args: _P.args, **kwargs: _P.kwargs) -> Request:
        return self._start(describe(self, *args, **kwargs))

    name = describe.__name__.lstrip("_")
    _present(plain, describe, name, None)
    _present(started, describe, "i" + name, Request)
    started.__doc__ = f"Starts `{name}`, but holds back neither the stream nor the caller."
    return plain, started


def _present(method: Any, describe: Callable[..., Operation], name: str, returns: object) -> None:
    """Makes help() show the method as if it had been written out."""
    functools.update_wrapper(method, describe, assigned=("__module__", "__doc__"))
    owner = "Window" if describe.__qualname__.startswith("Window.") else "Communicator"
    method.__name__, method.__qualname__ = name, f"{owner}.{name}"
    method.__signature__ = inspect.signature(describe).replace(return_annotation=returns)
