"""Time reading and converting a logic file against PyYAML's CSafeLoader, then at ten times its size.

Usage: python benchmarks/logic.py FILE [DEFAULTS [ROUNDS]]

Every run is a new process, and the arms take turns. Imports are outside the time, except for the whole command.
"""

import dataclasses
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from deltawave import logic
from deltawave.logic.dumping import dump
from deltawave.logic.formats import Format, to_document

GROWTH = 10
ARMS = {
    "CSafeLoader": lambda source, *_: yaml.load(Path(source).read_bytes(), yaml.CSafeLoader),
    "read": lambda source, *_: logic.read(source),
    "convert": lambda source, output, _: logic.convert(source, output),
    "convert --factor": lambda source, output, _: logic.convert(source, output, factor=True),
    "convert --defaults": lambda source, output, defaults: logic.convert(source, output, defaults=defaults),
    "the whole command": lambda source, output, _: python("-m", "deltawave", "logic", "convert", source, "-o", output),
}


def python(*arguments: str) -> str:
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def usage() -> tuple[float, float, float]:
    """Wall seconds, CPU seconds, and the peak of memory in MiB (on Linux)."""
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = sum(each.ru_utime + each.ru_stime for each in (own, children))
    return time.perf_counter(), cpu, max(own.ru_maxrss, children.ru_maxrss) / 1024


def measure(arm: str, source: str, defaults: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        wall, cpu, _ = usage()
        ARMS[arm](source, str(Path(folder, "result.yaml")), defaults)
        wall_after, cpu_after, peak = usage()
    print(json.dumps([wall_after - wall, cpu_after - cpu, peak]))


def enlarge(source: str, destination: str) -> None:
    """Each copy has its own names and sizes, so that nothing is cheaper for being repeated."""
    original = logic.read(source)
    solutions, table = [], []
    for copy in range(GROWTH):
        for size, solution, speed in original.table or ():
            table.append(logic.Row((size[0] + copy, *size[1:]), len(solutions) + solution, speed))
        for solution in original.solutions:
            names = {"SolutionIndex": len(solutions), "SolutionNameMin": f"{solution.get('SolutionNameMin')}_{copy}"}
            solutions.append(solution | names)
    larger = dataclasses.replace(original, solutions=solutions, table=table)
    Path(destination).write_text(dump(to_document(larger, Format.LIST)))


def mean_of(count: int, arm: str, path: str, defaults: str) -> list[float]:
    results = [json.loads(python(__file__, "--measure", arm, path, defaults)) for _ in range(count)]
    return [*map(statistics.mean, zip(*results, strict=True))]


def compare(cases: list[tuple[int, str, str]], defaults: str, rounds: int) -> None:
    results = [[mean_of(*case, defaults) for case in cases] for _ in range(rounds)]
    print(f"{f'median of {rounds}':20} {'MB':>6} {'wall s':>7} {'CPU s':>7} {'peak MiB':>9} {'CPU s, range':>15}")
    for (_, arm, path), runs in zip(cases, zip(*results, strict=True), strict=True):
        wall, cpu, peak = map(statistics.median, zip(*runs, strict=True))
        fastest, slowest = (pick(run[1] for run in runs) for pick in (min, max))
        size = Path(path).stat().st_size / 1e6
        print(f"{arm:20} {size:6.1f} {wall:7.3f} {cpu:7.3f} {peak:9.0f} {fastest:7.3f} {slowest:7.3f}", flush=True)


def main(source: str, defaults: str = "", rounds: str = "7") -> None:
    compare([(1, arm, source) for arm in ARMS if defaults or arm != "convert --defaults"], defaults, int(rounds))
    with tempfile.TemporaryDirectory() as folder:
        large = str(Path(folder, "large.yaml"))
        python(__file__, "--enlarge", source, large)  # Elsewhere, since a child inherits its parent's peak.
        # On a shared machine a short run often escapes a disturbance that a long one cannot. Ten short ones do not.
        cases = [(count, arm, path) for arm in ("read", "convert") for count, path in ((GROWTH, source), (1, large))]
        compare(cases, defaults, int(rounds))


if __name__ == "__main__":
    if step := {"--measure": measure, "--enlarge": enlarge}.get(sys.argv[1]):
        step(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
