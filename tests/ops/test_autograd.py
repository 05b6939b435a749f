"""`gated_delta_rule` among the rest of PyTorch, and the calls that have no gradient."""

import copy
import dataclasses
import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import deltawave as dw

from support.layers import BF16, all_same_bits, make_call, padded, same_bits
from support.training import gradients, leaves, make_training


def layer(backend, edges=(0, 9, 30), **options):
    return make_training(backend, edges[-1], edges=list(edges), conv=4, norm="silu", **options)


@pytest.fixture(params=["small", pytest.param("real", marks=pytest.mark.slow)])
def sizes(request):
    """A GPU has other kernels for a real model's layer."""
    return {"inputs": BF16, "dims": (128, 128)} if request.param == "real" else {}


def test_it_is_prefill_and_changes_no_input(hardware, sizes):
    call, inputs = leaves(layer(hardware, **sizes))
    before = copy.deepcopy(inputs)
    out, state = dw.gated_delta_rule(**call)
    (out.sum() + state.sum()).backward()
    assert all_same_bits(inputs.values(), before.values())
    pool = call.pop("initial_state").detach()
    with torch.no_grad():
        assert all_same_bits([dw.prefill(**call, state=pool), pool], [out, state])


def under_autocast(**call):
    with torch.autocast(call["q"].device.type, torch.bfloat16):
        return dw.gated_delta_rule(**call)


def compiled(backend):
    torch.compiler.reset()
    return torch.compile(lambda **call: dw.gated_delta_rule(**call), fullgraph=True, dynamic=True, backend=backend)


WAYS = {
    "autocast": lambda: under_autocast,
    "checkpoint": lambda: functools.partial(checkpoint, dw.gated_delta_rule, use_reentrant=False),
    "aot_eager": lambda: compiled("aot_eager"),
    "inductor": lambda: compiled("inductor"),
}


@pytest.mark.parametrize("way", [pytest.param(x, marks=[pytest.mark.slow] * (x == "inductor")) for x in WAYS])
def test_the_same_bits_in_every_way(hardware, sizes, way):
    function = WAYS[way]()
    for stance, edges in (("default", (0, 9, 11, 30, 33, 35)), ("fail_on_recompile", (0, 1, 2, 3, 3, 9, 50))):
        with torch.compiler.set_stance(stance):
            got = gradients(call := layer(hardware, edges, **sizes), function)
        assert all_same_bits(got.values(), gradients(call).values())


@pytest.mark.parametrize("kind", ["gdn", "kda"])
def test_the_same_bits_from_run_to_run_on_a_full_gpu(cuda, kind):
    """A race shows only where workgroups compete."""
    call = layer(cuda, (0, 2500, 2500, 2563, 4096), kind=kind, inputs=BF16, heads=(16, 32), dims=(128, 128))
    first = gradients(call)
    assert all(all_same_bits(gradients(call).values(), first.values()) for _ in range(4))


@pytest.mark.slow
def test_opcheck(hardware, sizes):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls[function] = args
            return function(*args, **kwargs)

    calls, operator = {}, torch.ops.deltawave.gated_delta_rule.default
    with Recorder():
        dw.gated_delta_rule(**leaves(layer(hardware, **sizes))[0])
    assert set(torch.library.opcheck(operator, calls[operator]).values()) == {"SUCCESS"}


def test_an_input_that_changed_before_the_backward_pass(cpu):
    call, _ = leaves(layer(cpu))
    out, _ = dw.gated_delta_rule(**call)
    call["cu_seqlens"][1] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_other_derivatives_are_refused(cpu):
    call, inputs = leaves(layer(cpu))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(dw.gated_delta_rule(**call)[0].sum(), inputs["v"], create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        dw.gated_delta_rule(**layer(cpu) | {"v": forward_ad.make_dual(*[call["v"].detach()] * 2)})
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda v: dw.gated_delta_rule(**layer(cpu) | {"v": v}), *[(call["v"].detach(),)] * 2)
    with pytest.raises(NotImplementedError, match=r"no derivative under torch\.func"):
        torch.func.grad(lambda v: dw.gated_delta_rule(**layer(cpu) | {"v": v})[0].sum())(call["v"].detach())


@pytest.mark.parametrize("result", [0, 1])
def test_gradients_with_a_batch_or_a_tangent_are_refused(cpu, result):
    call, _ = leaves(layer(cpu))
    x = dw.gated_delta_rule(**call)[result]
    backward, ones = functools.partial(torch.autograd.grad, x, call["v"], retain_graph=True), torch.ones(2, *x.shape)
    for batched in (functools.partial(backward, is_grads_batched=True), torch.vmap(backward)):
        with pytest.raises(NotImplementedError, match="no batch of gradients"):
            batched(ones)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        backward(forward_ad.make_dual(ones[0], ones[1]))


