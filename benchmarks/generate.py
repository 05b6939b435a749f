"""Time `generate` with the static cache, torch.compile and CUDA graphs, patched and not. It prints JSON lines.

The weights are random, in bf16. The rate is that of the steps, host included; `start_s` is what comes before them.
Every other run of steps is `unguarded`: under `torch.compiler.set_stance(skip_guard_eval_unsafe=True)`.
All jobs compile at once, each in a process of its own, and then take turns. Together they need about 60 GB of a GPU.

`original` has FLA's recurrent kernel as a custom operator, so that its step is one graph too; `stock` has FLA as it
comes. Both take their prompt in PyTorch, which spares FLA's autotuning, so their `start_s` is no baseline.
`journal` is `patch(model, journal=True)`. On the CPU it only tries itself out, without Inductor.

Usage: python benchmarks/generate.py [--shapes 0.8B 4B] [--batches 1 64] [--arms original patched]
       python benchmarks/generate.py --device cpu --shapes tiny --batches 2
"""

import argparse
import contextlib
import inspect
import itertools
import json
import multiprocessing
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from shapes import QWEN3_5
from torch import Tensor

import deltawave as dw

PROMPT, SKIPPED, RUN, RUNS, FEW_STEPS, ROUNDS = 16, 4, 16, 6, 32, 3
"""The skipped steps are those in which a new cache's CUDA graph is recorded."""
SETTLING = 2
"""The steps of a run that go untimed, since the host may be ahead of the GPU."""
OURS = re.compile(r"(gdn|kda)_(decode|journal)")


class Job(NamedTuple):
    shape: str
    batch: int
    arm: str


