"""DAMatch against ERM, its own parts and test-time peers, also on hard supports. Run it again to resume."""

import argparse
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import peers
import torch
from common import hardware
from matplotlib.figure import Figure
from runs import TRIALS, Work, given_work, score, selected, train_missing

from domainbed_daerm import load
from domainbed_daerm.core.progress import progress
from domainbed_daerm.data.domains import Domain
from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.data.splits import Splits, find_domains
from domainbed_daerm.report.rendering import render
from domainbed_daerm.report.statistics import Gain
from domainbed_daerm.report.tables import Table
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.job import Job
from domainbed_daerm.storage.atomic import write_text

TUNED, AVERAGED, POINTS = "PACS, fine-tuned", "averaged ERM", 500
HARD = ("fiftyfold skew", "half the classes", "32 points", "one class")
ROWS = ["ERM", AVERAGED, "CORAL", "DAERM", "DAERMPlus", "ERM + T3A", "ERM + AdaBN", "ERM + Tent"]
ROWS += ["averaged ERM, calibrated", "DAMatch, not calibrated", "DAMatch, moments only", "DAMatch"]


def all_jobs(args: argparse.Namespace) -> Iterator[tuple[str, Job]]:
    work = given_work(args.features)
    longer = {f"{name}, 5,001 steps": work[name] for name in args.longer}
    if args.digits:
        work["RotatedDigits"] = Work("RotatedDigits", [[[(env + t) % 12] for env in (0, 4, 8)] for t in range(TRIALS)])
    for title, each in work.items():
        for name in ("ERM", "AveragedERM", "DAMatch", "CORAL", "DAERM", "DAERMPlus"):
            for trial, folds in enumerate(each.held_out):
                yield from ((title, each.job(args.output_dir / title, name, trial, envs)) for envs in folds)
    for title, each in longer.items():  # one fold in each trial
        for name in ("ERM", "DAMatch"):
            for trial, folds in enumerate(each.held_out):
                long = dataclasses.replace(each, steps=5001)
                yield title, long.job(args.output_dir / title, name, trial, folds[-1 - trial % len(folds)])
    for env in range(4 if args.pacs else 0):
        hparams = {"image_size": 112, "lr": 3e-4, "fast": True, **args.tuning}
        for name in ("AveragedERM", "DAMatch", *args.also_tune):
            own = {"calibrate": "both"} if name == "AveragedERM" else {}  # it has no effect on training
            job = Work(args.pacs, [], 301, 16).job(args.output_dir / TUNED, name, 0, [env], **hparams, **own)
            yield TUNED, dataclasses.replace(job, checkpoint_freq=300)


