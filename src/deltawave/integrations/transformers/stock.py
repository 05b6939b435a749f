"""Whether a part is still as transformers made it. Only then may a kernel stand in for it."""

from __future__ import annotations

import functools
import os
import sys
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from deltawave.ops.checks import FLOATS

_MAKERS = "transformers.", "kernels."
_HUBS_NORM = {"_repo_id": "kernels-community/fla", "layer_name": "FusedRMSNormGated", "_revision": None}
_FUNCTIONS = (
    *("apply_mask_to_padding_states", "causal_conv1d_forward", "causal_conv1d_fn", "causal_conv1d_update", "l2norm"),
    *("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    *("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
)
"""What a layer's `forward` calls in its own module."""


def is_stock_class(kind: type) -> bool:
    """A subclass may have taken its base's name and module, as ours does."""
    return kind.__module__.startswith(_MAKERS) and getattr(sys.modules[kind.__module__], kind.__name__, None) is kind


def is_untouched(module: nn.Module, suffix: str) -> bool:
    """Whether calling it would run the `forward` of transformers' class whose name ends so, and nothing else."""
    return _is_bare(module) and _is_stock(type(module), suffix)


def is_plain_linear(module: Any) -> bool:
    """Whether calling it would run torch's own product with a plain weight, and nothing else."""
    if type(module) is not nn.Linear or torch._C._len_torch_function_stack():
        return False
    return _is_bare(module) and is_plain(module.weight) and _linear_is_torchs()


@torch.compiler.assume_constant_result
def _linear_is_torchs() -> bool:
    is_own = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
    return is_own and nn.functional.linear is torch._C._nn.linear


def _is_bare(module: nn.Module) -> bool:
    hooks: tuple[Any, ...] = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    hooks += every_module._global_forward_hooks, every_module._global_forward_pre_hooks
    hooks += every_module._global_backward_hooks, every_module._global_backward_pre_hooks
    return not any(map(len, hooks)) and ("forward" not in module.__dict__ or _has_hubs_norm(module))


def _has_hubs_norm(module: nn.Module) -> bool:
    """On a GPU, `from_pretrained` gives each gated norm this kernel, of the same formula, without being asked."""
    forward = module.__dict__["forward"]
    return isinstance(forward, MethodType) and forward.__self__ is module and _is_hubs_norm(forward.__func__)


@torch.compiler.assume_constant_result
def _is_hubs_norm(function: Any) -> bool:
    """Whether `kernels` loaded it from a released version of that repository, and not from a branch or a folder."""
    loaded = getattr(sys.modules.get("kernels._internals.layer.layer"), "_CACHED_LAYER", {})
    return "LOCAL_KERNELS" not in os.environ and any(
        kind.forward is function and getattr(function, "__globals__", {}).get("__name__") == kind.__module__
        for repo, kind in loaded.items()
        if vars(repo).items() >= _HUBS_NORM.items()
    )


def is_plain(x: Tensor) -> bool:
    """Whether a kernel can read it: a quantised or sharded one is of a subclass."""
    return type(x) in (Tensor, nn.Parameter) and x.dtype in FLOATS and x.layout is torch.strided and not x.is_meta


@torch.compiler.assume_constant_result
def replaced_function(kind: Any) -> str | None:
    """The name of one that a layer of this class would run, and that is no longer transformers' own."""
    names = vars(sys.modules[kind.__module__])
    if not _is_stock_function(kind.forward):
        return f"{kind.__name__}.forward"
    return next((name for name in _FUNCTIONS if name in names and not _is_stock_function(names[name])), None)


@torch.compiler.assume_constant_result
def _is_stock(kind: Any, suffix: str) -> bool:
    return kind.__name__.endswith(suffix) and is_stock_class(kind) and _is_stock_function(kind.forward)


@functools.lru_cache(256)
def _is_stock_function(function: Any) -> bool:
    """`functools.wraps` copies `__module__`, but a function's globals tell who wrote it."""
    home = function.__globals__["__name__"] if hasattr(function, "__globals__") else type(function).__module__
    return home.startswith(_MAKERS) and (
        not hasattr(function, "__wrapped__") or _is_stock_function(function.__wrapped__)
    )
