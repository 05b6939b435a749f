"""`generate` with a journal, and in CUDA graphs."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch

import deltawave as dw
from deltawave.integrations.transformers import cache, journalled
from deltawave.runtime.devices import running_on

from support.backends import fresh
from support.models import VERSION, close, prompts, small_model, transformers

pytestmark = pytest.mark.filterwarnings("error:deltawave leaves")
takes_tokens_back = pytest.mark.skipif(VERSION < (5, 26), reason="the original takes drafts back wrongly, or cannot")
CACHE = "past_key_values" if VERSION < (5, 24) else "cache"
GREEDY = {"max_new_tokens": 20, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
"""Long enough for a fold, and for tokens to be pending after it."""


@pytest.fixture(autouse=True)
def _exact_inference(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.fixture
def anywhere(monkeypatch):
    monkeypatch.setattr(journalled, "_pays", lambda state, least_bytes: True)


def pair(family="qwen3_5", device="cpu", journal=True):
    theirs = small_model(family, device)
    return dw.patch(copy.deepcopy(theirs), journal=journal), theirs


def generated(model, **options):
    """The result, and how many calls named a journal."""
    with mock.patch.object(cache, "decode", wraps=cache.decode) as decode:
        result = model.generate(**prompts(model.device) | GREEDY | options)
    return result, sum("journal" in call.kwargs for call in decode.call_args_list)


def same(got, want):
    assert torch.equal(got.sequences, want.sequences)
    close(torch.stack(got.logits), torch.stack(want.logits))
    same_entry(got[CACHE].layers[0], want[CACHE].layers[0])


def same_entry(got, want):
    assert (type(got), vars(got).keys()) == (type(want), vars(want).keys())
    close(got.recurrent_states[0], want.recurrent_states[0])
    close(got.conv_states[0][..., 1:], want.conv_states[0][..., 1:])
    assert getattr(got, "cumulative_length_linear", 0) == getattr(want, "cumulative_length_linear", 0)


@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_every_step_takes_the_journal_and_the_cache_comes_back_whole(hardware, anywhere, family):
    ours, theirs = pair(family, hardware.device)
    got, calls = generated(ours)
    same(got, generated(theirs)[0])
    assert calls == 2 * 19


@pytest.mark.parametrize("spare", [0, 1])
def test_a_gpu_takes_it_from_a_size_on(simulator, monkeypatch, spare):
    (ours, theirs), options = pair(), prompts(rows=1, tokens=2) | {"max_new_tokens": 2}
    monkeypatch.setattr(journalled, "LEAST_BYTES", 4 * 16 * 24 * 4 + spare)
    got, calls = generated(ours, **options)
    same(got, generated(theirs, **options)[0])
    assert calls == (0 if spare else 2)


def test_a_cpu_takes_none_without_drafts(cpu, monkeypatch):
    monkeypatch.setattr(journalled, "LEAST_BYTES", 0)
    assert generated(pair()[0], max_new_tokens=2)[1] == 0


def test_beams_and_the_callers_own_cache_go_without(cpu, anywhere):
    ours, theirs = pair()
    ways = [dict, lambda: {"num_beams": 3}, lambda: {CACHE: transformers.DynamicCache(config=ours.config)}]
    for way in ways:
        (got, calls), (want, _) = (generated(model, max_new_tokens=6, **way()) for model in (ours, theirs))
        same(got, want)
        assert bool(calls) == (way is dict)


MEDDLING = {
    "read": lambda entry, model: entry.recurrent_states[0].clone(),
    "read the conv's": lambda entry, model: entry.conv_states[0][..., 1:].clone(),
    "replace": lambda entry, model: setattr(entry, "recurrent_states", {0: torch.ones(3, 4, 16, 24)}),
    "reset": lambda entry, model: entry.reset(),
    "reorder": lambda entry, model: entry.reorder_cache(torch.tensor([2, 0, 0])),
    "copy": lambda entry, model: copy.deepcopy(entry),
    "pickle": lambda entry, model: pickle.loads(pickle.dumps(entry)),
    "unpatch": lambda entry, model: dw.unpatch(model) and None,
}


@pytest.mark.parametrize("meddle", MEDDLING)
def test_a_hook_finds_the_cache_up_to_date(cpu, anywhere, meddle):
    def run(model):
        def hook(_, args, out):
            if out[CACHE].get_seq_length() == 23:
                seen.append(MEDDLING[meddle](out[CACHE].layers[0], model))

        seen = []
        model.register_forward_hook(hook)
        return *generated(model, max_new_tokens=6), *seen

    (got, calls, ours), (want, _, theirs) = map(run, pair())
    same(got, want)
    assert calls == (6 if meddle == "unpatch" else 8)
    if theirs is not None:
        (close if torch.is_tensor(theirs) else same_entry)(ours, theirs)


def drafted_by(model, drafts=4):
    """Options for an assistant that is right about half the time."""
    assistant = copy.deepcopy(model)
    noise = torch.randn(assistant.lm_head.weight.shape, generator=torch.Generator().manual_seed(2))
    assistant.lm_head.weight += 0.05 * noise.to(model.device)
    assistant.generation_config.update(num_assistant_tokens=drafts, assistant_confidence_threshold=0.0)
    return prompts(model.device, rows=1) | {"assistant_model": assistant}


def passes_of(model):
    """A list that gets the number of tokens in each of its passes."""
    passes = []
    model.register_forward_pre_hook(lambda _, args, given: passes.append(given["input_ids"].shape[1]), with_kwargs=True)
    return passes


@takes_tokens_back
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
@pytest.mark.parametrize("way", ["assistant", "lookup"])
def test_on_a_cpu_every_pass_of_drafts_takes_the_journal(cpu, family, way):
    ours, theirs = pair(family)
    lookup = prompts(rows=1) | {"prompt_lookup_num_tokens": 5}
    options = (drafted_by(theirs) if way == "assistant" else lookup) | {"max_new_tokens": 40}
    passes = passes_of(ours)
    got, calls = generated(ours, **options)
    same(got, generated(theirs, **options)[0])
    assert calls == 2 * len(passes[1:])
    assert sum(passes[1:]) > 40  # Some were taken back.


@takes_tokens_back
def test_on_a_gpu_drafts_go_without(simulator):
    ours, theirs = pair()
    options = drafted_by(theirs, drafts=1) | prompts(rows=1, tokens=4) | {"max_new_tokens": 3}
    passes = passes_of(ours)
    got, calls = generated(ours, **options)
    same(got, generated(theirs, **options)[0])
    assert (len(passes) > 1, calls) == (True, 0)


@takes_tokens_back
@pytest.mark.parametrize(("tokens", "drafts"), [(1, 4), (20, 4), (20, journalled.DRAFT_DEPTH)])
def test_a_patched_assistant_a_short_prompt_and_long_drafts(cpu, tokens, drafts):
    """An assistant's `crop` takes back several passes, which no journal can."""
    ours, theirs = pair()
    options = prompts(rows=1, tokens=tokens) | {"max_new_tokens": 40}
    assisted = [drafted_by(model, drafts) | options for model in (ours, theirs)]
    dw.patch(assisted[0]["assistant_model"])  # Without a `generate` of ours, its passes are within the model's call.
    passes = [passes_of(model) for model in (ours, theirs)]
    same(generated(ours, **assisted[0])[0], generated(theirs, **assisted[1])[0])
    assert passes[0] == passes[1]


