"""Speed and memory, as ratios against stock DomainBed in the same run. Use a quiet machine."""

import argparse
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import command, hardware, use_domainbed
from PIL import Image

import domainbed_daerm
from domainbed_daerm.report.records import read_run
from domainbed_daerm.report.rendering import render
from domainbed_daerm.report.tables import Table

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Row = list[str]


def side_by_side(ours: Callable[[], Any], stock: Callable[[], Any], repeats: int, warm: bool = True) -> list[float]:
    """Median seconds of each. They take turns, so that drift in the machine's speed hits both."""
    times: list[list[float]] = [[], []]
    for _ in range(repeats + warm):
        for work, taken in zip((ours, stock), times):
            began = time.perf_counter()
            work()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken[warm:]) for taken in times]


def faster(work: str, times: list[float], target: float) -> Row:
    return [work, *(f"{t:.3g} s" for t in times), f"{times[1] / times[0]:.1f}x faster", f"{target}x"]


def share(work: str, times: list[float], target: float) -> Row:
    return [work, *(f"{t:.3g} s" for t in times), f"{times[0] / times[1]:.2f}x the time", f"{target}x"]


def _features(domains: int, rows: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [(torch.randn(rows, 1024, device=DEVICE) + 0.1 * i).relu().requires_grad_() for i in range(domains)]


def _ours(name: str, features: list[torch.Tensor]) -> None:
    torch.autograd.grad(getattr(domainbed_daerm, f"{name.lower()}_penalty")(features), features)


def _extra_memory(name: str) -> float:
    _ours(name, _features(3, 4))  # loads the libraries
    features, unit = _features(40, 80), 1 if sys.platform == "darwin" else 1024

    def peak() -> float:
        return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else resource.getrusage(0).ru_maxrss * unit

    before = peak()
    _ours(name, features)
    return (peak() - before) / 1e9


def penalties(_: Path) -> Iterator[Row]:
    from domainbed import algorithms, hparams_registry

    for name, targets in (("CORAL", (10, 100)), ("MMD", (2.5, 8))):
        # A fork of a small server: a spawned process would start from this one's high-water mark.
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            yield [
                f"{name} penalty, 40 x 80, extra memory",
                f"{pool.apply(_extra_memory, [name]):.2f} GB",
                "",
                "",
                "1 GB",
            ]
        stock = getattr(algorithms, name)((1, 28, 28), 2, 2, hparams_registry.default_hparams(name, "Debug28"))
        for (domains, rows, repeats), target in zip(((3, 32, 50), (40, 80, 3)), targets):
            features = _features(domains, rows)

            def theirs(f: list[torch.Tensor] = features, stock: Any = stock) -> None:
                pairs = [stock.mmd(a, b) for i, a in enumerate(f) for b in f[i + 1 :]]
                torch.autograd.grad(sum(pairs) / len(pairs), f)

            times = side_by_side(lambda n=name, f=features: _ours(n, f), theirs, repeats)
            yield faster(f"{name} penalty, {domains} x {rows}", times, target)


def _run(parts: list[str], **environment: str) -> None:
    result = subprocess.run(parts, env={**os.environ, **environment}, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(parts)} failed:\n{result.stderr[-2000:]}")


def _job(scratch: Path, algorithm: str, **flags: Any) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    _run(command("domainbed.scripts.train", algorithm=algorithm, output_dir=folder, **flags))
    return folder


def jobs(scratch: Path) -> Iterator[Row]:
    """Whole jobs, start-up included. ERM is DomainBed's own code; the plugin only supplies its backbone or data."""
    rng = np.random.default_rng(0)
    for domain, label, number in np.ndindex(4, 2, 10):
        path = scratch / "PACS" / str(domain) / str(label) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(227, 227, 3), dtype=np.uint8)).save(path)
    # Pretraining is cut short because a warm cache skips it anyway.
    resnet = {"backbone": "resnet50.a1_in1k", "batch_size": 16, "proto_steps": 1, "proto_batch_size": 4}
    cases = {
        "ResNet-50": {"dataset": "PACS", "data_dir": scratch, "steps": 11, "hparams": resnet},
        "MNIST net": {"dataset": "RotatedDigits", "steps": 31, "hparams": {"digits_as_images": True, "proto_steps": 1}},
    }
    for name, flags in cases.items():
        _job(scratch, "DAERM", **{**flags, "steps": 1}, skip_model_save=True)  # warms the cache
        runs: dict[str, Path] = {}

        def whole(algorithm: str, flags: Any = flags, runs: dict[str, Path] = runs) -> None:
            runs[algorithm] = _job(scratch, algorithm, **flags)

        yield share(
            f"DAERM job, warm cache, {name}", side_by_side(lambda: whole("DAERM"), lambda: whole("ERM"), 1, False), 0.9
        )
        yield share(f"one step of it, {name}", [_step_time(runs[a]) for a in ("DAERM", "ERM")], 0.9)
        yield share(f"prediction, batch of 32, {name}", _prediction(runs["DAERM"], runs["ERM"]), 1.02)


