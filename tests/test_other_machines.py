"""What can be simulated here of Windows, of macOS, and of a caller who has changed torch's modes."""

import os
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from helpers import TINY, image_tree, python, shifted_sites

from domainbed_daerm import fit, load

PICTURES = {"image_size": 8, "batch_size": 2, "proto_batch_size": 2, "proto_steps": 2}


def test_training_on_pictures_needs_no_call_that_windows_lacks(daerm, tmp_path, monkeypatch):
    image_tree(tmp_path / "data")
    flags = ["train", tmp_path / "data", "--steps", 2, "--hparams", PICTURES | {"fast": True}, "--workers", 0]
    daerm(*flags, "--output_dir", tmp_path / "here")
    for name in ("sysconf", "pwrite", "pread", "fork", "killpg", "getuid", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setenv("DAERM_HOME", str(tmp_path / "other_home"))
    daerm(*flags, "--output_dir", tmp_path / "there")
    here, there = (load(tmp_path / name).predict_proba(tmp_path / "data/a") for name in ("here", "there"))
    np.testing.assert_array_equal(here, there)


def test_a_script_without_a_main_guard_trains_on_pictures_where_workers_are_spawned(tmp_path):
    image_tree(tmp_path / "data")
    lines = [
        "import multiprocessing",
        "import domainbed_daerm as daerm",
        "multiprocessing.set_start_method('spawn', force=True)",
        "print('began')",
        f"print(daerm.fit('data', steps=2, hparams={PICTURES}, quiet=True).classes)",
    ]
    (tmp_path / "script.py").write_text("\n".join(lines))
    assert python("script.py", cwd=tmp_path).stdout.splitlines() == ["began", "['dark', 'light']"]


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, in_float64])
def test_the_callers_modes_change_no_result(mode, tmp_path):
    x, y, sites = shifted_sites(4, 1.0, size=60, classes=3)
    is_new = sites == 3
    few_labels = [label if row < 6 else None for row, label in enumerate(y[is_new])]

    def predictions():
        known = torch.tensor(x[~is_new])
        model = fit(known, y[~is_new], sites[~is_new], steps=5, hparams=TINY | {"rehearsal_steps": 2}, quiet=True)
        model.save(tmp_path / "model.safetensors")
        adapted = load(tmp_path / "model.safetensors").adapt(x[is_new], labels=few_labels)
        return model.predict_proba(x[is_new]), adapted.predict_proba(x[is_new])

    expected = predictions()
    with mode():
        found = predictions()
    np.testing.assert_array_equal(found, expected)