def supports(out: Domain, classes: int, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each condition's rows of the `out` split, and the weight of each class in its score."""
    rank, even = rng.permutation(classes), np.ones(classes)
    shares = [50.0 ** (-rank / (classes - 1)), rank < classes // 2, even, np.arange(classes) == out.labels[0]]
    for name, share in zip(("whole", *HARD), (even, *shares)):
        rows = np.flatnonzero(rng.random(len(out)) < share[out.labels])[: 32 if name == "32 points" else POINTS]
        if len(rows):
            yield name, rows, share.astype(float)


def predictors(job: Job, model: Any, support: torch.Tensor, is_whole: bool) -> Iterator[tuple[str, Any]]:
    trained = model.trained
    calibration = trained.calibration

    def adapted(calibrated: bool, fits_classes: bool = True) -> Any:
        trained.calibration = calibration if calibrated else None
        if calibration:
            calibration.fits_classes = fits_classes
        plain, trained.calibration = model.adapt(support), calibration
        return plain

    yield AVERAGED if job.algorithm == "AveragedERM" else job.algorithm, adapted(job.algorithm == "DAMatch")
    has_norms = bool(peers.norms_of(trained.network))
    if is_whole and job.algorithm == "DAMatch":
        yield "DAMatch, not calibrated", adapted(False)
        yield from [("DAMatch, moments only", adapted(True, False))] if has_norms else []
    elif is_whole and job.algorithm == "ERM":
        yield "ERM + T3A", peers.t3a(adapted(False), support)
    elif is_whole and job.algorithm == "AveragedERM" and has_norms:
        erm = trained.last.folded(None).to(memory_format=torch.channels_last)
        yield from (("ERM", erm), ("averaged ERM, calibrated", adapted(True)))
        for name, peer in (("T3A", peers.t3a), ("AdaBN", peers.adabn), ("Tent", peers.tent)):
            yield f"ERM + {name}", peer(erm, support)


@functools.cache
def dataset_of(data: str, image_size: int | None) -> Any:
    return open_dataset(data, Settings(image_size=image_size))


@torch.no_grad()
def scores_of(job: Job) -> list[list[Any]]:
    """Rows of method, condition, domain and accuracy, which are kept in the run's folder."""
    if not (path := Path(job.output_dir, "scores.json")).exists():
        dataset, rows = dataset_of(job.data, job.hparams.get("image_size")), []
        test, device = find_domains(job.test_envs, dataset.names), "cuda" if torch.cuda.is_available() else "cpu"
        splits, model = (
            Splits.of(dataset, [], test, job.holdout_fraction, job.trial_seed),
            load(job.output_dir).to(device),
        )
        for env in test:
            x, labels, out = torch.cat([*splits.ins[env].inputs.batches()]), splits.ins[env].labels, splits.outs[env]
            for condition, chosen, share in supports(
                out, len(dataset.classes), np.random.default_rng([job.trial_seed, env])
            ):
                if condition == "whole" or job.algorithm in ("DAMatch", "AveragedERM"):
                    scored = np.flatnonzero(share[labels])
                    with torch.autocast(device, torch.bfloat16, bool(job.hparams.get("bf16")), cache_enabled=False):
                        for name, predict in predictors(
                            job, model, out.inputs.read(chosen).to(device), condition == "whole"
                        ):
                            found = torch.cat(
                                [predict(part.to(device)).argmax(1).cpu() for part in x[scored].split(64)]
                            )
                            accuracy = np.average(found.numpy() == labels[scored], weights=share[labels[scored]])
                            rows.append([name, condition, env, 100 * accuracy])
        assert selected(job)["step"] > 0, f"{job.output_dir} learnt nothing"
        write_text(path, json.dumps(rows))
    return json.loads(path.read_text())


def tables(results: pd.DataFrame) -> list[Table]:
    titles = list(dict.fromkeys(results["data"]))
    cells = {
        key: own.set_index(["trial", "env"])["accuracy"] for key, own in results.groupby(["data", "name", "condition"])
    }

    def mean(key: tuple[str, str, str]) -> Any:
        if key not in cells:
            return ""
        by_trial = cells[key].groupby("trial").mean()
        return score(by_trial) if len(by_trial) > 1 else f"{by_trial.mean():.1f}"

    def gain(title: str, baseline: str, condition: str) -> str:
        if (title, baseline, condition) not in cells:
            return ""
        paired = (cells[title, "DAMatch", condition] - cells[title, baseline, condition]).dropna()
        units = paired.groupby("trial").mean() if paired.index.get_level_values("trial").nunique() > 1 else paired
        found = Gain.of(pd.DataFrame({"trial": range(len(units)), "env": 0, "gain": units.to_numpy()}))
        return f"{found.mean:+.1f} ({found.mean - found.margin:.1f} to {found.mean + found.margin:.1f})"

    accuracy = [[name, *(mean((title, name, "whole")) for title in titles)] for name in ROWS]
    pairs = [("over ERM", "ERM", "whole"), ("over averaged ERM", AVERAGED, "whole")]
    pairs += [(f"the same, {condition}", AVERAGED, condition) for condition in HARD]
    gains = [[label, *(gain(title, *pair) for title in titles)] for label, *pair in pairs]
    return [
        Table("Accuracy on unseen domains", ["", *titles], [row for row in accuracy if any(row[1:])]),
        Table(
            "DAMatch's paired gain, and its 95% interval over trials, or over domains if there is one",
            ["", *titles],
            gains,
        ),
    ]


def draw(results: pd.DataFrame, path: Path) -> None:
    whole = results[(results["condition"] == "whole") & ~results["data"].str.contains("steps")]
    means = whole.groupby(["data", "name"], sort=False)["accuracy"].mean().unstack()
    figure = Figure(figsize=(9, 3.2), dpi=100, constrained_layout=True)
    axes = figure.add_subplot(ylabel="gain over ERM (points)", axisbelow=True)
    shown = means[[name for name in (AVERAGED, "ERM + T3A", "DAERM", "DAMatch") if name in means]].sub(
        means["ERM"], axis=0
    )
    shown.plot.bar(
        ax=axes, rot=0, xlabel="", width=0.8, color=["#999999", "#56B4E9", "#E69F00", "#0072B2"][-shown.shape[1] :]
    )
    axes.axhline(0, color="black", lw=0.8)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, ncol=2)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output_dir", type=Path, required=True, help="floor.py's will do, and saves the runs that they share")
    add("--features", nargs="*", default=[], metavar="NAME=FILE.npz")
    add("--longer", nargs="*", default=[], metavar="NAME", help="those of them to train for 5,001 steps too")
    add("--digits", action="store_true", help="RotatedDigits too")
    add("--pacs", metavar="FOLDER", help="its images, to fine-tune ResNet-18 on")
    add("--tuning", type=json.loads, default={}, metavar="JSON", help="further settings for that")
    add("--also_tune", nargs="*", default=[], metavar="ALGORITHM")
    args = parser.parse_args()
    os.environ["DAERM_HOME"], os.environ["DAERM_IMPORT"] = str(args.output_dir / "home"), peers.__file__
    warnings.filterwarnings("ignore", "This domain's prototype lies far")
    jobs = list(all_jobs(args))
    train_missing([job for _, job in jobs])
    rows = [(title, job.trial_seed, *row) for title, job in progress(jobs, "Scoring") for row in scores_of(job)]
    results = pd.DataFrame(rows, columns=["data", "trial", "name", "condition", "env", "accuracy"])
    print(f"{hardware()}\n\n{render(tables(results), 'markdown')}")
    draw(results, args.output_dir / "results.png")


if __name__ == "__main__":
    main()
