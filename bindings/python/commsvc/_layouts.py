"""Reduces an array's shape and strides to what a vector datatype can say."""

from collections.abc import Sequence
from typing import NamedTuple

from ._errors import ArgumentError

MAX_STRIDES = 3
PASS_A_COPY = "pass a copy from .contiguous() or ascontiguousarray()"


class Layout(NamedTuple):
    """Where the elements of an array lie, taken in row-major order."""

    run: int  # adjacent bytes
    repeats: tuple[tuple[int, int], ...]  # count and stride in bytes, innermost first

    @property
    def extent(self) -> int:
        """The bytes from the first element to the end of the last."""
        return self.run + sum((count - 1) * stride for count, stride in self.repeats)


def layout_of(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> Layout | None:
    """Takes strides in bytes. Returns None for an array that is contiguous in row-major order."""
    if strides is None or 0 in shape:
        return None
    # The bytes of an element are the innermost axis, so that adjacent elements merge into it.
    axes = [(itemsize, 1)]
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length == 1:
            continue
        if stride < 0:
            raise ArgumentError(f"has a negative stride (a reversed array?): {PASS_A_COPY}")
        inner_length, inner_stride = axes[-1]
        if stride == inner_length * inner_stride:
            axes[-1] = (inner_length * length, inner_stride)
        else:
            axes.append((length, stride))
    (run, _), *repeats = axes
    if len(repeats) > MAX_STRIDES:
        raise ArgumentError(
            f"needs {len(repeats)} strides, but a datatype has at most {MAX_STRIDES}: {PASS_A_COPY}"
        )
    return Layout(run, tuple(repeats)) if repeats else None
