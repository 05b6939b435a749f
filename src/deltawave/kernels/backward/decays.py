"""The gradients of a chunk's q, k and log decays, from those of all that they are decayed into. Channels never mix."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from deltawave.compiler.ir import F32
from deltawave.compiler.maths import fma
from deltawave.compiler.values import Value, constant


class DecayedGradients(NamedTuple):
    q_from_start: Sequence[Value]
    k_from_start: Sequence[Value]
    chunk_decay: Value
    of_key: Callable[[int], tuple[Sequence[Value], Sequence[Value], Value]]
    """For a token: its columns of P from the diagonal and of A below it, and its key as decayed to the chunk's end."""


def through_decays(
    q: Sequence[Value], k: Sequence[Value], decays: Sequence[Value], d: DecayedGradients
) -> Iterator[tuple[Value, Value, Value]]:
    """Token by token. Each key decays through the later tokens, meeting their q and k. So does the state, from 1."""
    size = len(q)
    d_q, d_k, d_g = ([constant(0.0, F32, q[0].width)] * size for _ in range(3))

    def follow(first: int, origin: Value, d_with_q: Sequence[Value], d_with_k: Sequence[Value], d_end: Value) -> Value:
        """The gradient of `origin`, which meets the tokens from `first`."""
        decayed, d_decayed = list(itertools.accumulate(decays[first:], operator.mul, initial=origin))[1:], d_end
        for i, y, with_q, with_k in reversed(list(zip(range(first, size), decayed, d_with_q, d_with_k, strict=True))):
            d_decayed = fma(with_q, q[i], fma(with_k, k[i], d_decayed))
            d_q[i], d_k[i], d_g[i] = fma(with_q, y, d_q[i]), fma(with_k, y, d_k[i]), fma(d_decayed, y, d_g[i])
            d_decayed = d_decayed * decays[i]
        return d_decayed

    follow(0, constant(1.0, F32), d.q_from_start, d.k_from_start, d.chunk_decay)
    for j in range(size):
        (own, *d_qk), d_kk, d_to_end = d.of_key(j)
        d_key = follow(j + 1, k[j], d_qk, d_kk, d_to_end)
        yield fma(own, k[j], d_q[j]), fma(own, q[j], d_k[j] + d_key), d_g[j]
