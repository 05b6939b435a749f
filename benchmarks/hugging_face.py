"""Time a Hugging Face model with random weights, patched and not, eagerly. It prints a JSON line for each.

`layer` is one layer of Qwen3.5-4B, less its projections, and `train` is its forward and backward pass.
`model` is `generate` at Qwen3.5-0.8B's shape, and `assisted` is that with prompt lookup, on a GPU at 4B's too.
The original uses FLA on a GPU, if that is installed.

Usage: python benchmarks/hugging_face.py [DEVICE [layer|train|model|assisted ...]]
"""

import copy
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from shapes import QWEN3_5
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

import deltawave as dw

PROMPT, SHORT_PROMPT, NEW_TOKENS = 1024, 8, 16
DRAFTS, ACCEPTED, PASSES = 10, 7, 12


class Ready(nn.Module):
    """A projection that costs nothing after its first call at each shape."""

    def __init__(self, projection: nn.Module) -> None:
        super().__init__()
        self.projection, self.results = projection, {}

    def forward(self, x: Tensor) -> Tensor:
        if x.shape not in self.results:
            self.results[x.shape] = self.projection(x).detach().requires_grad_(torch.is_grad_enabled())
        return self.results[x.shape]


def race(device: str, arms: list[Callable[[], object]], calls: int, rounds: int) -> list[float]:
    """Each arm's median seconds for a call. They take turns."""
    times: list[list[float]] = [[] for _ in arms]
    for _ in range(rounds + 1):
        for arm, samples in zip(arms, times, strict=True):
            torch.zeros(1, device=device).item()
            start = time.perf_counter()
            for _ in range(calls):
                arm()
            torch.zeros(1, device=device).item()
            samples.append((time.perf_counter() - start) / calls)
    return [statistics.median(samples[1:]) for samples in times]


def layer_pair(dtype: torch.dtype, device: str) -> tuple[Qwen3_5TextConfig, list[nn.Module]]:
    config = Qwen3_5TextConfig(**QWEN3_5["4B"] | {"num_hidden_layers": 1}, layer_types=["linear_attention"])
    theirs = Qwen3_5GatedDeltaNet(config, layer_idx=0).to(device, dtype)
    theirs.dt_bias.uniform_(-7, -2)
    for name in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"):
        setattr(theirs, name, Ready(getattr(theirs, name)))
    theirs.out_proj = nn.Identity()
    return config, [dw.patch(copy.deepcopy(theirs)), theirs]


def time_layer(dtype: torch.dtype, device: str, rounds: int = 9) -> None:
    config, layers = layer_pair(dtype, device)
    for rows, tokens in ((1, 1), (16, 1), (1, PROMPT)):
        x = torch.randn(rows, tokens, config.hidden_size, device=device, dtype=dtype)
        arms = [lambda layer=layer, cache=DynamicCache(config=config), x=x: layer(x, cache) for layer in layers]  # noqa: B008
        if tokens == 1:  # The first token goes through the original's prefill.
            [arm() for arm in arms]
        got, want = (arm().float() for arm in arms)
        error = float((got - want).norm() / want.norm())
        assert error < 2e-2, f"the outputs differ by {error}"
        ours, original = race(device, arms, 3 if device == "cpu" and rows * tokens > 1 else 20, rounds)
        times = {"us": 1e6 * ours, "original_us": 1e6 * original, "speedup": original / ours, "difference": error}
        print(json.dumps({"part": "layer", "type": str(dtype), "rows": rows, "tokens": tokens} | times), flush=True)


def time_training(dtype: torch.dtype, device: str, rounds: int = 9) -> None:
    @torch.enable_grad()
    def step(layer: nn.Module) -> Tensor:
        out = layer(x)
        projected = [y for part in layer.children() if isinstance(part, Ready) for y in part.results.values()]
        weights = [layer.conv1d.weight, layer.A_log, layer.dt_bias, layer.norm.weight]
        return torch.autograd.grad(out, projected + weights, d_out)[0]

    config, layers = layer_pair(dtype, device)
    x, d_out = (
        torch.randn(1, PROMPT, n, device=device, dtype=dtype) for n in (config.hidden_size, layers[0].value_dim)
    )
    arms = [functools.partial(step, layer) for layer in layers]
    got, want = (arm().float() for arm in arms)
    error = float((got - want).norm() / want.norm())
    assert error < 2e-2, f"the gradients differ by {error}"
    ours, original = race(device, arms, 1, rounds)
    times = {"us": 1e6 * ours, "original_us": 1e6 * original, "speedup": original / ours, "difference": error}
    print(json.dumps({"part": "train", "type": str(dtype), "rows": 1, "tokens": PROMPT} | times), flush=True)


