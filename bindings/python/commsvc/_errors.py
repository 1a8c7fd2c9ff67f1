"""The exceptions, by the error codes of commsvc.h."""

import builtins
import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._status import Status


class Error(RuntimeError):
    """A failure of commsvc. `code` is its number in the C interface."""

    code: int = 0


class ArgumentError(Error, ValueError):
    """A wrong argument or setting. The call has changed nothing."""

    code = 1


class MismatchError(Error):
    """The ranks' calls disagree."""

    code = 2


class PeerLostError(Error):
    """Another rank died, or left without making the call."""

    code = 3


class TimeoutError(Error, builtins.TimeoutError):
    """A wait outlasted the timeout."""

    code = 4


class AbortedError(Error):
    """Some rank aborted the communicator or the join, or was interrupted."""

    code = 5


class ForkedError(Error):
    """The call was made in the child of a fork."""

    code = 7


class SidecarError(Error):
    """The sidecar cannot be started or reached, or it died."""

    code = 8


class CudaError(Error):
    """The CUDA driver reported an error."""

    code = 9


class UnsupportedError(Error):
    """A valid request that this version cannot serve."""

    code = 11


class TruncateError(Error):
    """A message was longer than its receive's buffer, which holds its start. Nothing else fails.

    `status` describes it, if the call that raises this would have returned that.
    """

    code = 13
    status: "Status | None" = None


class RemoteError(Error):
    """Python code has failed on another rank, or on a session's worker. C has no code for this.

    `rank` is that rank or worker, and `traceback` the text of its traceback, if it left one.
    """

    rank: int
    traceback: str


def remote(rank: int, message: str, traceback: str) -> RemoteError:
    error = RemoteError(f"{message}\n{traceback}".rstrip())
    error.rank, error.traceback = rank, traceback
    return error


INTERRUPTED = 6
_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()} | {INTERRUPTED: AbortedError}


class _Thread(threading.local):
    is_background = False


_thread = _Thread()
# The causes of the communicators' failures that have been raised in the program.
_raised: set[tuple[int, str]] = set()


@contextlib.contextmanager
def in_background() -> Iterator[None]:
    """Surrounds the package's own work, whose errors do not reach the program."""
    before, _thread.is_background = _thread.is_background, True
    try:
        yield
    finally:
        _thread.is_background = before


def _cause(code: int, message: str) -> tuple[int, str]:
    """Leaves out the communicator and the operation, which differ for one cause."""
    return code, message.rpartition(": ")[2]


def has_been_raised(code: int, message: str) -> bool:
    return _cause(code, message) in _raised


def from_code(code: int, message: str, status: "Status | None" = None) -> Error:
    if code not in (ArgumentError.code, TruncateError.code) and not _thread.is_background:
        _raised.add(_cause(code, message))
    error = _BY_CODE.get(code, Error)(message)
    error.code = code
    if isinstance(error, TruncateError):
        error.status = status
    return error
