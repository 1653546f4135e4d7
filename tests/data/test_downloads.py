"""Metadata, images and arrays as published datasets and instruments have them."""

import itertools
import json
import shutil
import struct
import zlib

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import ROOT, records_of
from PIL import Image

from domainbed_daerm import DaermError
from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.data.splits import holdout
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.reading import Reading
from domainbed_daerm.storage.files import home

SITES = ["east", "west"]
CLASSES = ["bird", "dog"]
ROWS = list(itertools.product(SITES, CLASSES, range(5)))
SPLIT = [0, 0, 0, 1, 2]
CODES = "0=train,1=val,2=test"
QUICK = ["--steps", 1, "--hparams", {"batch_size": 2}]


def picture(site, label, n):
    return np.random.default_rng([SITES.index(site), CLASSES.index(label), n]).integers(256, size=(8, 8, 3), dtype="u1")


def save_plain(pixels, path):
    Image.fromarray(pixels).save(path)


def tree(root, where="{site}/{label}/{n}.png", save=save_plain):
    for site, label, n in ROWS:
        path = root / where.format(site=site, label=label, n=n, code=SPLIT[n], split="test" if n > 2 else "train")
        path.parent.mkdir(parents=True, exist_ok=True)
        save(picture(site, label, n), path)
    return root


def coded_manifest(folder, codes=(0, 1, 2)):
    """Bare names of files that lie in images/, and splits as codes."""
    tree(folder / "images", "{site}-{label}-{n}.png")
    rows = [(f"{site}-{label}-{n}.png", label, site, codes[SPLIT[n]]) for site, label, n in ROWS]
    pd.DataFrame(rows, columns=["path", "label", "domain", "split"]).to_csv(folder / "metadata.csv")
    return folder / "metadata.csv"


def rows_of(data, **options):
    """(domain, class, number, split) for each image."""
    dataset = open_dataset(str(data), Settings(), Reading(**options))
    found = []
    for domain in dataset.domains:
        for path, label, split in zip(domain.inputs.rows, domain.labels, domain.splits):
            found.append((domain.name, dataset.classes[label], int(path[-5]), split))
    return sorted(found)


EXPECTED = [(site, label, n, SPLIT[n]) for site, label, n in ROWS]


@pytest.fixture
def model(daerm, tmp_path):
    daerm("train", tree(tmp_path / "trained_on"), "--algorithm", "ERM", *QUICK, "--output_dir", tmp_path / "run")
    return tmp_path / "run"


def test_the_refusals_name_the_flags(daerm, tmp_path):
    show = ["dataset", "show", coded_manifest(tmp_path)]
    assert f"--splits {CODES}" in daerm(*show, code=2)
    assert "split is '2' (4 such rows)" in daerm(*show, "--splits", "0=train,1=val", code=2)
    refusal = daerm(*show, "--splits", CODES, "--skip_unreadable", code=2)
    assert f"--root {tmp_path / 'images'}" in refusal and "skip_unreadable" not in refusal
    assert "is not a folder" in daerm(*show, "--splits", CODES, "--root", tmp_path / "none", code=2)


@pytest.mark.parametrize(
    "codes, splits",
    [((0, 1, 2), CODES), ((0.0, 1.0, 2.0), "0 = Train, 1=val, 2=test,"), (("train", "B", "-1"), "b=val,-1=test")],
)
def test_codes_for_splits_in_a_manifest(tmp_path, codes, splits):
    assert rows_of(coded_manifest(tmp_path, codes), splits=splits, root=str(tmp_path / "images")) == EXPECTED


