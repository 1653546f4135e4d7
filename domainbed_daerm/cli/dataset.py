"""Show how DATA is read, or give it a name by which DomainBed's scripts know it."""

import argparse
import functools

from ..core.errors import DaermError, few
from ..storage import catalog
from .common import DATA_HELP, add_reading, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    add = actions.add_parser("add", help="check DATA, and remember where it lies")
    add.add_argument("name", metavar="NAME")
    add.add_argument("data", type=path, metavar="DATA", help=DATA_HELP.replace(", or a dataset's name", ""))
    add_reading(add)
    show = actions.add_parser("show", help="print the domains, classes, counts and splits, and anything suspect")
    show.add_argument("data", metavar="DATA", help=DATA_HELP)
    add_reading(show)
    actions.add_parser("list", help="show the added datasets")
    actions.add_parser("remove", help="forget a name; the data stays").add_argument("name", metavar="NAME")


def run(args: argparse.Namespace) -> None:
    if args.action == "add":
        _add(args)
    elif args.action == "show":
        _show(args)
    elif args.action == "remove":
        catalog.remove(args.name)
        print(f"Removed the name {args.name}. Its data is untouched.")
    else:
        lines = [f"{e.name}: {e.source}\n  domains: {_numbered(e.domains)}" for e in catalog.entries().values()]
        print("\n".join(lines) or "No datasets have been added. RotatedDigits is built in.")


def _show(args: argparse.Namespace) -> None:
    from ..core.errors import warn
    from ..data.checks.summary import summary
    from ..data.sources import Checking, open_checked
    from ..data.splits import HOLDOUT, small_domains, too_small
    from ..settings.declared import Settings
    from ..settings.reading import Reading

    checking = Checking(args.skip_unreadable, whole=args.skip_unreadable, show=functools.partial(summary, full=True))
    dataset = open_checked(args.data, Settings(), Reading.among(vars(args)), checking)
    if small := small_domains(dataset, HOLDOUT):
        warn(f"{too_small(small)} --skip_small_domains leaves them out.")


def _add(args: argparse.Namespace) -> None:
    catalog.check_name(args.name)
    source, existing = str(args.data.absolute()), catalog.entries().get(args.name)
    if existing and existing.source != source:
        raise DaermError(f"{args.name} already names {existing.source}. Run `daerm dataset remove {args.name}` first.")

    from ..data.checks.task import lonely_domains
    from ..data.sources import Checking, open_checked, open_dataset
    from ..data.splits import HOLDOUT, too_small
    from ..networks.choice import is_large
    from ..settings.declared import Settings
    from ..settings.reading import Reading

    dataset = open_checked(source, Settings(), Reading.among(vars(args)), Checking(args.skip_unreadable))
    if existing and (
        existing.domains != dataset.names
        or (existing.classes or open_dataset(args.name, Settings()).classes) != dataset.classes
    ):
        raise DaermError(f"{args.name} now has other domains or classes, and old results would be misread. Rename it.")
    if dataset.domains[0].labels.ndim > 1:
        raise DaermError("DomainBed takes one label per input, and this data has several. Use `daerm train`.")
    # A sweep holds out each domain in turn, and draws splits of its own.
    if lonely := lonely_domains(dataset):
        dataset.reading.suspect(
            f"Held out, {few(lonely)} would share no class with the training domains. Check labels."
        )
    if small := [domain for domain in dataset.domains if int(len(domain) * HOLDOUT) == 0]:
        dataset.reading.suspect(f"{too_small(small)} Add inputs, or pass --skip_small_domains.")
    if dataset.repeats_images():
        dataset.reading.suspect("Images are repeated, and DomainBed's own splits would mix them. Use `daerm train`.")
    if dataset.is_split:
        print("Note: DomainBed draws its own splits, and ignores those of the data.")
    known = dataset.names, not is_large(dataset.input_shape), dataset.steps, dataset.checkpoint_freq, dataset.skipped
    catalog.add(catalog.Entry(args.name, source, *known, dataset.classes, dataset.reading.options()))
    print(f"Added {args.name}.")


def _numbered(names: list[str]) -> str:
    return ", ".join(f"{env}={name}" for env, name in enumerate(names))
