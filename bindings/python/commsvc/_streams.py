"""The kinds of stream that a call accepts, and the one that it means by default."""

import contextlib
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from . import _abi, _capture, _contexts
from ._arrays import LEGACY_STREAM, View
from ._errors import ArgumentError
from ._host_streams import HostStream
from ._library import call

_PER_THREAD_STREAM = 2


class _Blocking(enum.Enum):
    BLOCKING = _abi.BLOCKING


BLOCKING = _Blocking.BLOCKING
"""As a stream: do it now, ordered after no stream, and return when the result is there."""


@dataclasses.dataclass(slots=True)
class Target:
    """A stream as the C interface takes it."""

    handle: int
    ordinal: int | None = None  # the GPU that a stream object says it belongs to
    host: HostStream | None = None
    source: object = None  # the stream as the caller has given it

    @property
    def follows_legacy(self) -> bool:
        """Whether CUDA orders it with the legacy stream. To ask that would end a capture."""
        return not getattr(self.source, "is_non_blocking", True)

    @property
    def is_cuda(self) -> bool:
        return self.handle <= _PER_THREAD_STREAM or self.handle % 2 == 0

    @property
    def is_capturing(self) -> bool:
        """Whether calls on it are recorded in a graph. The legacy stream cannot capture."""
        return self.handle != LEGACY_STREAM and self.is_cuda and _capture.is_on(self.handle)

    def call(self, views: Sequence[View], name: str, arguments: Sequence[object]) -> None:
        """Calls the library, in the context whose default stream is meant if this is one."""
        context = self._context(views) if self.handle <= _PER_THREAD_STREAM else None
        if context is None or context == _contexts.current():
            call(name, *arguments)
        else:
            with _contexts.entered(context):
                call(name, *arguments)

    def entered(self, views: Sequence[View]) -> contextlib.AbstractContextManager[None]:
        """Surrounds calls of the driver with this CUDA stream."""
        if self.handle > _PER_THREAD_STREAM:
            context = _contexts.of_stream(self.handle)
        else:
            context = self._context(views)
        return contextlib.nullcontext() if context is None else _contexts.entered(context)

    def _context(self, views: Sequence[View]) -> int | None:
        if self.ordinal is not None and self.ordinal >= 0:
            return _contexts.of_device(self.ordinal)
        for view in views:
            if view.stream is not None and view.nbytes:
                return _contexts.of_address(view.address)
        return None


NO_STREAM = Target(_abi.BLOCKING)


def target_of(stream: Any) -> Target:
    """Reads a stream argument other than None."""
    if stream is BLOCKING:
        return NO_STREAM
    if isinstance(stream, HostStream):
        return Target(stream._live_handle(), host=stream)
    if hasattr(stream, "cuda_stream"):  # PyTorch
        return Target(stream.cuda_stream or LEGACY_STREAM, getattr(stream, "device_index", None))
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "ptr", stream)  # CuPy, or the handle itself
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise ArgumentError(
            f"{stream!r} is not a stream: pass a PyTorch or CuPy stream, a cudaStream_t as an "
            "integer, a commsvc.HostStream, commsvc.BLOCKING or None"
        )
    return Target(handle or LEGACY_STREAM, getattr(stream, "device_id", None), None, stream)


def default_for(views: Sequence[View]) -> Target:
    """Returns the arrays' current CUDA stream, or else blocks."""
    current = None
    for view in views:
        if current is None:
            current = view.stream
        elif view.stream not in (current, None):
            raise ArgumentError("the arrays' libraries are on different streams: pass `stream`")
    return NO_STREAM if current is None else Target(current)


def synchronize(stream: object) -> None:
    """Waits for a stream of any kind, and raises the first error of its operations."""
    if isinstance(stream, HostStream):
        stream.synchronize()
        return
    target = target_of(stream)
    target.call([], "stream_synchronize", [target.handle])
