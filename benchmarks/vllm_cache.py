"""Count the requests that fit in vLLM's cache, with its own layer and with deltawave's. It prints a JSON line for each.

The model has Qwen3.5-4B's layers and heads, which alone size the cache, and next to no weights. No step is run.
For each context, `reserved` is vLLM's maximum concurrency, which counts the most blocks that a request could hold.
`scheduled` goes by the blocks that its scheduler gives to a prompt of that length.

Usage: python benchmarks/vllm_cache.py [--drafts 3] [--contexts 512 1024] [--no-prefix-caching]
"""

import argparse
import json
import tempfile

import transformers
from vllm_models import QWEN, apart, check_layer, choose_engine


def save_config(folder):
    sizes = QWEN | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    config = transformers.Qwen3_5TextConfig(**sizes, architectures=["Qwen3_5ForCausalLM"], dtype="bfloat16")
    config.save_pretrained(folder)


def count(engine, folder, args):
    choose_engine(engine)
    from vllm import LLM, SamplingParams
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    longest = max(args.contexts)
    options = {"max_model_len": longest, "max_num_batched_tokens": longest, "max_num_seqs": 8, "enforce_eager": True}
    options |= {"kv_cache_memory_bytes": int(args.gib * 2**30), "enable_prefix_caching": args.prefix_caching}
    options |= {"load_format": "dummy", "skip_tokenizer_init": True, "mamba_ssm_cache_dtype": args.state}
    if args.drafts:
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": args.drafts}
    core = LLM(folder, **options | args.options).llm_engine
    config, scheduler = core.vllm_config, core.engine_core.engine_core.scheduler
    check_layer(engine, config)

    def scheduled(token, context):
        before, prompt = scheduler.kv_cache_manager.usage, {"prompt_token_ids": [token] * (context - 1)}
        core.add_request(str(token), prompt, SamplingParams(max_tokens=1, detokenize=False))
        while scheduler.schedule().total_num_scheduled_tokens:
            pass
        return round(1 / (scheduler.kv_cache_manager.usage - before), 1)

    def reserved(context):
        config.model_config.max_model_len = context
        return round(get_max_concurrency_for_kv_cache_config(config, scheduler.kv_cache_config), 1)

    return {
        "engine": engine,
        "block": config.cache_config.block_size,
        "scheduled": {context: scheduled(token, context) for token, context in enumerate(args.contexts)},
        "reserved": {context: reserved(context) for context in args.contexts},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--state", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--drafts", type=int, choices=range(8), default=3)
    parser.add_argument("--contexts", nargs="+", type=int, default=[512, 1024, 4096])
    parser.add_argument("--prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--gib", type=float, default=4, help="the cache's size")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_config(folder)
        for engine in "stock", "deltawave":
            print(json.dumps(apart(count, engine, folder, args)), flush=True)


if __name__ == "__main__":
    main()
