"""A backend for torch.distributed, for CPU and CUDA tensors. Importing this registers it.

import commsvc.torch
torch.distributed.init_process_group("commsvc")
"""

import os
import uuid
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from .._errors import UnsupportedError
from .._join import join
from ._process_group import NAME, ProcessGroup

__all__ = ["ProcessGroup"]


def _node() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    # The first proposal wins. A store may still hold that of an earlier group, which is free again.
    proposal = f"{_node()} torch-{uuid.uuid4().hex}"
    node, name = store.compare_set(NAME, "", proposal).decode().split()
    if node != _node():
        raise UnsupportedError("the process group spans several nodes, but commsvc serves one")
    by_setting = timeout == dist.default_pg_timeout and os.environ.get("COMMSVC_TIMEOUT")
    seconds = None if by_setting else timeout.total_seconds()
    return ProcessGroup(join(name, rank, size, timeout=seconds))


dist.Backend.register_backend(NAME, _create, devices=["cpu", "cuda"])
