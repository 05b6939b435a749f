"""What each family of models calls the parts of its layer. The projections stay the model's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from deltawave.integrations.transformers import narrow
from deltawave.integrations.transformers.stock import is_untouched
from deltawave.ops.parts import Gate

Outputs: TypeAlias = dict[str, Tensor]
"""What a layer's children gave, by their dotted names."""


class Projected(NamedTuple):
    """`[B, T, ...]`, with the heads apart, as `decode` takes them."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    z: Tensor
    gate: Gate | None


class ModelFamily(NamedTuple):
    name: str
    project: Callable[[Any, Tensor], Outputs]
    """It calls the projections in the layer's own order, so that any dropout in them draws the same numbers."""
    arrange: Callable[[Any, Outputs], Projected]
    norm: str
    output: str
    norm_is_flat: bool = True
    """Whether the layer gives its norm `[B * T * Hv, DV]`, and not `[B, T, Hv, DV]`."""


def _each_of(*names: str) -> Callable[[Any, Tensor], Outputs]:
    return lambda layer, x: {name: narrow.project(getattr(layer, name), x) for name in names}


def _heads(x: Tensor, size: int) -> Tensor:
    return torch.unflatten(x, 2, (x.shape[2] // size, size))


def _qwen3_5(layer: Any, outputs: Outputs) -> Projected:
    (qkv, z, b, a), keys, key_dim, value_dim = outputs.values(), layer.key_dim, layer.head_k_dim, layer.head_v_dim
    q, k, v = qkv.split_with_sizes([keys, keys, layer.value_dim], 2)
    q, k, v, z = _heads(q, key_dim), _heads(k, key_dim), _heads(v, value_dim), _heads(z, value_dim)
    return Projected(q, k, v, a, b, z, Gate(layer.A_log, layer.dt_bias))


def _qwen3_next(layer: Any, outputs: Outputs) -> Projected:
    """Its projections are grouped by key head."""
    (qkvz, ba), key_dim, group = outputs.values(), layer.head_k_dim, layer.num_v_heads // layer.num_k_heads
    sizes = [key_dim, key_dim, group * layer.head_v_dim, group * layer.head_v_dim]
    q, k, v, z = _heads(qkvz, sum(sizes)).split_with_sizes(sizes, 3)
    b, a = _heads(ba, 2 * group).split_with_sizes([group, group], 3)
    v, z = (part.unflatten(3, (group, layer.head_v_dim)) for part in (v, z))
    return Projected(q, k, v, a, b, z, Gate(layer.A_log, layer.dt_bias))


def _kda(
    name: str,
    gate_class: str,
    decay: tuple[str, ...],
    output_gate: tuple[str, ...],
    lower_bound: Callable[[Any], float | None],
) -> ModelFamily:
    """Kimi-Linear and its kin. Each gate comes from a chain of projections: one, or two of low rank."""

    def project(layer: Any, x: Tensor) -> Outputs:
        outputs, forget = {name: getattr(layer, name)(x) for name in ("q_proj", "k_proj", "v_proj")}, layer.forget_gate
        if is_untouched(forget, gate_class):
            outputs |= _chain(forget, decay, x, "forget_gate.")
        else:
            outputs["forget_gate"] = forget(x)
        outputs["b_proj"] = narrow.project(layer.b_proj, x)
        return outputs | _chain(layer, output_gate, x)

    def arrange(layer: Any, outputs: Outputs) -> Projected:
        q, k, v, z = (_heads(outputs[name], layer.head_dim) for name in ("q_proj", "k_proj", "v_proj", output_gate[-1]))
        if "forget_gate" in outputs:
            return Projected(q, k, v, outputs["forget_gate"], outputs["b_proj"].float().sigmoid(), z, None)
        a, forget = _heads(outputs[f"forget_gate.{decay[-1]}"], layer.head_dim), layer.forget_gate
        gate = Gate(forget.A_log.flatten(), forget.dt_bias, lower_bound(forget))
        return Projected(q, k, v, a, outputs["b_proj"], z, gate)

    return ModelFamily(name, project, arrange, "o_norm", "o_proj", norm_is_flat=False)


def _chain(module: Any, names: tuple[str, ...], x: Tensor, prefix: str = "") -> Outputs:
    outputs = {}
    for name in names:
        outputs[prefix + name] = x = narrow.project(getattr(module, name), x)
    return outputs


def _olmo_hybrid(layer: Any, outputs: Outputs) -> Projected:
    (q, k, v, b, a, z), key_dim, value_dim = outputs.values(), layer.head_k_dim, layer.head_v_dim
    gate = Gate(layer.A_log, layer.dt_bias, beta_scale=2.0 if layer.allow_neg_eigval else 1.0)
    return Projected(_heads(q, key_dim), _heads(k, key_dim), _heads(v, value_dim), a, b, _heads(z, value_dim), gate)


_QWEN3_5 = _each_of("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), _qwen3_5, "norm", "out_proj"
_OLMO_PROJECTIONS = _each_of("q_proj", "k_proj", "v_proj", "b_proj", "a_proj", "g_proj")
_LOW_RANK = ("f_a_proj", "f_b_proj"), ("g_a_proj", "g_b_proj")
_FULL_RANK = ("f_proj",), ("g_proj",)

FAMILIES = {
    "Qwen3NextGatedDeltaNet": ModelFamily(
        "Qwen3-Next", _each_of("in_proj_qkvz", "in_proj_ba"), _qwen3_next, "norm", "out_proj"
    ),
    "Qwen3_5GatedDeltaNet": ModelFamily("Qwen3.5", *_QWEN3_5),
    "Qwen3_5MoeGatedDeltaNet": ModelFamily("Qwen3.5 MoE", *_QWEN3_5),
    "Qwen4TextGatedDeltaNet": ModelFamily("Qwen4", *_QWEN3_5),
    "Qwen4MoeTextGatedDeltaNet": ModelFamily("Qwen4 MoE", *_QWEN3_5),
    "Qwen4ExpTextGatedDeltaNet": ModelFamily("Qwen4-Exp", *_QWEN3_5),
    "LaraMiniGatedDeltaNet": ModelFamily("Lara Mini", *_QWEN3_5),
    "KimiLinearDeltaAttention": _kda("Kimi-Linear", "KimiLinearForgetGate", *_LOW_RANK, lambda gate: None),
    "Glm5NextTextLinearAttention": _kda(
        "GLM-5-Next", "Glm5NextTextForgetGate", *_LOW_RANK, lambda gate: gate.safe_gate_lower_bound
    ),
    "BailingHybridDeltaAttention": _kda(
        "Bailing Hybrid", "BailingHybridForgetGate", *_FULL_RANK, lambda x: x.lower_bound if x.safe_gate else None
    ),
    "OlmoHybridGatedDeltaNet": ModelFamily("Olmo-Hybrid", _OLMO_PROJECTIONS, _olmo_hybrid, "o_norm", "o_proj"),
}
"""By the name of the layer's class in transformers."""
