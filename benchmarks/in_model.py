"""The microseconds that a decode's core adds between the projections of Qwen3.5-4B, on a GPU, with an f32 state.

A layer is a norm, a projection, the core and a projection. A graph of them is timed as `deltawave bench --journal`
times its calls, and the time of a graph without cores is taken off. vLLM's kernels are timed if it is installed.
It checks no result; `deltawave bench --journal --conv --norm` checks the same arms.

Usage: python benchmarks/in_model.py [BATCH ...]
"""

import json
import sys
from contextlib import suppress
from dataclasses import replace

import torch

from deltawave.kernels.journal.family import JOURNAL
from deltawave.runtime.devices import open_device
from deltawave.tuning.peers import cycles, gpu
from deltawave.tuning.peers.common import Unavailable
from deltawave.tuning.shapes import layer
from deltawave.tuning.timing import race
from deltawave.tuning.workloads.base import Arm
from deltawave.tuning.workloads.cycles import Cycles

LAYERS, HIDDEN, KEY_HEADS, HEADS, DIM = 24, 2560, 16, 32, 128
WIDTHS = {"qkv": (2 * KEY_HEADS + HEADS) * DIM, "z": HEADS * DIM, "b": HEADS, "a": HEADS}


def cores(batch: int) -> dict[str, float]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    shape = replace(layer("gdn", KEY_HEADS, HEADS).with_request(conv=True, norm=True), batch=batch)
    work, hidden, projected = (
        Cycles(JOURNAL, shape, open_device("cuda")),
        random(batch, HIDDEN),
        random(batch, sum(WIDTHS.values())),
    )
    inward, outward = (random(LAYERS, n, m) / m**0.5 for n, m in ((projected.shape[1], HIDDEN), (HIDDEN, HEADS * DIM)))
    inputs = dict(zip(WIDTHS, projected.split(list(WIDTHS.values()), -1), strict=True))
    inputs["z"] = inputs["z"].unflatten(-1, (HEADS, DIM))
    work.sets = [x._replace(**inputs) for x in work.sets]

    ours = work.arms(None)
    arms = {"journal": ours["us"], "plain": ours["us_without_journal"]}
    for name, make in {"vLLM": gpu.vllm, "vLLM ReplaySSM": cycles.vllm_replay_ssm}.items():
        with suppress(Unavailable):
            arms[name] = make(work)

    def between_projections(core: Arm) -> Arm:
        def call(number: int) -> torch.Tensor:
            torch.mm(torch.rms_norm(hidden, [HIDDEN]), inward[number % LAYERS].T, out=projected)
            core.call(number)
            return work.out.flatten(1) @ outward[number % LAYERS].T

        return replace(core, call=call)

    arms["none"] = Arm(lambda number: None)
    times = race(work, {name: between_projections(arm) for name, arm in arms.items()}, rounds=15)
    rest = times.pop("none")
    return {"batch": batch, "projections": round(rest, 2)} | {name: round(us - rest, 2) for name, us in times.items()}


if __name__ == "__main__":
    with torch.no_grad():
        for batch in map(int, sys.argv[1:] or (1, 16, 128)):
            print(json.dumps(cores(batch)), flush=True)
