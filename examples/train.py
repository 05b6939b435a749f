"""Train a small byte-level model of Qwen3.5's shape on Python's standard library, in a minute or two.

python examples/train.py model
python examples/generate.py model

Its linear-attention layers run on deltawave. The folder also gets each step's loss and time, in steps.json, which
benchmarks/loss_curves.py plots.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import corpus
import tokenizers
import torch
import transformers
from tqdm import trange
from transformers.convert_slow_tokenizer import bytes_to_unicode

import deltawave as dw


class Size(NamedTuple):
    layers: int
    hidden: int
    key_heads: int
    head_size: int
    rows: int
    tokens: int
    steps: int
    learning_rate: float


SIZES = {
    "cpu": Size(layers=4, hidden=128, key_heads=1, head_size=64, rows=8, tokens=128, steps=600, learning_rate=4e-3),
    "gpu": Size(layers=8, hidden=512, key_heads=2, head_size=128, rows=32, tokens=512, steps=600, learning_rate=2e-3),
}


def new_model(size: Size) -> transformers.PreTrainedModel:
    """As in Qwen3.5, three layers in four have the gated delta rule, with two value heads to a key head."""
    config = transformers.Qwen3_5TextConfig(
        vocab_size=256,
        hidden_size=size.hidden,
        intermediate_size=3 * size.hidden,
        num_hidden_layers=size.layers,
        layer_types=["linear_attention" if (i + 1) % 4 else "full_attention" for i in range(size.layers)],
        num_attention_heads=size.hidden // size.head_size,
        num_key_value_heads=1,
        head_dim=size.head_size,
        linear_num_key_heads=size.key_heads,
        linear_num_value_heads=2 * size.key_heads,
        linear_key_head_dim=size.head_size,
        linear_value_head_dim=size.head_size,
        tie_word_embeddings=True,
    )
    model = transformers.Qwen3_5ForCausalLM(config)
    for name, weight in model.named_parameters():
        # transformers' own values forget within a token, and a short run would never learn to use the state.
        if name.endswith("dt_bias"):
            torch.nn.init.uniform_(weight, -7.0, -3.0)
        elif name.endswith("conv1d.weight"):
            torch.nn.init.uniform_(weight, -0.5, 0.5)
    return model


def byte_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """A token's id is its byte."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({text: byte for byte, text in bytes_to_unicode().items()}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def train(model: transformers.PreTrainedModel, size: Size) -> Iterator[dict[str, float]]:
    generator, (text, _) = torch.Generator().manual_seed(0), corpus.load()
    optimizer = torch.optim.AdamW(model.parameters(), size.learning_rate, betas=(0.9, 0.95))
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, size.steps // 20, size.steps)
    for _ in (progress := trange(size.steps, unit="step", mininterval=1)):
        ids, start = corpus.sample(text, size.rows, size.tokens, generator).to(model.device), time.perf_counter()
        with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type != "cpu"):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        yield {"loss": loss.item(), "seconds": time.perf_counter() - start}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to save the model: a new folder, or an empty one")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", choices=SIZES, help="by default, the device's")
    parser.add_argument("--steps", type=int, help="by default, the size's")
    parser.add_argument(
        "--unpatched", action="store_true", help="train on transformers' own code, or FLA's, to compare"
    )
    options = parser.parse_args(arguments)
    if options.folder.exists() and (options.folder.is_file() or any(options.folder.iterdir())):
        parser.error(f"{options.folder} is in use; it needs to be a new folder, or an empty one")
    options.folder.mkdir(parents=True, exist_ok=True)
    size = SIZES[options.size or ("cpu" if options.device == "cpu" else "gpu")]
    torch.manual_seed(0)
    model = new_model(size).to(options.device).train()
    if not options.unpatched:
        dw.patch(model)
    steps = list(train(model, size._replace(steps=options.steps or size.steps)))
    model.save_pretrained(options.folder)
    (options.folder / "steps.json").write_text(json.dumps(steps))
    byte_tokenizer().save_pretrained(options.folder)


if __name__ == "__main__":
    main()
