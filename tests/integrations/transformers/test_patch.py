"""`patch`, `unpatch` and `warm_up`, on Hugging Face models."""

import copy
import pickle
import warnings

import pytest
import torch

import deltawave as dw
from deltawave.runtime.devices import running_on

from support.backends import fresh
from support.models import DISTINCT, FAMILIES, VERSION, close, launches, prompts, small_model, transformers

pytestmark = pytest.mark.filterwarnings("error:deltawave leaves")
every_family = pytest.mark.parametrize("family", FAMILIES)
takes_tokens_back = pytest.mark.skipif(VERSION < (5, 25), reason="transformers cannot yet crop a recurrent state")


@pytest.fixture(autouse=True)
def _exact_inference(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


def pair(family, device="cpu"):
    """Ours warns, and so fails the test, if it leaves a pass to transformers."""
    theirs = small_model(family, device)
    return dw.patch(copy.deepcopy(theirs)), theirs


def same_generation(models, **options):
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    } | options
    got, want = (model.generate(**copy.deepcopy(options)) for model in models)
    assert torch.equal(got.sequences, want.sequences)
    close(torch.stack(got.logits), torch.stack(want.logits))


@every_family
def test_left_padded_greedy_and_beam_search(hardware, family):
    models, inputs = pair(family, hardware.device), prompts(hardware.device)
    close(*(model(**inputs, use_cache=False).logits for model in models))
    assert launches(lambda: same_generation(models, **inputs))[1] == 2 * 8
    same_generation(models, **inputs, num_beams=3)


@every_family
def test_a_cache_goes_on_from_either_side_in_place(hardware, family):
    (ours, theirs), ids = pair(family, hardware.device), prompts(hardware.device, rows=1, tokens=30)["input_ids"]
    cache, logits, addresses = transformers.DynamicCache(config=ours.config), [], set()
    for model, piece in zip(
        (ours, ours, ours, theirs, theirs, ours, ours), ids.split([2, 1, 9, 1, 6, 1, 10], 1), strict=True
    ):
        logits.append(model(piece, **{"past_key_values" if VERSION < (5, 24) else "cache": cache}).logits)
        addresses.add(cache.layers[0].recurrent_states[0].data_ptr())
    close(torch.cat(logits, dim=1), theirs(ids).logits)
    assert (cache.get_seq_length(), len(addresses)) == (30, 1)
    assert getattr(cache.layers[0], "cumulative_length_linear", 30) == 30


@takes_tokens_back
@pytest.mark.parametrize("family", [*DISTINCT, "qwen4_exp"])
def test_assisted_generation(hardware, family):
    (ours, theirs), inputs = pair(family, hardware.device), prompts(hardware.device, rows=1)
    assistant = copy.deepcopy(ours)
    assistant.lm_head.weight += 0.05 * torch.randn_like(assistant.lm_head.weight)  # It is right about half the time.
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    want = theirs.generate(**inputs, max_new_tokens=16, do_sample=False)
    assert torch.equal(ours.generate(**inputs, max_new_tokens=16, do_sample=False, assistant_model=assistant), want)


@takes_tokens_back
@pytest.mark.parametrize("dropped", [0, 1, 3, 4])
def test_cropping_a_cache_that_records(cpu, dropped):
    (ours, theirs), ids = pair("qwen3_5"), prompts(rows=2, tokens=12)["input_ids"]
    cache = transformers.DynamicCache(config=ours.config)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    for piece in ids[:, :11].split([2, 8, 1], 1):
        ours(piece, cache=cache)
    cache.crop(-dropped)
    close(ours(ids[:, 11 - dropped :], cache=cache).logits, theirs(ids).logits[:, 11 - dropped :])


@pytest.mark.parametrize("family", DISTINCT)
def test_in_bf16_it_is_as_near_to_f32_as_the_original(hardware, family):
    (ours, theirs), inputs = pair(family, hardware.device), prompts(hardware.device, rows=1)
    want = theirs.bfloat16().float()(**inputs).logits
    errors = [(model.bfloat16()(**inputs).logits - want).norm(dim=-1).median() for model in (ours, theirs)]
    assert errors[0] <= 1.5 * errors[1]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4_exp"])
def test_only_that_model_changes_and_unpatch_leaves_no_trace(cpu, family):
    model, other, inputs = small_model(family), small_model(family), prompts()
    before, attributes = (
        model(**inputs).logits,
        [(type(x), set(vars(x)), len(x._forward_pre_hooks | x._forward_hooks)) for x in model.modules()],
    )
    assert dw.patch(dw.patch(model)) is model
    assert not torch.equal(model(**inputs).logits, before)
    assert torch.equal(other(**inputs).logits, before)
    assert list(model.state_dict()) == list(other.state_dict())
    assert torch.equal(dw.unpatch(dw.unpatch(model))(**inputs).logits, before)
    assert [
        (type(x), set(vars(x)), len(x._forward_pre_hooks | x._forward_hooks)) for x in model.modules()
    ] == attributes


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_patched_with_its_own_weights(cpu, duplicate):
    model = dw.patch(small_model("olmo_hybrid"))
    twin, want = duplicate(model), model(**prompts()).logits
    model.model.layers[0].linear_attn.A_log += 1
    assert torch.equal(twin(**prompts()).logits, want)


