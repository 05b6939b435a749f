"""The causal convolution over q|k|v, and the conv state that it keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from deltawave.compiler.control import Cell, when
from deltawave.compiler.ir import F32
from deltawave.compiler.maths import LOG2_E, add_dot, exp2, fma, reciprocal, silu
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import Index, Mask, Value, concat, constant, select
from deltawave.kernels.layer.arguments import Arguments, Head, LayerArguments
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.rows import Row


class Filter:
    """The weights and the bias of adjacent channels."""

    def __init__(self, args: Arguments, channel: Index, width: int, mask: Mask = True) -> None:
        self.weights = _load_columns(args["conv_weight"].starting_at(channel), width, args.signature.conv_width, mask)
        self.bias = constant(0.0, F32)
        if "conv_bias" in args:
            self.bias = args["conv_bias"].starting_at(channel).load(width, mask=mask).to(F32)

    def __call__(self, inputs: Sequence[Value]) -> Value:
        return silu(self.linear(inputs))

    def linear(self, inputs: Sequence[Value]) -> Value:
        return add_dot(self.bias, (x.to(F32) for x in self.weights), (x.to(F32) for x in inputs))


class SlidingFilter:
    """For many tokens. The factor in silu's exponent moves into the weights, which saves an instruction for each."""

    def __init__(self, loaded: Filter) -> None:
        self._bias, self._weights = loaded.bias * -LOG2_E, [x.to(F32) * -LOG2_E for x in loaded.weights]

    def __call__(self, inputs: Sequence[Value]) -> Value:
        power = add_dot(self._bias, self._weights, inputs)
        return power * reciprocal(fma(exp2(power), -LOG2_E, -LOG2_E))

    def slide(self, past: Sequence[Cell], inputs: Sequence[Value]) -> list[Value]:
        """The outputs for the next tokens. `past` has the inputs before those, and moves on."""
        window = [*(cell.get() for cell in past), *inputs]
        for cell, x in zip(past, window[len(inputs) :], strict=True):
            cell.set(x)
        return [self(window[i : i + len(self._weights)]) for i in range(len(inputs))]


@dataclass(frozen=True)
class Window:
    """Adjacent channels' conv state, oldest first, and then the token's own input, as they are stored."""

    args: Arguments
    row: Row
    channel: Index
    mask: Mask
    inputs: list[Value]

    @staticmethod
    def load(args: Arguments, row: Row, x: Tensor, channel: Index, width: int = 1, mask: Mask = True) -> Window:
        older = load_conv_state(args, row, channel, width, mask)
        return Window(args, row, channel, mask, [*older, x.load(width, mask=mask)])

    @staticmethod
    def of_head(head: Head, row: Row, name: str, start: Index, width: int = 1, mask: Mask = True) -> Window:
        """The window of a head's q, k or v, from its channel `start`."""
        first = first_channel(head, name)
        return Window.load(head.args, row, head[name].starting_at(start), first + start, width, mask)

    def convolve(self) -> Value:
        return Filter(self.args, self.channel, self.inputs[0].width, self.mask)(self.inputs)

    def shift(self, mask: Mask = True) -> None:
        """Store the conv state that the next token will need. Everyone who reads the old one must have done so."""
        past = self.row.new_conv_state(self.channel)
        store_conv_state(past, [x.to(past.dtype) for x in self.inputs[1:]], mask & self.mask & self.row.stores)


class History:
    """Adjacent channels of a head's q, k or v over a row's tokens, with the row's conv state before the first."""

    def __init__(
        self, head: Head, row: Row, name: str, start: Index, width: int, needs_conv_state: Mask = True
    ) -> None:
        self.channel, self._first, self._width = first_channel(head, name) + start, row.first_token, width
        self._inputs = head.over_time(name).transposed.starting_at(start).transposed
        past = [Cell(constant(0.0, F32, width)) for _ in range(head.args.signature.conv_width - 1)]
        with when(needs_conv_state & row.loads):
            for cell, column in zip(
                past, load_conv_state(head.args, replace(row, live=True), self.channel, width), strict=True
            ):
                cell.set(column.to(F32))
        self._past = [cell.get() for cell in past]

    def at(self, token: Index, mask: Mask = True) -> Value:
        return self._inputs[token].load(self._width, mask=mask).to(F32)

    def before(self, token: Value) -> list[Value]:
        """The conv state as it stands when `token` arrives."""
        return slide(self._past, token - self._first, lambda back, mask: self.at(token - back, mask))


def slide(past: Sequence[Value], seen: Value, earlier: Callable[[int, Value], Value]) -> list[Value]:
    """The conv state after `seen` more inputs. `earlier(1, mask)` loads the last of those, and so on backwards."""
    window = []
    for back in range(len(past), 0, -1):
        x = earlier(back, seen >= back)
        for fewer in range(back):
            x = select(seen == fewer, past[len(past) - back + fewer], x)
        window.append(x)
    return window


def slide_in(past: list[Cell], newest: Value) -> list[Value]:
    """The window that ends with `newest`, whose oldest value then leaves `past`."""
    window = [*(cell.get() for cell in past), newest]
    for cell, value in zip(past, window[1:], strict=True):
        cell.set(value)
    return window


def first_channel(head: Head, name: str) -> Index:
    """Where a head's q, k or v lies among the conv's channels."""
    request = head.args.request
    keys = request.key_heads * request.key_dim
    if name == "v":
        return head.number * request.value_dim + 2 * keys
    return head.key_head * request.key_dim + (keys if name == "k" else 0)


def channel_groups(request: Request, size: int) -> int:
    return -(-request.channels // size)


def each_part(args: LayerArguments, row: Row, channel: Value) -> Iterator[tuple[str, Head, Value]]:
    """The reverse: a branch each for q, k and v, with the head that `channel` lies in and its place there."""
    request = args.request
    keys = request.key_heads * request.key_dim
    for name, first, stop in (("q", 0, keys), ("k", keys, 2 * keys), ("v", 2 * keys, request.channels)):
        with when((channel >= first) & (channel < stop)):
            size = request.value_dim if name == "v" else request.key_dim
            within = (channel - first).unsigned
            number, start = within // size, within % size
            yield (
                name,
                Head.at(args, row.number, number) if name == "v" else Head(args, row.number, 0, number, 0),
                start,
            )


def load_conv_state(args: Arguments, row: Row, channel: Index, width: int, mask: Mask = True) -> list[Value]:
    return _load_columns(row.conv_state(channel), width, args.signature.conv_width - 1, mask & row.live)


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


def store_conv_state(matrix: Tensor, columns: list[Value], mask: Mask) -> None:
    rows = columns[0].width
    if matrix.has_strides(len(columns), 1):
        by_row = (column * rows + row for row in range(rows) for column in range(len(columns)))
        matrix.flattened.store(concat(columns).take(by_row), mask=mask)
        return
    for position, column in enumerate(columns):
        matrix.transposed[position].store(column, mask=mask)
