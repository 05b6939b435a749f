"""Calls of `gated_delta_rule`, and the one check of their results and gradients."""

import dataclasses

import torch

import deltawave as dw
from deltawave.runtime.devices import running_on
from deltawave.runtime.simulator import SimulatorRuntime
from deltawave.tuning.accuracy import prefill_limit

from support.kernels import watch_launches
from support.layers import indices, make_call

PARTS = "gate", "conv", "norm"


def make_training(backend, tokens, rows=1, edges=None, *, resumes=True, heads=(1, 2), dims=(16, 24), **layer):
    """With `edges`, the one row is packed."""
    count = rows if edges is None else len(edges) - 1
    call = make_call(backend, rows=rows, tokens=(tokens,), heads=heads, dims=dims, slots=count or 1, **layer)
    state = call.pop("state")[:count]
    del call["read_indices"], call["write_indices"]
    if conv := call.get("conv"):
        call["conv"] = dataclasses.replace(conv, state=conv.state[:count] if resumes else None)
    return call | {"initial_state": state if resumes else None, "cu_seqlens": edges and indices(backend, edges)}


def leaves(call, convert=lambda x: x):
    """The same call with every floating tensor a new leaf, and those by name."""
    found = {}

    def leaf(name, x):
        if dataclasses.is_dataclass(x):
            return type(x)(*(leaf(f"{name}.{y.name}", getattr(x, y.name)) for y in dataclasses.fields(x)))
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            x = found[name] = convert(x.detach()).requires_grad_()
        return x

    return {name: leaf(name, x) for name, x in call.items()}, found


def gradients(call, function=dw.gated_delta_rule, convert=lambda x: x):
    """The results too. Their own gradients are random, and exact in every type."""
    call, inputs = leaves(call, convert)
    results, generator = function(**call), torch.Generator().manual_seed(1)
    given = [torch.randint(-64, 64, x.shape, generator=generator).to(x) / 32 for x in results]
    found = torch.autograd.grad(results, list(inputs.values()), given, materialize_grads=True)
    return dict(zip(("out", "final_state", *inputs), (*results, *found), strict=True))


def check_gradients(call, function=dw.gated_delta_rule):
    got, want = gradients(call, function), gradients(call, dw.reference.gated_delta_rule, torch.Tensor.double)
    limit = prefill_limit(*(x.dtype for x in got.values()))
    for name, exact in want.items():
        assert got[name].shape == exact.shape
        assert (got[name] - exact).norm() <= limit * exact.norm(), f"wrong {name}"
    return got


def kernels_of_a_step(target, monkeypatch, **layer):
    """Those of a forward and a backward pass, by default with 128/128 heads. None is compiled or run."""
    runtime = SimulatorRuntime(target)
    runtime.compiles_ahead, runtime.simulate = False, lambda *arguments: None
    launches = watch_launches(runtime, monkeypatch)
    with running_on(runtime):
        gradients(make_training(runtime, 2, edges=[0, 2], **{"dims": (128, 128)} | layer))
    return [kernel for kernel, _ in launches]
