"""The prefill of llama.cpp and transformers on the CPU. Neither takes rows of several lengths."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from deltawave.tuning.peers import ggml
from deltawave.tuning.peers.common import Unavailable, load, require, with_new_state
from deltawave.tuning.workloads.base import Arm
from deltawave.tuning.workloads.prompts import Prompts

_SCRATCH_BYTES = 256 << 20
_TRANSFORMERS_BYTES = {"gdn": 50, "kda": 750}  # Its forward pass's peak, for each token, value head and key channel.


def llama_cpp(work: Prompts) -> Arm:
    """All that it takes is f32."""
    request, prompts = work.request, work.shape
    require(not request.fused and prompts.shortest is None and request.key_dim == request.value_dim)
    operands = [*by_value_head(work, _inputs(work)), work.initial]
    size = 4 * (sum(x.numel() for x in operands) + work.v.numel() + work.state.numel()) + _SCRATCH_BYTES
    context = ggml.Context(ggml.usable_directory(), size)
    decays = work.a[0, 0].numel()
    shapes = ggml.operand_shapes(prompts.batch, request.value_heads, request.key_dim, decays, prompts.tokens)
    graph, result = context.step([context.copy_of(x, shape) for x, shape in zip(operands, shapes, strict=True)])
    results = context.floats(result, work.v.numel() + work.state.numel()).zero_()  # Zeroing maps its pages.

    def call() -> Any:
        context.compute(graph, torch.get_num_threads())
        return results.split([work.v.numel(), work.state.numel()])

    return with_new_state(call)


def transformers_kernel(work: Prompts, passes: int = 1) -> Any:
    """It takes `passes` times the memory of a forward pass. A host that runs out would end the whole benchmark."""
    request = work.request
    require(not request.fused and work.shape.shortest is None)
    needed = passes * _TRANSFORMERS_BYTES[request.kind] * len(work.q) * request.value_heads * request.key_dim
    if needed > work.runtime.memory_bytes / 2:
        raise Unavailable(f"it needs about {needed / 2**30:.0f} GiB, which is over half of the memory")
    model, name = {
        "gdn": ("qwen3_5", "torch_chunk_gated_delta_rule"),
        "kda": ("kimi_linear", "chunk_kimi_delta_attention"),
    }[request.kind]
    return inspect.unwrap(load(f"transformers.models.{model}.modeling_{model}", name))


def transformers(work: Prompts) -> Arm:
    """Its state is `[B, Hv, DK, DV]`."""
    kernel = transformers_kernel(work)
    inputs, first = by_value_head(work, _inputs(work)), work.initial.float().mT.contiguous()

    def call() -> Any:
        out, state = kernel(*inputs, initial_state=first, output_final_state=True)
        return out, state.mT

    return with_new_state(call)


def _inputs(work: Prompts) -> list[Tensor]:
    return [work.q, work.k, work.v, work.a, work.b]


def by_value_head(work: Prompts, inputs: list[Tensor]) -> list[Tensor]:
    """As `[B, T, Hv, ...]`."""
    q, k, *others = inputs
    repeated = (x.repeat_interleave(work.request.group, 1) for x in (q, k))
    return [x.unflatten(0, (work.shape.batch, -1)) for x in (*repeated, *others)]
