"""Writing files that another process may be reading."""

from __future__ import annotations

import stat
import uuid
from pathlib import Path


def write_atomically(path: Path, content: bytes, mode: int | None = None) -> None:
    """Readers see the old file or the new one, never a part."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content)
        if mode is not None:
            temporary.chmod(mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_users_file(path: Path, content: bytes) -> None:
    """Atomically, and so that a link stays a link and a file keeps its mode."""
    write_atomically(path.resolve(), content, stat.S_IMODE(path.stat().st_mode) if path.exists() else None)
