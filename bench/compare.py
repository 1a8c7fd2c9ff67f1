"""Times commsvc beside every peer that it finds, in turns, and prints the ratios.

    python3 bench/compare.py host gpu mps [--mpi PREFIX]... [--nccl PREFIX] [--commsvc PREFIX]...

Every program checks its results. docs/performance.md has the method.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from contestants import COMMAND, Contestant, Kind, build_all, candidates
from outputs import read_times
from plans import ROWS, Run, gpu_runs, host_runs
from results import Results

KINDS = {"host": Kind.HOST, "cost": Kind.COST, "gpu": Kind.GPU, "mps": Kind.GPU}


@dataclass
class Session:
    options: argparse.Namespace
    results: Results = field(default_factory=Results)
    failed: bool = False
    deadline: float = math.inf  # on the monotonic clock

    def run(
        self,
        mode: str,
        who: Contestant,
        ranks: int,
        arguments: list[str],
        prefix: Sequence[str] = (),
    ) -> None:
        # To kill one client of MPS can leave the GPU in an undefined state for all of them.
        limit = [] if mode == "mps" else ["timeout", str(self.options.limit)]
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(
                [*limit, *prefix, *who.command(ranks), *arguments],
                env={**os.environ, **who.env, "BENCH_TEAM": f"{folder}/team"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                check=False,
            )
        for workload, variant, size, micros in read_times(done.stdout):
            name = f"{who.name}/{variant}".removeprefix("commsvc/") if variant else who.name
            self.results.times[mode, ranks, workload, size][name].append(micros)
        self.save()
        which = f"{mode}, {ranks} ranks, {who.name}, {Path(who.program).name}"
        print(f"{which}: {time.monotonic() - start:.1f} s", file=sys.stderr)
        if done.returncode:
            self.failed |= who.name == "commsvc"
            said = done.stdout[-300:] + done.stderr[-1000:]
            print(f"{which}: status {done.returncode}\n{said}", file=sys.stderr)

    def save(self) -> None:
        if self.options.json:
            self.results.save(self.options.json)

    def run_all(self, mode: str, runs: list[Run]) -> None:
        with contextlib.ExitStack() as stack:
            commands = {run.who.sidecar for run in runs if run.who.sidecar}
            sockets = {command: stack.enter_context(sidecar(command)) for command in commands}
            # What ran before can decide which cores a program gets, so the order varies.
            later = [random.sample(runs, len(runs)) for _ in range(self.options.turns - 1)]
            for who, ranks, arguments, prefix in itertools.chain(runs, *later):
                if time.monotonic() > self.deadline:
                    print(f"{mode}: the time is over, so some rows are missing", file=sys.stderr)
                    return
                if who.sidecar:
                    who = who.setting(who.name, COMMSVC_SOCKET=sockets[who.sidecar])
                self.run(mode, who, ranks, arguments, prefix)

    def under_mps(self) -> None:
        """Runs this program again as the job of a private MPS. It adds to the results so far."""
        with tempfile.NamedTemporaryFile() as scratch:
            path = self.options.json or Path(scratch.name)
            self.results.save(path)
            flags = ["--inside-mps", "--append", f"--json={path}"]
            flags.append(f"--seconds={self.deadline - time.monotonic()}")
            job = [COMMAND, "run", "--mps", "-n", "1", sys.executable, *sys.argv, *flags]
            done = subprocess.run(job, stdout=subprocess.DEVNULL, check=False)
            self.failed |= done.returncode != 0
            self.results = Results()
            self.results.add_from(path)


@contextlib.contextmanager
def sidecar(command: str) -> Iterator[str]:
    """Runs a build's sidecar, and yields its socket.

    A sidecar that ranks start would leave some seconds after them, and so disturb a peer's run.
    """
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        socket = f"{folder}/socket"
        serve = [command, "serve", "--socket", socket, "--log", os.devnull]
        env = {**os.environ, "CUDA_DEVICE_MAX_CONNECTIONS": "8"}  # as when ranks start it
        with subprocess.Popen(serve, env=env) as process:
            try:
                while not os.path.exists(socket) and process.poll() is None:
                    time.sleep(0.01)
                yield socket
            finally:
                process.terminate()


def plan(mode: str, options: argparse.Namespace) -> list[Run]:
    contestants = candidates(KINDS[mode], options.mpi, options.nccl, options.commsvc)
    if mode == "host":
        runs = list(host_runs(contestants, options.rows))
    elif mode == "cost":
        runs = [Run(who, ranks, []) for ranks in (8, 64, 256) for who in contestants]
    else:
        runs = list(gpu_runs(mode, contestants, options.rows, options.ranks))
    return [run for run in runs if any(fnmatch(run.who.name, name) for name in options.only)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("modes", nargs="+", choices=KINDS, help="gpu is time-sliced")
    prefixes = {
        "--mpi": "an MPI's prefix (default: that of mpicc, and build/tools)",
        "--commsvc": "the prefix of another build of commsvc, such as the last release",
    }
    for flag, text in prefixes.items():
        add(flag, action="append", type=Path, metavar="PREFIX", help=text)
    add("--nccl", type=Path, metavar="PREFIX", help="the prefix of NCCL 2.30 or later")
    add("--no-peers", action="store_const", dest="only", const=["commsvc"], default=["*"])
    add("--only", nargs="+", metavar="NAME", help="contestants, such as commsvc or 'openmpi*'")
    add("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help="of %(choices)s")
    add("--ranks", type=int, nargs="+", default=[1, 2, 4, 8], help="processes on the GPU")
    add("--turns", type=int, default=3, help="runs of each program; the median counts")
    add("--round", type=float, metavar="MS", help="shortens the timed rounds from 20 ms")
    add("--limit", type=int, default=60, help="seconds for one run, except under MPS")
    add("--seconds", type=float, default=math.inf, help="after which no further run starts")
    add("--json", type=Path, help="also write the results there, after each run")
    add("--append", action="store_true", help="keep the results that the --json file has")
    add("--build-only", action="store_true", help="compile the programs, and time nothing")
    add("--inside-mps", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.append and not options.json:
        parser.error("--append needs --json")
    if options.round is not None and not 0 < options.round <= 20:
        parser.error("--round takes more than 0 and at most 20 milliseconds")
    return options


def main() -> int:
    options = parse()
    session = Session(options, deadline=time.monotonic() + options.seconds)
    if options.append and options.json.exists():
        session.results.add_from(options.json)
    if options.round:
        os.environ["BENCH_ROUND_MICROS"] = str(1000 * options.round)
    # Each launch gets the default for its own number of ranks.
    if options.inside_mps:
        os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    plans = {mode: plan(mode, options) for mode in ["mps"] * options.inside_mps or options.modes}
    if not any(plans.values()):
        sys.exit("No contestant has such a row with such a number of ranks.")
    # All programs are compiled at once, and before anything is timed.
    built = build_all(run.who for runs in plans.values() for run in runs)
    for mode, runs in plans.items():
        session.failed |= any(r.who.name == "commsvc" and r.who.program not in built for r in runs)
        if options.build_only or not runs:
            continue
        if mode == "mps" and not options.inside_mps:
            session.under_mps()
        else:
            session.run_all(mode, [run for run in runs if run.who.program in built])
    if not options.build_only:
        print("Microseconds, and in brackets commsvc's speed over the peer's:")
        print(session.results.table())
    return int(session.failed)


if __name__ == "__main__":
    sys.exit(main())
