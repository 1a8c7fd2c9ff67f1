"""MPI's messages and collectives, in the order of a CUDA stream.

    comm = commsvc.init()
    comm.allreduce(tensor)  # on the tensor's current stream; returns at once

Importing this package loads nothing, so a process may import it and then fork.
"""

from ._arguments import IN_PLACE
from ._comm import Communicator
from ._errors import (
    AbortedError,
    ArgumentError,
    CudaError,
    Error,
    ForkedError,
    MismatchError,
    PeerLostError,
    RemoteError,
    SidecarError,
    TimeoutError,
    TruncateError,
    UnsupportedError,
)
from ._group import group
from ._handles import PreMulSum
from ._join import abort_join, finalize, init, join
from ._messages import ANY_SOURCE, ANY_TAG, PROC_NULL
from ._rank import Stats
from ._requests import Request, waitall, waitany
from ._session.controller import Session
from ._session.refs import Ref
from ._session.worker import Worker, current_worker
from ._status import Status
from ._streams import BLOCKING, HostStream, synchronize

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "BLOCKING",
    "IN_PLACE",
    "PROC_NULL",
    "AbortedError",
    "ArgumentError",
    "Communicator",
    "CudaError",
    "Error",
    "ForkedError",
    "HostStream",
    "MismatchError",
    "PeerLostError",
    "PreMulSum",
    "Ref",
    "RemoteError",
    "Request",
    "Session",
    "SidecarError",
    "Stats",
    "Status",
    "TimeoutError",
    "TruncateError",
    "UnsupportedError",
    "Worker",
    "abort_join",
    "current_worker",
    "finalize",
    "group",
    "init",
    "join",
    "synchronize",
    "waitall",
    "waitany",
]
