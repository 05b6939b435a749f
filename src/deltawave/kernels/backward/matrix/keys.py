"""A stretch's q and k, a token to each team of lanes: through the l2norm on the way in, and back on the way out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from deltawave.compiler.control import thread_id
from deltawave.compiler.ir import F32, I32
from deltawave.compiler.maths import fma
from deltawave.compiler.shared_tile import RUN
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import current
from deltawave.compiler.values import Index, Value, as_value, scalar_argument
from deltawave.kernels.backward.matrix.checkpoints import STRETCH
from deltawave.kernels.backward.matrix.lane import Lane, waves
from deltawave.kernels.backward.matrix.memory import Planes
from deltawave.kernels.backward.operands import SHARES
from deltawave.kernels.layer.chunk import Chunk
from deltawave.kernels.layer.norm import Team
from deltawave.kernels.layer.recurrence import inverse_length


class Keys:
    def __init__(self, stretch: Chunk) -> None:
        self._stretch, self._args = stretch, stretch.head.args
        self.team, self.planes = Team(self._args, thread_id(), self._args.request.key_dim), Planes(self._args)
        self.scales = Tensor.shared("key_scales", F32, 2, STRETCH)
        """Whatever q and k are multiplied by."""

    @property
    def tokens(self) -> list[Value]:
        """This lane's team's."""
        teams = waves(self._args.request) * current().target.wave_size // self.team.size
        return [thread_id() // self.team.size + done for done in range(0, STRETCH, teams)]

    def load(self, name: str, token: Value) -> Value:
        """With its low half, if it has one. Tokens and channels that do not exist are zeros."""
        names = (x for x in (name, f"{name}_low") if x in self._args)
        high, *low = (
            self.team.load(self._stretch.unclamped(x, token), self._stretch.has(token), "uncached").to(F32)
            for x in names
        )
        return high + low[0] if low else high

    def runs(self, x: Value) -> Iterator[tuple[Value, Value]]:
        """Each of a lane's after its first channel, whether or not that exists."""
        return zip((start for start, _ in self.team.runs), x.split(RUN), strict=True)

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

    def finish(self) -> None:
        """A barrier has to precede it."""
        results, stretch, team = [], self._stretch, self.team
        for number, name in enumerate("qk"):
            for token in self.tokens:
                x, d_x = self.load(name, token), team.load(self.planes.line(number, token))
                if self._args.signature.l2norm:
                    inverse = inverse_length(stretch.head, team.dot(x, x))
                    d_x = fma(x, -inverse * (inverse * team.dot(x, d_x)), d_x)
                results.append((stretch.unclamped(SHARES[name], token), d_x, stretch.has(token)))
        for result in results:  # Last, since no load would be hoisted past one.
            team.store(*result)
