"""Checks an operation's arrays against each other, and works out its counts and datatype."""

import ctypes
import enum
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, SupportsIndex

from . import _abi, _arrays, _handles, _streams
from ._arrays import View
from ._errors import ArgumentError
from ._layouts import PASS_A_COPY


class _InPlace(enum.Enum):
    IN_PLACE = _abi.IN_PLACE


IN_PLACE = _InPlace.IN_PLACE
"""As `src`: the input is already in `dst`. For the root of a scatter, as `dst`: keep its block."""

Counts = Iterable[SupportsIndex]


class Operand(NamedTuple):
    """An array argument that this rank uses."""

    name: str
    array: object
    blocks: int = 1
    written: bool = False


class Buffer(NamedTuple):
    """An operand, and the type that it is read as."""

    name: str
    view: View
    datatype: _abi.Datatype
    itemsize: int  # of what the caller counts: a type that travels as bytes has several of them

    @property
    def elements(self) -> int:
        return self.view.nbytes // self.itemsize

    def typed(self, blocks: int = 1) -> tuple[int, int | _handles.Handle]:
        """Returns one block's count and datatype, for C. A strided array is one block."""
        if self.view.layout is None:
            return self.view.nbytes // self.datatype.size // blocks, self.datatype.code
        return 1, _handles.strided(self.view.layout, self.datatype)


def inspect(
    operands: Sequence[Operand], stream: object, dtype: object, reduces: bool = False
) -> tuple[list[Buffer], _streams.Target]:
    """Returns a buffer for each operand, and the stream that the operation goes to."""
    target = None if stream is None else _streams.target_of(stream)
    ordered_on = target.handle if target and target.is_cuda else _arrays.LEGACY_STREAM
    buffers = [_buffer(operand, ordered_on, dtype, reduces) for operand in operands]
    return buffers, target or _streams.default_for([buffer.view for buffer in buffers])


def _buffer(operand: Operand, stream: int, dtype: object, reduces: bool) -> Buffer:
    view = _arrays.view(operand.name, operand.array, stream)
    if operand.written and view.readonly:
        raise ArgumentError(f"{operand.name} is read-only")
    if dtype is not None:
        return _read_as(operand.name, view, dtype)
    if view.dtype in _abi.DATATYPES:
        return Buffer(operand.name, view, _abi.DATATYPES[view.dtype], view.itemsize)
    if reduces:
        raise ArgumentError(
            f"{view.dtype} cannot be reduced; the types are {', '.join(_abi.DATATYPES)}"
        )
    return Buffer(operand.name, view, _abi.DATATYPES["byte"], view.itemsize or 1)


def _read_as(name: str, view: View, dtype: object) -> Buffer:
    kind = dtype if isinstance(dtype, str) else _arrays.type_name(dtype)
    if kind not in _abi.DATATYPES:
        raise ArgumentError(f"dtype {dtype!r} is not one of {', '.join(_abi.DATATYPES)}")
    datatype = _abi.DATATYPES[kind]
    adjacent = view.layout.run if view.layout else view.nbytes
    if adjacent % datatype.size:
        raise ArgumentError(f"{name} has {adjacent} adjacent bytes, not whole {kind} values")
    return Buffer(name, view._replace(dtype=kind), datatype, datatype.size)


def check_alike(buffers: Sequence[Buffer], operation: str, strided: bool) -> None:
    """A collective has one datatype, which says both what the elements are and where they lie."""
    first, last = buffers[0], buffers[-1]
    if first.view.dtype != last.view.dtype:
        raise ArgumentError(
            f"{first.name} is {first.view.dtype}, but {last.name} is {last.view.dtype}"
        )
    for buffer in buffers:
        if buffer.view.layout and not (strided and first.view.layout == last.view.layout):
            needs = "arrays with the same strides" if strided else "contiguous arrays"
            raise ArgumentError(
                f"{buffer.name} is not contiguous in row-major order (a transposed or sliced "
                f"array?), and {operation} needs {needs}: {PASS_A_COPY}"
            )


def check_even(arrays: Iterable[tuple[str, int, int]], among: str = "ranks") -> None:
    """Takes each array's name, elements and blocks, and checks that all blocks have one length."""
    first = None
    for name, elements, blocks in arrays:
        if elements % blocks:
            raise ArgumentError(
                f"{name} has {elements} elements, which do not divide among {blocks} {among}"
            )
        first = first or (name, elements, elements // blocks)
        if elements != first[2] * blocks:
            raise ArgumentError(
                f"{name} has {elements} elements, but needs {first[2] * blocks} "
                f"because {first[0]} has {first[1]}"
            )


class Blocks:
    """The blocks of a buffer in a `v` collective. `prefix` begins the names of their arguments."""

    def __init__(
        self,
        buffer: Buffer,
        ranks: int,
        counts: Counts | None,
        displs: Counts | None = None,
        prefix: str = "",
    ) -> None:
        self._buffer, self._name = buffer, prefix + "counts"
        self._counts = _numbers(self._name, counts, ranks)
        self._displs = None if displs is None else _numbers(prefix + "displs", displs, ranks)
        if self._displs is None:
            end = sum(self._counts)
        else:
            end = max(d + c for d, c in zip(self._displs, self._counts, strict=True))
        if end > buffer.elements:
            raise ArgumentError(
                f"{buffer.name} has {buffer.elements} elements, but its blocks need {end}"
            )

    def check_own(self, own: Buffer, rank: int) -> None:
        if own.elements != self._counts[rank]:
            raise ArgumentError(
                f"{own.name} has {own.elements} elements, but {self._name}[{rank}] is "
                f"{self._counts[rank]}"
            )

    def arguments(self) -> tuple[int, object, object]:
        """Returns the address, counts and displacements, for C."""
        displs = None if self._displs is None else self._table(self._displs)
        return self._buffer.view.address, self._table(self._counts), displs

    def _table(self, numbers: list[int]) -> object:
        scale = self._buffer.itemsize // self._buffer.datatype.size
        return (ctypes.c_size_t * len(numbers))(*(number * scale for number in numbers))


def _numbers(name: str, values: Counts | None, ranks: int) -> list[int]:
    try:
        numbers = [operator.index(value) for value in values]  # type: ignore[union-attr]
    except TypeError:
        raise ArgumentError(f"{name} must be an integer for each rank, not {values!r}") from None
    if len(numbers) != ranks:
        raise ArgumentError(f"{name} has {len(numbers)} entries, but there are {ranks} ranks")
    if min(numbers) < 0:
        raise ArgumentError(f"{name} has the negative entry {min(numbers)}")
    return numbers
