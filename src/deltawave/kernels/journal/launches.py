"""Which kernel serves a device. The CPU has no spec."""

from __future__ import annotations

from typing import Literal

from deltawave.compiler.ir import Kernel
from deltawave.compiler.targets import Target
from deltawave.kernels.journal import cpu
from deltawave.kernels.journal.gpu import kernels as gpu
from deltawave.kernels.journal.spec import JournalSpec
from deltawave.kernels.request import LayerSignature


def journal_launch(
    job: Literal["decode", "flush"], signature: LayerSignature, spec: JournalSpec | None, target: Target
) -> tuple[Kernel, int]:
    """The kernel, and its workgroups per row."""
    request = signature.request
    if spec is None:
        return (cpu.decode_kernel if job == "decode" else cpu.flush_kernel)(signature, target), request.key_heads
    return (gpu.decode_kernel if job == "decode" else gpu.flush_kernel)(signature, spec), request.value_heads
