"""A few labels of the new site, from Python and from the command line."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, image_tree, shifted_sites
from sklearn.linear_model import LogisticRegression

from domainbed_daerm import DaermError, fit
from domainbed_daerm.adapters import objective as label_terms
from domainbed_daerm.evaluation import scoring
from domainbed_daerm.model import Model

pytestmark = pytest.mark.filterwarnings("ignore:This domain's prototype lies far")
X, Y, SITES = shifted_sites(4, offset=0.3, classes=3)
NAMES = np.array(["cat", "dog", "eel"])
TABLE = pd.DataFrame(X).add_prefix("f").assign(animal=NAMES[Y], farm=np.array(list("abcd"))[SITES])
# At the new site two classes have changed places, which no unlabelled input can show.
NEW = TABLE[TABLE.farm == "d"].replace({"animal": {"cat": "dog", "dog": "cat"}})
INPUTS = NEW.drop(columns="animal")
FIRST_60 = NEW.animal.where(np.arange(len(NEW)) < 60)


def trained(algorithm):
    known = TABLE[TABLE.farm != "d"]
    return fit(known, "animal", "farm", algorithm, steps=60, hparams=TINY, quiet=True, device="cpu")


@pytest.fixture(scope="module")
def model():
    return trained("DAMatch")


@pytest.fixture
def files(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.safetensors")
    INPUTS.to_csv("new.csv", index=False)
    NEW.to_csv("all_labels.csv", index=False)


def accuracy_on_the_rest(predicted):
    return np.mean(np.asarray(predicted)[60:] == NEW.animal.to_numpy()[60:])


@pytest.mark.parametrize("algorithm", ["ERM", "DAERM", "DAMatch"])
def test_labels_mend_what_unlabelled_inputs_cannot_show_and_leave_the_model_alone(algorithm):
    model = trained(algorithm)
    before = model.predict_proba(INPUTS)
    assert accuracy_on_the_rest(model.adapt(INPUTS).predict(INPUTS)) < 0.5
    adapted = model.adapt(INPUTS, labels=FIRST_60)
    assert accuracy_on_the_rest(adapted.predict(INPUTS)) > 0.85
    assert "and 60 labels" in adapted.summary
    np.testing.assert_array_equal(model.predict_proba(INPUTS), before)
    assert (model.trained.calibrator is None) == (algorithm != "DAMatch")


def test_the_terms_are_scikit_learns_logistic_regression_where_the_model_knows_nothing(monkeypatch):
    monkeypatch.setattr(label_terms, "_BIAS_PULL", 0.0)
    x = torch.from_numpy(X[:200])
    features = torch.column_stack([x, torch.ones(200)])
    matrix = label_terms.with_labels(torch.zeros(3, 9), features, torch.from_numpy(Y[:40]))

    centred = X[:200] - X[:200].mean(0)
    scaled = centred / np.sqrt(np.square(centred).sum(1).mean())
    peer = LogisticRegression(C=1 / (2 * label_terms._WEIGHT_PULL), tol=1e-8).fit(scaled[:40], Y[:40])
    np.testing.assert_allclose((features @ matrix.T).softmax(1), peer.predict_proba(scaled), atol=0.01)


def test_every_way_to_give_labels_gives_the_same(model):
    expected = model.adapt(INPUTS, labels=FIRST_60).predict_proba(INPUTS)
    with_none = [None if pd.isna(label) else label for label in FIRST_60]
    with torch.inference_mode():
        ways = [
            model.adapt(INPUTS, labels=with_none),
            model.adapt(INPUTS, labels=FIRST_60.astype("category")),
            model.adapt(INPUTS.assign(checked=FIRST_60), labels="checked"),
            model.adapt(model.preprocess(INPUTS), labels=np.array(with_none, dtype=object)),
        ]
    for adapted in ways:
        np.testing.assert_allclose(adapted.predict_proba(INPUTS), expected, atol=1e-5)
    none_known = model.adapt(INPUTS, labels=[None] * len(INPUTS))
    np.testing.assert_allclose(none_known.predict_proba(INPUTS), model.adapt(INPUTS).predict_proba(INPUTS))


@pytest.mark.parametrize("y", [Y, Y == 0, Y * 2.0], ids=["integers", "truth values", "floats"])
def test_numbers_beside_nan_are_the_models_labels(y):
    model = fit(X, y, SITES, "ERM", steps=30, hparams=TINY, quiet=True, device="cpu")
    adapted = model.adapt(X[:100], labels=np.where(np.arange(100) < 50, y[:100], np.nan))
    assert "and 50 labels" in adapted.summary
    assert np.mean(adapted.predict(X[:100]) == y[:100]) > 0.85


@pytest.mark.parametrize(
    "labels, message",
    [
        (FIRST_60.replace("eel", "emu"), "never saw the labels 'emu'.*'cat', 'dog', 'eel'"),
        (FIRST_60.dropna(), "240 inputs.*None or NaN"),
        (FIRST_60[::-1], "another order"),
        ("checked", "column 'checked'"),
    ],
)
def test_bad_labels_are_refused(model, labels, message):
    with pytest.raises(DaermError, match=message):
        model.adapt(INPUTS, labels=labels)


@pytest.mark.parametrize(
    "labelled",
    [NEW[:60], NEW[:60].drop(columns="farm"), NEW.assign(animal=FIRST_60)],
    ids=["its own rows", "no site", "empty cells"],
)
def test_predict_takes_a_file_of_labels(model, files, daerm, labelled):
    labelled.to_csv("few.csv", index=False)
    daerm("predict", "model.safetensors", "new.csv", "--labelled", "few.csv", "--output", "out.csv")
    expected = model.adapt(INPUTS, "support", labels=FIRST_60).predict(INPUTS)
    assert pd.read_csv("out.csv").label.tolist() == expected.tolist()


def test_labels_of_one_site_change_no_other(files, daerm):
    pd.concat([TABLE[TABLE.farm == "c"].drop(columns="animal"), INPUTS]).to_csv("two.csv", index=False)
    NEW[:60].to_csv("few.csv", index=False)
    daerm("predict", "model.safetensors", "two.csv", "--output", "without.csv")
    daerm("predict", "model.safetensors", "two.csv", "--labelled", "few.csv", "--output", "with.csv")
    without, with_labels = pd.read_csv("without.csv"), pd.read_csv("with.csv")
    assert with_labels[:240].equals(without[:240])
    assert accuracy_on_the_rest(with_labels.label[240:]) > 0.85


@pytest.mark.parametrize(
    "labelled, message",
    [
        (NEW[:60].replace("eel", "emu"), "never saw the labels 'emu'"),
        (NEW[:60].assign(farm="elsewhere"), "labels of the sites 'elsewhere'"),
        (NEW.assign(animal=None), "has a label"),
    ],
)
def test_a_bad_file_of_labels_is_refused(files, daerm, labelled, message):
    labelled.to_csv("few.csv", index=False)
    flags = ["--labelled", "few.csv", "--output", "out.csv"]
    assert message in daerm("predict", "model.safetensors", "new.csv", *flags, code=2)


def test_an_export_has_learnt_from_the_labels(model, files, daerm):
    NEW[:60].to_csv("few.csv", index=False)
    daerm("export", "model.safetensors", "--support", "new.csv", "--labelled", "few.csv", "--output", "site.pt2")
    logits = torch.export.load("site.pt2").module()(model.preprocess(INPUTS))
    assert accuracy_on_the_rest(model.labels[logits.argmax(1)]) > 0.85


def test_pictures_take_a_folder_of_classes(daerm, tmp_path):
    image_tree(tmp_path / "known")
    model = fit(tmp_path / "known", algorithm="ERM", steps=1, hparams={"batch_size": 2}, quiet=True)
    model.save(tmp_path / "model.safetensors")
    site = tmp_path / "known/c"
    printed = daerm("predict", tmp_path / "model.safetensors", site, "--labelled", site, "--output", tmp_path / "o.csv")
    assert "and 10 labels" in printed
    assert all(row.label in row.path.split("/") for row in pd.read_csv(tmp_path / "o.csv").itertuples())


def test_evaluate_shows_accuracy_by_labels_and_scores_no_labelled_row(files, daerm, monkeypatch):
    labelled, scored = [], []
    adapt_to, with_labels = Model.adapt_to, scoring.with_labels

    def rows_of(domain):
        return set(map(tuple, domain.inputs.read(np.arange(len(domain))).tolist()))

    def noting_labels(self, *args, **kwargs):
        labelled.extend([rows_of(kwargs["labelled"])] if "labelled" in kwargs else [])
        return adapt_to(self, *args, **kwargs)

    monkeypatch.setattr(Model, "adapt_to", noting_labels)
    monkeypatch.setattr(scoring, "with_labels", lambda x, rows: scored.append(rows_of(rows)) or with_labels(x, rows))
    printed = daerm("evaluate", "model.safetensors", "all_labels.csv", "--output", "scores.csv")
    assert "labels=0" in printed and "labels=30" in printed and "labels=100" not in printed  # the support has 48 rows
    assert [len(rows) for rows in labelled] == [10, 30] and not labelled[1] & scored[0]
    site = pd.read_csv("scores.csv").iloc[0]
    assert site["count"] == 192 and site["labels=30"] > site["accuracy"] + 0.3
