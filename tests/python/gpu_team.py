"""The ranks that the tests of PyTorch and CuPy on the real GPU share."""

import os

from team import Team

# Each rank has another of PyTorch's allocators.
NATIVE, EXPANDABLE, POOLED = range(3)
_SETTINGS = ("backend:native", "expandable_segments:True", "backend:cudaMallocAsync")


def _prepare(rank):
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = _SETTINGS[rank]


TEAM = Team(len(_SETTINGS), "real gpu", prepare=_prepare)
