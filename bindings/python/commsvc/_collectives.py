"""The collectives whose blocks all have one length."""

from . import _abi, _arguments, _handles, _streams
from ._arguments import IN_PLACE, Operand
from ._errors import ArgumentError
from ._handles import Op
from ._rank import Operation, Rank, forms

_REDUCING = {"reduce", "allreduce", "reduce_scatter", "scan", "exscan"}
# The others have an array of N blocks, which one datatype cannot describe together with its block.
_STRIDED = {"reduce", "allreduce", "scan", "exscan"}


class Collectives(Rank):
    def _barrier(self, stream: object = None) -> Operation:
        """Holds back each rank's stream, or by default its caller, until all have arrived."""
        target = _streams.target_of(_streams.BLOCKING if stream is None else stream)
        return Operation("barrier", (), target, [])

    def _bcast(
        self, buf: object, root: int = 0, stream: object = None, *, dtype: object = None
    ) -> Operation:
        """Copies the root's `buf` into every other rank's."""
        operand = Operand("buf", buf, written=not self._is_root(root))
        (buffer,), target = _arguments.inspect([operand], stream, dtype)
        arguments = (buffer.view.address, *buffer.typed(), root)
        return Operation("bcast", arguments, target, [buffer.view])

    def _reduce(
        self,
        src: object,
        dst: object = None,
        op: Op = "sum",
        root: int = 0,
        stream: object = None,
        *,
        dtype: object = None,
    ) -> Operation:
        """Combines every `src` into the root's `dst`, or without one into its `src`."""
        if self._is_root(root):
            send, recv = _pair(src, dst)
        else:
            send, recv = Operand("src", dst if src is IN_PLACE else src), None
        return _describe("reduce", send, recv, op, root, stream, dtype)

    def _allreduce(
        self,
        src: object,
        dst: object = None,
        op: Op = "sum",
        stream: object = None,
        *,
        dtype: object = None,
    ) -> Operation:
        """Combines every `src` into every `dst`, or without one into `src`."""
        return _describe("allreduce", *_pair(src, dst), op, None, stream, dtype)

    def _scan(
        self,
        src: object,
        dst: object = None,
        op: Op = "sum",
        stream: object = None,
        *,
        dtype: object = None,
    ) -> Operation:
        """Combines the `src` of ranks 0 to r into rank r's `dst`, or without one into its `src`."""
        return _describe("scan", *_pair(src, dst), op, None, stream, dtype)

    def _exscan(
        self,
        src: object,
        dst: object = None,
        op: Op = "sum",
        stream: object = None,
        *,
        dtype: object = None,
    ) -> Operation:
        """Like `scan`, over ranks 0 to r - 1. Rank 0's array is not written."""
        return _describe("exscan", *_pair(src, dst), op, None, stream, dtype)

    def _allgather(
        self, src: object, dst: object, stream: object = None, *, dtype: object = None
    ) -> Operation:
        """Copies rank r's `src` into block r of every `dst`."""
        recv = Operand("dst", dst, self.size, written=True)
        return _describe("allgather", _input(src), recv, None, None, stream, dtype)

    def _reduce_scatter(
        self,
        src: object,
        dst: object,
        op: Op = "sum",
        stream: object = None,
        *,
        dtype: object = None,
    ) -> Operation:
        """Combines block r of every `src` into rank r's `dst`; in place, into its first block."""
        recv = Operand("dst", dst, self.size if src is IN_PLACE else 1, written=True)
        return _describe("reduce_scatter", _input(src, self.size), recv, op, None, stream, dtype)

    def _gather(
        self,
        src: object,
        dst: object = None,
        root: int = 0,
        stream: object = None,
        *,
        dtype: object = None,
    ) -> Operation:
        """Copies rank r's `src` into block r of the root's `dst`. Other ranks need no `dst`."""
        recv = Operand("dst", dst, self.size, written=True) if self._is_root(root) else None
        return _describe("gather", _input(src), recv, None, root, stream, dtype)

    def _scatter(
        self,
        src: object,
        dst: object,
        root: int = 0,
        stream: object = None,
        *,
        dtype: object = None,
    ) -> Operation:
        """Copies block r of the root's `src` into rank r's `dst`. Other ranks need no `src`."""
        send = Operand("src", src, self.size) if self._is_root(root) else None
        recv = None if dst is IN_PLACE else Operand("dst", dst, written=True)
        return _describe("scatter", send, recv, None, root, stream, dtype)

    def _alltoall(
        self, src: object, dst: object = None, stream: object = None, *, dtype: object = None
    ) -> Operation:
        """Copies block j of rank i's `src` into block i of rank j's `dst`, or of its `src`."""
        return _describe("alltoall", *_pair(src, dst, self.size), None, None, stream, dtype)

    barrier, ibarrier = forms(_barrier)
    bcast, ibcast = forms(_bcast)
    reduce, ireduce = forms(_reduce)
    allreduce, iallreduce = forms(_allreduce)
    scan, iscan = forms(_scan)
    exscan, iexscan = forms(_exscan)
    allgather, iallgather = forms(_allgather)
    reduce_scatter, ireduce_scatter = forms(_reduce_scatter)
    gather, igather = forms(_gather)
    scatter, iscatter = forms(_scatter)
    alltoall, ialltoall = forms(_alltoall)


def _input(src: object, blocks: int = 1) -> Operand | None:
    return None if src is IN_PLACE else Operand("src", src, blocks)


def _pair(src: object, dst: object, blocks: int = 1) -> tuple[Operand | None, Operand]:
    if dst is None:
        return None, Operand("src", src, blocks, written=True)
    return _input(src, blocks), Operand("dst", dst, blocks, written=True)


def _describe(
    name: str,
    send: Operand | None,
    recv: Operand | None,
    op: Op | None,
    root: int | None,
    stream: object,
    dtype: object,
) -> Operation:
    """Describes a call with two buffers. An absent one is in place, or unused on this rank."""
    operands = [operand for operand in (send, recv) if operand is not None]
    if not operands:
        raise ArgumentError(f"only the root of a {name} can pass IN_PLACE")
    reduces = name in _REDUCING
    buffers, target = _arguments.inspect(operands, stream, dtype, reduces)
    _arguments.check_alike(buffers, name, name in _STRIDED)
    _arguments.check_even(
        (o.name, buffer.elements, o.blocks) for o, buffer in zip(operands, buffers, strict=True)
    )
    arguments = [
        _abi.IN_PLACE if send is None else buffers[0].view.address,
        _abi.IN_PLACE if recv is None else buffers[-1].view.address,
        *buffers[0].typed(operands[0].blocks),
        *([_handles.operator(op)] if reduces else []),
        *([] if root is None else [root]),
    ]
    return Operation(name, arguments, target, [buffer.view for buffer in buffers])
