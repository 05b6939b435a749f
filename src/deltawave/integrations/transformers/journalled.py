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
DRAFT_DEPTH = 32
"""The most tokens of a pass that checks drafts. An assistant model drafts up to 20 by default."""
_STEP_DEPTH = 16
_LOAN = "_deltawave_loan"


@dataclass
class Drafts:
    """What a journal needs to stand in for the states that a cache keeps after each draft."""

    tokens: int = 0
    """Of the pass since the last `crop`."""
    redo: Callable[[Any], object] | None = None
    """Runs that pass again on the cache's own tensors, which then have its history."""


@dataclass(frozen=True)
class Loan:
    """What a journal has taken from a layer's part of the cache."""

    journal: Journal
    conv_states: dict[int, Tensor]
    recurrent_states: dict[int, Tensor]
    drafts: Drafts | None


class _Span(NamedTuple):
    least_bytes: int
    entries: WeakSet[Any]
    """Weak, since a cache that `generate` drops needs no flush."""
    recording: WeakSet[Any]
    """Those that began in this call and record the past, until they have been offered a journal."""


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
    token = _span.set(span := _Span(least_bytes, WeakSet(), WeakSet()))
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
    if _pays(entry.recurrent_states[0], span.least_bytes) and (loan := _lend(span, entry, inputs, width, None)):
        for records in loan.journal._records.tensors.values():
            torch._dynamo.mark_static_address(records)  # Or a step that writes them would get no CUDA graph.


def expect_drafts(entry: Any) -> None:
    """At the prompt of a cache that records the past. On a GPU the host bounds its passes, journal or not."""
    if (span := _span.get()) is None or _is_on_gpu(entry.recurrent_states[0]):
        return
    is_only_linear = type(entry).__name__ == "LinearAttentionLayer"  # One with attention in it has more to crop.
    if is_only_linear and hasattr(entry, "recurrent_states_history") and entry.number_of_states == 1:
        span.recording.add(entry)


def loan_for_drafts(entry: Any, inputs: Projected, width: int) -> Loan | None:
    """A journal takes back only its last call's tokens, so it serves only a pass that follows a `crop`."""
    rows, tokens = inputs.q.shape[:2]
    if tokens > DRAFT_DEPTH:
        return None
    if loan := loan_of(entry):
        return loan if loan.drafts and not loan.drafts.tokens and len(loan.recurrent_states[0]) == rows else None
    if (span := _span.get()) is None or entry not in span.recording or entry.recurrent_states_history[0]:
        return None
    if not entry.has_previous_state[0] or entry.conv_states[0].shape[::2] != (rows, width):
        return None
    span.recording.remove(entry)
    for tensors in (entry.conv_states, entry.recurrent_states):  # They are views, of all that was recorded.
        tensors[0] = tensors[0].clone(memory_format=torch.contiguous_format)
    return _lend(span, entry, inputs, width, Drafts())


def add_length(entry: Any, tokens: int) -> None:
    """Older releases keep no length."""
    if hasattr(entry, "cumulative_length_linear"):
        entry.cumulative_length_linear.add_(tokens)


def _lend(span: _Span, entry: Any, inputs: Projected, width: int, drafts: Drafts | None) -> Loan | None:
    conv_state, state = entry.conv_states[0][..., 1 - width :], entry.recurrent_states[0].mT
    kind, depth = "kda" if inputs.a.dim() == inputs.v.dim() else "gdn", DRAFT_DEPTH if drafts else _STEP_DEPTH
    try:
        journal = Journal(state, key_heads=inputs.q.shape[2], kind=kind, conv_state=conv_state, depth=depth)
    except ValueError:  # The heads' records do not fit in shared memory.
        return None
    members = vars(entry)
    members[_LOAN] = loan = Loan(journal, members.pop("conv_states"), members.pop("recurrent_states"), drafts)
    entry.__class__ = _lending(entry.__class__)
    span.entries.add(entry)
    return loan


def _generate(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if has_cache(kwargs):  # The caller may hold its tensors, and a new journal would cost it its CUDA graph.
        return inner(*args, **kwargs)
    with journalling(LEAST_BYTES):
        return inner(*args, **kwargs)


def _pays(state: Tensor, least_bytes: int) -> bool:
    return state.nbytes >= least_bytes and _is_on_gpu(state)


def _is_on_gpu(state: Tensor) -> bool:
    return runtime_for(state.device).target.is_gpu


@torch.compiler.disable
def _give_back(entry: Any) -> Any:
    if (loan := loan_of(entry)) is not None:
        redo = loan.drafts and loan.drafts.redo
        if loan.drafts:
            _take_back(entry, loan, loan.drafts, loan.drafts.tokens)
        loan.journal.flush()
        entry.__class__ = type(entry).__base__
        entry.conv_states, entry.recurrent_states = loan.conv_states, loan.recurrent_states
        delattr(entry, _LOAN)
        if redo:
            redo(entry)
    return entry


def _take_back(entry: Any, loan: Loan, drafts: Drafts, tokens: int) -> None:
    if tokens:
        slots = torch.arange(len(state := loan.recurrent_states[0]), device=state.device)
        loan.journal.rollback(slots, torch.full_like(slots, tokens))
        add_length(entry, -tokens)
    drafts.tokens, drafts.redo = 0, None


def _crop(entry: Any, tokens_to_remove: int) -> None:
    loan, tokens = loan_of(entry), -int(tokens_to_remove)
    if loan and loan.drafts and entry.record_past and 0 <= tokens <= loan.drafts.tokens:
        _take_back(entry, loan, loan.drafts, tokens)
    else:
        _give_back(entry).crop(tokens_to_remove)


@functools.cache
def _lending(kind: type) -> type:
    def lent(name: str) -> property:
        return property(
            lambda entry: getattr(_give_back(entry), name), lambda entry, x: setattr(_give_back(entry), name, x)
        )

    def reduce(entry: Any, protocol: int) -> Any:
        return _give_back(entry).__reduce_ex__(protocol)

    members = {name: lent(name) for name in ("conv_states", "recurrent_states", "recurrent_states_history")}
    methods = {"__reduce_ex__": reduce, "crop": _crop}
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **methods, **members})
