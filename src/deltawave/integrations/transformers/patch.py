"""Giving one model's layers a subclass whose `forward` is ours, and taking it away.

An attribute `forward` would not last: the `kernels` package deletes it at each `model.train()`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from deltawave.integrations.transformers import journalled, releases, trial
from deltawave.integrations.transformers.families import FAMILIES
from deltawave.integrations.transformers.layer import LAST_REASON, NOTICES, forward, give_notice, lasting_reason
from deltawave.integrations.transformers.ngrams import add_gaps, drop_gaps, is_ngram_layer
from deltawave.integrations.transformers.packing import keep_apart
from deltawave.integrations.transformers.stock import is_stock_class
from deltawave.ops import checks

_Model = TypeVar("_Model", bound=nn.Module)

REFUSAL = "_deltawave_refusal"
"""The attribute of a layer that failed its trial, and so keeps its class: why."""
_RELEASE = "_deltawave_release"
"""In a pickled layer's state: the release of transformers that it was patched under."""
_SUPPORTED = (
    f"{', '.join(x.name for x in FAMILIES.values())}, in transformers {releases.named(releases.OLDEST)} or later"
)


def patch(model: _Model, *, journal: bool = False) -> _Model:
    """Make this Hugging Face model's linear-attention layers run on deltawave. It returns the model.

    The weights, the cache and every other model stay as they are. Whatever the kernels cannot take, such as a pass in
    float64, runs on transformers' own code, with one warning. So does a layer that a newer transformers has changed.
    `patch_status` says which, and why.

    With `journal`, `model.generate` spares a GPU most writes of a large batch's states, which takes more memory. On a
    CPU, it spares assisted generation a state for each draft.

    Example:
        >>> model = dw.patch(transformers.AutoModelForCausalLM.from_pretrained("Qwen/Qwen3.5-4B"))  # doctest: +SKIP
    """
    layers = list(_layers(model))
    if not layers:
        raise ValueError(
            f"model is a {type(model).__name__}, with no layer that deltawave runs; it supports {_SUPPORTED}"
        )
    if objection := releases.objection():
        raise ValueError(objection)
    checks.instance("journal", journal, bool, optional=False)
    owner = journalled.owner_of_generate(model)
    if journal and owner is None:
        raise ValueError(f"model is a {type(model).__name__}, which has no `generate`; `journal=True` needs one")
    journalled.unwrap_generate(model)
    if journal:
        journalled.wrap_generate(owner)
    said: set[str] = set()
    for layer in layers:
        vars(layer).pop(REFUSAL, None)
        if NOTICES not in vars(layer) and releases.is_newer() and (refusal := _refusal(model, layer)):
            vars(layer)[REFUSAL] = refusal
            give_notice(said, refusal)
            continue
        _change_class(layer, _patched)
        give_notice(vars(layer).setdefault(NOTICES, said), lasting_reason(layer, stock_class(type(layer))))
    for text_model in _text_models(model):
        is_patched = any(NOTICES in vars(layer) for layer in _layers(text_model))
        if is_patched and keep_apart not in text_model._forward_pre_hooks.values():
            text_model.register_forward_pre_hook(keep_apart, with_kwargs=True)
            for ngrams in filter(is_ngram_layer, text_model.modules()):
                ngrams.register_forward_pre_hook(add_gaps, with_kwargs=True)
                ngrams.register_forward_hook(drop_gaps, with_kwargs=True, prepend=True)
    return model


