"""Tables of features, and vectors in their own units, from training to an export."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import records_of

from domainbed_daerm import load
from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.data.standardizing import standardized
from domainbed_daerm.settings.declared import Settings

SMALL = {"mlp_width": 16, "lr": 0.01}
READING = ["--columns", "label=ill,domain=site", "--drop", "id"]


def patients(rows=240):
    """The pulse tells who is ill. The income is noise, and drowns it unless it is scaled."""
    rng = np.random.default_rng(0)
    ill = rng.integers(0, 2, rows)
    columns = {
        "id": np.arange(rows),
        "income": rng.normal(50_000, 9000, rows).round(),
        "ward": rng.choice(["01", "02", "east", "west", "north"], rows),
        "pulse": np.where(rng.random(rows) < 0.05, np.nan, rng.normal(60 + 25 * ill, 5).round(1)),
        "ill": np.array(["no", "yes"])[ill],
        "site": np.resize(["a", "b", "c"], rows),
    }
    return pd.DataFrame(columns)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = patients()
    frame.to_csv("t.csv", index=False, na_rep="?", sep=";", decimal=",")
    return frame


@pytest.fixture
def trained(daerm, table):
    flags = ["--algorithm", "DAMatch", "--steps", 40, "--hparams", SMALL | {"proto_steps": 2}]
    return daerm("train", "t.csv", *READING, "--test_envs", "c", *flags, "--output_dir", "run")


def predicted(daerm, frame, *flags, model="run"):
    frame.to_csv("new.csv", index=False)
    printed = daerm("predict", model, "new.csv", "--probabilities", "--output", "p.csv", "--overwrite", *flags)
    return pd.read_csv("p.csv"), printed


def test_every_command_gives_a_table_the_same_answers(daerm, table, trained, tmp_path):
    assert "pulse   numbers from" in trained
    site = table[table.site == "c"]
    predictions, _ = predicted(daerm, site[["pulse", "id", "ward", "income"]])
    assert (predictions.label.to_numpy() == site.ill).mean() > 0.9
    assert predictions.path[0] == "new.csv, line 2"

    # The model remembers which columns held the label and the domain.
    daerm("evaluate", "run", "t.csv", "--test_envs", "c", "--output", "scores.csv")
    selected = max(records_of(tmp_path / "run"), key=lambda record: record["val_acc"])
    assert pd.read_csv("scores.csv").accuracy[0] == pytest.approx(selected["test_acc"], abs=1e-4)
    daerm("consistency", "run", "--repeats", 1)
    assert pd.read_csv("run/consistency.csv").accuracy.iloc[-1] == pytest.approx(100 * selected["test_acc"], abs=1e-2)

    assert "Name one of 'a', 'b', 'c'" in daerm("export", "run", "--support", "t.csv", "--output", "m.pt2", code=2)
    daerm("export", "run", "--support", "t.csv", "--test_envs", "c", "--class_mix", "support", "--output", "m.pt2")
    steps = json.loads((tmp_path / "m.pt2.json").read_text())["preprocessing"]
    coded = site.assign(ward=site.ward.map(steps["categories"]["ward"].index))
    logits = torch.export.load("m.pt2").module()(torch.tensor(coded[steps["columns"]].to_numpy(np.float32)))
    np.testing.assert_allclose(logits.softmax(1)[:, 1], predictions.p_yes, atol=1e-4)


def test_a_new_site_may_differ_from_the_training_table(daerm, table, trained):
    site = table[table.site == "c"].drop(columns="ill")
    _, printed = predicted(daerm, site.assign(ward="01"))
    assert "Warning: The column" not in printed  # `01` is still text, though no word stands beside it.

    with_new_ward, printed = predicted(daerm, site.assign(ward="annex"))
    assert "'ward' has the categories 'annex'" in printed
    without_ward, _ = predicted(daerm, site.assign(ward=None))
    assert with_new_ward.equals(without_ward)

    site[["ward", "site"]].to_csv("few.csv", index=False)
    assert "lacks the columns 'income', 'pulse'" in daerm("predict", "run", "few.csv", "--output", "q.csv", code=2)

    _, printed = predicted(daerm, site.assign(pulse=1000 * site.pulse))
    assert "Site 'c': The columns 'pulse' count as missing" in printed
    _, printed = predicted(daerm, site.assign(pulse=np.where(site.id == 5, -99_999, site.pulse)))
    assert "-99999 in 'pulse' (new.csv, line 3)" in printed and "units" not in printed


def test_kept_columns_reach_the_output_as_they_were_written(daerm, table, trained):
    site = table[table.site == "c"].assign(id=lambda rows: rows.id.map("{:05}".format), label="=1+1")
    plain, _ = predicted(daerm, site)
    predicted(daerm, site, "--keep", "id,pulse,label")
    written = pd.read_csv("p.csv", dtype={"id": str})
    assert written.id.tolist() == site.id.tolist() and set(written.input_label) == {"'=1+1"}
    np.testing.assert_array_equal(written.pulse, site.pulse)
    assert written[plain.columns].equals(plain)
    assert "--keep names 'age'" in daerm("predict", "run", "new.csv", "--keep", "age", "--output", "q.csv", code=2)


def test_a_model_remembers_what_stood_for_missing(daerm, table):
    table.fillna({"pulse": 70.05}).to_csv("t.csv", index=False)
    flags = ["--na_values", "-1,pulse=70.05", "--algorithm", "ERM", "--steps", 2, "--output_dir", "run"]
    assert f"; {table.pulse.isna().sum()} missing" in daerm("train", "t.csv", *READING, *flags)
    assert predicted(daerm, table.fillna({"pulse": 70.05}))[0].equals(predicted(daerm, table)[0])


@pytest.mark.parametrize("file", ["t.npz", "t.parquet"])
def test_labels_that_are_digits_as_text_come_back_as_text(daerm, table, file):
    table = table.assign(label=np.where(table.ill == "yes", "1", "0"), domain=table.site)
    np.savez("t.npz", x=table[["income"]], y=table.label.to_numpy(str), domain=table.site.to_numpy(str))
    table[["income", "label", "domain"]].to_parquet("t.parquet")
    daerm("train", file, "--algorithm", "ERM", "--steps", 1, "--output_dir", "run")
    assert load("run").labels.tolist() == ["0", "1"]


def test_the_output_stays_short_for_many_sites(daerm, table):
    many = patients(1800).assign(site=np.arange(1800) // 12)
    many["pulse"] = many.pulse.mask(many.site % 3 == 0)
    many.to_csv("many.csv", index=False)
    outputs = [
        daerm("dataset", "show", "many.csv", *READING),
        daerm("train", "many.csv", *READING, "--algorithm", "ERM", "--steps", 1, "--output_dir", "run"),
        daerm("predict", "run", "many.csv", "--output", "p.csv"),
        daerm("evaluate", "run", "many.csv", "--labels", "--output", "e.csv"),
    ]
    assert max(map(len, outputs)) < 5000


def test_a_comparison_knows_its_table_whichever_domain_is_held_out(daerm, table):
    flags = ["--algorithms", "ERM", "--n_trials", 1, "--steps", 2, "--hparams", SMALL, "--command_launcher", "local"]
    flags += ["--peers", "LogisticRegression"]
    command = ["compare", "t.csv", *READING, *flags, "--output_dir", "runs"]
    daerm(*command)
    assert "3 runs, of which 3 are finished" in daerm(*command)
    table.replace("west", "westward").to_csv("t.csv", index=False)  # Each cell keeps its category's number.
    assert "differ in the data" in daerm(*command, code=2)


def test_domainbeds_own_erm_gets_the_table_standardised(daerm, table, stock_train, domainbed, monkeypatch):
    from domainbed_daerm.plugin.datasets import extend

    daerm("dataset", "add", "Patients", "t.csv", *READING)
    monkeypatch.setattr(domainbed.datasets, "DATASETS", list(domainbed.datasets.DATASETS))
    monkeypatch.setattr(domainbed.datasets, "Patients", None, raising=False)
    del domainbed.datasets.Patients
    extend(domainbed.datasets)
    run = stock_train("Patients", "ERM", SMALL, steps=40, test_envs=2)
    assert records_of(run)[-1]["env2_in_acc"] > 0.85

    training = table[table.site != "c"]
    transform = load(run).intake.transform
    np.testing.assert_allclose(transform.means, training[["income", "pulse"]].mean(), rtol=1e-6)
    site = table[table.site == "c"]
    predictions, _ = predicted(daerm, site, model=run)
    assert (predictions.label.to_numpy() == (site.ill == "yes")).mean() > 0.85


def test_a_model_of_arrays_takes_a_table_in_order(daerm, table):
    whole = table.dropna()
    features = whole[["income", "pulse"]]
    np.savez("t.npz", x=features.to_numpy(), y=whole.ill.to_numpy(str), domain=whole.site.to_numpy(str))
    daerm("train", "t.npz", "--algorithm", "ERM", "--steps", 40, "--hparams", SMALL, "--output_dir", "run")
    predictions, _ = predicted(daerm, whole[["id", "income", "pulse"]], "--drop", "id")
    assert (predictions.label.to_numpy() == whole.ill).mean() > 0.9

    features.to_csv("bare.csv", index=False, header=False)
    assert "no header" in daerm("predict", "run", "bare.csv", "--output", "q.csv", code=2)
    flags = ["--columns", "label=ill,domain=site", "--drop", "id,ward", "--output", "q.csv"]
    assert "'pulse' has a missing cell" in daerm("predict", "run", "t.csv", *flags, code=2)
    assert "no text or missing cells" in daerm("evaluate", "run", "t.csv", *flags, code=2)


def test_a_gain_over_a_run_from_before_standardising_is_marked(daerm, table, trained, tmp_path):
    flags = ["--algorithm", "ERM", "--steps", 40, "--hparams", SMALL, "--output_dir", "runs/erm"]
    daerm("train", "t.csv", *READING, "--test_envs", "c", *flags)
    (tmp_path / "run").rename("runs/match")
    assert "standardize" not in daerm("report", "runs")

    (tmp_path / "runs/erm/provenance.json").unlink()
    records = tmp_path / "runs/erm/results.jsonl"
    records.write_text(records.read_text().replace('"standardized": true', '"standardized": false'))
    assert "differ in standardize" in daerm("report", "runs")


NOISE = np.random.default_rng(0).normal(size=(200, 50))
SCALES = {
    "standard": (NOISE, False),
    "rectified features": (np.maximum(NOISE - 1, 0), False),
    "unit length": (NOISE / np.linalg.norm(NOISE, axis=1, keepdims=True), False),
    "large": (1000 * NOISE, True),
    "tiny": (1e-5 * NOISE, True),
    "far from zero": (5 + 0.1 * NOISE, True),
    "unequal": (NOISE * np.geomspace(0.01, 3, 50), True),
}


@pytest.mark.parametrize("x, needs_it", SCALES.values(), ids=SCALES)
def test_only_arrays_that_need_it_are_standardised_unless_the_setting_says(tmp_path, x, needs_it):
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(200) % 2, domain=np.arange(200) // 100)
    dataset = open_dataset(str(tmp_path / "a.npz"), Settings())
    for setting, is_expected in ((None, needs_it), (True, True), (False, False)):
        settings = Settings(standardize=setting)
        held_out = standardized(dataset, dataset.domains[:1], settings).domains[1].inputs.read(np.arange(100))
        if is_expected:
            np.testing.assert_allclose(held_out, (x[100:] - x[:100].mean(0)) / x[:100].std(0), atol=1e-4)
        else:
            np.testing.assert_array_equal(held_out, np.float32(x[100:]))
