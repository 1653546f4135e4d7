"""The speed of each interface that users call, side by side with its peer. Use a quiet machine."""

import contextlib
import functools
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import command
from PIL import Image
from ratios import DEVICE, Row, compared, print_rows, side_by_side
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from domainbed_daerm import DAClassifier
from domainbed_daerm.cli import main as daerm
from domainbed_daerm.networks.fast import uses_bf16

DINOV2 = "facebook/dinov2-small"
PRECISION = "bfloat16" if uses_bf16(None, torch.device(DEVICE)) else "float32, for want of bfloat16"
SITES = 3
CLASSES = 4
SWEEP_DRAWS = 20
SWEEP_TRIALS = 3
LOCAL_DRAWS = 3  # `local` runs one job after another, so a few of its jobs show what all would take
QUICK_FIT = {"steps": 50, "hparams": {"rehearsal_steps": 0}}  # the network is the default one


def features() -> Iterator[Row]:
    """Both load the model, read the files and compute their features."""
    from transformers import AutoImageProcessor, AutoModel

    @torch.no_grad()
    def own_loop(paths: list[Path]) -> None:
        processor = AutoImageProcessor.from_pretrained(DINOV2)
        model = AutoModel.from_pretrained(DINOV2).to(DEVICE)
        for start in range(0, len(paths), 32):
            inputs = processor([Image.open(path) for path in paths[start : start + 32]], return_tensors="pt")
            model(**inputs.to(DEVICE)).pooler_output.cpu()

    with tempfile.TemporaryDirectory() as scratch:
        paths = _write_pictures(Path(scratch, "pictures"), count=96)
        flags = ["--backbone", f"transformers:{DINOV2}", "--fast", "--output", f"{scratch}/f.npz"]

        def ours() -> None:
            with contextlib.redirect_stdout(io.StringIO()):
                assert daerm(["features", f"{scratch}/pictures", *flags]) == 0
            Path(scratch, "f.npz").unlink()

        times = side_by_side(ours, functools.partial(own_loop, paths), repeats=1)
    yield compared(f"`features --fast` of DINOv2 in {PRECISION}, against transformers' loop", *times, target=2.3)


def fine_tuning() -> Iterator[Row]:
    """Whole jobs of DomainBed's ERM on a ResNet-18."""
    with tempfile.TemporaryDirectory() as scratch:
        _write_pictures(Path(scratch, "pictures"), count=480)
        _wall_seconds(command("domainbed_daerm", "dataset", "add", "Made", f"{scratch}/pictures"), scratch)
        times = []
        for is_fast in (True, False):
            hparams = {"backbone": "resnet18.a1_in1k", "image_size": 96, "batch_size": 16, "fast": is_fast}
            flags = {"dataset": "Made", "steps": 61, "hparams": hparams, "output_dir": f"{scratch}/{is_fast}"}
            times.append(_wall_seconds(command("domainbed.scripts.train", **flags), scratch))
    yield compared(f"a fine-tuning job with `fast` in {PRECISION}, against stock ERM", *times, target=2)


