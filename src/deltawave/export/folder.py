"""Writing an export into a folder that may hold other things."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deltawave.runtime.files import write_atomically

MANIFEST = "manifest.json"


def write(folder: Path, manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """An earlier export is replaced. A file that it did not write, or that has changed since, never is."""
    files = {**files, MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = _earlier_export(folder)
        for path in folder.iterdir():
            if path.name in files and path not in earlier and not _holds(path, _digest(files[path.name])):
                raise ValueError(
                    f"{path} is in the way, and is not as deltawave wrote it; move it or choose another -o"
                )
        for name, content in files.items():
            write_atomically(folder / name, content)
        for path in earlier:
            if path.name not in files:
                path.unlink()
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
        raise ValueError(f"cannot write to {folder}: {cause}") from None


def _earlier_export(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if "deltawave" in manifest and "launches" in manifest:
            digests = manifest["sha256"]
            return [
                folder / MANIFEST,
                *(x for x in folder.iterdir() if x.name in digests and _holds(x, digests[x.name])),
            ]
    return []


def _holds(path: Path, digest: str) -> bool:
    return path.is_file() and _digest(path.read_bytes()) == digest


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
