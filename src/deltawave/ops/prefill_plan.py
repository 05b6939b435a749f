"""From a checked prefill to its plan: the kernels, their grids and the workspace."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from deltawave.dispatch.ids import PinRefused
from deltawave.dispatch.prefill import choose_prefill, piece_tokens, possible_sizes, size_of
from deltawave.dispatch.select import check_cpu_pin
from deltawave.kernels.prefill.launches import Pipeline, Scratch, Stage, Unit, cpu_stages, cpu_workspace
from deltawave.kernels.prefill.passes import STRETCH
from deltawave.kernels.request import LayerSignature
from deltawave.kernels.rows import count_stretches, grid_rows
from deltawave.ops import checks
from deltawave.ops.layer import LayerCall
from deltawave.ops.plan import Arrangement, Plan
from deltawave.ops.views import View, has_vectors

_MAX_GRID = (1 << 31) - 1
_stages = functools.cache(Pipeline.stages)  # Every new length makes a plan.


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
    runtime, vectors = call.runtime, {name: view for name, view in call.views.items() if name in call.vectors}
    if names := frozenset(name for name, view in vectors.items() if not has_vectors(view, runtime.target.is_gpu)):
        call.refuse_overlap()
        return NeedsCopies(names)
    signature = replace(signature, tokens="ragged" if signature.tokens == "ragged" else "uniform")
    if not runtime.target.is_gpu:
        check_cpu_pin(pin)
        call, signature = _with_workspace(call, signature, cpu_workspace(signature.request))
        return _plan(call, signature, cpu_stages(signature, runtime.target))

    q, k, v = (call.views[name].dtype for name in "qkv")
    strength = call.scalars.get("beta_scale") if signature.l2norm else None  # Only a gate has a beta_scale.
    choices = choose_prefill(signature.request, runtime.target, (q, k, v), strength, pin)
    pipelines = {size: choice.pipeline for size, choice in choices.items()}
    if layer.snapshots is not None:
        if pipelines["few"].cuts_rows:
            raise PinRefused(f"config {pin!r}: rows that are cut into pieces take no snapshots")
        pipelines["long"] = pipelines["few"]
    heads = signature.request.value_heads
    size = size_of(call.rules.rows, _all_tokens(call), heads, runtime.processors)
    chosen, possible = (
        pipelines[size],
        [pipelines[x] for x in sorted(possible_sizes(heads, runtime.processors) | {size})],
    )
    # All get the same operands, though some stay empty, so that they share the kernels that they have in common.
    needs = {name: scratch for x in possible for name, scratch in x.workspace.items()}
    if chosen.cuts_rows:
        length = piece_tokens(call.rules.rows, _all_tokens(call), chosen.groups, runtime.processors)
        call = replace(call, scalars={**call.scalars, "piece_tokens": length})
    call, signature = _with_workspace(call, signature, needs)
    pipelines_ahead = possible if runtime.compiles_ahead else [chosen]
    runtime.load([stage.kernel for x in pipelines_ahead for stage in _stages(x, signature, runtime.target)])
    return _plan(call, signature, _stages(chosen, signature, runtime.target))


def _with_workspace(
    call: Arrangement, signature: LayerSignature, needs: Mapping[str, Scratch]
) -> tuple[Arrangement, LayerSignature]:
    counts, views = _counts(call, signature), {}
    for name, (dtype, shape, unit) in needs.items():
        shape = (*call.views["q"].shape[:2], *shape) if unit == "token" else (counts[unit] * shape[0], *shape[1:])
        views[name] = View(name, dtype, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), address=0)
    call = replace(call, views={**call.views, **views}, workspace=tuple(views))
    # Offsets have 64 bits, so that no length calls for another kernel.
    operands = tuple((name, replace(operand, compact=False)) for name, operand in call.operands(dense=True))
    return call, replace(signature, operands=operands)


def _plan(call: Arrangement, signature: LayerSignature, stages: list[Stage]) -> Plan:
    counts = _counts(call, signature)
    launches = [(stage.kernel, stage.groups * counts[stage.per]) for stage in stages]
    if (grid := max(grid for _, grid in launches)) > _MAX_GRID:
        raise ValueError(f"q has {_all_tokens(call)} tokens, which need {grid} workgroups; the limit is 2^31 - 1")
    return Plan(call, launches)


def _counts(call: Arrangement, signature: LayerSignature) -> Mapping[Unit, int]:
    rows, tokens, length = call.rules.rows, call.rules.tokens, int(call.scalars.get("piece_tokens", 0))
    return {
        "row": grid_rows(signature, rows),
        "stretch": count_stretches(signature, rows, tokens, STRETCH),
        "piece": count_stretches(signature, rows, tokens, length) if length else 0,
    }


def _all_tokens(call: Arrangement) -> int:
    return math.prod(call.views["q"].shape[:2])