def sweeps() -> Iterator[Row]:
    """Jobs of 301 steps, as `sweeps/dinov2.sh` has."""
    with tempfile.TemporaryDirectory() as scratch:
        x, y = _vectors(rows=3000, columns=200)
        np.savez(Path(scratch, "made.npz"), x=x, y=y, domain=np.arange(len(y)) % SITES)
        adding = command("domainbed_daerm", "dataset", "add", "Made", f"{scratch}/made.npz", checkpoint_freq=25)
        _wall_seconds(adding, scratch)

        def sweep(launcher: str, draws: int, trials: int, **variables: str) -> float:
            flags: dict[str, Any] = {"datasets": "Made", "algorithms": "ERM", "data_dir": "unused", "steps": 301}
            flags |= {"n_hparams": draws, "n_trials": trials, "single_test_envs": True, "skip_confirmation": True}
            flags |= {"command_launcher": launcher, "output_dir": tempfile.mkdtemp(dir=scratch)}
            taken = _wall_seconds(command("domainbed.scripts.sweep", "launch", **flags), scratch, **variables)
            if not any(Path(flags["output_dir"]).glob("*/done")):  # `local` exits 0 in any case
                sys.exit(f"The jobs of the {launcher} sweep failed.")
            return taken

        jobs = SITES * SWEEP_DRAWS * SWEEP_TRIALS
        start_up = _wall_seconds(["python", "-c", "import domainbed.scripts.sweep"], scratch)
        local_job = (sweep("local", LOCAL_DRAWS, 1) - start_up) / (SITES * LOCAL_DRAWS)
        local = start_up + jobs * local_job
        parallel = sweep("parallel", SWEEP_DRAWS, SWEEP_TRIALS)
        yield compared(f"{jobs} short jobs with `parallel`, against `local`", parallel, local, target=5)
        pruned = sweep("parallel", SWEEP_DRAWS, SWEEP_TRIALS, DAERM_PRUNE="training-domain")
        yield compared("the same with pruning", pruned, local, target=20)


@torch.no_grad()
def many_rows() -> Iterator[Row]:
    """`predict` also reads, checks and adapts."""
    x, y = _vectors(rows=1_000_000, columns=24)
    for form, table in {"an array": x, "a DataFrame": pd.DataFrame(x).add_prefix("c")}.items():
        model = DAClassifier(**QUICK_FIT).fit(table[:3000], y[:3000], np.arange(3000) % SITES).model_
        network = model.adapt(table[:500])

        def forward(network: torch.nn.Module = network) -> None:
            for batch in torch.from_numpy(x).split(1024):
                network(batch)

        times = side_by_side(functools.partial(model.predict, table), forward, repeats=1)
        yield compared(f"`predict` of a million rows in {form}, against the forward pass", *times, target=0.67)


def one_row() -> Iterator[Row]:
    """The peer has scikit-learn's default of one hidden layer, and a scaler before it."""
    x, y = _vectors(rows=3000, columns=24)
    for form, table in {"an array": x, "a DataFrame": pd.DataFrame(x).add_prefix("c")}.items():
        ours = DAClassifier(**QUICK_FIT).fit(table, y, np.arange(len(y)) % SITES).adapted(table[:500])
        peer = make_pipeline(StandardScaler(), MLPClassifier(early_stopping=True)).fit(table, y)
        calls = [functools.partial(estimator.predict, table[:1]) for estimator in (ours, peer)]
        yield compared(f"one row of {form}, against `MLPClassifier`", *side_by_side(*calls, repeats=1000), target=1)


def help_text() -> Iterator[Row]:
    """Whole processes."""
    for words in (["--help"], ["train", "data", "--stesp", "3"]):
        times = []
        for _ in range(5):
            began = time.perf_counter()
            subprocess.run(["daerm", *words], capture_output=True)
            times.append(time.perf_counter() - began)
        yield Row(f"`daerm {' '.join(words)}`", f"{statistics.median(times):.2f} s", "", "", "0.5 s")


def _wall_seconds(words: list[str], home: str, **variables: str) -> float:
    began = time.perf_counter()
    result = subprocess.run(words, env=os.environ | {"DAERM_HOME": home} | variables, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr[-2000:])
    return time.perf_counter() - began


def _vectors(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    y = rng.integers(CLASSES, size=rows)
    x = rng.normal(size=(rows, columns)) + 2 * np.eye(CLASSES, columns)[y]
    return x.astype(np.float32), y


def _write_pictures(root: Path, count: int) -> list[Path]:
    """JPEGs of PACS's size. They are smooth, since noise decodes more slowly than photographs do."""
    rng = np.random.default_rng(0)
    paths = [root / f"site{number % SITES}" / f"class{number % CLASSES}" / f"{number}.jpg" for number in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(14, 14, 3), dtype=np.uint8))
        coarse.resize((227, 227), Image.Resampling.BICUBIC).save(path)
    return paths


if __name__ == "__main__":
    print_rows(__doc__, [features, fine_tuning, sweeps, many_rows, one_row, help_text])
