import csv
import os
import sys
import warnings

import numpy as np
import pytest
import torch
from helpers import TINY, flipping_domains, image_tree, records_of, save_npz
from torch.utils.data import DataLoader

from domainbed_daerm import DaermError, load
from domainbed_daerm.data.splits import holdout

DOMAINS = flipping_domains([0, 1, 0, 1], size=400)


@pytest.fixture(params=["DAERM", "DAERMPlus"])
def run(request, daerm, tmp_path):
    data = save_npz(tmp_path / "d.npz", DOMAINS)
    options = ["--test_envs", 1, "--steps", 100, "--checkpoint_freq", 20, "--hparams", TINY]
    daerm("train", data, "--algorithm", request.param, *options, "--output_dir", tmp_path / "run")
    return tmp_path / "run"


def test_the_saved_model_is_the_one_that_validation_picked(run):
    best = max(records_of(run), key=lambda r: np.mean([r[f"env{env}_out_acc"] for env in (0, 2, 3)]))
    model = load(run)
    for env, (x, y) in enumerate(domain.tensors for domain in DOMAINS):
        inside, outside = holdout(400, 0.2, 0, env)
        adapted = model.adapt(x[outside if env == 1 else inside])
        assert (adapted(x[inside]).argmax(1) == y[inside]).double().mean() == best[f"env{env}_in_acc"] > 0.9


def test_adapting_takes_any_source_and_gives_a_plain_module(run):
    model, x = load(run), DOMAINS[1].tensors[0]
    adapted = model.adapt(x)
    assert adapted.prototype.count == 400 and not any("encoder" in name for name in adapted.state_dict())
    for source in (x.numpy().astype(float), DataLoader(DOMAINS[1], 7, shuffle=True), DOMAINS[1], iter(x.split(150))):
        torch.testing.assert_close(model.adapt(source)(x), adapted(x), atol=1e-4, rtol=1e-4)
    before = adapted(x)
    model.adapt(DOMAINS[0].tensors[0])
    torch.testing.assert_close(torch.cat([adapted(row[None]) for row in x[:9]]), before[:9])
    assert adapted.prototype.radius() == pytest.approx(model.adapt(x[:100]).prototype.radius() / 2, rel=0.2)
    for source, message in (
        (x[:, :3], "shape"),
        (x[:0], "at least one"),
        (3, "Cannot adapt"),
        (["a.png"], "trained on arrays"),
    ):
        with pytest.raises(DaermError, match=message):
            model.adapt(source)


def test_only_a_far_domain_warns(run):
    model, x = load(run), DOMAINS[1].tensors[0]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.adapt(x)
    with pytest.warns(UserWarning, match="far from every training domain"):
        model.adapt(x + 5)


def test_predict_adapts_to_the_support(run, daerm, tmp_path):
    def accuracy(*support):
        daerm(
            "predict",
            run,
            save_npz(tmp_path / "new.npz", DOMAINS[1:2]),
            *support,
            "--output",
            tmp_path / "p.csv",
            "--overwrite",
        )
        labels = [int(row["label"]) for row in csv.DictReader((tmp_path / "p.csv").read_text().splitlines())]
        return np.mean(labels == DOMAINS[1].tensors[1].numpy())

    assert accuracy() > 0.9 and accuracy("--support", save_npz(tmp_path / "other.npz", DOMAINS[:1])) < 0.1


def test_consistency_rises_with_the_points_and_ends_at_the_runs_accuracy(run, daerm):
    unadapted, *rows = (line.split() for line in daerm("consistency", run).splitlines() if line.startswith("d1"))
    assert unadapted[1] == "none"
    assert [int(row[1]) for row in rows] == [1, 2, 5, 10, 20, 50, 80]
    best = max(records_of(run), key=lambda record: record["val_acc"])
    assert float(rows[0][2]) + 5 < float(rows[-1][2]) == pytest.approx(100 * best["test_acc"], abs=0.051)
    assert (run / "consistency.png").read_bytes().startswith(b"\x89PNG")


def test_consistency_rebuilds_one_of_domainbeds_own_datasets(stock_train, daerm):
    run = stock_train(DOMAINS, hparams=TINY, test_envs=[2], steps=30, trial_seed=1)
    last = [line.split() for line in daerm("consistency", run).splitlines() if line.startswith("2 ")][-1]
    assert float(last[2]) == pytest.approx(100 * records_of(run)[-1]["env2_in_acc"], abs=0.051)


def test_from_folders_to_a_csv(daerm, tmp_path):
    rows = image_tree(tmp_path / "data", classes=("007", "=sum(1)"))
    hparams = {"proto_steps": 1, "proto_batch_size": 2, "batch_size": 4}
    daerm(
        "train",
        tmp_path / "data",
        "--test_envs",
        "c",
        "--steps",
        20,
        "--hparams",
        hparams,
        "--output_dir",
        tmp_path / "run",
    )
    command = ["predict", tmp_path / "run", tmp_path / "data/c", "--output", tmp_path / "p.csv"]
    assert "Adapted to 10 inputs" in daerm(*command)
    header, *written = csv.reader((tmp_path / "p.csv").read_text().splitlines())
    assert header == ["path", "label", "probability"] and all(0.5 < float(row[2]) <= 1 for row in written)
    assert [row[:2] for row in written] == [[str(path), label.replace("=", "'=")] for path, label, _ in rows[-10:]]
    assert "--overwrite" in daerm(*command, code=2)
    by_paths, by_folder = (
        load(tmp_path / "run").adapt(s).prototype for s in ([r[0] for r in rows[-10:]], tmp_path / "data/c")
    )
    assert torch.equal(by_paths.mean, by_folder.mean)


def test_predict_on_odd_names_several_sites_and_another_scale(daerm, tmp_path):
    rows = image_tree(tmp_path / "data")
    daerm("train", tmp_path / "data", "--algorithm", "ERM", "--steps", 1, "--output_dir", tmp_path / "run")
    model, output = load(tmp_path / "run"), ["--output", tmp_path / "p.csv", "--overwrite"]
    assert torch.equal(model.preprocess(str(rows[0][0])), model.preprocess([rows[0][0]]))
    if sys.platform == "linux":
        rows[0][0].rename(rows[0][0].with_name(os.fsdecode(b"\xe9t\xe9.png")))
    assert "one prototype" not in daerm("predict", tmp_path / "run", tmp_path / "data/a", *output)
    assert len((tmp_path / "p.csv").read_text(encoding="utf-8").splitlines()) == 11
    assert "'a', 'b', 'c', and all get one prototype" in daerm("predict", tmp_path / "run", tmp_path / "data", *output)

    x = model.preprocess(tmp_path / "data/b").numpy()
    np.save(tmp_path / "x.npy", x)
    daerm("predict", tmp_path / "run", tmp_path / "x.npy", *output)
    np.save(tmp_path / "x.npy", 255 * x)
    assert "trained on values from 0 to 1" in daerm("predict", tmp_path / "run", tmp_path / "x.npy", *output, code=2)


def test_vectors_on_another_scale_are_refused_or_warned_of(run, daerm, tmp_path):
    np.savez(tmp_path / "x.npz", x=DOMAINS[1].tensors[0] / 100)
    command = ["predict", run, tmp_path / "x.npz", "--output", tmp_path / "p.csv"]
    assert "in the units of the training data" in daerm(*command, code=2)
    assert "in the units of the training data" in daerm(*command, "--allow_suspect")
