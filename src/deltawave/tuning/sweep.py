"""The sweep: measure configurations in child processes, keep every result, and make a table of the winners."""

from __future__ import annotations

import contextlib
import datetime
import functools
import hashlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from deltawave import compiler, kernels
from deltawave.compiler.codegen import LLVM_VERSION
from deltawave.compiler.ir import BF16, F32
from deltawave.compiler.targets import Target
from deltawave.dispatch.ids import format_id, parse_id
from deltawave.dispatch.table import Case, Table
from deltawave.kernels.config import Config
from deltawave.runtime.cache import source_digest
from deltawave.runtime.interface import Runtime
from deltawave.tuning import workers
from deltawave.tuning.bench import environment
from deltawave.tuning.results import CHOICE, Results, bands_of
from deltawave.tuning.search import NothingPassed, Outcome, Search, Times
from deltawave.tuning.shapes import GDN_LAYERS, KDA_LAYERS, Shape, expand
from deltawave.tuning.workers import Crash, RuntimeFactory, Workers
from deltawave.tuning.workload import WrongResult, refuse_too_large

OnProgress: TypeAlias = Callable[[Case, int, int], None]
"""Told how many more of a case's configurations are planned, and how many more are done."""

_MAX_JOBS = 16  # Each holds a context on the GPU.
_METHOD = (
    "bf16 inputs; each configuration checked against the float64 reference, then timed on cold state by graph replay "
    "(median of {rounds}); a climb from the best tiles, one change at a time; the leaders timed again, interleaved "
    "(median of {final_rounds}); for each batch size the lowest geometric mean over the shapes, among "
    "configurations that give the same bits, unless the next larger batch's choice is within 1%"
)


def shapes_for(case: Case, dims: tuple[int, int], batches: Sequence[int], layers: Sequence[Shape] = ()) -> list[Shape]:
    layers = layers or (KDA_LAYERS if case.kind == "kda" else GDN_LAYERS)
    changes = {"kind": case.kind, "key_dim": dims[0], "value_dim": dims[1], "conv": case.fused, "norm": case.fused}
    return expand([x.with_request(**changes) for x in layers], [BF16 if case.state_bits == 16 else F32], batches)


@dataclass
class Sweep:
    open_runtime: RuntimeFactory
    shapes: Mapping[Case, Sequence[Shape]]
    directory: Path
    jobs: int | None = None
    rounds: int = 3
    final_rounds: int = 15
    timeout: float = 300.0

    @functools.cached_property
    def runtime(self) -> Runtime:
        runtime = self.open_runtime()
        if not runtime.target.is_gpu:
            raise ValueError("tuning needs a GPU; the CPU has one configuration")
        return runtime

    def run(self, cases: Sequence[Case], on_progress: OnProgress = lambda case, planned, done: None) -> None:
        """Bring these cases to their choice, from wherever their results have got to."""
        for shape in (shape for case in cases for shape in self.shapes[case]):
            refuse_too_large(shape, self.runtime)
        with self.open_workers() as (compilers, timer):
            for case in cases:
                results = self._results(case)
                if results.get(CHOICE) is None:
                    _CaseRun(self, case, results, compilers, timer, on_progress).run()

    @contextlib.contextmanager
    def open_workers(self) -> Iterator[tuple[Workers, Workers]]:
        """The processes that compile, and the one that times."""
        jobs = self.jobs or min(_MAX_JOBS, workers.usable_cores())
        compilers, timer = (Workers(self.open_runtime, count, self.timeout) for count in (jobs, 1))
        with contextlib.closing(compilers), contextlib.closing(timer):
            yield compilers, timer

    def choices(self) -> dict[Case, dict[str, Any]]:
        """The record of each finished case, from this process or any other shard."""
        started = (case for case in self.shapes if self._path(case).exists())
        return {case: choice for case in started if (choice := self._results(case).get(CHOICE))}

    def table(self) -> Table:
        """Of the finished cases."""
        choices, request = self.choices(), next(iter(self.shapes.values()))[0].request
        rows = {case: bands_of(choice) for case, choice in choices.items()}
        notes = {str(case): choice["measured"] for case, choice in choices.items()}
        return Table(self.runtime.target.name, (request.key_dim, request.value_dim), notes, rows)

    def _results(self, case: Case) -> Results:
        self.directory.mkdir(parents=True, exist_ok=True)
        shapes = [str(shape) for shape in self.shapes[case]]
        return Results(self._path(case), self.runtime.name, shapes, code_digest(self.runtime.target))

    def _path(self, case: Case) -> Path:
        return self.directory / f"{case}.jsonl"


