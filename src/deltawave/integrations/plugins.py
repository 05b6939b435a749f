"""The entry points that vLLM and SGLang call. Both call every one that is installed, so these wait to be asked."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from importlib import metadata
from types import ModuleType
from typing import Any

import wrapt

SWITCH = "DELTAWAVE_PLUGINS"

_VERSIONS = {"vllm": "0.33.0", "sglang": "0.5.23"}
# Each of vLLM's layers, with its names for our functions. Other models share the conv, and keep vLLM's.
_VLLM = {
    "qwen_gdn_linear_attn": {
        "fused_recurrent_gated_delta_rule_packed_decode": "fused_recurrent_gated_delta_rule_packed_decode",
        "fused_sigmoid_gating_delta_rule_update": "fused_sigmoid_gating_delta_rule_update",
        "causal_conv1d_update": "causal_conv1d_update",
        "fla_chunk_gated_delta_rule": "chunk_gated_delta_rule",
    },
    "olmo_gdn_linear_attn": {
        "causal_conv1d_update": "causal_conv1d_update",
        "chunk_gated_delta_rule": "chunk_gated_delta_rule",
    },
}
_SGLANG = (
    "attention.fla.fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode",
    "attention.fla.fused_recurrent.fused_recurrent_kda_packed_decode",
    "attention.linear.fused_sigmoid_gating_recurrent.fused_sigmoid_gating_delta_rule_update",
    "attention.fla.chunk.chunk_gated_delta_rule",
    "attention.fla.kda.chunk_kda",
    "mamba.causal_conv1d_triton.causal_conv1d_update",
)


def register_vllm() -> None:
    """Importing a layer starts CUDA, after which vLLM cannot fork its workers. So we wait until vLLM imports it."""
    if _is_wanted("vllm"):
        for layer, names in _VLLM.items():
            hook = functools.partial(_replace_in_layer, names)
            wrapt.register_post_import_hook(hook, f"vllm.model_executor.layers.mamba.gdn.{layer}")


def register_sglang() -> None:
    if _is_wanted("sglang"):
        places = {f"sglang.kernels.ops.{place}": place.rpartition(".")[2] for place in _SGLANG}
        for place, hook in _hooks("sglang", places).items():
            registry = importlib.import_module("sglang.srt.plugins.hook_registry")
            registry.HookRegistry.register(place, hook, registry.HookType.AROUND)


def _replace_in_layer(names: Mapping[str, str], layer: ModuleType) -> None:
    for place, hook in _hooks("vllm", {f"{layer.__name__}.{theirs}": ours for theirs, ours in names.items()}).items():
        name = place.rpartition(".")[2]
        theirs = inspect.unwrap(getattr(layer, name), stop=_is_not_ours)
        setattr(layer, name, functools.update_wrapper(functools.partial(hook, theirs), theirs))


def _is_wanted(engine: str) -> bool:
    if os.environ.get(SWITCH, "").strip().lower() in ("", "0", "false", "no", "off"):
        return False
    try:
        version = metadata.version(engine)
    except metadata.PackageNotFoundError:
        version = "one that pip does not know"
    if not (is_known := version.partition("+")[0] == _VERSIONS[engine]):
        _step_aside(engine, f"it knows version {_VERSIONS[engine]}, and this is {version}")
    return is_known


def _hooks(engine: str, places: Mapping[str, str]) -> dict[str, Callable[..., Any]]:
    """For each place, what to call with the engine's function and its arguments. It is all of them or none."""
    ours = importlib.import_module(f"deltawave.integrations.{engine}")
    hooks: dict[str, Callable[..., Any]] = {}
    try:
        for place, name in places.items():
            module, _, their_name = place.rpartition(".")
            pair = getattr(ours, name), getattr(importlib.import_module(module), their_name)
            if len({tuple(inspect.signature(function).parameters) for function in pair}) > 1:
                raise LookupError(f"{place} has other arguments than it expects")
            hooks[place] = functools.partial(_ours_or_theirs, pair[0], ours.Unsupported)
    except (LookupError, ImportError, AttributeError) as cause:
        _step_aside(engine, cause)
        return {}
    return hooks


def _step_aside(engine: str, cause: object) -> None:
    warnings.warn(f"deltawave leaves {engine}'s kernels in place: {cause}", stacklevel=2)


def _ours_or_theirs(
    ours: Callable[..., Any], unsupported: type[Exception], theirs: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Both keep the same pools, so a call that we cannot do, such as a tree of drafts, is the engine's as before."""
    try:
        return ours(*args, **kwargs)
    except unsupported as cause:
        warnings.warn(f"{cause}; the engine's own kernel runs instead", stacklevel=2)
    return theirs(*args, **kwargs)


def _is_not_ours(function: Callable[..., Any]) -> bool:
    """A plugin may be loaded twice in one process."""
    return getattr(function, "func", None) is not _ours_or_theirs
