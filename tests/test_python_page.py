"""Runs the examples of the README and of docs/python.md, one after the other, as a reader would."""

import numpy as np
import pandas as pd
import pytest
from helpers import code_blocks


@pytest.fixture
def ill(tmp_path, monkeypatch):
    """Writes a heart.csv, and gives its labels."""
    rng = np.random.default_rng(0)
    ill = rng.integers(2, size=240)
    table = pd.DataFrame({"age": rng.normal(45 + 20 * ill, 4).round(), "chol": rng.normal(240, 50, 240).round()})
    table["chol"] = table["chol"].astype(str).mask(rng.random(240) < 0.1, "?")
    table["ill"] = ill
    table["hospital"] = np.repeat(["cleveland", "hungarian", "va"], 80)
    table.to_csv(tmp_path / "heart.csv", index=False)
    monkeypatch.chdir(tmp_path)
    return ill


def names_after(page):
    names = {}
    for example in code_blocks(page):
        exec(example.replace("steps=201", "steps=50"), names)
    return names


def test_the_readme_classifies_the_new_site(ill):
    assert (names_after("README.md")["labels"] == ill[160:]).mean() > 0.9


def test_the_examples_run_and_agree(ill):
    names = names_after("docs/python.md")
    assert (names["labels"] == ill[160:]).mean() > 0.9
    assert (names["logits"].argmax(1).numpy() == names["later_labels"]).all()
    assert (names["later_labels"] == ill[160:]).mean() > 0.9
    assert "and 30 labels" in names["taught"].summary
    assert names["results"]["test_score"].min() > 0.9
