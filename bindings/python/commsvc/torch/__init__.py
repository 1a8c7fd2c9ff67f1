"""A backend for torch.distributed, for CPU and CUDA tensors. Importing this registers it.

import commsvc.torch
torch.distributed.init_process_group("commsvc")
"""

from typing import Any

import torch.distributed as dist

from . import _dispatch, _patches, _rendezvous, _shutdown
from ._options import seconds_of
from ._process_group import NAME, ProcessGroup

__all__ = ["ProcessGroup"]


def _create(request: Any, pg_options: object) -> ProcessGroup:
    _shutdown.finish_postponed()
    _dispatch.register_functional_kernels()
    store, rank, members = request.store, request.group_rank, request.global_ranks_in_group
    seconds, world = seconds_of(request.timeout), dist.group.WORLD
    # A group without members is apart from the world, such as one of trainers and servers.
    if isinstance(world, ProcessGroup) and members:
        joined = _rendezvous.join_subset(world._joined, request.group_id, members, seconds)
    else:
        joined = _rendezvous.join_by_store(store, rank, request.group_size, seconds)
    if world is None:
        _rendezvous.keep_server(store, request.group_size)
    return ProcessGroup(joined, store)


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
_patches.apply()
