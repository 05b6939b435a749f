"""A GPU's kernels on tensors in host memory. Tests choose it; no user's call ever does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from deltawave.compiler.ir import Kernel
from deltawave.compiler.simulator import simulate
from deltawave.compiler.targets import Target
from deltawave.runtime.interface import Launch, Runtime


class SimulatorRuntime(Runtime):
    def __init__(self, target: Target) -> None:
        super().__init__(target, "cpu", f"simulated {target.name}")

    def _load(self, kernel: Kernel) -> Any:
        return kernel

    def _bind(
        self, kernel: Kernel, function: Any, grid: int, scalars: Mapping[str, float], sizes: Sequence[int]
    ) -> Launch:
        return lambda addresses: simulate(kernel, grid, list(zip(addresses, sizes, strict=True)), scalars)
