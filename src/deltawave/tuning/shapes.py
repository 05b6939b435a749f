"""The shapes that are measured: models' layers, and the suites behind the published figures."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from deltawave.compiler.ir import BF16, F32, DType
from deltawave.kernels.layer.request import Kind, Request

BATCHES = (1, 16, 128)


@dataclass(frozen=True)
class Shape:
    """A layer at a batch size, with bf16 inputs."""

    request: Request
    batch: int = 1
    lower_bound: float | None = None
    beta_scale: float = 1.0
    activation: str = "silu"
    tokens: int = 1
    """In each row, or in the longest of a ragged batch."""
    accepted: int = 1
    """With a journal: each step takes back the other tokens."""
    depth: int = 16
    shortest: int | None = None
    """The tokens in the shortest row of a ragged batch."""
    decays: str = "mixed"
    """Of prompts: mixed, slow or fast."""

    @property
    def lengths(self) -> list[int]:
        """A ragged batch has a row of each extreme, and the others drawn evenly between them, alike in every run."""
        if self.shortest is None:
            return [self.tokens] * self.batch
        draw, choices = random.Random(0).random, self.tokens - self.shortest + 1
        drawn = [self.shortest + int(draw() * choices) for _ in range(self.batch)]
        drawn[self.batch // 3], drawn[2 * self.batch // 3] = self.shortest, self.tokens
        return drawn

    @property
    def prompts(self) -> str:
        return f"{self.batch} x {tokens_of(self.shortest, self.tokens)}"

    @property
    def case(self) -> str:
        """What a geometric mean is taken over."""
        request = self.request
        return f"{request.kind.upper()} {request.state.value}{' +conv' * request.conv}{' +norm' * request.norm}"

    @property
    def heads(self) -> str:
        request = self.request
        return heads_of((request.key_heads, request.value_heads), (request.key_dim, request.value_dim))

    @property
    def moved_bytes(self) -> int:
        """The state, read once and written once."""
        return 2 * self.batch * self.request.slot_bytes

    def with_request(self, **changes: Any) -> Shape:
        return replace(self, request=replace(self.request, **changes))


def heads_of(heads: Sequence[int], dims: Sequence[int]) -> str:
    return "{}/{}".format(*heads) + " x {}/{}".format(*dims) * (tuple(dims) != (128, 128))


def tokens_of(shortest: int | None, longest: int) -> str:
    return str(longest) if shortest is None else f"{shortest}-{longest}"


def layer(kind: Kind, key_heads: int, value_heads: int, key_dim: int = 128, value_dim: int = 128) -> Shape:
    request = Request(kind, key_heads, value_heads, key_dim, value_dim, F32)
    return Shape(request, activation="sigmoid" if kind == "kda" else "silu")


def expand(layers: Sequence[Shape], states: Sequence[DType], batches: Sequence[int]) -> list[Shape]:
    shapes = (
        replace(x.with_request(state=state), batch=n) for state in states for x in layers for n in batches or [x.batch]
    )
    return sorted(shapes, key=lambda shape: shape.request.kind)


MODELS = {
    "qwen3-next-80b": layer("gdn", 16, 32),
    "qwen3.5-0.8b": layer("gdn", 16, 16),
    "qwen3.5-2b": layer("gdn", 16, 16),
    "qwen3.5-4b": layer("gdn", 16, 32),
    "qwen3.5-9b": layer("gdn", 16, 32),
    "qwen3.5-27b": layer("gdn", 16, 48),
    "qwen3.5-35b": layer("gdn", 16, 32),
    "qwen3.5-122b": layer("gdn", 16, 64),
    "qwen3.5-397b": layer("gdn", 16, 64),
    "qwen3.5-397b-tp8": layer("gdn", 2, 8),
    "qwen3.8-moe": layer("gdn", 16, 128),
    "qwen3.8-flash-next": replace(layer("gdn", 16, 48), activation="sigmoid"),
    "olmo-hybrid-7b": replace(layer("gdn", 30, 30, 96, 192), beta_scale=2.0),
    "lara-4-mini": layer("gdn", 8, 16),
    "gigachat-3.5": replace(layer("gdn", 8, 16), activation="sigmoid"),
    "jet-nemotron": layer("gdn", 6, 6, 256, 512),
    "kimi-linear-48b": layer("kda", 32, 32),
    "kimi-k3": replace(layer("kda", 96, 96), lower_bound=-5.0),
    "kimi-k3-tp8": replace(layer("kda", 12, 12), lower_bound=-5.0),
    "glm-5.3-flash": replace(layer("kda", 64, 64), lower_bound=-5.0),
    "ling-3.0-flash": replace(layer("kda", 32, 32), lower_bound=-5.0),
}

LAYERS = {
    "gdn": [layer("gdn", *heads) for heads in ((4, 8), (16, 32), (32, 32))],
    "kda": [layer("kda", heads, heads) for heads in (8, 32, 96)],
}

_BOUNDED_KDA = [replace(x, lower_bound=-5.0) for x in LAYERS["kda"]]
_UNGROUPED_GDN = [layer("gdn", heads, heads) for heads in (8, 16, 32)]

SUITES = {
    "plain": LAYERS["gdn"] + LAYERS["kda"],
    "fused": [x.with_request(conv=True, norm=True) for x in (layer("gdn", 16, 32), *LAYERS["kda"])],
    # The shapes on which AMD chose the defaults of its own kernel, whose KDA has only the bounded gate.
    "rocke": LAYERS["gdn"]
    + _BOUNDED_KDA
    + [x.with_request(conv=True, norm=True) for x in _UNGROUPED_GDN + _BOUNDED_KDA],
}
SUITE_BATCHES = {"rocke": (1, 8, 16, 32, 64, 128, 256)}
STATES = (BF16, F32)
