"""Runs the examples of the README, of docs/data.md and of docs/python.md, as a reader would."""

import numpy as np
import pytest
from helpers import code_blocks


@pytest.fixture
def ill(tmp_path, monkeypatch):
    """Writes made-up files in the form of the heart disease data, and gives the labels of the last hospital."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for hospital in ("cleveland", "hungarian", "switzerland", "va"):
        stage = rng.choice([0, 0, 1, 3], 60)
        cells = rng.normal(100 + 12 * (stage > 0)[:, None], 10, (60, 13)).round(1).astype(str)
        cells[rng.random(cells.shape) < 0.05] = "?"
        np.savetxt(f"processed.{hospital}.data", np.column_stack([cells, stage]), "%s", ",")
    return stage > 0


def names_after(examples):
    names = {}
    for example in examples:
        exec(example.replace("steps=201", "steps=20"), names)
    return names


def test_the_readme_classifies_the_new_site():
    names = names_after(code_blocks("README.md"))
    assert (names["labels"] == names["table"].ill[600:]).mean() > 0.85


def test_the_examples_run_and_agree(ill):
    names = names_after(code_blocks("docs/data.md") + code_blocks("docs/python.md", "Training and predicting"))
    assert (names["labels"] == ill).mean() > 0.9
    assert (names["logits"].argmax(1).numpy() == names["later_labels"]).all()
    assert (names["later_labels"] == ill).mean() > 0.9
    assert "and 30 labels" in names["taught"].summary
    assert len(names["scores"]) == 5 and names["scores"]["mean"].min() > 75
    assert names["search"].best_score_ > 0.9
    assert names["importances"].importances.shape == (13, 5)
