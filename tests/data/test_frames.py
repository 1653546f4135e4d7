"""Tables in memory, and the transform that is fitted to their training rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from domainbed_daerm import DaermError
from domainbed_daerm.data.readers.frames import dataset_of_frame
from domainbed_daerm.data.standardizing import standardized
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.job import Job
from domainbed_daerm.settings.reading import Reading
from domainbed_daerm.training.loop import train_in_memory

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


def dataset_of(frame, **options):
    features = frame.drop(columns=["ill", "site"])
    return dataset_of_frame(features, frame["ill"], frame["site"], Settings(), Reading(**options))


def trained_on(frame, algorithm="ERM", steps=3, **hparams):
    job = Job(data="table", output_dir="", algorithm=algorithm, test_envs=["c"], steps=steps, hparams=hparams)
    return train_in_memory(dataset_of(frame), job)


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

    model, _ = trained_on(frame)
    other, _ = trained_on(changed)
    assert model.intake.transform == other.intake.transform
    x = model.preprocess(frame)
    assert torch.equal(model.unadapted()(x), other.unadapted()(x))


def test_a_model_takes_a_frame_by_the_names_of_its_columns():
    frame = patients()
    model, _ = trained_on(frame, "DAMatch", steps=40, proto_steps=2)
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
