"""The declarations of commsvc.h, for ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

BLOCKING = 3
IN_PLACE = -1
NO_TIMEOUT = -1.0
NO_DEVICE = -1
ANY_SOURCE = -1
ANY_TAG = -1
PROC_NULL = -2
UNDEFINED = -32766
SPLIT_NODE = 1
SPLIT_DEVICE = 2
MAX_NAME = 256
MAX_RANKS = 1024


class Datatype(NamedTuple):
    code: int
    size: int


DATATYPES = {
    name: Datatype(code, size)
    for code, (name, size) in enumerate(
        {
            "int8": 1,
            "uint8": 1,
            "int16": 2,
            "uint16": 2,
            "int32": 4,
            "uint32": 4,
            "int64": 8,
            "uint64": 8,
            "float8_e4m3": 1,
            "float8_e5m2": 1,
            "float16": 2,
            "bfloat16": 2,
            "float32": 4,
            "float64": 8,
            "complex64": 8,
            "complex128": 16,
            "bool": 1,
            "byte": 1,
            "float32_int32": 8,
            "float64_int32": 16,
            "int32_int32": 8,
            "int64_int32": 16,
        }.items(),
        start=1,
    )
}

_ARITHMETIC = ["sum", "prod", "min", "max", "avg"]
_BITS = ["land", "lor", "lxor", "band", "bor", "bxor"]
OPS = {name: code for code, name in enumerate([*_ARITHMETIC, *_BITS, "minloc", "maxloc"], 257)}


class Config(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("timeout", ctypes.c_double), ("device", ctypes.c_int64))


class Stats(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("issued", c_uint64),
        ("retired", c_uint64),
        ("on_gpu", c_uint64),
        ("on_cpu", c_uint64),
        ("staged", c_uint64),
        ("reason", ctypes.c_char * 256),
    )


class Status(ctypes.Structure):
    _fields_ = (
        ("source", c_int),
        ("tag", c_int),
        ("error", c_int),
        ("cancelled", c_int),
        ("type", c_int),
        ("reserved", c_int),
        ("count", c_size_t),
        ("bytes", c_size_t),
    )


HostFunction = ctypes.CFUNCTYPE(None, c_void_p)
InterruptCheck = ctypes.CFUNCTYPE(c_int, c_void_p)

_OUT = POINTER(c_void_p)
_INT = POINTER(c_int)
_STATUS = POINTER(Status)
_DATA = (c_void_p, c_void_p, c_size_t, c_int)  # send, recv, count, type
_BLOCK = (c_void_p, c_size_t)  # buffer, count
_BLOCKS = (c_void_p, POINTER(c_size_t), POINTER(c_size_t))  # buffer, counts, displs
_MESSAGE = (*_BLOCK, c_int, c_int, c_int)  # then type, peer, tag

# The parameters of the operations, up to the communicator.
_OPERATIONS: dict[str, tuple[Any, ...]] = {
    "send": _MESSAGE,
    "ssend": _MESSAGE,
    "recv": _MESSAGE,
    "sendrecv": (*_BLOCK, c_int, c_int, *_MESSAGE),
    "barrier": (),
    "bcast": (*_BLOCK, c_int, c_int),
    "reduce": (*_DATA, c_int, c_int),
    "allreduce": (*_DATA, c_int),
    "allgather": _DATA,
    "reduce_scatter": (*_DATA, c_int),
    "gather": (*_DATA, c_int),
    "scatter": (*_DATA, c_int),
    "alltoall": _DATA,
    "scan": (*_DATA, c_int),
    "exscan": (*_DATA, c_int),
    "gatherv": (*_BLOCK, *_BLOCKS, c_int, c_int),
    "scatterv": (*_BLOCKS, *_BLOCK, c_int, c_int),
    "allgatherv": (*_BLOCK, *_BLOCKS, c_int),
    "alltoallv": (*_BLOCKS, *_BLOCKS, c_int),
    "reduce_scatterv": (c_void_p, c_void_p, POINTER(c_size_t), c_int, c_int),
}

# The parameters of the functions that return an error code, by their names after "commsvc_".
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "set_interrupt_check": (InterruptCheck, c_void_p),
    "type_hvector": (c_size_t, c_size_t, c_size_t, c_int, _INT),
    "type_free": (_INT,),
    "op_create_premul_sum": (ctypes.c_double, _INT),
    "op_free": (_INT,),
    "stream_create": (_OUT,),
    "stream_enqueue": (c_void_p, HostFunction, c_void_p),
    "stream_synchronize": (c_void_p,),
    "stream_destroy": (_OUT,),
    "init": (_OUT,),
    "finalize": (),
    "comm_join": (c_char_p, c_int, c_int, POINTER(Config), _OUT),
    "join_abort": (c_char_p,),
    "comm_rank": (c_void_p, _INT),
    "comm_size": (c_void_p, _INT),
    "comm_dup": (c_void_p, _OUT),
    "comm_split": (c_void_p, c_int, c_int, _OUT),
    "comm_split_type": (c_void_p, c_int, c_int, _OUT),
    "comm_create_endpoints": (c_void_p, c_int, _OUT),
    "comm_set_name": (c_void_p, c_char_p),
    "comm_get_name": (c_void_p, c_char_p, c_size_t),
    "comm_error": (c_void_p,),
    "comm_synchronize": (c_void_p,),
    "comm_abort": (c_void_p,),
    "comm_free": (_OUT,),
    "comm_stats": (c_void_p, POINTER(Stats)),
    "waitall": (c_int, _OUT, _STATUS, c_void_p),
    "waitany": (c_int, _OUT, _INT, _STATUS),
    "test": (_OUT, _INT, _STATUS),
    "cancel": (c_void_p,),
    "group_start": (),
    "group_end": (),
    "group_discard": (),
    "probe": (c_int, c_int, c_void_p, _STATUS),
    "iprobe": (c_int, c_int, c_void_p, _INT, _STATUS),
}
for _name, _first in _OPERATIONS.items():
    _status = (_STATUS,) if _name.endswith("recv") else ()
    FUNCTIONS[_name] = (*_first, c_void_p, *_status, c_void_p)
    FUNCTIONS["i" + _name] = (*_first, c_void_p, c_void_p, _OUT)