def linear_share(call: Callable[[], object]) -> float:
    """Of a call's time on the CPU, the share in linear layers, which no patch shortens."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
    return sum(x.cpu_time_total for x in profile.key_averages() if x.key == "aten::linear") / (1e6 * seconds)


def new_model(shape: str, dtype: torch.dtype, device: str) -> nn.Module:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(
            Qwen3_5TextConfig(**QWEN3_5[shape], tie_word_embeddings=True), dtype=dtype
        ).eval()


def time_model(dtype: torch.dtype, device: str, rounds: int = 3) -> None:
    theirs = new_model("0.8B", dtype, device)
    models = dw.patch(copy.deepcopy(theirs)), theirs
    for rows, tokens, new in ((1, SHORT_PROMPT, NEW_TOKENS), (16, SHORT_PROMPT, NEW_TOKENS), (1, PROMPT, 1)):
        ids = torch.randint(1000, (rows, tokens), device=device)
        options = {"input_ids": ids, "max_new_tokens": new, "min_new_tokens": new, "do_sample": False}
        arms = [functools.partial(model.generate, **options) for model in models]
        ours, original = (rows * (new if new > 1 else tokens) / seconds for seconds in race(device, arms, 1, rounds))
        rates = {"tokens_per_s": ours, "original_tokens_per_s": original, "speedup": ours / original}
        share = {"linear_share": linear_share(arms[0])} if device == "cpu" else {}
        sizes = {"type": str(dtype), "rows": rows, "prompt": tokens, "new_tokens": new}
        print(json.dumps({"part": "model"} | sizes | rates | share), flush=True)


def count_on(model: nn.Module, args: object, kwargs: dict[str, Any], out: Any) -> None:
    """A hook that makes each token's successor the next number, so that every arm accepts the same drafts."""
    out.logits.scatter_(2, kwargs["input_ids"][:, -out.logits.shape[1] :, None] + 1, 1e4)


def assisted_arms(shape: str, dtype: torch.dtype, device: str) -> dict[str, Callable[..., Any]]:
    """The prompt counts too, but repeats a number after each `ACCEPTED` that follow a match."""
    theirs, period = new_model(shape, dtype, device), ACCEPTED + 1
    for name, weight in theirs.named_parameters():
        if name.endswith("dt_bias"):
            weight.uniform_(-7, -2)  # Slow decays, so that a wrong state shows in the logits.
    theirs.register_forward_hook(count_on, with_kwargs=True)
    twins = (copy.deepcopy(theirs, {id(x): x for x in theirs.parameters()}) for _ in range(2))
    models = {"original": theirs, "patched": dw.patch(next(twins))}
    if device == "cpu":  # A GPU's drafts take no journal.
        models["journal"] = dw.patch(next(twins), journal=True)
    prompt = [i * period + j for i in range(PASSES + 1) for j in range(period + 1)] + [0, 1]
    options = {"max_new_tokens": PASSES * period, "prompt_lookup_num_tokens": DRAFTS, "do_sample": False}
    ids = torch.tensor([prompt], device=device)
    return {name: functools.partial(model.generate, ids, **options) for name, model in models.items()}


def time_assisted(dtype: torch.dtype, device: str) -> None:
    for shape in ("0.8B",) if device == "cpu" else ("0.8B", "4B"):
        arms = assisted_arms(shape, dtype, device)
        results = (arm(return_dict_in_generate=True, output_logits=True) for arm in arms.values())
        want, *others = (torch.cat(x.logits)[:, -128:] for x in results)  # The hook leaves those.
        errors = [0.0, *(float((got - want).norm() / want.norm()) for got in others)]
        times = race(device, list(arms.values()), 1, 3 if device == "cpu" else 5)
        for name, seconds, error in zip(arms, times, errors, strict=True):
            rates = {"tokens_per_s": len(want) / seconds, "speedup": times[0] / seconds}
            rates |= {"difference": error, "agrees": error < 0.1}
            print(json.dumps({"part": "assisted", "type": str(dtype), "shape": shape, "arm": name} | rates), flush=True)


@torch.no_grad()
def main() -> None:
    device, *parts = sys.argv[1:] or ["cuda" if torch.cuda.is_available() else "cpu"]
    torch.manual_seed(0)
    timers = {"layer": time_layer, "train": time_training, "model": time_model, "assisted": time_assisted}
    for part in parts or timers:
        for dtype in (torch.bfloat16, torch.float32) if device == "cpu" else (torch.bfloat16,):
            timers[part](dtype, device)


if __name__ == "__main__":
    main()
