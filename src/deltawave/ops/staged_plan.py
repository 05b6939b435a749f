"""Plans of several kernels, with a workspace between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

from deltawave.kernels.prefill.launches import Pipeline, Scratch, Stage, Unit
from deltawave.kernels.prefill.passes import STRETCH
from deltawave.kernels.request import LayerSignature
from deltawave.kernels.rows import count_stretches, grid_rows
from deltawave.ops.plan import Arrangement, Plan
from deltawave.ops.views import View

_MAX_GRID = (1 << 31) - 1
_MAX_TOKENS = 1 << 30
"""So that looking a few chunks ahead cannot overflow."""
stages_of = functools.cache(Pipeline.stages)  # Every new length makes a plan.


def refuse_too_long(call: Arrangement) -> None:
    if call.rules.tokens > _MAX_TOKENS:
        raise ValueError(f"q has {call.rules.tokens} tokens; the limit is 2^30")


def with_workspace(call: Arrangement, signature: LayerSignature, needs: Mapping[str, Scratch]) -> Arrangement:
    counts, views = _counts(call, signature), {}
    for name, (dtype, shape, unit) in needs.items():
        shape = (*call.views["q"].shape[:2], *shape) if unit == "token" else (counts[unit] * shape[0], *shape[1:])
        views[name] = View(name, dtype, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), address=0)
    return replace(call, views={**call.views, **views}, workspace=tuple(views))


def for_any_length(call: Arrangement, signature: LayerSignature, *, dense: bool = True) -> LayerSignature:
    """Offsets have 64 bits, so that no length calls for another kernel."""
    operands = tuple((name, replace(operand, compact=False)) for name, operand in call.operands(dense=dense))
    return replace(signature, operands=operands)


def plan_stages(call: Arrangement, signature: LayerSignature, stages: list[Stage]) -> Plan:
    counts = _counts(call, signature)
    launches = [(stage.kernel, stage.groups * counts[stage.per]) for stage in stages]
    if (grid := max(grid for _, grid in launches)) > _MAX_GRID:
        raise ValueError(f"q has {all_tokens(call)} tokens, which need {grid} workgroups; the limit is 2^31 - 1")
    return Plan(call, launches)


def all_tokens(call: Arrangement) -> int:
    return math.prod(call.views["q"].shape[:2])


def _counts(call: Arrangement, signature: LayerSignature) -> Mapping[Unit, int]:
    rows, tokens, length = call.rules.rows, call.rules.tokens, int(call.scalars.get("piece_tokens", 0))
    return {
        "row": grid_rows(signature, rows),
        "stretch": count_stretches(signature, rows, tokens, STRETCH),
        "piece": count_stretches(signature, rows, tokens, length) if length else 0,
    }
