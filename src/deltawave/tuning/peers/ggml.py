"""llama.cpp's `ggml_gated_delta_net`, through the libraries beside a `llama-cli` on the PATH.

ggml aborts the process on arguments that it does not expect, so `usable_directory` first tries it in a child.
"""

from __future__ import annotations

import ctypes
import functools
import shutil
import subprocess
import sys
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING

from deltawave.tuning.peers.common import Unavailable

if TYPE_CHECKING:
    from torch import Tensor

_F32 = 0
_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"


class _InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", c_void_p), ("no_alloc", ctypes.c_bool))


class Context:
    """An arena of f32 tensors, and the graphs over them."""

    def __init__(self, directory: Path, size: int) -> None:
        self._base, self._cpu = (
            ctypes.CDLL(str(directory / f"libggml-{part}{_SUFFIX}"), ctypes.RTLD_GLOBAL) for part in ("base", "cpu")
        )
        for name in ("init", "new_tensor_4d", "gated_delta_net", "new_graph", "get_data"):
            getattr(self._base, f"ggml_{name}").restype = c_void_p
        self._arena = c_void_p(self._base.ggml_init(_InitParams(size, None, False)))

    def __del__(self) -> None:
        if hasattr(self, "_arena"):
            self._base.ggml_free(self._arena)

    def tensor(self, shape: Sequence[int]) -> c_void_p:
        return c_void_p(self._base.ggml_new_tensor_4d(self._arena, _F32, *map(c_int64, reversed(shape))))

    def floats(self, tensor: c_void_p, size: int) -> Tensor:
        import torch  # The trial in a child process does without it.

        return torch.frombuffer(
            (ctypes.c_float * size).from_address(self._base.ggml_get_data(tensor)), dtype=torch.float32
        )

    def copy_of(self, source: Tensor, shape: Sequence[int]) -> c_void_p:
        tensor = self.tensor(shape)
        self.floats(tensor, source.numel()).copy_(source.flatten())
        return tensor

    def step(self, operands: Sequence[c_void_p]) -> tuple[c_void_p, c_void_p]:
        """The graph of one step, and its result: the output, then the new state."""
        result = c_void_p(self._base.ggml_gated_delta_net(self._arena, *operands, c_int64(1)))
        graph = c_void_p(self._base.ggml_new_graph(self._arena))
        self._base.ggml_build_forward_expand(graph, result)
        return graph, result

    def compute(self, graph: c_void_p, threads: int) -> None:
        if status := self._cpu.ggml_graph_compute_with_ctx(self._arena, graph, threads):
            raise RuntimeError(f"ggml_graph_compute_with_ctx returned {status}")


def operand_shapes(rows: int, heads: int, size: int, decays: int, tokens: int = 1) -> list[list[int]]:
    """Of q, k, v, g, beta and the state."""
    return [
        *([rows, tokens, heads, width] for width in (size, size, size, decays, 1)),
        [1, rows, 1, heads * size * size],
    ]


@functools.cache
def usable_directory() -> Path:
    program = shutil.which("llama-cli")
    beside = [] if program is None else [Path(program).resolve().parent, Path(program).resolve().parents[1] / "lib"]
    directory = next((place for place in beside if (place / f"libggml-cpu{_SUFFIX}").exists()), None)
    if directory is None:
        raise Unavailable("not installed")
    trial = subprocess.run([sys.executable, "-m", __name__, directory], capture_output=True, text=True, timeout=60)
    if trial.returncode:
        raise RuntimeError(f"this build's operator is not that of b9222: {trial.stderr.strip()[-200:]}")
    return directory


if __name__ == "__main__":
    context = Context(Path(sys.argv[1]), 1 << 24)
    context.compute(context.step([context.tensor(shape) for shape in operand_shapes(2, 2, 8, 1)])[0], 1)
