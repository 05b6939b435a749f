"""Time a layer's first call, which compiles its kernels: each in a new process, with empty caches.

Usage: python benchmarks/first_call.py [DEVICE [decode|prefill|train [HV]]]
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

import deltawave as dw

LAYERS = [(kind, mode) for mode in ("plain", "fused") for kind in ("gdn", "kda")]
PROMPT_TOKENS = 64


def first_call(device: str, operation: str, heads: int, kind: str, mode: str) -> float:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    key_heads, decays = (heads, (heads, 128)) if kind == "kda" else (heads // 2, (heads,))
    leading, channels = (1, PROMPT_TOKENS) if operation != "decode" else (1,), (2 * key_heads + heads) * 128
    q, k, v, z = (random(*leading, count, 128) for count in (key_heads, key_heads, heads, heads))
    a, b, state = random(*leading, *decays), random(*leading, heads), random(4, heads, 128, 128)
    rate, bias, gain = random(heads), random(*decays), random(128)
    taps, weight = random(4, channels, 3), random(channels, 4)
    slots = torch.ones(1, dtype=torch.int32, device=device)
    d_out = random(*v.shape)
    for x in (q, k, v, z, a, b, rate, bias, gain, weight):
        x.requires_grad_(operation == "train")
    slots.cpu()
    start = time.perf_counter()
    parts = {"gate": dw.Gate(rate, bias)}
    if mode == "fused":
        parts |= {"conv": dw.Conv(None if operation == "train" else taps, weight), "norm": dw.Norm(z, gain)}
    if operation == "train":
        dw.gated_delta_rule(q, k, v, a, b, **parts)[0].backward(d_out)
        slots.cpu()
    else:
        getattr(dw, operation)(q, k, v, a, b, state, read_indices=slots, **parts).cpu()
    return time.perf_counter() - start


def main() -> None:
    defaults = ["cuda" if torch.cuda.is_available() else "cpu", "decode", "32"]
    device, operation, heads, *chosen = sys.argv[1:] + defaults[len(sys.argv) - 1 :]
    if chosen:
        print(f"{first_call(device, operation, int(heads), *chosen):.2f} s")
        return
    for layer in LAYERS:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"DELTAWAVE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            print(device, operation, *layer, end=": ", flush=True)
            subprocess.run([sys.executable, __file__, device, operation, heads, *layer], env=environment, check=True)


if __name__ == "__main__":
    main()
