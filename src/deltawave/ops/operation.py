"""A public call's way to its launches: from arguments to operands, to a key, to a plan."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch._C._profiler import _RecordFunctionFast
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

from deltawave.first_call import first_call
from deltawave.kernels.operands import SIZES, OperandSpec, OperandTable, split_axis
from deltawave.kernels.plan import Plan, Scalars
from deltawave.ops import operators
from deltawave.ops.binding import Bind, Binder, First, Run
from deltawave.ops.call import Call, check_traced
from deltawave.ops.flatten import Groups, by_name, flattening, grouped
from deltawave.ops.inference import refuse_tangents, refusing_gradients
from deltawave.ops.overlap import refuse_overlap
from deltawave.ops.records import alive
from deltawave.runtime import openmp
from deltawave.runtime.devices import forced_runtime
from deltawave.runtime.frames import reader
from deltawave.runtime.frames.words import MAX_RANK

Arguments: TypeAlias = dict[str, Any]
"""A call's, by keyword."""
Key: TypeAlias = tuple[bytes, Groups, object]
Launch: TypeAlias = Callable[[list[Any], Groups, First], Any]
Detour: TypeAlias = Callable[[Launch, reader.Frame, list[Any], Groups], Any]
"""Makes a call in its own way, through `Launch`."""

_T = TypeVar("_T")
_MAX_KEYS = 4096
_OUT = 0
"""The position of the output, in every table that has one."""
ROWS_WORD, TOKENS_WORD = (reader.SIZES + 1 + SIZES.index(name) for name in ("rows", "tokens"))


class Arranged(NamedTuple):
    plan: Plan
    scalars: Scalars
    check_indices: Callable[..., None] | None


class NeedsCopies(NamedTuple):
    """Of these operands, without gaps."""

    names: Sequence[str]


