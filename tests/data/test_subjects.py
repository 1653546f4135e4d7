"""Rows that belong to one subject, such as a patient."""

import numpy as np
import pandas as pd
import pytest
from helpers import image_tree, records_of
from hypothesis import given
from hypothesis import strategies as st

from domainbed_daerm import DaermError, fit, load
from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.data.splits import Splits, cut_between_subjects
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.reading import Reading

BY_PATIENT = ["--columns", "subject=patient"]


def visits():
    """Each patient's five rows are nearly alike, and the label is random. Only a leak lets validation beat chance."""
    rng = np.random.default_rng(0)
    patient = np.repeat(range(200), 5)
    table = pd.DataFrame(rng.normal(size=(200, 20))[patient] + 0.05 * rng.normal(size=(1000, 20))).add_prefix("g")
    return table.assign(label=rng.integers(2, size=200)[patient], domain=patient % 4, patient=patient + 1000)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    visits().to_csv("t.csv", index=False)
    return visits()


def test_validation_no_longer_sees_the_patients_that_were_trained_on(daerm, table, tmp_path):
    flags = ["--algorithm", "ERM", "--steps", 100]
    assert "--columns subject=patient" in daerm("train", "t.csv", *flags, "--output_dir", "refused", code=2)
    assert "--columns subject=patient" in daerm("train", "t.csv", "--drop", "patient", *flags, "--output_dir", "leaky")
    assert "each of 200 subjects on one side" in daerm("train", "t.csv", *BY_PATIENT, *flags, "--output_dir", "run")
    assert records_of(tmp_path / "leaky")[-1]["val_acc"] > 0.95
    assert records_of(tmp_path / "run")[-1]["val_acc"] < 0.7

    features = table.filter(like="g")
    by_name = fit(table, algorithm="ERM", steps=100, subjects="patient", quiet=True)
    of_arrays = fit(features.to_numpy(), table.label, table.domain, "ERM", 100, subjects=table.patient, quiet=True)
    for model in (by_name, of_arrays):
        np.testing.assert_allclose(model.predict_proba(features), load("run").predict_proba(features), atol=1e-5)


def test_what_is_constant_for_a_subject_is_no_copy_of_the_label():
    table = visits()
    table["weight"] = table.groupby("patient").g0.transform("first")
    assert "weight" in fit(table, algorithm="ERM", steps=1, subjects="patient", quiet=True).intake.columns.names


def test_a_support_shares_no_patient_with_the_rows_that_are_scored(daerm, table):
    dataset = open_dataset("t.csv", Settings(), Reading(columns="subject=patient"))
    splits = Splits.of(dataset, [0], [1], 0.2, trial_seed=3)
    for in_split, out_split in zip(splits.ins, splits.outs):
        assert set(table.patient[in_split.inputs.rows]).isdisjoint(table.patient[out_split.inputs.rows])
        assert (len(in_split), len(out_split)) == (200, 50)

    # The model remembers the column. A label of another row of the same patient would give the answer away.
    daerm("train", "t.csv", *BY_PATIENT, "--algorithm", "ERM", "--steps", 20, "--test_envs", 0, "--output_dir", "run")
    assert "subjects on one side" in daerm("evaluate", "run", "t.csv", "--test_envs", 0, "--output", "scores.csv")


def test_domainbeds_own_split_keeps_them_together(daerm, table, stock_train, domainbed, monkeypatch):
    from domainbed_daerm.plugin.datasets import extend

    daerm("dataset", "add", "Visits", "t.csv", *BY_PATIENT)
    monkeypatch.setattr(domainbed.datasets, "DATASETS", list(domainbed.datasets.DATASETS))
    monkeypatch.setattr(domainbed.datasets, "Visits", None, raising=False)
    del domainbed.datasets.Visits
    extend(domainbed.datasets)
    record = records_of(stock_train("Visits", "ERM", {"mlp_depth": 3, "lr": 0.003}, steps=100, test_envs=3))[-1]
    assert np.mean([record[f"env{env}_in_acc"] for env in range(3)]) > 0.95
    assert np.mean([record[f"env{env}_out_acc"] for env in range(3)]) < 0.7


def test_a_manifests_subjects_reach_its_features(daerm, tmp_path):
    import timm
    from safetensors.torch import save_file

    manifest = pd.DataFrame(image_tree(tmp_path, count=4, side=32), columns=["path", "label", "domain"])
    manifest.assign(patient=manifest.index // 2).to_csv(tmp_path / "m.csv", index=False)
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "w.safetensors")
    backbone = ["--backbone", "test_resnet", "--backbone_weights", tmp_path / "w.safetensors", "--image_size", 32]
    daerm("features", tmp_path / "m.csv", *BY_PATIENT, *backbone, "--output", tmp_path / "f.npz")
    dataset = open_dataset(str(tmp_path / "f.npz"), Settings())
    assert np.concatenate([domain.subjects for domain in dataset.domains]).tolist() == list(manifest.index // 2)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda table: table.assign(domain=table.index % 4), "200 subjects have rows in several domains"),
        (lambda table: table.assign(split=np.resize(["train", "val"], 1000)), "several of the data's own splits"),
        (lambda table: table.assign(patient=table.domain), "so few inputs or subjects"),
        (lambda table: table.assign(patient=table.patient.shift()), "1 rows have no subject"),
    ],
)
def test_subjects_that_no_split_can_keep_together_are_refused(change, message):
    with pytest.raises(DaermError, match=message):
        fit(change(visits()), algorithm="ERM", subjects="patient", quiet=True)


@given(st.lists(st.integers(0, 8), min_size=2), st.randoms(use_true_random=False), st.integers(1, 10))
def test_a_cut_parts_no_subject_and_loses_no_row(subjects, random, out_size):
    subjects = np.array(subjects)
    rows = np.array(random.sample(range(len(subjects)), len(subjects)))
    in_rows, out_rows = cut_between_subjects(rows, subjects, out_size)
    assert sorted([*in_rows, *out_rows]) == sorted(rows)
    assert set(subjects[in_rows]).isdisjoint(subjects[out_rows])
    assert len(in_rows) > 0 and (len(out_rows) > 0) == (len(set(subjects)) > 1)
