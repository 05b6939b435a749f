"""The microseconds for which an eager call keeps a GPU's host busy, at a size that it has seen and at a new one.

Without a GPU it times only a training step, of so small a layer that its kernels take next to nothing.
"""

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


def training_step(fused: bool, device: str) -> Callable[[], object]:
    shapes = [(1, 1, 2, 16)] * 5 + [(1, 1, 2)] * 2 + [(2,), (2,), (16,), (3 * 2 * 16, 4)]
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True) for shape in shapes]
    d_out, q, k, v, z, a, b, rate, bias, gain, weight = inputs
    parts: dict[str, Any] = {"conv": dw.Conv(None, weight), "norm": dw.Norm(z, gain)} if fused else {}

    def step() -> object:
        out, _ = dw.gated_delta_rule(q, k, v, a, b, gate=dw.Gate(rate, bias), **parts)
        return torch.autograd.grad(out, inputs, d_out, allow_unused=True)

    return step


def median_time(operation: Callable[..., object], each: Sequence[dict[str, Any]]) -> float:
    times = []
    for call in each:
        start = time.perf_counter()
        operation(**call)
        times.append(time.perf_counter() - start)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return 1e6 * statistics.median(times)


def main() -> None:
    has_gpu = torch.cuda.is_available()
    torch.set_num_threads(1)
    print(f"{'':28}{'seen':>8}{'new':>8}")
    for fused in (False, True):
        seen = median_time(training_step(fused, "cuda" if has_gpu else "cpu"), [{}] * 1000)
        print(f"{'training' + ' with conv and norm' * fused:28}{seen:8.1f}")
    for operation in (dw.decode, dw.prefill) if has_gpu else ():
        for fused in (False, True):
            *others, largest = calls(fused, operation is dw.prefill)
            median_time(operation, [largest] * 100)
            new = median_time(operation, others)
            seen = statistics.median(median_time(operation, others) for _ in range(9))
            print(f"{operation.__name__ + ' with conv and norm' * fused:28}{seen:8.1f}{new:8.1f}")


if __name__ == "__main__":
    main()
