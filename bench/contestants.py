"""Finds the libraries that can take part in a comparison, and builds a program for each."""

from __future__ import annotations

import enum
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BENCH, BUILT = ROOT / "bench", ROOT / "build/bench"
COMMAND = str(ROOT / "build/bin/commsvc")

CC = ["cc", "-O2"]
NVCC = ["nvcc", "-O3", "-std=c++17", "-arch=native"]


class Kind(enum.Enum):
    HOST = enum.auto()
    COST = enum.auto()
    GPU = enum.auto()


@dataclass(frozen=True)
class Contestant:
    name: str
    program: str  # in build/bench
    recipe: list[str]
    launcher: list[str] = field(default_factory=lambda: [COMMAND, "run"])
    env: dict[str, str] = field(default_factory=dict)
    yields: bool = True
    wrapper: list[str] = field(default_factory=list)  # runs each rank

    def command(self, ranks: int) -> list[str]:
        return [*self.launcher, "-n", str(ranks), *self.wrapper, str(BUILT / self.program)]

    def setting(self, name: str, **env: str) -> Contestant:
        return replace(self, name=name, env={**self.env, **env})

    def crowded(self) -> Contestant:
        return self.setting(
            self.name, OMPI_MCA_mpi_yield_when_idle="1", OMPI_MCA_hwloc_base_binding_policy="none"
        )

    def plan(self, mode: str, ranks: int) -> list[tuple[Contestant, list[str]]]:
        """Returns the runs on a GPU, each with its workloads."""
        if self.program == "features":
            return (
                [(self, ["bandwidth"] * (mode == "mps"))]
                if ranks == 2 or (ranks, mode) in ((1, "gpu"), (4, "mps"))
                else []
            )
        if ranks == 1:
            return []
        if self.name == "nccl" and mode == "mps":
            # With more blocks than fit the GPU together, its ranks wait for each other for ever.
            blocks = str(128 // ranks)
            tuned = self.setting(f"nccl-{blocks}-ctas", NCCL_MIN_CTAS=blocks, NCCL_MAX_CTAS=blocks)
            return [(c, ["allreduce"]) for c in ([self, tuned] if ranks == 2 else [tuned])]
        if self.name == "nccl":
            return [(self, ["allreduce"])] if ranks <= 4 else []
        workloads = ["allreduce"] * (self.name == "commsvc" or mode == "gpu") + ["ring"] * (
            "staged" not in self.name
        )
        return [(self, workloads)] if workloads else []

    def build(self) -> bool:
        """Builds the program unless it is up to date, and reports whether it is there."""
        program = BUILT / self.program
        sources = [*BENCH.glob("*.[ch]*"), *BENCH.glob("sides/*"), ROOT / "include/commsvc.h"]
        if program.exists() and program.stat().st_mtime >= max(
            source.stat().st_mtime for source in sources
        ):
            return True
        done = subprocess.run(
            [*self.recipe, "-o", str(program)], capture_output=True, text=True, check=False
        )
        if done.returncode:
            print(f"cannot build for {self.name}:\n{done.stderr[-1000:]}", file=sys.stderr)
        return done.returncode == 0


def against(library: str, include: Path, lib: Path) -> list[str]:
    return [f"-I{include}", f"-L{lib}", f"-l{library}", "-Xlinker", f"-rpath={lib}"]


def step(side: str) -> list[str]:
    return [*NVCC, f'-DSIDE="sides/{side}.cuh"', str(BENCH / "step.cu")]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def mpi_contestants(kind: Kind, prefix: Path) -> list[Contestant]:
    launcher = str(prefix / "bin/mpirun")
    said = output_of(launcher, "--version")
    version = next((word for word in said.split() if word[0].isdigit() and "." in word), "")
    open_mpi = "Open MPI" in said
    name = f"{'openmpi' if open_mpi else 'mpich'}-{version}"
    headers = [
        word[2:]
        for word in output_of(prefix / "bin/mpicc", "-show").split()
        if word.startswith("-I")
    ]
    links = against("mpi", Path(headers[0]) if headers else prefix / "include", prefix / "lib")
    env = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_btl": "^tcp",
    }
    flags = (
        ["--oversubscribe", "--mca", "plm_ssh_agent", "false"] if open_mpi else ["-bind-to", "core"]
    )
    base = Contestant(
        name,
        f"host_{name}",
        [*CC, "-DMPI", str(BENCH / "host.c"), *links],
        [launcher, *flags],
        env,
        open_mpi,
    )
    if kind == Kind.HOST:
        return [base]
    if not open_mpi:
        return []
    found = [
        replace(
            base,
            name=f"{name}-staged",
            program=f"staged_{name}",
            recipe=[*step("mpi_staged"), *links],
        )
    ]
    if "cuda_support:value:true" in output_of(prefix / "bin/ompi_info", "--parsable", "--all"):
        aware = replace(base, program=f"aware_{name}", recipe=[*step("mpi_aware"), *links])
        found.append(aware.setting(f"{name}-cuda", OMPI_MCA_opal_cuda_support="1"))
    return found


def default_mpis() -> list[Path]:
    found = [ROOT / "build/tools", ROOT / "build/tools/apart"]
    if mpicc := shutil.which("mpicc"):
        found.append(Path(mpicc).parent.parent)
    return list(dict.fromkeys(p.resolve() for p in found if (p / "bin/mpicc").exists()))


def find(kind: Kind, mpis: list[Path] | None, nccl: Path | None) -> list[Contestant]:
    """Returns commsvc and then its peers, with their programs built."""
    ours = against("commsvc", ROOT / "include", ROOT / "build/lib")
    if kind == Kind.GPU:
        features = [*NVCC, str(BENCH / "features.cu"), *ours]
        found = [
            Contestant("commsvc", "step", [*step("commsvc"), *ours]),
            Contestant("commsvc", "features", features),
        ]
    else:
        name = kind.name.lower()
        found = [Contestant("commsvc", name, [*CC, str(BENCH / f"{name}.c"), *ours])]
    if kind == Kind.GPU and nccl:
        recipe = [*step("nccl"), *against("nccl", nccl / "include", nccl / "lib")]
        found.append(
            Contestant(
                "nccl",
                "step_nccl",
                recipe,
                env={"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_SOCKET_IFNAME": "lo"},
            )
        )
    for prefix in (default_mpis() if mpis is None else mpis) if kind != Kind.COST else []:
        found += mpi_contestants(kind, prefix)
    BUILT.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        built = list(pool.map(Contestant.build, found))
    if not built[0]:
        sys.exit("Run make first.")
    return [who for who, there in zip(found, built, strict=True) if there]
