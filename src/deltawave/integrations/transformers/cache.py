"""All between a layer's projections, on the cache's own tensors.

Its state is `[B, Hv, DK, DV]`. Its conv state, `[B, C, W]`, starts with a column that nothing reads, and that we leave.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deltawave.integrations.transformers.families import Projected
from deltawave.integrations.transformers.journalled import (
    Loan,
    add_length,
    borrow,
    expect_drafts,
    loan_for_drafts,
    loan_of,
)
from deltawave.ops.decode import decode, run_decode
from deltawave.ops.operation import Arguments
from deltawave.ops.parts import Conv, Norm, Snapshots
from deltawave.ops.prefill import prefill, run_prefill

_HOME = "transformers.cache_utils"


def advance(inputs: Projected, weight: Tensor, bias: Tensor | None, norm: Norm | None, entry: Any) -> Tensor:
    """`entry` is the layer's part of the cache, or None."""
    q, k, v, a, b, _, gate = inputs
    (rows, tokens), width = q.shape[:2], weight.shape[1]
    is_eager = not torch.compiler.is_compiling()
    if entry is not None and entry.record_past:
        if is_eager and (loan := loan_for_drafts(entry, inputs, width)) and loan.drafts:
            out = _advance_journalled(inputs, weight, bias, norm, entry, loan)
            loan.drafts.tokens = tokens
            loan.drafts.redo = functools.partial(_advance_recording, inputs, weight, bias, norm)
            return out
    elif (loan := loan_of(entry)) and not loan.drafts and tokens == 1 and len(loan.recurrent_states[0]) == rows:
        return _advance_journalled(inputs, weight, bias, norm, entry, loan)
    is_new = not is_started(entry)
    is_first = is_new or not entry.has_previous_state[0]
    if is_new:
        conv_state, state = _zeros(inputs, weight, rows)
        if entry is not None:
            entry.lazy_initialization(conv_states=conv_state, recurrent_states=state, conv_kernel_size=width)
    if entry is not None:
        check_rows(entry, rows)
        drop_graph(entry)
        if entry.record_past:
            if is_first and is_eager:
                expect_drafts(entry)
            return _advance_recording(inputs, weight, bias, norm, entry)
        conv_state, state = entry.conv_states[0], entry.recurrent_states[0]
        if is_first:  # A compiled step would replay the write, in Python, after each launch.
            entry.has_previous_state[0] = True
        add_length(entry, tokens)
    conv = Conv(conv_state[..., 1 - width :], weight, bias)
    out = (decode if tokens == 1 else prefill)(q, k, v, a, b, state.mT, gate=gate, conv=conv, norm=norm)
    if entry is not None and (is_new or tokens > 1) and is_eager:
        borrow(entry, inputs, width, is_first)
    return out


def advance_packed(inputs: Projected, weight: Tensor, bias: Tensor | None, norm: Norm | None, edges: Tensor) -> Tensor:
    """Each sequence starts from nothing, and leaves nothing."""
    conv_state, state = _zeros(inputs, weight, len(edges) - 1)
    q, k, v, a, b, z = (x.flatten(0, 1) for x in inputs[:6])
    conv, norm = Conv(conv_state[..., 1:], weight, bias), norm and replace(norm, z=z)
    out = prefill(q, k, v, a, b, state.mT, gate=inputs.gate, conv=conv, norm=norm, cu_seqlens=edges)
    return torch.unflatten(out, 0, inputs.q.shape[:2])


def is_started(entry: Any) -> bool:
    return entry is not None and entry.is_conv_states_initialized[0] and entry.is_recurrent_states_initialized[0]


def check_rows(entry: Any, rows: int) -> None:
    if len(entry.recurrent_states[0]) != rows:
        raise ValueError(f"the cache has {len(entry.recurrent_states[0])} rows; it needs the input's {rows}")


def drop_graph(entry: Any) -> None:
    """Once autograd has missed a write, an earlier pass's graph is no longer that of the cache's values."""
    for tensors in (entry.conv_states, entry.recurrent_states):
        if tensors[0].requires_grad:
            tensors[0] = tensors[0].detach()


def is_stock_cache(cache: Any, index: int) -> bool:
    """Only then is it known what updating it means. To ask `type` would cost a compiled step a guard in Python."""
    return cache.__module__ == _HOME and cache.layers[index].__module__ == _HOME


def cached_tensors(entry: Any) -> tuple[Tensor | None, ...]:
    """They may be out of date, since this ends no journal."""
    holder = loan_of(entry) or entry
    return () if holder is None else (holder.conv_states[0], holder.recurrent_states[0])


def _zeros(inputs: Projected, weight: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    q, v = inputs.q, inputs.v
    state = q.new_zeros(rows, math.prod(v.shape[2:-1]), q.shape[-1], v.shape[-1], dtype=torch.float32)
    return q.new_zeros(rows, *weight.shape), state


def _advance_journalled(
    inputs: Projected, weight: Tensor, bias: Tensor | None, norm: Norm | None, entry: Any, loan: Loan
) -> Tensor:
    q, k, v, a, b, _, gate = inputs
    # Not the journal's own views: as a CUDA graph's input, its conv state would be misaligned, and so not static.
    conv, state = Conv(loan.conv_states[0][..., 1 - weight.shape[1] :], weight, bias), loan.recurrent_states[0]
    out = decode(q, k, v, a, b, state.mT, gate=gate, conv=conv, norm=norm, journal=loan.journal)
    add_length(entry, q.shape[1])
    return out


def _advance_recording(inputs: Projected, weight: Tensor, bias: Tensor | None, norm: Norm | None, entry: Any) -> Tensor:
    """Tokens may be taken back: the cache keeps all of the conv's inputs, and the states after the last few tokens.

    The new state goes into a new tensor, so that the old one joins the history without being copied.
    """
    q, k, v, a, b, _, gate = inputs
    (rows, tokens), (channels, width), old = q.shape[:2], weight.shape, entry.recurrent_states[0]
    conv_state = q.new_zeros(rows, channels, width)
    if entry.has_previous_state[0] and (known := min(width, entry.conv_states[0].shape[-1])):
        conv_state[..., -known:] = entry.conv_states[0][..., -known:]
    entry.update_conv_state(torch.cat([x.flatten(2) for x in (q, k, v)], dim=2).mT, 0, conv_kernel_size=width)

    history = getattr(entry, "recurrent_states_history", None)
    kept = 0 if history is None else min(entry.recurrent_states_to_keep, tokens - 1)
    new, earlier = old.new_empty(old.shape), old.new_empty(kept, *old.shape)
    call: Arguments = {"q": q, "k": k, "v": v, "a": a, "b": b, "gate": gate, "initial_state": old.mT, "state": new.mT}
    call |= {"conv": Conv(conv_state[..., 1:], weight, bias), "norm": norm}
    if kept:
        slots = torch.arange(kept * rows, device=q.device).view(kept, rows).T
        positions = torch.arange(tokens - kept, tokens, device=q.device).expand(rows, kept)
        unused = conv_state.new_empty(kept * rows, channels, width - 1)
        call["snapshots"] = Snapshots(slots, positions, earlier.flatten(0, 1).mT, unused)
    out = (run_decode if tokens == 1 else run_prefill)(**call)
    if history is not None:
        history[0].extend([old, *earlier])
    entry.recurrent_states[0] = new
    return out
