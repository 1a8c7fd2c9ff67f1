"""One call of a process group, as operations on contiguous tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._comm import Communicator
from .._errors import ArgumentError
from .._group import group
from .._handles import Op, PreMulSum
from .._requests import Request

Tensors = Sequence[torch.Tensor]


class Call:
    """Collects a call's operations, and the copies that give its results the caller's layout."""

    def __init__(self, results: Tensors) -> None:
        self.results = list(results)
        self.device: torch.device | None = None
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # to, from
        self._operations: list[tuple[str, tuple[object, ...]]] = []

    def _admit(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"expected a tensor, not a {type(tensor).__name__}")
        if tensor.layout is not torch.strided:
            raise ArgumentError("a sparse tensor cannot be communicated: pass a dense one")
        if self.device is None:
            self.device = tensor.device
        elif tensor.device != self.device:
            raise ArgumentError(f"one call has tensors on {self.device} and on {tensor.device}")

    def source(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns what to read a tensor from."""
        self._admit(tensor)
        return tensor if _is_plain(tensor) else _like(tensor).copy_(tensor.detach())

    def target(self, tensor: torch.Tensor, read: bool = False) -> torch.Tensor:
        """Returns what to write a tensor's result to. With `read` it holds the tensor's values."""
        self._admit(tensor)
        if _is_plain(tensor):
            return tensor
        stand_in = self.source(tensor) if read else _like(tensor)
        self.copies.append((tensor, stand_in))
        return stand_in

    def sources(self, tensors: Tensors, ranks: int) -> tuple[torch.Tensor, list[int]]:
        """Returns one tensor for each rank as the blocks of one, and their lengths."""
        counts = self._counts(tensors, ranks)
        return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]), counts

    def targets(self, tensors: Tensors, ranks: int) -> tuple[torch.Tensor, list[int]]:
        """The same for results."""
        counts = self._counts(tensors, ranks)
        flat = torch.empty(sum(counts), dtype=tensors[0].dtype, device=self.device)
        for tensor, block in zip(tensors, flat.split(counts), strict=True):
            self.copies.append((tensor, block.view(tensor.shape)))
        return flat, counts

    def _counts(self, tensors: Tensors, ranks: int) -> list[int]:
        if len(tensors) != ranks:
            raise ArgumentError(f"a list has {len(tensors)} tensors, but there are {ranks} ranks")
        for tensor in tensors:
            self._admit(tensor)
            if tensor.dtype != tensors[0].dtype:
                raise ArgumentError(f"a list mixes {tensors[0].dtype} and {tensor.dtype}")
        return [tensor.numel() for tensor in tensors]

    def add(self, name: str, *arguments: object) -> "Call":
        """Notes a call of the communicator's method of that name."""
        self._operations.append((name, arguments))
        return self

    @property
    def receives(self) -> bool:
        return any(name == "recv" for name, _ in self._operations)

    def run(self, comm: Communicator) -> None:
        """Makes the plain forms: they block for the CPU, and take a GPU's current stream."""
        self._issue(comm, "")

    def start(self, comm: Communicator) -> list[Request]:
        return self._issue(comm, "i")

    def _issue(self, comm: Communicator, prefix: str) -> list[Any]:
        if len(self._operations) == 1:
            name, arguments = self._operations[0]
            return [getattr(comm, prefix + name)(*arguments)]
        with group():
            return [getattr(comm, prefix + n)(*arguments) for n, arguments in self._operations]


def _is_plain(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def only(items: Any) -> Any:
    """Returns the one entry of an argument that once had an entry for each of a rank's GPUs."""
    if isinstance(items, torch.Tensor):
        return items
    if len(items) != 1:
        raise ArgumentError(f"expected one tensor or list for this rank, not {len(items)}")
    return items[0]


def row_counts(tensor: torch.Tensor, splits: Sequence[int], ranks: int) -> list[int]:
    """Returns the elements in each part of a tensor's first dimension; without splits, equal."""
    rows = tensor.shape[0] if tensor.dim() else 1
    if not splits:
        if rows % ranks:
            raise ArgumentError(f"a tensor's {rows} rows do not divide among {ranks} ranks")
        splits = [rows // ranks] * ranks
    if sum(splits) != rows:
        raise ArgumentError(f"the split sizes {list(splits)} do not add up to {rows} rows")
    return [split * (tensor.numel() // max(rows, 1)) for split in splits]


_OPS = {"PRODUCT": "prod"} | {
    name: name.lower() for name in ("SUM", "AVG", "MIN", "MAX", "BAND", "BOR", "BXOR")
}


@functools.cache
def _name_of(kind: Any) -> str:
    """PyTorch searches for it each time."""
    return str(kind.name)


def operator_of(options: Any) -> Op:
    """Takes a call's options, a ReduceOp or None."""
    op = getattr(options, "reduceOp", dist.ReduceOp.SUM if options is None else options)
    name = _name_of(getattr(op, "op", op))
    if name == "PREMUL_SUM":
        # Only newer releases have a property for the factor.
        return PreMulSum(float(op.__getstate__()[1]))
    if name not in _OPS:
        raise ArgumentError(f"ReduceOp.{name} is not a reduction")
    return _OPS[name]


def root_of(options: Any) -> int:
    """Takes a call's options, a rank or None."""
    return int(getattr(options, "rootRank", options or 0))
