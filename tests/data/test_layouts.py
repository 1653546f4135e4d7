"""The same pictures, as the field's downloads lay them out."""

import itertools
import json
import shutil
import warnings

import numpy as np
import pytest
import timm
import torch
from helpers import records_of
from PIL import Image

from domainbed_daerm import DaermError, load
from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.data.splits import Splits
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.reading import Reading
from domainbed_daerm.storage.files import home

SITES, CLASSES = ["east", "north", "west"], ["bird", "car", "dog"]
ROWS = list(itertools.product(SITES, CLASSES, range(5)))
USUAL, SPLIT = ("train", "val", "test"), [0, 0, 0, 1, 2]
QUICK = ["--algorithm", "ERM", "--steps", 1, "--hparams", {"batch_size": 2}]


def picture(site, label, n):
    return np.random.default_rng([SITES.index(site), CLASSES.index(label), n]).integers(256, size=(8, 8, 3), dtype="u1")


def tree(root, where="{s}/{c}", words=USUAL, pixels=picture, suffix="png"):
    for s, c, n in ROWS:
        folder = root / (where(s, c, n) if callable(where) else where).format(s=s, c=c, p=words[SPLIT[n]], odd=n % 2)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(s, c, n)).save(folder / f"{n}.{suffix}")
    return root


def read(data, **options):
    """(domain, class, number, split) for each image."""
    dataset = open_dataset(str(data), Settings(), Reading(**options))
    return sorted(
        (d.name, dataset.classes[d.labels[row]], int(path[-5]), None if d.splits is None else d.splits[row])
        for d in dataset.domains
        for row, path in enumerate(d.inputs.rows)
    )


def expected(split):
    return [(s, c, n, SPLIT[n] if split else None) for s, c, n in ROWS]


@pytest.mark.parametrize(
    "where, words",
    [
        ("{s}/{p}/{c}", ("train", "crossval", "test")),
        ("{p}/{s}/{c}", ("Training Set", "Validation Set", "Testing Set")),
        ("archive/{p}/{p}/{s}/{c}", ("seg_train", "seg_val", "seg_test")),
        ("{s}/images/{s}_{p}/{c}", USUAL),
        ("{p}/{s}/{s}/{c}", ("train2017", "val2017", "test2017")),
        ("{p}/{s}/{c}", ("train", "val_ood", "test_public")),
        ("{s}/{p}/{c}", ("Train Set", "Val", "test_images")),
        ("{s}/images/{c}", USUAL),
        ("download/v1/{s}/{s}_jpg/{c}", USUAL),
        ("download/{s}/{c}", USUAL),
        ("{s}/{c}/{c}{odd}", USUAL),
    ],
)
def test_a_layout_is_worked_out(tmp_path, where, words):
    assert read(tree(tmp_path, where, words)) == expected("{p}" in where)


def test_vlcs_has_a_folder_that_repeats_its_splits(tmp_path):
    tree(tree(tmp_path, "{s}/{p}/{c}"), "{s}/full/{c}")
    assert read(tmp_path) == expected(True)


@pytest.mark.parametrize(
    "where, layout", [("{s}/{c}/batch{odd}", "domain/*/class"), ("{s}/{c}/{p}", "domain/class/split")]
)
def test_folders_below_a_class_are_pooled_with_a_hint(tmp_path, where, layout):
    with pytest.warns(UserWarning, match=f"layout='{layout}'".replace("*", r"\*")):
        assert read(tree(tmp_path, where)) == expected(False)


@pytest.mark.parametrize("below", ["", "/{c}{odd}"])
def test_a_class_may_be_called_train(tmp_path, below):
    found = read(tree(tmp_path, lambda s, c, n: "{s}/" + c.replace("car", "train") + below))
    assert found == sorted((s, c.replace("car", "train"), n, None) for s, c, n in ROWS)


