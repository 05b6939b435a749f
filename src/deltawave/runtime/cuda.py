"""NVIDIA GPUs."""

from __future__ import annotations

from deltawave.compiler.targets import nvidia_target
from deltawave.runtime.cuda_driver import CudaDevice
from deltawave.runtime.gpu import GpuRuntime


class CudaRuntime(GpuRuntime):
    def __init__(self, index: int) -> None:
        gpu = CudaDevice(index)
        super().__init__(gpu, index, nvidia_target(*gpu.compute_capability), gpu.name)
