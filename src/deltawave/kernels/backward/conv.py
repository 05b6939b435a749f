"""The kernel that sums the value heads' shares of each gradient of q, k and v, and takes it back through the conv."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace

from deltawave.compiler.control import Cell, group_id, loop, pdl_wait, when
from deltawave.compiler.ir import F32, I32, Kernel
from deltawave.compiler.maths import add_dot, clamp, fma
from deltawave.compiler.targets import Target
from deltawave.compiler.trace import Trace, current
from deltawave.compiler.values import Index, Mask, Value, as_value, constant, select
from deltawave.kernels.backward import slopes
from deltawave.kernels.backward.operands import PARTIALS, SHARES
from deltawave.kernels.backward.workgroup import thread, threads
from deltawave.kernels.layer.arguments import Head, LayerArguments
from deltawave.kernels.layer.conv import Filter, History, channel_groups, each_part, slide_in, store_conv_state
from deltawave.kernels.layer.request import Request
from deltawave.kernels.layer.rows import Row, locate_stretch
from deltawave.kernels.layer.signature import LayerSignature
from deltawave.kernels.vectors import vector_width

STRETCH = 64
"""A workgroup's tokens."""
_CHANNELS = 1024
_TOKENS_PER_TURN = 4
"""On a GPU. With one token's loads in flight at a time, its memory would be idle."""


def conv_groups(request: Request) -> int:
    return channel_groups(request, _CHANNELS)


@functools.cache
def conv_kernel(signature: LayerSignature, target: Target, members: int) -> Kernel:
    """A thread slides along the tokens of a few channels. q and k have a share from each of so many `members`."""
    request = signature.request
    with Trace(target) as trace:
        args, width = LayerArguments(signature), vector_width(math.gcd(request.key_dim, request.value_dim))
        pdl_wait()
        stretch, group = divmod(group_id(), conv_groups(request))
        _, row, first = locate_stretch(args, stretch, STRETCH)
        exists = row.live & (first >= row.first_token) & ((first < row.stop_token) | (first == row.first_token))
        left = select(exists, clamp(row.stop_token - first, 0, 2 * STRETCH), 0)
        with loop(thread() * width, _CHANNELS, threads(target) * width) as channel:
            for name, head, start in each_part(args, row, group * _CHANNELS + channel):
                run = _Run(replace(head, token=first), name, start, width, members)
                if request.conv:
                    _through_conv(run, replace(row, live=exists), stretch, left)
                elif name != "v":
                    with loop(0, clamp(left, 0, STRETCH)) as i:
                        run.store(i, run.incoming(i))
    return trace.finish("conv_backward", threads=threads(target))


class _Run:
    """Adjacent channels of a head's q, k or v, over the tokens from the head's own."""

    def __init__(self, head: Head, name: str, start: Index, width: int, members: int) -> None:
        self.head, self.name, self.start, self.width, self._members = head, name, start, width, members

    def incoming(self, i: Index, mask: Mask = True) -> Value:
        head = replace(self.head, token=self.head.token + i)
        heads = [head] if self.name == "v" else [replace(head, member=x) for x in range(self._members)]
        shares = (x[SHARES[self.name]].starting_at(self.start).load(self.width, mask=mask).to(F32) for x in heads)
        return functools.reduce(operator.add, shares)

    def store(self, i: Index, gradient: Value, mask: Mask = True) -> None:
        head = replace(self.head, token=self.head.token + i)
        head[f"d_{self.name}"].starting_at(self.start).store(gradient, mask=mask)


def _through_conv(run: _Run, row: Row, stretch: Value, left: Value) -> None:
    """An input reaches the next `W - 1` outputs too, so its gradient comes that many tokens late."""
    args, first, zeros = run.head.args, as_value(run.head.token, I32), constant(0.0, F32, run.width)
    delay, starts_row = args.signature.conv_width - 1, first == row.first_token
    history = History(run.head, row, run.name, run.start, run.width, starts_row)
    d_weights, d_bias = [Cell(zeros) for _ in range(delay + 1)], Cell(zeros)
    with when(row.live):
        conv = Filter(args, history.channel, run.width, True)
        past, d_past = list(map(Cell, history.before(first))), [Cell(zeros) for _ in range(delay)]
        steps, turn = clamp(left, 0, STRETCH) + delay, _TOKENS_PER_TURN if current().target.is_gpu else 1
        with loop(0, steps, turn) as done:
            given = [
                (i, history.at(first + i, left > i), run.incoming(i, left > i)) for i in (done + n for n in range(turn))
            ]
            for i, newest, d_output in given:
                window = slide_in(past, newest)
                d_linear = select(left > i, d_output * slopes.activation("silu", conv.linear(window))[1], 0.0)
                is_own = (left > i) & (i < STRETCH)
                d_bias.set(select(is_own, d_bias.get() + d_linear, d_bias.get()))
                for total, x in zip(d_weights, window, strict=True):
                    total.set(select(is_own, fma(d_linear, x, total.get()), total.get()))
                d_x = add_dot(zeros, (x.to(F32) for x in conv.weights), reversed(slide_in(d_past, d_linear)))
                run.store(i - delay, d_x, mask=(i >= delay) & (steps > i))
                with when(starts_row & (i < delay)):
                    args["d_taps"][row.number].transposed[i].starting_at(history.channel).store(d_x)
    partial = replace(args[PARTIALS["conv_weight"]][stretch], strides=(delay + 1, 1))
    store_conv_state(partial.starting_at(history.channel), [total.get() for total in d_weights], True)
    if "conv_bias" in args:
        args[PARTIALS["conv_bias"]][stretch].starting_at(history.channel).store(d_bias.get())