@pytest.mark.parametrize(
    "where, layout",
    [
        ("{s}/{s}-patient{odd}/{c}", "domain/*/class"),
        (lambda s, c, n: f"{s}/cam{SITES.index(s)}/{c}", "domain/*/class"),
    ],
)
def test_two_plausible_readings_are_both_shown(tmp_path, where, layout):
    with pytest.raises(DaermError, match="several ways") as refusal:
        read(tree(tmp_path, where))
    assert "layout='domain/class'" in str(refusal.value) and f"layout='{layout}'" in str(refusal.value)
    assert read(tmp_path, layout=layout) == expected(False)


@pytest.mark.parametrize(
    "where, message",
    [
        (lambda s, c, n: "{s}/unlabeled/{c}" if n == 0 else "{s}/train/{c}", "first move 'unlabeled'"),
        ("v{odd}/v{odd}/{s}/{c}", r"'\*/\*/domain/class': domain 'east'"),
        ("{p}/{c}", "no level for the domain"),
        ("{s}/{p}", "no level for the class"),
        (lambda s, c, n: "{s}/{c}" if s == "west" else "{s}/images/{c}", "a level deeper"),
        (lambda s, c, n: "{s}/{c}" if s == "west" else "{s}/{p}/{c}", "several ways"),
        (lambda s, c, n: "{s}/extra/{c}" if n == 0 else "{s}/{p}/{c}", "first move 'extra'"),
    ],
)
def test_an_uneven_tree_is_refused(tmp_path, where, message):
    with pytest.raises(DaermError, match=message):
        read(tree(tmp_path, where))


@pytest.mark.parametrize(
    "name, prefix, pattern",
    [("{s}_{p}.txt", "", "*.txt"), ("txt/{s}_{p}_list.txt", "/their/disk/", "txt/*"), ("{p}.txt", "./", "*.txt")],
)
def test_lists_of_paths_and_labels(tmp_path, name, prefix, pattern):
    (tree(tmp_path) / "txt").mkdir()
    for s, c, n in ROWS:
        with (tmp_path / name.format(s=s, p=USUAL[SPLIT[n]])).open("a", newline="") as file:
            file.write(f"{prefix}{s}/{c}/{n}.png {CLASSES.index(c)}\r\n")
    assert read(tmp_path / pattern) == [(s, str(CLASSES.index(c)), n, split) for s, c, n, split in expected(True)]


def test_lists_that_number_a_class_differently_are_refused(tmp_path):
    for site, first in (("east", 0), ("west", 1)):
        (tmp_path / f"{site}.txt").write_text("".join(f"{site}/{c}/0.png {i}\n" for i, c in enumerate(CLASSES, first)))
    with pytest.raises(DaermError, match="'bird' is class 0 in 'east' and class 1 in 'west'"):
        read(tmp_path / "*.txt")


@pytest.mark.parametrize("words", [USUAL, ("train", "train", "test")])
def test_only_train_rows_train_and_test_rows_never_select(daerm, tmp_path, words):
    data = tree(tmp_path / "data", "{s}/{p}/{c}", words)
    splits = Splits.of(open_dataset(str(data), Settings()), [1], [2], 0.2, 0)
    kinds = [
        {path.split("/")[-3] for path in part.inputs.rows} for part in (*splits.ins, *splits.outs, splits.tests[0])
    ]
    assert kinds == [{"train"}, {words[1]}, {"test"}, {words[1]}, {"train"}, {*words[:2]}, {"test"}]
    assert not set(splits.ins[0].inputs.rows) & set(splits.outs[0].inputs.rows)
    printed = daerm("train", data, *QUICK, "--test_envs", "west", "--output_dir", tmp_path / "run")
    assert printed.startswith("Read 45 inputs") and "test 9" in printed
    (record,) = records_of(tmp_path / "run")
    assert record["train_test_acc"] == pytest.approx((record["env0_test_acc"] + record["env1_test_acc"]) / 2)


