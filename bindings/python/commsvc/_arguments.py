"""Checks a collective's arrays against each other, and works out its count and datatype."""

from collections.abc import Sequence
from typing import NamedTuple

from . import _abi, _arrays, _streams
from ._arrays import View
from ._errors import ArgumentError


class Operand(NamedTuple):
    """An array argument that this rank uses."""

    name: str
    array: object
    blocks: int = 1
    written: bool = False


class Arguments(NamedTuple):
    views: list[View]  # one for each operand
    elements: int  # in one block
    datatype: int
    target: _streams.Target


def check(operands: Sequence[Operand], stream: object, dtype: object, reduces: bool) -> Arguments:
    target = None if stream is None else _streams.target_of(stream)
    ordered_on = target.handle if target and target.is_cuda else _arrays.LEGACY_STREAM
    views = [_view(operand, ordered_on) for operand in operands]
    name = _datatype(operands, views, dtype, reduces)
    code, itemsize = _abi.DATATYPES[name]

    counts = []
    for operand, view in zip(operands, views, strict=True):
        if view.nbytes % itemsize:
            raise ArgumentError(f"{operand.name} has {view.nbytes} bytes, not whole {name} values")
        elements = view.nbytes // itemsize
        if elements % operand.blocks:
            raise ArgumentError(
                f"{operand.name} has {elements} elements, which do not divide among "
                f"{operand.blocks} ranks"
            )
        counts.append(elements // operand.blocks)
        if counts[-1] != counts[0]:
            raise ArgumentError(
                f"{operand.name} has {elements} elements, but needs {counts[0] * operand.blocks} "
                f"because {operands[0].name} has {counts[0] * operands[0].blocks}"
            )
    return Arguments(views, counts[0], code, target or _streams.default_for(views))


def _view(operand: Operand, stream: int) -> View:
    view = _arrays.view(operand.name, operand.array, stream)
    if operand.written and view.readonly:
        raise ArgumentError(f"{operand.name} is read-only")
    return view


def _datatype(
    operands: Sequence[Operand], views: Sequence[View], dtype: object, reduces: bool
) -> str:
    if dtype is not None:
        name = dtype if isinstance(dtype, str) else _arrays.type_name(dtype)
        if name not in _abi.DATATYPES:
            raise ArgumentError(f"dtype {dtype!r} is not one of {', '.join(_abi.DATATYPES)}")
        return name
    name = views[0].dtype
    if views[-1].dtype != name:
        raise ArgumentError(
            f"{operands[0].name} is {name}, but {operands[-1].name} is {views[-1].dtype}"
        )
    if name in _abi.DATATYPES:
        return name
    if reduces:
        raise ArgumentError(f"{name} cannot be reduced; the types are {', '.join(_abi.DATATYPES)}")
    return "byte"


def operator(name: object) -> int:
    if not isinstance(name, str) or name.lower() not in _abi.OPS:
        raise ArgumentError(f"op {name!r} is not one of {', '.join(_abi.OPS)}")
    return _abi.OPS[name.lower()]
