"""The files in fixtures/ were written by the release that introduced each format. Never regenerate them."""

import dataclasses
import json
import shutil
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, records_of
from hypothesis import given, settings
from hypothesis import strategies as st

from domainbed_daerm import DaermError, load
from domainbed_daerm.data.intake import Intake
from domainbed_daerm.data.readers.arrays import read_arrays
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.reading import Reading
from domainbed_daerm.storage import catalog, tensors
from domainbed_daerm.storage.files import home
from domainbed_daerm.storage.pruning import ledgers_in
from domainbed_daerm.storage.upgrades import BEFORE_DECLARED

V1, V2 = ROOT / "tests/fixtures/v1", ROOT / "tests/fixtures/v2"
V3 = ROOT / "tests/fixtures/v3"
V4 = ROOT / "tests/fixtures/v4"
MODELS = ["DAERM.safetensors", "DAERMPlus.safetensors", "ERM.safetensors", "DACORAL.pkl", "DAERMPlus.pkl"]
MODELS += ["centred.safetensors"]


def logits_of(path):
    x = torch.from_numpy(np.load(V1 / "data.npz")["x"][:20])
    return load(path).adapt(x, "support")(x)[:3]


@pytest.mark.parametrize(
    "path", [*(V1 / name for name in MODELS), *sorted(V2.glob("[DE]*.*"))], ids=lambda p: f"{p.parent.name}/{p.name}"
)
def test_stored_models_still_predict_the_same(path):
    expected = torch.tensor(json.loads(path.with_name("logits.json").read_text())[path.name])
    if load(path).trained.calibrator is None:
        torch.testing.assert_close(logits_of(path), expected, atol=1e-4, rtol=1e-4)
    else:  # its recipe has become weights, and it is now no surer than its network
        assert torch.equal(logits_of(path).argmax(1), expected.argmax(1))


def test_a_dataset_entry_and_unfinished_run_of_version_2_still_work(daerm, tmp_path, monkeypatch):
    shutil.copytree(V2, tmp_path, dirs_exist_ok=True)
    shutil.copytree(V2 / "datasets", home() / "datasets")
    shutil.copy(V1 / "data.npz", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert "d2" in daerm("dataset", "show", "Flips") and catalog.entries()["Flips"].reading["allow_suspect"]
    assert "Resuming at step 11" in daerm("train", "--config", "job.json", "--output_dir", "unfinished")
    unbroken = json.loads((V2 / "logits.json").read_text())["last loss"]
    assert records_of(tmp_path / "unfinished")[-1]["loss"] == pytest.approx(unbroken, rel=1e-3)


def test_a_stored_dataset_entry_and_unfinished_run_still_work(daerm, tmp_path, monkeypatch):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)
    shutil.copytree(V1 / "datasets", home() / "datasets")
    monkeypatch.chdir(tmp_path)
    assert catalog.entries()["Flips"].domains == ["d0", "d1", "d2"]
    assert "Resuming at step 11" in daerm("train", "--config", "job.json", "--output_dir", "unfinished")
    records = records_of(tmp_path / "unfinished")
    assert [record["step"] for record in records] == [0, 10, 20]
    # It began with other defaults than today's, and keeps them.
    assert records[-1]["hparams"].items() >= {"centred_scale": None, **BEFORE_DECLARED, **records[0]["hparams"]}.items()
    assert records[-1]["hparams"]["proto_redraw"] == 16


@pytest.mark.parametrize("folder", [V1, V2], ids=["v1", "v2"])
def test_stored_features_keep_their_names_order_and_backbone(folder):
    dataset = read_arrays(folder / "features.npz", Settings(), Reading())
    assert (dataset.names, dataset.classes) == (["z", "a"], ["dog", "cat"])
    assert dataset.preprocessing.backbone == "resnet18.a1_in1k"
    assert dataset.preprocessing.weights_digest is None and dataset.preprocessing.is_for_images
    assert [domain.labels.tolist() for domain in dataset.domains] == [[1, 0], [1]]
    assert dataset.domains[1].inputs.read(np.array([0])).tolist() == [[4, 5]]


def test_a_later_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(tensors.VERSIONS, "model", 99)
        tensors.write_tensors(tmp_path / "m.safetensors", "model", {}, {})
    with pytest.raises(DaermError, match="Upgrade"):
        load(tmp_path / "m.safetensors")


@settings(max_examples=150)
@given(
    st.sampled_from(["DAERMPlus.safetensors", "DACORAL.pkl"]),
    st.floats(0, 1, exclude_max=True),
    st.binary(max_size=4),
    st.booleans(),
)
def test_a_damaged_model_gives_the_right_answer_or_a_clear_error(tmp_path, name, where, patch, cut):
    content = (V1 / name).read_bytes()
    at = int(where * len(content))
    (tmp_path / name).write_bytes(content[:at] + patch + (b"" if cut else content[at + len(patch) :]))
    with suppress(DaermError):
        torch.testing.assert_close(logits_of(tmp_path / name), logits_of(V1 / name))


