import functools
import subprocess
import sys

import pytest
from helpers import flipping_domains, records_of, save_npz

from domainbed_daerm.cli import demo
from domainbed_daerm.storage import catalog
from domainbed_daerm.storage.files import home


def test_help_and_bad_flags_import_nothing_heavy():
    for words, code in (
        (["--help"], 0),
        (["train", "--help"], 0),
        (["train", "x", "--output_dir", "y", "--steps", "-1"], 2),
    ):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "domainbed_daerm", *words], capture_output=True, text=True
        )
        imported = {line.split()[-1] for line in result.stderr.splitlines()}
        assert result.returncode == code and not imported & {"torch", "numpy", "pandas"}


def test_the_demo_prints_what_it_trained(daerm, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "Job", functools.partial(demo.Job, hparams={"rehearsal_steps": 0}))  # these take minutes
    printed = daerm("demo", "--steps", 2, "--output_dir", tmp_path)
    for name in ("ERM", "DAMatch"):
        runs = [records_of(tmp_path / f"{name}-{angle}") for angle in range(0, 360, 30)]
        scores = [
            f"{100 * max(run, key=lambda r: r['val_acc'])[f'env{env}_in_acc']:.1f}" for env, run in enumerate(runs)
        ]
        assert [name, *scores] in [line.split()[:13] for line in printed.splitlines()]
    assert {"RotatedDigits-gain.png", "prototypes.png"} <= {path.name for path in tmp_path.iterdir()}
    assert "Keeping the 24 finished runs" in daerm("demo", "--steps", 2, "--output_dir", tmp_path)


def test_datasets_are_added_listed_and_removed(daerm, tmp_path):
    data = save_npz(tmp_path / "d.npz", flipping_domains([0, 1, 0]))
    daerm("dataset", "add", "Mine", data)
    assert "0=d0, 1=d1, 2=d2" in daerm("dataset", "list")
    for name, message in (("PACS", "already uses"), ("../x", "cannot name"), ("Mine", "already names")):
        assert message in daerm("dataset", "add", name, tmp_path / "other.npz", code=2)
    save_npz(data, flipping_domains([0, 1]))
    assert "are now" in daerm("train", "Mine", "--output_dir", tmp_path / "run", code=2)
    (home() / "datasets/Broken.json").write_text("{")
    with pytest.warns(UserWarning, match="Broken.json"):
        assert list(catalog.entries()) == ["Mine"]
    daerm("dataset", "remove", "Mine")
    assert data.exists() and "No datasets" in daerm("dataset", "list")


def test_doctor_passes_on_a_good_setup(domainbed, daerm):
    assert "It fits" in daerm("doctor")


def test_doctor_gives_each_failure_its_fix(daerm, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DOMAINBED_DIR", str(tmp_path))
    printed = daerm("doctor", "--backbone", "resnet18", "--backbone_weights", tmp_path / "none.pth", code=1)
    assert printed.count("FAIL") == printed.count("Fix:") == 3


def test_doctor_passes_for_a_user_who_has_no_domainbed(daerm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("DOMAINBED_DIR", raising=False)
    assert "note  No DomainBed checkout" in daerm("doctor")
