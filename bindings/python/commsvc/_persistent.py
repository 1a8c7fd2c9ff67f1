"""Operations that are matched once, and then run any number of times."""

import contextlib
import ctypes
from collections.abc import Iterator

from . import _abi, _disposal, _exit, _group, _streams
from ._arrays import View
from ._errors import ArgumentError, Error
from ._keepalive import KeepAlive, holding
from ._library import c_size, call


class _Recorded:
    """One commsvc_persistent_t, and its arrays. It outlives a `Persistent` that is dropped."""

    def __init__(self) -> None:
        # The library writes it itself, so Ctrl-C cannot lose it.
        self.handle = ctypes.c_void_p()
        self.views: dict[KeepAlive, list[View]] = {}
        # A device array of each library and GPU, which is enough to find the default stream.
        self.samples: list[View] = []

    def record(self, views: dict[KeepAlive, list[View]]) -> None:
        try:
            call("group_record", ctypes.byref(self.handle))
        finally:
            if self.handle:
                _exit.exposed.add(self)
                self.views = dict(views)
                on_gpu = [v for some in views.values() for v in some if v.stream is not None]
                on_gpu.sort(key=lambda view: view.nbytes)  # an empty one names no context
                self.samples = list({_origin(view): view for view in on_gpu}.values())

    def test(self) -> bool:
        done = ctypes.c_int()
        call("persistent_test", self.handle, ctypes.byref(done))
        return bool(done.value)

    def free(self) -> None:
        try:
            if self.handle:
                call("persistent_free", ctypes.byref(self.handle))
        finally:
            if not self.handle:
                self.views, self.samples = {}, []
                _exit.exposed.discard(self)

    def dispose(self) -> bool:
        """Frees it, or returns True while a start lacks its wait."""
        try:
            self.free()
        except ArgumentError:
            try:
                self.test()
            except ArgumentError:
                raise
            except Error:  # the run has failed, and the error sticks to the communicator
                pass
            return True
        return False


def _origin(view: View) -> object:
    return type(view.owner), str(getattr(view.owner, "device", None)), view.stream


class Persistent:
    """The operations of a `with commsvc.record()` block.

    It keeps their arrays alive until it is freed or dropped, and its streams have passed its waits.
    A graph that has captured its runs does not: keep it for as long as that is replayed.
    """

    def __init__(self) -> None:
        self._recorded = _Recorded()
        _disposal.after(self, self._recorded.dispose)

    def _live(self) -> _Recorded:
        if not self._recorded.handle:
            raise ArgumentError(
                "the persistent operation has been freed, or its block has not recorded it"
            )
        return self._recorded

    def __reduce__(self) -> str:
        raise TypeError("a commsvc.Persistent cannot be copied or pickled")

    def start(self, stream: object = None) -> None:
        """Starts a run after the stream's earlier work. It needs a wait before the next start."""
        recorded = self._live()
        target = _streams.target_for(stream, recorded.samples)
        target.call(recorded.samples, "persistent_start", (recorded.handle, target.handle))

    def wait(self, stream: object = None) -> None:
        """Holds back the stream until the run is over. With None and no device array, blocks."""
        recorded = self._live()
        target = _streams.target_for(stream, recorded.samples)
        lasts = target.handle != _abi.BLOCKING and not target.is_capturing
        owners, arguments = recorded.views if lasts else {}, (recorded.handle, target.handle)
        holding(owners, target.call, recorded.samples, "persistent_wait", arguments)

    def test(self) -> bool:
        """Says whether the run is over, which then counts as its wait."""
        return self._live().test()

    def device_handle(self, parts: int = 1) -> _abi.DevicePersistent:
        """Lets kernels on the current GPU start it, or mark its `parts` ready, and wait for it."""
        handle = _abi.DevicePersistent()
        call("persistent_device", self._live().handle, c_size("parts", parts), ctypes.byref(handle))
        handle._owner = self  # so that dropping this object does not free what kernels use
        return handle

    def free(self) -> None:
        """Frees it; the runs that are enqueued go on. Freeing it again does nothing."""
        self._recorded.free()


@contextlib.contextmanager
def record() -> Iterator[Persistent]:
    """Records this thread's operations in the block, as one group, instead of starting them.

    Every rank records its part. Only plain forms can be recorded, and their streams are ignored.
    A receive needs its source and its tag. After an exception nothing is recorded.
    """
    if _group.current() is not None:
        raise ArgumentError("record cannot be in a group, or in another record")
    persistent = Persistent()
    with _group.outermost(_group.Recording(persistent._recorded.record)):
        yield persistent
