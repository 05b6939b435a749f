"""The GPU prefill kernels of FLA, FlashInfer, FlashQLA, cuDNN and FlashKDA.

Each takes q and k normalised, and g and beta ready. In a fused KDA layer it takes them raw, and does that work itself.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deltawave.tuning.peers.common import load, require
from deltawave.tuning.workloads.decays import FLOOR
from deltawave.tuning.workloads.prompts import Prompts


@dataclass(frozen=True)
class Recurrence:
    run: Callable[..., Sequence[Tensor]]
    """From q, k, v, a and b to the output and the new state."""
    convert: Callable[..., Sequence[Tensor]] = lambda *inputs: inputs
    """Brings those five into its own types and layouts."""
    takes_decay: bool = False
    """If so, `a` is the decay itself, not its logarithm."""


def fla_kernel(work: Prompts) -> Any:
    for backend in ("FLA_FLASH_QLA", "FLA_FLASH_KDA"):  # If installed, they would take the call over.
        os.environ.setdefault(backend, "0")
    name = "kda" if work.request.kind == "kda" else "gated_delta_rule"
    return load(f"fla.ops.{name}", f"chunk_{name}")


def fla(work: Prompts) -> Recurrence:
    request = work.request
    require(request.key_dim <= 256)
    kernel, options = fla_kernel(work), _states(work) | {"state_v_first": True}
    if request.kind == "kda":
        options["safe_gate"] = is_bounded(work)
    if _takes_raw(work):
        gate = work.parts["gate"]
        options |= {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")}
        options |= {"A_log": gate.A_log, "dt_bias": gate.dt_bias.flatten(), "lower_bound": gate.lower_bound}
    return Recurrence(lambda *inputs: kernel(*inputs, **options), _as_one_row)


def flashinfer(work: Prompts, split: str | bool = "auto") -> Recurrence:
    require(work.request.kind == "gdn" and has_usual_heads(work))
    kernel, options = load("flashinfer.gdn_prefill", "chunk_gated_delta_rule"), _states(work)
    options |= {"use_cp": split, "max_seqlen": work.shape.tokens}
    return Recurrence(lambda *inputs: kernel(*inputs, **options), takes_decay=True)


def flashinfer_unsplit(work: Prompts) -> Recurrence:
    """By default it cuts rows into pieces whenever they are few, which costs a short row more than it saves."""
    recurrence = flashinfer(work, split=False)
    require(work.shape.batch * work.request.value_heads < work.runtime.processors, "so many rows are never split")
    return recurrence


def flash_qla(work: Prompts) -> Recurrence:
    """Its state is `[B, Hv, DK, DV]`."""
    require(work.request.kind == "gdn" and has_usual_heads(work))
    kernel = load("flash_qla", "chunk_gated_delta_rule")
    options = _states(work) | {"initial_state": work.initial.float().mT.contiguous()}

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        out, state = kernel(*inputs, **options)
        return out, state.mT

    return Recurrence(run, _as_one_row)


def cudnn(work: Prompts) -> Recurrence:
    """On Hopper its GDN needs a key head for each value head, and its kernels read only f32 gates."""
    request, options = work.request, _states(work)
    is_kda = request.kind == "kda"
    require(has_usual_heads(work) and work.shape.beta_scale == 1)
    kernel = load("cudnn.linear_attention", "kimi_delta_attention" if is_kda else "gated_delta_net")
    if _takes_raw(work):
        gate = bounded_gate(work)
        options |= {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "beta_sigmoid")} | {"safe_gate": True}
        options |= {"a_log": gate.A_log, "dt_bias": gate.dt_bias, "gate_lower_bound": gate.lower_bound}

    def convert(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Sequence[Tensor]:
        if not is_kda and request.group > 1:
            q, k = (x.repeat_interleave(request.group, 1) for x in (q, k))
        return q, k, v, a.float(), b.float()

    return Recurrence(lambda *inputs: kernel(*inputs, **options), convert)


def flash_kda(work: Prompts) -> Recurrence:
    """vLLM's build. It always applies the bounded gate and the sigmoid, so ready g and beta become their logits."""
    request, first, out = work.request, work.initial.float(), torch.empty_like(work.out)[None]
    require(request.kind == "kda" and request.group == 1 and has_usual_heads(work) and work.shape.beta_scale == 1)
    load("vllm._flashkda_C", "__name__")
    operators, last, heads = torch.ops._flashkda_C, torch.empty_like(first), request.value_heads
    workspace = first.new_empty(operators.get_workspace_size(len(work.v), heads, len(first)), dtype=torch.uint8)
    weights = first.new_zeros(heads), first.new_zeros(heads, request.key_dim), FLOOR
    if _takes_raw(work):
        gate = bounded_gate(work)
        weights = gate.A_log, gate.dt_bias, gate.lower_bound

    def convert(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Sequence[Tensor]:
        if not _takes_raw(work):
            a, b = (a / FLOOR).logit().bfloat16(), b.logit().bfloat16()
        return _as_one_row(q, k, v, a, b)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        operators.fwd(*inputs, request.key_dim**-0.5, out, workspace, *weights, work.edges, first, last)
        return out, last

    return Recurrence(run, convert)


def _states(work: Prompts) -> dict[str, Any]:
    return {"initial_state": work.initial.float(), "output_final_state": True, "cu_seqlens": work.edges}


def _as_one_row(*inputs: Tensor) -> Sequence[Tensor]:
    return [x[None] for x in inputs]


def has_usual_heads(work: Prompts) -> bool:
    return work.request.key_dim == work.request.value_dim == 128


def _takes_raw(work: Prompts) -> bool:
    return work.request.fused and work.request.kind == "kda"


def is_bounded(work: Prompts) -> bool:
    bound = work.shape.lower_bound
    return not work.request.fused or (bound is not None and bound >= FLOOR)


def bounded_gate(work: Prompts) -> Any:
    require(is_bounded(work), "it needs the bounded gate, which --preset ling-3.0-flash has")
    return work.parts["gate"]
