"""The shapes that are measured: models' layers, and the suites behind the published figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from deltawave.compiler.ir import BF16, F32, DType
from deltawave.kernels.request import Kind, Request

BATCHES = (1, 16, 128)


@dataclass(frozen=True)
class Shape:
    """A layer at a batch size, with bf16 inputs."""

    request: Request
    batch: int = 1
    lower_bound: float | None = None
    beta_scale: float = 1.0
    activation: str = "silu"

    @property
    def case(self) -> str:
        """What a geometric mean is taken over."""
        request = self.request
        return f"{request.kind.upper()} {request.state.value}{' +conv' * request.conv}{' +norm' * request.norm}"

    @property
    def heads(self) -> str:
        request = self.request
        dims = f" x {request.key_dim}/{request.value_dim}" * ((request.key_dim, request.value_dim) != (128, 128))
        return f"{request.key_heads}/{request.value_heads}{dims}"

    @property
    def moved_bytes(self) -> int:
        """The state, read once and written once."""
        request = self.request
        return 2 * self.batch * request.value_heads * request.value_dim * request.key_dim * request.state.size

    def with_request(self, **changes: object) -> Shape:
        return replace(self, request=replace(self.request, **changes))  # type: ignore[arg-type]

    def __str__(self) -> str:
        return f"{self.case} {self.heads} batch {self.batch}"


@dataclass(frozen=True)
class Prompts:
    """A layer, whose batch size does not count here, with `rows` prompts of one length."""

    shape: Shape
    rows: int
    length: int

    def __str__(self) -> str:
        return f"{self.shape.case} {self.shape.heads} prefill {self.rows} x {self.length}"


@dataclass(frozen=True)
class Steps:
    """A layer with a journal. Each step gives a row `tokens`, and takes back all but the `accepted`."""

    shape: Shape
    tokens: int = 1
    accepted: int = 1
    depth: int = 16

    @property
    def period(self) -> int:
        """The steps from one fold to the next."""
        return (self.depth - self.tokens) // self.accepted + 1

    @property
    def by_token(self) -> Shape:
        """With a row, and so a slot, for each token."""
        return replace(self.shape, batch=self.shape.batch * self.tokens)

    def __str__(self) -> str:
        return f"{self.shape} with a journal"


def layer(kind: Kind, key_heads: int, value_heads: int, key_dim: int = 128, value_dim: int = 128) -> Shape:
    request = Request(kind, key_heads, value_heads, key_dim, value_dim, F32)
    return Shape(request, activation="sigmoid" if kind == "kda" else "silu")


def expand(layers: Sequence[Shape], states: Sequence[DType], batches: Sequence[int]) -> list[Shape]:
    shapes = (replace(x.with_request(state=state), batch=n) for state in states for x in layers for n in batches)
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

GDN_LAYERS = [layer("gdn", *heads) for heads in ((4, 8), (16, 32), (32, 32))]
KDA_LAYERS = [layer("kda", heads, heads) for heads in (8, 32, 96)]

SUITES = {
    "plain": GDN_LAYERS + KDA_LAYERS,
    "fused": [x.with_request(conv=True, norm=True) for x in (layer("gdn", 16, 32), *KDA_LAYERS)],
}
STATES = (BF16, F32)
