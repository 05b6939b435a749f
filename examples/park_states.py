"""Park the states of idle sequences in MXFP8, give their slots away, and later resume in other slots.

A second pool, whose sequences are never parked, shows the error that this costs and how the layer forgets it.

Usage: python examples/park_states.py [DEVICE]
"""

import sys

import torch
from torch import Tensor

import deltawave as dw
from deltawave import mx

SEQUENCES, KEY_HEADS, HEADS, DIM = 2, 4, 8, 128
PROMPT, STEPS = 256, 256


def park(pool: Tensor, slots: Tensor) -> mx.Quantized:
    """Blocks run along DK. The bytes are the same on every device, so they can wait in the host's memory."""
    return mx.quantize(pool[slots], "e4m3").to("cpu")


def resume(parked: mx.Quantized, pool: Tensor, slots: Tensor) -> None:
    pool[slots] = mx.dequantize(parked.to(pool.device), pool.dtype)


def tokens(count: int, device: str) -> list[Tensor]:
    """q, k, v, a and b."""
    shapes = [(KEY_HEADS, DIM), (KEY_HEADS, DIM), (HEADS, DIM), (HEADS,), (HEADS,)]
    return [torch.randn(SEQUENCES, count, *shape).to(device) for shape in shapes]


def error(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm())


def main(device: str) -> dict[str, float]:
    torch.manual_seed(0)
    # Slow decays, as trained layers have: heads remember for about 5 to 700 tokens.
    gate = dw.Gate(torch.zeros(HEADS, device=device), torch.linspace(-7, -2, HEADS, device=device))
    pool = torch.zeros(2 * SEQUENCES, HEADS, DIM, DIM, device=device)
    first_slots, later_slots = torch.arange(2 * SEQUENCES, device=device).chunk(2)
    dw.decode(*tokens(PROMPT, device), pool, gate=gate, read_indices=first_slots)
    undisturbed = pool[first_slots]

    parked = park(pool, first_slots)
    pool.fill_(torch.nan)  # Other sequences have had the slots.
    resume(parked, pool, later_slots)

    figures = {"size": parked.nbytes / undisturbed.nbytes, "state": error(pool[later_slots], undisturbed)}
    inputs = tokens(STEPS, device)
    got = dw.decode(*inputs, pool, gate=gate, read_indices=later_slots)
    want = dw.decode(*inputs, undisturbed, gate=gate)
    figures |= {"first": error(got[:, 0], want[:, 0]), "last": error(got[:, -1], want[:, -1])}
    print(f"Parked {undisturbed.nbytes} bytes of f32 state in {parked.nbytes} ({figures['size']:.1%})")
    print(
        "Relative error: state {state:.1e}, next output {first:.1e}, {0} tokens on {last:.1e}".format(STEPS, **figures)
    )
    return figures


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu")
