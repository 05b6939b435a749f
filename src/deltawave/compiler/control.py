"""Run-time control flow and synchronisation. Python's own loops and branches unroll while a kernel is traced."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

from deltawave.compiler.ir import BOOL, I32
from deltawave.compiler.source import Body
from deltawave.compiler.trace import current
from deltawave.compiler.values import Holder, Index, Mask, Number, Value, as_scalar, as_value, emit, type_of, widened

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Block(Generic[_T]):
    """A context manager that serves for nothing else, and in a user's kernel checks its body."""

    def __init__(self, kind: str, manager: AbstractContextManager[_T]) -> None:
        self._kind, self._manager = kind, manager

    def __enter__(self) -> _T:
        self._body = Body(self._kind, sys._getframe(1)) if current().guarded else None
        return self._manager.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._manager.__exit__(*error)
        if self._body and error[0] is None:
            self._body.check()

    def __bool__(self) -> NoReturn:
        raise TypeError(f"`{self._kind}` opens a block: write `with {self._kind}(...):`")

    __iter__ = __bool__


def _block(generator: Callable[_P, Iterator[_T]]) -> Callable[_P, _Block[_T]]:
    manager = contextmanager(generator)
    return functools.wraps(generator)(lambda *args, **kwargs: _Block(generator.__name__, manager(*args, **kwargs)))


def thread_id() -> Value:
    return Value(fresh) if (fresh := current().fresh_thread) else emit("thread_id", (), I32)


def wave_id() -> Value:
    """`thread_id() // wave_size`, in a way that shows the back end that a whole wave agrees on it."""
    return emit("wave_id", [thread_id() // current().target.wave_size], I32)


def wave_size() -> int:
    """The target's: 32 or 64 lanes."""
    return current().target.wave_size


def group_id() -> Value:
    """The workgroup's place in the one-dimensional grid; on the CPU, the task's."""
    return emit("group_id", (), I32)


@_block
def loop(start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
    """`for i in range(start, stop, step)` at run time."""
    if not isinstance(step, int) or step < 1:
        raise ValueError("a loop's step needs to be a positive int")
    if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) == 1:
        yield as_value(start, I32) if current().guarded else start
        return
    counter = emit("loop", [as_scalar("a loop's bound", x, I32) for x in (start, stop)], I32, 1, step)
    with current().inside(counter.op):
        yield counter


@_block
def when(condition: Mask) -> Iterator[None]:
    if condition is True:
        yield
        return
    with current().inside(emit("when", [as_scalar("the condition", condition, BOOL)]).op):
        yield


@contextmanager
def role(condition: Value) -> Iterator[None]:
    """The rest of the kernel, for the waves that meet `condition`. Roles run side by side and meet at `handover`.

    Unlike branches within one loop, they need only as many registers as the greediest of them.
    """
    with current().inside(emit("role", [as_scalar("the condition", condition, BOOL)]).op):
        yield


class Cell(Holder):
    """A variable: the way to carry a value round a `loop` or out of a `when`."""

    _how_to_read = "get()"

    def __init__(self, initial: Number) -> None:
        initial = as_value(initial, type_of(initial))
        self._cell = emit("cell", [initial], initial.dtype, initial.width)

    def get(self) -> Value:
        return emit("get", [self._cell], self._cell.dtype, self._cell.width)

    def set(self, value: Number) -> None:
        cell, value = self._cell, as_value(value, self._cell.dtype)
        value = value if value.dtype is cell.dtype else widened(value)
        if value.dtype is not cell.dtype or value.width not in (1, cell.width):
            raise TypeError(
                f"a cell keeps the type and the width of its first value, {cell.width} of {cell.dtype.value}; "
                f"this one is {value.width} of {value.dtype.value}"
            )
        emit("set", [cell, value.broadcast(cell.width)])


class Ahead:
    """Values that are loaded in one turn of a loop and used in the next."""

    def __init__(self, values: Sequence[Value]) -> None:
        self._cells = [Cell(value) for value in values]

    def get(self) -> list[Value]:
        return [cell.get() for cell in self._cells]

    def replace(self, values: Sequence[Value]) -> list[Value]:
        earlier = self.get()
        for cell, value in zip(self._cells, values, strict=True):
            cell.set(value)
        return earlier


def barrier() -> None:
    """Order the workgroup's earlier accesses before its later ones."""
    emit("barrier")


def handover() -> None:
    """A `barrier` that each role reaches at a place of its own."""
    emit("handover")


def publish_tiles() -> None:
    """`wgmma` reads shared memory by another path than the one that wrote it, so a proxy fence must come between."""
    if current().target.matrix == "wgmma":
        emit("proxy_fence")


def wave_barrier() -> None:
    """Order a wave's earlier accesses to shared memory before its later ones."""
    emit("wave_barrier")


def cluster_barrier() -> None:
    """A `barrier` that also orders the cluster's earlier loads before its later stores. It publishes no store."""
    emit("cluster_barrier")


def await_copies() -> None:
    """Wait for this thread's `Tensor.copy_from`s. They then count as its stores."""
    if current().target.copies_async:
        emit("await_copies")


def schedule_fence() -> None:
    """Keep the back end from moving instructions across this point."""
    emit("schedule_fence")


def pin(x: Value) -> Value:
    """`x`, at this very point: AMD's back end neither delays what makes it, nor hoists what uses it."""
    return emit("pin", [x], x.dtype, x.width) if current().target.family == "amd" else x


def opaque(x: Index) -> Index:
    """An integer of which LLVM knows nothing on NVIDIA. What follows from it then stays in the loops around it."""
    return emit("pin", [x], x.dtype) if isinstance(x, Value) and current().target.family == "nvidia" else x


def fresh_thread_id() -> Value:
    """`thread_id()`, but nothing that follows from it leaves the loops around it, to hold a register all along."""
    return emit("pin", [thread_id()], I32) & (current().target.max_threads - 1)


@contextmanager
def fresh_threads(counter: Value) -> Iterator[None]:
    """The same for each `thread_id()` within. ptxas heeds no pin, so it is tied to a natural number that varies."""
    zero = emit("pin", [counter], I32).unsigned >> 31
    current().fresh_thread = ((thread_id() + zero) & (current().target.max_threads - 1)).op
    yield
    current().fresh_thread = None


def pdl_launch_dependents() -> None:
    """Let the stream's next kernel start, if it knows to await this one."""
    if current().target.dependent_launch:
        emit("pdl_launch_dependents")


def pdl_wait() -> None:
    """Wait until the stream's previous kernel has finished. What was loaded before this may be stale."""
    if current().target.dependent_launch:
        emit("pdl_wait")
