"""A patched layer's `forward`: which of its parts the kernels stand in for, on this pass."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from deltawave.integrations.transformers import stock
from deltawave.integrations.transformers.cache import advance, advance_packed, cached_tensors, is_stock_cache
from deltawave.integrations.transformers.families import FAMILIES, ModelFamily, Projected
from deltawave.integrations.transformers.original import each_sequence, run_original, unmarked
from deltawave.integrations.transformers.packing import MARKS, find_edges
from deltawave.integrations.transformers.training import differentiable
from deltawave.kernels.layer.request import check_head_size
from deltawave.ops.parts import Norm
from deltawave.runtime.devices import runtime_for

NOTICES = "_deltawave_notices"
"""The attribute that makes a layer patched: what has been said of its model, so that nothing is said twice."""
LAST_REASON = "_deltawave_last_reason"
"""The attribute that says why a layer's last pass was left to transformers, if it was."""
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def forward(
    kind: Any,
    layer: Any,
    /,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    cache_params: Any = None,
    **kwargs: Any,
) -> Any:
    """`kind` is the layer's class in transformers."""
    x, cache = hidden_states, cache_params if cache is None else cache  # Its name until transformers 5.24.
    if NOTICES not in layer.__dict__:
        return kind.forward(layer, x, cache, attention_mask, **kwargs)

    family, edges = FAMILIES[kind.__name__], None
    if any(kwargs.get(name) is not None for name in MARKS):
        edges = find_edges(kwargs, x, cache is not None)
    if _leaves_pass(layer, _stranger(layer, kind, cache)):
        if edges is None:
            return kind.forward(layer, x, cache, attention_mask, **kwargs)
        return each_sequence(lambda piece: kind.forward(layer, piece, None, None, **unmarked(kwargs)), edges, x)
    if attention_mask is not None:
        x = (x * attention_mask[:, :, None]).to(x.dtype)
    outputs = family.project(layer, x)
    # The layer reads its conv's weights without calling it, so it has to run the hook that fetches offloaded ones.
    conv, entry = layer.conv1d, None if cache is None else cache.layers[layer.layer_idx]
    if (offloading := conv.__dict__.get("_hf_hook")) is not None:
        offloading.pre_forward(conv)
    core = _run_kernels(layer, family, family.arrange(layer, outputs), entry, edges)
    if offloading is not None:
        offloading.post_forward(conv, ())
    if core is None:
        core = run_original(kind, layer, x, outputs, cache, edges, kwargs)
    return getattr(layer, family.output)(core)


def give_notice(said: set[str], reason: str | None) -> None:
    """Say, once for a model, why transformers' own code runs."""
    if reason and reason not in said:
        said.add(reason)
        warnings.warn(f"deltawave leaves the layer to transformers, since {reason}", stacklevel=3)


def lasting_reason(layer: Any, kind: type) -> str | None:
    """Why a patched layer, as it now is, would be left to transformers in any pass."""
    if getattr(vars(layer).get("_old_forward", layer.forward), "__func__", None) is not type(layer).forward:
        if "_kernel_repo" in vars(layer):
            return "its forward is a kernel from the hub; load the model with `use_kernels=False`"
        return "its forward has been replaced"
    weight = layer.conv1d.weight
    is_offloaded = weight.is_meta
    return _stranger(layer, kind, None) or _unserved(layer, weight) or (None if is_offloaded else _odd([weight]))


def _leaves_pass(layer: Any, reason: str | None) -> bool:
    if not torch.compiler.is_compiling():
        layer.__dict__[LAST_REASON] = reason
        give_notice(layer.__dict__[NOTICES], reason)
    return bool(reason)


def _unserved(layer: Any, weight: Tensor) -> str | None:
    """Why the kernels cannot take a layer with this conv weight, whatever its input."""
    if layer.activation not in ("silu", "swish"):
        return f"its conv's activation is {layer.activation!r}, and not 'silu'"
    if not 2 <= weight.shape[-1] <= 4:
        return f"its conv has width {weight.shape[-1]}, and not 2, 3 or 4"
    sizes = (layer.head_dim,) * 2 if "head_dim" in layer.__dict__ else (layer.head_k_dim, layer.head_v_dim)
    return _refusal(*sizes, None if weight.is_meta else weight.device)


