"""A chunk's forward sweep: from the call's inputs to its factors, and to the next state."""

from __future__ import annotations

from dataclasses import replace

from deltawave.compiler.control import Cell, loop, when
from deltawave.compiler.ir import F32, I32
from deltawave.compiler.maths import exp2, fma
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import current
from deltawave.compiler.values import Index, Mask, Value, as_value, constant, select
from deltawave.kernels.backward.general.scratch import CHUNK, Factors
from deltawave.kernels.backward.workgroup import Line, Term, each_line, each_run, product
from deltawave.kernels.layer import gate
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.conv import Filter, History, slide_in
from deltawave.kernels.layer.recurrence import inverse_length
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.rows import Row


def prepare(chunk: Chunk, row: Row, x: Factors, needs_v: Mask) -> None:
    """All that needs no state. Tokens past the row's end write nothing and keep everything."""
    request = chunk.head.args.request
    _stage(chunk, row, "q", x.q)
    _stage(chunk, row, "k", x.k)
    with when(needs_v):
        _stage(chunk, row, "v", x.residuals)
    keys, decays, scalar = Line(request.key_dim), Line(request.decays), Line(1)
    for i in each_line(CHUNK):
        head, present = chunk[i := as_value(i, I32)], chunk.has(i)
        for matrix, scales in ((x.q, x.q_scales), (x.k, x.k_scales)):
            line = keys.load(matrix[i])
            inverse = inverse_length(head, keys.sum(line * line))
            keys.store(matrix[i], line * inverse)
            scalar.store(scales[i], inverse)
        scalar.store(x.betas[i], select(present, gate.beta(head), 0.0))
        power = select(present, gate.log2_decay(head, decays.load(head["a"]), *gate_parameters(chunk, decays)), 0.0)
        decays.store(x.log2_decays[i], power)
        decays.store(x.decays[i], exp2(power))
    _decay_from_start(request, x)
    _pairs(chunk, x)


def solve(request: Request, x: Factors) -> None:
    """The residuals and the updates, by forward substitution."""
    for i, start, with_k in product(CHUNK, request.value_dim, [Term(x.k_from_start, x.state, request.key_dim)]):
        v = x.residuals[i].starting_at(start)
        v.store(v.load(with_k.width) - with_k)
    for start, width in each_run(request.value_dim):
        updates: list[Value] = []
        for i, residual in enumerate(load_runs(x.residuals, start, width)):
            for j, u in enumerate(updates):
                residual = fma(-x.kk[i, j].load(), u, residual)
            updates.append(x.betas[i].load() * residual)
            x.residuals[i].starting_at(start).store(residual)
            x.updates[i].starting_at(start).store(updates[i])


def update_from_residuals(request: Request, x: Factors) -> None:
    values = Line(request.value_dim)
    for i in each_line(CHUNK):
        values.store(x.updates[i], x.betas[i].load() * values.load(x.residuals[i]))


def advance(request: Request, x: Factors, following: Tensor) -> None:
    """`following` may be the chunk's own state."""
    terms = [Term(x.k_to_end.transposed, x.updates, CHUNK)]
    for channel, start, written in product(request.key_dim, request.value_dim, terms):
        kept = x.state[channel].starting_at(start).load(written.width)
        following[channel].starting_at(start).store(across_chunk(x, channel, kept, written))


def across_chunk(x: Factors, channel: Index, kept: Value, added: Value) -> Value:
    """A row of the state or of its gradient, decayed by the whole chunk, plus `added`."""
    high, low = (x.chunk_decay[part, channel].load() for part in (0, 1))
    return fma(high, kept, fma(low, kept, added))


def read_out(request: Request, x: Factors) -> None:
    terms = [Term(x.q_from_start, x.state, request.key_dim), Term(x.qk, x.updates, CHUNK)]
    for i, start, o in product(CHUNK, request.value_dim, terms):
        x.outputs[i].starting_at(start).store(o)


def announce(chunk: Chunk, position: Index, *names: str) -> None:
    """A head's tokens lie pages apart, where a CPU does not look ahead."""
    head, request = replace(chunk.head, token=chunk.start + position), chunk.head.args.request
    sizes = {"q": request.key_dim, "k": request.key_dim, "a": request.decays, "b": 1}
    for name in (name for name in names if name in head.args and not current().target.is_gpu):
        head[name].prefetch(sizes.get(name.rpartition("_")[2], request.value_dim))


def gate_parameters(chunk: Chunk, decays: Line) -> list[Value]:
    args, number = chunk.head.args, chunk.head.number
    return [args["A_log"][number].load().to(F32), decays.load(args["dt_bias"][number])] if "A_log" in args else []


def load_runs(matrix: Tensor, start: Index, width: int) -> list[Value]:
    """The same channels of every token."""
    return [matrix[i].starting_at(start).load(width) for i in range(CHUNK)]


def load_decays(request: Request, matrix: Tensor, start: Index, width: int) -> list[Value]:
    return load_runs(matrix, *((start, width) if request.kind == "kda" else (0, 1)))


def _stage(chunk: Chunk, row: Row, name: str, matrix: Tensor) -> None:
    args = chunk.head.args
    for start, width in each_run(args.request.value_dim if name == "v" else args.request.key_dim):
        if args.request.conv:
            history = History(chunk.head, row, name, start, width, chunk.start == row.first_token)
            convolve, past = Filter(args, history.channel, width, True), list(map(Cell, history.before(chunk.start)))
        with loop(0, CHUNK) as i:
            value = chunk[i := as_value(i, I32)][name].starting_at(start).load(width).to(F32)
            if args.request.conv:
                value = convolve(slide_in(past, value))
            matrix[i].starting_at(start).store(select(chunk.has(i), value, 0.0))


def _decay_from_start(request: Request, x: Factors) -> None:
    for start, width in each_run(request.key_dim):
        so_far, qs, ks = constant(1.0, F32, width), load_runs(x.q, start, width), load_runs(x.k, start, width)
        for i, (q, k, decay) in enumerate(zip(qs, ks, load_decays(request, x.decays, start, width), strict=True)):
            so_far = so_far * decay
            x.q_from_start[i].starting_at(start).store(q * so_far)
            x.k_from_start[i].starting_at(start).store(k * so_far)
        power = sum(load_decays(request, x.log2_decays, start, width), constant(0.0, F32, width))
        for row, part in enumerate(gate.split_decay(power)):
            x.chunk_decay[row].starting_at(start).store(part)


def _pairs(chunk: Chunk, x: Factors) -> None:
    """A wave takes key j down its column of P and A, decaying it as it goes."""
    request = chunk.head.args.request
    keys, decays, scalar = Line(request.key_dim), Line(request.decays), Line(1)
    for j in each_line(CHUNK):
        announce(chunk, j + CHUNK, "q", "k", "v", "a", "b")
        decayed = Cell(keys.load(x.k[j]))
        with loop(0, j) as i:
            scalar.store(x.qk[i, j], constant(0.0, F32))
        scalar.store(x.qk[j, j], keys.sum(keys.load(x.q[j]) * decayed.get()))
        with loop(j + 1, CHUNK) as i:
            decayed.set(k := decayed.get() * decays.load(x.decays[i]))
            for pairs, later in ((x.qk, x.q), (x.kk, x.k)):
                scalar.store(pairs[i, j], keys.sum(keys.load(later[i]) * k))
        keys.store(x.k_to_end[j], decayed.get())