def _step_time(run: Path) -> float:
    return read_run(run, [])[-1]["step_time"]


@torch.no_grad()
def _prediction(ours: Path, stock: Path) -> list[float]:
    from domainbed import algorithms

    from domainbed_daerm.core.unpickling import read_torch_file

    saved = read_torch_file(stock / "model.pkl")
    erm = algorithms.ERM(*(saved[f"model_{k}"] for k in ("input_shape", "num_classes", "num_domains", "hparams")))
    erm.load_state_dict(saved["model_dict"])
    erm.to(DEVICE).eval()
    x = torch.rand(32, *saved["model_input_shape"], device=DEVICE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # noise lies far from every training domain
        adapted = domainbed_daerm.load(ours).to(DEVICE).adapt(x)
    return side_by_side(lambda: adapted(x), lambda: erm.predict(x), 5 if x.shape[-1] > 64 else 50)


@torch.no_grad()
def prediction(_: Path) -> Iterator[Row]:
    """An adapted DAMatch against our own ERM, on the same ResNet-18."""
    from domainbed_daerm.data.feeding.support import Support
    from domainbed_daerm.method.algorithms.erm import ERM
    from domainbed_daerm.networks.backbones import without_weights

    x = torch.rand(16, 3, 224, 224, device=DEVICE)
    with without_weights():
        algorithms = [kind(x.shape[1:], 7, 3, {"backbone": "resnet18"}) for kind in (domainbed_daerm.DAMatch, ERM)]
    ours, erm = (algorithm.to(DEVICE).eval().adapt(Support([x])).folded() for algorithm in algorithms)
    yield share("DAMatch's prediction, ResNet-18", side_by_side(lambda: ours(x), lambda: erm(x), 15), 1.02)


def plus(scratch: Path) -> Iterator[Row]:
    """Against DAERM, not DomainBed. The rows for a step leave out DAERM's pretraining."""
    runs: dict[str, list[Path]] = {"DAERMPlus": [], "DAERM": []}

    def whole(algorithm: str) -> None:
        runs[algorithm].append(_job(scratch, algorithm, dataset="RotatedDigits", trial_seed=len(runs[algorithm])))

    yield share(
        "DAERMPlus job against DAERM's, RotatedDigits",
        side_by_side(lambda: whole("DAERMPlus"), lambda: whole("DAERM"), 3, False),
        1.1,
    )
    yield share("one step of it", [statistics.median(map(_step_time, folders)) for folders in runs.values()], 1.1)
    hparams = {"digits_as_images": True, "batch_size": 8, "proto_steps": 0, "eval_train_points": 8}
    flags = {"dataset": "RotatedDigits", "steps": 41, "hparams": hparams}
    rounds = [[_step_time(_job(scratch, name, **flags)) for name in runs] for _ in range(3)]
    yield share("one step with the MNIST network", [statistics.median(times) for times in zip(*rounds)], 1.1)


def launchers(scratch: Path) -> Iterator[Row]:
    def sweep(launcher: str) -> None:
        flags = {
            "datasets": "RotatedDigits",
            "algorithms": ["ERM", "DAERM"],
            "n_hparams": 1,
            "n_trials": 1,
            "steps": 101,
        }
        flags |= {
            "single_test_envs": True,
            "skip_confirmation": True,
            "data_dir": "unused",
            "output_dir": scratch / launcher,
        }
        _run(command("domainbed.scripts.sweep", "launch", **flags, command_launcher=launcher), DAERM_CACHE="0")
        if len(list((scratch / launcher).glob("*/done"))) != 24:
            sys.exit(f"Some jobs of the {launcher} sweep failed.")

    yield faster(
        "24 short jobs, parallel against local",
        side_by_side(lambda: sweep("parallel"), lambda: sweep("local"), 1, False),
        3,
    )


def startup(_: Path) -> Iterator[Row]:
    """From Python's own import log, since the hook is lost in the noise of a whole start."""
    logs = [
        subprocess.run([sys.executable, "-X", "importtime", "-c", ""], capture_output=True, text=True)
        for _ in range(20)
    ]
    lines = [line for log in logs for line in log.stderr.splitlines() if line.endswith("_domainbed_daerm_hook")]
    yield [
        "start-up hook",
        f"{statistics.median(int(line.split('|')[1]) for line in lines) / 1000:.2f} ms",
        "",
        "",
        "5 ms",
    ]


def main() -> None:
    parts = {part.__name__: part for part in (startup, penalties, jobs, prediction, plus, launchers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    args = parser.parse_args()
    use_domainbed()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DAERM_HOME"] = scratch
        for name in args.only:
            for row in parts[name](Path(scratch)):
                print("  ".join(row), file=sys.stderr, flush=True)
                rows.append(row)
    print(render([Table(hardware(), ["Work", "Ours", "Stock", "Ratio", "Target"], rows)], "markdown"))


if __name__ == "__main__":
    main()
