"""Whole cycles of steps, from one fold to the next, over enough sets of slots that every step finds its state cold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from deltawave import reference
from deltawave.ops.decode import decode
from deltawave.ops.journal import Journal
from deltawave.ops.parts import Snapshots
from deltawave.tuning.accuracy import limit
from deltawave.tuning.peers.common import TOLERANCE
from deltawave.tuning.shapes import Steps
from deltawave.tuning.workload import Arm, Workload, worst_error

_MAX_SETS = 128


@dataclass(frozen=True)
class Deferring(Arm):
    """An arm whose pool lags behind."""

    flush: Callable[[], None] = lambda: None


class Cycles(Workload):
    """Call `n` is step `n // slot_sets` of one set of slots. A row has a slot for each token, as the engines give it.

    Every arm reads the slot of the last accepted token, and leaves the accepted state there.
    """

    def __init__(self, steps: Steps, device: str) -> None:
        super().__init__(steps.by_token, device, _MAX_SETS)
        self.steps, self.slot_sets, drawn = steps, self.count, self.sets
        self.count *= steps.period
        self.token_slots = [drawn[n % len(drawn)].slots.view(-1, steps.tokens) for n in range(self.count)]
        self.sets = [
            drawn[(n + n // len(drawn)) % len(drawn)]._replace(slots=slots[:, steps.accepted - 1].contiguous())
            for n, slots in enumerate(self.token_slots)
        ]
        self._own = self.sets[0].slots.long()
        self._journals: dict[torch.dtype, Journal] = {}
        self._wanted: dict[tuple[int, ...], dict[str, Tensor]] = {}

    def by_row(self, number: int) -> dict[str, Any]:
        """The arguments of `decode`, as `[B, T, ...]`."""
        arguments, rows = self.arguments(number), (-1, self.steps.tokens)
        arguments |= {name: arguments[name].unflatten(0, rows) for name in (*"qkvab", "out")}
        norm = arguments["norm"]
        return arguments | {"norm": norm and replace(norm, z=norm.z.unflatten(0, rows))}

    def journalled(self, config: str | None = None, key_dtype: torch.dtype = torch.float32) -> Arm:
        steps, journal, calls = self.steps, self._journal(key_dtype), self._calls
        rejected = torch.full_like(self.sets[0].slots, steps.tokens - steps.accepted)

        def call(number: int) -> Tensor:
            out = decode(**calls[number], journal=journal, config=config)
            if steps.accepted < steps.tokens:
                journal.rollback(calls[number]["read_indices"], rejected)
            return out

        # A 16-bit state is rounded at each fold, and the limit is for once.
        return Deferring(
            call, tolerance=None if self.state.element_size() == 4 else 2 * limit(self.state.dtype), flush=journal.flush
        )

    def plain(self, config: str | None = None) -> Arm:
        """Decode without a journal: with a snapshot after each token, if there are several."""
        calls, unstored = self._calls, torch.full_like(self.sets[0].slots, -1)
        if self.steps.tokens > 1:
            extras = ({"write_indices": unstored, "snapshots": Snapshots(slots)} for slots in self.token_slots)
            calls = [call | extra for call, extra in zip(calls, extras, strict=True)]
        tolerance = None if self.state.element_size() == 4 else TOLERANCE
        return Arm(lambda number: decode(**calls[number], config=config), tolerance=tolerance)

    def check(self, arm: Arm) -> float:
        """Run the first set; the worst error of the last output and of the state that is left.

        An arm that defers goes through two cycles. Any other takes two steps, since a 16-bit state would drift.
        """
        cycle = [*range(0, self.count, self.slot_sets)]
        numbers = tuple(2 * cycle if isinstance(arm, Deferring) else (2 * cycle)[:2])
        for journal in self._journals.values():
            journal.flush()
        self.restore()
        for number in numbers:
            out = arm.call(number)
        if isinstance(arm, Deferring):
            arm.flush()
        if numbers not in self._wanted:
            self._wanted[numbers] = self._after(numbers)
        results = {"output": out} | {name: pool[self._own] for name, pool in self._pools.items()}
        return worst_error(arm, results, self._wanted[numbers])

    @functools.cached_property
    def _calls(self) -> list[dict[str, Any]]:
        return [self.by_row(number) for number in range(self.count)]

    def _journal(self, key_dtype: torch.dtype) -> Journal:
        if key_dtype not in self._journals:
            self._journals[key_dtype] = Journal(
                self.state,
                key_heads=self.request.key_heads,
                kind=self.request.kind,
                conv_state=self._pools.get("taps"),
                depth=self.steps.depth,
                key_dtype=key_dtype,
            )
        return self._journals[key_dtype]

    def _after(self, numbers: tuple[int, ...]) -> dict[str, Tensor]:
        steps = self.steps
        pools = {name: pool[steps.accepted - 1 :: steps.tokens].double() for name, pool in self.initial.items()}
        rows = torch.arange(steps.shape.batch, device=self.device)
        accepted = Snapshots(rows[:, None], torch.full_like(rows[:, None], steps.accepted))
        for number in numbers:
            call: dict[str, Any] = self._calls[number] | {"state": pools["state"], "read_indices": None, "out": None}
            call["conv"] = call["conv"] and replace(call["conv"], state=pools["taps"])
            out = reference.decode(**call, write_indices=torch.full_like(rows, -1), snapshots=accepted)
        return {name: x.float() for name, x in {"output": out.flatten(0, 1), **pools}.items()}