def build(job: Job, device: str) -> Any:
    config = transformers.Qwen3_5TextConfig(**QWEN3_5[job.shape], tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            weight.detach().uniform_(-7, -2)  # Slow decays, so that a wrong state shows in the logits.
    if job.arm in ("patched", "journal"):
        return dw.patch(model, journal=job.arm == "journal")
    module = inspect.getmodule(model)
    module.torch_chunk_gated_delta_rule = inspect.unwrap(module.torch_chunk_gated_delta_rule)
    if job.arm == "original" and device != "cpu":
        module.torch_recurrent_gated_delta_rule = fla_as_operator()
    return model


def fla_as_operator() -> Callable[..., tuple[Tensor, Tensor]]:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    @torch.library.custom_op("benchmark::fla", mutates_args=())
    def operator(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return fused_recurrent_gated_delta_rule(q, k, v, g=g, beta=beta, **options)

    operator.register_fake(lambda q, k, v, g, beta, state: (v.new_empty(v.shape), state.new_empty(state.shape).float()))
    # FLA would copy strided inputs itself. Out here, the compiler fuses those copies away.
    return lambda q, k, v, g, beta, initial_state, **_: operator(
        *(x.contiguous() for x in (q, k, v, g, beta, initial_state))
    )


def stages(job: Job, device: str) -> Iterator[dict[str, Any]]:
    """Compile, time and profile."""
    began, model = time.perf_counter(), build(job, device)
    text = torch.randint(256, (job.batch, PROMPT + FEW_STEPS), generator=torch.Generator().manual_seed(1)).to(device)
    config = transformers.CompileConfig(**{"backend": "aot_eager", "mode": None} if device == "cpu" else {})
    config._compile_all_devices = True

    def generate(tokens: int, processor: Callable[[Tensor, Tensor], Tensor]) -> None:
        options = {"cache_implementation": "static", "compile_config": config, "logits_processor": [processor]}
        ids = text[:, :PROMPT]
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False, **options)

    def switch_profile(ids: Tensor, scores: Tensor) -> Tensor:
        if action := {SKIPPED: profile.start, SKIPPED + FEW_STEPS: profile.stop}.get(ids.shape[1] - PROMPT):
            scores[0, 0].item()
            action()
        return scores

    def times() -> list[float]:
        """The time until the first step, and then a step's mean in each run."""

        def processor(ids: Tensor, scores: Tensor) -> Tensor:
            if (step := ids.shape[1] - PROMPT - SKIPPED) >= 0:
                marks.append(time.perf_counter())
                if step % RUN == 0:
                    torch.compiler.set_stance(skip_guard_eval_unsafe=step // RUN % 2 == 1)
            return scores

        began, marks = time.perf_counter(), []
        generate(SKIPPED + RUNS * RUN + 1, processor)
        runs = itertools.pairwise(range(0, len(marks), RUN))
        return [marks[0] - began, *((marks[end] - marks[start + SETTLING]) / (RUN - SETTLING) for start, end in runs)]

    def follow_text(ids: Tensor, scores: Tensor) -> Tensor:
        """Greedy tokens would part in bf16, so every arm is given the same."""
        logits.append(scores[:, :256].clone())
        return torch.zeros_like(scores).scatter_(1, text[:, ids.shape[1], None], 1.0)

    logits: list[Tensor] = []
    times()  # The longest first, since the cache's length never shrinks.
    generate(FEW_STEPS, follow_text)
    yield {"ready_s": time.perf_counter() - began, **compilations(), "logits": torch.stack(logits).cpu().numpy()}

    rounds = np.array([times() for _ in range(ROUNDS)])
    result = {"start_s": float(np.median(rounds[:, 0]))}
    for prefix, steps in (("", rounds[:, 1::2]), ("unguarded_", rounds[:, 2::2])):
        result[f"{prefix}tokens_per_s"] = job.batch / float(np.median(steps))
        result[f"{prefix}step_ms"] = np.round(1e3 * steps, 2).flatten().tolist()
    yield result | compilations()

    if device != "cpu":
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        generate(SKIPPED + FEW_STEPS + 1, switch_profile)
        yield gpu_step(profile.events()) | {"reserved_gb": torch.cuda.max_memory_reserved() / 1e9}


def compilations() -> dict[str, int]:
    """So far. One graph means no recompilation."""
    counters = torch._dynamo.utils.counters
    return {
        "graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(counters["graph_break"].values()),
        "cuda_graph_skips": counters["inductor"]["cudagraph_skips"],
    }


def gpu_step(events: list[Any]) -> dict[str, Any]:
    kernels, us = [x for x in events if x.device_type == torch.autograd.DeviceType.CUDA], Counter()
    for kernel in kernels:
        us[kernel.name[:60]] += kernel.time_range.elapsed_us() / FEW_STEPS
    return {
        "gpu_step_ms": us.total() / 1e3,
        "deltawave_share": sum(x for name, x in us.items() if OURS.match(name)) / us.total(),
        "kernels_per_step": len(kernels) / FEW_STEPS,
        "cuda_graphs_per_step": sum("GraphLaunch" in x.name for x in events) / FEW_STEPS,
        "longest_us": {name: round(x) for name, x in us.most_common(5)},
    }


def work(job: Job, device: str, pipe: Connection) -> None:
    for result in stages(job, device):
        pipe.send(result)
        pipe.recv()


def show(job: Job, result: dict[str, Any]) -> None:
    rounded = {name: float(f"{x:.4g}") if isinstance(x, float) else x for name, x in result.items() if name != "logits"}
    print(json.dumps(job._asdict() | rounded), flush=True)


def against(base: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    """The difference is that of the worst step's logits."""
    got, want = (x["logits"].reshape(FEW_STEPS, -1) for x in (result, base))
    difference = float((np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max())
    speedups = {f"{x}speedup": result[f"{x}tokens_per_s"] / base[f"{x}tokens_per_s"] for x in ("", "unguarded_")}
    return speedups | {"difference": difference, "agrees": difference < 0.1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--shapes", nargs="+", default=["0.8B", "4B"], choices=QWEN3_5)
    parser.add_argument("--batches", nargs="+", default=[1, 64], type=int)
    arms = ["original", "patched", "journal", "stock"]
    parser.add_argument("--arms", nargs="+", default=arms[:2], choices=arms, help="the first is the baseline")
    parser.add_argument("--patience", default=600, type=float, help="seconds, after which a job not ready is dropped")
    args = parser.parse_args()
    jobs = list(itertools.starmap(Job, itertools.product(args.shapes, args.batches, args.arms)))
    jobs = [job for job in jobs if job.batch > 1 or job.arm != "journal"]  # One row never takes a journal.
    for name in ("TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(name, str(max(1, os.cpu_count() // len(jobs))))
    context, pipes, processes, results = multiprocessing.get_context("spawn"), {}, {}, {}
    for job in jobs:
        pipes[job], theirs = context.Pipe()
        processes[job] = context.Process(target=work, args=(job, args.device, theirs), name=str(job), daemon=True)
        processes[job].start()
        theirs.close()

    def receive(job: Job) -> None:
        with contextlib.suppress(EOFError, OSError):  # Its process has printed why.
            if pipes[job].poll(args.patience if job in results else 0):
                show(job, result := pipes[job].recv())
                results.setdefault(job, {}).update(result)
                return
        show(job, {"error": "it failed, or ran out of time"})
        processes[job].kill()
        del pipes[job]

    deadline = time.monotonic() + args.patience
    while waiting := [job for job in pipes if job not in results]:
        ready = wait([pipes[job] for job in waiting], max(0, deadline - time.monotonic()))
        for job in (job for job in waiting if not ready or pipes[job] in ready):
            receive(job)
    for stage in ("time", "profile")[: 1 + (args.device != "cpu")]:
        for job in list(pipes):
            with contextlib.suppress(OSError):
                pipes[job].send(stage)
            receive(job)
            if stage == "time" and job != (base := job._replace(arm=args.arms[0])) and {job, base} <= pipes.keys():
                show(job, against(results[base], results[job]))
    for process in processes.values():
        process.kill()
    raise SystemExit(int(len(pipes) < len(jobs)))


if __name__ == "__main__":
    main()
