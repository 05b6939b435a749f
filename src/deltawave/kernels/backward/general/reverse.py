"""A chunk's reverse sweep: from the gradients of its outputs and of the state after it, to those of its factors."""

from __future__ import annotations

from deltawave.compiler.maths import fma
from deltawave.compiler.values import Index, Value
from deltawave.kernels.backward.decays import DecayedGradients, through_decays
from deltawave.kernels.backward.general.scratch import CHUNK, Factors, Gradients
from deltawave.kernels.backward.general.sweep import across_chunk, load_decays, load_runs
from deltawave.kernels.backward.workgroup import Dots, Line, Term, each_line, each_run, product, store_dots
from deltawave.kernels.layer.request import Request


def retreat(request: Request, x: Factors, d: Gradients) -> None:
    """It leaves `d.state` as it is before the chunk, and the log decays' gradients in `d.k_to_end`."""
    keys, values = request.key_dim, request.value_dim
    _through_solve(request, x, d)
    for of_pairs, of_keys, of_product in ((d.qk, d.q, d.outputs), (d.kk, d.k, d.with_k)):
        store_dots(of_product, CHUNK, values, [Dots(of_pairs, x.updates, CHUNK), Dots(of_keys, x.state, keys)])
    store_dots(x.updates, CHUNK, values, [Dots(d.k_to_end, d.state, keys)])
    line, scalar = Line(values), Line(1)
    for channel in each_line(keys):
        scalar.store(d.chunk_decay[0, channel], line.sum(line.load(d.state[channel]) * line.load(x.state[channel])))

    terms = [Term(x.q_from_start.transposed, d.outputs, CHUNK), Term(x.k_from_start.transposed, d.with_k, CHUNK)]
    for channel, start, read in product(keys, values, terms):
        run = d.state[channel].starting_at(start)
        run.store(across_chunk(x, channel, run.load(read.width), read))
    for start, width in each_run(keys):
        _through_decays(request, x, d, start, width)


def _through_solve(request: Request, x: Factors, d: Gradients) -> None:
    """Back substitution, with the transpose of the forward sweep's triangle."""
    terms = [Term(x.k_to_end, d.state, request.key_dim), Term(x.qk.transposed, d.outputs, CHUNK)]
    for j, start, direct in product(CHUNK, request.value_dim, terms):
        d.updates[j].starting_at(start).store(direct)
    for start, width in each_run(request.value_dim):
        with_k: dict[int, Value] = {}
        for j, d_u in reversed(list(enumerate(load_runs(d.updates, start, width)))):
            for i, later in with_k.items():
                d_u = fma(x.kk[i, j].load(), later, d_u)
            with_k[j] = -x.betas[j].load() * d_u
            d.updates[j].starting_at(start).store(d_u)
            d.with_k[j].starting_at(start).store(with_k[j])


def _through_decays(request: Request, x: Factors, d: Gradients, start: Index, width: int) -> None:
    q, k = load_runs(x.q, start, width), load_runs(x.k, start, width)
    decays = load_decays(request, x.decays, start, width)

    def of_key(j: int) -> tuple[list[Value], list[Value], Value]:
        d_qk, d_kk = ([m[i, j].load() for i in range(first, CHUNK)] for m, first in ((d.qk, j), (d.kk, j + 1)))
        return d_qk, d_kk, d.k_to_end[j].starting_at(start).load(width)

    from_start = load_runs(d.q, start, width), load_runs(d.k, start, width)
    decayed = DecayedGradients(*from_start, d.chunk_decay[0].starting_at(start).load(width), of_key)
    for j, finished in enumerate(through_decays(q, k, decays, decayed)):
        for matrix, gradient in zip((d.q, d.k, d.k_to_end), finished, strict=True):
            matrix[j].starting_at(start).store(gradient)
