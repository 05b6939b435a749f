"""The launches and the workspace of the backward pass on matrix instructions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from deltawave.compiler.ir import BF16, I32
from deltawave.compiler.targets import Target
from deltawave.kernels.backward.last_passes import LastPasses
from deltawave.kernels.backward.matrix import checkpoints, gates, lane, memory, scans
from deltawave.kernels.backward.matrix.norm import norm_kernel
from deltawave.kernels.backward.matrix.stretch import stretch_kernel
from deltawave.kernels.backward.operands import SHARES
from deltawave.kernels.family import Choice
from deltawave.kernels.formula import Formula
from deltawave.kernels.layer.operands import CONVOLVED
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.plan import Launch, Plan, Scalars, Scratch, Variant
from deltawave.kernels.prefill import passes as prefill
from deltawave.kernels.prefill.family import PREFILL, REDO_TILE, nearest_fitting
from deltawave.kernels.prefill.gpu.kernel import Work, chunked_kernel
from deltawave.kernels.prefill.registers import SIMD_UNITS
from deltawave.kernels.prefill.spec import ChunkSpec, ChunkTile


def takes(signature: LayerSignature, target: Target, forward: Sequence[Choice]) -> bool:
    """`forward` has prefill's choices. RDNA's tiles do not deal their columns out in quartets."""
    has_quartets = target.matrix in ("mma.sync", "mfma")
    return forward[-1].family is PREFILL and has_quartets and signature.request.key_dim <= lane.MAX_KEY_DIM


def plan(signature: LayerSignature, forward: Sequence[Choice], processors: int) -> Plan:
    """The scans take prefill's tiles for whole rows: that for few, and that for many."""
    specs = [replace(x.spec, tile=_scan_tile(x.spec.tile)) for x in forward[-2:]]
    groups = specs[0].groups * (2 if _scans_together(signature) else 1)

    def select(rows: int, tokens: int) -> int:
        return 0 if 0 < rows * groups <= processors else len(specs) - 1

    bands = {select(0, 0), select(1, 1)}
    return Plan({x: functools.partial(_variant, signature, specs[x], processors) for x in bands}, select)


def _scan_tile(tile: ChunkTile) -> ChunkTile:
    """A scan's consumers need more registers than prefill's. Only a part of a head leaves room for many producers."""
    return tile._replace(fused=False, pieces=False, producers=min(tile.producers, SIMD_UNITS * tile.parts))


def _variant(signature: LayerSignature, spec: ChunkSpec, processors: int) -> Variant:
    request, target, stretches = signature.request, spec.target, signature.stretches(checkpoints.STRETCH)
    terms = dict.fromkeys(("A_log", "dt_bias"), stretches * gates.terms_per_stretch(request))
    last = LastPasses(signature, target, 1, terms | {"norm_weight": stretches * request.value_heads})
    workspace, aliases = _workspace(signature, spec, last)
    wired = signature.for_any_length(workspace).wired(aliases)
    launches = [
        *prefill.conv_pass(signature, spec.route, target),
        *_scans(wired, spec),
        Launch(stretch_kernel(wired, target.with_wgmma if spec.tile.wgmma else target), Formula.of("workgroups")),
        *last.launches,
    ]
    items, resident = stretches * request.key_heads, processors * lane.residents(request)
    scalars: Scalars = {
        "workgroups": lambda rows, tokens: min(items({"rows": rows, "tokens": tokens}), resident),
        "stretch_heads": items,
        "scan_heads": signature.grid_rows * request.value_heads,
    }
    return Variant(launches, workspace, {**scalars, **last.scalars})


def _workspace(
    signature: LayerSignature, spec: ChunkSpec, last: LastPasses
) -> tuple[dict[str, Scratch], dict[str, str]]:
    """With the aliases. `d_raw` is dO, which behind a norm takes the place of O."""
    request, convolved = signature.request, prefill.convolved(signature, spec.route)
    aliases = last.direct | {name: x for name, x in CONVOLVED.items() if x in convolved}
    aliases |= {"d_raw": "raw", "d_raw_low": "raw_low"} if request.norm else {"d_raw": "d_out"}
    like_v = ["residuals", "residuals_low", "d_updates_low", *["raw", "raw_low"] * request.norm]
    if signature.type_of("v") is BF16:  # The gradient of v then takes its place.
        aliases["d_updates"] = aliases.get(SHARES["v"], SHARES["v"])
    else:
        like_v.append("d_updates")
    workspace = last.workspace | convolved | memory.workspace(signature, spec.target)
    workspace |= dict.fromkeys(("states", "d_states"), checkpoints.workspace(signature))
    workspace |= dict.fromkeys(like_v, signature.by_token("v", BF16))
    if len(spec.route.precisions) > 1:
        workspace |= dict.fromkeys(("redo", "redo_reverse"), Scratch(I32, signature.grid_rows, (request.value_heads,)))
    return workspace, aliases


def _scans(signature: LayerSignature, spec: ChunkSpec) -> list[Launch]:
    """As in prefill, a second kernel may redo heads with split operands."""

    def launches(work: Work, first: ChunkSpec, count: int = 1) -> list[Launch]:
        again = [replace(first, tile=REDO_TILE, precision="split")] if "redo" in signature else []
        specs = map(nearest_fitting, (first, *again))
        return [Launch(chunked_kernel(signature, x, work), signature.grid_rows * x.groups * count) for x in specs]

    forward, request = replace(spec, scan="forward"), signature.request
    if _scans_together(signature):
        return launches(scans.both, forward, 2)
    groups = signature.stretches(checkpoints.STRETCH) * request.value_heads
    norm = [Launch(norm_kernel(signature, spec.target), groups)] if request.norm else []
    inputs = *spec.route.inputs[:2], BF16 if request.norm else signature.type_of("d_out")
    reverse = replace(spec, scan="reverse", route=spec.route._replace(inputs=inputs))
    return [*launches(scans.forward, forward), *norm, *launches(scans.reverse, reverse)]


def _scans_together(signature: LayerSignature) -> bool:
    """In one launch they share their stages, so dO has to have the type of v."""
    return not signature.request.fused and signature.type_of("d_out") is signature.type_of("v")
