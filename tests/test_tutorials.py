"""Runs the commands of both tutorials in order, on a few made-up pictures and with a tiny backbone."""

import csv
import json
import re
import shlex

import pytest
import timm
import torch
from helpers import code_blocks, image_tree, python
from safetensors.torch import save_file

SMALLER = {
    "transformers:facebook/dinov2-small --image_size 154": "test_resnet --backbone_weights tiny.safetensors "
    "--image_size 32",
    "--n_trials 3": "--n_trials 1",
    "compare office.npz": "compare office.npz --n_trials 1",
    "--steps 301": "--steps 31",
}
QUICK = ["--hparams", json.dumps({"proto_steps": 2})]


@pytest.fixture
def follow(daerm, tmp_path, monkeypatch):
    """Follows a page, and returns all that its commands printed."""
    monkeypatch.chdir(tmp_path)
    save_file(timm.create_model("test_resnet").state_dict(), "tiny.safetensors")

    def run(line):
        program, *words = shlex.split(line)
        if "--steps" in words and "--hparams" not in words:
            words += QUICK
        if program == "daerm":
            return daerm(*words)
        if program == "export":  # the `domainbed` fixture has set PYTHONPATH
            return ""
        assert program == "python"
        return python(*words).stdout

    def follow_page(name):
        commands = "".join(code_blocks(f"docs/{name}", "Tutorial", "sh")).replace("\\\n", "")
        for usual, smaller in SMALLER.items():
            commands = commands.replace(usual, smaller)
        return "".join(run(line) for line in commands.splitlines())

    return follow_page


def test_the_tutorial_on_sites_ends_with_right_predictions_and_an_export(follow, tmp_path):
    image_tree(tmp_path / "Office31", domains=("amazon", "dslr", "webcam"), count=15, side=32)
    printed = follow("sites.md")

    assert "Gain over the baseline" in printed
    assert "Read 30 inputs.\n  1 domain:" in printed  # evaluate names no shape, since the model has its own
    with open("predictions.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 30
    assert all(row["label"] in row["path"] for row in rows)
    names = {}
    exec(code_blocks("docs/sites.md")[0], names)
    assert names["label"] == names["path"].parent.name
    assert names["network"](torch.zeros(3, 3, 32, 32)).shape == (3, 2)


def test_the_tutorial_on_sweeps_ends_with_a_table_of_every_row(follow, domainbed, tmp_path):
    image_tree(tmp_path / "PACS", count=15, side=32)
    printed = follow("sweeps.md")

    assert re.search(r"^DAERM( +\d+\.\d \+/- \d+\.\d){3}", printed, re.M)
    table = (tmp_path / "table.tex").read_text(encoding="utf-8")
    assert all(row in table for row in ("DAERM", "DAControl", "DAMatch", r"mlp\_depth=1"))
