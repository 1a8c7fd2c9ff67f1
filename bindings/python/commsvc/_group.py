"""Groups. Their calls are only noted, so what those calls need is held here until the end."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator

from ._arrays import View
from ._errors import ArgumentError
from ._keepalive import KeepAlive, holding
from ._library import call
from ._pending import Ledger


class Group:
    def __init__(self) -> None:
        # The arrays of plain calls on streams, which are in use beyond the end.
        self.lasting: dict[KeepAlive, list[object]] = collections.defaultdict(list)
        self.held: list[object] = []
        self.afterwards: list[Callable[[], None]] = []
        # The steps that fill dense copies before the operations, and write them back after.
        self.fills: list[Callable[[], None]] = []
        self.write_backs: list[Callable[[], None]] = []
        self.spoiled = False

    def end(self) -> None:
        for fill in self.fills:
            fill()
        try:
            holding(self.lasting, call, "group_end")
        except ArgumentError:
            self.write_backs.clear()
            raise
        finally:
            for write_back in self.write_backs:
                write_back()


class Recording(Group):
    """A group whose operations are recorded instead of started."""

    def __init__(self, record: Callable[[dict[Ledger, list[View]]], None]) -> None:
        super().__init__()
        self._record = record
        self.views: dict[Ledger, list[View]] = collections.defaultdict(list)

    def end(self) -> None:
        self._record(self.views)


class _Thread(threading.local):
    group: Group | None = None


_thread = _Thread()


def current() -> Group | None:
    return _thread.group


def refuse(what: str) -> None:
    if _thread.group is not None:
        raise ArgumentError(f"{what} needs its answer at once, so it cannot be in a group")


@contextlib.contextmanager
def group() -> Iterator[None]:
    """Starts this thread's operations in the block together, at its end, so they cannot deadlock.

    Statuses, requests and new communicators are returned at once, but can be used only afterwards.
    After an exception nothing starts. Groups nest, and the outermost one counts.
    """
    if (outer := _thread.group) is not None:
        try:
            yield
        except BaseException:
            outer.spoiled = True
            raise
        return
    with outermost(Group()):
        yield


@contextlib.contextmanager
def outermost(noted: Group) -> Iterator[None]:
    try:
        _thread.group = noted
        call("group_start")
        yield
        _thread.group = None
        if noted.spoiled:
            raise ArgumentError("an exception left an inner group, so this one starts nothing")
        noted.end()
    except BaseException:
        _thread.group = None
        call("group_discard")
        raise
    finally:
        for finish in noted.afterwards:
            finish()


class _Discarded(Group):
    def end(self) -> None:
        call("group_discard")


def discarded() -> contextlib.AbstractContextManager[None]:
    """The calls in the block are only checked."""
    return outermost(_Discarded())
