"""What a call asks for. Nothing here knows the batch size, so the batch size never needs another kernel."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from deltawave.compiler.ir import DType
from deltawave.compiler.tensor import Operand

Kind: TypeAlias = Literal["gdn", "kda"]
Layout: TypeAlias = Literal["dk", "dv", "strided"]
GateForm: TypeAlias = Literal["ready", "softplus", "bounded"]
Activation: TypeAlias = Literal["silu", "sigmoid"]
Tokens: TypeAlias = Literal["one", "uniform", "ragged"]
Operands: TypeAlias = tuple[tuple[str, Operand], ...]

MAX_HEAD_SIZE = 512


def check_head_size(name: str, size: int) -> None:
    if size % 8 or not 0 < size <= MAX_HEAD_SIZE:
        raise ValueError(f"{name} has head size {size}; it needs a multiple of 8, from 8 to {MAX_HEAD_SIZE}")


@dataclass(frozen=True)
class Request:
    """The facts of a layer that decide which configurations are legal, and which is the default."""

    kind: Kind
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    state: DType
    layout: Layout = "dk"
    """The state's contiguous axis."""
    conv: bool = False
    norm: bool = False

    def __post_init__(self) -> None:
        if min(self.key_heads, self.value_heads) < 1 or self.value_heads % self.key_heads:
            raise ValueError(
                f"v has {self.value_heads} heads and q has {self.key_heads}; v needs a positive multiple of q's"
            )
        check_head_size("q", self.key_dim)
        check_head_size("v", self.value_dim)

    @property
    def group(self) -> int:
        """The value heads that share a key head."""
        return self.value_heads // self.key_heads

    @property
    def fused(self) -> bool:
        return self.conv or self.norm

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class Convention(NamedTuple):
    """Where another library's call departs from `decode`'s own."""

    loads: bool = True
    """If not, every row starts from zero."""
    stores: bool = True
    """If not, a row's last state goes nowhere."""
    snapshots_every_token: bool = False
    """If so, a row with more tokens than snapshots is as bad as one whose slot is past the pool."""
    snapshot_spacing: int = 0
    """If any, the snapshot `j` with the index `i` goes to the slot `i * snapshot_spacing + j`."""
    snapshot_interval: int = 0
    """If any, there are no indices: one precedes each chunk of so many tokens, and they fill their pool in order."""
    raw_beta: bool | None = None
    """Whether `b` needs its sigmoid, if that is not to follow from the gate."""


@dataclass(frozen=True)
class Signature:
    """All that a kernel is specialised on, its configuration aside."""

    operands: Operands
    """The tensors that are present, in the order of the launch's addresses. `Arguments` lists their axes."""
    tokens: Tokens
    """Per row: one, a run-time count, or as `cu_seqlens` says."""
    conv_width: int
    aliases: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)
    """Names that stand for other operands, so that a kernel can work between two stages of a call."""
    depth: int = field(default=0, kw_only=True)
    """Of the journal, if there is one."""
    convention: Convention = field(default_factory=Convention, kw_only=True)


@dataclass(frozen=True)
class LayerSignature(Signature):
    request: Request
    gate: GateForm
    l2norm: bool
    activation: Activation

    @property
    def has_raw_beta(self) -> bool:
        return self.gate != "ready" if self.convention.raw_beta is None else self.convention.raw_beta
