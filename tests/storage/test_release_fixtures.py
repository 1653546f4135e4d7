"""Release 4f3b682 wrote the files in fixtures/4f3b682, and every later release must use them. Never regenerate them.

`job.json` trains DAMatch on `images`, with a small backbone that has batch norms. `run` is its result, and
`unfinished` is the same job, stopped after two of its four pretraining steps. `cached.json` trains on the vectors of
fixtures/v1, and left its pretraining in `cache`.
"""

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, records_of
from PIL import Image

from domainbed_daerm import load
from domainbed_daerm.storage.files import cache_folder

RELEASED = ROOT / "tests/fixtures/4f3b682"
NEW_SITE = sorted((RELEASED / "images/c").rglob("*.png"))


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED, tmp_path / "copy")
    shutil.copy(ROOT / "tests/fixtures/v1/data.npz", folder)
    monkeypatch.chdir(folder)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def assert_released_classes(run):
    """Its recipe has become weights, which give the same classes and other logits."""
    expected = np.argmax(read_json(RELEASED / "logits.json")["adapted"], 1)
    assert load(run).predict_proba(NEW_SITE).argmax(1).tolist() == expected.tolist()


def assert_released_steps(run):
    """The seeds are not those of the release, so the losses are only near its own."""
    for record, released in zip(records_of(Path(run)), records_of(RELEASED / "run"), strict=True):
        assert record["step"] == released["step"]
        assert record["loss"] == pytest.approx(released["loss"], abs=0.1)


def test_a_model_with_batch_norm_moments_predicts_the_same_without_its_backbones_file():
    Path("weights.safetensors").unlink()
    assert_released_classes("run")


def test_predict_writes_the_same_labels(daerm):
    daerm("predict", "run", "images/c", "--probabilities", "--output", "today.csv")
    for row, released in zip(read_rows("today.csv"), read_rows("predictions.csv"), strict=True):
        assert (row["path"], row["label"]) == (released["path"], released["label"])


def test_a_run_that_was_stopped_during_pretraining_resumes(daerm):
    printed = daerm("train", "--config", "job.json", "--output_dir", "unfinished")
    assert "Resuming pretraining at step 2" in printed
    assert_released_steps("unfinished")


def test_the_command_in_a_runs_provenance_repeats_the_run(daerm):
    words = shlex.split(read_json("run/provenance.json")["command"])
    daerm(*words[words.index("domainbed_daerm") + 1 :], "--hparams", {"calibrate": "both"})  # the release's default
    assert_released_steps("repeated-run")
    assert read_json("repeated-run/provenance.json").keys() >= read_json("run/provenance.json").keys()


def test_a_cached_pretraining_is_listed_and_not_taken_for_one_with_todays_seed(daerm):
    shutil.copytree("cache", cache_folder())
    listing = daerm("cache", "list")
    assert "data, trial 0, test_envs [2]" in listing and "damaged" not in listing

    flags = ["--config", "cached.json", "--hparams", {"table_network": False}, "--overwrite", "--output_dir", "again"]
    assert "Using the cached pretraining" not in daerm("train", *flags)
    assert "Using the cached pretraining" in daerm("train", *flags)


def test_an_image_store_is_listed_and_used(daerm):
    def train(folder):
        hparams = {"fast": True, "image_size": 8, "batch_size": 2}
        options = ["--algorithm", "ERM", "--test_envs", "c", "--steps", 1, "--workers", 0, "--hparams", hparams]
        daerm("train", "images", *options, "--output_dir", folder)
        return records_of(Path(folder))

    # A store's name comes from its files' places and time stamps, so the released store takes a new one's name.
    with_a_new_store = train("first")
    (store,) = cache_folder().glob("*.images")
    (released,) = Path("cache").glob("*.images")
    shutil.copyfile(released, store)
    assert "30 images of 8x8" in daerm("cache", "list")
    assert train("second") == with_a_new_store
    assert store.read_bytes() == released.read_bytes()  # it was not built again


def test_a_comparison_is_taken_up_with_no_run_repeated(daerm):
    hparams = read_json("comparison/comparison.json")["hparams"]
    options = ["--n_trials", 1, "--steps", 4, "--hparams", hparams, "--command_launcher", "local"]
    printed = daerm("compare", "data.npz", "--output_dir", "comparison", *options)
    assert "6 runs, of which 6 are finished" in printed
    assert "44.8" in printed and "60.4" in printed  # the averages of ERM and DAMatch that the release printed
    assert "An earlier release made runs of this comparison" in printed
    more = daerm("compare", "data.npz", "--output_dir", "comparison", *options, "--n_trials", 2, code=2)
    assert "ERM's weight_average (then false, now true)" in more


def test_an_exports_description_still_says_how_to_prepare_an_image(daerm):
    released = read_json("site.pt2.json")
    steps = released["preprocessing"]
    image = Image.open(NEW_SITE[0]).resize((steps["width"], steps["height"]), Image.Resampling.BILINEAR)
    by_hand = (np.asarray(image) / 255 - steps["mean"]) / steps["std"]
    np.testing.assert_allclose(load("run").preprocess(NEW_SITE[:1])[0].permute(1, 2, 0), by_hand, atol=1e-5)

    daerm("export", "run", "--support", "images/c", "--output", "today.pt2")
    today = read_json("today.pt2.json")
    for name in released.keys() - {"version"}:
        assert today[name] == released[name]
