"""Times commsvc beside Open MPI on two nodes, network namespaces with half the cores each.

    sudo python3 bench/nodes.py [--turns N]

docs/performance.md has the method.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from compare import Session
from contestants import BENCH, COMMAND, ROOT, Contestant, Kind, find

NETWORK = str(BENCH / "network")
NAME = f"commsvc-bench-{os.getpid()}"


def cores_of(node: int) -> str:
    cores = sorted(os.sched_getaffinity(0))
    half = max(len(cores) // 2, 1)
    return ",".join(map(str, cores[node * half :][:half] or cores))


def write_script(path: Path, text: str) -> str:
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)


@contextlib.contextmanager
def two_nodes(folder: Path) -> Iterator[None]:
    """Each has a sidecar, which is started by hand so that it keeps to the node's cores."""
    ucx = ROOT / "build/tools/lib/libucp.so.0"
    env = ({"COMMSVC_UCX": str(ucx)} if ucx.exists() else {}) | dict(os.environ)
    sidecars = []
    try:
        subprocess.run([NETWORK, "make", NAME, "2"], check=True)
        for node in 0, 1:
            socket = folder / f"node{node}"
            place = [NETWORK, "enter", NAME, str(node), "taskset", "-c", cores_of(node)]
            serve = [COMMAND, "serve", "--socket", str(socket), "--log", os.devnull]
            sidecars.append(subprocess.Popen([*place, *serve], env=env))
            while not socket.exists() and sidecars[-1].poll() is None:
                time.sleep(0.01)
        yield
    finally:
        for sidecar in sidecars:
            sidecar.terminate()
            sidecar.wait()
        subprocess.run([NETWORK, "remove", NAME], check=False)


def on_two_nodes(who: Contestant, mpi: Contestant, folder: Path, each: int) -> Contestant:
    """mpirun starts the ranks of both libraries."""
    ssh = write_script(folder / "ssh", f'exec {NETWORK} ssh {NAME} "$@"')
    bind = write_script(
        folder / "bind",
        f"[ $(hostname) = node0 ] && cores={cores_of(0)} || cores={cores_of(1)}\n"
        f'COMMSVC_SOCKET={folder}/$(hostname) exec taskset -c $cores "$@"',
    )
    crowded = each > len(cores_of(0).split(","))
    launcher = [
        *(NETWORK, "enter", NAME, "switch", mpi.launcher[0], "--bind-to", "none"),
        *("--mca", "plm_rsh_agent", ssh, "-H", f"10.77.0.1:{each},10.77.0.2:{each}"),
        *("-x", "BENCH_TEAM", "--mca", "mpi_yield_when_idle", str(int(crowded))),
    ]
    env = {name: value for name, value in mpi.env.items() if name != "OMPI_MCA_btl"}
    return replace(who, launcher=launcher, env=env, wrapper=[bind])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mpi", action="append", type=Path, help="Open MPI's prefix")
    parser.add_argument("--turns", type=int, default=9, help="runs of each; the median counts")
    parser.add_argument("--limit", type=int, default=60, help="seconds for one run")
    parser.add_argument("--json", type=Path, help="also write the results there")
    session = Session(options := parser.parse_args())
    commsvc, *peers = find(Kind.HOST, options.mpi, None)
    mpi = next((peer for peer in peers if peer.name.startswith("openmpi")), None)
    if mpi is None:
        sys.exit("It needs Open MPI: run make tools, or give --mpi.")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, two_nodes(Path(folder)):
        for _ in range(options.turns):
            for each in 1, 4:
                workloads = ["allreduce", "allreduce_own_memory", *["pingpong"] * (each == 1)]
                for who in commsvc, mpi:
                    placed = on_two_nodes(who, mpi, Path(folder), each)
                    session.run("veth", placed, 2 * each, workloads)
    print("Microseconds, and in brackets commsvc's speed over the peer's:")
    print(session.results.table())
    return int(session.failed)


if __name__ == "__main__":
    sys.exit(main())