WRONG_TASKS = {
    "'Dog' in west and 'dog' in east": {"where": lambda s, c, n: f"{s}/{c.title() if s == 'west' else c}"},
    "'01' in west and '1' in east": {"where": lambda s, c, n: f"{s}/{'0' * (s == 'west')}{CLASSES.index(c)}"},
    "'east' and 'west' share 15 of 15": {"pixels": lambda s, c, n: picture(s.replace("west", "east"), c, n)},
    "the train split and the others share 3": {"where": "{s}/{p}/{c}", "pixels": lambda s, c, n: picture(s, c, n % 4)},
    "only the class": {"where": lambda s, c, n: f"{s}/one/{s}{c}", "layout": "domain/class"},
    "In 'west': The images' brightest values are 1 of 255": {
        "pixels": lambda s, c, n: picture(s, c, n)[..., 0].astype("i4" if s == "west" else "u1") | 15,
        "suffix": "tif",
    },
}


@pytest.mark.parametrize("message", WRONG_TASKS)
def test_every_command_refuses_a_wrong_task(daerm, tmp_path, message):
    options = dict(WRONG_TASKS[message])
    flags = ["--layout", options.pop("layout")] if "layout" in options else []
    data = tree(tmp_path / "data", **options)
    for command in (
        ["train", data, "--output_dir", tmp_path / "run"],
        ["features", data, "--backbone", "resnet18", "--output", tmp_path / "f.npz"],
        ["dataset", "add", "Sites", data],
        ["dataset", "show", data],
    ):
        assert message in daerm(*command, *flags, code=2)
    assert message in daerm("dataset", "show", data, *flags, "--allow_suspect")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_what_only_costs_a_warning(daerm, tmp_path):
    data = tree(tmp_path / "a", pixels=lambda s, c, n: picture("east" if (s, c, n) < ("north", "bird", 2) else s, c, n))
    assert "Warning: The domains 'east' and 'north' share 2 of 15 images" in daerm("dataset", "show", data)
    x = np.random.default_rng(0).integers(2, size=(300, 3))  # rows of a few values repeat by nature
    np.savez(tmp_path / "b.npz", x=x, y=["A", "B"] * 150, domain=np.arange(300) % 3)
    shown = daerm("dataset", "show", tmp_path / "b.npz")
    assert "A: 50, B: 50" in shown and "share" not in shown


def test_a_held_out_domain_must_share_a_class(daerm, tmp_path):
    data = tree(tmp_path / "data", lambda s, c, n: f"{s}/{c}{'s' * (s == 'west')}")
    command = ["train", data, *QUICK, "--output_dir", tmp_path / "run", "--test_envs"]
    assert "'west' shares no class" in daerm(*command, "west", code=2)
    assert "'west' would share no class" in daerm("dataset", "add", "Sites", data, code=2)
    daerm(*command, "east")


def test_small_domains_are_named_at_once_and_can_be_left_out(daerm, tmp_path):
    data = tree(tmp_path / "data", lambda s, c, n: f"trap {c}/{c}" if (s, n) == ("north", 0) else f"{s}/{c}")
    for command in (["train", data, *QUICK, "--output_dir", tmp_path / "run"], ["dataset", "add", "Sites", data]):
        assert "'trap bird' (1), 'trap car' (1), 'trap dog' (1)" in daerm(*command, code=2)
        daerm(*command, "--skip_small_domains")
    assert records_of(tmp_path / "run")[0]["args"]["env_names"] == open_dataset("Sites", Settings()).names == SITES


