"""What the README and examples/ show."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_qwen_layer_matches_transformers(hardware):
    pytest.importorskip("transformers")
    assert runpy.run_path(str(ROOT / "examples" / "qwen3_5_layer.py"))["main"](hardware.device) == 0


def test_the_readmes_code_runs():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL):
        exec(block, names)
    assert names["out"].shape == (4, 32, 128)
    assert names["state"].flatten(1).any(1).nonzero().flatten().tolist() == sorted(names["slots"].tolist())
