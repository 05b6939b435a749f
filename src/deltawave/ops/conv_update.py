"""The engines' conv update. `kernels.conv_update` has the shapes."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from deltawave.kernels.conv_stage import conv_groups_per_row
from deltawave.kernels.conv_update import update_kernel
from deltawave.kernels.request import Signature
from deltawave.kernels.rows import grid_rows
from deltawave.ops import checks
from deltawave.ops.checks import INTEGERS, Checker
from deltawave.ops.indices import IndexRules
from deltawave.ops.operators import define
from deltawave.ops.plan import Arrangement, Plan
from deltawave.ops.plan_cache import PlanCache
from deltawave.ops.views import View
from deltawave.runtime.devices import runtime_for

_MAX_ELEMENTS = 1 << 30
_MAX_WIDTH = 6

plans = PlanCache[Plan](written=2)


def conv_update(
    x: Tensor,
    out: Tensor,
    taps: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activates: bool,
    indices: Tensor | None,
    null_slot: int | None,
    edges: Tensor | None = None,
    counts: Tensor | None = None,
    windows: Tensor | None = None,
    window_indices: Tensor | None = None,
) -> None:
    """`x` is `[B, C]`, `[B, C, T]`, or with `edges` `[N, C]`. `out` is shaped like it, and may be it."""
    (_operator if is_compiling() else _launch)(
        out=out,
        taps=taps,
        x=None if x is out else x,
        weight=weight,
        bias=bias,
        indices=indices,
        edges=edges,
        counts=counts,
        windows=windows,
        window_indices=window_indices,
        activates=activates,
        null_slot=null_slot,
    )


def _launch(activates: bool, null_slot: int | None, **tensors: Any) -> None:
    """The tensors come in the order of the kernel's operands."""
    plan, addresses = plans.find(
        [*tensors.values()], (activates, null_slot), lambda: _plan(activates, null_slot, tensors)
    )
    plan.run(addresses, tensors["out"], (tensors["indices"], None, tensors["edges"]), validate=False)


_operator = define(
    "conv_update",
    "Tensor(a!) out, Tensor(b!) taps, Tensor? x, Tensor weight, Tensor? bias, Tensor? indices, Tensor? edges, "
    "Tensor? counts, Tensor(c!)? windows, Tensor? window_indices, bool activates, SymInt? null_slot",
    _launch,
)


def _plan(activates: bool, null_slot: int | None, given: dict[str, Any]) -> Plan:
    in_place, is_ragged = given["x"] is None, given["edges"] is not None
    x = given["out" if in_place else "x"]
    check = Checker("x", x)
    inputs = check.view("x", x, *([["N", "C"]] if is_ragged else [["B", "C"], ["B", "C", "T"]]))
    out = inputs if in_place else checks.with_type_of(inputs, check.view("out", given["out"], inputs.shape))
    inputs, out = (view.unsqueeze(0) if is_ragged else _by_token(view) for view in (inputs, out))
    rows, tokens, channels = inputs.shape
    weight = check.view("weight", given["weight"], [channels, "W"])
    taps = check.view("conv_state", given["taps"], ["slots", channels, "taps"])
    width = weight.shape[1]
    if not 2 <= width <= min(_MAX_WIDTH, taps.shape[2] + 1):
        raise ValueError(f"weight has width {width}; it needs 2 to {_MAX_WIDTH}, and conv_state all but one of them")
    views = {"out": out, "taps": taps} | ({} if in_place else {"x": inputs}) | {"conv_weight": weight}
    if given["bias"] is not None:
        views["conv_bias"] = check.view("bias", given["bias"], [channels])
    edges = (
        {"cu_seqlens": check.view("query_start_loc", given["edges"], ["B + 1"], types=INTEGERS)} if is_ragged else {}
    )
    rows = edges["cu_seqlens"].shape[0] - 1 if is_ragged else rows
    if rows < 0 or not channels or max(rows, tokens, x.numel() // channels) * channels > _MAX_ELEMENTS:
        raise ValueError(f"x has {rows} rows of {channels} channels; it needs a channel, and at most 2^30 elements")
    index_views, scalars = check.indices(given["indices"], None, null_slot, rows, taps)
    views |= index_views | edges
    scalars |= {"rows": rows, "tokens": tokens, "columns": taps.shape[2]}
    if given["counts"] is not None:
        views["counts"] = check.view("num_accepted_tokens", given["counts"], [rows], types=INTEGERS)
    if given["windows"] is not None:
        # SGLang lays a row's windows over each other, so they are not checked for overlap.
        windows = check.view("intermediate_conv_window", given["windows"], ["slots", "steps", channels, width - 1])
        slots = check.view("intermediate_state_indices", given["window_indices"], [rows], types=INTEGERS)
        views |= {"windows": windows, "window_indices": slots}
        scalars |= {"window_slots": windows.shape[0], "steps": windows.shape[1]}

    runtime = runtime_for(check.device)
    rules = IndexRules(rows, taps.shape[0], int(scalars["null_slot"]), tokens)
    vectors = frozenset(() if runtime.target.is_gpu else ("x", "out"))
    call = Arrangement(runtime, views, vectors, scalars, rules, (), x.dtype)
    aliases = (("x", "out"),) if in_place else ()
    signatures = [
        Signature(call.operands(dense=dense), "ragged" if is_ragged else "uniform", width, aliases=aliases)
        for dense in (False, True)
    ]
    kernels = [update_kernel(signature, channels, activates, runtime.target) for signature in signatures]
    runtime.load(kernels if runtime.compiles_ahead else [])
    grid = grid_rows(signatures[0], rows) * conv_groups_per_row(channels, runtime.target)
    return Plan(call, [(kernels[call.is_dense], grid)])


def _by_token(view: View) -> View:
    return view.unsqueeze(1) if len(view.shape) == 2 else view.swap(1, 2)
