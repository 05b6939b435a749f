"""A layer's core as peers run it on a prompt: vLLM's conv pass, a peer's recurrence, and vLLM's gated norm."""

from __future__ import annotations

import importlib.util
import types
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from deltawave.tuning.peers.common import load, require, with_new_state
from deltawave.tuning.peers.gpu import VLLM_CONV, VLLM_NORM
from deltawave.tuning.peers.recurrences import Recurrence
from deltawave.tuning.timing import race
from deltawave.tuning.workloads.base import Arm
from deltawave.tuning.workloads.prompts import Prompts

Pass: TypeAlias = Callable[[], Sequence[Tensor]]


def chain(peer: Callable[[Prompts], Recurrence]) -> Callable[[Prompts], Arm]:
    """For a plain layer it is the recurrence alone, whose inputs are converted before the clock starts."""

    def make(work: Prompts) -> Arm:
        require(work.request.conv or not work.request.norm)
        recurrence = peer(work)
        if work.request.fused:
            return _whole_core(work, recurrence)
        inputs = recurrence.convert(work.q, work.k, work.v, work.a.exp() if recurrence.takes_decay else work.a, work.b)
        return with_new_state(lambda: recurrence.run(*inputs))

    return make


def _whole_core(work: Prompts, recurrence: Recurrence) -> Arm:
    require(importlib.util.find_spec("vllm") is not None, "its conv and norm would be vLLM's, which is not installed")
    request, norm, normalise = work.request, work.parts.get("norm"), load(*VLLM_NORM)
    conv = _gdn_conv(work, recurrence.takes_decay) if request.kind == "gdn" else _kda_conv(work)
    sizes = request.value_heads, request.value_dim

    def call() -> Sequence[Tensor]:
        out, state = recurrence.run(*recurrence.convert(*conv()))
        if norm is not None:
            out = out.view(len(work.v), -1)
            normalise(out, norm.z.flatten(1), norm.weight, out, norm.eps, *sizes, True, norm.activation)
        return out, state

    return with_new_state(call)


def _gdn_conv(work: Prompts, gives_decay: bool) -> Pass:
    """With the l2norm and the gates: in one launch where vLLM has one, and otherwise in two."""
    request, gate, module = work.request, work.parts["gate"], "vllm.model_executor.layers.mamba.ops.gdn_prefill_conv"
    operands, sizes = (work.qkv, work.parts["conv"].weight, _pool(work)), (request.key_dim, request.value_dim)
    gates = work.a, work.b, gate.A_log, gate.dt_bias, request.key_heads
    options = {"output_g_exp": gives_decay, "beta_scale": gate.beta_scale}
    if load(module, "gdn_prefill_conv_supported")(*operands, *sizes):
        kernel, rows = load(module, "gdn_prefill_conv"), _rows(work)
        return lambda: kernel(*operands, *rows, *gates, request.key_dim, **options)
    prepare = load("vllm.third_party.flash_linear_attention.ops.fused_gdn_prefill_post_conv", "fused_post_conv_prep")
    conv = _general_conv(work, [request.channels])
    return lambda: prepare(*conv(), *gates, *sizes, **options)


def _kda_conv(work: Prompts) -> Pass:
    """The faster of vLLM's two."""
    makers = {"general": _general_conv}
    if len(set(work.widths)) == 1 and work.widths[0] % 64 == 0:
        makers["packed"] = _packed_conv
    times = race(work, {name: _compiled(make(work, work.widths)) for name, make in makers.items()}, rounds=3)
    conv = makers[min(times, key=times.__getitem__)](work, work.widths)  # Anew, as the race changed its conv state.
    return lambda: [*(x.view(y.shape) for x, y in zip(conv(), (work.q, work.k, work.v), strict=True)), work.a, work.b]


def _compiled(conv: Pass) -> Arm:
    conv()
    return Arm(lambda number: conv())


def _general_conv(work: Prompts, widths: Sequence[int]) -> Pass:
    """A launch for each part of the channels, so that each comes out contiguous."""
    kernel, rows = load(VLLM_CONV, "causal_conv1d_fn"), _rows(work)
    tabulate = load("vllm.v1.attention.backends.utils", "compute_causal_conv1d_metadata")
    counts, row, offset = tabulate(work.edges.cpu(), device=work.edges.device)  # Once for all layers, in an engine.
    metadata = types.SimpleNamespace(nums_dict=counts, batch_ptr=row, token_chunk_offset_ptr=offset)
    inputs, weights = work.qkv.mT.split(widths), work.parts["conv"].weight.split(widths)
    parts = list(zip(inputs, weights, _pool(work).split(widths, 1), strict=True))
    return lambda: [kernel(x, weight, None, pool, *rows, metadata=metadata).mT for x, weight, pool in parts]


def _packed_conv(work: Prompts, widths: Sequence[int]) -> Pass:
    """One launch for parts of equal width. Its weights and conv state are f32."""
    kernel = load("vllm.models.kimi_k3.nvidia.ops.kda_conv", "packed_causal_conv1d_fn")
    operands = work.qkv, work.parts["conv"].weight.float(), None, _pool(work).float(), *_rows(work)
    return lambda: kernel(*operands, widths[0]).unbind()


def _pool(work: Prompts) -> Tensor:
    """A copy of the starting conv state, behind vLLM's null slot."""
    states = work.initial_conv_state.mT
    return torch.cat([states[:1], states]).mT


def _rows(work: Prompts) -> Sequence[Tensor]:
    """Their edges, their slots, and whether each has a state."""
    slots = torch.arange(1, len(work.edges), dtype=torch.int32, device=work.device)
    return work.edges, slots, slots > 0
