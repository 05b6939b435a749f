"""`deltawave bench --prefill`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from deltawave.cli.bench_common import device_of, measure_each, print_untimed_peers, timed_peers
from deltawave.cli.printing import print_json, print_table
from deltawave.tuning.shapes import Prompts, Shape

if TYPE_CHECKING:
    from deltawave.runtime.interface import Runtime

_GPU_SIZES, _CPU_SIZES = ((1, 8192), (8, 1024), (1, 512)), ((1, 1024),)


def parse_prompts(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX]\s*([0-9]{1,9})\s*", text)
    if match is None or not int(match[1]) or not int(match[2]):
        raise ValueError(f"--prompts is {text!r}; it needs rows and tokens, such as 8x1024")
    return int(match[1]), int(match[2])


def run(
    runtime: Runtime, shapes: Sequence[Shape], sizes: Sequence[tuple[int, int]], *, as_json: bool, **settings: Any
) -> None:
    from deltawave.tuning.prefill.bench import measure, report
    from deltawave.tuning.prefill.workload import refuse_too_large

    sizes = sizes or (_GPU_SIZES if runtime.target.is_gpu else _CPU_SIZES)
    all_prompts = [Prompts(shape, *size) for shape in shapes for size in sizes]
    for prompts in all_prompts:
        refuse_too_large(prompts, runtime)
    results = measure_each(all_prompts, lambda prompts: measure(runtime, prompts, **settings))
    document = report(runtime, results)
    print_json(document) if as_json else _print(document, all_prompts)


def _print(document: dict[str, Any], all_prompts: Sequence[Prompts]) -> None:
    print(f"Prefill on {device_of(document)}: microseconds per call. Every arm was checked.\n")
    results, names = document["results"], timed_peers(document)
    rows = [
        [x.shape.case, x.shape.heads, f"{x.rows} x {x.length}"]
        + [
            "-" if us is None else f"{us:.1f}"
            for us in (result["us"], *(result["peers"][name]["us"] for name in names))
        ]
        for x, result in zip(all_prompts, results, strict=True)
    ]
    print_table(["case", "heads", "prompts", "time", *names], rows, left=2)
    print()
    for summary in document["summary"]:
        print("{case}: {speedup:.2f}x {peer} (geometric mean), at worst {worst_speedup:.2f}x".format(**summary))
    print_untimed_peers(document)
