"""The build backend (PEP 517 and 660). A wheel is the package, with `make install-runtime` inside.

It needs only the standard library, so pip builds from a checkout without an index.
"""

import io
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

import platform_tag
import wheel_file

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "bindings/python"
HEADER = (ROOT / "include/commsvc.h").read_text(encoding="utf-8")
VERSION = ".".join(re.findall(r"#define COMMSVC_VERSION_[A-Z]+ (\d+)", HEADER))
STEM = f"commsvc-{VERSION}"

METADATA = f"""\
Metadata-Version: 2.4
Name: commsvc
Version: {VERSION}
Summary: MPI's messages and collectives, in the order of a CUDA stream
License-Expression: Apache-2.0
License-File: LICENSE
Requires-Python: >=3.10
Description-Content-Type: text/markdown

{(ROOT / "README.md").read_text(encoding="utf-8")}""".encode()


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    package = [*SOURCES.glob("commsvc/**/*.py"), SOURCES / "commsvc/py.typed"]
    files = {str(path.relative_to(SOURCES)): path.read_bytes() for path in package}
    with tempfile.TemporaryDirectory() as stage:
        _make("install-runtime", f"DESTDIR={stage}", "PREFIX=/commsvc/_prefix")
        installed = [path for path in Path(stage).rglob("*") if path.is_file()]
        files |= {str(path.relative_to(stage)): path.read_bytes() for path in installed}
        binaries = [path for path in installed if path.read_bytes().startswith(b"\x7fELF")]
        platform = platform_tag.of(binaries)
    return _pack(wheel_directory, platform, files)


def build_editable(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    """The package then uses the checkout's build, as it does on PYTHONPATH."""
    _make("all")
    return _pack(wheel_directory, "any", {"commsvc.pth": bytes(SOURCES) + b"\n"})


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    """Packs the files that git tracks."""
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    path = Path(sdist_directory, f"{STEM}.tar.gz")
    with tarfile.open(path, "w:gz") as archive:
        for name in tracked.split("\0")[:-1]:
            archive.add(ROOT / name, f"{STEM}/{name}")
        entry = tarfile.TarInfo(f"{STEM}/PKG-INFO")
        entry.size = len(METADATA)
        archive.addfile(entry, io.BytesIO(METADATA))
    return path.name


def _make(*arguments: str) -> None:
    if subprocess.run(["make", *arguments], cwd=ROOT).returncode:
        raise SystemExit("make has failed: building commsvc needs Linux, Go, gcc and make")


def _pack(folder: str, platform: str, files: dict[str, bytes]) -> str:
    about = {
        "METADATA": METADATA,
        "entry_points.txt": b"[console_scripts]\ncommsvc = commsvc.__main__:main\n",
        "licenses/LICENSE": (ROOT / "LICENSE").read_bytes(),
    }
    return wheel_file.write(Path(folder), STEM, platform, files, about).name
