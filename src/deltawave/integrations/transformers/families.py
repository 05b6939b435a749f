"""What each family of models calls the parts of its layer. The projections stay the model's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltawave.ops.parts import Gate


class Projected(NamedTuple):
    """`[B, T, ...]`, with the heads apart, as `decode` takes them."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    z: Tensor
    gate: Gate


class Family(NamedTuple):
    name: str
    project: Callable[[Any, Tensor], Projected]
    norm: str
    output: str
    bypassed: tuple[str, ...] = ()
    """Further children whose weights are read without calling them, as the conv's and the norm's are."""


def _heads(x: Tensor, size: int) -> Tensor:
    return torch.unflatten(x, 2, (x.shape[2] // size, size))


def _qwen3_5(layer: Any, x: Tensor) -> Projected:
    keys, key_dim, value_dim = layer.key_dim, layer.head_k_dim, layer.head_v_dim
    q, k, v = layer.in_proj_qkv(x).split_with_sizes([keys, keys, layer.value_dim], 2)
    q, k, v, z = _heads(q, key_dim), _heads(k, key_dim), _heads(v, value_dim), _heads(layer.in_proj_z(x), value_dim)
    return Projected(q, k, v, layer.in_proj_a(x), layer.in_proj_b(x), z, Gate(layer.A_log, layer.dt_bias))


def _qwen3_next(layer: Any, x: Tensor) -> Projected:
    """Its projections are grouped by key head."""
    key_dim, group = layer.head_k_dim, layer.num_v_heads // layer.num_k_heads
    sizes = [key_dim, key_dim, group * layer.head_v_dim, group * layer.head_v_dim]
    q, k, v, z = _heads(layer.in_proj_qkvz(x), sum(sizes)).split_with_sizes(sizes, 3)
    b, a = _heads(layer.in_proj_ba(x), 2 * group).split_with_sizes([group, group], 3)
    v, z = (part.unflatten(3, (group, layer.head_v_dim)) for part in (v, z))
    return Projected(q, k, v, a, b, z, Gate(layer.A_log, layer.dt_bias))


def _kimi_linear(layer: Any, x: Tensor) -> Projected:
    forget = layer.forget_gate
    a, z = forget.f_b_proj(forget.f_a_proj(x)), layer.g_b_proj(layer.g_a_proj(x))
    q, k, v, a, z = (_heads(part, layer.head_dim) for part in (layer.q_proj(x), layer.k_proj(x), layer.v_proj(x), a, z))
    return Projected(q, k, v, a, layer.b_proj(x), z, Gate(forget.A_log.flatten(), forget.dt_bias))


def _olmo_hybrid(layer: Any, x: Tensor) -> Projected:
    q, k = (_heads(projection(x), layer.head_k_dim) for projection in (layer.q_proj, layer.k_proj))
    v, z = (_heads(projection(x), layer.head_v_dim) for projection in (layer.v_proj, layer.g_proj))
    gate = Gate(layer.A_log, layer.dt_bias, beta_scale=2.0 if layer.allow_neg_eigval else 1.0)
    return Projected(q, k, v, layer.a_proj(x), layer.b_proj(x), z, gate)


FAMILIES = {
    "Qwen3NextGatedDeltaNet": Family("Qwen3-Next", _qwen3_next, "norm", "out_proj"),
    "Qwen3_5GatedDeltaNet": Family("Qwen3.5", _qwen3_5, "norm", "out_proj"),
    "Qwen3_5MoeGatedDeltaNet": Family("Qwen3.5 MoE", _qwen3_5, "norm", "out_proj"),
    "KimiLinearDeltaAttention": Family("Kimi-Linear", _kimi_linear, "o_norm", "o_proj", ("forget_gate",)),
    "OlmoHybridGatedDeltaNet": Family("Olmo-Hybrid", _olmo_hybrid, "o_norm", "o_proj"),
}
"""By the name of the layer's class in transformers."""
