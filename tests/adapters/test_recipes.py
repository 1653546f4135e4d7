"""The values of `calibrate`, and adapters that users register."""

import sys

import pytest
import torch
from helpers import TINY, code_blocks, flipping_domains, save_npz

from domainbed_daerm import Adapter, DaermError, load, register_adapter
from domainbed_daerm.adapters.base import steps_named

EXAMPLE = code_blocks("docs/python.md", "An algorithm of your own")[1]


@pytest.mark.parametrize(
    "calibrate, corrections, before, after",
    [
        ("none", [], [], []),
        ("both", ["moments", "classes"], [], []),
        ("offset + safe_classes", ["offset", "classes"], [], []),
        ("tent+t3a", [], ["tent", "t3a"], []),
        ("adabn+classes+t3a", ["classes"], ["adabn"], ["t3a"]),
    ],
)
def test_a_value_names_its_corrections_and_its_adapters_in_order(calibrate, corrections, before, after):
    steps = steps_named(calibrate)
    assert [name for name in ("offset", "moments", "classes") if getattr(steps, name)] == corrections
    assert [[adapter.name for adapter in part] for part in (steps.before, steps.after)] == [before, after]


@pytest.mark.parametrize(
    "recipe, message",
    [
        ("moments+clases", "Did you mean 'classes'"),
        ("None", "Did you mean 'none'"),
        ("moments,classes", "Join several with +"),
        ("classes+", "Unknown adapter ''"),
        ("auto+classes", "'auto' must stand alone"),
    ],
)
def test_a_bad_recipe_is_refused_before_the_data_is_read(recipe, message, daerm, tmp_path):
    flags = ["--hparams", {"calibrate": recipe}, "--test_envs", 0, "--output_dir", tmp_path / "run"]
    assert message in daerm("train", tmp_path / "absent.npz", *flags, code=2)


@pytest.mark.parametrize(
    "name, message",
    [(None, "needs a `name`"), ("a+b", "needs a `name`"), ("auto", "cannot be one of"), ("t3a", "already has")],
)
def test_an_adapter_needs_a_usable_name(name, message):
    with pytest.raises(DaermError, match=message):
        register_adapter(type("Mine", (Adapter,), {"name": name, "__module__": "mine"}))


@pytest.mark.parametrize("algorithm", ["ERM", "DAMatch"])
def test_the_documented_adapter_serves_training_and_the_stored_model(algorithm, daerm, tmp_path, monkeypatch):
    assert len(EXAMPLE.splitlines()) <= 15
    file = tmp_path / f"adapter_for_{algorithm}.py"
    file.write_text(EXAMPLE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("DAERM_IMPORT", str(file))
    data = save_npz(tmp_path / "d.npz", flipping_domains([0, 0, 0]))
    x = torch.randn(60, 8) + 1

    logits = {}
    for recipe in ("none", "training_mix"):
        flags = ["--algorithm", algorithm, "--hparams", TINY | {"calibrate": recipe}, "--test_envs", 0, "--steps", 1]
        daerm("train", data, *flags, "--output_dir", tmp_path / recipe)
        model = load(tmp_path / recipe)
        logits[recipe] = model.adapt(x)(x).cpu()

    training_mix = model.trained.calibrator.class_mix.cpu()
    shift = (training_mix / logits["none"].softmax(1).mean(0)).log()
    assert shift.abs().max() > 1e-3
    torch.testing.assert_close(logits["training_mix"], logits["none"] + shift)
