"""The conv on its own, for engines that run it apart from the recurrence."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from deltawave.kernels.conv_stage import conv_groups_per_row, conv_kernel
from deltawave.kernels.request import Signature
from deltawave.ops import checks
from deltawave.ops.checks import Checker
from deltawave.ops.indices import IndexRules
from deltawave.ops.operators import define
from deltawave.ops.parts import Conv
from deltawave.ops.plan import Arrangement, Plan, new_output_view
from deltawave.ops.plan_cache import PlanCache
from deltawave.ops.records import refuse_pending
from deltawave.runtime.devices import runtime_for

_MAX_ELEMENTS = 1 << 30

plans = PlanCache[Plan](written=2)


def conv_step(
    x: Tensor,
    conv: Conv,
    *,
    read_indices: Tensor | None = None,
    write_indices: Tensor | None = None,
    null_slot: int | None = None,
    out: Tensor | None = None,
    validate: bool = False,
) -> Tensor:
    """`silu(conv(x))` of one token per row, `[B, C]`, shifting the taps in place. Indices work as in `decode`."""
    checks.instance("conv", conv, Conv, optional=False)
    checks.instance("validate", validate, bool, optional=False)
    if not is_compiling():
        return _launch(x, conv, read_indices, write_indices, null_slot, out, validate)
    rest = {"read_indices": read_indices, "write_indices": write_indices, "null_slot": null_slot, "validate": validate}
    out = x.new_empty(x.shape) if out is None else out
    _operator(out=out, taps=conv.state, x=x, weight=conv.weight, bias=conv.bias, **rest)
    return out


def _launch(
    x: Tensor, conv: Conv, read_indices: Any, write_indices: Any, null_slot: Any, out: Any, validate: bool
) -> Tensor:
    tensors = [out, conv.state, x, read_indices, write_indices, conv.weight, conv.bias]
    plan, addresses = plans.find(
        tensors, null_slot, lambda: _plan(x, conv, read_indices, write_indices, null_slot, out)
    )
    if validate:
        refuse_pending(plan.rules, {"conv.state": conv.state}, read_indices, write_indices)
    return plan.run(addresses, out, (read_indices, write_indices, None), validate)


_operator = define(
    "conv_step",
    "Tensor(a!) out, Tensor(b!) taps, Tensor x, Tensor weight, Tensor? bias, "
    "Tensor? read_indices, Tensor? write_indices, SymInt? null_slot, bool validate",
    lambda taps, weight, bias, **rest: _launch(conv=Conv(taps, weight, bias), **rest),
)


def _plan(x: Any, conv: Conv, read: Any, write: Any, null_slot: Any, out: Any) -> Plan:
    check = Checker("x", x)
    runtime, inputs = runtime_for(check.device), check.view("x", x, ["B", "C"])
    rows, channels = inputs.shape
    if not channels or rows * channels > _MAX_ELEMENTS:
        raise ValueError(f"x has shape [{rows}, {channels}]; it needs a channel, and at most 2^30 elements")
    conv_views = check.conv(conv, "slots", channels)
    index_views, scalars = check.indices(read, write, null_slot, rows, conv_views["taps"])
    outputs = new_output_view(inputs, inputs.shape) if out is None else check.view("out", out, inputs.shape)
    views = {
        "out": checks.with_type_of(inputs, outputs),
        "taps": conv_views["taps"],
        "x": inputs,
        **index_views,
        **conv_views,
    }
    rules = IndexRules(rows, int(scalars["slots"]), int(scalars["null_slot"]))
    vectors = frozenset(() if runtime.target.is_gpu else ("x", "out"))
    call = Arrangement(runtime, views, vectors, scalars, rules, inputs.shape, x.dtype)
    signatures = [Signature(call.operands(dense=dense), "one", call.conv_width) for dense in (False, True)]
    general, dense = kernels = [conv_kernel(signature, channels, runtime.target) for signature in signatures]
    runtime.load(kernels)
    launch = dense if call.is_dense else general, rows * conv_groups_per_row(channels, runtime.target)
    return Plan(call, [launch])
