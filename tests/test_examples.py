"""What the README and examples/ show."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_qwen_layer_matches_transformers(hardware):
    pytest.importorskip("transformers")
    assert runpy.run_path(str(ROOT / "examples" / "qwen3_5_layer.py"))["main"](hardware.device) == 0


def code_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["docs/journal.md", "docs/integrations.md"])
def test_the_manuals_whole_examples_run(page):
    (example,) = (block for block in code_in(page) if block.startswith("import"))
    exec(example, names := {})
    assert names["out"].isfinite().all()


def test_the_readmes_code_runs(monkeypatch):
    from models import prompts, small_model

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda name: small_model("qwen3_5"))
    names = {}
    for block in code_in("README.md"):
        exec(block, names)
    assert "forward" in vars(names["model"].model.layers[0].linear_attn)
    assert names["model"].generate(**prompts(), max_new_tokens=2).shape == (3, 22)
    assert names["out"].shape == (4, 32, 128)
    assert names["state"].flatten(1).any(1).nonzero().flatten().tolist() == sorted(names["slots"].tolist())
