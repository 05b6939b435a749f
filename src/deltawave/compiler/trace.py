"""Recording a kernel: while a `Trace` is open, the kernel language appends its operations to it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from deltawave.compiler.ir import BOOL, F16, PURE, Buffer, DType, Kernel, Op, walk
from deltawave.compiler.passes import hoist_loads, remove_dead, sink_into_branches
from deltawave.compiler.ranges import Ranges
from deltawave.compiler.source import users_line
from deltawave.compiler.targets import Target

_open: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    if (trace := _open.get(None)) is None:
        raise RuntimeError("no kernel is being traced; the kernel language works only inside a `@kernel` function")
    return trace


class Trace:
    def __init__(
        self, target: Target, *, keeps_subnormals: bool = False, guarded: bool = False, threads: int = 0
    ) -> None:
        """A user's kernel is `guarded`: its Python is checked, and its signs and alignments are proved, not assumed."""
        self.target, self._keeps_subnormals, self.guarded = target, keeps_subnormals, guarded
        self.threads = threads
        """Of a workgroup. Only a kernel that reduces over one has to say so ahead."""
        self.ranges = Ranges(target, may_overflow=guarded)
        self.buffers: list[Buffer] = []
        self.prefetching = False
        self.fresh_thread: Op | None = None
        self._body: list[Op] = []
        self._known: dict[tuple[Any, ...], Op] = {}
        self._scopes: tuple[Op, ...] = ()
        self._homes: dict[Op, tuple[Op, ...]] = {}

    def __enter__(self) -> Trace:
        self._token = _open.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _open.reset(self._token)

    def emit(self, code: str, args: tuple[Op, ...] = (), dtype: DType = BOOL, width: int = 1, attr: Any = None) -> Op:
        """Append an operation, or return its twin if it is pure and already in scope."""
        key = (code, args, dtype, width, repr(attr)) if code in PURE else None  # repr tells 0.0 from -0.0
        if key in self._known:
            return self._known[key]
        for arg in args:
            if (home := self._homes.get(arg)) is None or self._scopes[: len(home)] != home:
                raise TypeError(f"{users_line()} uses a value {self._out_of_reach(arg)}")
        op = Op(code, args, dtype, width, attr, line=users_line() if self.guarded else "")
        self._homes[op] = (*self._scopes, op) if code == "loop" else self._scopes
        self._body.append(op)
        if key is not None:
            self._known[key] = op
        return op

    def _out_of_reach(self, op: Op) -> str:
        if op not in self._homes:
            return "that was made while another kernel was traced"
        block = next(scope for scope in self._homes[op] if scope not in self._scopes)
        where = f"at {op.line}, inside the `{block.code}` at {block.line}" if op.line else f"inside a `{block.code}`"
        return f"that was made {where}, which has ended; carry it out in a `Cell` made before that"

    @contextmanager
    def inside(self, op: Op) -> Iterator[None]:
        outer = self._body, self._known, self._scopes
        self._body, self._known, self._scopes = op.body, dict(self._known), (*self._scopes, op)
        yield
        self._body, self._known, self._scopes = outer

    def is_in_loop(self, op: Op) -> bool:
        return any(scope.code == "loop" for scope in self._homes.get(op, ()))

    def predates_loop(self, op: Op) -> bool:
        """Whether a loop that is still open began after it."""
        return any(scope.code == "loop" for scope in self._scopes[len(self._homes[op]) :])

    def finish(
        self, name: str, *, threads: int = 1, cluster: int = 1, max_registers: int = 0, min_waves: int = 0
    ) -> Kernel:
        target = self.target
        if threads > target.max_threads or threads % target.wave_size:
            raise ValueError(f"{target.name} runs whole waves of up to {target.max_threads} threads, not {threads}")
        if cluster > target.max_cluster:
            raise ValueError(f"{target.name} has clusters of at most {target.max_cluster} workgroups, not {cluster}")
        if not target.converts_f16 and (halves := self._halves(name)):
            raise TypeError(f"{halves[0]} is float16, which needs a processor with F16C; use bfloat16 or float32")
        body = remove_dead(self._body)
        if target.is_gpu:
            body = hoist_loads(sink_into_branches(body))
        scalars = {op.attr: op.dtype for op in walk(body) if op.code == "scalar"}
        widest_first = sorted(scalars.items(), key=lambda scalar: (-scalar[1].size, scalar[0]))
        launch = threads, cluster, max_registers, min_waves, self._keeps_subnormals
        kernel = Kernel(name, target, tuple(self.buffers), tuple(widest_first), body, *launch)
        if self.guarded and len({buffer.name for buffer in kernel.shared}) < len(kernel.shared):
            raise ValueError(f"{name} has two shared tensors of one name; each needs its own")
        if target.is_gpu and kernel.shared_bytes > target.shared_bytes:
            needs = f"{name} needs {kernel.shared_bytes} bytes of shared memory"
            raise ValueError(f"{needs}; {target.name} has {target.shared_bytes}")
        return kernel

    def _halves(self, name: str) -> list[str]:
        """What is f16: buffers, and values that were read as words."""
        buffers = [buffer.name for buffer in self.buffers if buffer.dtype is F16]
        return buffers + [f"a tensor of {name}" for op in walk(self._body) if op.dtype is F16]
