"""The report on real runs of `daerm compare` and `daerm train`."""

import json
import re
import shlex

import numpy as np
import pytest
from helpers import TINY, flipping_domains, records_of, save_npz

QUICK = ["--steps", 3, "--hparams", TINY]


@pytest.fixture
def compare(daerm, tmp_path):
    def run(data, *flags, **options):
        local = ["--command_launcher", "local", "--peers", "--output_dir", tmp_path / "c"]
        return daerm("compare", data, *QUICK, "--n_trials", 1, *local, *flags, **options)

    return run


def table_of(printed, title):
    return printed.split(f"== {title}")[1].split("\n\n")[0].strip()


def selected_record(run):
    return max(records_of(run), key=lambda record: record["val_acc"])


def with_splits(path, test_only):
    """Three domains. Those named have only test rows."""
    arrays = dict(np.load(save_npz(path, flipping_domains([0, 1, 0]))))
    split = np.resize(["train", "train", "val", "test"], len(arrays["y"]))
    np.savez(path, **arrays, split=np.where(np.isin(arrays["domain"], test_only), "test", split))
    return path


def test_compare_and_report_agree_on_grouped_domains(compare, daerm, tmp_path):
    compared = compare(save_npz(tmp_path / "d.npz", flipping_domains([0, 1, 0])), "--groups", 2)
    reported = daerm("report", tmp_path / "c", "--selection", "training-domain")
    for title in ("d, by", "Gain"):
        assert table_of(reported, title).split("\nWarning")[0] == table_of(compared, title)
    groups = ["d0-and-1-more", "d1"]
    scores = [
        selected_record(tmp_path / f"c/ERM-trial0-without-{groups[env % 2]}")[f"env{env}_in_acc"] for env in range(3)
    ]
    assert table_of(reported, "Averages").splitlines()[2].split() == ["ERM", *[f"{100 * np.mean(scores):.1f}"] * 2]
    assert "fixed split" not in reported and "Empty" not in reported


def test_a_domain_of_test_rows_is_never_trained_on_and_is_scored_once(compare, daerm, tmp_path):
    compared = compare(with_splits(tmp_path / "d.npz", ["d2"]))
    records = [selected_record(tmp_path / f"c/ERM-trial0-without-d{env}") for env in range(3)]
    assert [record["args"]["test_envs"] for record in records] == [[0, 2], [1, 2], [2]]
    scores = [f"{100 * record[f'env{env}_in_acc']:.1f}" for env, record in enumerate(records)]
    assert table_of(compared, "d, by").splitlines()[2].split()[:4] == ["ERM", *scores]
    assert table_of(daerm("report", tmp_path / "c"), "d, by") == table_of(compared, "d, by")


def test_one_domain_with_train_rows_is_enough_to_compare_and_none_is_not(compare, tmp_path):
    assert "nothing to train on" in compare(with_splits(tmp_path / "d.npz", ["d0", "d1", "d2"]), code=2)
    printed = compare(with_splits(tmp_path / "d.npz", ["d1", "d2"]))
    assert re.search(r"is ahead on \d of 2", printed)


def test_compare_has_the_flags_that_it_advises(compare, tmp_path):
    data = save_npz(tmp_path / "d.npz", flipping_domains([0, 1], size=40))
    assert "--holdout_fraction" in compare(data, "--holdout_fraction", 0.01, code=2)
    compare(data, "--holdout_fraction", 0.5, "--check_all_images", "--algorithms", "CORAL")
    assert "--overwrite" in compare(data, "--holdout_fraction", 0.25, code=2)
    (tmp_path / "c/notes").mkdir()
    compare(data, "--holdout_fraction", 0.25, "--overwrite")
    assert records_of(tmp_path / "c/ERM-trial0-without-d0")[0]["args"]["holdout_fraction"] == 0.25
    assert (tmp_path / "c/notes").exists() and not list(tmp_path.glob("c/CORAL*"))


def test_validation_domains_are_never_shown_as_test_domains(daerm, tmp_path):
    data = save_npz(tmp_path / "d.npz", flipping_domains([0, 1, 0, 1]))
    daerm("train", data, *QUICK, "--val_envs", "d2", "--output_dir", tmp_path / "alone")
    printed = daerm("report", tmp_path / "alone")
    assert printed.count("== ") == 1 and printed.splitlines()[2].split()[:4] == ["d", "DAERM", "none", "2"]

    for algorithm in ("ERM", "DAERM"):
        flags = ["--algorithm", algorithm, "--val_envs", "d2", "--test_envs", "d3"]
        daerm("train", data, *QUICK, *flags, "--output_dir", tmp_path / "s" / algorithm)
    printed = daerm("report", tmp_path / "s")
    assert printed.splitlines()[2].split()[:4] == ["d", "DAERM", "3", "2"]
    gain = selected_record(tmp_path / "s/DAERM")["test_acc"] - selected_record(tmp_path / "s/ERM")["test_acc"]
    assert table_of(printed, "Gain").splitlines()[2].split()[:4] == ["d", "DAERM", "ERM", f"{100 * gain:.1f}"]


def test_the_command_of_a_run_that_holds_out_a_domain_named_with_a_dash_repeats_it(daerm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = dict(np.load(save_npz(tmp_path / "d.npz", flipping_domains([0, 1, 0]))))
    np.savez("d.npz", **arrays | {"domain": np.repeat(["-neg", "pos", "zero"], 200)})
    daerm("train", "d.npz", *QUICK, "--test_envs=-neg", "--output_dir", "run")
    words = shlex.split(json.loads((tmp_path / "run/provenance.json").read_text())["command"])
    daerm(*words[words.index("train") :])
    assert records_of(tmp_path / "repeated-run") == records_of(tmp_path / "run")
