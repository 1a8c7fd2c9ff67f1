"""Checks an operation's arrays against each other, and works out its counts and datatype."""

import ctypes
import enum
import operator
from collections.abc import Iterable
from typing import SupportsIndex

from . import _abi, _arrays, _handles, _streams, _types
from ._arrays import View
from ._errors import ArgumentError
from ._layouts import PASS_A_COPY


class _InPlace(enum.Enum):
    IN_PLACE = _abi.IN_PLACE


IN_PLACE = _InPlace.IN_PLACE
"""As `src`: the input is already in `dst`. For the root of a scatter, as `dst`: keep its block."""

Counts = Iterable[SupportsIndex]


# An array argument that this rank uses: its name, the array, and READ or WRITTEN.
Operand = tuple[str, object, bool]
READ, WRITTEN = False, True

_BYTE = _abi.DATATYPES["byte"]


def inspect(
    operands: Iterable[Operand], stream: object, dtype: object, reduces: bool = False
) -> tuple[list[View], _streams.Target]:
    """Returns a view of each operand, and the stream that the operation goes to."""
    target = None if stream is None else _streams.target_of(stream)
    ordered_on = target.handle if target and target.is_cuda else _arrays.LEGACY_STREAM
    views = []
    for name, array, written in operands:
        view = _arrays.view(name, array, ordered_on)
        if written and view.readonly:
            raise ArgumentError(f"{name} is read-only")
        if dtype is not None:
            _read_as(view, dtype)
        elif reduces and view.dtype not in _abi.DATATYPES:
            raise ArgumentError(
                f"{view.dtype} cannot be reduced; the types are {', '.join(_abi.DATATYPES)}"
            )
        views.append(view)
    return views, target or _streams.default_for(views)


def _read_as(view: View, dtype: object) -> None:
    kind = _types.of_argument(dtype)
    size = _abi.DATATYPES[kind].size
    adjacent = view.layout.run if view.layout else view.nbytes
    if adjacent % size:
        raise ArgumentError(f"{view.name} has {adjacent} adjacent bytes, not whole {kind} values")
    view.dtype, view.itemsize = kind, size


def datatype_of(view: View) -> _abi.Datatype:
    """A type that commsvc does not know travels as bytes."""
    return _abi.DATATYPES.get(view.dtype, _BYTE)


def typed(view: View, blocks: int = 1) -> tuple[int, int | _handles.Handle]:
    """Returns one block's count and datatype, for C. A strided array is one block."""
    datatype = datatype_of(view)
    if view.layout is None:
        return view.nbytes // datatype.size // blocks, datatype.code
    return 1, _handles.strided(view.layout, datatype)


def check_alike(first: View, last: View, operation: str, strided: bool) -> None:
    """A collective has one datatype, which says both what the elements are and where they lie."""
    if first.dtype != last.dtype:
        raise ArgumentError(f"{first.name} is {first.dtype}, but {last.name} is {last.dtype}")
    if (first.layout or last.layout) and not (strided and first.layout == last.layout):
        needs = "arrays with the same strides" if strided else "contiguous arrays"
        raise ArgumentError(
            f"{first.name if first.layout else last.name} is not contiguous in row-major order (a "
            f"transposed or sliced array?), and {operation} needs {needs}: {PASS_A_COPY}"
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
        view: View,
        ranks: int,
        counts: Counts | None,
        displs: Counts | None = None,
        prefix: str = "",
    ) -> None:
        self._view, self._name = view, prefix + "counts"
        self._counts = _numbers(self._name, counts, ranks)
        self._displs = None if displs is None else _numbers(prefix + "displs", displs, ranks)
        if self._displs is None:
            end = sum(self._counts)
        else:
            end = max(d + c for d, c in zip(self._displs, self._counts, strict=True))
        if end > view.elements:
            raise ArgumentError(
                f"{view.name} has {view.elements} elements, but its blocks need {end}"
            )

    def check_own(self, own: View, rank: int) -> None:
        if own.elements != self._counts[rank]:
            raise ArgumentError(
                f"{own.name} has {own.elements} elements, but {self._name}[{rank}] is "
                f"{self._counts[rank]}"
            )

    def arguments(self) -> tuple[int, object, object]:
        """Returns the address, counts and displacements, for C."""
        displs = None if self._displs is None else self._table(self._displs)
        return self._view.address, self._table(self._counts), displs

    def _table(self, numbers: list[int]) -> object:
        scale = self._view.itemsize // datatype_of(self._view).size
        return _abi.array_type(ctypes.c_size_t, len(numbers))(*[n * scale for n in numbers])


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
