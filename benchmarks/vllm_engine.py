"""Time vLLM with its own layer and with deltawave's, on models with random weights. It prints a JSON line for each.

A case's engines start together, each in a process of its own, and are then timed in turn. The times are medians, of
steps in which the whole batch decodes, or verifies its n-gram drafts. The default cases need 60 GiB on the GPU.

Usage: python benchmarks/vllm_engine.py [f32] [bf16] [drafts] [kimi] > results.jsonl
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import transformers
from vllm_models import DEVICE, apart, check_layer, choose_engine, model_config, new_process, save_model


class Case(NamedTuple):
    family: str
    state: str
    drafts: int
    batches: tuple[int, ...]
    engines: tuple[str, ...]
    cache_gib: int


ENGINES = "stock", "replayssm", "deltawave"
CASES = {
    "f32": Case("qwen", "float32", 0, (1, 16, 128), ENGINES, 12),
    "bf16": Case("qwen", "bfloat16", 0, (1, 16, 128), ENGINES, 8),
    "drafts": Case("qwen", "float32", 3, (1, 16, 64), ("stock", "deltawave"), 16),
    "kimi": Case("kimi", "float32", 0, (1, 16, 128), ("stock", "deltawave"), 12),
}
PROMPT, CONTEXT = 16, 512
ACCEPTANCE = [0.85, 0.7, 0.5]
"""Of each draft. A random model would reject them all, which would spare the journal most of its folds."""

Answers = tuple[list[list[int]], list[list[float]]]


def wall_time(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def gpu_time(work: Callable[[], object]) -> float:
    """The union of the kernels' intervals."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    total = reached = 0
    kernels = (x for x in profile.profiler.kineto_results.events() if x.device_type() == torch.autograd.DeviceType.CUDA)
    for start, end in sorted((x.start_ns(), x.end_ns()) for x in kernels):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total / 1e9


# The profiler goes last, since it leaves a process's launches slower.
CLOCKS = {"wall_ms": wall_time} | ({"gpu_ms": gpu_time} if DEVICE == "cuda" else {})


class Engine:
    """Each process has one."""

    running: "Engine"

    def __init__(self, engine: str, folder: str, case: Case, steps: int, more: dict[str, Any]) -> None:
        choose_engine(engine)
        from vllm import LLM

        options = {"max_model_len": CONTEXT, "max_num_seqs": max(case.batches), "mamba_ssm_cache_dtype": case.state}
        options |= {"skip_tokenizer_init": True, "use_replayssm": engine == "replayssm", "enable_prefix_caching": False}
        options |= {"kv_cache_memory_bytes": case.cache_gib << 30, "gpu_memory_utilization": 0.1}
        options["compilation_config"] = {"cudagraph_capture_sizes": [x * (1 + case.drafts) for x in case.batches]}
        if case.drafts:
            chance = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": ACCEPTANCE}
            options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": case.drafts} | chance
        self.llm, self.steps = LLM(folder, **options | more), steps
        self.config = self.llm.llm_engine.vllm_config
        check_layer(engine, self.config)

    def requests_that_fit(self) -> float:
        return round(self.config.cache_config.kv_cache_max_concurrency, 1)

    def answers(self, batch: int) -> Answers:
        """Each row's tokens, and the log probabilities of the new ones."""
        outputs = self.llm.generate(self._prompts(batch), self._sampling(self.steps, logprobs=0), use_tqdm=False)
        new = [x.outputs[0] for x in outputs]
        tokens = [[*x.prompt_token_ids, *y.token_ids] for x, y in zip(outputs, new, strict=True)]
        return tokens, [[scores[t].logprob for t, scores in zip(y.token_ids, y.logprobs, strict=True)] for y in new]

    def step_ms(self, clock: str, batch: int) -> float:
        core, sampling = self.llm.llm_engine, self._sampling(CONTEXT - PROMPT)
        names = [core.add_request(str(i), x, sampling) for i, x in enumerate(self._prompts(batch))]
        while len(outputs := core.step()) < batch:
            if any(output.finished for output in outputs):
                raise RuntimeError(f"{batch} requests do not fit in the cache at once")

        def run(steps: int) -> None:
            if any(len(core.step()) < batch for _ in range(steps)):
                raise RuntimeError(f"a step left out some of its {batch} requests")
            torch.get_device_module(DEVICE).synchronize()

        run(2)
        seconds = CLOCKS[clock](lambda: run(self.steps))
        core.abort_request(names, internal=True)
        return seconds / self.steps * 1e3

    def _prompts(self, batch: int) -> list[dict[str, list[int]]]:
        tokens = torch.randint(
            self.config.model_config.get_vocab_size(), (batch, PROMPT), generator=torch.manual_seed(0)
        )
        return [{"prompt_token_ids": row} for row in tokens.tolist()]

    @staticmethod
    def _sampling(count: int, **more: Any) -> Any:
        from vllm import SamplingParams

        return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, **more)


