"""What vLLM's benchmarks share: models with random weights, and processes that run its layer or deltawave's."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from shapes import QWEN3_5

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QWEN = QWEN3_5["4B"] | {"vocab_size": 32768}
"""Qwen3.5-4B, with a smaller vocabulary."""
KIMI = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 20, "vocab_size": 32768}
"""Kimi-Linear's KDA layers alone, each with a dense MLP as wide as its active experts."""
TINY = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 64}


def model_config(family: str, is_tiny: bool) -> transformers.PreTrainedConfig:
    if family == "qwen":
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "linear_num_key_heads": 1}
        return transformers.Qwen3_5TextConfig(**TINY | heads | {"linear_num_value_heads": 2} if is_tiny else QWEN)
    sizes = TINY if is_tiny else KIMI
    layers = list(range(1, sizes["num_hidden_layers"] + 1))
    kda = {"num_heads": 2 if is_tiny else 32, "head_dim": 128, "short_conv_kernel_size": 4}
    return transformers.KimiLinearConfig(
        **sizes | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
        first_k_dense_replace=len(layers),
        linear_attn_config=kda | {"kda_layers": layers, "full_attn_layers": []},
    )


def save_model(config: transformers.PreTrainedConfig, folder: str) -> None:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-5, -1)  # A slow decay, so that a wrong state shows.
    model.save_pretrained(folder)
    if config.model_type == "kimi_linear":  # transformers saves a dense MLP under the experts' name.
        path = Path(folder, "model.safetensors")
        save_file({name.replace("block_sparse_moe", "mlp"): x for name, x in load_file(path).items()}, path)


def choose_engine(engine: str) -> None:
    """Before vLLM is imported. It is to run in this process, and leave the standard output to the results."""
    os.environ |= {"DELTAWAVE_PLUGINS": str(int(engine == "deltawave")), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"


def check_layer(engine: str, config: Any) -> None:
    is_ours = any("deltawave" in type(x).__module__ for x in config.compilation_config.static_forward_context.values())
    if is_ours != (engine == "deltawave"):
        raise RuntimeError("deltawave's layer is not in place; the log says why")


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def apart(function: Callable[..., Any], *args: object) -> Any:
    """In a process of its own, which gives the GPU's memory back."""
    with new_process() as process:
        return process.submit(function, *args).result()
