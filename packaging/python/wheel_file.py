"""Writes a wheel that suits any Python 3. The same files give the same bytes."""

import base64
import hashlib
import stat
import zipfile
from pathlib import Path

_ELF = b"\x7fELF"


def write(
    folder: Path, stem: str, platform: str, files: dict[str, bytes], about: dict[str, bytes]
) -> Path:
    """`stem` is NAME-VERSION, and `about` holds the files of its .dist-info folder."""
    tag, info = f"py3-none-{platform}", f"{stem}.dist-info"
    pure = "true" if platform == "any" else "false"
    wheel = f"Wheel-Version: 1.0\nGenerator: commsvc\nRoot-Is-Purelib: {pure}\nTag: {tag}\n"
    entries = dict(sorted(files.items()))
    entries |= {f"{info}/{name}": data for name, data in about.items()}
    entries[f"{info}/WHEEL"] = wheel.encode()
    record = "".join(f"{name},{_digest(data)},{len(data)}\n" for name, data in entries.items())
    entries[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    path = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | (0o755 if data.startswith(_ELF) else 0o644)) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path


def _digest(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
