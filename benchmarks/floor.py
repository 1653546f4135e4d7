"""How far below its baseline does an adaptive algorithm fall, on networks trained from scratch? Run it again to resume.

Each new domain is scored whole, and with half of its classes missing from both its support and its test inputs.
"""

import argparse
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import FASHION_DIR, hardware, write_fashion
from runs import TRIALS, Work, given_work, score, selected, train_missing

from domainbed_daerm import load
from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.data.splits import Splits
from domainbed_daerm.report.rendering import render
from domainbed_daerm.report.tables import Table
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.job import Job

PAIRS = {"DAERM": "ERM", "DAMMD": "MMD", "DACORAL": "CORAL"}


def many_classes(path: Path) -> Path:
    """Made-up features with DomainNet's 345 classes and 6 domains: a class's mean, a domain's offset, and noise."""
    rng, classes, domains = np.random.default_rng(0), 345, 6
    domain, y = np.divmod(np.arange(domains * classes * 20), classes * 20)
    means, offsets = (0.3 * rng.normal(size=(count, 512)) for count in (classes, domains))
    x = means[y % classes] + offsets[domain] + rng.normal(size=(len(y), 512))
    np.savez(path, x=np.maximum(x, 0).astype(np.float32), y=y % classes, domain=domain)
    return path


def all_work(args: argparse.Namespace) -> dict[str, Work]:
    trials, work = range(TRIALS), given_work(args.features)
    fashion, longtail = (
        str(write_fashion(name, args.fashion_dir, args.output_dir)) for name in ("fashion", "longtail")
    )
    work["Rotated Fashion"] = Work(fashion, [[[2 * trial], [2 * trial + 7]] for trial in trials], thin=2)
    work["Long-tailed Fashion"] = Work(longtail, [[list(range(6 * t, 6 * t + 6))] for t in trials], 301, 24)
    work["345 classes"] = Work(str(many_classes(args.output_dir / "many.npz")), [[[3]]] * TRIALS)
    work["RotatedDigits"] = Work("RotatedDigits", [[[(env + t) % 12] for env in range(12)] for t in trials], thin=12)
    return work


@torch.no_grad()
def with_half_the_classes(job: Job, splits: Splits, classes: int) -> float:
    model, scores = load(job.output_dir), []
    for env in splits.test:
        kept = np.random.default_rng([job.trial_seed, env]).permutation(classes)[: classes // 2]
        support, scored = (
            part[env].take(np.flatnonzero(np.isin(part[env].labels, kept))) for part in (splits.outs, splits.ins)
        )
        adapted = model.adapt(support.inputs.read(np.arange(len(support))[: model.trained.settings.proto_points]))
        scores.append(np.mean(adapted(scored.inputs.read(np.arange(len(scored)))).argmax(1).numpy() == scored.labels))
    return float(np.mean(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--fashion_dir", type=Path, default=FASHION_DIR)
    parser.add_argument("--features", nargs="*", default=[], metavar="NAME=FILE.npz")
    parser.add_argument("--algorithms", nargs="+", choices=list(PAIRS), default=list(PAIRS))
    args = parser.parse_args()
    os.environ["DAERM_HOME"] = str(args.output_dir / "home")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "This domain's prototype lies far")

    jobs, work = [], all_work(args)
    for name in (name for ours in args.algorithms for name in (ours, PAIRS[ours])):
        for title, each in work.items():
            for trial in range(TRIALS):
                for envs in each.held_out[trial][
                    slice(None) if name.endswith("ERM") else slice(-1 - trial % each.thin, None, -each.thin)
                ]:
                    jobs.append((title, envs, each.job(args.output_dir / title, name, trial, envs)))
    train_missing([job for _, _, job in jobs])

    datasets, rows = {title: open_dataset(each.data, Settings()) for title, each in work.items()}, []
    for title, envs, job in jobs:
        splits = Splits.of(datasets[title], [], envs, job.holdout_fraction, job.trial_seed)
        half = with_half_the_classes(job, splits, len(datasets[title].classes))
        rows.append((title, job.algorithm, job.trial_seed, 100 * selected(job)["test_acc"], 100 * half))
    means = (
        pd.DataFrame(rows, columns=["data", "name", "trial", "whole", "half"]).groupby(["data", "name", "trial"]).mean()
    )
    tables = []
    for ours in args.algorithms:
        header = ["Data", PAIRS[ours], ours, "Gain, paired", "Gain with half the classes"]
        pairs = [(title, means.loc[title, ours], means.loc[title, PAIRS[ours]]) for title in work]
        cells = [[t, *map(score, (b["whole"], a["whole"], (a - b)["whole"], (a - b)["half"]))] for t, a, b in pairs]
        tables.append(Table(f"{ours} on unseen domains", header, cells))
    print(f"{hardware()}\n\n{render(tables, 'markdown')}")


if __name__ == "__main__":
    main()
