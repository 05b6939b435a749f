"""A stretch's q and k, a token to each team of lanes: through the l2norm on the way in, and back on the way out."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from deltawave.compiler.control import thread_id, when
from deltawave.compiler.ir import F32, I32
from deltawave.compiler.maths import fma
from deltawave.compiler.shared_tile import RUN
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, as_value, scalar_argument
from deltawave.kernels.backward.matrix.checkpoints import STRETCH
from deltawave.kernels.backward.matrix.lane import Lane, threads
from deltawave.kernels.backward.matrix.memory import Planes
from deltawave.kernels.backward.operands import SHARES
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.norm import Team
from deltawave.kernels.layer.recurrence import inverse_length


class Keys:
    def __init__(self, stretch: Chunk) -> None:
        self._stretch, self._args = stretch, stretch.head.args
        request, self.planes = self._args.request, Planes(self._args)
        run = RUN // 2 if request.kind == "kda" else RUN  # Most of what KDA's teams move is f32.
        self.team = Team(self._args, thread_id(), request.key_dim, run)
        self.scales = Tensor.shared("key_scales", F32, 2, STRETCH)
        """Whatever q and k are multiplied by."""

    @property
    def tokens(self) -> list[Value]:
        """This lane's team's."""
        teams = threads(self._args.request) // self.team.size
        return [thread_id() // self.team.size + done for done in range(0, STRETCH, teams)]

    def load(self, name: str, token: Value) -> Value:
        """Tokens and channels that do not exist are zeros."""
        return _joined(self._halves(name, token))

    def _halves(self, name: str, token: Value, mask: Mask = True) -> list[Value]:
        """As they are stored: the high one, and the low one if there is one."""
        views = (self._stretch.unclamped(x, token) for x in (name, f"{name}_low") if x in self._args)
        return [self.team.load(view, self._stretch.has(token) & mask, "uncached") for view in views]

    def runs(self, x: Value) -> Iterator[tuple[Value, Value]]:
        """Each of a lane's after its first channel, whether or not that exists."""
        return zip((start for start, _ in self.team.runs), x.split(self.team.run), strict=True)

    def keep_scale(self, name: str, token: Value, x: Value, factor: Value | None = None) -> Value:
        """The l2norm's, times the call's `scale` for q, and times any further factor."""
        scale = inverse_length(self._stretch.head, self.team.dot(x, x))
        scale = scale * scalar_argument("scale", F32) if name == "q" else scale
        scale = scale if factor is None else scale * factor
        self.scales["qk".index(name), token].store(scale, mask=thread_id() % self.team.size == 0)
        return scale

    def add(self, lane: Lane, d_q: Sequence[Value], d_k: Sequence[Value], row: Index = 0) -> None:
        """A value head's gradients of q and k, as if their scales were constant."""
        places, gradients = [*self.planes.places(0, lane, row), *self.planes.places(1, lane, row)], [*d_q, *d_k]
        if lane.request.group > 1:
            is_later = as_value(lane.stretch.head.member, I32) > 0
            gradients = [x + place.load(x.width, mask=is_later) for x, place in zip(gradients, places, strict=True)]
        for x, place in zip(gradients, places, strict=True):
            place.store(x)

    def reload(self) -> list[list[Value]]:
        """Start loading q and k for `finish`."""
        return [self._halves(name, token, self._is_last) for name in "qk" for token in self.tokens]

    def finish(self, reloaded: Sequence[Sequence[Value]]) -> None:
        """After a key head's last `add`, and a barrier, store the sums."""
        head, team = self._stretch.head, self.team
        stretch = replace(self._stretch, head=replace(head, member=0))  # A key head has just one share.
        places = itertools.product(enumerate("qk"), self.tokens)
        with when(self._is_last):
            for ((number, name), token), halves in zip(places, reloaded, strict=True):
                x, d_x = _joined(halves), team.load(self.planes.line(number, token))
                if self._args.signature.l2norm:
                    inverse = inverse_length(head, team.dot(x, x))
                    d_x = fma(x, -inverse * (inverse * team.dot(x, d_x)), d_x)
                team.store(stretch.unclamped(SHARES[name], token), d_x, stretch.has(token))

    @property
    def _is_last(self) -> Mask:
        group = self._args.request.group
        return group == 1 or self._stretch.head.member == group - 1


def _joined(halves: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, (x.to(F32) for x in halves))
