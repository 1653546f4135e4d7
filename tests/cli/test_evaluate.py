"""`daerm evaluate`'s metrics against scikit-learn's, and its `--calibrate` against training with that setting."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, shifted_sites
from sklearn import metrics

from domainbed_daerm import load
from domainbed_daerm.data.splits import holdout

X, Y, SITES = shifted_sites(3, offset=0.5)
Y = (Y == 0).astype(int)  # a sixth is positive


@pytest.fixture
def evaluated(daerm, tmp_path):
    """Trains with one value of `calibrate`, and gives the run, what `evaluate` printed and the site's row."""
    data = tmp_path / "sites.npz"
    np.savez(data, x=X, y=Y, domain=np.array(["a", "b", "c"])[SITES])

    def run(calibrate, *flags):
        folder = tmp_path / calibrate
        hparams = TINY | {"calibrate": calibrate}
        options = ["--test_envs", "c", "--steps", 20, "--checkpoint_freq", 20, "--hparams", hparams]
        daerm("train", data, "--algorithm", "ERM", *options, "--output_dir", folder)
        printed = daerm("evaluate", folder, data, "--test_envs", "c", *flags, "--output", folder / "scores.csv")
        return folder, printed, pd.read_csv(folder / "scores.csv").iloc[0]

    return run


def test_every_metric_is_scikit_learns(evaluated):
    folder, printed, row = evaluated("both", "--metric", "auroc")
    x = torch.from_numpy(X[SITES == 2])
    scored, support = holdout(len(x), 0.2, trial_seed=0, env=2)
    labels = Y[SITES == 2][scored]
    probability = load(folder).adapt(x[support], "support")(x[scored]).double().softmax(1)[:, 1].numpy()

    assert row["accuracy"] == pytest.approx(metrics.accuracy_score(labels, probability > 0.5), abs=1e-4)
    assert row["balanced"] == pytest.approx(metrics.balanced_accuracy_score(labels, probability > 0.5), abs=1e-4)
    assert row["auroc"] == pytest.approx(metrics.roc_auc_score(labels, probability), abs=1e-3)
    assert row["log_loss"] == pytest.approx(metrics.log_loss(labels, probability), abs=1e-3)
    assert f"{100 * row['auroc']:.1f}" in printed


def test_uneven_classes_get_the_balanced_accuracy_unasked(evaluated):
    assert "Balanced accuracy" in evaluated("none")[1]


def test_another_recipe_scores_as_if_the_model_had_been_trained_with_it(evaluated):
    _, _, row = evaluated("both", "--calibrate", "t3a", "none")
    for recipe in ("t3a", "none"):
        _, _, retrained = evaluated(recipe)
        assert row[f"calibrate={recipe}"] == retrained["accuracy"]
        assert row[f"calibrate={recipe}_log_loss"] == retrained["log_loss"]
