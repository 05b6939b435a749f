"""`deltawave.decode`."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from deltawave.ops import checks
from deltawave.ops.decode_plan import plan_decode
from deltawave.ops.journal import Journal
from deltawave.ops.layer import WRITTEN, LayerCall
from deltawave.ops.operators import layer_operator
from deltawave.ops.parts import Conv, Gate, Norm, Snapshots
from deltawave.ops.plan import Plan
from deltawave.ops.plan_cache import PlanCache

plans, _general_plans = PlanCache[Plan](written=3), PlanCache[Plan](WRITTEN)


def decode(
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
    scale: float | None = None,
    l2norm: bool = True,
    journal: Journal | None = None,
    out: Tensor | None = None,
    config: str | None = None,
    validate: bool = False,
) -> Tensor:
    """Advance each row's state by its tokens, in place, and return the output `[*, Hv, DV]` in the type of `v`.

    For each value head, with its state `S` as `[DV, DK]`, in float32:

        F = S * exp(g);   u = beta * (v - F k);   S <- F + u k^T;   o = scale * S q

    `*` is `B` or `B, T`; with `cu_seqlens` it is `N` or `1, N`. Tensors are bfloat16, float16 or float32, and are read
    through their strides. `v`, `a`, `b` and `norm.z` may have `Hk, Hv/Hk` in place of `Hv`.

    Args:
        q, k: `[*, Hk, DK]`. DK and DV are multiples of 8, up to 512.
        v: `[*, Hv, DV]`, with Hv a multiple of Hk.
        a: `[*, Hv]` for GDN or `[*, Hv, DK]` for KDA. Without `gate` it is the log decay `g`.
        b: `[*, Hv]`. Without `gate` it is `beta`.
        state: `[slots, Hv, DV, DK]`. Pass a `[slots, Hv, DK, DV]` pool as `state.mT`.
        gate, conv, norm: the layer's other parts.
        read_indices: `[B]`, each row's slot; `0..B-1` by default. A negative one, or `null_slot`, marks an idle row,
            which gives zeros and touches no slot. One past the pool raises on the CPU and gives NaN on a GPU.
        write_indices: `[B]`, by default `read_indices`. A negative one, or `null_slot`, skips the store.
        cu_seqlens: `[B + 1]`, where each row's tokens start. Tokens outside it give zeros.
        snapshots: further slots, for the state and the taps as they are part of the way through a row.
        scale: `DK ** -0.5` by default.
        l2norm: divide q and k by `sqrt(sum of squares + 1e-6)` first.
        journal: defers the state's write, and lets tokens be taken back. It excludes `write_indices` and `snapshots`.
        out: where to put the result. It overlaps no input.
        config: a configuration's id, as `deltawave configs` lists them. `PinRefused` says why one cannot run.
        validate: check the indices on the host, which synchronises, and refuse rows that race for a slot, or
            that touch one whose tokens are pending in another journal.

    Example:
        >>> import torch, deltawave as dw
        >>> q, k, v = torch.randn(4, 16, 128), torch.randn(4, 16, 128), torch.randn(4, 32, 128)
        >>> g, beta, state = -torch.rand(4, 32), torch.rand(4, 32), torch.zeros(4, 32, 128, 128)
        >>> dw.decode(q, k, v, g, beta, state).shape
        torch.Size([4, 32, 128])
    """
    layer = q, k, v, a, b, state, gate, conv, norm, read_indices, write_indices, null_slot, cu_seqlens, scale, l2norm
    if journal is not None or snapshots is not None or validate is not False or is_compiling():
        return run_decode(_with_journal(LayerCall(*layer, out, None, snapshots), journal), config, validate)

    # The commonest call finds its plan without a `LayerCall`, which would add a tenth to its time on the host.
    tensors: list[Any] = [out, state, None, q, k, v, a, b, read_indices, write_indices, cu_seqlens]
    options: tuple[Any, ...] = null_slot, scale, l2norm, config, type(gate), type(conv), type(norm)
    if isinstance(gate, Gate):
        tensors += gate.A_log, gate.dt_bias
        options += gate.lower_bound, gate.beta_scale
    if isinstance(conv, Conv):
        tensors[2] = conv.state
        tensors += conv.weight, conv.bias
    if isinstance(norm, Norm):
        tensors += norm.z, norm.weight
        options += norm.eps, norm.activation
    plan, addresses = plans.find(tensors, options, lambda: plan_decode(LayerCall(*layer, out), config, False))
    return plan.run(addresses, out, (read_indices, write_indices, cu_seqlens), False)


def _with_journal(call: LayerCall, journal: Journal | None) -> LayerCall:
    if journal is None:
        return call
    checks.instance("journal", journal, Journal)
    records = journal._records
    records.refuse_other_pools(call.state, getattr(call.conv, "state", None))
    return call._replace(journal=records, null_slot=records.null_slot if call.null_slot is None else call.null_slot)


def run_decode(call: LayerCall, config: str | None = None, validate: bool = False) -> Tensor:
    return (_operator if is_compiling() else _launch)(call, config, validate)


def _launch(call: LayerCall, config: str | None, validate: bool) -> Tensor:
    tensors, options = call.key()
    key = options, config, validate
    plan, addresses = _general_plans.find(tensors, key, lambda: plan_decode(call, config, validate))
    return call.run(plan, addresses, validate)


_operator = layer_operator("decode", _launch)
