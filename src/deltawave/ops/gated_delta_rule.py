"""`deltawave.gated_delta_rule`: prefill as a function, and its derivative."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.compiler import is_dynamo_compiling

from deltawave.kernels.backward.operands import FORWARD
from deltawave.kernels.layer.pools import Pool
from deltawave.kernels.prefill.family import PREFILL
from deltawave.ops.backward import gradients
from deltawave.ops.call import check_traced
from deltawave.ops.checks import Unsupported
from deltawave.ops.flatten import Groups, by_name, flattening
from deltawave.ops.inference import refuse_tangents
from deltawave.ops.layer import PARTS, layer_operation
from deltawave.ops.library import register
from deltawave.ops.operators import parameters
from deltawave.ops.parts import Conv, Gate, Norm
from deltawave.ops.witness import is_journalled
from deltawave.runtime import openmp

_NAMES = [*FORWARD.names, *FORWARD.parts, *(option.name for option in FORWARD.options)]
"""Of the operator's arguments."""


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state: Tensor | None = None,
    *,
    gate: Gate | None = None,
    conv: Conv | None = None,
    norm: Norm | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = True,
) -> tuple[Tensor, Tensor]:
    """The output `[*, Hv, DV]`, and each row's final state `[rows, Hv, DV, DK]` in f32. It changes no input.

    Both are differentiable, once, in every floating tensor. The arguments are those of `prefill`, but for these:

    Args:
        initial_state: `[rows, Hv, DV, DK]`, or None for zeros.
        conv: its `state` is `[rows, C, W - 1]`, or None for zeros.

    Example:
        >>> import torch, deltawave as dw
        >>> q, k, v = torch.randn(3, 1, 100, 2, 64)
        >>> g, beta = -torch.rand(1, 100, 2, requires_grad=True), torch.rand(1, 100, 2)
        >>> out, state = dw.gated_delta_rule(q, k, v, g, beta)
        >>> torch.autograd.grad(out.sum(), g)[0].shape
        torch.Size([1, 100, 2])
    """
    return run_gated_delta_rule(  # type: ignore[no-any-return]
        q=q, k=k, v=v, a=a, b=b, initial_state=initial_state, gate=gate, conv=conv, norm=norm,
        cu_seqlens=cu_seqlens, scale=scale, l2norm=l2norm,
    )  # fmt: skip


def _dispatch(tensors: list[Any], groups: Groups) -> Any:
    options = by_name(FORWARD, groups)
    if not is_dynamo_compiling():
        check_traced(FORWARD, tensors, options)
        is_transformed = any(x.key() == _functorch.TransformType.Grad for x in _functorch.get_interpreter_stack() or ())
        if is_transformed and torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
            raise Unsupported("gated_delta_rule has no derivative under torch.func; use `backward` or `autograd.grad`")
    refuse_tangents("gated_delta_rule", tensors)
    return _operator(*tensors, *(options[name] for name in _NAMES[len(tensors) :]))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = dict(zip(_NAMES, arguments, strict=True))
    for name in (name for name in ("source", "taps") if given[name] is not None and is_journalled(given[name])):
        raise ValueError(
            f"{FORWARD[name].argument} lies in a journal's pool; it needs to be a copy, made after a flush"
        )
    state = _new_state(given)
    taps = _conv_state(given) if given["taps"] is None else openmp.dense_copy(given["taps"])
    pool = {"pool": True, "pool_kind": Pool.kind, "pool_loads": given["source"] is not None, "pool_stores": True}
    return _prefill.by_name(given | pool | {"pool_step": 0, "state": state, "taps": taps}), state


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = dict(zip(_NAMES, arguments, strict=True))
    return _new_output(given, state := _new_state(given)), state


def _with_autograd(keys: Any, *arguments: Any) -> Any:
    """`torch.library.register_autograd` copies the schema once for each argument: a third of an eager step."""
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        return GatedDeltaRule.apply(keys, *arguments)  # type: ignore[no-untyped-call]
    return _below_autograd(keys, arguments)


def _below_autograd(keys: Any, arguments: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return _operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


class GatedDeltaRule(torch.autograd.Function):
    """Users see its name in `grad_fn`, profiles and anomaly mode."""

    @staticmethod
    def forward(ctx: Any, keys: Any, *arguments: Any) -> Any:
        ctx.save_for_backward(*arguments[: len(FORWARD.names)])
        ctx.options = arguments[len(FORWARD.names) :]
        ctx.set_materialize_grads(False)
        return _below_autograd(keys, arguments)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_state: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Unsupported("gated_delta_rule has no second derivative; its backward needs create_graph=False")
        given = dict(zip(_NAMES, (*ctx.saved_tensors, *ctx.options), strict=True))
        d_out, d_state = _in_memory(d_out), _in_memory(d_state)
        d_out = _new_output(given, _new_state(given)).zero_() if d_out is None else d_out
        found = gradients(given | {"taps": _conv_state(given)}, d_out, d_state)
        needs = zip(_NAMES, ctx.needs_input_grad[1:], strict=True)
        return None, *(found[name] if needed else None for name, needed in needs)


def _in_memory(gradient: Tensor | None) -> Tensor | None:
    """Autograd chooses its form, and not the caller: it may be sparse, negated lazily, or zeros without memory."""
    if gradient is None or gradient._is_zerotensor():
        return None
    if _functorch.is_legacy_batchedtensor(gradient) or _functorch.is_batchedtensor(gradient):
        raise Unsupported("gated_delta_rule takes no batch of gradients; run its backward once for each of them")
    refuse_tangents("the backward pass of gated_delta_rule", [gradient])
    # torch 2.9 cannot compile `to_dense` of a dense tensor.
    return (gradient if gradient.layout == torch.strided else gradient.to_dense()).resolve_neg()


def _count_rows(given: Mapping[str, Any]) -> Any:
    """This and the next two take any shapes, and leave it to prefill to say which is wrong."""
    edges = given["cu_seqlens"]
    return math.prod(given["q"].shape[:1]) if edges is None else torch.sym_max(edges.numel() - 1, 0)


def _new_state(given: Mapping[str, Any]) -> Tensor:
    q, v = given["q"], given["v"]
    sizes = (math.prod(v.shape[q.dim() - 2 : -1]), v.shape[-1], q.shape[-1]) if 3 <= q.dim() <= v.dim() else (0,)
    fits = v.shape[: q.dim() - 2] == q.shape[:-2]
    return q.new_empty(_count_rows(given) if fits else 0, *sizes, dtype=torch.float32)  # type: ignore[no-any-return]


def _conv_state(given: Mapping[str, Any]) -> Tensor | None:
    if not given["conv"] or given["taps"] is not None:
        return given["taps"]  # type: ignore[no-any-return]
    channels, width = given["conv_weight"].shape if given["conv_weight"].dim() == 2 else (0, 1)
    return openmp.full(given["q"], (_count_rows(given), channels, max(width - 1, 0)))


def _new_output(given: Mapping[str, Any], state: Tensor) -> Tensor:
    return given["v"].new_empty(*given["q"].shape[:-2], *state.shape[1:3])  # type: ignore[no-any-return]


_prefill = layer_operation(PREFILL)
_SCHEMA = f"({parameters(FORWARD)}) -> (Tensor, Tensor)"
_operator = register("gated_delta_rule", _SCHEMA, _forward, _fake, _with_autograd)
run_gated_delta_rule = flattening(FORWARD, {part: PARTS[part] for part in FORWARD.parts}, _dispatch)
"""The same by keyword, with the drop-in functions' `beta` too."""
