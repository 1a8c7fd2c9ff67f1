"""The array libraries that a worker can allocate with. None is imported until it is needed."""

import importlib
from typing import Any

from .. import _abi, _types

NAMES = ("numpy", "torch", "cupy")
_DTYPES = [name for name in _abi.DATATYPES if name != "byte" and not name.endswith("_int32")]
# NumPy and CuPy have these only with an extension.
OPTIONAL_DTYPES = ("bfloat16", "float8_e4m3", "float8_e5m2")


def dtype_name(dtype: object) -> str:
    return _types.of_argument(dtype, _DTYPES)


def enter_device(library: str, device: int) -> Any:
    """Makes the GPU, and a new stream on it, this thread's current ones. Returns the stream."""
    cuda = importlib.import_module(library).cuda
    if library == "torch":
        cuda.set_device(device)
        stream = cuda.Stream()
        cuda.set_stream(stream)
    else:
        cuda.Device(device).use()
        stream = cuda.Stream(non_blocking=True)
        stream.use()
    return stream


def empty(library: str, device: int | None, shape: tuple[int, ...], dtype: str) -> object:
    module = importlib.import_module(library)
    dtype = "float8_e4m3fn" if dtype == "float8_e4m3" else dtype
    if library == "torch":
        where = "cpu" if device is None else f"cuda:{device}"
        return module.empty(shape, dtype=getattr(module, dtype), device=where)
    return module.empty(shape, dtype)
