"""Which kernels make up one call."""

from __future__ import annotations

from deltawave.compiler.ir import Kernel
from deltawave.compiler.targets import Target
from deltawave.kernels.conv_stage import key_taps_kernel
from deltawave.kernels.cpu import decode as cpu
from deltawave.kernels.gpu import decode as gpu
from deltawave.kernels.request import LayerSignature
from deltawave.kernels.spec import Spec


def decode_launches(signature: LayerSignature, spec: Spec | None, target: Target) -> list[tuple[Kernel, int]]:
    """The kernels in the order of their launches, each with its workgroups per row. The CPU has no spec."""
    request = signature.request
    if spec is None:
        return [(cpu.decode_kernel(signature, target), cpu.tasks_per_row(request))]
    main = gpu.decode_kernel(signature, spec), spec.groups_per_row
    return [main, (key_taps_kernel(signature, target), request.key_heads)] if spec.defers_key_taps else [main]
