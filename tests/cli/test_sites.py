"""From several sites' data to a deployed model: compare, evaluate, predict and export."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, flipping_domains, image_tree, records_of, save_npz
from PIL import Image

from domainbed_daerm import load
from domainbed_daerm.data.splits import holdout

NEW = flipping_domains([1, 0], size=400, seed=1)


@pytest.fixture
def flips(daerm, tmp_path):
    """A model that is right only with each site's own prototype, and two new sites."""
    data = save_npz(tmp_path / "old.npz", flipping_domains([0, 1, 0, 1], size=400))
    daerm("train", data, "--algorithm", "DAMatch", "--steps", 101, "--hparams", TINY, "--output_dir", tmp_path / "run")
    x, y = (torch.cat(column).numpy() for column in zip(*(domain.tensors for domain in NEW)))
    np.savez(tmp_path / "new.npz", x=x, y=y, domain=np.repeat(["p", "q"], 400))
    return tmp_path / "run", tmp_path / "new.npz"


@pytest.fixture
def pictures(daerm, tmp_path):
    image_tree(tmp_path / "data", side=32, count=6)
    options = ["--steps", 2, "--hparams", {"proto_steps": 1, "proto_batch_size": 2, "batch_size": 2}]
    daerm(
        "train",
        tmp_path / "data",
        "--algorithm",
        "DAMatch",
        "--test_envs",
        "c",
        *options,
        "--output_dir",
        tmp_path / "run",
    )
    return tmp_path / "run", tmp_path / "data"


def test_compare_holds_out_groups_resumes_and_concludes(daerm, tmp_path):
    data = save_npz(tmp_path / "d.npz", flipping_domains([0, 0, 1, 1, 0, 0, 1, 1], size=400))
    command = ["compare", data, "--groups", 2, "--steps", 101, "--hparams", TINY, "--output_dir", tmp_path / "c"]
    command += ["--peers"]
    daerm(*command, "--n_trials", 1)
    printed = daerm(*command, "--n_trials", 2, "--command_launcher", "local")
    assert "8 runs, of which 4 are finished" in printed and (tmp_path / "c/d-gain.pdf").exists()
    scores = {}
    for run in tmp_path.glob("c/*-trial*"):
        best = max(records_of(run), key=lambda record: record["val_acc"])
        assert best["args"]["test_envs"] in ([0, 2, 4, 6], [1, 3, 5, 7])
        scores.setdefault(best["args"]["algorithm"], []).append(100 * best["test_acc"])
    gain = np.mean(scores["DAMatch"]) - np.mean(scores["ERM"])
    assert f"DAMatch scores {gain:.1f} points above ERM" in printed and gain > 15
    assert "differ in steps" in daerm(*command, "--steps", 5, code=2)
    assert "Did you mean 'DAMatch'" in daerm(*command, "--algorithms", "DAMatsh", code=2)


def test_evaluate_scores_what_it_did_not_adapt_to(daerm, flips, tmp_path):
    daerm("evaluate", *flips, "--output", tmp_path / "e.csv")
    table = pd.read_csv(tmp_path / "e.csv", dtype={"class": str}).fillna("").set_index(["domain", "class"])
    (x, y), (scored, support) = NEW[1].tensors, holdout(400, 0.2, 0, 1)
    hits = load(flips[0]).adapt(x[support])(x[scored]).argmax(1) == y[scored]
    for name, own in (("", hits), ("1", hits[y[scored] == 1])):
        assert table.loc["q", name][["count", "accuracy"]].tolist() == pytest.approx(
            [len(own), own.float().mean().item()], abs=1e-4
        )
    assert table["accuracy"].min() > 0.9 > 0.75 > table["unadapted"].mean() and len(table) == 6

    np.savez(flips[1], x=x, y=y + 1, domain=np.arange(400) % 2)
    assert "no class '2'" in daerm("evaluate", *flips, "--output", tmp_path / "f.csv", code=2)


