"""Compiled kernels on disk. Whatever goes wrong here only costs a compilation."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from deltawave import compiler
from deltawave.compiler import codegen
from deltawave.compiler.ir import Kernel
from deltawave.runtime.files import write_atomically

_DIGEST_SIZE = hashlib.sha256().digest_size


def binary(kernel: Kernel) -> bytes:
    """The kernel's code, from the cache if it is there and whole."""
    key = hashlib.sha256(f"{_compiler_digest()} {codegen.LLVM_VERSION}\n{kernel.text}".encode()).hexdigest()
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
def _compiler_digest() -> str:
    """The kernel's text covers all that comes before lowering; this covers the lowering."""
    sources = sorted(Path(compiler.__file__).parent.glob("*.py*"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
