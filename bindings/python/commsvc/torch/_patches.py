"""Lets a commsvc group through those of PyTorch's functions that name their backends.

Each replacement hands any other group to PyTorch's own function.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ._process_group import ProcessGroup


def apply() -> None:
    replacements: dict[str, Callable[..., Any]] = {
        "monitored_barrier": _monitored_barrier,
        "_set_pg_timeout": _set_pg_timeout,
        "_create_shrunk_process_group": _create_shrunk_process_group,
        "_get_split_source": _get_split_source,
    }
    for name, replacement in replacements.items():
        original = getattr(distributed_c10d, name, None)
        for module in (distributed_c10d, dist):
            if original is not None and getattr(module, name, None) is original:
                setattr(module, name, _around(original, replacement))


def _around(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        result = replacement(*args, **kwargs)
        return original(*args, **kwargs) if result is NotImplemented else result

    return patched


def _ours(group: object) -> ProcessGroup | None:
    group = dist.group.WORLD if group is None else group
    return group if isinstance(group, ProcessGroup) else None


def _monitored_barrier(
    group: object = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
) -> Any:
    if (ours := _ours(group)) is None:
        return NotImplemented
    if isinstance(timeout, float):
        timeout = timedelta(seconds=timeout)
    return ours.monitored_barrier(timeout, wait_all_ranks)


def _set_pg_timeout(timeout: timedelta, group: object = None) -> Any:
    return NotImplemented if (ours := _ours(group)) is None else ours.set_timeout(timeout)


def _create_shrunk_process_group(
    new_backend: object, remaining_ranks: object, metadata: dict[str, Any], *_: object
) -> Any:
    """PyTorch would put the new backend into a C++ group, which a Python one does not fit."""
    if not isinstance(new_backend, ProcessGroup):
        return NotImplemented
    new_backend._set_group_name(metadata["new_group_name"])
    return new_backend


def _get_split_source(pg: object) -> Any:
    """Given a `device_id`, PyTorch would try to split a new NCCL group from the default group."""
    return None if isinstance(pg, ProcessGroup) else NotImplemented
