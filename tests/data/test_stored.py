"""The image store and the batched augmentation of `fast`, against torchvision."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from helpers import DEVICE, image_tree
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms

from domainbed_daerm import DaermError
from domainbed_daerm.data import stored
from domainbed_daerm.data.feed import Feed
from domainbed_daerm.data.images import ImageFiles, open_image
from domainbed_daerm.data.preprocessing import Preprocessing
from domainbed_daerm.data.stored import Store, StoredImages
from domainbed_daerm.storage import image_store
from domainbed_daerm.storage.files import cache_folder

PLAIN = Preprocessing((3, 24, 24))


def assert_same_distributions(ours, theirs):
    for column, (a, b) in enumerate(zip(np.transpose(ours), np.transpose(theirs), strict=True)):
        assert ks_2samp(a, b).pvalue > 1e-3, column


@pytest.mark.parametrize("size", [(227, 227), (4000, 3000), (640, 400), (300, 1200), (5, 4)])
def test_crops_are_drawn_as_torchvision_draws_them(size):
    image = torch.empty(3, size[1], size[0], device="meta")
    count = 1500
    theirs = [transforms.RandomResizedCrop.get_params(image, (0.7, 1), (3 / 4, 4 / 3)) for _ in range(count)]
    drawn = stored.draw(np.arange(count), np.tile(size, (count, 1))).astype(float)
    extent = np.abs(drawn[:, [0, 4]]) * size
    corner = ((drawn[:, [2, 5]] + 1) * size - extent) / 2
    assert_same_distributions(np.rint(np.hstack([corner[:, ::-1], extent[:, ::-1]])), theirs)
    assert np.mean(drawn[:, 0] < 0) == pytest.approx(0.5, abs=0.04)


@given(st.integers(0, 2**31))
def test_the_colour_changes_are_torchvisions_in_the_drawn_order(seed):
    x = expected = torch.rand(1, 3, 6, 6, generator=torch.Generator().manual_seed(seed)).round(decimals=1)
    drawn = torch.from_numpy(stored.draw(np.array([seed]), np.array([[6, 6]])))
    drawn[0, :6] = torch.tensor([1, 0, 0, 0, 1, 0])
    blends = drawn[0, 7:].view(7, 3).tolist()
    changes = []
    for slot, (factor, of_grey, of_mean) in enumerate(blends[:6]):
        expected = TF.adjust_hue(expected, drawn[0, 6].item()) if slot == 3 else expected
        if factor != 1:
            changes.append(TF.adjust_saturation if of_grey else TF.adjust_contrast if of_mean else TF.adjust_brightness)
            expected = changes[-1](expected, factor)
    expected = TF.rgb_to_grayscale(expected, 3) if blends[6][0] == 0 else expected
    torch.testing.assert_close(stored.apply(x.to(DEVICE), drawn.to(DEVICE)).cpu(), expected, atol=1e-3, rtol=0)
    assert len(set(changes)) == len(changes) == 3


@pytest.mark.parametrize("size", [(40, 40), (300, 120), (150, 210)])
def test_augmented_images_are_distributed_like_torchvisions(tmp_path, size):
    patches = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
    path = str(tmp_path / "a.png")
    Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC).save(path)
    rows = np.zeros(600, int)
    seeds = np.arange(600)
    ours = StoredImages([path], Store([path], PLAIN, open_image), augment=True)
    both = ours.unpack(ours.pack(rows, seeds)), ImageFiles([path], PLAIN, augment=True).read(rows, seeds)

    def statistics(x):
        return torch.cat(
            [x.mean((2, 3)), x.std((2, 3)), x[:, :, 3, 3], x[:, :, 12, 20], x.diff().abs().mean((2, 3))], 1
        )

    assert_same_distributions(*(statistics(x).numpy() for x in both))
    assert (both[0].std(1).amax((1, 2)) < 1e-4).float().mean() == pytest.approx(0.1, abs=0.035)
    torch.testing.assert_close(ours.unpack(ours.pack(rows[:2], seeds[7:9])), both[0][7:9])  # whatever its batch


def test_augmenting_reads_nothing_back():
    assert stored.apply(torch.empty(9, 3, 8, 8, device="meta"), torch.empty(9, 28, device="meta")).shape[0] == 9


@pytest.fixture
def paths(tmp_path):
    return [str(path) for path, _, _ in image_tree(tmp_path / "tree", side=30)]


def assert_holds(store, paths):
    rows = np.arange(len(paths))
    assert torch.equal(StoredImages(paths, store, False).load(rows), ImageFiles(paths, PLAIN).load(rows))


def counting(opened):
    def open_image(path):
        opened.append(path)
        return Image.open(path)

    return open_image


def test_images_are_decoded_once_until_a_file_changes(paths, daerm):
    opened = []
    with ThreadPoolExecutor(3) as racing:
        for store in racing.map(lambda _: Store(paths, PLAIN, counting(opened)), range(3)):
            assert_holds(store, paths)
    assert sorted(opened) == sorted(paths)
    before = os.stat(paths[3])
    Image.new("RGB", (9, 9), "red").save(paths[3])
    os.utime(paths[3], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_holds(Store(paths, PLAIN, open_image), paths)
    assert daerm("cache", "list").count("30 images of 24x24") == 1
    assert "Removed 1 entries" in daerm("cache", "clear") and not list(cache_folder().iterdir())


KILLED = """
import os, sys, numpy as np
from domainbed_daerm.storage import image_store
image_store._CHUNK = 8
def decode(path):
    return os.kill(os.getpid(), 9) if path == sys.argv[20] else (np.full((1, 2, 2), 7, np.uint8), (3, 4))
image_store.open_store(sys.argv[1:], (1, 2, 2), decode, "")
"""


def test_a_killed_build_goes_on_and_a_cut_store_is_built_again(paths, daerm):
    assert subprocess.run([sys.executable, "-c", KILLED, *paths]).returncode == -9
    assert "unfinished" in daerm("cache", "list")

    def build():
        return image_store.open_store(paths, (1, 2, 2), lambda _: (np.full((1, 2, 2), 9, np.uint8), (3, 4)), "")[0]

    assert build()[:, 0, 0, 0].tolist() == [7] * 16 + [9] * 14
    os.truncate(next(cache_folder().glob("*.images")), 4400)
    assert (build() == 9).all()


def test_lack_of_space_is_found_before_decoding(paths, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1000))
    opened = []
    with pytest.raises(DaermError, match=r"only 0 MB are free\. Set DAERM_HOME to a folder with 101 MB free"):
        Store(paths, PLAIN, counting(opened))
    assert not opened


def test_a_held_store_uploads_only_numbers_and_gives_the_same_batch(paths):
    files = StoredImages(paths, Store(paths, PLAIN, open_image), augment=True)
    rows = np.array([5, 2, 5])
    feed = Feed([files], DEVICE)
    (mapped,) = feed.stream(lambda _: (0, rows, np.arange(3)), [0])
    files.store.hold(DEVICE)
    assert files.pack(rows)["x"].shape == (3,)
    assert torch.equal(next(feed.stream(lambda _: (0, rows, np.arange(3)), [0]))["x"], mapped["x"])
