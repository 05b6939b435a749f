"""The causal convolution over q|k|v, and the taps that it keeps."""

from __future__ import annotations

from dataclasses import dataclass

from deltawave.compiler.ir import F32
from deltawave.compiler.maths import fma, silu
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, concat, constant
from deltawave.kernels.arguments import Arguments, Head
from deltawave.kernels.rows import Row


@dataclass(frozen=True)
class Window:
    """Adjacent channels' taps, oldest first, and then the token's own input, as they are stored."""

    args: Arguments
    row: Row
    channel: Index
    mask: Mask
    inputs: list[Value]

    @staticmethod
    def load(args: Arguments, row: Row, x: Tensor, channel: Index, width: int = 1, mask: Mask = True) -> Window:
        taps = args["taps"][row.read].starting_at(channel)
        older = _load_columns(taps, width, args.signature.conv_width - 1, mask & row.live)
        return Window(args, row, channel, mask, [*older, x.load(width, mask=mask)])

    @staticmethod
    def of_head(head: Head, row: Row, name: str, start: Index, width: int = 1, mask: Mask = True) -> Window:
        """The window of a head's q, k or v, from its channel `start`."""
        request = head.args.request
        keys = request.key_heads * request.key_dim
        if name == "v":
            first = head.number * request.value_dim + 2 * keys
        else:
            first = head.key_head * request.key_dim + (keys if name == "k" else 0)
        return Window.load(head.args, row, head[name].starting_at(start), first + start, width, mask)

    def convolve(self) -> Value:
        args, width = self.args, self.inputs[0].width
        weights = _load_columns(args["conv_weight"].starting_at(self.channel), width, len(self.inputs), self.mask)
        total = constant(0.0, F32)
        if "conv_bias" in args:
            total = args["conv_bias"].starting_at(self.channel).load(width, mask=self.mask).to(F32)
        for weight, x in zip(weights, self.inputs, strict=True):
            total = fma(weight.to(F32), x.to(F32), total)
        return silu(total)

    def shift(self, mask: Mask = True) -> None:
        """Store the taps that the next token will need. Everyone who reads the old ones must have done so."""
        taps = self.args.destination("taps")[self.row.write].starting_at(self.channel)
        _store_columns(taps, [x.to(taps.dtype) for x in self.inputs[1:]], mask & self.mask & self.row.stores)


def load_input(head: Head, row: Row, name: str, start: Index, width: int = 1, mask: Mask = True) -> Value:
    """A head's q, k or v as the recurrence takes it: convolved, if the layer has a conv."""
    if head.args.request.conv:
        return Window.of_head(head, row, name, start, width, mask).convolve()
    return head[name].starting_at(start).load(width, mask=mask).to(F32)


def _load_columns(matrix: Tensor, rows: int, columns: int, mask: Mask) -> list[Value]:
    """Each column of a matrix's first rows. Rows that lie back to back come in one piece, and are dealt out."""
    if matrix.has_strides(columns, 1):
        piece = matrix.flattened.load(rows * columns, mask=mask)
        return [piece[column::columns] for column in range(columns)]
    return [matrix.transposed[column].load(rows, mask=mask) for column in range(columns)]


def _store_columns(matrix: Tensor, columns: list[Value], mask: Mask) -> None:
    rows = columns[0].width
    if matrix.has_strides(len(columns), 1):
        by_row = (column * rows + row for row in range(rows) for column in range(len(columns)))
        matrix.flattened.store(concat(columns).take(by_row), mask=mask)
        return
    for position, column in enumerate(columns):
        matrix.transposed[position].store(column, mask=mask)
