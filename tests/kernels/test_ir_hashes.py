"""A tripwire: it says that shipped code has changed, and is never a reason to keep bad code.

The IR is hashed before LLVM sees it, so every supported version of LLVM is held to the one file.
"""

import hashlib
import json
from dataclasses import replace

import pytest

from deltawave.compiler.codegen import llvm_ir
from deltawave.compiler.targets import cpu_target
from deltawave.dispatch.choose import choose, id_of
from deltawave.kernels.decode.family import DECODE
from deltawave.kernels.journal.family import JOURNAL
from deltawave.kernels.layer.example import Layer
from deltawave.kernels.prefill.family import PREFILL

from support.backends import HOPPER, WAVE64
from support.kernels import REQUESTS, planned, signature_of
from support.layers import BF16, F32
from support.paths import DATA
from support.training import kernels_of_a_step

CPU = cpu_target("x86_64-unknown-linux-gnu", "haswell", {"avx2": True, "f16c": True})
FUSED = ["gdn-fused-16", "kda-fused-32"]
CALLS = {
    "decode": (DECODE, 1, list(REQUESTS)),
    "several-tokens": (DECODE, 4, ["gdn-plain-16", *FUSED]),
    "prefill": (PREFILL, 1, ["gdn-fused-32", "kda-fused-32"]),
    "journal": (JOURNAL, 1, ["gdn-plain-32", *FUSED]),
    "journal-several-tokens": (JOURNAL, 4, FUSED),
}


def hashes(target, family, tokens, cases):
    for case in cases:
        signature = signature_of(REQUESTS[case], family, tokens=tokens)
        for choice in (choices := choose(family, signature, target)):
            yield f"{case} {id_of(choice)}", digest(planned(signature, target, choice, family))
        for name, table in family.jobs.items() if tokens == 1 else ():
            own = Layer(REQUESTS[case]).example_of(table.operands).signature
            spec = choices[-1].spec and family.spec(own, target, choices[-1].config)
            yield f"{case} {name}", digest(kernel for kernel, _ in family.job(name, own, target, spec).launches)


def digest(kernels):
    return hashlib.sha256("".join(map(llvm_ir, kernels)).encode()).hexdigest()[:16]


def compare(request, name, found):
    path = DATA / "ir-hashes" / f"{name}.json"
    if request.config.getoption("--refresh-hashes"):
        path.write_text(json.dumps(found, indent=2) + "\n")
    assert found == json.loads(path.read_text()), "if meant: scripts/test -k ir_hashes --refresh-hashes"


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("target", [HOPPER, WAVE64, CPU], ids=lambda target: target.name)
def test_the_shipped_kernels_are_as_they_were(request, monkeypatch, target, call):
    if call == "prefill":  # With few enough heads for rows to be cut.
        for case in CALLS[call][2]:
            monkeypatch.setitem(REQUESTS, case, replace(REQUESTS[case], key_heads=4, value_heads=8))
    compare(request, f"{target.name}-{call}", found := dict(hashes(target, *CALLS[call])))
    assert any("+pieces" in name for name in found) == (call == "prefill" and target.is_gpu)


@pytest.mark.parametrize("target", [HOPPER, WAVE64], ids=lambda target: target.name)
def test_the_kernels_of_a_training_step_are_as_they_were(request, monkeypatch, target):
    found, fused = {}, {"conv": 4, "norm": "silu"}
    for kind, inputs, parts in (("gdn", BF16, {}), ("kda", BF16, fused), ("gdn", F32, fused)):
        kernels = kernels_of_a_step(target, monkeypatch, kind=kind, heads=(16, 32), inputs=inputs, **parts)
        found |= {f"{kind} {inputs} {i} {x.name}": digest([x]) for i, x in enumerate(kernels)}
    compare(request, f"{target.name}-training", found)
