"""Make the full sweeps on which pruning.py checks the rule: ERM, IRM and DAERM, 20 draws and 3 trials.

    python benchmarks/pruning_sweeps.py OUTPUT_DIR FEATURES.npz [FEATURES.npz ...]

They are DomainBed's jobs at a tenth of their usual size: 501 steps, an evaluation every 30, and IRM's anneal step
divided by 10. The network is an MLP of width 64. Repeating the command goes on where it stopped.
"""

import argparse
import dataclasses
import json
import os
from pathlib import Path

from common import use_domainbed

from domainbed_daerm import register
from domainbed_daerm.cli import main as daerm
from domainbed_daerm.storage import catalog

ALGORITHMS = ["ERM", "IRM", "DAERM"]
DRAWS = 20
TRIALS = 3
STEPS = 501
CHECKPOINT_FREQ = 30
SHRINKAGE = 10
HPARAMS = {"mlp_width": 64, "bottleneck_dim": 64, "eval_train_points": 64}


def add_dataset(path: Path) -> None:
    """Add the file under its own name, with the shortened schedule."""
    if path.stem not in catalog.entries():
        daerm(["dataset", "add", path.stem, str(path)])
    entry = catalog.entries()[path.stem]
    catalog.add(dataclasses.replace(entry, steps=STEPS, checkpoint_freq=CHECKPOINT_FREQ))


def hparams_of(job: dict) -> str:
    """The job's --hparams."""
    from domainbed import hparams_registry
    from domainbed.lib import misc

    if job["algorithm"] != "IRM":
        return json.dumps(HPARAMS)
    if job["hparams_seed"] == 0:
        drawn = hparams_registry.default_hparams("IRM", job["dataset"])
    else:
        seed = misc.seed_hash(job["hparams_seed"], job["trial_seed"])
        drawn = hparams_registry.random_hparams("IRM", job["dataset"], seed)
    return json.dumps(HPARAMS | {"irm_penalty_anneal_iters": drawn["irm_penalty_anneal_iters"] // SHRINKAGE})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--domains", type=int, default=1, help="test domains in each trial (default: 1)")
    args = parser.parse_args()

    os.environ["DAERM_HOME"] = str(args.output_dir.absolute() / "home")
    for path in args.files:
        add_dataset(path)
    use_domainbed()
    register()
    from domainbed import command_launchers, datasets
    from domainbed.scripts import sweep

    names = [path.stem for path in args.files]
    lines = []
    for job in sweep.make_args_list(
        TRIALS, names, ALGORITHMS, 0, DRAWS, None, ".", "domain_generalization", 0.2, True, None
    ):
        # Each trial starts at another domain, so that few jobs still cover most of them.
        place = (job["test_envs"][0] - job["trial_seed"]) % datasets.num_environments(job["dataset"])
        if place < args.domains:
            lines.append(sweep.Job(job | {"hparams": hparams_of(job)}, str(args.output_dir)).command_str)
    command_launchers.REGISTRY["parallel"](lines)


if __name__ == "__main__":
    main()