def test_an_added_dataset_remembers_its_reading_and_an_old_one_keeps_its_own(daerm, tmp_path):
    daerm("dataset", "add", "New", tree(tmp_path / "a", "{s}/cam{odd}/{c}"), "--layout", "domain/*/class")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert read("New") == expected(False)
    old = {"version": 1, "name": "Old", "source": str(tree(tmp_path / "b", "{s}/{p}/{c}")), "domains": SITES}
    old |= {"small": True, "steps": 5001, "checkpoint_freq": 300, "skipped": []}
    (home() / "datasets/Old.json").write_text(json.dumps(old))
    with pytest.warns(UserWarning, match="looks like domain/split/class"):
        assert open_dataset("Old", Settings()).classes == ["test", "train", "val"]
    assert "other domains or classes" in daerm("dataset", "add", "Old", tmp_path / "b", code=2)
    shutil.rmtree(tmp_path / "a/east/cam0/dog"), (tmp_path / "a/east/cam1/dog").rename(tmp_path / "a/east/cam1/cat")
    with pytest.raises(DaermError, match="The classes of New were"):
        read("New")


@pytest.mark.parametrize("shape, axes", [((9, 9, 13), (2, 0, 1)), ((13, 9, 9), (0, 1, 2)), ((20, 20, 6), (2, 0, 1))])
def test_bands_and_one_hot_labels(tmp_path, shape, axes):
    x = np.random.default_rng(0).random((6, *shape), dtype="f4")
    np.savez(tmp_path / "a.npz", x=x, y=np.eye(3)[[2, 0, 1] * 2], domain=[0] * 6)
    (domain,) = open_dataset(str(tmp_path / "a.npz"), Settings()).domains
    assert domain.labels.tolist() == [2, 0, 1] * 2
    np.testing.assert_array_equal(domain.inputs.read(np.array([1]))[0], x[1].transpose(axes))


def test_features_resize_arrays_and_keep_their_splits(daerm, tmp_path):
    reference, x = timm.create_model("resnet10t", num_classes=0).eval(), np.stack([picture(*row) for row in ROWS])
    torch.save(reference.state_dict(), tmp_path / "w.pth")
    sites, labels, numbers = zip(*ROWS)
    np.savez(tmp_path / "a.npz", x=x, y=labels, domain=sites, split=[USUAL[SPLIT[n]] for n in numbers])
    options = ["--backbone", "resnet10t", "--backbone_weights", tmp_path / "w.pth", "--image_size", 40]
    daerm("features", tmp_path / "a.npz", *options, "--output", tmp_path / "f.npz")
    east = open_dataset(str(tmp_path / "f.npz"), Settings()).domains[0]
    assert east.splits.tolist() == SPLIT * 3
    daerm("train", tmp_path / "f.npz", *QUICK, "--output_dir", tmp_path / "run")
    from_file = load(tmp_path / "run").preprocess(tree(tmp_path / "files") / "east/bird/0.png")
    torch.testing.assert_close(east.inputs.read(np.array([0])), from_file, atol=0.01 * float(from_file.max()), rtol=0)


def test_a_list_called_all_is_left_out_only_beside_its_own_splits(tmp_path):
    for name in ("east_train", "east_test", "east_all", "west_all"):
        (tree(tmp_path) / f"{name}.txt").write_text(f"{name[:4]}/dog/{len(name) % 5}.png 0\n")
    assert read(tmp_path / "*.txt") == [("east", "0", 0, 0), ("east", "0", 4, 2), ("west", "0", 3, 0)]


def test_one_copy_among_many_domains_stops_only_a_run_that_it_would_mislead(daerm, tmp_path):
    x = np.random.default_rng(0).normal(size=(20, 10, 3))
    x[19] = x[0]
    np.savez(tmp_path / "a.npz", x=x.reshape(200, 3), y=np.arange(200) % 2, domain=np.arange(200) // 10)
    train = ["train", tmp_path / "a.npz", *QUICK, "--output_dir", tmp_path / "run", "--overwrite", "--test_envs"]
    assert "share 10 of 10" in daerm(*train, "1") and "share 10 of 10" in daerm(*train, "0-5")
    assert "A copy of the held-out '19' is trained on" in daerm(*train, "19", code=2)
