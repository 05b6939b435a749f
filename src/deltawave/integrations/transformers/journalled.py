"""A journal on a cache's tensors, for the span of one `generate` call.

Meanwhile the layer's part of the cache has a subclass without those tensors. Whoever asks for them, or copies it, first
ends the journal. So nothing here needs to know what a decoding method or a hook does with a cache.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from deltawave.integrations.transformers.families import Projected
from deltawave.integrations.transformers.packing import has_cache
from deltawave.ops.journal import Journal
from deltawave.runtime.devices import runtime_for

LEAST_BYTES = 32 << 20
"""Of one layer's states: the least at which a journal has been measured to pay."""
_LOAN = "_deltawave_loan"


@dataclass(frozen=True)
class Loan:
    """What a journal has taken from a layer's part of the cache."""

    journal: Journal
    conv_states: dict[int, Tensor]
    recurrent_states: dict[int, Tensor]


class _Span(NamedTuple):
    least_bytes: int
    entries: WeakSet[Any]
    """Weak, since a cache that `generate` drops needs no flush."""


_span: ContextVar[_Span | None] = ContextVar("span", default=None)


def owner_of_generate(model: nn.Module) -> nn.Module | None:
    """A wrapper, such as torch.compile's, only passes the name on."""
    owners = (x for x in model.modules() if "generate" in vars(x) or hasattr(type(x), "generate"))
    return next(owners, None) if hasattr(model, "generate") else None


def wrap_generate(model: Any) -> None:
    # Not the bound method, which may unpickle as this very wrapper.
    inner = vars(model).get("generate") or functools.partial(type(model).generate, model)
    wrapper = functools.partial(_generate, inner)
    vars(wrapper).update(__wrapped__=inner, __name__="generate", __doc__=model.generate.__doc__)
    model.generate = wrapper


def unwrap_generate(model: nn.Module) -> None:
    for module in filter(is_wrapped, model.modules()):
        [inner] = vars(module).pop("generate").args
        if getattr(inner, "func", inner) is not getattr(type(module), "generate", None):  # It was the instance's own.
            module.generate = inner


def is_wrapped(model: nn.Module) -> bool:
    return getattr(vars(model).get("generate"), "func", None) is _generate


@contextlib.contextmanager
def journalling(least_bytes: int) -> Iterator[None]:
    token = _span.set(span := _Span(least_bytes, WeakSet()))
    try:
        yield
    finally:
        _span.reset(token)
        for entry in list(span.entries):
            _give_back(entry)


def loan_of(entry: Any) -> Loan | None:
    return getattr(entry, _LOAN, None)


def borrow(entry: Any, inputs: Projected, width: int, is_first: bool) -> None:
    """After an eager prompt, so that a compiled step meets the journal from the first."""
    if (span := _span.get()) is None or entry.number_of_states != 1:  # The model reads any other states in each step.
        return
    if not is_first and entry not in span.entries:  # A cache from before this call, which a hook is continuing.
        return
    conv_state, state = entry.conv_states[0][..., 1 - width :], entry.recurrent_states[0].mT
    if not _pays(state, span.least_bytes):
        return
    kind = "kda" if inputs.a.dim() == inputs.v.dim() else "gdn"
    try:
        journal = Journal(state, key_heads=inputs.q.shape[2], kind=kind, conv_state=conv_state)
    except ValueError:  # The heads' records do not fit in shared memory.
        return
    for records in journal._records.tensors.values():
        torch._dynamo.mark_static_address(records)  # Or a step that writes them would get no CUDA graph.
    vars(entry)[_LOAN] = Loan(journal, vars(entry).pop("conv_states"), vars(entry).pop("recurrent_states"))
    entry.__class__ = _lending(entry.__class__)
    span.entries.add(entry)


def _generate(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if has_cache(kwargs):  # The caller may hold its tensors, and a new journal would cost it its CUDA graph.
        return inner(*args, **kwargs)
    with journalling(LEAST_BYTES):
        return inner(*args, **kwargs)


def _pays(state: Tensor, least_bytes: int) -> bool:
    return state.nbytes >= least_bytes and runtime_for(state.device).target.is_gpu


@torch.compiler.disable
def _give_back(entry: Any) -> Any:
    if (loan := loan_of(entry)) is not None:
        loan.journal.flush()
        entry.__class__ = type(entry).__base__
        entry.conv_states, entry.recurrent_states = loan.conv_states, loan.recurrent_states
        delattr(entry, _LOAN)
    return entry


@functools.cache
def _lending(kind: type) -> type:
    def lent(name: str) -> property:
        return property(
            lambda entry: getattr(_give_back(entry), name), lambda entry, x: setattr(_give_back(entry), name, x)
        )

    def reduce(entry: Any, protocol: int) -> Any:
        return _give_back(entry).__reduce_ex__(protocol)

    members = {name: lent(name) for name in ("conv_states", "recurrent_states")}
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "__reduce_ex__": reduce, **members})