def start(*args: Any) -> None:
    Engine.running = Engine(*args)


def ask(method: str, *args: object) -> Any:
    return getattr(Engine.running, method)(*args)


def race(name: str, folder: str, args: argparse.Namespace) -> list[tuple[dict[str, Any], Answers]]:
    case = CASES[name]._replace(batches=args.batches or CASES[name].batches)
    with ExitStack() as stack:
        processes = {engine: stack.enter_context(new_process()) for engine in case.engines if engine in args.engines}

        def all_at_once(task: Callable[[str], tuple[Any, ...]]) -> list[Any]:
            return [x.result() for x in [process.submit(*task(engine)) for engine, process in processes.items()]]

        all_at_once(lambda engine: (start, engine, folder, case, args.steps, args.options))
        answers = all_at_once(lambda _: (ask, "answers", min(64, max(case.batches))))
        times = defaultdict(list)
        for clock, batch, _, engine in itertools.product(CLOCKS, case.batches, range(args.rounds), processes):
            times[engine, clock, batch].append(processes[engine].submit(ask, "step_ms", clock, batch).result())
        results = [
            {"case": name, "engine": engine, "requests_that_fit": count}
            | {x: {n: round(statistics.median(times[engine, x, n]), 3) for n in case.batches} for x in CLOCKS}
            for engine, count in zip(processes, all_at_once(lambda _: (ask, "requests_that_fit")), strict=True)
        ]
        print("timed", *results, sep="\n", file=sys.stderr)
    return list(zip(results, answers, strict=True))


@torch.no_grad()
def mean_errors(folder: str, answers: list[Answers]) -> list[float]:
    """Of each engine's log probabilities of its own tokens, against transformers in f32."""
    torch.backends.cudnn.allow_tf32 = False
    model, errors = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE).float(), []
    for tokens, theirs in ([torch.tensor(x, device=DEVICE) for x in pair] for pair in answers):
        logits = torch.cat([model(rows, use_cache=False).logits[:, PROMPT - 1 : -1] for rows in tokens.split(16)])
        right = logits.log_softmax(-1).gather(-1, tokens[:, PROMPT:, None])[..., 0]
        errors.append((right - theirs).abs().mean().item())
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="of those that a case has")
    parser.add_argument("--batches", nargs="+", type=int)
    parser.add_argument("--steps", type=int, choices=range(1, 97), default=64, metavar="1..96")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="take a tiny model, to try the set-up")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    for family, names in itertools.groupby(args.cases, lambda name: CASES[name].family):
        with tempfile.TemporaryDirectory() as folder:
            apart(save_model, model_config(family, args.tiny), folder)
            results, answers = zip(*(pair for name in names for pair in race(name, folder, args)), strict=True)
            for result, error in zip(results, apart(mean_errors, folder, answers), strict=True):
                print(json.dumps(result | {"log_probability_error": round(error, 5)}), flush=True)


if __name__ == "__main__":
    main()
