"""The forward and backward passes of FLA, FlashQLA and cuDNN, and on the CPU of transformers.

None of them fuses a conv or a norm, so in a layer's whole core each recurrence runs between FLA's.
"""

from __future__ import annotations

import importlib.util
from typing import Any

from torch import Tensor

from deltawave.tuning.accuracy import TOLERANCE
from deltawave.tuning.peers import prompts, recurrences
from deltawave.tuning.peers.common import load, require
from deltawave.tuning.workloads.base import Arm
from deltawave.tuning.workloads.training import Forward, Leaves, Training


def fla(work: Training, recomputes: bool = True) -> Arm:
    """As its own layers call it: the l2norm and the gates are its kernels' work."""
    request, kernel = work.request, recurrences.fla_kernel(work)
    require(request.key_dim <= 256 and work.shape.beta_scale in (1, 2))
    options: dict[str, Any] = {"cu_seqlens": work.edges, "state_v_first": True, "disable_recompute": not recomputes}
    if request.kind == "kda":
        options["safe_gate"] = recurrences.is_bounded(work)
    if request.fused:
        options |= {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")}
        options |= {"allow_neg_eigval": work.shape.beta_scale == 2} | _bound(work)

    def forward(x: Leaves) -> Tensor:
        return kernel(*(x[name][None] for name in "qkvab"), **options, **_gate_weights(x))[0]  # type: ignore[no-any-return]

    return _arm(work, _whole_core(work, forward), work.leaves)


def fla_without_recompute(work: Training) -> Arm:
    """It keeps each chunk's state for the backward pass, which trades memory for time."""
    return fla(work, recomputes=False)


def flash_qla(work: Training) -> Arm:
    require(work.request.kind == "gdn" and recurrences.has_usual_heads(work))
    kernel = load("flash_qla", "chunk_gated_delta_rule")

    def forward(x: Leaves) -> Tensor:
        return kernel(*(x[name][None] for name in "qkvab"), cu_seqlens=work.edges)[0]  # type: ignore[no-any-return]

    return _arm(work, _whole_core(work, _after_gates(work, forward)), work.leaves)


def cudnn(work: Training) -> Arm:
    """On Hopper its backward pass needs a key head for each value head, and takes no l2norm or gate into a kernel."""
    request, leaves = work.request, work.leaves
    is_kda = request.kind == "kda"
    require(recurrences.has_usual_heads(work) and work.shape.beta_scale == 1)
    kernel = load("cudnn.linear_attention", "kimi_delta_attention" if is_kda else "gated_delta_net")
    if is_kda and request.fused:
        recurrences.bounded_gate(work)

    def repeated(x: Tensor) -> Tensor:
        return x if x.dim() == 4 else x[:, :, None].expand(-1, -1, request.group, -1).contiguous()

    def forward(x: Leaves) -> Tensor:
        q, k = (repeated(x[name]).flatten(1, 2) for name in "qk")
        return kernel(q, k, x["v"], x["a"], x["b"], work.edges)[0]  # type: ignore[no-any-return]

    if not request.fused:  # As for prefill, a recurrence's inputs are converted before the clock starts.
        leaves = leaves | {name: repeated(leaves[name]) for name in "qk"}
    return _arm(work, _whole_core(work, _after_gates(work, forward)), leaves)


def transformers(work: Training) -> Arm:
    kernel = prompts.transformers_kernel(work, passes=3)
    return _arm(work, lambda x: kernel(*prompts.by_value_head(work, [x[name] for name in "qkvab"]))[0], work.leaves)


def _whole_core(work: Training, recurrence: Forward) -> Forward:
    """A conv for each of q, k and v, so that each comes out contiguous, and no gradient is copied to join them."""
    request = work.request
    if not request.fused:
        return recurrence
    conv = load("fla.modules.causal_conv1d", "causal_conv1d")
    normalise = load("fla.modules.norm.fused_norm_gate", "rms_norm_gated")

    def forward(leaves: Leaves) -> Tensor:
        x = dict(leaves)
        for name, weight in zip("qkv", x["conv.weight"].split(work.widths), strict=True) if request.conv else ():
            convolved, _ = conv(x[name].flatten(1)[None], weight, activation="silu", cu_seqlens=work.edges)
            x[name] = convolved.view(x[name].shape)
        out = recurrence(x).view(x["v"].shape)
        if norm := work.parts.get("norm"):
            out = normalise(out, x["z"], x["norm.weight"], None, norm.activation, eps=norm.eps)
        return out

    return forward


def _after_gates(work: Training, recurrence: Forward) -> Forward:
    """For one that needs q and k normalised, and g and beta ready. FLA's kernels do that."""
    if not work.request.fused:
        return recurrence
    require(importlib.util.find_spec("fla") is not None, "its conv and norm would be FLA's, which is not installed")
    l2norm, kind = load("fla.modules.norm.l2norm", "l2norm"), work.request.kind
    gate = load(f"fla.ops.{'kda' if kind == 'kda' else 'gated_delta_rule'}.gate", f"fused_{kind}_gate")
    sigmoid = load("fla.ops.common.gate", "fused_beta_sigmoid")

    def forward(x: Leaves) -> Tensor:
        ready = {"a": gate(x["a"], **_gate_weights(x), **_bound(work)), "b": sigmoid(x["b"], work.shape.beta_scale)}
        return recurrence({**x, **ready, "q": l2norm(x["q"]), "k": l2norm(x["k"])})

    return forward


def _gate_weights(x: Leaves) -> dict[str, Tensor]:
    return {"A_log": x["gate.A_log"], "dt_bias": x["gate.dt_bias"].flatten()} if "gate.A_log" in x else {}


def _bound(work: Training) -> dict[str, float | None]:
    """FLA's GDN has only the unbounded gate."""
    return {"lower_bound": work.shape.lower_bound} if work.request.kind == "kda" else {}


def _arm(work: Training, forward: Forward, leaves: Leaves) -> Arm:
    return Arm(lambda _: work.step(forward, leaves), tolerance=TOLERANCE)
