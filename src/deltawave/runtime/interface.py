"""What every back end offers."""

from __future__ import annotations

import copy
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeAlias

from deltawave.compiler.ir import Kernel
from deltawave.compiler.targets import Target

Launch: TypeAlias = Callable[[Sequence[int]], None]
"""Runs a kernel on the buffers at these addresses."""


class Runtime(ABC):
    """A device. `device` is PyTorch's name for the memory that its kernels take."""

    def __init__(self, target: Target, device: str, name: str) -> None:
        self.target, self.device, self.name = target, device, name
        self.compiles_ahead = True
        """Whether a layer's first call also compiles what its later ones may need. A sweep has no use for that."""
        self._loaded: dict[Kernel, Any] = {}
        self._loading = threading.Lock()

    def load(self, kernels: Sequence[Kernel]) -> None:
        """Compile whichever of these are new, so that launching them later compiles nothing."""
        with self._loading:
            new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._loaded]
            if not new:
                return
            with ThreadPoolExecutor(len(new)) as threads:  # LLVM and the driver work outside the GIL.
                try:
                    functions = threads.map(self._load, new)
                except RuntimeError:  # Once the main thread has ended, Python starts no others.
                    functions = map(self._load, new)
                self._loaded.update(zip(new, functions, strict=True))

    def bind(self, kernel: Kernel, grid: int, scalars: Mapping[str, float], sizes: Sequence[int]) -> Launch:
        """Fix all of a launch but its addresses. `sizes` are the bytes that each buffer spans."""
        self.load([kernel])
        return self._bind(kernel, self._loaded[kernel], grid, scalars, sizes)

    @abstractmethod
    def _load(self, kernel: Kernel) -> Any: ...

    @abstractmethod
    def _bind(
        self, kernel: Kernel, function: Any, grid: int, scalars: Mapping[str, float], sizes: Sequence[int]
    ) -> Launch: ...

    @property
    def memory_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    @property
    def processors(self) -> int:
        """A GPU's multiprocessors or compute units. One that is only simulated, or exported for, has an H100's."""
        return 132

    def without_dependent_launch(self) -> Runtime:
        """The same device, with kernels that start only when the one before has finished."""
        twin = copy.copy(self)
        twin.target = replace(self.target, dependent_launch=False)
        return twin

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """A way to repeat `work` that leaves out as much of the host's part as the device allows."""
        return work

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on `work`."""
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def pack_arguments(kernel: Kernel, scalars: Mapping[str, float]) -> bytes:
    """The kernel's arguments, with room at the front for the addresses."""
    return kernel.arguments.pack(*[0] * len(kernel.buffers), *(scalars[name] for name, _ in kernel.scalars))
