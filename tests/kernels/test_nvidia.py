"""The default kernels, as ptxas sees them for each NVIDIA target that borrows sm_90's table.

The first values of each grid are those that come closest to spilling, so that a sample has them together.
"""

from dataclasses import replace

import pytest

from deltawave.compiler.targets import GPU_TARGETS
from deltawave.dispatch.choose import choose
from deltawave.kernels.decode.family import DECODE
from deltawave.kernels.journal.family import JOURNAL
from deltawave.kernels.prefill.family import PREFILL

from support.kernels import REQUESTS, needs_ptxas, planned, ptxas_report, signature_of

SHARED_KIB = {"sm_120": 99, "sm_100": 227, "sm_80": 163, "sm_89": 99, "sm_103": 227, "sm_121": 99}
"""A processor's, less the 1 KiB that is reserved for each workgroup, as in CCCL's `cuda::arch_traits`."""
CASES = sorted(REQUESTS, key=lambda case: case != "kda-fused-16")
CHUNKED = {
    "redo": ("many", "row_split"),
    "many": ("many", "row_single"),
    "few": ("few", "row_single"),
    "lead": ("long", "lead_single"),
    "rest": ("long", "rest_single"),
}

pytestmark = [needs_ptxas, pytest.mark.grid, pytest.mark.parametrize("arch", SHARED_KIB)]


def bands(family, request, arch, **layer):
    signature, target = signature_of(request, family, **layer), GPU_TARGETS[arch]
    return [(signature, target, choice, family) for choice in choose(family, signature, target)]


def check(kernels, folder):
    assert kernels
    for kernel in {x.text: x for x in kernels}.values():
        assert kernel.shared_bytes <= kernel.target.shared_bytes == SHARED_KIB[kernel.target.name] << 10
        report = ptxas_report(kernel, folder)
        assert f"for '{kernel.target.name}'" in report
        assert " 0 bytes spill stores" in report, report


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("tokens", [1, 4])
def test_decode(tmp_path, arch, case, tokens):
    check(
        [kernel for band in bands(DECODE, REQUESTS[case], arch, tokens=tokens) for kernel in planned(*band)], tmp_path
    )


@pytest.mark.parametrize("band", [2, 1, 0])
@pytest.mark.parametrize("tokens", [4, 1])
@pytest.mark.parametrize("case", CASES)
def test_journal(tmp_path, arch, case, tokens, band):
    found = bands(JOURNAL, REQUESTS[case], arch, tokens=tokens)
    assert len(found) <= 3
    check(planned(*found[min(band, len(found) - 1)]), tmp_path)


@pytest.mark.parametrize("job", CHUNKED)
@pytest.mark.parametrize("case", ["kda-fused-32", "gdn-fused-32", "kda-plain-32", "gdn-plain-32"])
def test_prefill(tmp_path, arch, case, job):
    """The small kernels go with the first of their call."""
    (size, suffix), request = CHUNKED[job], replace(REQUESTS[case], key_heads=4, value_heads=8)
    (band,) = (band for band in bands(PREFILL, request, arch) if band[2].limit == size)
    wanted = (suffix, "chain", "commit", "conv", "norm") if job in ("lead", "few") else suffix
    check([kernel for kernel in planned(*band) if kernel.name.endswith(wanted)], tmp_path)
