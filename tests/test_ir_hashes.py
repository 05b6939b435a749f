"""A tripwire: it says that shipped code has changed, and is never a reason to keep bad code.

The IR is hashed before LLVM sees it, so every supported version of LLVM is held to the one file.
"""

import hashlib
import json
from pathlib import Path

import torch
from journals import kernels_of
from test_defaults import REQUESTS

from deltawave.compiler.codegen import llvm_ir
from deltawave.compiler.ir import BF16, F32
from deltawave.compiler.targets import GPU_TARGETS
from deltawave.dispatch.ids import format_id
from deltawave.dispatch.prefill import choose_prefill
from deltawave.dispatch.select import choose
from deltawave.dispatch.table import SHIPPED, Case
from deltawave.export.recording import Layer, record_decode, record_prefill
from deltawave.kernels.request import Request

STORED = Path(__file__).with_name("data") / "ir-hashes.json"


def shipped_hashes():
    for target in (GPU_TARGETS[table.stem] for table in sorted(SHIPPED.glob("*.json"))):
        for request in REQUESTS:
            for config in (format_id(choice.spec.config) for choice in choose(request, target)):
                recording = record_decode(Layer(request, BF16, "silu"), target, config)
                yield f"{target.name} {Case.of(request)} {config}", digest(step.kernel for step in recording.steps)
        for kind in ("gdn", "kda"):
            request = Request(kind, 16, 32, 128, 128, F32, conv=True, norm=True)
            for config in (choose_prefill(request, target, (BF16,) * 3, 1.0)[size].id for size in ("few", "many")):
                recording = record_prefill(Layer(request, BF16, "silu"), target, config)
                yield f"{target.name} {kind}-prefill {config}", digest(step.kernel for step in recording.steps)
    for state in (torch.bfloat16, torch.float32):
        for rows in (1, 16, 128):
            kernels = kernels_of("sm_90", rows, state=state, dims=(128, 128))
            yield f"sm_90 gdn-journal-{8 * state.itemsize} batch {rows}", digest(kernels)


def digest(kernels):
    return hashlib.sha256("".join(map(llvm_ir, kernels)).encode()).hexdigest()[:16]


def test_the_shipped_kernels_are_as_they_were(request):
    document = {"format": 1, "hashes": dict(shipped_hashes())}
    if request.config.getoption("--refresh-hashes"):
        STORED.write_text(json.dumps(document, indent=2) + "\n")
    assert document == json.loads(STORED.read_text()), "if meant: scripts/test tests/test_ir_hashes.py --refresh-hashes"
