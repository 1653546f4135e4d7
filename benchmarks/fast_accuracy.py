"""A shortened fine-tuning of ERM with and without `fast`: its accuracy over seeds, and the time of the whole job."""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

import pandas as pd
from common import command, hardware

from domainbed_daerm.report.runs import read_run
from domainbed_daerm.report.tables import Score, Table, render

SHARED_SETTINGS = {"lr": 3e-4, "eval_train_points": 16, "weight_average": True}
WAYS = {
    "without fast": {},
    "fast, float32": {"fast": True, "bf16": False},
    "fast, bfloat16": {"fast": True, "bf16": True},
}


def fine_tune(args: argparse.Namespace, way: str, trial: int) -> dict[str, object]:
    """Run one job, and give its last accuracies in percent and its time."""
    folder = args.output_dir / f"{list(WAYS).index(way)}-{trial}"
    words = command(
        "domainbed_daerm",
        "train",
        args.data,
        algorithm="ERM",
        test_envs=args.test_envs,
        steps=args.steps,
        checkpoint_freq=args.steps,
        hparams=SHARED_SETTINGS | args.hparams | WAYS[way],
        seed=trial,
        output_dir=folder,
        overwrite=True,
    )
    began = time.perf_counter()
    subprocess.run(words, check=True)
    seconds = time.perf_counter() - began
    last = read_run(folder, [])[-1]
    return {"way": way, "val": 100 * last["val_acc"], "test": 100 * last["test_acc"], "seconds": seconds}


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="such as PACS's folder")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--test_envs", default="cartoon")
    parser.add_argument("--steps", type=int, default=301)
    parser.add_argument("--hparams", type=json.loads, default={})
    parser.add_argument("--trials", type=int, default=3)
    args = parser.parse_args()
    os.environ["DAERM_HOME"] = str(args.output_dir / "home")

    results = pd.DataFrame([fine_tune(args, way, trial) for trial in range(args.trials) for way in WAYS])
    cells = []
    for way, own in results.groupby("way", sort=False):
        scores = [Score(own[name].mean(), own[name].sem()) for name in ("val", "test")]
        cells.append([way, *scores, f"{own['seconds'].median():.0f} s"])
    print(render([Table(hardware(), ["", "Validation", "Unseen domain", "Job"], cells)], "markdown"))


if __name__ == "__main__":
    main()
