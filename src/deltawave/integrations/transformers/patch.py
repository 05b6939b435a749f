"""Replacing the `forward` of one model's layers, and putting it back."""

from __future__ import annotations

import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from deltawave.integrations.transformers.cache import advance
from deltawave.integrations.transformers.families import FAMILIES, Family
from deltawave.kernels.request import check_head_size
from deltawave.ops.parts import Norm

_Model = TypeVar("_Model", bound=nn.Module)

_OLDEST, _NEWEST = (5, 17), (5, 27)
_SUPPORTED = "{}, in transformers {}.{} to {}.{}".format(
    ", ".join(x.name for x in FAMILIES.values()), *_OLDEST, *_NEWEST
)
_PACKING = ("cu_seq_lens_q", "seq_idx")


def patch(model: _Model) -> _Model:
    """Make this Hugging Face model's linear-attention layers run on deltawave. It returns the model.

    The weights, the cache and every other model stay as they are. A pass that needs gradients, or that has several
    sequences packed into one row, takes the original path, with one warning.

    Example:
        >>> model = dw.patch(transformers.AutoModelForCausalLM.from_pretrained("Qwen/Qwen3.5-4B"))  # doctest: +SKIP
    """
    layers = list(_layers(model))
    if not layers:
        raise ValueError(
            f"model is a {type(model).__name__}, with no layer that deltawave runs; it supports {_SUPPORTED}"
        )
    version = sys.modules["transformers"].__version__
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= _NEWEST:
        raise ValueError(f"transformers has version {version}; deltawave supports {_SUPPORTED}")
    for layer, _ in layers:
        _check(layer)
    warned: set[str] = set()
    for layer, family in layers:
        if _patched_attribute(layer) is None:
            # accelerate's hooks wrap the layer, and keep its own `forward` under another name.
            name = "_old_forward" if "_old_forward" in vars(layer) else "forward"
            setattr(layer, name, functools.partial(_forward, layer, family, vars(layer).get(name), warned))
    return model


def unpatch(model: _Model) -> _Model:
    """Undo `patch`. It returns the model, whose caches stay valid."""
    for layer, _ in _layers(model):
        while (name := _patched_attribute(layer)) is not None:
            original = vars(layer).pop(name).args[2]
            if original is not None or name != "forward":
                setattr(layer, name, original or type(layer).forward.__get__(layer))
    return model


@torch.no_grad()
def warm_up(model: nn.Module, *, assisted: bool = False) -> None:
    """Compile all that a patched model's layers need for prompts and tokens, at any batch size and length.

    Call it once the model has its device and type. With `assisted`, it also compiles what taking tokens back needs.
    """
    layers = [layer for layer, _ in _layers(model) if _patched_attribute(layer)]
    if not layers:
        raise ValueError("model has no patched layer; it needs `deltawave.patch` first")
    from transformers.cache_utils import Cache, LinearAttentionLayer

    for layer, recording in ((layer, recording) for layer in layers for recording in range(1 + assisted)):
        entry, weight = LinearAttentionLayer(), layer.conv1d.weight
        cache = Cache(layers=[entry] * (layer.layer_idx + 1))
        device = "cpu" if weight.is_meta else weight.device  # An offloaded layer's hook moves its inputs.
        if recording:
            entry.activate_past_recording()
        for kept in range(1 + recording):
            entry.recurrent_states_to_keep = kept
            for tokens in (2, 1):
                layer(torch.zeros(2, tokens, layer.hidden_size, dtype=weight.dtype, device=device), cache)


def _layers(model: object) -> Iterator[tuple[Any, Family]]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; it needs to be a torch.nn.Module, such as a pipeline's .model"
        )
    for module in model.modules():
        kind = type(module)
        if kind.__name__ in FAMILIES and kind.__module__.startswith("transformers.models."):
            yield module, FAMILIES[kind.__name__]


def _check(layer: Any) -> None:
    if layer.activation not in ("silu", "swish"):
        raise ValueError(f"the model's hidden_act is {layer.activation!r}; deltawave's conv needs 'silu'")
    if not 2 <= layer.conv_kernel_size <= 4:
        raise ValueError(f"the model's conv has width {layer.conv_kernel_size}; deltawave needs 2, 3 or 4")
    for name in ("head_dim", "head_k_dim", "head_v_dim"):
        if hasattr(layer, name):
            check_head_size("the model", getattr(layer, name))


def _patched_attribute(layer: nn.Module) -> str | None:
    names = ("forward", "_old_forward")
    return next((name for name in names if getattr(vars(layer).get(name), "func", None) is _forward), None)


def _forward(
    layer: Any,
    family: Family,
    original: Callable[..., Tensor] | None,
    warned: set[str],
    /,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    cache_params: Any = None,
    **kwargs: Any,
) -> Tensor:
    cache = cache_params if cache is None else cache  # Its name until transformers 5.24.
    if reason := _obstacle(layer, hidden_states, kwargs):
        if not torch.compiler.is_compiling() and reason not in warned:
            warned.add(reason)
            warnings.warn(f"deltawave leaves this pass to transformers, since {reason}", stacklevel=2)
        forward = original or functools.partial(type(layer).forward, layer)
        return forward(hidden_states, cache, attention_mask, **kwargs)

    if attention_mask is not None:
        hidden_states = (hidden_states * attention_mask[:, :, None]).to(hidden_states.dtype)
    conv, norm = layer.conv1d, getattr(layer, family.norm)
    # An offloaded child gets its weights from its hook, which only calling it would run.
    hooked = [x for x in (conv, norm, *(getattr(layer, name) for name in family.bypassed)) if "_hf_hook" in x.__dict__]
    for child in hooked:
        child._hf_hook.pre_forward(child)
    inputs = family.project(layer, hidden_states)
    gated_norm = Norm(inputs.z, norm.weight, norm.variance_epsilon, norm.activation)
    entry = None if cache is None else cache.layers[layer.layer_idx]
    out = advance(inputs, conv.weight[:, 0], conv.bias, gated_norm, entry)
    for child in hooked:
        child._hf_hook.post_forward(child, ())
    result: Tensor = getattr(layer, family.output)(out.flatten(2))
    return result


def _obstacle(layer: nn.Module, x: Tensor, kwargs: dict[str, Any]) -> str | None:
    if torch.is_grad_enabled() and (x.requires_grad or any(weight.requires_grad for weight in layer.parameters())):
        return "it needs gradients; for inference, run it under torch.no_grad()"
    if any(kwargs.get(name) is not None for name in _PACKING):
        return "its rows are packed"
    if x.dtype is torch.float64 or not (x.is_cuda or x.is_cpu):
        return f"its input is {x.dtype} on {x.device}"
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return "torch.jit.trace would not see our kernels"
    return None
