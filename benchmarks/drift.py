"""How far a state drifts from the float64 reference in 4,096 steps, with and without a journal.

Usage: python benchmarks/drift.py [DEVICE]
"""

import sys

import torch

import deltawave as dw
from deltawave.tuning.accuracy import head_error

STEPS, HEADS, SIZE = 4096, 4, 128
GATES = {"fast": (0.9, 0.5), "slow": (0.999, 0.05)}  # The mean decay, and the mean beta.


def main(device: str) -> None:
    torch.manual_seed(0)
    for label, (decay, beta) in GATES.items():
        q, k, v = torch.randn(3, 1, STEPS, HEADS, SIZE)
        g, b = 2 * torch.rand(2, 1, STEPS, HEADS) * torch.tensor([decay - 1, beta]).view(2, 1, 1, 1)
        exact = torch.zeros(1, HEADS, SIZE, SIZE, dtype=torch.float64)
        dw.reference.decode(q, k, v, g, b, exact)
        steps = list(zip(*(x.to(device).unbind(1) for x in (q, k, v, g, b)), strict=True))
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            errors = []
            for defers in (False, True):
                state = torch.zeros_like(exact, dtype=dtype, device=device)
                journal = dw.Journal(state, key_heads=HEADS)
                for step in steps:
                    dw.decode(*step, state, journal=journal if defers else None)
                journal.flush()
                errors.append(head_error(state.cpu(), exact))
            print(f"{label} gates, {dtype}: plain {errors[0]:.1e}, with a journal {errors[1]:.1e}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu")
