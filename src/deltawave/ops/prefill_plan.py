"""From a checked prefill to its plan: the kernels, their grids and the workspace."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from deltawave.dispatch.ids import PinRefused
from deltawave.dispatch.prefill import choose_prefill, piece_tokens, possible_sizes, size_of
from deltawave.dispatch.select import check_cpu_pin
from deltawave.kernels.prefill.launches import cpu_stages, cpu_workspace
from deltawave.ops import checks
from deltawave.ops.layer import LayerCall
from deltawave.ops.plan import Plan
from deltawave.ops.staged_plan import (
    all_tokens,
    for_any_length,
    plan_stages,
    refuse_too_long,
    stages_of,
    with_workspace,
)
from deltawave.ops.views import has_vectors


class NeedsCopies(NamedTuple):
    """The inputs, or `out`, whose channels are not adjacent and aligned.

    They are copied. Reading them singly would be slower, and a second set of kernels would double the first call.
    """

    names: frozenset[str]


def plan_prefill(layer: LayerCall, pin: str | None, validate: bool) -> Plan | NeedsCopies:
    """Pick this call's kernels, and compile those for every other number of rows and tokens."""
    checks.instance("config", pin, str)
    checks.instance("validate", validate, bool, optional=False)
    call, signature = layer.arrange()
    refuse_too_long(call)
    runtime, vectors = call.runtime, {name: view for name, view in call.views.items() if name in call.vectors}
    if names := frozenset(name for name, view in vectors.items() if not has_vectors(view, runtime.target.is_gpu)):
        call.refuse_overlap()
        return NeedsCopies(names)
    signature = replace(signature, tokens="ragged" if signature.tokens == "ragged" else "uniform")
    if not runtime.target.is_gpu:
        check_cpu_pin(pin)
        call = with_workspace(call, signature, cpu_workspace(signature.request))
        signature = for_any_length(call, signature)
        return plan_stages(call, signature, cpu_stages(signature, runtime.target))

    q, k, v = (call.views[name].dtype for name in "qkv")
    strength = call.scalars["beta_scale"] if signature.l2norm and signature.has_raw_beta else None
    choices = choose_prefill(signature.request, runtime.target, (q, k, v), strength, pin)
    pipelines = {size: choice.pipeline for size, choice in choices.items()}
    if layer.snapshots is not None:
        if pipelines["few"].cuts_rows:
            raise PinRefused(f"config {pin!r}: rows that are cut into pieces take no snapshots")
        pipelines["long"] = pipelines["few"]
    heads = signature.request.value_heads
    size = size_of(call.rules.rows, all_tokens(call), heads, runtime.processors)
    chosen, possible = (
        pipelines[size],
        [pipelines[x] for x in sorted(possible_sizes(heads, runtime.processors) | {size})],
    )
    # All get the same operands, though some stay empty, so that they share the kernels that they have in common.
    needs = {name: scratch for x in possible for name, scratch in x.workspace.items()}
    if chosen.cuts_rows:
        length = piece_tokens(call.rules.rows, all_tokens(call), chosen.groups, runtime.processors)
        call = replace(call, scalars={**call.scalars, "piece_tokens": length})
    call = with_workspace(call, signature, needs)
    signature = for_any_length(call, signature)
    pipelines_ahead = possible if runtime.compiles_ahead else [chosen]
    runtime.load([stage.kernel for x in pipelines_ahead for stage in stages_of(x, signature, runtime.target)])
    return plan_stages(call, signature, stages_of(chosen, signature, runtime.target))