def test_features_of_version_3_know_their_weights_by_todays_digest():
    """They are those of fixtures/4f3b682/images, by the weights beside that folder."""
    made_by = read_arrays(V3 / "features.npz", Settings(), Reading()).preprocessing
    released = ROOT / "tests/fixtures/4f3b682"
    moved = dataclasses.replace(made_by, backbone_weights=str(released / "weights.safetensors"))
    assert len(made_by.weights_digest) == 64
    features = Intake((256,), moved, None).from_pictures(released / "images", torch.device("cpu"))
    np.testing.assert_allclose(features, np.load(V3 / "features.npz")["x"], atol=1e-3, rtol=1e-3)


def test_features_say_from_version_4_on_whether_they_were_computed_in_bfloat16():
    made_by = [read_arrays(folder / "features.npz", Settings(), Reading()).preprocessing for folder in (V3, V4)]
    assert [each.bf16 for each in made_by] == [False, True]
    assert dataclasses.replace(made_by[1], bf16=False) == made_by[0]


def test_a_comparison_and_provenance_of_version_2_know_their_data_by_todays_digest(daerm, tmp_path):
    folder = shutil.copytree(V3 / "comparison", tmp_path / "comparison")
    flags = ["--algorithms", "ERM", "--n_trials", 1, "--groups", 2, "--steps", 2, "--command_launcher", "local"]
    printed = daerm("compare", V1 / "data.npz", *flags, "--hparams", {"mlp_width": 4}, "--output_dir", folder)
    assert "2 runs, of which 2 are finished" in printed


@pytest.mark.parametrize(
    "name, offset, strengths, released_accuracy",
    [("DAMatch.safetensors", 0, [1, 0, 1, 0, 0, 0.5], 0.32), ("DAMatch.pkl", 1, [1, 1, 0, 1, 0, 0.5], 0.72)],
)
def test_models_of_version_3_keep_their_columns_and_their_recipe_as_weights(name, offset, strengths, released_accuracy):
    """Both recipes have the class step at full strength, and a temperature of 0.7."""
    site = pd.read_csv(V3 / "table.csv").query("domain == 'f'")
    model = load(V3 / name)
    assert model.trained.calibrator.column_steps.tolist() == [offset, 0]
    np.testing.assert_allclose(0.7 * model.trained.calibrator.weights.sum(1), strengths, atol=1e-6)
    assert np.mean(model.predict(site) == site.label) >= released_accuracy
    assert model.trained.settings.class_mix is None


def test_a_model_of_version_3_can_be_scored_with_other_values_of_calibrate(daerm, tmp_path):
    flags = ["--test_envs", "f", "--calibrate", "none", "both", "offset+classes", "t3a", "--output", tmp_path / "s.csv"]
    assert "columns are not matched" in daerm("evaluate", V3 / "DAMatch.safetensors", V3 / "table.csv", *flags)
    assert pd.read_csv(tmp_path / "s.csv")["calibrate=both"][0] > 0.25


def test_an_unfinished_run_of_version_3_ends_as_an_unbroken_one(daerm, tmp_path, monkeypatch):
    shutil.copytree(V3, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert "Resuming at step 61" in daerm("train", "--config", "job.json", "--output_dir", "unfinished")
    unbroken = json.loads((V3 / "probabilities.json").read_text())["last loss"]
    assert records_of(tmp_path / "unfinished")[-1]["loss"] == pytest.approx(unbroken, rel=1e-3)


@pytest.mark.parametrize("name, tolerance", [("DAMatch.safetensors", 1e-3), ("DAMatch.pkl", 0.03)])
def test_models_of_version_4_keep_their_straightened_columns_and_their_weights(name, tolerance):
    """The second model finds a narrow mix at this site. Its probabilities are recorded with no fading for that."""
    table = pd.read_csv(V3 / "table.csv")
    expected = json.loads((V4 / "probabilities.json").read_text())[name]
    np.testing.assert_allclose(load(V4 / name).predict_proba(table[table.domain == "f"])[:3], expected, atol=tolerance)


def test_an_unfinished_run_of_version_4_resumes_with_the_weights_that_it_had_fitted(daerm, tmp_path, monkeypatch):
    shutil.copytree(V4, tmp_path, dirs_exist_ok=True)
    shutil.copy(V3 / "table.csv", tmp_path)
    monkeypatch.chdir(tmp_path)
    printed = daerm("train", "--config", "job.json", "--output_dir", "unfinished")
    assert "Resuming at step 31" in printed and "rehearsals" not in printed
    weights = [load(path).trained.calibrator.weights for path in ("unfinished", "DAMatch.safetensors")]
    assert torch.equal(*weights)


def test_a_pruning_ledger_of_version_1_still_says_what_ran():
    (ledger,) = ledgers_in(V3)
    states = [entry.state for entry in ledger.jobs.values()]
    assert ledger.selection == "training-domain"
    assert (states.count("chosen"), states.count("stopped")) == (18, 12)
    assert all(entry.probes == [101] and entry.steps == 401 for entry in ledger.jobs.values())
