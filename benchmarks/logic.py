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


def main(source: str, defaults: str = "", rounds: str = "7") -> None:
    arms = [arm for arm in ARMS if defaults or arm != "convert --defaults"]
    with tempfile.TemporaryDirectory() as folder:
        large = str(Path(folder, "large.yaml"))
        python(__file__, "--enlarge", source, large)  # Elsewhere, since a child inherits its parent's peak.
        runs = {(arm, source): [] for arm in arms} | {(arm, large): [] for arm in ("read", "convert")}
        for _ in range(int(rounds)):
            for (arm, path), results in runs.items():
                results.append(json.loads(python(__file__, "--measure", arm, path, defaults)))
        print(f"{'median of ' + rounds:20} {'MB':>6} {'wall s':>7} {'CPU s':>7} {'peak MiB':>9}")
        for (arm, path), results in runs.items():
            wall, cpu, peak = map(statistics.median, zip(*results, strict=True))
            print(f"{arm:20} {Path(path).stat().st_size / 1e6:6.1f} {wall:7.2f} {cpu:7.2f} {peak:9.0f}")


if __name__ == "__main__":
    if step := {"--measure": measure, "--enlarge": enlarge}.get(sys.argv[1]):
        step(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
