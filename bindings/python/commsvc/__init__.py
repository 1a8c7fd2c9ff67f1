"""MPI's collectives, in the order of a CUDA stream.

    comm = commsvc.init()
    comm.allreduce(tensor)  # on the tensor's current stream; returns at once

Importing this package loads nothing, so a process may import it and then fork.
"""

from ._comm import IN_PLACE, Communicator, Stats
from ._errors import (
    AbortedError,
    ArgumentError,
    CudaError,
    Error,
    ForkedError,
    MismatchError,
    PeerLostError,
    SidecarError,
    TimeoutError,
    UnsupportedError,
)
from ._join import abort_join, finalize, init, join
from ._streams import BLOCKING, HostStream, synchronize

__all__ = [
    "BLOCKING",
    "IN_PLACE",
    "AbortedError",
    "ArgumentError",
    "Communicator",
    "CudaError",
    "Error",
    "ForkedError",
    "HostStream",
    "MismatchError",
    "PeerLostError",
    "SidecarError",
    "Stats",
    "TimeoutError",
    "UnsupportedError",
    "abort_join",
    "finalize",
    "init",
    "join",
    "synchronize",
]
