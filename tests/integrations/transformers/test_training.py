"""A patched model trains on our kernels, and gets transformers' own gradients."""

import os
import subprocess
import sys
import warnings

import peft
import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import deltawave as dw

from support.models import FAMILIES, VERSION, close, linear_layers, prompts, small_model, transformers
from support.paths import ROOT

pytestmark = pytest.mark.filterwarnings("error:deltawave leaves")
CACHE = "past_key_values" if VERSION < (5, 24) else "cache"


@pytest.fixture(autouse=True)
def _exact_convs(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def close_gradients(ours, theirs, tolerance=1e-3):
    for (name, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        if other.grad is None:  # As an indexer's, which only chooses tokens.
            assert mine.grad is None
        elif not name.endswith("mlp.gate.weight"):  # With one expert to a token, it is only rounding.
            close(mine.grad, other.grad, tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients(hardware, family):
    models = dw.patch(small_model(family, hardware.device)), small_model(family, hardware.device)
    for model in models:
        model.train()(**prompts(hardware.device)).logits.square().mean().backward()
    close_gradients(*models)


def test_gradients_pass_through_a_cache(hardware):
    """transformers' own would not: it overwrites the state that its first call saved."""
    ours, theirs = dw.patch(small_model("qwen3_5", hardware.device)), small_model("qwen3_5", hardware.device)
    ids = prompts(hardware.device, rows=1)["input_ids"]
    cache = {CACHE: transformers.DynamicCache(config=ours.config)}
    parts = [ours(part, **cache).logits for part in ids[:, :-1].split([2, 1, 16], 1)]
    torch.cat(parts, 1).square().mean().backward()
    (logits := theirs(ids).logits)[:, :-1].square().mean().backward()
    close_gradients(ours, theirs)
    with torch.no_grad():
        close(ours(ids[:, -1:], **cache).logits, logits[:, -1:])


@pytest.mark.parametrize("between", ["a reset", "a reset without gradients", "a pass without gradients"])
def test_a_cache_passes_no_gradient_to_values_that_it_no_longer_holds(cpu, between):
    models, ids = [dw.patch(small_model("qwen3_5")) for _ in range(2)], prompts(rows=1)["input_ids"]
    for model, records_first in zip(models, (True, False), strict=True):
        cache = transformers.DynamicCache(config=model.config)
        with torch.set_grad_enabled(records_first):
            first = model(ids, **{CACHE: cache}).logits
        if between == "a reset" and records_first:
            first.sum().backward()
            model.zero_grad()
        with torch.set_grad_enabled(between == "a reset"):
            cache.reset() if "reset" in between else model(ids, **{CACHE: cache})
        model(ids.flip(1), **{CACHE: cache}).logits.square().mean().backward()
    close_gradients(*models)


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_with_packed_rows(hardware, tmp_path, lora):
    """The unpatched model gets the same sequences padded, one to a row."""
    rows = [{"input_ids": x[x > 0].tolist()} for x in prompts()["input_ids"]]

    def padded(batch):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(x["input_ids"]) for x in batch], batch_first=True)
        return {"input_ids": ids, "labels": ids.where(ids > 0, -100)}

    def train(model, collator):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")) if lora else model
        options = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.5, "logging_steps": 1, "save_strategy": "no"}
        options |= {"use_cpu": hardware.device == "cpu", "remove_unused_columns": False}
        arguments = transformers.TrainingArguments(tmp_path, **options)
        (trainer := transformers.Trainer(model, arguments, collator, rows)).train()
        assert model.device.type == torch.device(hardware.device).type
        return torch.tensor([[x["loss"], x["grad_norm"]] for x in trainer.state.log_history[:3]])

    ours = train(dw.patch(small_model("qwen3_5", hardware.device)), transformers.DataCollatorWithFlattening())
    torch.testing.assert_close(ours, train(small_model("qwen3_5", hardware.device), padded), rtol=1e-3, atol=0)
    assert ours[-1, 0] < ours[0, 0]


def test_autocast(hardware):
    """Of one layer: through the whole of so small a model, transformers' own gradients are off by a fifth."""
    models = dw.patch(small_model("qwen3_5", hardware.device)), small_model("qwen3_5", hardware.device)
    ours, theirs = (linear_layers(model)[0] for model in models)
    x, d_out = torch.randn(2, 3, 40, 32).to(hardware.device)
    with torch.autocast(x.device.type, torch.bfloat16):
        out = ours(x)
    assert out.dtype is torch.bfloat16
    out.backward(d_out), theirs(x).backward(d_out)
    close(*(torch.cat([x.grad.flatten() for x in layer.parameters()]) for layer in (ours, theirs)), 5e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("qwen3_5", ("linear_key_head_dim", "linear_value_head_dim")), ("kimi_linear", ("linear_head_dim",))],
    ids=["gdn", "kda"],
)
def test_a_real_head_size_in_bf16_with_packed_rows(hardware, family, sizes):
    """The original runs each sequence apart, with the same weights in f32."""
    models = [small_model(family, hardware.device, dtype=torch.bfloat16, **dict.fromkeys(sizes, 128)) for _ in range(2)]
    ours, theirs = linear_layers(dw.patch(models[0]))[0], linear_layers(models[1].float())[0]
    x, d_out = torch.randn(2, 1, 300, 32).to(hardware.device, torch.bfloat16)
    ours(x, cu_seq_lens_q=torch.tensor([0, 130, 132, 300], device=x.device)).backward(d_out)
    torch.cat([theirs(piece) for piece in x.float().split([130, 2, 168], 1)], 1).backward(d_out.float())
    close_gradients(ours, theirs, 5e-2)


def loss_of(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def on_each_rank(rank, folder):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "deltawave leaves")
    whole, replicated, sharded = (dw.patch(small_model("qwen3_5")).train() for _ in range(3))
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    ids = prompts(rows=2)["input_ids"]
    loss_of(whole, ids).backward()
    replicated = DistributedDataParallel(replicated)
    loss_of(replicated, ids[rank, None]).backward()
    close_gradients(replicated, whole)
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=distributed.init_device_mesh("cpu", (2,)))
    loss_of(sharded, ids[rank, None]).backward()
    for mine, other in zip(sharded.parameters(), whole.parameters(), strict=True):
        close(mine.grad.full_tensor(), other.grad, 1e-3)
    distributed.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp2_on_two_processes_match_one(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment) for rank in range(2)]
    assert [rank.wait(300) for rank in ranks] == [0, 0]


if __name__ == "__main__":
    on_each_rank(int(sys.argv[1]), sys.argv[2])
