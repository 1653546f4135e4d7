"""Train on your own data, in one process or under torchrun. The same command resumes an unfinished run."""

import argparse
from typing import Any

from ..core.errors import DaermError
from ..settings.job import RECOMMENDED, Job
from .common import DATA_HELP, add_device, add_metric, add_reading, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `daerm train`."""
    parser.argument_default = argparse.SUPPRESS  # so that only flags that were given override the config file
    add = parser.add_argument
    add("data", metavar="DATA", nargs="?", help=DATA_HELP)
    add("--output_dir", metavar="DIR")
    add("--algorithm", help=f"a registered algorithm, such as ERM; we recommend {RECOMMENDED} (default: DAERM)")
    _add_domains(parser, "--test_envs", "domains to hold out; a range like 47-61 works too (default: none)")
    _add_domains(parser, "--val_envs", "held-out domains that select the model (default: training-domain validation)")
    _add_domains(parser, "--train_envs", "default: all the others")
    add("--steps", type=int, help="main steps; pretraining comes on top (default: by the dataset)")
    add("--epochs", type=float, help="in place of --steps")
    add("--checkpoint_freq", type=int, help="evaluate every this many steps")
    add_metric(parser, "what validation selects the checkpoint by (default: accuracy)")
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


def _add_domains(parser: argparse.ArgumentParser, flag: str, meaning: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", metavar="NAME_OR_INDEX", help=meaning)


def run(args: argparse.Namespace) -> None:
    """Train, and say which step was selected."""
    options = _options(args)
    job = Job.read(options)
    for name, flag in (("data", "DATA"), ("output_dir", "--output_dir")):
        if not options.get(name):
            raise DaermError(f"{flag} is missing. Give it on the command line, or as `{name}` in the config file.")

    from ..training.loop import outcome_in_words
    from ..training.runs import train

    best = train(job)
    if best is None:  # this is one of torchrun's later processes
        return
    print(outcome_in_words(best))
    print(f"Saved in {job.output_dir}.")
    if "algorithm" not in options:
        print(f"This was DAERM, the paper's method. For accuracy we recommend --algorithm {RECOMMENDED}.")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """The options of the config file, with the flags on top."""
    from ..data.text import parse_json_object, read_config

    flags = {name: value for name, value in vars(args).items() if name not in ("command", "config")}
    config = read_config(args.config) if "config" in args else {}
    hparams = config.get("hparams", {})
    if not isinstance(hparams, dict):
        raise DaermError(f"`hparams` in {args.config} must be a table of settings.")
    for text in flags.get("hparams", []):
        hparams.update(parse_json_object(text, "--hparams"))
    if "steps" in flags or "epochs" in flags:  # either flag replaces both options
        config.update(steps=None, epochs=None)
    return {**config, **flags, "hparams": hparams}
