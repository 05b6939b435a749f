"""Which kernels make up a call of many tokens, and the workspace between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from deltawave.compiler.ir import BF16, F32, I32
from deltawave.compiler.targets import Target
from deltawave.kernels.conv.final_state import final_state_groups, final_state_kernel
from deltawave.kernels.decode.gpu.kernel import decode_kernel
from deltawave.kernels.decode.spec import Spec
from deltawave.kernels.formula import ROWS, TOKENS, Formula
from deltawave.kernels.layer.operands import CONVOLVED, LOW_HALF
from deltawave.kernels.layer.rows import search_steps
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.plan import Launch, Limit, Scalars, Scratch, Variant
from deltawave.kernels.prefill.cpu.kernel import prefill_kernel
from deltawave.kernels.prefill.gpu import conv_and_norm, jobs, pieces
from deltawave.kernels.prefill.gpu.chain import chain_groups, chain_kernel
from deltawave.kernels.prefill.gpu.kernel import chunked_kernel
from deltawave.kernels.prefill.route import Route
from deltawave.kernels.prefill.spec import ChunkSpec

LIMITS = (Limit(TOKENS, 1 << 30, "q has {tokens} tokens; the limit is 2^30"),)
"""So that looking a few chunks ahead cannot overflow."""
_STACK_BYTES = 72 << 10
_SCALARS: Scalars = {"search_steps": search_steps}


def token_by_token(signature: LayerSignature, spec: Spec | None, target: Target) -> Variant:
    """In f32 throughout: on the CPU, or by decode's kernel. What the spec lacks of conv and norm are passes."""
    if spec is None:
        return _on_cpu(signature, target)
    if spec.request.fused:
        return _in_one_kernel(signature.for_any_length({}), spec, target)
    request, route = signature.request, Route.of(signature, chunked=False)
    workspace = convolved(signature, route) | _raw(signature, route)
    wired = _wired(signature, workspace)
    launches = [
        *conv_pass(signature, route, target),
        Launch(decode_kernel(wired.recurrence, spec), wired.grid_rows * spec.groups_per_row),
        *_norm_pass(signature, route, target),
        *([_final_conv_state(signature.for_any_length({}), target)] if request.conv else []),
    ]
    return Variant(launches, workspace, _SCALARS)


def chunked(signature: LayerSignature, spec: ChunkSpec, redo: ChunkSpec | None, processors: int) -> Variant:
    """A kernel has only the workspace that it needs, so that calls of every size share the one that redoes heads."""
    spec, route, target = replace(spec, may_norm=redo is None or redo.norms), spec.route, spec.target
    marks = {"redo": Scratch(I32, signature.grid_rows, (spec.request.value_heads,))} if redo else {}

    def needs(kernel: ChunkSpec) -> dict[str, Scratch]:
        inputs = {} if kernel.convolves else convolved(signature, route)
        return inputs | ({} if kernel.norms else _raw(signature, route)) | marks

    workspace, scalars, launches = needs(spec), _SCALARS, [] if spec.convolves else conv_pass(signature, route, target)
    if spec.tile.pieces:
        workspace |= pieces.workspace(signature, has_margins=bool(redo))
        scalars = {**scalars, **pieces.scalars(signature, spec, processors)}
    launches += (_in_pieces if spec.tile.pieces else _in_rows)(_wired(signature, workspace), spec)
    norm = [] if spec.norms else _norm_pass(signature, route, target)
    again = _in_rows(_wired(signature, needs(redo)), redo) if redo else []
    launches += norm + again if redo and redo.norms else again + norm
    if spec.request.conv:
        launches.append(_final_conv_state(signature.for_any_length({}), target))
    return Variant(launches, workspace, scalars)


def _in_rows(signature: LayerSignature, spec: ChunkSpec) -> list[Launch]:
    return [Launch(chunked_kernel(signature, spec, jobs.row), signature.grid_rows * spec.groups)]


def _in_pieces(signature: LayerSignature, spec: ChunkSpec) -> list[Launch]:
    count = pieces.count(signature)
    return [
        Launch(chunked_kernel(signature, spec, jobs.lead), count * spec.summary.groups),
        Launch(chain_kernel(signature, spec.target), ROWS * chain_groups(spec.request)),
        Launch(chunked_kernel(signature, spec, jobs.rest), count * spec.groups),
        Launch(pieces.commit_kernel(signature, spec.target), ROWS * pieces.commit_groups(spec.request)),
    ]


def conv_pass(signature: LayerSignature, route: Route, target: Target) -> list[Launch]:
    if not signature.request.conv:
        return []
    kernel = conv_and_norm.conv_kernel(signature.for_any_length(convolved(signature, route)), target)
    return [Launch(kernel, _stretches(signature) * conv_and_norm.conv_groups(signature.request))]


def _norm_pass(signature: LayerSignature, route: Route, target: Target) -> list[Launch]:
    if not signature.request.norm:
        return []
    raw = _raw(signature, route)
    kernel = conv_and_norm.norm_kernel(signature.for_any_length(raw).wired({} if raw else {"raw": "out"}), target)
    return [Launch(kernel, _stretches(signature) * signature.request.value_heads)]


def _stretches(signature: LayerSignature) -> Formula:
    return signature.stretches(conv_and_norm.STRETCH)


def convolved(signature: LayerSignature, route: Route) -> dict[str, Scratch]:
    """What the conv's pass writes."""
    types = dict(zip("qkv", route.inputs, strict=True)) | dict.fromkeys(
        LOW_HALF.values() if route.has_lows else (), BF16
    )
    return {CONVOLVED[x]: signature.by_token(x, dtype) for x, dtype in types.items() if signature.request.conv}


def _raw(signature: LayerSignature, route: Route) -> dict[str, Scratch]:
    """What the norm's pass reads, unless that is `out`.

    Before its norm, an output may be too small for f16; and token by token, nothing else is rounded.
    """
    dtype = BF16 if route.precisions else F32
    return {"raw": signature.by_token("v", dtype)} if signature.request.norm and dtype is not route.output else {}


def _wired(signature: LayerSignature, workspace: Mapping[str, Scratch]) -> LayerSignature:
    """The recurrence reads what the conv's pass wrote, and writes what the norm's will read."""
    names = {**CONVOLVED, "out": "raw"}
    return signature.for_any_length(workspace).wired({name: x for name, x in names.items() if x in workspace})


def _in_one_kernel(signature: LayerSignature, spec: Spec, target: Target) -> Variant:
    main = Launch(decode_kernel(signature, spec), signature.grid_rows * spec.groups_per_row)
    return Variant([main, _final_conv_state(signature, target)] if spec.defers_key_shift else [main])


def _on_cpu(signature: LayerSignature, target: Target) -> Variant:
    """A state that is too large for a small thread's stack goes into the workspace."""
    request, rows = signature.request, signature.grid_rows
    elements = request.key_dim * request.value_dim
    workspace = (
        {"slabs": Scratch(F32, rows, (request.value_heads, elements))} if elements * F32.size > _STACK_BYTES else {}
    )
    signature = signature.for_any_length(workspace)
    main = Launch(prefill_kernel(signature, target), rows * request.value_heads)
    return Variant([main, _final_conv_state(signature, target)] if request.conv else [main], workspace)


def _final_conv_state(signature: LayerSignature, target: Target) -> Launch:
    return Launch(final_state_kernel(signature, target), signature.grid_rows * final_state_groups(signature.request))
