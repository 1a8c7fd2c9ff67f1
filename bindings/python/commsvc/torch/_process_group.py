"""PyTorch's process group, on a communicator."""

import contextlib
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._comm import Communicator
from .._errors import ArgumentError, Error
from .._messages import ANY_SOURCE
from ._call import Call, Tensors, only, operator_of, root_of, row_counts
from ._work import (
    CoalescedWork,
    DeviceWork,
    HostWork,
    TorchErrors,
    Work,
    join_waiters,
    reported,
)

NAME = "commsvc"


def seconds_of(timeout: timedelta) -> float | None:
    """$COMMSVC_TIMEOUT replaces PyTorch's default."""
    by_setting = timeout == dist.default_pg_timeout and os.environ.get("COMMSVC_TIMEOUT")
    return None if by_setting else timeout.total_seconds()


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """What torch.distributed makes for the backend "commsvc". `comm` is its communicator.

    PyTorch's Python calls these methods by one name, its C++ by another, and releases differ too.
    Lists and splits always take a `v` collective, since a rank cannot see if others' are even.
    """

    supports_splitting = True
    supports_coalescing = False
    options = None  # a split copies them

    def __init__(self, comm: Communicator, store: dist.Store) -> None:
        super().__init__(comm.rank, comm.size)
        self.comm, self._store = comm, store
        self._name = self._description = ""
        self._gpu: torch.device | None = None  # that of the latest call on one
        self._coalescing: list[Work] | None = None

    def _issue(self, call: Call, options: Any = None) -> Work:
        asynchronous = getattr(options, "asyncOp", True)
        on_gpu = call.device is not None and call.device.type == "cuda"
        with TorchErrors(self.comm):
            if asynchronous:
                requests = call.start(self.comm)
            else:
                call.run(self.comm)
                requests = []
        work = (DeviceWork if on_gpu else HostWork)(self.comm, call, requests)
        if on_gpu:
            self._gpu = call.device
        if call.copies and not asynchronous:
            work.wait()
        elif call.copies and not call.receives:
            work.get_future()  # so that the results arrive even if nothing waits for this work
        if self._coalescing is not None:
            self._coalescing.append(work)
        return work

    # ---- Collectives on one tensor ----

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor, root = only(tensors), root_of(opts)
        call = Call([tensor])
        buffer = call.source(tensor) if root == self.comm.rank else call.target(tensor)
        return self._issue(call.add("bcast", buffer, root), opts)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        return self.allreduce_coalesced([only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        call, op = Call(tensors), operator_of(opts)
        for tensor in tensors:
            call.add("allreduce", call.target(tensor, read=True), None, op)
        return self._issue(call, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor, root = only(tensors), root_of(opts)
        call = Call([tensor])
        buffer = call.target(tensor, read=True) if root == self.comm.rank else call.source(tensor)
        return self._issue(call.add("reduce", buffer, None, operator_of(opts), root), opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        call = Call(outputs)
        for output, tensor in zip(outputs, inputs, strict=True):
            call.add("allgather", call.source(tensor), call.target(output))
        return self._issue(call, opts)

    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        call, op = Call(outputs), operator_of(opts)
        for output, tensor in zip(outputs, inputs, strict=True):
            call.add("reduce_scatter", call.source(tensor), call.target(output), op)
        return self._issue(call, opts)

    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        call, ranks = Call([output]), self.comm.size
        buffers = call.source(tensor), call.target(output)
        counts = row_counts(tensor, input_splits, ranks), row_counts(output, output_splits, ranks)
        return self._issue(call.add("alltoallv", *buffers, *counts), opts)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # ---- Collectives on lists ----

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        if isinstance(inputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        return self._allgather([only(outputs)], [only(inputs)], opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """Here `outputs` has a list for each rank, not for each input."""
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ArgumentError(f"each rank's list of outputs needs {len(inputs)} tensors")
        return self._allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def _allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        call = Call([output for blocks in outputs for output in blocks])
        for blocks, tensor in zip(outputs, inputs, strict=True):
            call.add("allgatherv", call.source(tensor), *call.targets(blocks, self.comm.size))
        return self._issue(call, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        output, blocks = only(outputs), inputs if torch.is_tensor(outputs) else only(inputs)
        call = Call([output])
        flat, counts = call.sources(blocks, self.comm.size)
        call.add("reduce_scatterv", flat, call.target(output), counts, operator_of(opts))
        return self._issue(call, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        root = root_of(opts)
        at_root = root == self.comm.rank
        call = Call(only(outputs) if at_root else [])
        blocks = call.targets(call.results, self.comm.size) if at_root else (None, None)
        call.add("gatherv", call.source(only(inputs)), *blocks, None, root)
        return self._issue(call, opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        output, root = only(outputs), root_of(opts)
        call, at_root = Call([output]), root == self.comm.rank
        flat, counts = call.sources(only(inputs), self.comm.size) if at_root else (None, None)
        call.add("scatterv", flat, call.target(output), counts, None, root)
        return self._issue(call, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        call = Call(outputs)
        sent, sent_counts = call.sources(inputs, self.comm.size)
        received, received_counts = call.targets(outputs, self.comm.size)
        call.add("alltoallv", sent, received, sent_counts, received_counts)
        return self._issue(call, opts)

    def barrier(self, opts: Any = None) -> Work:
        """The host waits. Once the group has used a GPU, that includes its current stream."""
        stream = None if self._gpu is None else torch.cuda.current_stream(self._gpu)
        with TorchErrors(self.comm):
            if stream is None and not getattr(opts, "asyncOp", True):
                self.comm.barrier()
                return HostWork(self.comm, Call([]), [])
            return HostWork(self.comm, Call([]), [self.comm.ibarrier(stream)])

    # ---- Messages. They hold back nothing until their wait, so a batch needs no group. ----

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> Work:
        call = Call([only(tensors)])
        return self._issue(call.add("send", call.source(only(tensors)), destination, tag))

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        call = Call([only(tensors)])
        buffer = call.target(only(tensors), read=True)  # a message may be shorter
        return self._issue(call.add("recv", buffer, source, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        """The host waits even for a GPU, since it must learn the source."""
        call = Call([only(tensors)])
        call.add("recv", call.target(only(tensors), read=True), ANY_SOURCE, tag)
        with TorchErrors(self.comm):
            return HostWork(self.comm, call, call.start(self.comm))

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalescing = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalescing = self._coalescing or [], None
        return CoalescedWork(self.comm, works)

    # ---- Splitting ----

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        """Every rank calls it, with the ranks of its new group. One that they lack gets None."""
        ranks, own = list(ranks), self.comm.rank
        with TorchErrors(self.comm):
            color, key = (min(ranks), ranks.index(own)) if own in ranks else (None, 0)
            comm = self.comm.split(color, key)
            if comm is None:
                return None
            if timeout is not None:
                comm.timeout = seconds_of(timeout)
        name = group_name or f"{self._name}:split:{ranks}"
        group = ProcessGroup(comm, dist.PrefixStore(f"{name}/", self._store))
        group._set_group_name(name)
        group._set_group_desc(group_desc or f"{self._description}:split")
        return group

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Only this tells a Python backend its `device_id`, which PyTorch needs for a split."""
        self.bound_device_id = device

    def perform_nocolor_split(self, device: torch.device) -> None:
        """`new_group` joins its members without the other ranks."""

    def _set_sequence_number_for_group(self) -> None:
        pass

    def get_group_store(self) -> dist.Store:
        return self._store

    # ---- The end ----

    def shutdown(self) -> None:
        """Waits for the group's operations. It raises only a failure that nothing else has."""
        join_waiters(self.comm)
        known = [Error] if self.comm in reported else []
        with TorchErrors(self.comm), contextlib.suppress(*known):
            self.comm.close()

    def abort(self) -> None:
        reported.add(self.comm)
        if not self.comm._closed:
            self.comm.abort()
        self.shutdown()

    # ---- What PyTorch would ask a C++ backend behind the group ----

    def name(self) -> str:
        return NAME

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _set_group_name(self, name: str) -> None:
        self._name = name
        self.comm.name = f"process group {name}"[:60]

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    getBackendName = _get_backend_name = name
    setGroupName, setGroupDesc = _set_group_name, _set_group_desc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)
