"""The microseconds for which an eager call keeps a GPU's host busy, at a size that it has seen and at a new one."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import deltawave as dw

SIZES = range(2, 130)
KEY_HEADS, HEADS, DIM = 16, 32, 128


def calls(fused: bool, is_prompt: bool) -> list[dict[str, Any]]:
    """One for each size: so many rows of one token, or one row of so many tokens."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    most, channels = SIZES[-1], (2 * KEY_HEADS + HEADS) * DIM
    state, conv = random(most, HEADS, DIM, DIM).float(), dw.Conv(random(most, 3, channels).mT, random(channels, 4))
    layer = {"state": state, "gate": dw.Gate(random(HEADS), random(HEADS)), "conv": conv if fused else None}
    weight, each = random(DIM), []
    for size in SIZES:
        q, k, v = random(size, channels // DIM, DIM).split([KEY_HEADS, KEY_HEADS, HEADS], dim=1)
        call = layer | {"q": q, "k": k, "v": v, "a": random(size, HEADS), "b": random(size, HEADS)}
        call |= {"norm": dw.Norm(random(size, HEADS, DIM), weight)} if fused else {}
        call |= {"cu_seqlens": torch.tensor([0, size], device="cuda")} if is_prompt else {}
        each.append(call | {"read_indices": torch.arange(1 if is_prompt else size, device="cuda")})
    return each


def median_time(operation: Callable[..., torch.Tensor], each: Sequence[dict[str, Any]]) -> float:
    times = []
    for call in each:
        start = time.perf_counter()
        operation(**call)
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return 1e6 * statistics.median(times)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU, and PyTorch sees none")
    print(f"{'':28}{'seen':>8}{'new':>8}")
    for operation in (dw.decode, dw.prefill):
        for fused in (False, True):
            *others, largest = calls(fused, operation is dw.prefill)
            median_time(operation, [largest] * 100)
            new = median_time(operation, others)
            seen = statistics.median(median_time(operation, others) for _ in range(9))
            print(f"{operation.__name__ + ' with conv and norm' * fused:28}{seen:8.1f}{new:8.1f}")


if __name__ == "__main__":
    main()