def test_codes_for_splits_in_folders_and_arrays(tmp_path):
    folders = tree(tmp_path / "data", "{site}/{code}/{label}/{n}.png")
    assert rows_of(folders, layout="domain/split/class", splits=CODES) == EXPECTED
    np.savez(tmp_path / "a.npz", x=np.eye(3), y=[0, 1, 0], domain=[0, 0, 0], split=[2, 0, 1])
    (domain,) = open_dataset(str(tmp_path / "a.npz"), Settings(), Reading(splits="2=train,1=val,0=test")).domains
    assert domain.splits.tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    "data, options, message",
    [
        ("data", {"splits": CODES}, "no folder level holds splits"),
        ("a.npz", {"splits": CODES}, "no split column"),
        ("a.txt", {"splits": CODES}, "has none"),
        ("data", {"root": "."}, "`root` is for"),
        ("a.npz", {"root": "."}, "`root` is for"),
        ("RotatedDigits", {"root": "."}, "as it was added"),
        ("data", {"splits": "train=0"}, "like 0=train"),
        ("data", {"splits": "0=train,0=val"}, "both train and val"),
    ],
)
def test_flags_that_cannot_apply_are_refused(tmp_path, monkeypatch, data, options, message):
    monkeypatch.chdir(tmp_path)
    tree(tmp_path / "data")
    np.savez("a.npz", x=np.eye(2), y=[0, 1], domain=[0, 0])
    (tmp_path / "a.txt").write_text("data/east/dog/0.png 0\n")
    with pytest.raises(DaermError, match=message):
        rows_of(data, **options)


def test_splits_and_root_serve_every_command(daerm, tmp_path, monkeypatch):
    manifest = coded_manifest(tmp_path)
    monkeypatch.chdir(tmp_path)
    flags = ["--splits", CODES, "--root", "images"]
    counts = "splits: train 12, val 4, test 4"

    hparams = {"batch_size": 2, "proto_steps": 1, "proto_batch_size": 2}
    options = ["--steps", 1, "--hparams", hparams, "--test_envs", "west"]
    assert counts in daerm("train", manifest, *flags, *options, "--output_dir", "run")
    assert records_of(tmp_path / "run")[0]["args"].items() >= {"splits": CODES, "root": f"{tmp_path}/images"}.items()
    (tmp_path / "job.toml").write_text(f'data = "metadata.csv"\nsplits = "{CODES}"\nroot = "images"\n')
    assert counts in daerm("train", "--config", "job.toml", "--algorithm", "ERM", *QUICK, "--output_dir", "configured")
    once = ["--algorithms", "ERM", "--n_trials", 1, "--command_launcher", "local"]
    assert counts in daerm("compare", manifest, *flags, *once, *QUICK, "--output_dir", "compared")
    assert counts in daerm("evaluate", "run", manifest, *flags, "--output", "scores.csv")
    assert "Wrote 20 predictions" in daerm("predict", "run", manifest, *flags, "--output", "predicted.csv")
    torch.save(timm.create_model("resnet10t", num_classes=0).state_dict(), "w.pth")
    backbone = ["--backbone", "resnet10t", "--backbone_weights", "w.pth", "--image_size", 32]
    daerm("features", manifest, *flags, *backbone, "--output", "features.npz")
    assert counts in daerm("dataset", "show", "features.npz")
    daerm("dataset", "add", "Birds", manifest, *flags)

    monkeypatch.chdir(tmp_path / "run")
    assert rows_of("Birds") == EXPECTED
    assert counts in daerm("consistency", ".", "--repeats", 2)
    (tmp_path / "images").rename(tmp_path / "moved")
    assert counts in daerm("consistency", ".", "--repeats", 2, "--root", tmp_path / "moved")