def _run_kernels(layer: Any, family: ModelFamily, inputs: Projected, entry: Any, edges: Tensor | None) -> Tensor | None:
    """`[B, T, Hv * DV]`, or None if they cannot."""
    weight, bias, module, gate = layer.conv1d.weight, layer.conv1d.bias, getattr(layer, family.norm), inputs.gate
    norm = _fused_norm(module, inputs.z)
    tensors = [*inputs[:5], weight, bias, *cached_tensors(entry)]
    tensors += (gate.A_log, gate.dt_bias) if gate else ()
    tensors += (norm.z, norm.weight) if norm else ()
    given = [x for x in tensors if x is not None]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in given)
    reason = _unserved(layer, weight) or _odd_gate(inputs) or _obstacle(given)
    if _leaves_pass(layer, reason or (_not_trained(entry) if trains else None)):
        return None
    parts = inputs, weight[:, 0], bias, norm
    if trains:
        out = differentiable(*parts, entry, edges)
    else:
        out = advance(*parts, entry) if edges is None else advance_packed(*parts, edges)
    if norm is None:
        shape = (-1, out.shape[-1]) if family.norm_is_flat else out.shape
        return module(out.reshape(shape), inputs.z.reshape(shape)).reshape(*out.shape[:2], -1)
    return out.flatten(2)


def _fused_norm(module: Any, z: Tensor) -> Norm | None:
    """None if it has to be called."""
    if stock.is_untouched(module, "RMSNormGated") and module.activation in _ACTIVATIONS:
        weight = module.weight
        if stock.is_plain(weight) and weight.shape == z.shape[-1:]:
            return Norm(z, weight, module.variance_epsilon, _ACTIVATIONS[module.activation])
    return None


def _stranger(layer: Any, kind: type, cache: Any) -> str | None:
    """Code that is not transformers' own may use the layer's children in any way."""
    if name := stock.replaced_function(kind):
        return f"{name} has been replaced"
    if cache is not None and not is_stock_cache(cache, layer.layer_idx):
        return f"its cache is a {type(cache).__name__}, which may keep the state in a way of its own"
    return None


def _odd_gate(inputs: Projected) -> str | None:
    """transformers would broadcast, or let a state grow, and the kernels do not."""
    heads, gate = inputs.v.shape[:-1], inputs.gate
    if gate is not None and (gate.lower_bound or 0) > 0:
        return "its gate's lower bound is above 0"
    agree = inputs.b.shape == heads and inputs.a.shape in (heads, (*heads, inputs.q.shape[-1]))
    if agree and gate is not None:
        agree = (gate.A_log.shape, gate.dt_bias.shape) == ((math.prod(heads[2:]),), (math.prod(inputs.a.shape[2:]),))
    return None if agree else "its gate does not have a value for each head"


def _not_trained(entry: Any) -> str | None:
    return "it needs gradients, and its cache records the past" if entry is not None and entry.record_past else None


def _obstacle(tensors: list[Tensor]) -> str | None:
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "it runs under forward-mode differentiation or torch.func"
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return "torch.jit.trace would not see our kernels"
    return _odd(tensors)


def _odd(tensors: list[Tensor]) -> str | None:
    if (odd := next((x for x in tensors if not stock.is_plain(x)), None)) is None:
        return None
    kind = Tensor if type(odd) is torch.nn.Parameter else type(odd)  # One cause, and so one notice.
    return f"one of its tensors is a {kind.__name__} of {odd.dtype} on {odd.device.type}"


@torch.compiler.assume_constant_result
def _refusal(key_dim: int, value_dim: int, device: torch.device | None) -> str | None:
    try:
        check_head_size("it", key_dim)
        check_head_size("it", value_dim)
        if device is not None:
            runtime_for(device)
    except ValueError as refusal:
        return str(refusal)
    return None
