"""`DAClassifier` among scikit-learn's tools."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
from helpers import TINY
from sklearn.base import clone
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import GridSearchCV, GroupKFold, LeaveOneGroupOut, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from domainbed_daerm import DAClassifier, DaermError, fit

EXPECTED_FAILURES = {
    "check_methods_subset_invariance": "The model adapts to the rows that it predicts, so a subset is another site.",
    "check_methods_sample_order_invariance": "A site's float32 sums round differently in another order of rows.",
}
needs_recent_sklearn = pytest.mark.skipif(
    tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 6), reason="needs scikit-learn 1.6"
)


def sites():
    """Labels that are ordered otherwise as text, which names classes, than as numbers."""
    rng = np.random.default_rng(0)
    numbers = rng.integers(3, size=180)
    site = np.arange(180) % 3
    x = rng.normal(size=(180, 3)) + 6 * np.eye(3)[numbers] + site[:, None] / 2
    return x, np.array(["9", "10", "8"])[numbers], site


def quick(**parameters):
    return DAClassifier(steps=25, hparams=TINY, **parameters)


@needs_recent_sklearn
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scikit_learns_checks_pass_but_for_those_that_adapting_must_fail():
    hparams = TINY | {"proto_steps": 0, "lr": 0.03}
    classifier = DAClassifier(steps=10, hparams=hparams, options={"allow_suspect": True})  # the checks give no groups
    results = check_estimator(classifier, expected_failed_checks=EXPECTED_FAILURES, on_fail=None, on_skip=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}
    assert "check_methods_subset_invariance" in [each["check_name"] for each in results if each["status"] == "xfail"]
    assert sum(result["status"] == "passed" for result in results) > 40


def test_it_is_fit_with_its_columns_in_scikit_learns_order_and_survives_cloning_and_pickling():
    x, y, site = sites()
    classifier = clone(quick(random_state=5)).fit(x, y, site)
    model = fit(x, y, site, steps=25, hparams=TINY, seed=5, quiet=True)
    assert (model.labels.tolist(), classifier.classes_.tolist()) == (["8", "9", "10"], ["10", "8", "9"])
    restored = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_array_equal(restored.predict_proba(x), model.predict_proba(x)[:, [2, 0, 1]])
    assert restored.score(x, y) > 0.95


@needs_recent_sklearn
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("routes", [False, True])
def test_leaving_one_site_out_in_a_pipeline_trains_on_the_other_sites(routes):
    x, y, site = sites()
    passing = {"params": {"groups": site}} if routes else {"groups": site, "params": {"daclassifier__groups": site}}
    with sklearn.config_context(enable_metadata_routing=routes):
        pipeline = make_pipeline(StandardScaler(), quick())
        scoring = ["accuracy", "roc_auc_ovr"]
        result = cross_validate(
            pipeline, x, y, cv=LeaveOneGroupOut(), scoring=scoring, return_estimator=True, **passing
        )
    assert [fitted[-1].model_.domains for fitted in result["estimator"]] == [["1", "2"], ["0", "2"], ["0", "1"]]
    assert result["test_accuracy"].min() > 0.9 and result["test_roc_auc_ovr"].min() > 0.95


def test_a_table_may_hold_text_missing_cells_and_its_sites():
    x, y, site = sites()
    frame = pd.DataFrame(x, columns=list("abc")).assign(colour=np.resize(["red", None], 180), town=site)
    classifier = quick().fit(frame, pd.Series(y, dtype="category"), "town")
    assert classifier.feature_names_in_.tolist() == list(frame.columns)
    assert classifier.score(frame[site == 0].drop(columns="town"), y[site == 0]) > 0.9


@needs_recent_sklearn
def test_a_search_stops_until_its_advice_brings_the_sites_to_fit_and_to_score(monkeypatch):
    x, y, site = sites()
    search = GridSearchCV(DAClassifier(steps=2, hparams=TINY), {"random_state": [0]}, cv=GroupKFold(2))
    with pytest.raises(ValueError, match="enable_metadata_routing=True"):
        search.fit(x, y, groups=site)

    scored_sites = []
    predict = DAClassifier.predict
    monkeypatch.setattr(DAClassifier, "predict", lambda *given: scored_sites.append(set(given[2])) or predict(*given))
    with sklearn.config_context(enable_metadata_routing=True):
        search.fit(x, y, groups=site)
    assert search.best_estimator_.model_.domains == ["0", "1", "2"]
    assert sorted(map(len, scored_sites)) == [1, 2]


def test_each_group_is_adapted_to_by_itself():
    x, y, site = sites()
    classifier = quick().fit(x, y, site)
    np.testing.assert_array_equal(classifier.predict_proba(x, site)[site == 1], classifier.predict_proba(x[site == 1]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_column_is_a_feature_whatever_its_name():
    x, y, site = sites()
    frame = pd.DataFrame(x, columns=["label", "domain", "is_train"]).assign(split=np.resize(["train", "test"], 180))
    classifier = quick().fit(frame, y, site)
    assert classifier.model_.intake.columns.names == list(frame.columns)
    assert classifier.score(frame[site == 0], y[site == 0]) > 0.9


def test_labels_in_another_order_are_refused():
    x, y, site = sites()
    with pytest.raises(DaermError, match="index"):
        quick().fit(pd.DataFrame(x).sort_values(0), pd.Series(y), site)


def test_an_estimator_that_is_fixed_to_a_site_shows_what_a_column_does():
    x, y, site = sites()
    frame = pd.DataFrame(x, columns=list("abc")).assign(noise=np.random.default_rng(1).normal(size=180))
    classifier = quick().fit(frame, y == "9", site)
    rows = frame[site == 0]
    with pytest.warns(UserWarning, match=r"'a' have one value in all rows.*adapted"):
        partial_dependence(classifier, rows, ["a"], grid_resolution=2)

    fixed = pickle.loads(pickle.dumps(classifier.adapted(rows)))
    assert classifier.site_model_ is None
    np.testing.assert_allclose(fixed.predict_proba(rows.to_numpy()[:3]), fixed.predict_proba(rows)[:3], atol=1e-6)
    curve = partial_dependence(fixed, rows, ["a"], grid_resolution=2)
    by_hand = [fixed.predict_proba(rows.assign(a=value))[:, 1].mean() for value in curve["grid_values"][0]]
    np.testing.assert_allclose(curve["average"][0], by_hand)
    assert by_hand[1] - by_hand[0] > 0.3
    importances = permutation_importance(fixed, rows, y[site == 0] == "9", n_repeats=2, random_state=0)
    assert importances.importances_mean.argmax() == 0


def test_importing_the_package_imports_neither_scikit_learn_nor_torch():
    code = "import sys, domainbed_daerm; assert not {'sklearn', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
