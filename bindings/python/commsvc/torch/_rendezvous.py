"""How the ranks of a process group find each other.

The store may hold keys of an earlier group or of an earlier attempt of the job, and anyone who
reaches it can read it. So a rank takes only an answer to a random number of its own, and the secret
in that answer serves for one join. The lasting secret travels inside the communicator that formed.
"""

import math
import os
import uuid
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from .._comm import Communicator
from .._join import join, new_rendezvous
from ._errors import TorchErrors
from ._operation import poll

_REQUESTS = "commsvc/requests"
_LONGEST_WAIT = timedelta(days=20)  # a store's timeout must fit 31 bits of milliseconds

# The store whose server this process keeps running.
_server: list[Any] = []


class Joined(NamedTuple):
    comm: Communicator
    name: str  # the same on every rank, and no other group's


def join_by_store(store: Any, rank: int, size: int, seconds: float | None) -> Joined:
    patience = min(_store_timeout(store, seconds), _LONGEST_WAIT)
    offer = _offer(store, size, patience) if rank == 0 else _request(store, rank, patience)
    name, _, rendezvous = offer.partition(" ")
    with TorchErrors():
        comm = join(name, rank, size, timeout=seconds, rendezvous=rendezvous or None)
        if comm.rendezvous() is None:  # one node, whose sidecar serves only its own user
            return Joined(comm, name)
        with comm:
            name, rendezvous = comm.bcast_object((_new_name(), rank == 0 and new_rendezvous()))
            return Joined(join(name, rank, size, timeout=seconds, rendezvous=rendezvous), name)


def join_subset(parent: Joined, label: str, ranks: Sequence[int], seconds: float | None) -> Joined:
    """Joins some of the parent's ranks. It needs neither the store nor the other ranks."""
    comm, name = parent.comm, subset_name(parent, label)
    with TorchErrors():
        rendezvous, rank = comm.rendezvous(ranks[0]), ranks.index(comm.rank)
        return Joined(join(name, rank, len(ranks), timeout=seconds, rendezvous=rendezvous), name)


def subset_name(parent: Joined, label: str) -> str:
    return f"torch-{uuid.uuid5(uuid.NAMESPACE_OID, f'{parent.name}/{label}').hex}"


def _new_name() -> str:
    return f"torch-{uuid.uuid4().hex}"


def _store_timeout(store: Any, seconds: float | None) -> timedelta:
    return store.timeout if seconds is None or math.isinf(seconds) else timedelta(seconds=seconds)


def _offer(store: Any, size: int, patience: timedelta) -> str:
    """On rank 0: answers every request, old ones too, until each rank has taken its answer."""
    name, one_node = _new_name(), size == 1 or _launcher_has_one_node(size)
    offer = name if one_node else f"{name} {new_rendezvous()}"
    answered: set[str] = set()
    missing = set(range(1, size))

    def all_have_it() -> bool:
        for request in _words(store, _REQUESTS) - answered:
            store.set(f"commsvc/answer/{request}", offer)
            answered.add(request)
        missing.difference_update(map(int, _words(store, f"commsvc/taken/{name}")))
        return not missing

    if missing and not poll(all_have_it, patience.total_seconds()):
        raise dist.DistStoreError(
            f"commsvc: the process group timed out after {patience.total_seconds():g} s: "
            f"of its {size} ranks, {sorted(missing)} did not join"
        )
    store.set(_REQUESTS, " ")
    return offer


def _request(store: Any, rank: int, patience: timedelta) -> str:
    request = uuid.uuid4().hex
    store.append(_REQUESTS, f" {request}")
    store.wait([key := f"commsvc/answer/{request}"], patience)
    offer: str = store.get(key).decode()
    store.append(f"commsvc/taken/{offer.split()[0]}", f" {rank}")
    return offer


def _words(store: Any, key: str) -> set[str]:
    return set(store.get(key).decode().split()) if store.check([key]) else set()


def _launcher_has_one_node(size: int) -> bool:
    return os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE") == str(size)


def keep_server(store: Any, size: int) -> None:
    """Keeps the default group's store running in a launcher's rank 0, as torchrun's agent does.

    A rank that makes the group again would otherwise reach the old server, just before a slower
    rank 0 destroys that. PyTorch's next store on the port shares the server that is kept.
    """
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    by_launcher = size > 1 and os.environ.get("RANK") == "0"
    if by_launcher and str(getattr(store, "port", "")) == os.environ.get("MASTER_PORT"):
        _server[:] = [store]
