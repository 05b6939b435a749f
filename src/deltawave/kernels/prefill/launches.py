"""Which kernels make up a prefill, and the workspace between them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from deltawave.compiler.ir import BF16, F16, F32, I32, DType, Kernel
from deltawave.compiler.targets import Target
from deltawave.kernels.cpu.prefill import prefill_kernel
from deltawave.kernels.gpu.decode import decode_kernel
from deltawave.kernels.prefill import passes, pieces
from deltawave.kernels.prefill.chunked import chunked_kernel
from deltawave.kernels.prefill.spec import MAX_STRENGTH, ChunkSpec, Precision
from deltawave.kernels.request import LayerSignature, Request
from deltawave.kernels.spec import Spec
from deltawave.kernels.taps_stage import taps_groups_per_row, taps_kernel

_STACK_BYTES = 72 << 10

Unit: TypeAlias = Literal["row", "stretch", "piece", "token"]
"""What a grid or a workspace grows with: `rows.grid_rows`, `rows.count_stretches` of either size, or the tokens."""
Inputs: TypeAlias = tuple[DType, DType, DType]
"""The types of q, k and v."""


class Stage(NamedTuple):
    kernel: Kernel
    groups: int
    per: Unit


class Scratch(NamedTuple):
    """A tensor of the workspace. Unless it is per token, its first axis takes in the unit's."""

    dtype: DType
    shape: tuple[int, ...]
    per: Unit


@dataclass(frozen=True)
class Route:
    """How a GPU takes a layer, as far as its types and its gate decide."""

    request: Request
    precisions: tuple[Precision, ...]
    """Of the chunked kernels, in order. With none, the recurrence goes token by token."""
    inputs: Inputs
    """As they reach the recurrence."""
    has_lows: bool
    """See `ChunkSpec.has_lows`."""
    output: DType

    @staticmethod
    def of(request: Request, inputs: Inputs, strength: float | None, *, chunked: bool = True) -> Route:
        """`strength` is the extreme of beta |k|^2, if the gate and the l2norm fix it."""
        is_mild = strength is not None and 0 <= strength <= MAX_STRENGTH
        precisions: tuple[Precision, ...] = ("single", "split") if strength is None or is_mild else ("split",)
        if not chunked or F32 in inputs:
            precisions = ()
        if not request.conv:
            return Route(request, precisions, inputs, False, inputs[2])
        # Only v may be rounded on its way from the conv, and only if no write is strong.
        keys = BF16 if precisions and request.kind == "gdn" else F32
        return Route(
            request, precisions, (keys, keys, BF16 if precisions and is_mild else F32), keys is BF16, inputs[2]
        )

    @property
    def recurrence(self) -> Request:
        """What is left between the conv's pass and the norm's."""
        return replace(self.request, conv=False, norm=False)


@dataclass(frozen=True)
class Pipeline:
    route: Route
    specs: tuple[ChunkSpec, ...] | Spec
    """The chunked kernels, in order; or decode's, which goes token by token."""

    @property
    def cuts_rows(self) -> bool:
        return not isinstance(self.specs, Spec) and self.specs[0].tile.pieces

    @property
    def groups(self) -> int:
        """The recurrence's workgroups, for each row or each piece."""
        return self.specs.groups_per_row if isinstance(self.specs, Spec) else self.specs[0].groups

    @property
    def workspace(self) -> dict[str, Scratch]:
        route, request, needs = self.route, self.route.request, {}
        heads, size, rows = request.value_heads, request.key_dim, request.value_dim
        keys, values = (request.key_heads, size), (request.key_heads, request.group, rows)
        if request.conv:
            for name, dtype, shape in zip("qkv", route.inputs, (keys, keys, values), strict=True):
                needs[f"convolved_{name}"] = Scratch(dtype, shape, "token")
            needs |= {f"convolved_{name}_low": Scratch(BF16, keys, "token") for name in "qk" if route.has_lows}
        # Before its norm, an output may be too small for f16; and token by token, nothing else is rounded.
        if request.norm and (route.output is F16 or (route.output is BF16 and not route.precisions)):
            needs["raw"] = Scratch(F32, values, "token")
        if len(route.precisions) > 1:
            needs["redo"] = Scratch(I32, (heads,), "row")
        if self.cuts_rows:
            needs["summaries"] = Scratch(F32, (heads, rows + size, size), "piece")
            needs["starts"] = Scratch(F32, (heads, rows, size), "piece")
            needs |= {"margins": Scratch(F32, (heads,), "piece")} if "redo" in needs else {}
        return needs

    def stages(self, signature: LayerSignature, target: Target) -> list[Stage]:
        request, raw = self.route.request, "raw" if "raw" in self.workspace else "out"
        aliases = (*((x.removeprefix("convolved_"), x) for x in self.workspace if "convolved" in x), ("out", raw))
        stages = self._recurrence(replace(signature, request=self.route.recurrence, aliases=aliases), target)
        if request.conv:
            conv = Stage(passes.conv_kernel(signature, target), passes.conv_groups(request), "stretch")
            stages = [conv, _taps_stage(signature, target), *stages]
        if request.norm:
            normed = replace(signature, aliases=(("raw", raw),))
            stages.append(Stage(passes.norm_kernel(normed, target), request.value_heads, "stretch"))
        return stages

    def _recurrence(self, signature: LayerSignature, target: Target) -> list[Stage]:
        if isinstance(self.specs, Spec):
            return [Stage(decode_kernel(signature, self.specs), self.groups, "row")]
        stages = []
        for spec in self.specs:
            if spec.job == "piece":
                summary = spec.summary
                stages.append(Stage(chunked_kernel(signature, summary), summary.groups, "piece"))
                stages.append(
                    Stage(pieces.chain_kernel(signature, target), pieces.chain_groups_per_row(spec.request), "row")
                )
            stages.append(
                Stage(chunked_kernel(signature, spec), spec.groups, "piece" if spec.job == "piece" else "row")
            )
        return stages


def cpu_workspace(request: Request) -> dict[str, Scratch]:
    """A state that is too large for a small thread's stack."""
    elements = request.key_dim * request.value_dim
    return {"slabs": Scratch(F32, (request.value_heads, elements), "row")} if elements * F32.size > _STACK_BYTES else {}


def cpu_stages(signature: LayerSignature, target: Target) -> list[Stage]:
    main = Stage(prefill_kernel(signature, target), signature.request.value_heads, "row")
    return [main, _taps_stage(signature, target)] if signature.request.conv else [main]


def _taps_stage(signature: LayerSignature, target: Target) -> Stage:
    return Stage(taps_kernel(signature, target), taps_groups_per_row(signature.request), "row")
