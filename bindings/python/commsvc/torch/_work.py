"""What a process group's calls return. As with NCCL, waiting for a GPU holds back only a stream."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._comm import Communicator
from .._errors import ArgumentError, Error, TruncateError
from .._requests import Request, waitall
from ._call import Call

# The communicators whose failure the program has been told of.
reported: "weakref.WeakSet[Communicator]" = weakref.WeakSet()


class TorchErrors:
    """A block that raises a failure as the exception that PyTorch's programs expect."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error) and not isinstance(error, ArgumentError):
            if not isinstance(error, TruncateError):
                reported.add(self._comm)
            raise dist.DistBackendError(f"commsvc: {error}") from error


class Work(dist.Work):  # type: ignore[misc]
    """A call that is under way. Any thread may ask about it, any number of times."""

    def __init__(self, comm: Communicator, call: Call, requests: list[Request]) -> None:
        super().__init__()
        self._comm, self._call, self._requests = comm, call, requests
        self._lock = threading.Lock()  # held while the requests are used
        self._future: Any = None

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """With a timeout the host waits, even for a GPU; the call goes on if that runs out."""
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise dist.DistBackendError(f"commsvc: the work has not ended after {timeout}")
                time.sleep(0.0002)
        with TorchErrors(self._comm):
            self._wait()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        """A call that has failed is over too, and `wait` raises its error."""
        try:
            return self._test()
        except Error:
            return True

    def exception(self) -> BaseException | None:
        try:
            with TorchErrors(self._comm):
                self._test()
        except RuntimeError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        return self._call.results

    def get_future(self) -> Any:
        """Returns a future of the list of output tensors."""
        if self._future is None:
            with TorchErrors(self._comm):
                self._future = self._make_future()
        return self._future

    def _copy_out(self) -> None:
        if not self._call.copies:
            return
        # In this mode any tensor may be written, whatever the caller's mode was.
        with torch.inference_mode():
            for tensor, stand_in in self._call.copies:
                tensor.data.copy_(stand_in)
        self._call.copies = []

    def _wait(self) -> None:
        raise NotImplementedError

    def _test(self) -> bool:
        raise NotImplementedError

    def _make_future(self) -> Any:
        raise NotImplementedError


class HostWork(Work):
    """Work that the host waits for. Without requests, its operations are over."""

    def _wait(self) -> None:
        with self._lock:
            if self._requests:
                waitall(self._requests)
            self._copy_out()

    def _test(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if done := all(request.test() for request in self._requests):
                self._copy_out()
            return done
        finally:
            self._lock.release()

    def _source_rank(self) -> int:
        self.wait()
        return self._requests[0].status.source

    source_rank = _source_rank

    def _make_future(self) -> Any:
        over = torch.futures.Future()
        # Only what a callback raises is an error for C++ code such as DDP's, too.
        future = over.then(lambda _: self.wait() and self._call.results)
        if self.is_completed():
            over.set_result(None)
        else:
            # A thread for each, since calls end in any order and callbacks may wait for others.
            _waiters[self] = threading.Thread(target=self._fulfil, args=(over,), daemon=True)
            _waiters[self].start()
        return future

    def _fulfil(self, over: Any) -> None:
        try:
            over.set_result(None)
        finally:
            del _waiters[self]


_waiters: dict[HostWork, threading.Thread] = {}
os.register_at_fork(after_in_child=_waiters.clear)


@atexit.register
def join_waiters(comm: Communicator | None = None) -> None:
    """Ends the threads of futures. One that the interpreter stops inside PyTorch aborts it."""
    for work, thread in _waiters.copy().items():
        if comm not in (None, work._comm):
            continue
        # After an uncaught exception, the other ranks may never make the matching calls.
        if comm is None and hasattr(sys, "last_value"):
            with contextlib.suppress(Error):
                work._comm.abort()
        if work._call.receives:
            with contextlib.suppress(Error):
                work._requests[0].cancel()
        thread.join()


@functools.cache
def _side_stream(device: torch.device, receives: bool) -> Any:
    """Few of them, since a stream that waits holds up all others on its hardware queue."""
    return torch.cuda.Stream(device)


class DeviceWork(Work):
    """Work that streams wait for. Without requests, its operations are on the current stream.

    A request can be waited for only once, so the first stream that does leaves an event for others.
    Without requests, hardly any other stream asks, so the event is left only when one does.
    """

    def __init__(self, comm: Communicator, call: Call, requests: list[Request]) -> None:
        super().__init__(comm, call, requests)
        assert call.device is not None
        self._gpu = call.device.index
        self._origin = torch.cuda.current_stream(self._gpu)
        self._event: Any = None
        if not requests:
            self._copy_out()

    def _conclude(self, stream: Any) -> None:
        """`stream` is already ordered after the operations, and is current if there are copies."""
        if self._call.copies and stream != self._origin:
            for pair in self._call.copies:
                for tensor in pair:
                    tensor.record_stream(stream)
        self._copy_out()
        self._event = stream.record_event()

    def _wait(self) -> None:
        stream = torch.cuda.current_stream(self._gpu)
        with self._lock:
            if self._requests and self._event is None:
                waitall(self._requests, stream)
                self._conclude(stream)
            elif self._requests or stream != self._origin:
                if self._event is None:
                    self._conclude(self._origin)
                stream.wait_event(self._event)
        self._check()

    def _test(self) -> bool:
        with self._lock:
            if self._event is None and not self._requests:
                self._conclude(self._origin)
            elif self._event is None and all(request.test() for request in self._requests):
                self._conclude(torch.cuda.current_stream(self._gpu))
            done = self._event is not None and bool(self._event.query())
        self._check()
        return done

    def _check(self) -> None:
        """A failed operation releases its streams too, so only the communicator can tell."""
        if not self._comm._closed:
            self._comm.check()

    def _make_future(self) -> Any:
        # A receive may wait for long, and must not hold up the futures of collectives.
        side = _side_stream(self._call.device, self._call.receives)
        future = torch.futures.Future(devices=[self._call.device])
        side.wait_stream(self._origin)  # which also brings it into a capture
        with torch.cuda.stream(side):
            self._wait()
            future.set_result(self._call.results)  # with an event of the current stream
        return future


class CoalescedWork(HostWork):
    """Several works as one."""

    def __init__(self, comm: Communicator, works: Sequence[Work]) -> None:
        super().__init__(comm, Call([tensor for work in works for tensor in work.result()]), [])
        self._works = works

    def _wait(self) -> None:
        for work in self._works:
            work._wait()

    def _test(self) -> bool:
        return all(work._test() for work in self._works)

    def _make_future(self) -> Any:
        devices = {tensor.device for tensor in self._call.results if tensor.is_cuda}
        if not devices:
            return super()._make_future()
        self._wait()
        future = torch.futures.Future(devices=list(devices))
        future.set_result(self._call.results)
        return future
