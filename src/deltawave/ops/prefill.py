"""`deltawave.prefill`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from deltawave.compiler.ir import DType
from deltawave.dispatch.prefill import choose_prefill, for_heads
from deltawave.dispatch.select import check_cpu_pin
from deltawave.kernels.prefill.launches import Stage, cpu_stages, gpu_stages
from deltawave.kernels.prefill.passes import STRETCH
from deltawave.kernels.request import LayerSignature, Operands
from deltawave.kernels.rows import count_stretches, grid_rows
from deltawave.ops import checks
from deltawave.ops.layer import LayerCall
from deltawave.ops.parts import Conv, Gate, Norm, Snapshots
from deltawave.ops.plan import Arrangement, Plan
from deltawave.ops.plan_cache import PlanCache
from deltawave.ops.views import View, is_dense

_MAX_GRID = (1 << 31) - 1

plans = PlanCache(written=5)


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

    The arguments and the result are those of `decode`, with any number of tokens, as `[B, T, ...]` or with `cu_seqlens`.
    Two arguments are its own:

    Args:
        snapshots: further slots, for the state and the taps as they are part of the way through a row.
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
        if snapshots.state is state and snapshots.conv_state is tensors[2]:
            snapshots = replace(snapshots, state=None, conv_state=None)
        tensors[3:5] = snapshots.state, snapshots.conv_state
        tensors += snapshots.indices, snapshots.positions
        indices += snapshots.indices, snapshots.positions
    layer = q, k, v, a, b, state, gate, conv, norm, read_indices, write_indices, null_slot, cu_seqlens, scale, l2norm
    call = LayerCall(*layer, out, has_initial_state, snapshots, takes_prompts=True)
    plan, addresses = plans.find(tensors, options, lambda: _plan(call, config, validate))
    return plan.run(addresses, out, indices, validate)


@dataclass(frozen=True)
class _Prompts(Arrangement):
    """No length may call for another kernel: not one past 32 bits of offsets, nor 1, which hides the tokens' stride."""

    @property
    def is_dense(self) -> bool:
        def has_vectors(view: View) -> bool:
            as_if_short = replace(view, shape=(min(2, view.shape[0]), 2, *view.shape[2:]))
            return is_dense(as_if_short, is_vector=True, needs_alignment=self.runtime.target.is_gpu, any_span=True)

        return all(has_vectors(view) for name, view in self.views.items() if name in self.vectors)

    def operands(self, *, dense: bool) -> Operands:
        return tuple((name, replace(operand, compact=False)) for name, operand in super().operands(dense=dense))

    def with_workspace(self, needs: dict[str, DType], heads: int) -> _Prompts:
        def view(name: str, dtype: DType) -> View:
            shape = (heads,) if name == "redo" else self.views[name.removeprefix("convolved_").replace("raw", "out")].shape
            return View(name, dtype, shape, torch.empty(shape, device="meta").stride(), address=0)

        views = {name: view(name, dtype) for name, dtype in needs.items()}
        return replace(self, views={**self.views, **views}, vectors=self.vectors | (views.keys() - {"redo"}), workspace=(*views,))


def _plan(layer: LayerCall, pin: str | None, validate: bool) -> Plan:
    """Pick this call's kernels, and compile those for every other number of rows."""
    checks.instance("config", pin, str)
    checks.instance("validate", validate, bool, optional=False)
    arranged, signature = layer.arrange()
    call, request, target = _Prompts(**vars(arranged)), signature.request, arranged.runtime.target
    rows, dense = call.rules.rows, call.is_dense
    signature = replace(signature, tokens="ragged" if signature.tokens == "ragged" else "uniform")
    if target.is_gpu:
        q, k, v = (call.views[name].dtype for name in "qkv")
        strength = call.scalars.get("beta_scale") if signature.l2norm else None
        choices = choose_prefill(request, target, (q, k, v), strength, pin)
        chosen = for_heads(choices, rows * request.value_heads)
        call = call.with_workspace(chosen.route.workspace, grid_rows(signature, rows) * request.value_heads)
        signature = replace(signature, operands=call.operands(dense=dense))
        if call.runtime.compiles_ahead:
            call.runtime.load([stage.kernel for x in choices for stage in gpu_stages(signature, x.route, x.specs)])
        stages = gpu_stages(signature, chosen.route, chosen.specs)
    else:
        check_cpu_pin(pin)
        stages = cpu_stages(replace(signature, operands=call.operands(dense=dense)), target)
    return Plan(call, [(stage.kernel, _grid(stage, signature, rows, call.rules.tokens)) for stage in stages])


def _grid(stage: Stage, signature: LayerSignature, rows: int, tokens: int) -> int:
    stretches = count_stretches(signature, rows, tokens, STRETCH)
    grid = stage.per_row * grid_rows(signature, rows) + stage.per_stretch * stretches
    if grid > _MAX_GRID:
        raise ValueError(f"q has {rows} rows and {tokens} tokens, which need {grid} workgroups; the limit is 2^31 - 1")
    return grid
