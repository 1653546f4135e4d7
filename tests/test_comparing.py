"""`compare` in Python and `daerm compare`, with scikit-learn's peers."""

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, records_of
from sklearn.ensemble import ExtraTreesClassifier

from domainbed_daerm import DaermError, compare
from domainbed_daerm.data.splits import holdout

SITES = ["St. Mary/East", "north", "south"]
UNSCALED = TINY | {"standardize": False}


def checkerboard():
    """Trees find this at once, and a network does not in a few steps."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 2)).astype(np.float32), columns=["u", "v"])
    return table.assign(label=(table.u * table.v > 0).astype(int), domain=np.repeat(SITES, 100))


def test_python_and_the_command_agree_and_say_that_a_peer_wins(daerm, tmp_path):
    table = checkerboard()
    scores = compare(table, steps=2, hparams=UNSCALED, n_trials=2, quiet=True, device="cpu")
    assert scores.index.tolist() == ["ERM", "DAMatch", "LogisticRegression", "ExtraTrees", "GradientBoosting"]
    assert scores.columns.tolist() == [*SITES, "mean", "gain", "gain_low", "gain_high"]
    np.testing.assert_allclose(scores.gain[1:], scores["mean"][1:] - scores["mean"].ERM)
    assert f"A peer wins. {scores['mean'].idxmax()} scores" in scores.attrs["verdict"]

    table.to_csv(tmp_path / "t.csv", index=False)
    flags = ["--steps", 2, "--hparams", UNSCALED, "--n_trials", 2, "--command_launcher", "local", "--device", "cpu"]
    printed = daerm("compare", tmp_path / "t.csv", *flags, "--output_dir", tmp_path / "runs")
    assert scores.attrs["verdict"] in printed and "*" not in printed
    for method, mean in scores["mean"].items():
        assert next(line for line in printed.splitlines() if line.startswith(method)).endswith(f"{mean:.1f}")
    assert "ExtraTrees" in daerm("report", tmp_path / "runs")

    # A peer trains on the other sites' `in` splits, and is scored on the `in` split of its own.
    ins = [table[table.domain == site].iloc[holdout(100, 0.2, 1, env)[0]] for env, site in enumerate(SITES)]
    training = pd.concat(ins[1:])
    trees = ExtraTreesClassifier(random_state=1000).fit(training[["u", "v"]], training.label)
    (record,) = records_of_peer(tmp_path / "runs/ExtraTrees-trial1-without-St_Mary_East")
    assert record["env0_in_acc"] == pytest.approx(trees.score(ins[0][["u", "v"]], ins[0].label))
    assert records_of(tmp_path / "runs/DAMatch-trial0-without-north")[0]["args"]["test_envs"] == [1]


def records_of_peer(folder):
    return pd.read_json(folder / "results.jsonl", lines=True).to_dict("records")


def test_one_trial_claims_nothing():
    scores = compare(checkerboard(), algorithms=[], steps=2, n_trials=1, peers=["ExtraTrees"], quiet=True)
    assert scores.gain.ExtraTrees > 10 and scores.gain_low.isna().all()
    assert "cannot be told from noise" in scores.attrs["verdict"] and "beyond noise" not in scores.attrs["verdict"]


@pytest.mark.parametrize(
    "options, message",
    [({"peers": ["ExtraTree"]}, "Did you mean 'ExtraTrees'"), ({"test_envs": "north"}, "decides 'test_envs'")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(DaermError, match=message):
        compare(checkerboard(), quiet=True, **options)
