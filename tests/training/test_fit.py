"""`fit`, and the model's `predict` and `save`."""

import csv
import io
import itertools
import pickle
import random
import tempfile
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, TINY, assert_same_tensors, image_tree
from PIL import Image

from domainbed_daerm import DaermError, fit, load
from domainbed_daerm.data.dataset import labels_of

QUICK = {"steps": 12, "hparams": TINY, "quiet": True, "device": "cpu"}
FLAGS = ["--steps", 12, "--hparams", TINY, "--device", "cpu", "--algorithm", "DAMatch"]


def arrays(rows=180):
    """Three sites in shuffled order, in units that need standardising. The classes are easy to tell apart."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=rows)
    site = rng.choice(["north", "east", "west"], rows)
    x = rng.normal(size=(rows, 4)) + 6 * np.eye(4)[y] + (site == "east")[:, None]
    return 100 * x, y, site


def table():
    x, y, site = arrays()
    frame = pd.DataFrame(x.round(1), columns=list("abcd"))
    frame.loc[::7, "d"] = np.nan
    return frame.assign(colour=np.resize(["red", "blue"], len(y)), kind=y, site=site)


def assert_same_model(first, second):
    assert_same_tensors(first.trained.network.state_dict(), second.trained.network.state_dict())
    assert (first.classes, first.domains) == (second.classes, second.domains)


def chances_in(path):
    with path.open() as file:
        return [[float(row[name]) for name in row if name.startswith("p_")] for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def model():
    return fit(*arrays(), **QUICK)


def test_arrays_tensors_and_data_give_the_model_of_daerm_train(daerm, tmp_path):
    x, y, site = arrays()
    np.savez(tmp_path / "d.npz", x=x, y=y, domain=site)
    flags = ["--seed", 3, "--test_envs", "east", "--metric", "balanced", "--output_dir", tmp_path / "run"]
    daerm("train", tmp_path / "d.npz", *FLAGS, *flags)
    trained = load(tmp_path / "run")
    options = QUICK | {"seed": np.int64(3), "test_envs": "east", "metric": "balanced"}
    assert_same_model(fit(x, y, site, **options), trained)
    assert_same_model(fit(torch.tensor(x, requires_grad=True), torch.tensor(y), pd.Series(site), **options), trained)
    assert_same_model(fit(tmp_path / "d.npz", **options), trained)

    daerm("predict", tmp_path / "run", tmp_path / "d.npz", "--probabilities", "--output", tmp_path / "p.csv")
    np.testing.assert_allclose(trained.predict_proba(x, site), chances_in(tmp_path / "p.csv"), atol=1e-5)
    assert trained.predict(tmp_path / "d.npz").tolist() == trained.predict(x, site).tolist()
    assert trained.predict(x).dtype.kind == "i"


def test_a_dataframe_gives_the_model_of_its_csv(daerm, tmp_path):
    frame = table().assign(id=range(180), split=np.resize(["train", "train", "train", "val", "test"], 180))
    frame.to_csv(tmp_path / "t.csv", index=False)
    flags = ["--columns", "label=kind,domain=site", "--drop", "id", "--output_dir", tmp_path / "run"]
    daerm("train", tmp_path / "t.csv", *FLAGS, *flags)
    trained = load(tmp_path / "run")
    untouched = frame.copy()
    assert_same_model(fit(frame, "kind", "site", drop=["id"], **QUICK), trained)
    assert_same_model(fit(frame, frame["kind"], frame["site"], drop="id", **QUICK), trained)
    assert_same_model(fit(tmp_path / "t.csv", "kind", "site", drop="id", **QUICK), trained)
    pd.testing.assert_frame_equal(frame, untouched)

    is_east = frame["site"] == "east"
    east = frame[is_east].drop(columns="site")
    expected = trained.predict_proba(east.iloc[:, ::-1])
    np.testing.assert_array_equal(trained.predict_proba(frame)[is_east], expected)
    np.testing.assert_array_equal(trained.predict_proba(east.to_numpy()[:, :5]), expected)
    np.testing.assert_array_equal(trained.predict_proba(trained.preprocess(east)), expected)
    with pytest.raises(DaermError, match=r"(?s)looks like an id.*drop='id'"):
        fit(frame, "kind", "site", **QUICK)


def test_images_leave_no_file_behind_and_are_predicted_in_every_form(tmp_path, monkeypatch):
    paths = [path for path, _, _ in image_tree(tmp_path / "data")]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("domainbed_daerm.storage.cache._SETTLED_NS", 0)
    monkeypatch.chdir(tmp_path)
    hparams = {"batch_size": 2, "proto_steps": 1, "proto_batch_size": 4, "fast": True}
    model = fit("data", steps=1, hparams=hparams, quiet=True, workers=0, device="cpu")
    assert [path.name for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")] == ["data"]

    expected = model.predict_proba(paths[:10])
    for form in ("data/a", [Image.open(path) for path in paths[:10]], model.preprocess(paths[:10])):
        np.testing.assert_allclose(model.predict_proba(form), expected, atol=1e-5)


def test_images_as_bytes_are_predicted_as_they_were_trained_on():
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(20, 8, 8, 3), dtype=np.uint8)
    model = fit(x, np.arange(20) % 2, np.arange(20) // 10, "ERM", 1, {"batch_size": 2}, quiet=True)
    prepared = model.preprocess([Image.fromarray(picture) for picture in x])
    np.testing.assert_allclose(model.predict_proba(x), model.predict_proba(prepared), atol=1e-5)


def test_the_callers_state_is_left_alone_and_does_not_matter(model, capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)  # DomainBed's script leaves it on

    def states():
        return pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()])

    torch.manual_seed(99)
    before = states()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error")
        again = fit(*arrays(), **QUICK)
        again.predict(arrays()[0])
    assert states() == before and not torch.backends.cudnn.deterministic
    assert capsys.readouterr() == ("", "")
    assert_same_model(again, model)


def test_fit_says_what_it_read_and_selected_and_a_notebook_gets_a_live_bar(capsys, monkeypatch):
    notebook_stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr("sys.stderr", notebook_stream)
    monkeypatch.setattr("tqdm.std.time", itertools.count(0, 0.25).__next__)  # a log's bar would wait for 15 seconds
    fit(table(), "kind", "site", **QUICK | {"quiet": False})
    printed = capsys.readouterr().out
    assert "2 categories: 'blue', 'red'" in printed and "Selected step" in printed and "val_acc" not in printed
    bars = notebook_stream.getvalue()
    assert "Training:" in bars and " 6/12 " in bars and "\x1b[A" not in bars


@pytest.mark.parametrize(
    "values", [[10, 2, -3], ["10", "2", "1"], [2.0, 1.0, 7.0], [True, False, False], ["é ", "b", "=1"]], ids=str
)
@pytest.mark.parametrize("as_frame", [False, True])
def test_labels_come_back_in_their_own_type_also_from_a_file(values, as_frame, tmp_path):
    x, numbers, site = arrays()
    y = pd.Series([values[number] for number in numbers])
    x = pd.DataFrame(x) if as_frame else x
    model = fit(x, y, site, "ERM", **QUICK)
    model.save(tmp_path / "m.safetensors")
    for predicted in (model.predict(x).tolist(), load(tmp_path / "m.safetensors").predict(x).tolist()):
        assert np.mean(y == predicted) > 0.95 and type(predicted[0]) is type(values[0])


@pytest.mark.parametrize(
    "classes, labels",
    [(["-1", "10"], [-1, 10]), (["0.5", "1"], [0.5, 1.0]), (["False", "True"], [False, True])]
    + [(names, names) for names in (["007", "1"], ["1.1", "1.10"], ["1", "a"])],
)
def test_classes_from_a_file_are_numbers_only_if_nothing_is_lost(classes, labels):
    assert repr(labels_of(classes, None).tolist()) == repr(labels)


def test_predicting_is_adapting_to_each_site_or_to_the_support(model):
    x, _, site = arrays()
    east = torch.tensor(x[site == "east"], dtype=torch.float32)
    expected = model.adapt(east, "support")(east).softmax(1).numpy()
    np.testing.assert_allclose(model.predict_proba(x, site)[site == "east"], expected, atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(east, support=east), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(east[0], None, east, "support"), expected[:1], atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(iter(east.split(7))), expected, atol=1e-6)
    whole_numbers = east.numpy().round().astype(int)
    np.testing.assert_allclose(model.predict_proba(whole_numbers.tolist()), expected, atol=0.02)


def test_a_saved_or_pickled_model_predicts_alike(model, tmp_path):
    x = arrays()[0]
    model.save(tmp_path / "new/m.safetensors")
    for copy in (load(tmp_path / "new/m.safetensors"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_proba(x), model.predict_proba(x))
    with pytest.raises(DaermError, match=r"\.safetensors"):
        model.save(tmp_path / "model.pt")


@pytest.mark.filterwarnings("ignore:These inputs run")
def test_the_models_of_earlier_releases_can_be_saved_again(tmp_path):
    files = [path for path in (ROOT / "tests/fixtures").rglob("*model*") if path.suffix in (".pkl", ".safetensors")]
    assert files
    for file in files:
        old = load(file)
        old.save(tmp_path / "m.safetensors")
        x = torch.rand(3, *old.input_shape)
        np.testing.assert_array_equal(load(tmp_path / "m.safetensors").predict_proba(x), old.predict_proba(x))


def test_bad_calls_name_their_cause(model):
    x, y, site = arrays()
    calls = {
        "`domains` must have an entry": lambda: fit(x, y),
        "180 rows but `y` has 179": lambda: fit(x, y[1:], site),
        "as a pandas DataFrame": lambda: fit(np.where(x > 0, x, np.nan), y, site),
        "have no domain": lambda: fit(x, y, [None, *site[1:]]),
        "one integer or string": lambda: fit(x, x[:, 0], site),
        "Did you mean 'metric'": lambda: fit(x, y, site, metrc="auroc"),
        "Put it under `hparams`": lambda: fit(x, y, site, lr=0.1),
        "No folder is kept": lambda: fit(x, y, site, output_dir="run"),
        "holds its own labels": lambda: fit("RotatedDigits", y),
        "no column 'ill'": lambda: fit(table(), "ill", "site"),
        "which column has the domain": lambda: fit(table().rename(columns={"site": "town"}), "kind"),
        "of shape \\(4,\\)": lambda: model.predict(x[:, :3]),
        "NaN": lambda: model.predict(np.where(x > 0, x, np.nan)),
        "no inputs": lambda: model.predict([]),
        "180 inputs, but 2 domains": lambda: model.predict(x, ["a", "b"]),
        "support has no inputs": lambda: model.predict(x, site, support=x),
    }
    for message, call in calls.items():
        with pytest.raises(DaermError, match=message):
            call()


def test_hundreds_of_sites_are_told_how_to_make_a_step_cheap():
    rng = np.random.default_rng(0)
    data = (rng.normal(size=(700, 3)), rng.integers(2, size=700), np.arange(700) // 10)
    with pytest.warns(UserWarning, match='all 70 training domains.*"domains_per_step": 16'):
        fit(*data, "ERM", 1, TINY | {"table_network": False}, quiet=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*domains_per_step")
        fit(*data, "ERM", 1, TINY, quiet=True)