def test_evaluate_takes_one_sites_folder_and_names_training_sites(daerm, pictures, tmp_path):
    run, data = pictures
    assert "was trained on 'a', 'b'" in daerm("evaluate", run, data, "--output", tmp_path / "all.csv")
    assert "trained on" not in daerm("evaluate", run, data / "c", "--output", tmp_path / "c.csv")
    assert pd.read_csv(tmp_path / "c.csv").iloc[0][["domain", "count"]].tolist() == ["c", 10]


def test_predict_adapts_to_each_named_site(daerm, flips, tmp_path):
    daerm("predict", *flips, "--probabilities", "--output", tmp_path / "p.csv")
    table = pd.read_csv(tmp_path / "p.csv")
    for site, (x, y) in zip("pq", (domain.tensors for domain in NEW)):
        own = table[table["domain"] == site]
        np.testing.assert_allclose(own[["p_0", "p_1"]], load(flips[0]).predict_proba(x), atol=1e-4)
        assert (own["label"] == y.numpy()).mean() > 0.9


def test_predict_takes_sites_from_a_layout_or_a_column_and_never_from_classes(daerm, pictures, tmp_path):
    (run, data), output = pictures, ["--output", tmp_path / "p.csv", "--overwrite"]

    def predicted(*words):
        daerm("predict", run, *words, *output)
        return pd.read_csv(tmp_path / "p.csv")

    together, alone = predicted(data, "--layout", "domain"), predicted(data / "b")
    assert together[together["domain"] == "b"].iloc[:, :3].values.tolist() == alone.values.tolist()
    together[["domain", "path"]].rename(columns={"domain": "Site"}).to_csv(tmp_path / "m.csv", sep=";")
    assert predicted(tmp_path / "m.csv", "--columns", "domain=site").equals(together)
    assert "leaks the labels" in daerm("predict", run, data / "b", "--layout", "domain", *output, code=2)


def test_pil_images_serve_as_their_files_do(pictures):
    model, paths = load(pictures[0]), sorted(pictures[1].glob("c/*/*.png"))
    images = [Image.open(path).convert("L") for path in paths]
    x = model.preprocess(images)
    assert torch.equal(x, model.preprocess(paths)) and torch.equal(x[:1], model.preprocess(images[0]))
    assert torch.equal(model.adapt([(image, 0) for image in images])(x), model.adapt(paths)(x))


WITHOUT_US = """
import json, sys, numpy as np
from PIL import Image
sys.modules["domainbed_daerm"] = None
file, *paths = sys.argv[1:]
about = json.load(open(file + ".json"))["preprocessing"]
x = np.stack([Image.open(p).convert("RGB").resize((about["width"], about["height"]), Image.BILINEAR) for p in paths])
x = np.float32((x / 255 - about["mean"]) / about["std"]).transpose(0, 3, 1, 2)
if file.endswith("onnx"):
    import onnxruntime
    print(onnxruntime.InferenceSession(file).run(None, {"inputs": x})[0].tolist())
else:
    import torch
    print(torch.export.load(file).module()(torch.tensor(x)).tolist())
"""


@pytest.mark.parametrize("suffix, needed", [("pt2", "torch.export"), ("onnx", "onnxscript")])
def test_an_export_gives_the_same_logits_without_this_package(daerm, pictures, tmp_path, suffix, needed):
    pytest.importorskip(needed)
    (run, data), file = pictures, tmp_path / f"site.{suffix}"
    daerm("export", run, "--support", data / "c", "--output", file)
    model, paths = load(run), sorted(data.glob("c/*/*.png"))[:7]
    printed = subprocess.run(
        [sys.executable, "-c", WITHOUT_US, file, *paths], capture_output=True, text=True, check=True
    )
    np.testing.assert_allclose(json.loads(printed.stdout), model.adapt(data / "c")(model.preprocess(paths)), atol=1e-4)
    assert json.loads((tmp_path / f"site.{suffix}.json").read_text())["classes"] == ["dark", "light"]
