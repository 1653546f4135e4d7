import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from helpers import image_tree, records_of
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from domainbed_daerm import DaermError
from domainbed_daerm.data import sources
from domainbed_daerm.data.images import open_image
from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.settings.declared import Settings

QUICK = {"proto_steps": 2, "proto_batch_size": 2, "batch_size": 2}


def save_rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn it clockwise to view"
    image.transpose(Image.Transpose.ROTATE_90).save(path, "PNG", exif=exif)


FORMS = {
    "grey.PNG": lambda image, path: image.convert("L").save(path),
    "palette.gif": lambda image, path: image.convert("L").convert("P").save(path),
    "alpha.png": lambda image, path: image.convert("RGBA").save(path),
    "cmyk.TIFF": lambda image, path: image.convert("CMYK").save(path),
    "sixteen bits é.png": lambda image, path: Image.fromarray(
        np.asarray(image.convert("L")).astype(np.uint16) * 257
    ).save(path),
    "exif.png": save_rotated,
}


def test_an_untidy_tree_gives_the_records_of_a_clean_one(daerm, tmp_path):
    for name in ("clean", "untidy"):
        rows = image_tree(tmp_path / name / "data", domains=("a", "b", "café x"), count=6)
    root = tmp_path / "untidy/data"
    for (path, _, _), (suffix, save) in zip(rows, list(FORMS.items()) * 6):
        save(open_image(path), path.with_name(f"{path.stem} {suffix}"))
        path.unlink()
    for junk in (
        ".DS_Store",
        "a/Thumbs.db",
        "a/dark/._0.png",
        "a/dark/notes.txt",
        "__MACOSX/a/dark/0.png",
        "b/.ipynb_checkpoints/0.png",
    ):
        (root / junk).parent.mkdir(parents=True, exist_ok=True)
        (root / junk).write_text("junk")
    (root / "b").rename(tmp_path / "elsewhere")
    (root / "b").symlink_to(tmp_path / "elsewhere")
    (root / "a/dark/loop").symlink_to(root)
    (root / "café x").rename(root / unicodedata.normalize("NFD", "café x"))
    results = []
    for name in ("clean", "untidy"):
        daerm(
            "train",
            tmp_path / name / "data",
            "--test_envs",
            "café x",
            "--steps",
            2,
            "--hparams",
            QUICK,
            "--output_dir",
            tmp_path / name / "run",
        )
        results.append([{k: v for k, v in r.items() if k != "args"} for r in records_of(tmp_path / name / "run")])
    assert results[0] == results[1]


def test_transparent_pixels_become_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert open_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


def test_large_images_equal_torchvisions_in_order_and_values(tmp_path):
    image_tree(tmp_path, count=11, side=80)
    domain = open_dataset(str(tmp_path), Settings()).domains[1]
    plain = [
        transforms.Resize((224, 224)),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    x, y = zip(*ImageFolder(tmp_path / "b", transforms.Compose(plain)))
    rows = np.arange(22)
    torch.testing.assert_close(domain.inputs.read(rows), torch.stack(x))
    assert domain.labels.tolist() == list(y)
    augmented = domain.inputs.read(rows, seeds=rows)
    assert torch.equal(augmented[5:], domain.inputs.read(rows[5:], seeds=rows[5:])) and not torch.equal(
        augmented[0], x[0]
    )


def test_unreadable_images_are_named_then_skipped_on_request(daerm, tmp_path, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)  # as after importing DomainBed
    image_tree(tmp_path / "data")
    whole = (tmp_path / "data/a/dark/0.png").read_bytes()
    huge = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    bad = {
        "cut.png": whole[:80],
        "phone.HEIC": b"?",
        "huge.png": whole[:12] + huge + struct.pack(">I", zlib.crc32(huge)) + whole[33:],
    }
    for name, content in bad.items():
        (tmp_path / "data/a/dark" / name).write_bytes(content)
    command = ["train", tmp_path / "data", "--algorithm", "ERM", "--steps", 1, "--hparams", QUICK]
    command += ["--output_dir", tmp_path / "run"]
    refused = daerm(*command, code=2)
    assert "80 megapixels" in refused and "decode HEIC" in refused and not (tmp_path / "run").exists()
    skipped = daerm(*command, "--skip_unreadable")
    assert all(name in refused and name in skipped for name in bad)


def test_past_the_limit_a_bad_image_stops_the_run_by_name(daerm, tmp_path, monkeypatch):
    image_tree(tmp_path / "data")
    monkeypatch.setattr(sources, "FULL_CHECK_LIMIT", 10)
    monkeypatch.setattr(sources, "_SAMPLE", 2)
    (tmp_path / "data/c/light/3.png").write_text("?")
    hparams = QUICK | {"image_size": 28}
    printed = daerm(
        "train",
        tmp_path / "data",
        "--steps",
        1,
        "--hparams",
        hparams,
        "--workers",
        1,
        "--output_dir",
        tmp_path / "run",
        code=2,
    )
    assert (
        "Checking 2 of 30" in printed
        and "c/light/3.png: not a readable image" in printed
        and "Traceback" not in printed
    )


@pytest.mark.parametrize(
    "stray, message",
    [("x.png", "not inside a domain"), ("a/x.png", "not inside a class"), ("new/notes.txt", "holds no images")],
)
def test_a_wrong_layout_is_explained(tmp_path, stray, message):
    image_tree(tmp_path)
    (tmp_path / stray).parent.mkdir(exist_ok=True)
    (tmp_path / stray).touch()
    with pytest.raises(DaermError, match=message):
        open_dataset(str(tmp_path), Settings())
