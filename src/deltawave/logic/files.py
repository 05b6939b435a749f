"""Finding the logic files of a tree, and replacing one safely."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import uuid
from dataclasses import dataclass, field
from pathlib import Path

Stamp = tuple[int, int, int]  # It changes when a file is saved.

_SUFFIXES = (".yaml", ".yml")


def real(path: Path) -> Path:
    """`Path.resolve`, but a loop of links is left for `open` to report."""
    return Path(os.path.realpath(path))


@dataclass
class Listing:
    """Both hold paths relative to the tree's root."""

    files: list[Path] = field(default_factory=list)
    failures: dict[Path, OSError] = field(default_factory=dict)  # What could not be looked into.

    def hides(self, name: Path) -> bool:
        """Whether a failure leaves it unknown if the tree has this file."""
        return not self.failures.keys().isdisjoint((name, *name.parents))


def list_tree(root: Path) -> Listing:
    """Without hidden files. Links are followed, unless they lead back up the tree."""
    listing = Listing()

    def visit(path: Path, ancestors: frozenset[Path]) -> None:
        try:
            if not path.is_dir():
                if path.suffix.lower() in _SUFFIXES and not path.is_fifo():  # A pipe would wait for ever.
                    listing.files.append(path.relative_to(root))
            elif (folder := real(path)) not in ancestors:
                for entry in sorted(path.iterdir()):
                    if not entry.name.startswith("."):
                        visit(entry, ancestors | {folder})
        except OSError as error:
            listing.failures[path.relative_to(root)] = error

    visit(root, frozenset(real(root).parents))
    return listing


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def replace_file(path: Path, content: bytes, expected: Stamp | None) -> bool:
    """Atomically, unless it holds `content` already. A link stays a link, and a file keeps its mode and owner."""
    old = path.stat() if path.exists() else None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    if old and old.st_size == len(content) and path.read_bytes() == content:
        return False
    target = real(path)
    with contextlib.suppress(FileExistsError):  # If that is a file, `open` says so more clearly.
        target.parent.mkdir(parents=True)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("x+b") as file:
            if old:
                _copy_permissions(old, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.
            file.seek(0)
            if file.read() != content:
                raise OSError(errno.EIO, "It does not read back as it was written")
        if expected and stamp(target) != expected:
            raise OSError(errno.EBUSY, "It was edited during the conversion")
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    return True


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):  # Only root may give a file away.
            os.chown(path, old.st_uid, old.st_gid)
    path.chmod(stat.S_IMODE(old.st_mode))
