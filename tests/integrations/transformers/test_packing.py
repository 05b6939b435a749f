"""Sequences that share a row give what they give apart."""

import sys

import pytest
import torch

import deltawave as dw

from support.models import FAMILIES, VERSION, close, launches, prompts, small_model, transformers

LENGTHS = 15, 1, 24
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
MARKS = {
    "position_ids": POSITIONS,
    "cu_seq_lens_q": torch.tensor([0, 15, 16, 40], dtype=torch.int32),
    "seq_idx": (POSITIONS == 0).cumsum(1).int() - 1,
}
IDS = prompts(rows=1, tokens=40)["input_ids"]
SPARSE = "qwen4", "qwen4_moe", "qwen4_exp", "glm5_next"


def apart(model, ids=IDS, lengths=LENGTHS):
    return torch.cat([model(piece.to(model.device)).logits for piece in ids.split(lengths, 1)], dim=1)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_each_mark_alone(hardware, family, monkeypatch):
    if family in SPARSE and VERSION < (5, 26):
        pytest.skip("its sparse attention cannot yet keep sequences apart")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    want, ids = apart(model := small_model(family, hardware.device)), IDS.to(hardware.device)
    dw.patch(model)
    for name, mark in MARKS.items():
        got, count = launches(lambda: model(ids, **{name: mark.to(hardware.device)}).logits)  # noqa: B023
        close(got, want)
        assert count == 2


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3_5", torch.float64), ("qwen3_5", torch.float32), ("kimi_linear", torch.float32)]
)
def test_gradients(hardware, family, dtype, monkeypatch, recwarn):
    """Only float64 is left to transformers."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    ours, theirs = (small_model(family, hardware.device).to(dtype).train() for _ in range(2))
    getattr(dw.patch(ours), "activation_checkpointing_enable", ours.gradient_checkpointing_enable)()
    for logits in (ours(IDS.to(ours.device), position_ids=POSITIONS.to(ours.device)).logits, apart(theirs)):
        logits.square().mean().backward()
    close(*(torch.cat([x.grad.flatten() for x in model.parameters()]) for model in (ours, theirs)))
    assert any("deltawave leaves" in str(x.message) for x in recwarn) == (dtype is torch.float64)


@pytest.mark.skipif(VERSION < (5, 26), reason="its sparse attention cannot yet keep sequences apart")
def test_gradients_through_ngram_embeddings(cpu):
    ours, theirs = dw.patch(small_model("qwen4_exp")), small_model("qwen4_exp")
    for logits in (ours(IDS, position_ids=POSITIONS).logits, apart(theirs)):
        logits.square().mean().backward()
    close(*(torch.cat([x.grad.flatten() for x in model.model.layers[0].parameters()]) for model in (ours, theirs)))


@pytest.mark.parametrize(("version", "rows", "needed"), [("5.25.1", 1, "transformers 5.26"), ("5.26.0", 2, "all seq")])
def test_what_sparse_attention_cannot_keep_apart_is_refused(cpu, monkeypatch, version, rows, needed):
    model = dw.patch(small_model("glm5_next"))
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(ValueError, match=f"sparse attention needs {needed}"):
        model(IDS.view(rows, -1), position_ids=POSITIONS.view(rows, -1))


@torch.no_grad()
def test_several_rows_with_padding_around_their_sequences(cpu):
    model, ids = small_model("qwen3_5"), IDS.view(2, 20)
    positions = torch.tensor([[*range(8), *range(12)], [0, 0, *range(6), 0, *range(7), 0, 0, 0, 0]])
    mask = torch.tensor([[1] * 20, [0, 0, *[1] * 6, 0, *[1] * 7, 0, 0, 0, 0]])
    want = apart(model, ids[mask > 0][None], [8, 12, 6, 7])
    close(dw.patch(model).lm_head(model.model(ids, mask, positions).last_hidden_state)[mask > 0], want[0])
    mask[0, 3] = 0
    with pytest.raises(ValueError, match="hides tokens within a packed sequence"):
        model(ids, mask, positions)


@torch.no_grad()
def test_what_transformers_own_collator_makes(cpu):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch, model = collate([{"input_ids": x[0].tolist()} for x in IDS.split(LENGTHS, 1)]), small_model("olmo_hybrid")
    want = apart(model)
    close(dw.patch(model)(**batch).logits, want)


@torch.no_grad()
def test_a_cache_takes_one_sequence_in_a_row(cpu):
    model, name = dw.patch(small_model("qwen3_5")), "past_key_values" if VERSION < (5, 24) else "cache"
    with pytest.raises(ValueError, match="a cache holds one sequence for each row"):
        model(IDS, position_ids=POSITIONS, **{name: transformers.DynamicCache(config=model.config)})
    whole = model(IDS, cu_seq_lens_q=torch.tensor([0, 40]))
    assert whole[name].get_seq_length() == 40
    assert torch.equal(whole.logits, model(IDS).logits)


@pytest.mark.parametrize("needs_gradients", [False, True])
@pytest.mark.slow
def test_a_compiled_model(cpu, needs_gradients):
    want = apart(model := small_model("qwen3_5"))
    with torch.set_grad_enabled(needs_gradients):
        got = torch.compile(dw.patch(model), backend="eager")(IDS, position_ids=POSITIONS).logits
    close(got, want)
    assert got.requires_grad == needs_gradients


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
@torch.no_grad()
def test_the_padding_of_a_static_cache_is_no_packing(cpu, family):
    model, options = small_model(family), {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    want = model.generate(**prompts(), **options)
    assert torch.equal(dw.patch(model).generate(**prompts(), **options), want)


@pytest.mark.parametrize("change", [lambda x: x // 2, lambda x: x.clamp(max=12), lambda x: 3 * x])
@torch.no_grad()
def test_positions_that_repeat_or_skip_are_no_packing(cpu, change):
    model, positions = small_model("qwen3_5"), change(torch.arange(40)[None])
    want = model(IDS, position_ids=positions).logits
    close(dw.patch(model)(IDS, position_ids=positions).logits, want)


@torch.no_grad()
def test_positions_of_three_axes(cpu):
    model, image = small_model("qwen3_5"), torch.arange(40).repeat(3, 1, 1)
    image[:, 0, 5:9] = 5 + torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1]])
    want = [apart(model), model(IDS, position_ids=image).logits]
    for positions, logits in zip((POSITIONS.expand(3, 1, 40), image), want, strict=True):
        close(dw.patch(model)(IDS, position_ids=positions).logits, logits)


@pytest.mark.filterwarnings("ignore:deltawave leaves")
@torch.no_grad()
def test_a_layer_that_is_left_to_transformers(cpu, monkeypatch):
    module = sys.modules[type(model := small_model("qwen3_5")).__module__]
    monkeypatch.setattr(module, "l2norm", lambda x, *arguments, **options: x / 4)
    want = apart(model)
    close(dw.patch(model)(IDS, position_ids=POSITIONS).logits, want)


@pytest.mark.slow
@torch.no_grad()
def test_compiled_code_refuses_a_cache_too(cpu):
    model, name = dw.patch(small_model("qwen3_5")), "past_key_values" if VERSION < (5, 24) else "cache"
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(IDS, position_ids=torch.arange(40)[None], **{name: transformers.DynamicCache(config=model.config)})
    with pytest.raises(RuntimeError, match="a cache holds one sequence for each row"):
        compiled(IDS, position_ids=POSITIONS, **{name: transformers.DynamicCache(config=model.config)})
