"""Compiled kernels on disk. Whatever goes wrong here only costs a compilation."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path
from types import ModuleType

from deltawave import compiler
from deltawave.compiler import codegen
from deltawave.compiler.ir import Kernel
from deltawave.runtime.files import write_atomically

_DIGEST_SIZE = hashlib.sha256().digest_size


def binary(kernel: Kernel) -> bytes:
    """The kernel's code, from the cache if it is there and whole."""
    # The kernel's text covers all that comes before the compiler.
    key = hashlib.sha256(f"{source_digest(compiler)} {codegen.LLVM_VERSION}\n{kernel.text}".encode()).hexdigest()
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: the user has no home directory.
        entry = (directory() / key).read_bytes()
        if entry[:_DIGEST_SIZE] == _seal(key, entry[_DIGEST_SIZE:]):
            return entry[_DIGEST_SIZE:]
    code = codegen.compile_kernel(kernel)
    with contextlib.suppress(OSError, RuntimeError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(directory() / key, _seal(key, code) + code)
    return code


def directory() -> Path:
    if chosen := os.environ.get("DELTAWAVE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "deltawave"


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


@functools.cache
def source_digest(package: ModuleType) -> str:
    sources = sorted(Path(package.__path__[0]).rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
