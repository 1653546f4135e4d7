"""Tables in memory, and the transform that is fitted to their training rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from domainbed_daerm import DaermError, fit
from domainbed_daerm.data.in_memory import labelled
from domainbed_daerm.data.standardizing import standardized
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.reading import Reading

FEATURES = ["income", "ward", "pulse"]


def patients(rows=240):
    rng = np.random.default_rng(0)
    ill = rng.integers(0, 2, rows)
    return pd.DataFrame(
        {
            "income": rng.normal(50_000, 9000, rows).round(),
            "ward": rng.choice(["east", "north", "west"], rows),
            "pulse": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(60 + 25 * ill, 5).round(1)),
            "ill": ill,
            "site": np.resize(["a", "b", "c"], rows),
        }
    )


def dataset_of(frame):
    return labelled(frame, "ill", "site", Settings(), Reading())[0]


def trained_on(frame, algorithm="ERM", steps=3, **hparams):
    return fit(frame, "ill", "site", algorithm, steps, hparams, test_envs="c", quiet=True)


def test_the_network_gets_what_scikit_learn_would_give_it():
    frame = patients()
    frame.loc[2, "ward"] = "annex"  # in site c alone
    dataset = dataset_of(frame)
    held_out = standardized(dataset, dataset.domains[:2], Settings()).domains[2]

    numbers = make_pipeline(StandardScaler(), SimpleImputer(strategy="constant", fill_value=0))
    texts = make_pipeline(FunctionTransformer(np.asarray), OneHotEncoder(handle_unknown="ignore"))
    reference = make_column_transformer((numbers, ["income", "pulse"]), (texts, ["ward"]), sparse_threshold=0)
    expected = reference.fit(frame[frame.site != "c"]).transform(frame[frame.site == "c"])
    np.testing.assert_allclose(held_out.inputs.read(np.arange(len(held_out))), expected, atol=1e-5)


def test_no_test_domain_affects_the_model():
    frame = patients()
    changed = frame.copy()
    is_test = changed.site == "c"
    changed.loc[is_test, "income"] *= 1000
    changed.loc[is_test, "pulse"] = np.nan
    changed.loc[is_test, "ward"] = "annex"

    model = trained_on(frame)
    other = trained_on(changed)
    assert model.intake.transform == other.intake.transform
    x = model.preprocess(frame)
    assert torch.equal(model.unadapted()(x), other.unadapted()(x))


def test_a_model_takes_a_frame_by_the_names_of_its_columns():
    frame = patients()
    model = trained_on(frame, "DAMatch", steps=40, proto_steps=2)
    site = frame[frame.site == "c"]
    shuffled = site[["site", "pulse", "ward", "income"]].rename(columns={"pulse": " Pulse"})

    logits = model.adapt(shuffled)(model.preprocess(shuffled))
    assert torch.equal(logits, model.adapt(site)(model.preprocess(site)))
    assert (logits.argmax(1).numpy() == site.ill).mean() > 0.85
    with pytest.raises(DaermError, match="lacks the columns 'income', 'pulse'"):
        model.adapt(site[["ward"]])
    with pytest.warns(UserWarning, match="'ward' has the categories 'annex'"):
        with_new_ward = model.preprocess(site.assign(ward="annex"))
    assert model.unadapted()(with_new_ward).isfinite().all()


def test_a_model_finds_its_categories_and_classes_in_another_letter_case():
    frame = patients().assign(ill=lambda frame: frame.ill.map({0: "well", 1: "ill"}))
    model = trained_on(frame)
    site = frame[frame.site == "c"]
    shouted = site.assign(ward=site.ward.str.upper(), ill=site.ill.str.upper())
    np.testing.assert_array_equal(model.preprocess(shouted), model.preprocess(site))
    np.testing.assert_array_equal(*(model.adapt(rows, labels="ill").predict_proba(site) for rows in (shouted, site)))


def test_percent_signs_that_training_did_not_have_are_refused():
    frame = patients()
    model = trained_on(frame)
    with pytest.raises(DaermError, match="'pulse' has percent signs"):
        model.predict(frame.head(1).assign(pulse="45%"))


def test_digits_as_text_are_codes_unless_they_are_many():
    frame = patients().assign(unit=np.resize(["101", "205"], 240), age=np.resize(np.arange(20, 90, 2), 240).astype(str))
    assert list(dataset_of(frame).columns.categories) == ["ward", "unit"]


@pytest.mark.parametrize("argument", ["y", "domains", "subjects"])
def test_rows_in_another_order_are_refused(argument):
    frame = patients()
    x = frame[FEATURES].sort_values("income")
    given = {"y": frame.ill, "domains": frame.site, "subjects": frame.index.to_series()}
    in_order = {name: column if name == argument else column.loc[x.index] for name, column in given.items()}
    with pytest.raises(DaermError, match=f"`{argument}` has the rows of `x` in another order, as its index shows"):
        fit(x, **in_order, quiet=True)


def test_an_index_that_was_reset_on_one_side_is_no_other_order():
    frame = patients()[40:]
    model = fit(frame[FEATURES], frame.ill.reset_index(drop=True), frame.site, "ERM", steps=40, quiet=True)
    assert np.mean(model.predict(frame[FEATURES]) == frame.ill) > 0.9


def test_preprocess_takes_whatever_predict_takes(tmp_path):
    frame = patients().dropna()
    x = frame[["income", "pulse"]].to_numpy()
    frame[["income", "pulse"]].to_csv(tmp_path / "rows.csv", index=False)
    for trained_x in (x, frame[["income", "pulse"]]):
        model = fit(trained_x, frame.ill, frame.site, "ERM", steps=2, quiet=True)
        for rows in (x, x.tolist(), torch.tensor(x), frame[["income", "pulse"]], tmp_path / "rows.csv"):
            torch.testing.assert_close(model.preprocess(rows), torch.tensor(x, dtype=torch.float32))


def test_arrays_in_tiny_units_train_as_vectors_and_are_refused_as_images():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    x = 1e-12 * (rng.normal(size=(200, 4, 4)) + 2 * y[:, None, None])
    sites = np.arange(200) % 2
    with pytest.raises(DaermError, match="keep their scale"):
        fit(x, y, sites, "ERM", quiet=True)
    vectors = x.reshape(200, -1)
    assert np.mean(fit(vectors, y, sites, "ERM", steps=20, quiet=True).predict(vectors) == y) > 0.95
