"""Time a layer's first `decode`, which compiles its kernels: each in a new process, with empty caches.

Usage: python benchmarks/first_call.py [DEVICE]
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

import deltawave as dw

LAYERS = [(kind, mode) for mode in ("plain", "fused") for kind in ("gdn", "kda")]


def first_call(device: str, kind: str, mode: str) -> float:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    key_heads, decays = (32, (32, 128)) if kind == "kda" else (16, (32,))
    q, k, v, channels = (
        random(1, key_heads, 128),
        random(1, key_heads, 128),
        random(1, 32, 128),
        (2 * key_heads + 32) * 128,
    )
    a, b, state, rate, bias = random(1, *decays), random(1, 32), random(4, 32, 128, 128), random(32), random(*decays)
    taps, weight, z, gain = random(4, channels, 3), random(channels, 4), random(1, 32, 128), random(128)
    slots = torch.ones(1, dtype=torch.int32, device=device)
    slots.cpu()
    start = time.perf_counter()
    fused = {"conv": dw.Conv(taps, weight), "norm": dw.Norm(z, gain)} if mode == "fused" else {}
    dw.decode(q, k, v, a, b, state, gate=dw.Gate(rate, bias), read_indices=slots, **fused).cpu()
    return time.perf_counter() - start


def main() -> None:
    device = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"
    if len(sys.argv) == 4:
        print(f"{first_call(*sys.argv[1:]):.2f} s")
        return
    for layer in LAYERS:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"DELTAWAVE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            print(device, *layer, end=": ", flush=True)
            subprocess.run([sys.executable, __file__, device, *layer], env=environment, check=True)


if __name__ == "__main__":
    main()
