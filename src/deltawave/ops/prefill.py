"""`deltawave.prefill`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deltawave.ops.layer import LayerCall, join_snapshots
from deltawave.ops.parts import Conv, Gate, Norm, Snapshots
from deltawave.ops.plan import Plan
from deltawave.ops.plan_cache import PlanCache
from deltawave.ops.prefill_plan import NeedsCopies, plan_prefill
from deltawave.ops.records import refuse_pending

plans = PlanCache[Plan | NeedsCopies](written=5)


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    *,
    gate: Gate | None = None,
    conv: Conv | None = None,
    norm: Norm | None = None,
    read_indices: Tensor | None = None,
    write_indices: Tensor | None = None,
    null_slot: int | None = None,
    cu_seqlens: Tensor | None = None,
    snapshots: Snapshots | None = None,
    has_initial_state: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    out: Tensor | None = None,
    config: str | None = None,
    validate: bool = False,
) -> Tensor:
    """Take each row's whole prompt through its state, in place, and return the output `[*, Hv, DV]`.

    The arguments and the result are those of `decode`, with any number of tokens: `[B, T, ...]`, or `cu_seqlens`.
    It takes no journal, and one argument is its own:

    Args:
        has_initial_state: `[B]`, bool. A row with False starts from zero state and taps, whatever its slot holds.

    Example:
        >>> import torch, deltawave as dw
        >>> q, k, v = torch.randn(100, 2, 64), torch.randn(100, 2, 64), torch.randn(100, 4, 64)
        >>> g, beta, state = -torch.rand(100, 4), torch.rand(100, 4), torch.empty(2, 4, 64, 64)
        >>> edges, resumes = torch.tensor([0, 30, 100]), torch.tensor([False, False])
        >>> dw.prefill(q, k, v, g, beta, state, cu_seqlens=edges, has_initial_state=resumes).shape
        torch.Size([100, 4, 64])
    """
    # The tensors are in the order of `LayerCall.arrange`.
    tensors: list[Any] = [out, state, None, None, None, q, k, v, a, b, read_indices, write_indices, cu_seqlens]
    options: tuple[Any, ...] = null_slot, scale, l2norm, config, validate, *map(type, (gate, conv, norm, snapshots))
    indices: tuple[Any, ...] = read_indices, write_indices, cu_seqlens
    if isinstance(gate, Gate):
        tensors += gate.A_log, gate.dt_bias
        options += gate.lower_bound, gate.beta_scale
    if isinstance(conv, Conv):
        tensors[2] = conv.state
        tensors += conv.weight, conv.bias
    if isinstance(norm, Norm):
        tensors += norm.z, norm.weight
        options += norm.eps, norm.activation
    tensors.append(has_initial_state)
    if isinstance(snapshots, Snapshots):
        snapshots = join_snapshots(snapshots, tensors)
        indices += snapshots.indices, snapshots.positions
    layer = q, k, v, a, b, state, gate, conv, norm, read_indices, write_indices, null_slot, cu_seqlens, scale, l2norm
    call = LayerCall(*layer, out, has_initial_state, snapshots)
    plan, addresses = plans.find(tensors, options, lambda: plan_prefill(call, config, validate))
    if isinstance(plan, Plan):
        if validate:
            refuse_pending(
                plan.rules, {"state": state, "conv.state": tensors[2]}, read_indices, write_indices, snapshots
            )
        return plan.run(addresses, out, indices, validate)
    return _with_copies(call, plan.names, config, validate)


@torch.no_grad()
def _with_copies(call: LayerCall, names: frozenset[str], config: str | None, validate: bool) -> Tensor:
    def dense(name: str, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format) if name in names else tensor

    arguments = {name: given for name, given in vars(call).items() if name != "journal"}
    arguments |= {name: dense(name, arguments[name]) for name in ("q", "k", "v", "a")}
    arguments["norm"] = call.norm and replace(call.norm, z=dense("z", call.norm.z))
    if "out" not in names:
        return prefill(**arguments, config=config, validate=validate)
    out: Tensor = arguments.pop("out")
    out.data.copy_(prefill(**arguments, config=config, validate=validate).view(out.shape))
    return out
