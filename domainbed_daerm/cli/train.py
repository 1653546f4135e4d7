"""Train on your own data, in one process or under torchrun. The same command resumes an unfinished run."""

import argparse

from ..core.errors import DaermError
from ..settings.job import RECOMMENDED, Job
from .common import DATA_HELP, add_device, add_reading, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS  # so that only flags that were given override the config file
    add = parser.add_argument
    add("data", metavar="DATA", nargs="?", help=DATA_HELP)
    add("--output_dir", metavar="DIR")
    add("--algorithm", help=f"a registered algorithm, such as ERM; we recommend {RECOMMENDED} (default: DAERM)")
    domains = {"nargs": "+", "action": "extend", "metavar": "NAME_OR_INDEX"}
    add("--test_envs", **domains, help="domains to hold out; a range like 47-61 works too (default: none)")  # type: ignore[arg-type]
    add("--val_envs", **domains, help="held-out domains that select the model (default: training-domain validation)")  # type: ignore[arg-type]
    add("--train_envs", **domains, help="default: all the others")  # type: ignore[arg-type]
    add("--steps", type=int, help="main steps; pretraining comes on top (default: by the dataset)")
    add("--epochs", type=float, help="in place of --steps")
    add("--checkpoint_freq", type=int, help="evaluate every this many steps")
    add("--hparams", action="append", metavar="JSON", help="settings; see docs/settings.md")
    add("--config", type=path, metavar="FILE", help="TOML or JSON with any of these options; flags override it")
    add("--holdout_fraction", type=float, help="share of each domain in its `out` split (default: 0.2)")
    add("--seed", type=int, help="seeds weights and batches")
    add("--trial_seed", type=int, help="seeds the splits")
    add("--hparams_seed", type=int, help="a draw of DomainBed's random search; 0 is the defaults")
    add("--skip_model_save", action="store_true")
    add_reading(parser)
    add("--check_all_images", action="store_true", help="decode every image first, even past 50,000")
    add("--overwrite", action="store_true", help="discard the run that is in DIR")
    add("--workers", type=int, help="loader processes (default: by the number of cores)")
    add("--save_every", type=float, metavar="SECONDS", help="time between checkpoints for resuming (default: 300)")
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..data.readers.text import parse_json_object, read_config

    flags = {name: value for name, value in vars(args).items() if name not in ("command", "config")}
    config = read_config(args.config) if "config" in args else {}
    if not isinstance(config.setdefault("hparams", {}), dict):
        raise DaermError(f"`hparams` in {args.config} must be a table of settings.")
    given = [parse_json_object(text, "--hparams") for text in flags.get("hparams", [])]
    flags["hparams"] = {name: value for table in (config["hparams"], *given) for name, value in table.items()}
    if flags.keys() & {"steps", "epochs"}:
        config |= {"steps": None, "epochs": None}
    job = Job.read(config | flags)

    from ..training.loop import train

    if best := train(job):
        test = f", test accuracy {best['test_acc']:.1%}" if "test_acc" in best else ""
        print(f"Selected step {best['step']}: validation accuracy {best['val_acc']:.1%}{test}.")
        print(f"Saved in {job.output_dir}.")
        if "algorithm" not in config | flags:
            print(f"This was DAERM, the paper's method. For accuracy we recommend --algorithm {RECOMMENDED}.")
