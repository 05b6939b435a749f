"""How a head's inputs reach the stretch kernel. dO, dU and R pass through two stages, in blocks of the channels of v.

All workgroups together read about as much for one head as the L2 cache holds. What is announced to it long before its
use is evicted again, so near its end, a head announces only what the next needs at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from deltawave.compiler.control import await_copies, barrier, publish_tiles, schedule_fence, thread_id, when
from deltawave.compiler.ir import I32
from deltawave.compiler.shared_tile import BLOCK, RUN
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.trace import current
from deltawave.compiler.values import Index, Value, as_value, concat
from deltawave.kernels.backward.matrix.checkpoints import STRETCH, Checkpoint
from deltawave.kernels.backward.matrix.lane import QUARTET, TILES, Lane, Stretch, locate_token, threads
from deltawave.kernels.backward.matrix.memory import MOST_STAGE_BLOCKS, block_tile, stage_blocks, staged
from deltawave.kernels.prefill.spec import LINE_BYTES

_CHECKPOINTS = "states", "d_states"
_FIRST_ROWS = 64
"""Of a checkpoint, which the head before announces. The head itself announces the rest."""


class BlockRun(NamedTuple):
    """16 bytes of a block."""

    stretch: Stretch
    block: Index
    token: Value
    number: Value

    @property
    def exists(self) -> Value:
        size = self.stretch.head.args.request.value_dim
        return self.stretch.has(self.token) & (size % (MOST_STAGE_BLOCKS * BLOCK) == 0 or self._channel < size)

    def in_memory(self, name: str) -> Tensor:
        return self.stretch.unclamped(name, self.token).starting_at(self._channel)

    def in_stage(self, subtile: int) -> Tensor:
        args = self.stretch.head.args
        tile, quartet = locate_token(args.request, self.token)
        row = quartet * QUARTET + self.token % QUARTET
        return block_tile(args, self.block).run(tile + subtile, row, 0, self.number)

    @property
    def _channel(self) -> Value:
        return self.number * RUN + self.block * BLOCK


class Loader:
    """A head's first stage and first checkpoints are in place after `open`. Other work can come before that."""

    def __init__(self, lane: Lane, follows: Value) -> None:
        """`follows` says whether the workgroup comes straight from another head."""
        self._lane, self._threads = lane, threads(lane.request)
        self.blocks = math.ceil(lane.request.value_dim / BLOCK)
        self._span = stage_blocks(lane.args.signature, current().target)
        """A stage's blocks."""
        self._sends = self._span > 1
        """Whether a head fills the next one's first stage, which its pairs then leave free."""
        with when(~follows if self._sends else True):
            self._copy(lane.stretch, 0)
        if self._sends:  # It has mostly landed, and a later fence would also wait for the other loads.
            _await_stage()
            schedule_fence()
        self.first_checkpoints = self.checkpoints(0)

    def open(self) -> None:
        """It is a barrier too."""
        if not self._sends:
            _await_stage()
        if self.blocks > self._span:
            schedule_fence()  # Loads land in order, and the others are needed first.
            self._copy(self._lane.stretch, self._span)
        self._announce_checkpoints(self._lane.stretch, slice(_FIRST_ROWS, None))
        barrier()

    def checkpoints(self, block: Index) -> Value:
        """The wave's two tiles of each."""
        lane = self._lane
        checkpoints = (Checkpoint(name, lane.stretch.head, lane.stretch.number) for name in _CHECKPOINTS)
        return concat(x.operand(lane.wave, block * BLOCK, number) for x in checkpoints for number in range(2))

    def move_to(self, block: Value) -> None:
        """If it opens a stage, await that, and refill the other. Past the last block, it is a barrier."""
        with when(self._span == 1 or (block % self._span == 0) | (block == self.blocks)):
            _await_stage()
            barrier()
            if self.blocks > 2 * self._span:
                with when(block + self._span < self.blocks):
                    self._copy(self._lane.stretch, block + self._span)

    def send(self, following: Stretch) -> None:
        """Once the blocks are done, the first stage may be free for the workgroup's next head."""
        if self._sends:
            with when(following.start < following.stop):
                self._copy(following, 0)

    def announce(self, following: Stretch) -> None:
        """Call the rest of what that head needs first into the L2 cache."""
        request = self._lane.request
        sizes = {"a": request.decays, "b": 1}
        if not self._sends:
            sizes |= dict.fromkeys(staged(request), BLOCK)
        keys = {name: request.key_dim for name in ("q", "k", "q_low", "k_low") if name in self._lane.args}
        with when(following.start < following.stop):
            self._announce_checkpoints(following, slice(_FIRST_ROWS))
            self._announce_lines(following, sizes)
            with when(request.kind == "kda" or as_value(following.head.member, I32) == 0):
                self._announce_lines(following, keys)

    def own_runs(self, stretch: Stretch, block: Index) -> Iterator[BlockRun]:
        across = BLOCK // RUN
        with when(self._threads <= STRETCH * across or thread_id() < STRETCH * across):
            for done in range(0, STRETCH, self._threads // across):
                yield BlockRun(stretch, block, thread_id() // across + done, thread_id() % across)

    def _copy(self, stretch: Stretch, first: Index) -> None:
        """The stage that starts with this block. Tokens past the row's end get zeros."""
        for own in self.own_runs(stretch, first):
            for number, name in enumerate(staged(self._lane.request)):
                for run in (own._replace(block=first + i) for i in range(self._span)):
                    run.in_stage(number * TILES).copy_from(run.in_memory(name), RUN, mask=run.exists)

    def _announce_checkpoints(self, stretch: Stretch, rows: slice) -> None:
        for name in _CHECKPOINTS:
            Checkpoint(name, stretch.head, stretch.number).announce(self._threads, rows)

    def _announce_lines(self, stretch: Stretch, sizes: Mapping[str, int]) -> None:
        """So many channels of each token. Teams of a thread for each token share the lines out."""
        args, token = self._lane.args, thread_id() % STRETCH
        lines = [(x, start) for x, size in sizes.items() for start in range(0, size, LINE_BYTES // args[x].dtype.size)]
        teams = min(self._threads // STRETCH, len(lines))
        for team in range(teams):
            with when((thread_id() // STRETCH == team) & stretch.has(token)):
                for name, start in lines[team::teams]:
                    view = stretch.unclamped(name, token)
                    (view.starting_at(start) if start else view).prefetch_line()


def _await_stage() -> None:
    await_copies()
    publish_tiles()
