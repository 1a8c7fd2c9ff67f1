"""Times commsvc beside Open MPI on two nodes, which are network namespaces with cores of their own.

    sudo python3 bench/nodes.py [--cores N...] [--turns N]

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
from dataclasses import dataclass, replace
from pathlib import Path

from compare import Session
from contestants import BENCH, COMMAND, ROOT, Contestant, Kind, find

NETWORK = str(BENCH / "network")
NAME = f"commsvc-bench-{os.getpid()}"
WORKLOADS = ["allreduce", "allreduce_own_memory", "pingpong", "halo", "halo_persistent", "window"]
BETWEEN_TWO = {"pingpong", "window"}


def threads_of(cpu: int) -> tuple[int, bool]:
    """Returns the first hardware thread of a CPU's core, and whether the CPU is another."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    text = siblings.read_text() if siblings.exists() else str(cpu)
    first = int(text.replace("-", ",").split(",")[0])
    return first, cpu != first


def half_of(node: int) -> list[int]:
    """Returns the CPUs that a node may have. Those that share a core with another come last."""
    cpus = sorted(os.sched_getaffinity(0), key=threads_of)
    half = max(len(cpus) // 2, 1)
    return sorted(cpus[node * half :][:half] or cpus, key=lambda cpu: threads_of(cpu)[1])


def write_script(path: Path, text: str) -> str:
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)


@dataclass(frozen=True)
class Nodes:
    """Two nodes with so many cores each."""

    folder: Path
    cores: int
    loopback: bool

    def __str__(self) -> str:
        return f"{'loopback' if self.loopback else 'veth'}, {self.cores} cores"

    def enter(self, place: int | str) -> list[str]:
        return [] if self.loopback else [NETWORK, "enter", NAME, str(place)]

    def bind(self, node: int) -> list[str]:
        return ["taskset", "-c", ",".join(map(str, half_of(node)[: self.cores]))]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Each has a sidecar, which is started by hand so that it keeps to the node's cores."""
        ucx = ROOT / "build/tools/lib/libucp.so.0"
        env = ({"COMMSVC_UCX": str(ucx)} if ucx.exists() else {}) | dict(os.environ)
        with contextlib.ExitStack() as undo:
            if not self.loopback:
                undo.callback(subprocess.run, [NETWORK, "remove", NAME], check=False)
                subprocess.run([NETWORK, "make", NAME, "2"], check=True)
            for node in 0, 1:
                socket = self.folder / f"node{node}"
                serve = [COMMAND, "serve", "--socket", str(socket), "--log", os.devnull]
                command = [*self.enter(node), *self.bind(node), *serve]
                sidecar = undo.enter_context(subprocess.Popen(command, env=env))
                undo.callback(sidecar.terminate)
                while not socket.exists() and sidecar.poll() is None:
                    time.sleep(0.01)
            yield

    def place(self, who: Contestant, mpi: Contestant, each: int) -> Contestant:
        """mpirun starts the ranks of both libraries."""
        env = {name: value for name, value in mpi.env.items() if name != "OMPI_MCA_btl"}
        ssh = write_script(self.folder / "ssh", f'exec {NETWORK} ssh {NAME} "$@"')
        hosts = ["--mca", "plm_rsh_agent", ssh, "-H", f"10.77.0.1:{each},10.77.0.2:{each}"]
        if self.loopback:
            hosts = ["--oversubscribe", "--mca", "btl", "self,tcp"]
            env |= {"OMPI_MCA_btl_tcp_if_include": "lo", "COMMSVC_INTERFACE": "lo"}
        bind = write_script(
            self.folder / "bind",
            f"node=$((OMPI_COMM_WORLD_RANK / {each}))\n"
            f"export COMMSVC_SOCKET={self.folder}/node$node OMPI_COMM_WORLD_LOCAL_SIZE={each}\n"
            f'[ $node = 0 ] && exec {" ".join(self.bind(0))} "$@"\n'
            f'exec {" ".join(self.bind(1))} "$@"',
        )
        launcher = [
            *(*self.enter("switch"), mpi.launcher[0], "--bind-to", "none", *hosts),
            *("-x", "BENCH_TEAM", "--mca", "mpi_yield_when_idle", str(int(each > self.cores))),
        ]
        return replace(who, launcher=launcher, env=env, wrapper=[bind])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    most = len(half_of(0))
    parser.add_argument(
        "--cores",
        type=int,
        nargs="+",
        choices=range(1, most + 1),
        default=[most],
        help="of a node, for its ranks and its sidecar (default: half the machine's)",
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 4], help="on a node")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument(
        "--loopback",
        action="store_true",
        help="needs no root, but Open MPI then uses TCP within a node too",
    )
    parser.add_argument("--mpi", action="append", type=Path, help="Open MPI's prefix")
    parser.add_argument("--turns", type=int, default=9, help="runs of each; the median counts")
    parser.add_argument("--limit", type=int, default=60, help="seconds for one run")
    parser.add_argument("--json", type=Path, help="also write the results there")
    return parser.parse_args()


def main() -> int:
    session = Session(options := parse())
    commsvc, *peers = find(Kind.HOST, options.mpi, None)
    mpi = next((peer for peer in peers if peer.name.startswith("openmpi")), None)
    if mpi is None:
        sys.exit("It needs Open MPI: run make tools, or give --mpi.")
    # An interrupted run still shows what it has measured.
    with contextlib.suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for cores in options.cores:
            nodes = Nodes(Path(folder), cores, options.loopback)
            with nodes.running():
                for each in options.ranks * options.turns:
                    workloads = [w for w in options.workloads if w not in BETWEEN_TWO or each == 1]
                    for who in commsvc, mpi:
                        session.run(str(nodes), nodes.place(who, mpi, each), 2 * each, workloads)
    print("Microseconds, and in brackets commsvc's speed over the peer's:")
    print(session.results.table())
    return int(session.failed)


if __name__ == "__main__":
    sys.exit(main())
