"""A backend for torch.distributed, for CPU and CUDA tensors. Importing this registers it.

import commsvc.torch
torch.distributed.init_process_group("commsvc")
"""

import os
import uuid
from datetime import timedelta

import torch.distributed as dist

from .._join import join, new_rendezvous
from ._process_group import NAME, ProcessGroup, seconds_of

__all__ = ["ProcessGroup"]


def _on_one_node() -> bool:
    size = os.environ.get("WORLD_SIZE")
    return size is not None and size == os.environ.get("LOCAL_WORLD_SIZE")


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    # The first proposal wins. A store may still hold that of an earlier group, which is free again.
    proposal = f"torch-{uuid.uuid4().hex} {'' if _on_one_node() else new_rendezvous()}"
    name, _, rendezvous = store.compare_set(NAME, "", proposal).decode().partition(" ")
    comm = join(name, rank, size, timeout=seconds_of(timeout), rendezvous=rendezvous or None)
    return ProcessGroup(comm, store)


dist.Backend.register_backend(NAME, _create, devices=["cpu", "cuda"])
