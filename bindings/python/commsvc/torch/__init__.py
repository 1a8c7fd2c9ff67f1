"""A backend for torch.distributed, for CPU and CUDA tensors. Importing this registers it.

import commsvc.torch
torch.distributed.init_process_group("commsvc")
"""

import os
import uuid
from datetime import timedelta

import torch.distributed as dist

from .._join import join, new_rendezvous
from ._process_group import NAME, ProcessGroup

__all__ = ["ProcessGroup"]


def _on_one_node() -> bool:
    size = os.environ.get("WORLD_SIZE")
    return size is not None and size == os.environ.get("LOCAL_WORLD_SIZE")


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    # The first proposal wins. A store may still hold that of an earlier group, which is free again.
    proposal = f"torch-{uuid.uuid4().hex} {'' if _on_one_node() else new_rendezvous()}"
    name, _, rendezvous = store.compare_set(NAME, "", proposal).decode().partition(" ")
    by_setting = timeout == dist.default_pg_timeout and os.environ.get("COMMSVC_TIMEOUT")
    seconds = None if by_setting else timeout.total_seconds()
    return ProcessGroup(join(name, rank, size, timeout=seconds, rendezvous=rendezvous or None))


dist.Backend.register_backend(NAME, _create, devices=["cpu", "cuda"])