@pytest.mark.parametrize(
    ("loss", "plain"),
    [
        (torch.sgn, torch.sign),
        (lambda x: x.gather(1, torch.zeros_like(x[:, :1]).long(), sparse_grad=True), lambda x: x[:, :1]),
        (torch._neg_view, torch.neg),
    ],
    ids=["zeros without memory", "sparse", "negated lazily"],
)
def test_gradients_in_each_form_that_autograd_gives(cpu, loss, plain):
    call, inputs = leaves(layer(cpu))
    for x in dw.gated_delta_rule(**call):
        got, want = (torch.autograd.grad(f(x).sum(), [*inputs.values()], retain_graph=True) for f in (loss, plain))
        assert all(map(torch.equal, got, want))


def with_conv(**changes):
    return lambda call: {"conv": dataclasses.replace(call["conv"], **{x: f(call["conv"]) for x, f in changes.items()})}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"q": x["q"][0, 0]}, ValueError, "^q has shape"),
        (lambda x: {"q": x["q"].sum()}, ValueError, "^q has shape"),
        (lambda x: {"q": None}, TypeError, "^q is None"),
        (lambda x: {"v": x["v"][0]}, ValueError, "^v has shape"),
        (lambda x: {"v": x["v"].double()}, TypeError, "^v has type torch.float64"),
        (lambda x: {"initial_state": x["initial_state"][:1]}, ValueError, "^initial_state has shape"),
        (lambda x: {"initial_state": x["initial_state"].mT}, ValueError, "^initial_state has shape"),
        (lambda x: {"cu_seqlens": [0, 9, 30]}, TypeError, "^cu_seqlens is a list"),
        (lambda x: {"cu_seqlens": x["cu_seqlens"].flip(0)}, ValueError, r"^cu_seqlens\[1\] is 9"),
        (lambda x: {"cu_seqlens": x["cu_seqlens"][:0]}, ValueError, r"^cu_seqlens has shape \[0\]"),
        (lambda x: {"gate": (1, 2)}, TypeError, "^gate is a tuple"),
        (lambda x: {"scale": "1"}, TypeError, "^scale is '1'"),
        (with_conv(state=lambda x: x.state[:1]), ValueError, "^conv.state has shape"),
        (with_conv(state=lambda x: None, weight=lambda x: x.weight[:, None]), ValueError, "^conv.weight has shape"),
    ],
)
def test_bad_arguments_are_named(cpu, change, error, message):
    with pytest.raises(error, match=message):
        dw.gated_delta_rule(**(call := layer(cpu)) | change(call))


def test_a_journals_pool_is_refused(cpu):
    """Its pending tokens would reach the forward pass, and not the backward one."""
    call = layer(cpu)
    journal = dw.Journal(call["initial_state"], key_heads=1)
    with pytest.raises(ValueError, match=r"^initial_state lies in a journal's pool"):
        dw.gated_delta_rule(**call)
    del journal


@pytest.mark.parametrize("operation", [dw.decode, dw.prefill])
@pytest.mark.parametrize("compiles", [False, True])
def test_inference_calls_run_but_give_no_gradient(cpu, operation, compiles):
    call = make_call(cpu)
    want, twin = operation(**copy.deepcopy(call)), copy.deepcopy(call)
    call["gate"].dt_bias.requires_grad_()
    torch.compiler.reset()
    step = torch.compile(lambda: operation(**call), fullgraph=True, backend="aot_eager") if compiles else None
    out = step() if compiles else operation(**call)
    assert same_bits(out, want)
    with pytest.raises(NotImplementedError, match=r"no gradient; to train, call deltawave\.gated_delta_rule"):
        out.sum().backward()
    assert not call["state"].requires_grad
    assert operation(**twin | {"k": padded(twin["k"], step=2).requires_grad_()}).requires_grad
    assert not operation(**twin).requires_grad


@pytest.mark.parametrize("operation", [dw.decode, dw.prefill])
def test_inference_calls_refuse_a_tangent(cpu, operation):
    operation(**(call := make_call(cpu)))
    before = call["state"].clone()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        operation(**call | {"v": forward_ad.make_dual(call["v"], call["v"])})
    assert same_bits(call["state"], before)


def test_an_output_that_is_given_can_be_used_again(cpu):
    call = make_call(cpu)
    call["q"].requires_grad_()
    whole, halves = torch.empty_like(call["v"]), torch.empty(2, *call["v"].shape)
    for out in (whole, halves[0], halves[1], whole, halves[0]):
        result = dw.decode(**call, out=out)
        assert same_bits(result, 1 * out)
        assert (result is out) == (out is whole)
        with pytest.raises(NotImplementedError, match="no gradient"):
            result.sum().backward()


def test_a_profile_counts_each_pass_once_by_name(cpu):
    gradients(call := make_training(cpu, 3))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gradients(call)
    names = [event.name for event in profile.events()]
    assert [names.count(x) for x in ("deltawave::gated_delta_rule", "GatedDeltaRuleBackward")] == [1, 1]
