"""Time one prompt to its first token in vLLM, with its own layer and with deltawave's. It prints a JSON line for each.

The model has Qwen3.5-4B's shape and random weights. The engines start together, each in a process of its own, and are
then timed in turn. A prompt is one step, and the times are medians. It needs 25 GiB on the GPU.

Usage: python benchmarks/vllm_first_token.py [--prompts 512 8192] > results.jsonl
"""

import argparse
import importlib
import itertools
import json
import statistics
import tempfile
from collections import defaultdict
from concurrent.futures import Executor
from contextlib import ExitStack
from typing import Any

import torch
from vllm_engine import CLOCKS, Case, Engine, ask
from vllm_models import apart, choose_engine, model_config, new_process, save_model

CASE = Case("qwen", "float32", 0, (16,), ("stock", "deltawave"), 2)
LONGEST_GRAPH = 512
"""In tokens, as in vLLM's defaults. Only the sizes that are timed are captured."""


class Reader(Engine):
    def likeliest(self, length: int) -> dict[int, float]:
        """First tokens, with their log probabilities."""
        (output,) = self.llm.generate(self._prompt(length), self._sampling(1, logprobs=20), use_tqdm=False)
        return {token: x.logprob for token, x in output.outputs[0].logprobs[0].items()}

    def first_token_ms(self, clock: str, length: int) -> float:
        prompt, sampling = self._prompt(length), self._sampling(1)
        return CLOCKS[clock](lambda: self.llm.generate(prompt, sampling, use_tqdm=False)) * 1e3

    def _prompt(self, length: int) -> dict[str, list[int]]:
        tokens = torch.randint(self.config.model_config.get_vocab_size(), (length,), generator=torch.manual_seed(0))
        return {"prompt_token_ids": tokens.tolist()}


def import_vllm(engine: str) -> None:
    choose_engine(engine)
    importlib.import_module("vllm.entrypoints.llm")


def start(engine: str, folder: str, args: argparse.Namespace) -> None:
    room, graphs = max(args.prompts) + 16, sorted({1, *(x for x in args.prompts if x <= LONGEST_GRAPH)})
    options = {"max_model_len": room, "max_num_batched_tokens": room}
    options["compilation_config"] = {"cudagraph_capture_sizes": graphs}
    Engine.running = Reader(engine, folder, CASE, 1, options | args.options)


def race(processes: dict[str, Executor], args: argparse.Namespace) -> dict[tuple[str, str, int], float]:
    times = defaultdict(list)
    for clock, length, _, engine in itertools.product(CLOCKS, args.prompts, range(args.rounds), processes):
        times[engine, clock, length].append(processes[engine].submit(ask, "first_token_ms", clock, length).result())
    return {key: round(statistics.median(each), 3) for key, each in times.items()}


def difference(stock: dict[int, float], ours: dict[int, float]) -> float:
    """The mean, over the tokens that both engines list."""
    if not (shared := stock.keys() & ours.keys()):
        raise RuntimeError("the engines have none of their likeliest first tokens in common")
    return round(statistics.mean(abs(stock[token] - ours[token]) for token in shared), 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompts", nargs="+", type=int, default=[512, 8192], help="their lengths")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="take a tiny model, to try the set-up")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    args = parser.parse_args()
    if min(*args.prompts, args.rounds) < 1:
        parser.error("--prompts and --rounds need to be positive")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        processes = {engine: stack.enter_context(new_process()) for engine in CASE.engines}

        def all_at_once(*task: Any) -> list[Any]:
            return [x.result() for x in [process.submit(*task) for process in processes.values()]]

        imports = [process.submit(import_vllm, engine) for engine, process in processes.items()]
        apart(save_model, model_config(CASE.family, args.tiny), folder)
        for step in imports + [process.submit(start, engine, folder, args) for engine, process in processes.items()]:
            step.result()
        differences = {length: difference(*all_at_once(ask, "likeliest", length)) for length in args.prompts}
        times = race(processes, args)
        for engine in CASE.engines:
            result = {"engine": engine} | {x: {n: times[engine, x, n] for n in args.prompts} for x in CLOCKS}
            result |= {} if engine == "stock" else {"log_probability_difference": differences}
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