def test_an_added_dataset_of_version_3_still_opens(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/v3/datasets", home() / "datasets")
    coded_manifest(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert rows_of("Birds") == EXPECTED


def test_an_added_dataset_of_version_1_reads_as_it_did(tmp_path):
    x = np.zeros((4, 9, 9, 6), dtype="f4")
    np.savez(tmp_path / "a.npz", x=x, y=["1", "1.0"] * 2, domain=[0] * 4, split=["train", "test"] * 2)
    entry = json.loads((ROOT / "tests/fixtures/v1/datasets/Flips.json").read_text())
    (home() / "datasets").mkdir(parents=True)
    (home() / "datasets/Old.json").write_text(json.dumps(entry | {"source": f"{tmp_path}/a.npz", "domains": ["0"]}))
    with pytest.warns(UserWarning, match="keeps the reading"):
        old = open_dataset("Old", Settings())
    new = open_dataset(str(tmp_path / "a.npz"), Settings())
    assert (old.input_shape, old.classes, old.is_split) == ((9, 9, 6), ["1", "1.0"], False)
    assert (new.input_shape, new.classes, new.is_split) == ((6, 9, 9), ["1"], True)


def write_lists(folder, numbers_by_split):
    for site, (split, numbers) in itertools.product(SITES, numbers_by_split.items()):
        lines = [f"{site}/{label}/{n}.png {label}\n" for label in CLASSES for n in numbers]
        (folder / f"{site}_{split}_kfold.txt").write_text("".join(lines))
    return folder / "*.txt"


def test_a_test_list_that_repeats_the_others_counts_as_full(tmp_path):
    tree(tmp_path / "pictures")
    root = str(tmp_path / "pictures")
    lists = write_lists(tmp_path, {"train": range(4), "crossval": [4], "test": range(5)})
    assert rows_of(lists, root=root) == [(site, label, n, int(n == 4)) for site, label, n in ROWS]
    write_lists(tmp_path, {"test": range(3, 5)})
    with pytest.raises(DaermError, match="both trained on and scored"):
        rows_of(lists, root=root)


def save_pages(pixels, path):
    first, *others = Image.fromarray(pixels).split()
    first.save(path, save_all=True, append_images=others)


def save_with_preview(pixels, path):
    image = Image.fromarray(pixels)
    preview = image.resize((4, 4)) if path.suffix == ".tif" else image
    image.save(path, "TIFF" if path.suffix == ".tif" else "MPO", save_all=True, append_images=[preview])


def save_deep_colour(values, path):
    """Pillow writes none of these."""
    height, width, _ = values.shape
    if path.suffix == ".ppm":
        path.write_bytes(f"P6 {width} {height} 65535\n".encode() + values.astype(">u2").tobytes())
    elif path.suffix == ".tif":
        data = values.astype("<u2").tobytes()
        tags = {256: width, 257: height, 258: 16, 262: 2, 273: 8, 277: 3, 278: height, 279: len(data)}
        directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
        path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + b"\x08\0" + directory + bytes(4))
    else:
        lines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
        header = struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0)
        content = b"\x89PNG\r\n\x1a\n"
        for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND"):
            content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        path.write_bytes(content)


def save_10_bits(pixels, path):
    save_deep_colour(4 * pixels.astype(int), path)


def save_16_bits(pixels, path):
    save_deep_colour(257 * pixels.astype(int), path)


@pytest.mark.parametrize(
    "suffix, save, message",
    [
        ("tif", save_pages, "has 3 pages"),
        ("gif", save_pages, "has 3 frames"),
        ("png", save_10_bits, "nearly black"),
        ("tif", save_10_bits, "nearly black"),
        ("ppm", save_10_bits, "nearly black"),
    ],
)
def test_files_that_would_lose_their_content_stop_the_command(daerm, model, tmp_path, suffix, save, message):
    data = tree(tmp_path / "data", "{site}/{label}/{n}." + suffix, save)
    assert message in daerm("dataset", "show", data, code=2)
    for command in ("predict", "evaluate"):
        assert message in daerm(command, model, data / "east", "--output", tmp_path / "out.csv", code=2)
    assert message in daerm("dataset", "show", data, "--allow_suspect")


@pytest.mark.parametrize(
    "suffix, save",
    [("jpg", save_with_preview), ("tif", save_with_preview), ("png", save_16_bits), ("tif", save_16_bits)],
)
def test_previews_and_the_full_range_of_16_bits_pass(daerm, tmp_path, suffix, save):
    printed = daerm("dataset", "show", tree(tmp_path, "{site}/{label}/{n}." + suffix, save))
    assert "Read 20 inputs" in printed and "Warning" not in printed


