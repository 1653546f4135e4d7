"""When does adaptation help? Runs every method on every benchmark, and prints the tables of docs/results.md.

Run it again to resume. Every method gets the same steps, batches, splits and draws.
"""

import argparse
import os
import shlex
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from common import FASHION_DIR, command, hardware, use_domainbed, write_fashion
from evidence_tables import print_tables

from domainbed_daerm.cli import main as daerm
from domainbed_daerm.core.seeding import seed_of
from domainbed_daerm.launchers.commands import TRAIN_MODULE, Command
from domainbed_daerm.launchers.parallel import launch
from domainbed_daerm.plugin.registration import register
from domainbed_daerm.plugin.sizing import sized_commands

TRIALS = 3
ALGORITHMS = ("ERM", "CORAL", "MMD", "MTL", "DAERM", "DAERMPlus")
CONTROLS = {
    "ERM-averaged": ("ERM", {"weight_average": True}),
    "DAERM-untrained": ("DAERM", {"proto_steps": 0}),
    "DAERM-raw": ("DAERM", {"proto_standardize": False}),
    "DAERMPlus-constant": ("DAERMPlus", {"proto_scale": 0}),
}


@dataclass(frozen=True)
class Benchmark:
    """`held_out[trial]` lists the test_envs of that trial's runs."""

    dataset: str
    held_out: list[list[list[int]]]
    steps: int = 501
    draws: int = 1
    hparams: dict[str, Any] = field(default_factory=dict)
    algorithms: tuple[str, ...] = ALGORITHMS
    controls: tuple[str, ...] = tuple(CONTROLS)


# Each trial holds out two angles of its own, one at a time.
_ANGLES = [[[2 * trial], [2 * trial + 7]] for trial in range(TRIALS)]
BENCHMARKS = {
    "digits": Benchmark("RotatedDigits", _ANGLES),
    "fashion": Benchmark("RotatedFashion", _ANGLES),
    "longtail": Benchmark(
        "LongTailedFashion",
        [[list(range(6 * t, 6 * t + 6))] for t in range(TRIALS)],
        steps=301,
        hparams={"batch_size": 24},
    ),
    "pacs": Benchmark("PACSFeatures", [[[env] for env in range(4)]] * TRIALS, steps=301, draws=3),
    "images": Benchmark(
        "RotatedDigits",
        [[[1 + 4 * trial]] for trial in range(TRIALS)],
        steps=301,
        hparams={"digits_as_images": True, "batch_size": 8, "proto_batch_size": 8, "eval_train_points": 8},
        algorithms=("ERM", "ARM", "DAERM", "DAERMPlus"),
        controls=("ERM-averaged", "DAERMPlus-constant"),
    ),
}


def make_data(name: str, args: argparse.Namespace) -> None:
    dataset = BENCHMARKS[name].dataset
    if dataset == "RotatedDigits":
        return
    if name == "pacs":
        if args.pacs_features is None:
            raise SystemExit("The pacs benchmark needs --pacs_features, a file from `daerm features`.")
        path = args.pacs_features
    else:
        path = write_fashion(name, args.fashion_dir, args.output_dir)
    if daerm(["dataset", "add", dataset, str(path)]):
        raise SystemExit(1)


def jobs_of(benchmark: Benchmark, folder: Path, methods: dict[str, tuple[str, dict[str, Any]]]) -> list[Command]:
    jobs = []
    for label, (algorithm, settings) in methods.items():
        for trial, draw in np.ndindex(TRIALS, benchmark.draws):
            for envs in benchmark.held_out[trial]:
                flags: dict[str, Any] = {
                    "algorithm": algorithm,
                    "hparams": benchmark.hparams | settings,
                    "steps": benchmark.steps,
                    "checkpoint_freq": 100,
                    "trial_seed": trial,
                    "hparams_seed": draw,
                    "seed": seed_of(benchmark.dataset, algorithm, envs, draw, trial),  # as the stock sweep seeds
                    "output_dir": folder / label / f"trial{trial}-draw{draw}-env{envs[0]}",
                }
                if label == "ERM-averaged":  # DomainBed's ERM cannot average, so this one comes from our loop
                    named = [f"index:{env}" for env in envs]
                    parts = command("domainbed_daerm", "train", benchmark.dataset, **flags, test_envs=named)
                else:
                    keep = "save_model_every_checkpoint" if label in ("DAERM", "DAERMPlus") else "skip_model_save"
                    parts = command(TRAIN_MODULE, dataset=benchmark.dataset, **flags, test_envs=envs, **{keep: True})
                jobs.append(Command(shlex.join(parts)))
    return [job for job in jobs if not job.is_done()]


def run(name: str, folder: Path) -> None:
    benchmark = BENCHMARKS[name]
    methods = {algorithm: (algorithm, dict[str, Any]()) for algorithm in benchmark.algorithms}
    if name == "pacs":
        flags = {"datasets": benchmark.dataset, "algorithms": list(methods), "steps": benchmark.steps}
        flags |= {"n_hparams": benchmark.draws, "n_trials": TRIALS, "single_test_envs": True, "data_dir": "unused"}
        flags |= {"output_dir": folder / "sweep", "command_launcher": "parallel", "skip_confirmation": True}
        for action in ("delete_incomplete", "launch"):
            subprocess.run(command("domainbed.scripts.sweep", action, **flags), check=True, stdout=subprocess.DEVNULL)
        methods = {}
    if jobs := jobs_of(benchmark, folder, methods | {label: CONTROLS[label] for label in benchmark.controls}):
        launch(sized_commands([job.line for job in jobs]), preload=register)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--fashion_dir", type=Path, default=FASHION_DIR)
    parser.add_argument("--pacs_features", type=Path, metavar="FILE.npz")
    parser.add_argument("--only", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS))
    args = parser.parse_args()
    use_domainbed()
    os.environ["DAERM_HOME"] = str(args.output_dir / "home")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        make_data(name, args)
    for name in args.only:
        print(f"Running {name}.", flush=True)
        run(name, args.output_dir / name)
    print(f"\n{hardware()}\n")
    print_tables([args.output_dir / name for name in args.only], args.output_dir / "results.png")


if __name__ == "__main__":
    main()