class Operation:
    def __init__(
        self,
        name: str,
        table: OperandTable,
        arrange: Callable[[Call], Arranged | NeedsCopies],
        parts: Mapping[str, type],
        new_output: Callable[[Mapping[str, Any]], Tensor] | None = None,
        settler: Callable[[Run | None, Key, reader.Frame, list[Any]], Detour | None] | None = None,
        setting: Callable[[], Hashable] = forced_runtime.get,
    ) -> None:
        """`arrange` checks and plans a call. `new_output` makes a traced call's output of its other operands.

        While any journal is alive, `settler` looks for those of a call's pools. `setting` gives all that a plan
        depends on besides the arguments.
        """
        self.name, self.table, self._arrange, self._new_output = f"deltawave::{name}", table, arrange, new_output
        self.plans: dict[Hashable, Bind] = {}
        self.runs: dict[Hashable, Run] = {}
        """Plans with recent sizes and strides filled in, which saves a call a sixth of its time on the host."""
        self.call = flattening(table, parts, self._launch)
        """Takes the table's arguments by keyword, and launches."""
        self.check: Callable[..., Call] = flattening(table, parts, self._unchecked)
        """Takes the same, checks the options, and gives a call that is ready to have its tensors checked."""
        self._parts, self._names, self._settler, self._setting = parts, table.names, settler, setting
        self._has_output = table.names[_OUT] == "out"
        self._frames: list[reader.Frame] = []
        self._unwatched = functools.partial(self._launch, is_watched=False)
        self._operator = operators.define(name, table, self._unwatched)

    def call_like(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`call`, with its arguments in that function's order. Python builds a dict to pass more than 15 keywords."""
        return flattening(self.table, self._parts, self._launch, inspect.signature(function).parameters)

    def by_name(self, given: Mapping[str, Any]) -> Any:
        """`call`, by the table's own names for the operands, the parts and the options."""
        options = dict.fromkeys(self.table.parts, False) | {x.name: x.default for x in self.table.options}
        return self._launch(list(map(given.get, self._names)), grouped(self.table, options | dict(given)))

    def _launch(self, tensors: list[Any], options: Groups, first: First = None, is_watched: bool = True) -> Any:
        if is_watched:
            if forward_ad._current_level >= 0:
                refuse_tangents(self.name, tensors)
            if is_dynamo_compiling() or is_traced():
                return self._marked(self._through_operator(tensors, options), tensors)
            if profiler._is_profiler_enabled:
                with _RecordFunctionFast(self.name):
                    return self._unwatched(tensors, options)
        try:
            frame = self._frames.pop()  # Another thread, or a call within this one, gets another.
        except IndexError:
            frame = self._new_frame()
        try:
            key = frame.read(tensors), options, self._setting()
            try:
                run = self.runs.get(key)
            except TypeError:  # An option cannot be hashed, and its check says which.
                self._plan(tensors, options, frame)
                raise
            if alive and not first and self._settler and (detour := self._settler(run, key, frame, tensors)):
                return detour(self._unwatched, frame, tensors, options)
            return (run or self._bind(key, frame, tensors))(frame.words, tensors, first)
        finally:
            self._frames.append(frame)

    def _through_operator(self, tensors: list[Any], options: Groups) -> Any:
        if not is_dynamo_compiling():
            check_traced(self.table, tensors, by_name(self.table, options))
        if self._new_output is not None and tensors[_OUT] is None:
            tensors[_OUT] = self._new_output(dict(zip(self._names, tensors, strict=True)))
        self._operator(tensors, options)
        return tensors[_OUT]

    def _marked(self, result: Tensor | None, tensors: list[Any]) -> Tensor | None:
        return refusing_gradients(result, tensors, self.name) if result is not None and self._has_output else result

    def _bind(self, key: Key, frame: reader.Frame, tensors: list[Any]) -> Run:
        general = frame.without_sizes(key[0]), key[1], key[2]
        bind = self.plans.get(general) or remember(self.plans, general, self._plan(tensors, key[1], frame))
        return remember(self.runs, key, bind(frame.words))

    def _unchecked(self, tensors: list[Any], options: Groups, frame: reader.Frame | None = None) -> Call:
        (frame := frame or self._new_frame()).read(tensors)
        return Call(self.table, tensors, by_name(self.table, options), frame)

    @first_call()
    def _plan(self, tensors: list[Any], options: Groups, frame: reader.Frame) -> Bind:
        arranged = self._arrange(call := self._unchecked(tensors, options, frame))
        refuse_overlap([view for name, view in call.views.items() if call.given[name] is not None])
        if isinstance(arranged, NeedsCopies):
            positions = [self._names.index(name) for name in arranged.names]
            return lambda words: functools.partial(self._with_copies, positions, options)
        return _compiled(call, arranged, self._marked if self._has_output else None)

    def _with_copies(self, positions: list[int], options: Groups, words: Any, tensors: list[Any], first: First) -> Any:
        copies, out = list(tensors), tensors[_OUT]
        for position in positions:
            copies[position] = None if position == _OUT else openmp.dense_copy(tensors[position])
        result = self._unwatched(copies, options, first)
        if _OUT in positions:
            openmp.copy(out.data, result.view(out.shape))
            torch._C._increment_version([result := out])
        return self._marked(result, tensors)

    @first_call()  # Python 3.11 holds a lock while it computes a cached property.
    def _new_frame(self) -> reader.Frame:
        names = self._names
        anchor, edges = (names.index(x) if x in names else len(names) for x in (self.table.anchor, "cu_seqlens"))
        return reader.Frame(self._rules, anchor, edges, 1 + SIZES.index("tokens"))

    @functools.cached_property
    def _rules(self) -> list[list[list[int]]]:
        forms = itertools.product(range(MAX_RANK + 1), (False, True))
        return [[_rule(spec, self.table.leading.get(form, "")) for spec in self.table.operands] for form in forms]


def is_traced() -> bool:
    """Whether something is watching the dispatcher, such as `make_fx`, a fake mode or `torch.jit.trace`."""
    return bool(
        _len_torch_dispatch_stack()
        or _is_tracing()
        or (_is_torch_function_mode_enabled() and _len_torch_dispatch_stack_pre_dispatch())
    )


def remember(known: dict[Hashable, _T], key: Hashable, value: _T) -> _T:
    if len(known) >= _MAX_KEYS:
        known.clear()
    known[key] = value
    return value


def _compiled(call: Call, arranged: Arranged, mark: Callable[..., Any] | None) -> Bind:
    (plan, scalars, check_indices), runtime = arranged, call.runtime
    for limit in plan.limits:
        call.limit(*limit)
    allocates = "out" in call.views and call.given["out"] is None
    binder = Binder(call.table, runtime, call.views, call.sizes, scalars, call.limits, check_indices, allocates, mark)
    if runtime.compiles_ahead:
        runtime.load([x.kernel for variant in (*plan.variants.values(), *plan.kin) for x in variant().launches])
    binds = {band: binder.compile(variant()) for band, variant in plan.variants.items() if runtime.compiles_ahead}

    def bind(words: Any) -> Run:
        if (band := plan.select(words[ROWS_WORD], words[TOKENS_WORD])) not in binds:
            with first_call():
                binds[band] = binder.compile(plan.variants[band]())
        return binds[band](words)

    return bind


def _rule(spec: OperandSpec, leading: str) -> list[int]:
    """As `frames.words.Rule` has it. An operand's forms differ only after the axes that are sizes."""
    form, last = spec.forms_for(leading)[0], spec.axes.split()[-1]
    axes = [split_axis(axis) for axis in (*form, *[""] * MAX_RANK)[:MAX_RANK]]
    vector_axis = (len(form) - form.index(last) if last in form else 1) * (spec.role == "vectors")
    numbers = [SIZES.index(name) + 1 if name in SIZES else 0 for name, _ in axes]
    return [spec.written, spec.role in ("weights", "pool"), vector_axis, *numbers, *(offset for _, offset in axes)]