def unpatch(model: _Model) -> _Model:
    """Undo `patch`. It returns the model, whose caches stay valid."""
    for layer in _layers(model):
        # Enough by itself, where another library holds on to our class or `forward`.
        for name in (NOTICES, LAST_REASON, REFUSAL):
            vars(layer).pop(name, None)
        _change_class(layer, _unpatched)
    journalled.unwrap_generate(model)
    for module in (module for text_model in _text_models(model) for module in text_model.modules()):
        for hooks, with_kwargs in (
            (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
            (module._forward_hooks, module._forward_hooks_with_kwargs),
        ):
            for number in [number for number, hook in hooks.items() if hook in (keep_apart, add_gaps, drop_gaps)]:
                del hooks[number], with_kwargs[number]
    return model


@torch.no_grad()
def warm_up(model: nn.Module, *, assisted: bool = False) -> None:
    """Compile all that a patched model's layers need for prompts and tokens, at any batch size and length.

    Call it once the model has its device and type. With `assisted`, it also compiles what taking tokens back needs.
    """
    layers = [layer for layer in _layers(model) if NOTICES in vars(layer)]
    if not layers and not any(REFUSAL in vars(layer) for layer in _layers(model)):
        raise ValueError("model has no patched layer; it needs `deltawave.patch` first")
    from transformers.cache_utils import Cache, LinearAttentionLayer

    has_journal = any(map(journalled.is_wrapped, model.modules()))
    for layer, recording in ((layer, recording) for layer in layers for recording in range(1 + assisted)):
        entry, weight = LinearAttentionLayer(), layer.conv1d.weight
        cache = Cache(layers=[entry] * (layer.layer_idx + 1))
        device = "cpu" if weight.is_meta else weight.device  # An offloaded layer's hook moves its inputs.
        # Some families keep the conv in f32, whatever the model's type.
        dtype = getattr(getattr(layer, FAMILIES[stock_class(type(layer)).__name__].norm), "weight", weight).dtype
        if recording:
            entry.activate_past_recording()
        prompt, drafts, token = (torch.zeros(2, n, layer.hidden_size, dtype=dtype, device=device) for n in (8, 2, 1))
        for kept in range(1 + recording):
            entry.recurrent_states_to_keep = kept
            for x in (drafts, token):
                layer(x, cache)
        if has_journal:
            entry.reset()  # A journal starts only with a sequence.
            with journalled.journalling(least_bytes=0):
                for x in (prompt, drafts, token) if recording else (prompt, token):
                    layer(x, cache)
                    if recording and hasattr(entry, "recurrent_states_history"):
                        entry.crop(-1)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; it needs to be a torch.nn.Module, such as a pipeline's .model"
        )


def stock_class(kind: type) -> Any:
    return next((base for base in kind.__mro__ if base.__name__ in FAMILIES and is_stock_class(base)), None)


def _layers(model: nn.Module) -> Iterator[Any]:
    check_model(model)
    return (module for module in model.modules() if stock_class(type(module)))


def _refusal(model: nn.Module, layer: Any) -> str | None:
    """The config is the nearest one above the layer, which in a model with vision is the text's."""
    owners = [x for x in model.modules() if "config" in vars(x) and any(inner is layer for inner in x.modules())]
    if owners:
        found = trial.difference(stock_class(type(layer)), owners[-1].config, getattr(layer, "layer_idx", 0))
    else:
        found = "its trial needs the config of the model that holds it"
    return found and _as_newer(found)


def _as_newer(cause: str) -> str:
    return f"transformers {releases.installed()} is newer than deltawave knows, and {cause}"


def _text_models(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that make the attention's mask, and run the stack of layers."""
    for module in model.modules():
        if hasattr(module, "config") and "layers" in module._modules and any(_layers(module.get_submodule("layers"))):
            yield module


def _change_class(layer: nn.Module, change: Callable[[type], type]) -> None:
    kind = type(layer)
    if parametrize.is_parametrized(layer):  # PyTorch's subclass has to stay on top, for PyTorch to take it away.
        layer.__class__ = type(kind.__name__, (change(kind.__bases__[0]),), dict(vars(kind)))
    else:
        layer.__class__ = change(kind)
    for name in ("forward", "_old_forward"):  # accelerate keeps the method that it found, already bound.
        if getattr(vars(layer).get(name), "__func__", None) is kind.forward:
            setattr(layer, name, MethodType(type(layer).forward, layer))


@functools.cache
def _patched(kind: Any) -> type:
    """It keeps the name, by which transformers and accelerate know a layer. A user's subclass stays above ours."""
    if hasattr(kind, "unpatched_class"):
        return kind
    members = {"__module__": kind.__module__, "__reduce_ex__": _reduce, "unpatched_class": kind}
    if not is_stock_class(kind):
        return type(kind.__name__, (kind, _patched(stock_class(kind))), members)

    @functools.wraps(kind.forward)
    def method(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return forward(kind, layer, *args, **kwargs)

    return type(kind.__name__, (kind,), members | {"forward": method, "__setstate__": _restore})


def _unpatched(kind: type) -> type:
    return vars(kind).get("unpatched_class", kind)


def _reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle finds a class by its name, which is the original's."""
    return _blank_layer, (layer.unpatched_class,), layer.__getstate__() | {_RELEASE: releases.installed()}


def _restore(layer: Any, state: dict[str, Any]) -> None:
    """The trial cannot run here, since the model that holds the config is not yet whole."""
    state = dict(state)
    if state.pop(_RELEASE, None) != releases.installed() and releases.is_newer() and NOTICES in state:
        state[REFUSAL] = _as_newer("the model was pickled under another release; call `deltawave.patch` again")
        give_notice(state.pop(NOTICES), state[REFUSAL])
    stock_class(type(layer)).__setstate__(layer, state)


def _blank_layer(kind: type) -> object:
    return object.__new__(_patched(kind))