def test_gradients_in_float64_take_the_original_path_with_one_warning(cpu):
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = dw.patch(small_model("qwen3_5").double()), small_model("qwen3_5").double()
        for model in (*models, *models):
            model(**prompts()).logits.square().mean().backward()
    assert sum("torch.float64" in str(warning.message) for warning in caught) == 1
    assert torch.equal(*(model.model.layers[0].linear_attn.A_log.grad for model in models))


@pytest.mark.parametrize("patched_first", [False, True])
def test_offloaded_weights(cpu, patched_first):
    accelerate = pytest.importorskip("accelerate")
    model, want = small_model("kimi_linear"), small_model("kimi_linear")(**prompts()).logits
    accelerate.cpu_offload(dw.patch(model) if patched_first else model, "cpu")
    dw.warm_up(dw.patch(model))
    got = model(**prompts()).logits
    close(got, want)
    assert not torch.equal(got, want)
    assert torch.equal(dw.unpatch(model)(**prompts()).logits, want)


def test_a_cache_of_another_batch_is_refused(cpu):
    model = dw.patch(small_model("qwen3_5"))
    layer, cache = model.model.layers[0].linear_attn, transformers.DynamicCache(config=model.config)
    layer(torch.randn(3, 5, 32), cache)
    with pytest.raises(ValueError, match="the cache has 3 rows; it needs the input's 2"):
        layer(torch.randn(2, 4, 32), cache)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_float64_and_tracing_take_the_original_path(cpu):
    ours, theirs = (x.model.layers[0].linear_attn for x in (dw.patch(small_model("qwen3_5")), small_model("qwen3_5")))
    x = torch.randn(2, 4, 32)
    if torch.__version__ >= "2.11":  # 2.9 cannot trace the original's conv.
        with pytest.warns(UserWarning, match="jit.trace"):
            traced = torch.jit.trace(torch.nn.Sequential(ours), x.flip(0), check_trace=False)
        close(traced(x), theirs(x))
    with pytest.warns(UserWarning, match="float64"):
        assert torch.equal(ours.double()(x.double()), theirs.double()(x.double()))


def test_what_is_not_supported_says_what_is(monkeypatch):
    with pytest.raises(ValueError, match=r"a Linear, .* Qwen3-Next, .*Olmo-Hybrid, in transformers 5.17 or later"):
        dw.patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model is a str"):
        dw.patch("Qwen/Qwen3.5-4B")
    model = small_model("qwen3_5")
    monkeypatch.setattr("transformers.__version__", "5.16.1")
    with pytest.raises(ValueError, match=r"transformers has version 5.16.1; it needs 5.17 or later"):
        dw.patch(model)
    with pytest.raises(ValueError, match="no patched layer"):
        dw.warm_up(model)


def test_after_a_warm_up_nothing_is_compiled(hardware, monkeypatch):
    runtime, model = fresh(hardware), dw.patch(small_model("qwen3_5", hardware.device))
    assisted = VERSION >= (5, 26)
    with running_on(runtime):
        dw.warm_up(model, assisted=assisted)
        monkeypatch.setattr(runtime, "_load", lambda kernel: pytest.fail(f"{kernel.name} was compiled"))
        model.generate(**prompts(hardware.device, tokens=90), max_new_tokens=3, num_beams=2)
        model.generate(**prompts(hardware.device, rows=1, tokens=1), max_new_tokens=3)
        if assisted:
            model.generate(**prompts(hardware.device, rows=1), max_new_tokens=8, assistant_model=model)


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_generating_with_a_static_cache_is_one_graph(cpu, family):
    (ours, theirs), graphs = pair(family), []
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    torch.compiler.reset()
    for tokens in (20, 17):
        options = prompts(tokens=tokens) | {"max_length": 24, "return_dict_in_generate": True, "output_logits": True}
        got = ours.generate(**options, cache_implementation="static", compile_config=config)
        close(torch.stack(got.logits), torch.stack(theirs.generate(**options).logits))
    [graph] = graphs
    calls = [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
    # An earlier test's journal adds a witness to each call.
    assert [x for x in calls if "deltawave" in x and "witness" not in x] == ["deltawave.decode.default"] * 2


def test_a_patched_layer_compiles_into_one_graph(cpu):
    model, x = dw.patch(small_model("qwen3_5")), torch.randn(2, 5, 32)
    layer, caches = model.model.layers[0].linear_attn, [transformers.DynamicCache(config=model.config) for _ in "ab"]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for piece in x.split([3, 1, 1], 1):
        assert torch.equal(compiled(piece, caches[0]), layer(piece, caches[1]))
