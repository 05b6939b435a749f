"""Which kernels make up a prefill, and the workspace between them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from deltawave.compiler.ir import BF16, F16, F32, I32, DType, Kernel
from deltawave.compiler.targets import Target
from deltawave.kernels.cpu.prefill import prefill_kernel
from deltawave.kernels.gpu.decode import decode_kernel
from deltawave.kernels.prefill import passes
from deltawave.kernels.prefill.chunked import chunked_kernel
from deltawave.kernels.prefill.spec import MAX_STRENGTH, ChunkSpec, Precision
from deltawave.kernels.request import LayerSignature, Request
from deltawave.kernels.spec import Spec
from deltawave.kernels.taps_stage import taps_groups_per_row, taps_kernel


class Stage(NamedTuple):
    kernel: Kernel
    per_row: int = 0
    per_stretch: int = 0
    """The grid is this for each of `rows.count_stretches`, or else `per_row` for each of `rows.grid_rows`."""


@dataclass(frozen=True)
class Route:
    """How a GPU takes a layer, as far as its types and its gate decide."""

    request: Request
    precisions: tuple[Precision, ...]
    """Of the chunked kernels, in order. With none, the recurrence goes token by token."""
    inputs: tuple[DType, DType, DType]
    """The types in which q, k and v reach the recurrence."""
    output: DType

    @staticmethod
    def of(request: Request, inputs: tuple[DType, DType, DType], strength: float | None, *, chunked: bool) -> Route:
        """`strength` is the extreme of beta |k|^2, if the gate and the l2norm fix it."""
        is_mild = strength is not None and 0 <= strength <= MAX_STRENGTH
        precisions: tuple[Precision, ...] = ("single", "split")
        if not chunked or F32 in inputs:
            precisions = ()
        elif strength is not None and not is_mild:
            precisions = ("split",)
        elif is_mild and request.kind == "gdn":
            precisions = ("single",)
        # Rounded keys would leave a trace in the state that piles up; q and v matter only to strong writes.
        others = BF16 if precisions and is_mild else F32
        return Route(request, precisions, (others, F32, others) if request.conv else inputs, inputs[2])

    @property
    def recurrence(self) -> Request:
        """What is left between the conv's pass and the norm's."""
        return replace(self.request, conv=False, norm=False)

    @property
    def workspace(self) -> dict[str, DType]:
        """`convolved_x` has the shape of x, `raw` that of the output, and `redo` an element for each head of a row."""
        needs = {f"convolved_{x}": dtype for x, dtype in zip("qkv", self.inputs, strict=True) if self.request.conv}
        # Before its norm, an output may be too small for f16.
        needs |= {"raw": F32} if self.request.norm and self.output is F16 else {}
        return needs | ({"redo": I32} if len(self.precisions) > 1 else {})


def gpu_stages(signature: LayerSignature, route: Route, specs: tuple[ChunkSpec, ...] | Spec) -> list[Stage]:
    request, target = route.request, (specs if isinstance(specs, Spec) else specs[0]).target
    raw = "raw" if "raw" in route.workspace else "out"
    aliases = (*((x, f"convolved_{x}") for x in "qkv" if request.conv), ("out", raw))
    inner = replace(signature, request=route.recurrence, aliases=aliases)
    stages = []
    if request.conv:
        stages.append(Stage(passes.conv_kernel(signature, target), per_stretch=passes.conv_groups(request)))
        stages.append(Stage(taps_kernel(signature, target), taps_groups_per_row(request)))
    if isinstance(specs, Spec):
        stages.append(Stage(decode_kernel(inner, specs), specs.groups_per_row))
    else:
        stages += [Stage(chunked_kernel(inner, spec), spec.groups_per_row) for spec in specs]
    if request.norm:
        normed = replace(signature, aliases=(("raw", raw),))
        stages.append(Stage(passes.norm_kernel(normed, target), per_stretch=request.value_heads))
    return stages


def cpu_stages(signature: LayerSignature, target: Target) -> list[Stage]:
    request = signature.request
    stages = [Stage(prefill_kernel(signature, target), request.value_heads)]
    return [*stages, Stage(taps_kernel(signature, target), taps_groups_per_row(request))] if request.conv else stages
