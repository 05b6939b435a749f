"""Prefill's sweep. Its tiles are few, so it tries every likely one at each size of call, in child processes."""

from __future__ import annotations

import contextlib
import datetime
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from deltawave.compiler.ir import BF16
from deltawave.compiler.targets import Target
from deltawave.dispatch.ids import format_chunk_id, parse_chunk_id
from deltawave.dispatch.prefill import legal_tiles
from deltawave.dispatch.table import SIZES, Size, Table
from deltawave.kernels.prefill.launches import Route
from deltawave.kernels.request import Kind
from deltawave.runtime.interface import Runtime
from deltawave.tuning import workers
from deltawave.tuning.bench import environment
from deltawave.tuning.prefill.workload import PromptWorkload, refuse_too_large
from deltawave.tuning.results import Results
from deltawave.tuning.search import NothingPassed
from deltawave.tuning.shapes import Prompts, layer
from deltawave.tuning.sweep import Sweep, code_digest
from deltawave.tuning.timing import race
from deltawave.tuning.workers import Crash, Workers
from deltawave.tuning.workload import WrongResult

_FINALISTS = 3
_MAX_PARTS = 2  # More could win on the one shape that is timed, but would overfill the GPU on others of its size.
_METHOD = (
    "bf16 inputs, normalised, with ready gates and an f32 state; each likely tile checked, then timed by graph replay "
    "(median of {rounds}); the leaders timed again, interleaved (median of {final_rounds}); the fastest at each size"
)


def prompts_for(kind: Kind, dims: tuple[int, int], processors: int) -> dict[Size, Prompts]:
    """A call of each size, with as many heads as that means on this GPU."""

    def prompts(heads: int, rows: int, length: int) -> Prompts:
        heads = max(2, heads - heads % 2)
        return Prompts(layer(kind, heads // 2 if kind == "gdn" else heads, heads, *dims), rows, length)

    return {
        "long": prompts(processors // 16, 1, 16384),
        "few": prompts(processors // 4, 1, 4096),
        "many": prompts(processors // 4, 8, 1024),
    }


def candidates(prompts: Prompts, target: Target, size: Size) -> list[str]:
    """For each shape of the scan, the two most preparers that fit."""
    legal = legal_tiles(Route.of(prompts.shape.request, (BF16, BF16, BF16), None), target)
    likely = [tile for tile in legal if tile.parts <= _MAX_PARTS and tile.pieces == (size == "long")]
    likely = sorted(likely or [tile for tile in legal if not tile.pieces], key=lambda tile: (tile[1:], -tile.preparers))
    alike = itertools.groupby(likely, key=lambda tile: tile[1:])
    return [format_chunk_id(tile) for _, tiles in alike for tile in itertools.islice(tiles, 2)]


@dataclass
class PrefillSweep:
    """It borrows a decode sweep's device, folder and settings."""

    base: Sweep
    prompts: Mapping[Kind, Mapping[Size, Prompts]]

    def run(self, on_progress: Callable[[int, int], None] = lambda planned, done: None) -> Table:
        base, runtime = self.base, self.base.runtime
        for prompts in (x for by_size in self.prompts.values() for x in by_size.values()):
            refuse_too_large(prompts, runtime)
            if not legal_tiles(Route.of(prompts.shape.request, (BF16, BF16, BF16), None), runtime.target):
                raise ValueError(f"{runtime.target.name} takes these prompts token by token, with decode's tiles")
        notes, tiles = {}, {}
        with base.open_workers() as (compilers, timer):
            for kind, by_size in self.prompts.items():
                sizes: dict[str, Any] = {x: self._choose(x, by_size[x], compilers, timer, on_progress) for x in SIZES}
                method = _METHOD.format(rounds=base.rounds, final_rounds=base.final_rounds)
                notes[f"{kind}-prefill"] = environment(runtime) | {
                    "date": datetime.date.today().isoformat(),
                    "method": method,
                    **sizes,
                }
                tiles[kind] = {size: parse_chunk_id(sizes[size]["id"]) for size in SIZES}
        request = prompts.shape.request
        return Table(runtime.target.name, (request.key_dim, request.value_dim), notes, {}, prefill=tiles)

    def _choose(
        self, size: Size, prompts: Prompts, compilers: Workers, timer: Workers, on_progress: Callable[[int, int], None]
    ) -> dict[str, Any]:
        base, runtime = self.base, self.base.runtime
        base.directory.mkdir(parents=True, exist_ok=True)
        path = base.directory / f"{prompts.shape.request.kind}-prefill-{size}.jsonl"
        results = Results(path, runtime.name, [str(prompts)], code_digest(runtime.target))
        ids = candidates(prompts, runtime.target, size)
        new = [config_id for config_id in ids if results.get(config_id) is None]
        on_progress(len(new), 0)
        with contextlib.suppress(Crash):  # What cannot be compiled crashes again below, on its own.
            compilers.map(_compile_ahead, [(prompts, config_id) for config_id in new])
        for config_id in new:
            try:
                results.add(config_id, us=timer.call(_check_and_time, prompts, [config_id], base.rounds))
            except (WrongResult, Crash) as failure:
                results.add_failure(config_id, failure)
            on_progress(0, 1)
        times = {x: record["us"][0] for x in ids if "us" in (record := results.get(x) or {})}
        if not times:
            example = ": ".join(next(iter(results.failures.items())))
            raise NothingPassed(f"{prompts}: no configuration ran and matched the reference ({example})")
        leaders = sorted(times, key=times.__getitem__)[:_FINALISTS]
        us, best = min(zip(timer.call(_check_and_time, prompts, leaders, base.final_rounds), leaders, strict=True))
        return {"shape": str(prompts), "id": best, "us": round(us, 1), "configurations_tried": len(ids)} | (
            {"failures": results.failures} if results.failures else {}
        )


def _compile_ahead(prompts: Prompts, config_id: str) -> None:
    """A short prompt runs the same kernels."""
    _workload(replace(prompts, length=2), workers.runtime()).ours(config_id).call(0)


def _check_and_time(prompts: Prompts, config_ids: Sequence[str], rounds: int) -> list[float]:
    work = _workload(prompts, workers.runtime())
    arms = {config_id: work.ours(config_id) for config_id in config_ids}
    for arm in arms.values():
        work.check(arm)
    return list(race(workers.runtime(), work, arms, rounds).values())


@functools.lru_cache(maxsize=1)
def _workload(prompts: Prompts, runtime: Runtime) -> PromptWorkload:
    return PromptWorkload(prompts, runtime)