@takes_tokens_back
@pytest.mark.parametrize("name", ["recurrent_states", "conv_states", "recurrent_states_history"])
def test_a_hook_that_reads_before_drafts_are_taken_back_finds_them_all(cpu, name):
    def run(model):
        def hook(_, args, out):
            if len(passes) == 3:
                found = getattr(out[CACHE].layers[0], name)[0]
                seen.append(torch.stack(list(found))[..., 1:].clone())

        passes, seen = passes_of(model), []
        model.register_forward_hook(hook)
        return *generated(model, **options), *seen

    models = pair()
    options = drafted_by(models[1])
    (got, calls, ours), (want, _, theirs) = map(run, models)
    same(got, want)
    assert calls > 4
    close(ours, theirs)


def test_an_interrupted_call_leaves_its_cache_whole(cpu, anywhere):
    def interrupted(model):
        def hook(_, args, out):
            if out[CACHE].get_seq_length() == 23:
                raise KeyboardInterrupt(out[CACHE].layers[0])

        model.register_forward_hook(hook)
        with pytest.raises(KeyboardInterrupt) as caught:
            generated(model)
        return caught.value.args[0]

    same_entry(*map(interrupted, pair()))


def test_the_choice_outlasts_a_copy_and_ends_with_the_patch(cpu, anywhere):
    model, theirs = pair()
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.lm_head.weight.zero_()
    for twin, undo in zip(twins, (dw.patch, dw.unpatch), strict=True):
        got, calls = generated(dw.patch(twin, journal=True) if undo is dw.patch else twin, max_new_tokens=2)
        same(got, generated(theirs, max_new_tokens=2)[0])
        assert calls == 2
        assert "generate" not in vars(undo(twin))
    theirs.generate = own = lambda: None
    assert dw.unpatch(dw.patch(theirs, journal=True)).generate is own
    with pytest.raises(ValueError, match="Qwen3_5TextModel, which has no `generate`"):
        dw.patch(model.model, journal=True)
    with pytest.raises(TypeError, match="journal"):
        dw.patch(model, journal="no")