@pytest.mark.parametrize(
    "labels, mark",
    [
        ([0, 1, -1], "-1"),
        ([0, 1, 2, -100], "-100"),
        ([0, 1, 255], "255"),
        (["cat", "dog", "Unlabeled"], "Unlabeled"),
        ([-1, 1], None),
        ([-2, -1, 0, 1], None),
        ([97, 98, 99], None),
    ],
)
def test_a_label_that_may_mean_none_is_warned_of(daerm, tmp_path, labels, mark):
    x = np.random.default_rng(0).normal(size=(24, 2))
    np.savez(tmp_path / "a.npz", x=x, y=np.resize(labels, 24), domain=np.arange(24) // 12)
    printed = daerm("dataset", "show", tmp_path / "a.npz")
    assert (f"The label {mark} counts as a class" in printed) if mark else ("Warning" not in printed)


@pytest.mark.parametrize(
    "shape, stops",
    [((8, 200), True), ((128, 9), True), ((1, 64, 256), True), ((70, 70), False), ((3, 66, 140), False)],
)
def test_signals_do_not_get_a_network_for_photographs_unasked(daerm, tmp_path, shape, stops):
    x = np.random.default_rng(0).normal(size=(10, *shape))
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(10) % 2, domain=np.arange(10) // 5)
    printed = daerm("dataset", "show", tmp_path / "a.npz", code=2 if stops else 0)
    assert ("pretrained on ImageNet" in printed and "`backbone`" in printed) == stops


@pytest.mark.parametrize("name, data", [("east.mat", "*.mat"), ("east.mat", "."), ("a.h5", "a.h5"), ("a.npz", "*.npz")])
def test_other_files_of_arrays_are_shown_the_form_of_an_npz(daerm, tmp_path, name, data):
    for prefix in ("", "other_"):
        (tmp_path / f"{prefix}{name}").write_bytes(b"MATLAB 5.0\0")
    assert "x=inputs, y=labels, domain=sites" in daerm("dataset", "show", tmp_path / data, code=2)


def test_sites_in_an_unused_array_or_column_are_warned_of(daerm, model, tmp_path):
    sites, labels, _ = zip(*ROWS)
    x = np.stack([np.asarray(Image.fromarray(picture(*row)).resize((28, 28))) for row in ROWS])
    np.savez(tmp_path / "a.npz", x=x, y=labels, site=sites, number=np.arange(20))
    paths = [f"trained_on/{site}/{label}/{n}.png" for site, label, n in ROWS]
    pd.DataFrame({"path": paths, "label": labels, "site": sites}).to_csv(tmp_path / "a.csv")
    for command, name in itertools.product(("predict", "evaluate"), ("a.npz", "a.csv")):
        words = [command, model, tmp_path / name, "--output", tmp_path / "out.csv", "--overwrite"]
        printed = daerm(*words)
        assert "has no `domain`" in printed and " 'site' is not used" in printed and "'number'" not in printed
        assert "is not used" not in daerm(*words, "--columns", "domain=")
        assert "is not used" not in daerm(*words, "--columns", "domain=site")
        assert set(pd.read_csv(tmp_path / "out.csv")["domain"]) == set(SITES)


def test_evaluate_takes_a_single_site_in_its_usual_forms(daerm, model, tmp_path):
    def scores(data):
        daerm("evaluate", model, data, "--output", tmp_path / "scores.csv", "--overwrite")
        return pd.read_csv(tmp_path / "scores.csv").fillna("")

    def counts(data):
        return scores(data)[["domain", "class", "count"]].values.tolist()

    east = tree(tmp_path / "plain") / "east"
    rows = [(f"plain/east/{label}/{n}.png", label) for site, label, n in ROWS if site == "east"]
    pd.DataFrame(rows, columns=["path", "label"]).to_csv(tmp_path / "east.csv", index=False)
    assert scores(tmp_path / "east.csv").equals(scores(east))

    split = tree(tmp_path / "split", "{site}/{split}/{label}/{n}.png") / "east"
    assert counts(split) == [["east", "", 4], ["east", "bird", 2], ["east", "dog", 2]]

    shutil.rmtree(east / "bird")
    assert counts(east) == [["east", "", 4], ["east", "dog", 4]]
    assert counts(east / "dog") == [["dog", "", 4], ["dog", "dog", 4]]
    daerm("predict", model, east, "--output", tmp_path / "predicted.csv")
    is_right = pd.read_csv(tmp_path / "predicted.csv")["label"] == "dog"
    assert scores(east)["accuracy"][0] == is_right[holdout(5, 0.2, 0, 0)[0]].mean()


@pytest.mark.parametrize("spelling", ["\uff44\uff4f\uff47", "\x1b[32mdog\x1b[0m"], ids=["full width", "coloured"])
def test_a_class_that_only_looks_the_same_is_found(daerm, tmp_path, spelling):
    labels = ["bird", "dog"] * 5 + ["bird", spelling] * 5
    np.savez(tmp_path / "a.npz", x=np.eye(20), y=labels, domain=np.arange(20) // 10)
    assert "spell 1 classes differently" in daerm("dataset", "show", tmp_path / "a.npz", code=2)
