"""The declarations of commsvc.h, for ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

BLOCKING = 3
IN_PLACE = -1
NO_TIMEOUT = -1.0
NO_DEVICE = -1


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


HostFunction = ctypes.CFUNCTYPE(None, c_void_p)
InterruptCheck = ctypes.CFUNCTYPE(c_int, c_void_p)

_OUT = POINTER(c_void_p)
_DATA = (c_void_p, c_void_p, c_size_t, c_int)  # send, recv, count, type
_WHERE = (c_void_p, c_void_p)  # comm, stream

# The parameters of the functions that return an error code, by their names after "commsvc_".
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "set_interrupt_check": (InterruptCheck, c_void_p),
    "stream_create": (_OUT,),
    "stream_enqueue": (c_void_p, HostFunction, c_void_p),
    "stream_synchronize": (c_void_p,),
    "stream_destroy": (_OUT,),
    "init": (_OUT,),
    "finalize": (),
    "comm_join": (c_char_p, c_int, c_int, POINTER(Config), _OUT),
    "join_abort": (c_char_p,),
    "comm_rank": (c_void_p, POINTER(c_int)),
    "comm_size": (c_void_p, POINTER(c_int)),
    "comm_error": (c_void_p,),
    "comm_synchronize": (c_void_p,),
    "comm_abort": (c_void_p,),
    "comm_free": (_OUT,),
    "comm_stats": (c_void_p, POINTER(Stats)),
    "barrier": _WHERE,
    "bcast": (c_void_p, c_size_t, c_int, c_int, *_WHERE),
    "reduce": (*_DATA, c_int, c_int, *_WHERE),
    "allreduce": (*_DATA, c_int, *_WHERE),
    "allgather": (*_DATA, *_WHERE),
    "reduce_scatter": (*_DATA, c_int, *_WHERE),
    "gather": (*_DATA, c_int, *_WHERE),
    "scatter": (*_DATA, c_int, *_WHERE),
    "alltoall": (*_DATA, *_WHERE),
}
