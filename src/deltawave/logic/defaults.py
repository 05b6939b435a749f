"""Moving values between the solutions and DefaultSolution. No solution changes a value that it had."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from deltawave.logic.model import Logic
from deltawave.logic.values import Parameters, Value, fingerprint

_NEVER_FACTORED = frozenset({"ProblemType", "CUCount", "CustomKernel"})  # The last holds a name.
_IDENTIFYING_ENDINGS = ("Index", "UID", "Name", "Names", "NameMin")


def with_defaults(logic: Logic, defaults: Parameters) -> Logic:
    """Strip as upstream's converter does, except that a value equals a default only if their types agree."""
    solutions = _resolved(logic)
    for solution in solutions:
        solution.pop("ProblemType", None)
    return _stripped(logic, solutions, {key: value for key, value in defaults.items() if key != "CUCount"})


def factored(logic: Logic) -> Logic:
    """Only a key that every solution has can move: one that lacks it follows upstream's built-in default."""
    solutions = _resolved(logic)
    shared = set(solutions[0]).intersection(*solutions) if solutions else set()
    commonest = {key: _commonest([each[key] for each in solutions]) for key in shared if _may_factor(key)}
    return _stripped(logic, solutions, logic.defaults | commonest)


def _resolved(logic: Logic) -> list[Parameters]:
    return [logic.resolved(position) for position in range(len(logic.solutions))]


def _may_factor(key: object) -> bool:
    return key not in _NEVER_FACTORED and not str(key).endswith(_IDENTIFYING_ENDINGS)


def _commonest(values: Sequence[Value]) -> Value:
    """Of several, the first."""
    prints = list(map(fingerprint, values))
    [(winner, _)] = Counter(prints).most_common(1)
    return values[prints.index(winner)]


def _stripped(logic: Logic, solutions: list[Parameters], defaults: Parameters) -> Logic:
    prints = {key: fingerprint(value) for key, value in defaults.items()}
    remainders = [
        {key: value for key, value in solution.items() if key not in prints or prints[key] != fingerprint(value)}
        for solution in solutions
    ]
    return replace(logic, defaults=defaults, solutions=remainders)
