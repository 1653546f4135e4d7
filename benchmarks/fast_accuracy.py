"""A shortened fine-tuning of ERM with and without `fast`: its accuracy over seeds, and the time of the whole job."""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

import pandas as pd
from common import command, hardware
from runs import TRIALS, score

from domainbed_daerm.report.records import read_run
from domainbed_daerm.report.rendering import render
from domainbed_daerm.report.tables import Table

WAYS = {
    "without fast": {},
    "fast, float32": {"fast": True, "bf16": False},
    "fast, bfloat16": {"fast": True, "bf16": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="such as PACS's folder")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--test_envs", default="cartoon")
    parser.add_argument("--steps", type=int, default=301)
    parser.add_argument("--hparams", type=json.loads, default={})
    args = parser.parse_args()
    os.environ["DAERM_HOME"], rows = str(args.output_dir / "home"), []
    for trial in range(TRIALS):
        for number, (way, own) in enumerate(WAYS.items()):
            flags = {
                "algorithm": "ERM",
                "test_envs": args.test_envs,
                "steps": args.steps,
                "checkpoint_freq": args.steps,
            }
            flags |= {"hparams": {"lr": 3e-4, "eval_train_points": 16, "weight_average": True} | args.hparams | own}
            run, began = args.output_dir / f"{number}-{trial}", time.perf_counter()
            words = command("domainbed_daerm", "train", args.data, **flags, seed=trial, output_dir=run, overwrite=True)
            subprocess.run(words, check=True)
            last = read_run(run, [])[-1]
            rows.append((way, 100 * last["val_acc"], 100 * last["test_acc"], time.perf_counter() - began))
    results = pd.DataFrame(rows, columns=["way", "val", "test", "seconds"]).groupby("way", sort=False)
    cells = [[way, score(own["val"]), score(own["test"]), f"{own['seconds'].median():.0f} s"] for way, own in results]
    print(render([Table(hardware(), ["", "Validation", "Unseen domain", "Job"], cells)], "markdown"))


if __name__ == "__main__":
    main()
