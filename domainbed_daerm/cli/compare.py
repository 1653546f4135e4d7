"""Will adapting help on your data? Holds out each domain in turn, and compares with ERM and scikit-learn."""

import argparse

from ..settings.job import RECOMMENDED, Job
from ..settings.reading import Reading
from .common import DATA_HELP, add_device, add_metric, add_reading, path, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("data", metavar="DATA", help=DATA_HELP)
    add("--output_dir", type=path, required=True, metavar="DIR")
    add("--algorithms", nargs="+", default=[RECOMMENDED], metavar="NAME", help=f"beside ERM (default: {RECOMMENDED})")
    add("--peers", nargs="*", metavar="NAME", help="of scikit-learn (default: for vectors, all three; no name: none)")
    add("--n_trials", type=positive, default=3, help="repeats with other splits and seeds (default: %(default)s)")
    add("--groups", type=positive, default=6, help="more domains are held out in this many groups (default: 6)")
    add("--steps", type=positive, help="main steps of each run (default: by the dataset)")
    add("--checkpoint_freq", type=positive, help="evaluate every this many steps")
    add("--holdout_fraction", type=float, default=0.2, help="share of each domain in its `out` split (default: 0.2)")
    add_metric(parser, "what selects each checkpoint, and gives the verdict (default: accuracy)", default="accuracy")
    add("--hparams", default="{}", metavar="JSON", help="settings for every run, ERM's too; see docs/settings.md")
    add("--command_launcher", choices=("parallel", "slurm", "local"), default="parallel")
    add_reading(parser)
    add("--check_all_images", action="store_true", help="decode every image first, even past 50,000")
    add("--overwrite", action="store_true", help="discard the comparison that is in DIR")
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    """Run what is left of the comparison, then print its tables and its verdict."""
    from ..report.contents import conclusion
    from ..report.plots import plot_sweep
    from ..report.selection import TRAINING_DOMAIN, select
    from ..report.sweep import read_sweep
    from ..training.comparison import Comparison
    from ..training.holding_out import BASELINE, Plan
    from ..training.preparation import open_for_job

    job = _shared_job(args)
    plan = Plan.of(open_for_job(job), job, args.algorithms, args.peers, args.n_trials, args.groups)
    comparison = Comparison(plan, args.output_dir)
    comparison.claim_folder(args.overwrite)
    comparison.run(args.command_launcher)

    sweep = read_sweep(*comparison.run_folders(), baseline=BASELINE)
    selected = select(sweep.records, TRAINING_DOMAIN)
    plots = plot_sweep(sweep.records, selected, args.output_dir)
    print(f"Saved {', '.join(str(plot) for plot in plots if plot.suffix == '.png')}.\n")
    print(conclusion(sweep, selected))


def _shared_job(args: argparse.Namespace) -> Job:
    """What all runs have in common."""
    from ..data.sources import is_named
    from ..data.text import parse_json_object

    options = {
        "data": args.data if is_named(args.data) else str(path(args.data).absolute()),
        "output_dir": str(args.output_dir),
        "algorithm": args.algorithms[-1],
        "metric": args.metric,
        "hparams": parse_json_object(args.hparams, "--hparams"),
    }
    for name in ("steps", "checkpoint_freq", "holdout_fraction", "skip_unreadable", "check_all_images", "device"):
        options[name] = getattr(args, name)
    return Job.read(options | Reading.among(vars(args)).options())
