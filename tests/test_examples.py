"""What the README and examples/ show."""

import math
import re
import runpy

import pytest
import torch

from support.paths import ROOT


def test_the_qwen_layer_matches_transformers(hardware):
    pytest.importorskip("transformers")
    assert runpy.run_path(str(ROOT / "examples" / "qwen3_5_layer.py"))["main"](hardware.device) == 0


def test_a_new_kernel_is_simulated_and_exported(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples" / "rms_norm_fp8.py"))["main"](tmp_path)
    assert "simulated gfx950: it agrees with torch" in capsys.readouterr().out
    assert "v_cvt_pk_fp8_f32" in (tmp_path / "rms_norm_fp8_kernel.s").read_text()


def test_the_new_kernel_is_launched(cuda, capsys):
    """Apart from its export, which needs AMD's linker."""
    example = runpy.run_path(str(ROOT / "examples" / "rms_norm_fp8.py"))
    fp8 = torch.float8_e4m3fnuz if cuda.target.fp8 == "fnuz" else torch.float8_e4m3fn
    example["check"]("GPU", *example["arguments"]("cuda", fp8, rows=4096))
    assert "it agrees with torch" in capsys.readouterr().out


@pytest.mark.slow
def test_a_trained_model_is_saved_loaded_and_patched(hardware, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
    train, generate = (runpy.run_path(str(ROOT / "examples" / name))["main"] for name in ("train.py", "generate.py"))
    arguments = [str(tmp_path), "--device", hardware.device]
    train([*arguments, "--size", "cpu", "--steps", "6"])
    assert generate([*arguments, "--tokens", "20", "--prompt", "naïve "]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("naïve ")
    assert float(printed.split()[-2]) < math.log(256) - 1
    with pytest.raises(SystemExit):
        train(arguments)
    assert "is in use" in capsys.readouterr().err


def code_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["docs/journal.md", "docs/integrations.md", "docs/language.md", "docs/training.md"])
def test_the_manuals_whole_examples_run(page):
    examples = [block for block in code_in(page) if block.startswith("import")]
    assert examples
    for example in examples:
        exec(example, names := {})
        assert names["out"].isfinite().all()


def test_the_readmes_code_runs(monkeypatch, tmp_path):
    from support.models import launches, prompts, small_model

    small_model("qwen3_5").save_pretrained(tmp_path / "Qwen" / "Qwen3.5-4B")
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in code_in("README.md"):
        exec(block, names)
    assert launches(lambda: names["model"].generate(**prompts(), max_new_tokens=2).shape) == ((3, 22), 4)
    assert names["out"].shape == (4, 32, 128)
    assert names["state"].flatten(1).any(1).nonzero().flatten().tolist() == sorted(names["slots"].tolist())
