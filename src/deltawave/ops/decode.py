"""`deltawave.decode`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from deltawave.dispatch.select import check_cpu_pin, choose, for_batch
from deltawave.kernels.launches import decode_launches
from deltawave.kernels.rows import grid_rows
from deltawave.kernels.spec import Spec
from deltawave.ops import checks
from deltawave.ops.layer import LayerCall
from deltawave.ops.parts import Conv, Gate, Norm
from deltawave.ops.plan import Plan
from deltawave.ops.plan_cache import PlanCache

plans = PlanCache[Plan](written=3)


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
    scale: float | None = None,
    l2norm: bool = True,
    out: Tensor | None = None,
    config: str | None = None,
    validate: bool = False,
) -> Tensor:
    """Advance each row's state by its token, in place, and return the output `[*, Hv, DV]` in the type of `v`.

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
        gate, conv, norm: the layer's other parts, fused into the call. `conv` and `norm` need one token per row.
        read_indices: `[B]`, each row's slot; `0..B-1` by default. A negative one, or `null_slot`, marks an idle row,
            which gives zeros and touches no slot. One past the pool raises on the CPU and gives NaN on a GPU.
        write_indices: `[B]`, by default `read_indices`. A negative one, or `null_slot`, skips the store.
        cu_seqlens: `[B + 1]`, where each row's tokens start. Tokens outside it give zeros.
        scale: `DK ** -0.5` by default.
        l2norm: divide q and k by `sqrt(sum of squares + 1e-6)` first.
        out: where to put the result. It overlaps no input.
        config: a configuration's id, as `deltawave configs` lists them. `PinRefused` says why one cannot run.
        validate: check the indices on the host, which synchronises, and refuse rows that race for a slot.

    Example:
        >>> import torch, deltawave as dw
        >>> q, k, v = torch.randn(4, 16, 128), torch.randn(4, 16, 128), torch.randn(4, 32, 128)
        >>> g, beta, state = -torch.rand(4, 32), torch.rand(4, 32), torch.zeros(4, 32, 128, 128)
        >>> dw.decode(q, k, v, g, beta, state).shape
        torch.Size([4, 32, 128])
    """
    # The tensors are in the order of `LayerCall.arrange`.
    tensors: list[Any] = [out, state, None, q, k, v, a, b, read_indices, write_indices, cu_seqlens]
    options: tuple[Any, ...] = null_slot, scale, l2norm, config, validate, type(gate), type(conv), type(norm)
    if isinstance(gate, Gate):
        tensors += gate.A_log, gate.dt_bias
        options += gate.lower_bound, gate.beta_scale
    if isinstance(conv, Conv):
        tensors[2] = conv.state
        tensors += conv.weight, conv.bias
    if isinstance(norm, Norm):
        tensors += norm.z, norm.weight
        options += norm.eps, norm.activation
    layer = q, k, v, a, b, state, gate, conv, norm, read_indices, write_indices, null_slot, cu_seqlens, scale, l2norm
    plan, addresses = plans.find(tensors, options, lambda: _plan(LayerCall(*layer, out), config, validate))
    return plan.run(addresses, out, (read_indices, write_indices, cu_seqlens), validate)


def _plan(layer: LayerCall, pin: str | None, validate: bool) -> Plan:
    """Pick this call's kernel, and compile every other that a change of batch or length could need.

    Those are one for dense inputs in each range of batch sizes, and one general kernel. All give the same bits.
    """
    checks.instance("config", pin, str)
    checks.instance("validate", validate, bool, optional=False)
    call, dense = layer.arrange()
    request, target = dense.request, call.runtime.target
    general = replace(dense, operands=call.operands(dense=False))
    if dense.tokens == "one" and not request.fused:
        general = replace(general, tokens="uniform")

    specs: list[Spec | None] = [None]
    chosen = None
    if target.is_gpu:
        choices = choose(request, target, pin)
        specs, chosen = [choice.spec for choice in choices], for_batch(choices, call.rules.rows).spec
    else:
        check_cpu_pin(pin)
    family = [*((dense, spec) for spec in specs), (general, specs[-1])]
    if call.runtime.compiles_ahead:
        call.runtime.load([kernel for member in family for kernel, _ in decode_launches(*member, target)])
    is_dense = call.is_dense and (dense.tokens == "ragged" or call.rules.tokens == 1)
    launches = decode_launches(*((dense, chosen) if is_dense else family[-1]), target)
    return Plan(call, [(kernel, per_row * grid_rows(dense, call.rules.rows)) for kernel, per_row in launches])
