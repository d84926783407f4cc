"""The fine-tuning recipe, on a tiny random model."""

import warnings
from pathlib import Path

import pytest
import torch
import transformers

from recipes.finetune import compare
from recipes.finetune.data import Text
from tests import wandb_files
from tests.recipes.test_recipes import ROOT, run

TEXT = "Größe ≤ 1, said the critic.\n" * 40


@pytest.fixture(autouse=True)
def tiny(isolated):
    sizes = {"vocab_size": 384, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained("tiny")
    transformers.ByT5Tokenizer().save_pretrained("tiny")
    Path("my text.txt").write_text(TEXT, encoding="utf-8")


@pytest.mark.parametrize("config", sorted(ROOT.glob("recipes/finetune/*.yaml")), ids=lambda path: path.stem)
def test_growth_is_capped_or_else_raises_the_alert(config, monkeypatch, capsys):
    options = ["--data.pretrained=tiny", "--data.file=my text.txt", "--trainer.max_steps=25", "--trainer.devices=1"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(monkeypatch, "finetune", f"--config={config}", *options)
    assert "Largest growth" in capsys.readouterr().out
    rows = wandb_files.history(Path("runs", f"finetune_{config.stem}"))
    growth = max(row.get("lipschitz/growth_max", 0) for row in rows)
    has_alerted = any("times its first reading" in str(warning.message) for warning in caught)
    assert (growth > 1.25 and has_alerted) if "no_control" in config.stem else (1 <= growth < 1.12 and not has_alerted)


def test_a_text_as_windows_saves_it_gives_the_same_tokens():
    Path("saved.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(*(Text("tiny", file).train_dataloader().dataset for file in ("saved.txt", "my text.txt")))


def test_the_default_text_needs_no_download():
    assert len(Text("tiny").train_dataloader()) > 100


@pytest.mark.parametrize(
    ("content", "message"),
    [(TEXT.encode("utf-16"), "a text in UTF-8"), (b"Short.", "7 tokens"), (None, "No such file")],
)
def test_a_file_that_will_not_do_is_refused(content, message):
    if content:
        Path("own.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Text("tiny", "own.txt")


def test_the_comparison_shows_which_runs_alert(monkeypatch, capsys):
    options = ["--pretrained=tiny", "--seeds=1", "--data.file=my text.txt", "--trainer.max_steps=25"]
    monkeypatch.setattr("sys.argv", ["compare", *options])
    compare.main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    alerts = {row[0]: row[-1].isdigit() for row in rows}
    assert [alerts[name] for name in ("Full", "Full, capped", "LoRA", "LoRA, capped")] == [True, False, True, False]
    assert Path("runs/compare/finetune.png").exists()
