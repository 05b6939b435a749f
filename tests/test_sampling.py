"""The sample that CI takes of a grid of cases."""

import itertools

from sampling import covering


def test_every_value_meets_the_cpu_and_a_simulated_gpu():
    axes = {"backend": ["cpu", "wave32", "wave64", "cuda"], "kind": ["gdn", "kda"], "dims": [[8], [16], [24]]}
    cases = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    kept = [cases[position] for position in covering(cases)]
    for backends, count in ((["cpu"], 3), (["wave32", "wave64"], 3), (["cuda"], 6)):
        theirs = [case for case in kept if case["backend"] in backends]
        assert len(theirs) == count
        for name, values in (axes | {"backend": backends}).items():
            assert all(any(case[name] == value for case in theirs) for value in values)
