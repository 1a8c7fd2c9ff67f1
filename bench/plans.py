"""Which contestant runs which rows of a comparison, and with how many ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from contestants import Contestant

HOST_ROWS = [
    *("allreduce", "pingpong", "allreduce_own_memory", "window", "dup"),
    *("halo", "halo_own_memory", "halo_persistent", "halo_columns"),
    *("gatherv", "scatterv", "allgatherv", "alltoallv", "reduce_scatterv"),
    *("allreduce_rewritten", "allreduce_own_memory_rewritten", "pingpong_rewritten"),
    *("halo_rewritten", "halo_own_memory_rewritten", "window_rewritten"),
    *("gatherv_rewritten", "scatterv_rewritten", "allgatherv_rewritten", "alltoallv_rewritten"),
]

# The numbers of processes with which a row runs, time-sliced and under MPS. None is any above one.
GPU_ROWS: dict[str, tuple[set[int], set[int]] | None] = {
    "allreduce": None,
    "ring": None,
    "malloc_async": ({2, 4}, {2, 4}),
    "endpoints": ({1}, set()),
    "groups": ({2}, {2, 4}),
    "call_from_c": ({2}, {2, 4}),
    "overlap": ({2}, {2, 4}),
    "bandwidth": (set(), {2, 4}),
    "jacobi": ({2, 4}, {2, 4}),
    "call_from_python": ({2}, {2}),
    "fsdp2": ({2}, set()),
    "ddp": ({2}, set()),
}

ROWS = list(dict.fromkeys([*GPU_ROWS, *HOST_ROWS, "allreduce_cpu"]))


class Run(NamedTuple):
    """One launch of a program."""

    who: Contestant
    ranks: int
    arguments: list[str]
    prefix: tuple[str, ...] = ()  # runs the launcher


def host_runs(contestants: list[Contestant], rows: list[str]) -> Iterator[Run]:
    two_cores = ("taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2])))
    for ranks, all_rows, takers, prefix in [
        (2, HOST_ROWS, contestants, ()),
        # MPICH only spins, and takes milliseconds a call on a shared core.
        *(
            (
                ranks,
                ["allreduce", "halo"],
                [c.crowded() for c in contestants if c.yields],
                two_cores,
            )
            for ranks in (4, 8)
        ),
        *((ranks, ["allreduce_cpu"], contestants[:1], two_cores) for ranks in (8, 64)),
    ]:
        if chosen := [row for row in all_rows if row in rows]:
            yield from (Run(who, ranks, chosen, prefix) for who in takers)


def gpu_runs(
    mode: str, contestants: list[Contestant], rows: list[str], rank_counts: list[int]
) -> Iterator[Run]:
    for ranks in rank_counts:
        for who in contestants:
            chosen = [row for row in who.rows if row in rows and takes(who, row, mode, ranks)]
            if chosen:
                for variant in variants(who, mode, ranks):
                    yield Run(variant, ranks, arguments(chosen, mode))


def takes(who: Contestant, row: str, mode: str, ranks: int) -> bool:
    # An MPI's all-reduce goes through the host, so MPS changes little for it.
    if who.name.startswith("openmpi") and (row, mode) == ("allreduce", "mps"):
        return False
    counts = GPU_ROWS[row]
    return ranks > 1 if counts is None else ranks in counts[mode == "mps"]


def variants(who: Contestant, mode: str, ranks: int) -> list[Contestant]:
    if who.name != "nccl":
        return [who]
    if mode != "mps":
        return [who] if ranks <= 4 else []
    # With more blocks than fit the GPU together, NCCL's ranks wait for each other for ever.
    blocks = str(128 // ranks)
    tuned = who.setting(f"nccl-{blocks}-ctas", NCCL_MIN_CTAS=blocks, NCCL_MAX_CTAS=blocks)
    return [who, tuned] if ranks == 2 else [tuned]


def arguments(rows: list[str], mode: str) -> list[str]:
    # The example takes a number of steps, which must be so many that its cold ones hardly count.
    if rows == ["jacobi"]:
        return ["2000" if mode == "mps" else "400"]
    if rows[0] in ("fsdp2", "ddp"):
        return ["--device", "cuda", "--modes", *rows]
    return [] if rows == ["call_from_python"] else rows
