"""`--metric` in train, compare and report, on data with a rare class."""

import json

import numpy as np
import pytest
import torch
from helpers import TINY, records_of
from sklearn import metrics

from domainbed_daerm import load
from domainbed_daerm.settings.job import Job
from domainbed_daerm.training.preparation import open_for_job, prepare_on

QUICK = ["--steps", 21, "--checkpoint_freq", 4, "--hparams", TINY | {"table_network": False}]


def save_rare(path, one_class=()):
    """Three sites with a tenth of positives, but for those named, which have none."""
    rng = np.random.default_rng(0)
    domain = np.repeat(["a", "b", "c"], 200)
    y = (rng.random(600) < 0.1) & ~np.isin(domain, one_class)
    np.savez(path, x=rng.normal(size=(600, 4)) + y[:, None], y=y.astype(int), domain=domain)
    return path


def row_of(printed, title, algorithm="ERM"):
    lines = printed.split(f"== {title}")[1].split("\n\n")[0].splitlines()
    return next(line.split()[1:] for line in lines if line.startswith(f"{algorithm} "))


def best_of(run, key):
    return max(records_of(run), key=lambda record: record[key])


@pytest.mark.parametrize("metric", ["balanced", "auroc"])
def test_the_saved_model_is_the_best_by_the_metric_as_scikit_learn_computes_it(daerm, tmp_path, metric):
    data = save_rare(tmp_path / "d.npz")
    printed = daerm("train", data, *QUICK, "--algorithm", "ERM", "--metric", metric, "--output_dir", tmp_path / "run")
    best = best_of(tmp_path / "run", f"val_{metric}")
    assert metric == "balanced" or best["step"] != best_of(tmp_path / "run", "val_acc")["step"]
    assert f"Selected step {best['step']}:" in printed

    classifier = load(tmp_path / "run").unadapted()
    values = []
    weights = []
    job = Job(data=str(data), output_dir="", hparams=QUICK[-1])
    for split in prepare_on(open_for_job(job, quiet=True), job).splits.outs:
        chances = classifier(torch.cat(list(split.inputs.batches()))).softmax(1)
        if metric == "balanced":
            values.append(metrics.balanced_accuracy_score(split.labels, chances.argmax(1)))
            weights.append(1)
        else:
            values.append(metrics.roc_auc_score(split.labels, chances[:, 1]))
            weights.append(np.bincount(split.labels).min())
    assert best[f"val_{metric}"] == pytest.approx(np.average(values, weights=weights))


def test_uneven_classes_get_the_balanced_accuracy_unasked_and_a_report_can_select_by_it(daerm, tmp_path):
    run = tmp_path / "s/run"
    printed = daerm("train", save_rare(tmp_path / "d.npz"), *QUICK, "--test_envs", "a", "--output_dir", run)
    by_accuracy = best_of(run, "val_acc")
    assert f"test balanced accuracy {by_accuracy['test_balanced']:.1%}" in printed and "--metric" in printed
    unasked = row_of(daerm("report", run), "d, in balanced accuracy", "DAERM")
    assert unasked[0] == f"{100 * by_accuracy['env0_in_balanced']:.1f}"
    asked = row_of(daerm("report", run, "--metric", "balanced"), "d, in balanced accuracy", "DAERM")
    assert asked[0] == f"{100 * best_of(run, 'val_balanced')['env0_in_balanced']:.1f}" != unasked[0]

    old = tmp_path / "s/old"
    old.mkdir()
    with (old / "results.jsonl").open("w") as lines:
        for record in records_of(run):
            kept = {key: value for key, value in record.items() if not key.endswith(("balanced", "auroc", "imbalance"))}
            print(json.dumps(kept | {"args": record["args"] | {"algorithm": "ERM"}}), file=lines)
    assert row_of(daerm("report", old), "d, by")[0].startswith(f"{100 * by_accuracy['env0_in_acc']:.1f}")
    assert "No run's records hold the AUROC" in daerm("report", old, "--metric", "auroc", code=2)
    assert "such as old, are left out" in daerm("report", tmp_path / "s", "--metric", "auroc")


def test_a_verdict_in_auroc_leaves_out_a_site_with_one_class_and_report_agrees(daerm, tmp_path):
    flags = [*QUICK, "--n_trials", 1, "--command_launcher", "local", "--algorithms", "CORAL"]
    flags += ["--output_dir", tmp_path / "c", "--allow_suspect"]
    data = save_rare(tmp_path / "d.npz", one_class=["c"])
    printed = daerm("compare", data, *flags, "--metric", "auroc")
    areas = [
        best_of(tmp_path / f"c/ERM-trial0-without-{'ab'[env]}", "val_auroc")[f"env{env}_in_auroc"] for env in range(2)
    ]
    expected = [f"{100 * areas[0]:.1f}", f"{100 * areas[1]:.1f}", "X", f"{100 * np.mean(areas):.1f}"]
    assert row_of(printed, "d, in AUROC") == expected
    assert "points of AUROC" in printed and "'c' have one class" in printed

    reported = daerm("report", tmp_path / "c")
    assert row_of(reported, "d, in AUROC") == expected
    assert row_of(reported, "Averages, in AUROC") == [expected[-1]] * 2
    assert "differ in metric" in daerm("compare", data, *flags, code=2)


def test_auroc_is_refused_before_training_if_no_site_can_validate_it(daerm, tmp_path):
    data = save_rare(tmp_path / "d.npz", one_class=["c"])
    flags = ["--val_envs", "c", "--metric", "auroc", "--allow_suspect", "--output_dir", tmp_path / "run"]
    assert "no AUROC" in daerm("train", data, *flags, code=2)
    assert not (tmp_path / "run").exists()
