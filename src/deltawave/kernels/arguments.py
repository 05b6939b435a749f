"""A kernel's view of its arguments."""

from __future__ import annotations

from dataclasses import dataclass, replace

from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index
from deltawave.kernels.request import LayerSignature, Request, Signature


class Arguments:
    """The tensors by name, always with these axes. G counts the value heads of a key head.

    q, k           row, token, Hk, DK         state, next_state    slot, Hv, DV, DK
    v, z, out      row, token, Hk, G, DV      taps, next_taps      slot, C, W - 1
    a              row, token, Hk, G, DK|1    conv_weight          C, W
    b              row, token, Hk, G          conv_bias            C
    A_log          Hv                         norm_weight          DV
    dt_bias        Hv, DK|1                   read_indices, write_indices, cu_seqlens, has_initial_state

    `snapshot_indices` and `snapshot_positions` are `row, n`; `snapshot_state` and `snapshot_taps` are pools.
    With `accepted`, a row starts from the slot of its snapshot after that many tokens of an earlier call.
    `journal.records` lists a journal's.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._tensors = {name: Tensor.argument(name, operand) for name, operand in signature.operands}
        self._tensors |= {alias: self._tensors[name] for alias, name in signature.aliases}

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def destination(self, pool: str) -> Tensor:
        """Where a pool's new values go: in place, unless the call has a second pool."""
        return self._tensors.get(f"next_{pool}", self[pool])


class LayerArguments(Arguments):
    signature: LayerSignature

    @property
    def request(self) -> Request:
        return self.signature.request


@dataclass(frozen=True)
class Head:
    """One value head of one token."""

    args: LayerArguments
    row: Index
    token: Index
    key_head: Index
    member: Index

    @property
    def number(self) -> Index:
        return self.key_head * self.args.request.group + self.member

    @staticmethod
    def at(args: LayerArguments, row: Index, number: Index, token: Index = 0) -> Head:
        return Head(args, row, token, number // args.request.group, number % args.request.group)

    def __getitem__(self, name: str) -> Tensor:
        """This head's part of a tensor that has a value for each token."""
        of_key_head = self.args[name][self.row, self.token, self.key_head]
        return (
            of_key_head
            if name.removeprefix("convolved_").removesuffix("_low") in ("q", "k")
            else of_key_head[self.member]
        )

    def over_time(self, name: str) -> Tensor:
        """The same for all tokens, which become the first axis."""
        part = replace(self, token=0)[name]
        return replace(part, strides=(self.args[name].strides[1], *part.strides))
