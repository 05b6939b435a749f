"""The backward pass's call: from the layer's inputs and its results' gradients, to those of the inputs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from deltawave.dispatch.choose import choose
from deltawave.kernels.backward.general import passes as general
from deltawave.kernels.backward.matrix import passes as matrix
from deltawave.kernels.backward.operands import BACKWARD, INPUTS
from deltawave.kernels.layer.pools import Pool
from deltawave.kernels.layer.signature import describe_layer
from deltawave.kernels.prefill.family import PREFILL
from deltawave.ops.call import Call
from deltawave.ops.layer import PARTS, check_heads
from deltawave.ops.operation import Arranged, NeedsCopies, Operation
from deltawave.runtime.devices import forced_runtime


def gradients(given: Mapping[str, Any], d_out: Tensor, d_state: Tensor | None) -> dict[str, Tensor]:
    """`given` has the operands and the options of a forward pass, which checked them."""
    results = {name: given[name].new_empty(given[name].shape) for name in INPUTS if given[name] is not None}
    d_state = None if d_state is None else d_state.contiguous()  # Other strides would compile other kernels.
    _backward.by_name({**given, **{f"d_{name}": x for name, x in results.items()}, "d_out": d_out, "d_state": d_state})
    return results


def _arrange(call: Call) -> Arranged | NeedsCopies:
    check_heads(call)
    call.check_rest()
    if call.scattered:
        return NeedsCopies(call.scattered)
    target = call.runtime.target
    signature, scalars = describe_layer(call.views, call.sizes, call.options, pool=Pool(), on_gpu=target.is_gpu)
    forward, processors = choose(PREFILL, signature, target), call.runtime.processors
    if matrix.takes(signature, target, forward):
        return Arranged(matrix.plan(signature, forward, processors), scalars, None)
    most_workgroups = processors if target.is_gpu else torch.get_num_threads()
    return Arranged(general.plan(signature, target, most_workgroups), scalars, None)


def _setting() -> Hashable:
    """A CPU's workspace has a part for each thread."""
    return forced_runtime.get(), torch.get_num_threads()


_backward = Operation("backward", BACKWARD, _arrange, {x: PARTS[x] for x in BACKWARD.parts}, setting=_setting)
