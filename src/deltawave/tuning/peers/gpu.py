"""The decode kernels of vLLM, SGLang, FlashInfer and FLA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deltawave.compiler.ir import BF16
from deltawave.tuning.accuracy import TOLERANCE
from deltawave.tuning.peers.common import load, require
from deltawave.tuning.workloads.base import Arm
from deltawave.tuning.workloads.steps import Steps

VLLM_CONV = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
VLLM_NORM = "vllm.models.qwen3_5.common.fused_gdn_gated_norm", "fused_gdn_gated_rms_norm"


def vllm(work: Steps) -> Arm:
    require(work.request.kind == "gdn")
    ops = "vllm.third_party.flash_linear_attention.ops.fused_recurrent"
    step = _packed(work, load(ops, "fused_recurrent_gated_delta_rule_packed_decode"))
    return Arm(with_vllms_conv_and_norm(work, step), tolerance=TOLERANCE)


def with_vllms_conv_and_norm(work: Steps, step: Callable[[int, Tensor], Tensor]) -> Callable[[int], Tensor]:
    """Those of them that the shape has, a launch each, as in its Qwen3.5. `step` takes q|k|v, and fills `work.out`."""
    request = work.request
    if not request.fused:
        return lambda number: step(number, work.sets[number].qkv)
    conv = load(VLLM_CONV, "causal_conv1d_update")
    norm = load(*VLLM_NORM)
    convolved, gates, out = torch.empty_like(work.sets[0].qkv), [x.z.flatten(1) for x in work.sets], work.out.flatten(1)
    sizes = request.value_heads, request.value_dim

    def call(number: int) -> Tensor:
        qkv, slots = work.sets[number].qkv, work.sets[number].slots
        if request.conv:
            qkv = conv(qkv, work.conv_state, work.conv_weight, None, "silu", slots, out=convolved)
        step(number, qkv)
        if request.norm:
            norm(out, gates[number], work.norm_weight, out, work.eps, *sizes, True, work.shape.activation)
        return out

    return call


def sglang(work: Steps) -> Arm:
    require(not work.request.fused)
    is_kda = work.request.kind == "kda"
    name = f"fused_recurrent_{'kda' if is_kda else 'gated_delta_rule'}_packed_decode"
    kernel = load("sglang.kernels.ops.attention.fla.fused_recurrent", name)
    step = _packed(work, kernel, *([work.gate.lower_bound] if is_kda else []))
    return Arm(lambda number: step(number, work.sets[number].qkv), tolerance=TOLERANCE)


def flashinfer(work: Steps) -> Arm:
    request, gate = work.request, work.gate
    require(request.layout == "dk" and gate.beta_scale == 1 and min(request.key_dim, request.value_dim) >= 128)
    if request.fused:
        return _flashinfer_fused(work)
    sets, out = _unpacked(work, token_axis=1), work.out[:, None]
    require(request.kind == "gdn" or request.state is BF16)
    gdn, kda = "gated_delta_rule_decode_pretranspose", "recurrent_kda"
    kernel = load(f"flashinfer.{request.kind}_decode", gdn if request.kind == "gdn" else kda)
    common = {"A_log": gate.A_log, "dt_bias": gate.dt_bias, "initial_state": work.state, "output": out}

    def call(number: int) -> Tensor:
        q, k, v, a, b, slots = sets[number]
        if request.kind == "gdn":
            kernel(q, k, v, None, a=a, b=b, initial_state_indices=slots, **common)
        else:
            raw = {"use_gate_in_kernel": True, "beta_is_logit": True, "lower_bound": gate.lower_bound}
            kernel(q, k, v, a, b, ssm_state_indices=slots, **raw, **common)
        return out

    return Arm(call, tolerance=TOLERANCE)


def fla(work: Steps) -> Arm:
    """Only FLA's KDA kernel can address a pool."""
    request, gate = work.request, work.gate
    require(request.kind == "kda" and not request.fused and request.layout == "dk" and gate.beta_scale == 1)
    kernel = load("fla.ops.kda.fused_recurrent", "fused_recurrent_kda_fwd")
    sets, out = _unpacked(work, token_axis=0), work.out[None]
    edges = torch.arange(work.shape.batch + 1, dtype=torch.int32, device=work.device)
    options = {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")} | {
        "state_v_first": True,
        "lower_bound": gate.lower_bound,
        "cu_seqlens": edges,
        "out": out,
    }

    def call(number: int) -> Tensor:
        *inputs, slots = sets[number]
        kernel(*inputs, gate.A_log, gate.dt_bias, work.state, ssm_state_indices=slots, **options)
        return out

    return Arm(call, tolerance=TOLERANCE)


def _flashinfer_fused(work: Steps) -> Arm:
    request, gate, out = work.request, work.gate, work.out[None]
    require(request.kind == "kda" and request.conv and request.norm and request.value_heads in (8, 12, 24, 32, 48, 96))
    kernel = load("flashinfer.kda_decode", "fused_kda_decode")
    weight = work.conv_weight.unflatten(0, (3, -1)).mT.contiguous()
    calls = [
        (x.qkv, weight, work.conv_state, x.a[None], x.b[None], gate.A_log, gate.dt_bias, x.slots, work.state, x.z)
        for x in work.sets
    ]
    return Arm(lambda i: kernel(*calls[i], work.norm_weight, gate.lower_bound, work.eps, out), tolerance=TOLERANCE)


def _packed(work: Steps, kernel: Any, *extra: object) -> Callable[[int, Tensor], Tensor]:
    """Both engines' packed decode takes the same arguments."""
    require(work.request.layout == "dk" and work.gate.beta_scale == 1)
    gate, out, scale = work.gate, work.out[:, None], work.request.key_dim**-0.5
    sets = [(x.a.flatten(1), x.b, x.slots) for x in work.sets]

    def step(number: int, qkv: Tensor) -> Tensor:
        a, b, slots = sets[number]
        kernel(qkv, a, b, gate.A_log, gate.dt_bias, scale, work.state, out, slots, True, *extra)
        return out

    return step


def _unpacked(work: Steps, token_axis: int) -> list[list[Tensor]]:
    """Each set's q, k, v, a, b and slots, copied apart before the clock starts."""
    return [
        [*(part.unsqueeze(token_axis).contiguous() for part in (*work.split(x.qkv), x.a, x.b)), x.slots]
        for x in work.sets
    ]