def test_generate_keeps_its_signature_and_pickles_alone(cpu, anywhere):
    ours, theirs = pair()
    assert inspect.signature(ours.generate).parameters.keys() == inspect.signature(theirs.generate).parameters.keys()
    assert ours.generate.__doc__ == theirs.generate.__doc__
    options = prompts() | GREEDY | {"max_new_tokens": 2}
    same(pickle.loads(pickle.dumps(ours.generate))(**options), theirs.generate(**options))


def test_the_choice_is_made_and_undone_through_a_wrapper(cpu):
    model = pair()[0]
    wrapper = torch.compile(model, backend="eager")
    for undo in (dw.patch, dw.unpatch):
        dw.patch(wrapper, journal=True)
        assert journalled.is_wrapped(model)
        undo(wrapper)
        assert "generate" not in vars(model)


def test_a_cache_that_a_logits_processor_continues_goes_without(cpu, anywhere):
    def run(model):
        def processor(ids, scores):
            for tokens in (2, 1):
                other(ids[:, -tokens:], **{CACHE: own})
            seen.append(state.clone())
            return scores

        own, seen = other(**prompts())[CACHE], []
        state = own.layers[0].recurrent_states[0]
        generated(model, max_new_tokens=2, logits_processor=[processor])
        return torch.stack(seen)

    other = pair(journal=False)[0]
    close(*map(run, pair()))


def test_after_a_warm_up_no_journal_kernel_is_compiled(hardware, anywhere, monkeypatch):
    runtime, model = fresh(hardware), pair(device=hardware.device)[0]
    with running_on(runtime):
        dw.warm_up(model, assisted=VERSION >= (5, 26))
        monkeypatch.setattr(runtime, "_load", lambda kernel: pytest.fail(f"{kernel.name} was compiled"))
        assert generated(model, max_new_tokens=2)[1] == 2
        if VERSION >= (5, 26):
            assert bool(generated(model, **drafted_by(model))[1]) == (model.device.type == "cpu")


def test_a_step_is_one_graph_and_all_that_it_writes_can_be_in_a_cuda_graph(cpu, anywhere):
    def backend(graph, inputs):
        nodes = graph.graph.find_nodes(op="placeholder")
        calls = graph.graph.find_nodes(op="call_function", target=torch.ops.deltawave.decode.default)
        graphs.append((len(calls), [(node, x) for node, x in zip(nodes, inputs, strict=True) if "loan" in node.name]))
        return graph

    (ours, theirs), graphs = pair(), []
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    for _ in range(2):
        got = ours.generate(**prompts() | GREEDY, cache_implementation="static", compile_config=config)
        same(got, generated(theirs)[0])
    [(calls, written)] = graphs
    assert calls == 2
    assert any("cursors" in node.name for node, _ in written)
    assert all(x._dynamo_static_input_type and x.data_ptr() % 16 == 0 for _, x in written)


@pytest.mark.parametrize("journal", [False, True])
def test_steps_replay_one_cuda_graph(cuda, anywhere, journal):
    (ours, theirs), counters = pair(device=cuda.device, journal=journal), torch._dynamo.utils.counters
    want = generated(theirs)[0]
    torch.compiler.reset()
    counters.clear()
    replay = torch.cuda.CUDAGraph.replay
    for _ in range(2):
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
            same(ours.generate(**prompts(cuda.device) | GREEDY, cache_implementation="static"), want)
    assert replays.call_count == 19
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)