@dataclass(frozen=True)
class _CaseRun:
    sweep: Sweep
    case: Case
    results: Results
    compilers: Workers
    timer: Workers
    on_progress: OnProgress

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(self.sweep.shapes[self.case])

    def run(self) -> None:
        try:
            outcome = Search(self.shapes, self.sweep.runtime.target).run(self.measure, self.retime)
        except NothingPassed as nothing:
            example = next(iter(self.results.failures.items()), ("", ""))
            raise NothingPassed(f"{self.case}: {nothing} ({': '.join(example)})") from None
        rows = [(band.max_batch, format_id(band.config)) for band in outcome.rows]
        details = {"shapes": outcome.comparison, "failures": self.results.failures, "measured": self.notes(outcome)}
        self.results.add(CHOICE, rows=rows, **details)

    def notes(self, outcome: Outcome) -> dict[str, Any]:
        ratios = [entry["us"] / entry["best_us"] for entry in outcome.comparison]
        return environment(self.sweep.runtime) | {
            "date": datetime.date.today().isoformat(),
            "method": _METHOD.format(rounds=self.sweep.rounds, final_rounds=self.sweep.final_rounds),
            "heads": " ".join(dict.fromkeys(shape.heads for shape in self.shapes)),
            "batches": " ".join(dict.fromkeys(str(shape.batch) for shape in self.shapes)),
            "configurations_tried": outcome.tried,
            "mean_ratio_to_best": round(statistics.geometric_mean(ratios), 4),
            "worst_ratio_to_best": round(max(ratios), 4),
        }

    def measure(self, configs: list[Config]) -> Times:
        ids = {config: format_id(config) for config in configs}
        new = [config_id for config_id in ids.values() if self.results.get(config_id) is None]
        self.on_progress(self.case, len(new), 0)
        if new:
            signatures = self.timer.call(workers.signatures, self.shapes)
            with contextlib.suppress(Crash):  # What cannot be compiled crashes again below, on its own.
                self.compilers.map(workers.compile_ahead, [(s, x) for x in new for s in signatures])
        for config_id in new:
            if times := self.time_alone(config_id, self.sweep.rounds):
                self.results.add(config_id, us=times)
            self.on_progress(self.case, 0, 1)
        records = {config: self.results.get(config_id) or {} for config, config_id in ids.items()}
        return {config: record["us"] for config, record in records.items() if "us" in record}

    def retime(self, configs: list[Config]) -> Times:
        ids, rounds = [format_id(config) for config in configs], self.sweep.final_rounds
        try:
            times = self.timer.call(workers.check_and_time, self.shapes, ids, rounds)
        except (WrongResult, Crash):
            ids = [config_id for config_id in ids if self.time_alone(config_id, rounds)]
            times = self.timer.call(workers.check_and_time, self.shapes, ids, rounds) if ids else {}
        return {parse_id(config_id): us for config_id, us in times.items()}

    def time_alone(self, config_id: str, rounds: int) -> list[float] | None:
        """Its times; or None, with the failure recorded."""
        try:
            return self.timer.call(workers.check_and_time, self.shapes, [config_id], rounds)[config_id]
        except (WrongResult, Crash) as failure:
            self.results.add_failure(config_id, failure)
            return None


def code_digest(target: Target) -> str:
    """Times hold only for the code that they were taken of."""
    parts = source_digest(kernels), source_digest(compiler), LLVM_VERSION, target
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
