"""The engines' ReplaySSM, and vLLM's verification of drafts."""

from __future__ import annotations

import torch
from torch import Tensor

from deltawave.tuning.accuracy import TOLERANCE
from deltawave.tuning.peers.common import load, require
from deltawave.tuning.peers.gpu import VLLM_CONV, with_vllms_conv_and_norm
from deltawave.tuning.workloads.base import Arm
from deltawave.tuning.workloads.cycles import Cycles


def sglang_replay_ssm(work: Cycles) -> Arm:
    """Its records are in bf16, and the last step of each cycle folds them. Its cursors are made beforehand."""
    request, gate, depth = work.request, work.gate, work.shape.depth
    require(work.shape.tokens == 1 and not request.fused and request.layout == "dk")
    require(gate.beta_scale == 1 and gate.lower_bound is None)
    name = "fused_recurrent_linear_replayssm"
    kernel = load(f"sglang.kernels.ops.attention.linear.{name}", f"{name}_decode")
    slots, heads, is_kda = len(work.state), request.value_heads, request.kind == "kda"
    updates = work.out.new_zeros(slots, heads, depth, request.value_dim)
    keys = work.out.new_zeros(slots, request.key_heads, depth, request.key_dim)
    decays = gate.A_log.new_zeros(slots, heads, depth, *[request.key_dim] * is_kda)
    bias, out = gate.dt_bias.view(heads, -1) if is_kda else gate.dt_bias, work.out[:, None]
    fixed = gate.A_log, bias, request.key_dim**-0.5, work.state, updates, keys, decays, out
    cursors = [torch.full_like(work.sets[0].slots, step) for step in range(depth)]

    def call(number: int) -> Tensor:
        x, cursor = work.sets[number], cursors[number // work.slot_sets]
        kernel(x.qkv, x.a, x.b, *fixed, x.slots, cursor, use_qk_l2norm_in_kernel=True, is_kda=is_kda)
        return out

    return Arm(call, tolerance=TOLERANCE, flush=lambda: None)


def vllm_replay_ssm(work: Cycles) -> Arm:
    """As SGLang's, but for GDN alone, and with records in f16."""
    request, gate, depth = work.request, work.gate, work.shape.depth
    require(request.kind == "gdn" and request.layout == "dk" and gate.beta_scale == 1 and gate.lower_bound is None)
    ops = "vllm.third_party.flash_linear_attention.ops.fused_recurrent_replayssm"
    kernel = load(ops, "fused_recurrent_gated_delta_rule_replayssm")
    slots, heads, out = len(work.state), request.value_heads, work.out[:, None]
    updates = out.new_zeros(slots, heads, depth, request.value_dim, dtype=torch.float16)
    keys = updates.new_zeros(slots, request.key_heads, depth, request.key_dim)
    decays = gate.A_log.new_zeros(slots, heads, depth)
    fixed = gate.A_log, gate.dt_bias, request.key_dim**-0.5, work.state, updates, keys, decays, out
    cursors = [torch.full_like(work.sets[0].slots, step) for step in range(depth)]
    folds = [(cursor == depth - 1).to(torch.int8) for cursor in cursors]

    def step(number: int, qkv: Tensor) -> Tensor:
        x, turn = work.sets[number], number // work.slot_sets
        kernel(qkv, x.a, x.b, *fixed, x.slots, cursors[turn], folds[turn], use_qk_l2norm_in_kernel=True)
        return out

    return Arm(with_vllms_conv_and_norm(work, step), tolerance=TOLERANCE, flush=lambda: None)


def vllm_verify(work: Cycles) -> Arm:
    """It stores the state after every token."""
    request, steps = work.request, work.shape
    require(request.kind == "gdn" and request.layout == "dk" and work.gate.beta_scale == 1)
    cu_seqlens = torch.arange(steps.batch + 1, dtype=torch.int32, device=work.device) * steps.tokens
    accepted = torch.full_like(work.sets[0].slots, steps.accepted)
    return (_cuda_verify if request.fused else _triton_verify)(work, cu_seqlens, accepted)


def _cuda_verify(work: Cycles, cu_seqlens: Tensor, accepted: Tensor) -> Arm:
    """The norm is in its kernel, and the conv is a launch before it."""
    request, gate, convolved = work.request, work.gate, torch.empty_like(work.sets[0].qkv)
    require(request.norm and request.key_dim == request.value_dim == 128)
    kernel, conv = load("vllm._custom_ops", "fused_gdn_decode_post_conv_mtp"), load(VLLM_CONV, "causal_conv1d_update")
    filtering = work.conv_state_with_drafts, work.conv_weight, None, "silu"
    norm = {"norm_weight": work.norm_weight, "norm_eps": work.eps, "output_gate_activation": work.shape.activation}

    def call(number: int) -> Tensor:
        qkv, a, b, z, slots = work.sets[number]
        if request.conv:
            qkv = conv(qkv, *filtering, slots, accepted, cu_seqlens, work.shape.tokens, out=convolved)
        rows = work.token_slots[number], cu_seqlens, accepted
        kernel(qkv, a, b, gate.A_log, gate.dt_bias, *rows, work.state, z, out=work.out, **norm)
        return work.out

    return Arm(call, tolerance=TOLERANCE)


def _triton_verify(work: Cycles, cu_seqlens: Tensor, accepted: Tensor) -> Arm:
    """Its inputs are copied apart before the clock starts."""
    gate = work.gate
    ops = "vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating"
    kernel = load(ops, "fused_sigmoid_gating_delta_rule_update")
    sets = [[x.a, x.b, gate.dt_bias, *(part[None].contiguous() for part in work.split(x.qkv))] for x in work.sets]
    options = {
        "initial_state": work.state,
        "cu_seqlens": cu_seqlens,
        "num_accepted_tokens": accepted,
        "use_qk_l2norm_in_kernel": True,
    }
    return Arm(
        lambda n: kernel(gate.A_log, *sets[n], ssm_state_indices=work.token_slots[n], **options)[0], tolerance=TOLERANCE
    )
