"""A small model of each family that `patch` supports, with random weights, saved and loaded as a user's is."""

import tempfile
from unittest import mock

import pytest
import torch

from deltawave.integrations.transformers import cache

transformers = pytest.importorskip("transformers")

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.2,
}
_GDN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_KIMI = {
    **{"linear_num_heads": 2, "linear_head_dim": 16, "kv_lora_rank": 16, "mlp_layer_types": ["dense"] * 3},
    **{"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8},
}
_QWEN4 = {
    **{"head_dim": 16, "hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 2, "indexer_kv_heads": 1},
    **{"indexer_head_dim": 16, "indexer_budget": 128, "indexer_compress_ratio": 4},
}
_NGRAMS = {
    **{"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 2},
    "eos_token_id": 0,
}
_GLM = {"q_lora_rank": 16, "qk_rope_head_dim": 0, "hc_mult": 2, "hc_sinkhorn_iters": 2, "index_n_heads": 2}
_GLM |= {"index_head_dim": 16, "index_topk": 128, "index_kpool": 4}
_BAILING = {name: x for name, x in _KIMI.items() if not name.startswith("linear")} | {"head_dim": 16}
_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 32}
_VISION |= {"projection_intermediate_size": 16, "patch_size": 2}
_EVERY_FAMILY = {
    "qwen3_5": ("Qwen3_5TextConfig", _GDN | {"head_dim": 32}),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", _GDN | _EXPERTS | {"head_dim": 32}),
    "qwen3_next": ("Qwen3NextConfig", _GDN | _EXPERTS | {"head_dim": 32}),
    "kimi_linear": ("KimiLinearConfig", _KIMI),
    "olmo_hybrid": ("OlmoHybridConfig", _GDN | {"linear_allow_neg_eigval": True}),
    "qwen4": ("Qwen4TextConfig", _GDN | _QWEN4 | {"output_gate_type": "sigmoid"}),
    "qwen4_moe": ("Qwen4MoeTextConfig", _GDN | _EXPERTS | _QWEN4 | _NGRAMS),
    "qwen4_exp": ("Qwen4ExpTextConfig", _GDN | _EXPERTS | _QWEN4 | _NGRAMS),
    "lara_mini": ("LaraMiniConfig", _GDN | _EXPERTS | {"head_dim": 32}),
    "glm5_next": ("Glm5NextTextConfig", _KIMI | _GLM),
    "bailing_hybrid": ("BailingHybridConfig", _BAILING),
}
FAMILIES = {name: row for name, row in _EVERY_FAMILY.items() if hasattr(transformers, row[0])}
"""Those of the installed transformers."""
DISTINCT = [name for name in FAMILIES if not name.startswith(("qwen4", "lara"))]
"""For the costly tests: without the later families whose layer has Qwen3.5's code."""
VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))


@torch.no_grad()
def small_model(family, device="cpu", seed=0, dtype=torch.float32, **changes):
    if family not in FAMILIES:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    name, sizes = FAMILIES[family]
    config, auto = getattr(transformers, name)(**_COMMON | sizes | changes), transformers.AutoModelForCausalLM
    if family == "glm5_next":  # It has no class for text alone.
        config = transformers.Glm5NextConfig(text_config=config, vision_config=_VISION)
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(seed)
    model = auto.from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            weight.uniform_(-6, -2)  # Slow decays, as trained layers have, so that the state matters.
        elif name.endswith(("linear_attn.norm.weight", "o_norm.weight")):
            weight.uniform_(0.5, 1.5)
        elif name.endswith("ple.conv1d.weight"):  # It starts as zeros.
            weight.normal_(0, 0.5)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        offline = {} if device == "cpu" else {"use_kernels": False}  # On a GPU, `train()` would download kernels.
        return auto.from_pretrained(folder, dtype=dtype, **offline).to(device)


def linear_layers(model):
    return [x for x in model.modules() if hasattr(x, "conv1d") and hasattr(x, "activation")]


def close(got, want, tolerance=1e-4):
    assert (got.double() - want).norm() <= tolerance * want.norm()


def launches(work):
    """The result of `work()`, and how many times it called decode or prefill."""
    with (
        mock.patch.object(cache, "decode", wraps=cache.decode) as decode,
        mock.patch.object(cache, "prefill", wraps=cache.prefill) as prefill,
    ):
        return work(), decode.call_count + prefill.call_count


def prompts(device="cpu", rows=3, tokens=20):
    """Left-padded."""
    ids = torch.randint(2, 64, (rows, tokens), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(tokens) >= 7 * torch.arange(rows)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}
