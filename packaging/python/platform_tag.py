"""Reads a wheel's platform tag (PEP 600) off its binaries, so that it is true of them."""

import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

# No earlier glibc 2 is tested, whatever the symbols allow.
_OLDEST = 28
_MACHINES = {"Advanced Micro Devices X86-64": "x86_64", "AArch64": "aarch64"}
_PART_OF_GLIBC = re.compile(r"(lib(c|m|dl|rt|pthread|resolv)|ld-linux[-\w]*)\.so\.\d")


def of(binaries: Iterable[Path]) -> str:
    """The tag is manylinux only if the binaries need glibc and nothing else."""
    report = subprocess.check_output(
        ["readelf", "--wide", "--file-header", "--dynamic", "--version-info", *binaries],
        env=os.environ | {"LC_ALL": "C"},
        text=True,
    )
    machines = set(re.findall(r"Machine: +(.*)", report))
    if len(machines) != 1:
        raise SystemExit(f"the build mixes {' and '.join(sorted(machines))}: run make clean")
    machine = _MACHINES.get(machines.pop(), platform.machine())

    libraries = re.findall(r"\(NEEDED\).*\[(.*)\]", report)
    versions = re.findall(r"Name: (\S+) +Flags:", report)
    minors = [int(match[1]) for name in versions if (match := re.match(r"GLIBC_2\.(\d+)", name))]
    if minors and len(minors) == len(versions) and all(map(_PART_OF_GLIBC.fullmatch, libraries)):
        return f"manylinux_2_{max(_OLDEST, *minors)}_{machine}"
    return f"linux_{machine}"
