"""Which kernels make up a call of many tokens, and the workspace between them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from deltawave.compiler.ir import BF16, F16, F32, I32
from deltawave.compiler.targets import Target
from deltawave.kernels.conv.final_state import final_state_groups, final_state_kernel
from deltawave.kernels.decode.gpu.kernel import decode_kernel
from deltawave.kernels.decode.spec import Spec
from deltawave.kernels.formula import TOKENS, Formula
from deltawave.kernels.layer.operands import CONVOLVED, LOW_HALF
from deltawave.kernels.layer.rows import search_steps
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.plan import Launch, Limit, Scalars, Scratch, Variant
from deltawave.kernels.prefill.cpu.kernel import prefill_kernel
from deltawave.kernels.prefill.gpu import conv_and_norm, pieces
from deltawave.kernels.prefill.gpu.kernel import chunked_kernel
from deltawave.kernels.prefill.spec import ChunkSpec, Route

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
    workspace = between_passes(signature, Route.of(signature, chunked=False))
    signature = signature.for_any_length(workspace)
    recurrence = Launch(decode_kernel(_wired(signature), spec), signature.grid_rows * spec.groups_per_row)
    return Variant(_with_conv_and_norm(signature, target, [recurrence]), workspace, _SCALARS)


def chunked(signature: LayerSignature, specs: Sequence[ChunkSpec], has_pieces: bool, processors: int) -> Variant:
    """`specs` are the first kernel's, and that of the one that redoes heads.

    With `has_pieces`, another variant cuts rows. This one then has its operands too, though empty, so that the two
    share their other kernels.
    """
    first, target, scalars = specs[0], specs[0].target, dict(_SCALARS)
    workspace, count = between_passes(signature, first.route), Formula.of(0)
    if first.tile.pieces:
        is_ragged, count = signature.tokens == "ragged", signature.stretches(Formula.of("piece_tokens"))
        scalars["piece_tokens"] = functools.partial(pieces.piece_tokens, first.groups, is_ragged, processors)
    if has_pieces:
        heads, size, rows = first.request.value_heads, first.request.key_dim, first.request.value_dim
        workspace["summaries"] = Scratch(F32, count, (heads, rows + size, size))
        workspace["starts"] = Scratch(F32, count, (heads, rows, size))
        workspace |= {"margins": Scratch(F32, count, (heads,))} if "redo" in workspace else {}
    signature = signature.for_any_length(workspace)
    wired, launches = _wired(signature), []
    for spec in specs:
        if spec.tile.pieces:
            launches.append(Launch(chunked_kernel(wired, spec.summary), count * spec.summary.groups))
            launches.append(
                Launch(pieces.chain_kernel(wired, target), wired.grid_rows * pieces.chain_groups(spec.request))
            )
        launches.append(
            Launch(chunked_kernel(wired, spec), (count if spec.tile.pieces else wired.grid_rows) * spec.groups)
        )
    return Variant(_with_conv_and_norm(signature, target, launches), workspace, scalars)


def between_passes(signature: LayerSignature, route: Route) -> dict[str, Scratch]:
    request, workspace = signature.request, {}
    keys, values = (request.key_heads, request.key_dim), (request.key_heads, request.group, request.value_dim)
    by_token = functools.partial(
        Scratch, count=signature.all_tokens, row_length=0 if signature.tokens == "ragged" else TOKENS
    )
    if request.conv:
        for name, dtype, shape in zip("qkv", route.inputs, (keys, keys, values), strict=True):
            workspace[CONVOLVED[name]] = by_token(dtype, shape=shape)
        workspace |= {CONVOLVED[name]: by_token(BF16, shape=keys) for name in LOW_HALF.values() if route.has_lows}
    # Before its norm, an output may be too small for f16; and token by token, nothing else is rounded.
    if request.norm and ((output := signature.type_of("v")) is F16 or (output is BF16 and not route.precisions)):
        workspace["raw"] = by_token(F32, shape=values)
    if len(route.precisions) > 1:
        workspace["redo"] = Scratch(I32, signature.grid_rows, (request.value_heads,))
    return workspace


def _wired(signature: LayerSignature) -> LayerSignature:
    """The recurrence reads what the conv's pass wrote, and writes what the norm's will read."""
    inputs: Mapping[str, str] = {name: scratch for name, scratch in CONVOLVED.items() if scratch in signature}
    return signature.recurrence.wired({**inputs, "out": _raw(signature)})


def _raw(signature: LayerSignature) -> str:
    return "raw" if "raw" in signature else "out"


def _with_conv_and_norm(signature: LayerSignature, target: Target, launches: list[Launch]) -> list[Launch]:
    request, stretches = signature.request, signature.stretches(conv_and_norm.STRETCH)
    if request.conv:
        conv = Launch(conv_and_norm.conv_kernel(signature, target), stretches * conv_and_norm.conv_groups(request))
        launches = [conv, _final_conv_state(signature, target), *launches]
    if request.norm:
        norm = conv_and_norm.norm_kernel(signature.wired({"raw": _raw(signature)}), target)
        launches = [*launches, Launch(norm, stretches * request.value_heads)]
    return launches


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
