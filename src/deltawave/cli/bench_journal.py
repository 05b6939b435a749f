"""`deltawave bench --journal`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from deltawave.cli.bench_common import device_of, measure_each, print_untimed_peers, timed_peers
from deltawave.cli.printing import print_json, print_table
from deltawave.tuning.shapes import Shape, Steps

if TYPE_CHECKING:
    from deltawave.runtime.interface import Runtime


def parse_counts(journal: bool, tokens: int | None, accepted: int | None, depth: int | None) -> tuple[int, int, int]:
    """The tokens of a step, those accepted, and the depth."""
    for flag, given in (("--tokens", tokens), ("--accepted", accepted), ("--depth", depth)):
        if given and not journal:
            raise ValueError(f"{flag} is given without --journal, where nothing reads it")
    tokens, depth = tokens or Steps.tokens, depth or Steps.depth
    if tokens > depth:
        raise ValueError(f"--tokens is {tokens}; it needs to be at most --depth, {depth}")
    if (accepted := accepted or tokens) > tokens:
        raise ValueError(f"--accepted is {accepted}; it needs to be at most --tokens, {tokens}")
    return tokens, accepted, depth


def run(
    runtime: Runtime, shapes: Sequence[Shape], counts: tuple[int, int, int], *, as_json: bool, **settings: Any
) -> None:
    from deltawave.tuning.journal.bench import measure, report
    from deltawave.tuning.workload import refuse_too_large

    all_steps = [Steps(shape, *counts) for shape in shapes]
    for steps in all_steps:
        refuse_too_large(steps.by_token, runtime)
    results = measure_each(all_steps, lambda steps: measure(runtime, steps, **settings))
    document = report(runtime, results)
    print_json(document) if as_json else _print(document, all_steps)


def _print(document: dict[str, Any], all_steps: Sequence[Steps]) -> None:
    first = all_steps[0]
    drafts = f" of {first.tokens} tokens, {first.accepted} accepted" * (first.tokens > 1)
    print(f"A journal of depth {first.depth} on {device_of(document)}: microseconds per step{drafts},")
    print("on cold state, averaged over whole cycles. Every arm was checked.")
    print("Without a conv the journal keeps its keys in bf16, as they come, or in f32 as it does by default.\n")
    results, names = document["results"], timed_peers(document)
    rows = []
    for steps, result in zip(all_steps, results, strict=True):
        peers = (result["peers"][name]["us"] for name in names)
        others = result["us_with_f32_keys"], result["us_without_journal"], *peers
        times = ("-" if us is None else f"{us:.2f} ({us / result['us']:.2f}x)" for us in others)
        rows.append([steps.shape.case, steps.shape.heads, str(steps.shape.batch), f"{result['us']:.2f}", *times])
    without = "with snapshots" if first.tokens > 1 else "no journal"
    print_table(["case", "heads", "batch", "time", "f32 keys", without, *names], rows, left=2)
    print_untimed_peers(document)
