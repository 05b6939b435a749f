"""Who the peers are, by workload and by vendor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from deltawave.compiler.targets import Target
from deltawave.tuning.peers import aiter, cpu, cycles, gpu, prompts, recurrences, training
from deltawave.tuning.peers.chains import chain
from deltawave.tuning.shapes import Shape
from deltawave.tuning.workloads.base import Arm

Peers: TypeAlias = Mapping[str, Callable[[Any], Arm]]

_FLA_TRAINING: dict[str, Callable[[Any], Arm]] = {
    "FLA": training.fla,
    "FLA no recompute": training.fla_without_recompute,
}
PEERS: dict[tuple[str, str], Peers] = {
    ("steps", "nvidia"): {"vLLM": gpu.vllm, "SGLang": gpu.sglang, "FlashInfer": gpu.flashinfer, "FLA": gpu.fla},
    ("steps", "amd"): {
        "AITER Triton": aiter.triton,
        "AITER FlyDSL": aiter.flydsl,
        "AITER Gluon": aiter.gluon,
        "AITER fused": aiter.fused,
    },
    ("steps", "cpu"): {"llama.cpp": cpu.llama_cpp, "transformers": cpu.transformers},
    ("prompts", "nvidia"): {
        "FLA": chain(recurrences.fla),
        "FlashInfer": chain(recurrences.flashinfer),
        "FlashInfer unsplit": chain(recurrences.flashinfer_unsplit),
        "FlashQLA": chain(recurrences.flash_qla),
        "cuDNN": chain(recurrences.cudnn),
        "FlashKDA": chain(recurrences.flash_kda),
    },
    ("prompts", "amd"): {"FLA": chain(recurrences.fla)},
    ("prompts", "cpu"): {"llama.cpp": prompts.llama_cpp, "transformers": prompts.transformers},
    ("training", "nvidia"): _FLA_TRAINING | {"FlashQLA": training.flash_qla, "cuDNN": training.cudnn},
    ("training", "amd"): _FLA_TRAINING,
    ("training", "cpu"): {"transformers": training.transformers},
}


def peers_of(workload: str, shape: Shape, target: Target) -> Peers:
    if (workload, target.family) != ("cycles", "nvidia"):
        return PEERS.get((workload, target.family), {})
    if shape.tokens > 1:
        return {"vLLM verify": cycles.vllm_verify}
    return {**PEERS["steps", "nvidia"], "ReplaySSM": cycles.sglang_replay_ssm, "vLLM ReplaySSM": cycles.vllm_replay_ssm}
