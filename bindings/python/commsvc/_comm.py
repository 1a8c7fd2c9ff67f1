"""Communicators and their collectives."""

import ctypes
import enum
from collections.abc import Sequence
from types import TracebackType
from typing import NamedTuple

from . import _abi, _arguments, _contexts, _exit, _streams
from ._arguments import Operand
from ._arrays import View
from ._errors import AbortedError, ArgumentError
from ._keepalive import KeepAlive
from ._library import c_int, call


class _InPlace(enum.Enum):
    IN_PLACE = _abi.IN_PLACE


IN_PLACE = _InPlace.IN_PLACE
"""As `src`: the input is already in `dst`. For the root of a scatter, as `dst`: keep its block."""


class Stats(NamedTuple):
    """What a rank's operations have done so far; see commsvc_stats_t."""

    issued: int
    retired: int
    on_gpu: int
    on_cpu: int
    staged: int
    reason: str


class Communicator:
    """One rank of a group. Get one from `commsvc.init` or `commsvc.join`.

    Arrays must be contiguous, and are used without a copy. Their shapes do not matter, only their
    numbers of elements. Each collective takes two keywords:

    `stream`: a PyTorch or CuPy stream, a cudaStream_t as an integer, a `HostStream`, or `BLOCKING`.
    With None, the call blocks for host arrays, and uses the current stream for device arrays.

    `dtype`: a type to read the arrays' bytes as, such as "bfloat16" for a NumPy array of uint16.
    """

    def __init__(self, handle: int) -> None:
        self._handle = handle
        self._closed = self._aborted = False
        self._keep = KeepAlive(lambda: self.stats()[:2])
        self._rank, self._size = self._number("comm_rank"), self._number("comm_size")
        _exit.communicators.add(self)

    def _number(self, function: str) -> int:
        number = ctypes.c_int()
        call(function, self._handle, ctypes.byref(number))
        return number.value

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<commsvc.Communicator: rank {self.rank} of {self.size}>"

    # ---- Collectives ----

    def barrier(self, stream: object = None) -> None:
        """Holds back each rank's stream, or by default its caller, until all have arrived."""
        target = _streams.target_of(_streams.BLOCKING if stream is None else stream)
        self._issue("barrier", (), target, [])

    def bcast(
        self, buf: object, root: int = 0, stream: object = None, *, dtype: object = None
    ) -> None:
        """Copies the root's `buf` into every other rank's."""
        operand = Operand("buf", buf, written=not self._is_root(root))
        views, count, datatype, target = _arguments.check([operand], stream, dtype, reduces=False)
        self._issue("bcast", (views[0].address, count, datatype, root), target, views)

    def reduce(
        self,
        src: object,
        dst: object = None,
        op: str = "sum",
        root: int = 0,
        stream: object = None,
        *,
        dtype: object = None,
    ) -> None:
        """Combines every `src` into the root's `dst`, or without one into its `src`."""
        if self._is_root(root):
            send, recv = self._pair(src, dst)
        else:
            send, recv = Operand("src", dst if src is IN_PLACE else src), None
        self._collective("reduce", send, recv, op, root, stream, dtype)

    def allreduce(
        self,
        src: object,
        dst: object = None,
        op: str = "sum",
        stream: object = None,
        *,
        dtype: object = None,
    ) -> None:
        """Combines every `src` into every `dst`, or without one into `src`."""
        self._collective("allreduce", *self._pair(src, dst), op, None, stream, dtype)

    def allgather(
        self, src: object, dst: object, stream: object = None, *, dtype: object = None
    ) -> None:
        """Copies rank r's `src` into block r of every `dst`."""
        recv = Operand("dst", dst, self.size, written=True)
        self._collective("allgather", _input(src), recv, None, None, stream, dtype)

    def reduce_scatter(
        self,
        src: object,
        dst: object,
        op: str = "sum",
        stream: object = None,
        *,
        dtype: object = None,
    ) -> None:
        """Combines block r of every `src` into rank r's `dst`; in place, into its first block."""
        recv = Operand("dst", dst, self.size if src is IN_PLACE else 1, written=True)
        self._collective("reduce_scatter", _input(src, self.size), recv, op, None, stream, dtype)

    def gather(
        self,
        src: object,
        dst: object = None,
        root: int = 0,
        stream: object = None,
        *,
        dtype: object = None,
    ) -> None:
        """Copies rank r's `src` into block r of the root's `dst`. Other ranks need no `dst`."""
        recv = Operand("dst", dst, self.size, written=True) if self._is_root(root) else None
        self._collective("gather", _input(src), recv, None, root, stream, dtype)

    def scatter(
        self,
        src: object,
        dst: object,
        root: int = 0,
        stream: object = None,
        *,
        dtype: object = None,
    ) -> None:
        """Copies block r of the root's `src` into rank r's `dst`. Other ranks need no `src`."""
        send = Operand("src", src, self.size) if self._is_root(root) else None
        recv = None if dst is IN_PLACE else Operand("dst", dst, written=True)
        self._collective("scatter", send, recv, None, root, stream, dtype)

    def alltoall(
        self, src: object, dst: object = None, stream: object = None, *, dtype: object = None
    ) -> None:
        """Copies block j of rank i's `src` into block i of rank j's `dst`, or of its `src`."""
        self._collective("alltoall", *self._pair(src, dst, self.size), None, None, stream, dtype)

    def _is_root(self, root: int) -> bool:
        if not 0 <= c_int("root", root) < self.size:
            raise ArgumentError(f"root {root} is not one of the ranks 0 to {self.size - 1}")
        return root == self.rank

    @staticmethod
    def _pair(src: object, dst: object, blocks: int = 1) -> tuple[Operand | None, Operand]:
        if dst is None:
            return None, Operand("src", src, blocks, written=True)
        return _input(src, blocks), Operand("dst", dst, blocks, written=True)

    def _collective(
        self,
        name: str,
        send: Operand | None,
        recv: Operand | None,
        op: str | None,
        root: int | None,
        stream: object,
        dtype: object,
    ) -> None:
        """Makes a call with two buffers. An absent one is in place, or unused on this rank."""
        operands = [operand for operand in (send, recv) if operand is not None]
        if not operands:
            raise ArgumentError(f"only the root of a {name} can pass IN_PLACE")
        reduces = "reduce" in name
        views, count, datatype, target = _arguments.check(operands, stream, dtype, reduces)
        arguments = [
            _abi.IN_PLACE if send is None else views[0].address,
            _abi.IN_PLACE if recv is None else views[-1].address,
            count,
            datatype,
            *([_arguments.operator(op)] if reduces else []),
            *([] if root is None else [root]),
        ]
        self._issue(name, arguments, target, views)

    def _issue(
        self, name: str, arguments: Sequence[int], target: _streams.Target, views: list[View]
    ) -> None:
        if target.handle == _abi.BLOCKING:
            call(name, *arguments, self._handle, target.handle)
            return
        with self._keep.during(views), _contexts.current(target.context(views)):
            call(name, *arguments, self._handle, target.handle)

    # ---- Waiting, failure and the end ----

    def synchronize(self) -> None:
        """Waits until every stream has passed this rank's operations; raises if one has failed."""
        try:
            call("comm_synchronize", self._handle)
        finally:
            self._keep.release(self.stats().retired)

    def check(self) -> None:
        """Raises the communicator's error, if it has failed. It does not wait."""
        call("comm_error", self._handle)

    def abort(self) -> None:
        """Fails the communicator on every rank, which releases its streams and waiting callers."""
        self._aborted = True
        call("comm_abort", self._handle)

    def stats(self) -> Stats:
        s = _abi.Stats(size=ctypes.sizeof(_abi.Stats))
        call("comm_stats", self._handle, ctypes.byref(s))
        reason = s.reason.decode(errors="replace")
        return Stats(s.issued, s.retired, s.on_gpu, s.on_cpu, s.staged, reason)

    def _busy(self) -> bool:
        stats = self.stats()
        return stats.retired < stats.issued

    def close(self) -> None:
        """Waits for this rank's operations, and leaves. Closing it again does nothing."""
        if self._closed:
            return
        try:
            # The library could wait too, but afterwards nothing could tell which arrays are free.
            if self._busy():
                self.synchronize()
        except AbortedError:
            if not self._aborted:
                raise
        except KeyboardInterrupt:
            self.abort()
            raise
        finally:
            self._keep.close()
            self._closed = True
            _exit.communicators.discard(self)
            self._free()

    def _free(self) -> None:
        call("comm_free", ctypes.byref(ctypes.c_void_p(self._handle)))

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # After an exception, the other ranks may never make the matching calls.
        if error is not None and not self._closed:
            self.abort()
        self.close()


def _input(src: object, blocks: int = 1) -> Operand | None:
    return None if src is IN_PLACE else Operand("src", src, blocks)
