"""A kernel's view of its arguments."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index
from deltawave.kernels.layer.operands import OF_KEY_HEADS
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.signature import LayerSignature, Signature


class Arguments:
    """The tensors by name, with the axes that their operand table gives."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._tensors = {name: Tensor.argument(name, operand) for name, operand in signature.operands}
        self._tensors |= {alias: self._tensors[name] for alias, name in signature.aliases}

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def wired(self, aliases: Mapping[str, str]) -> Self:
        """For one part of a kernel. An alias of what is absent is absent."""
        other = copy.copy(self)
        other._tensors = {
            name: self[x] for name in (*self._tensors, *aliases) if (x := aliases.get(name, name)) in self
        }
        return other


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
        return of_key_head if name in OF_KEY_HEADS else of_key_head[self.member]

    def over_time(self, name: str) -> Tensor:
        """The same for all tokens, which become the first axis."""
        part = replace(self, token=0)[name]
        return replace(part, strides=(self.args[name].strides[1], *part.strides))
