"""Show how DATA is read, or give it a name by which DomainBed's scripts know it."""

import argparse
import dataclasses
import functools
from typing import TYPE_CHECKING

from ..core.errors import DaermError, few, warn
from .common import DATA_HELP, add_reading, path, positive

if TYPE_CHECKING:
    from ..data.dataset import Dataset
    from ..storage.catalog import Entry

_MOST_LISTED = 50  # domains


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the actions of `daerm dataset`, and their arguments."""
    actions = parser.add_subparsers(dest="action", required=True)

    add = actions.add_parser("add", help="check DATA, and remember where it lies")
    add.add_argument("name", metavar="NAME")
    add.add_argument("data", type=path, metavar="DATA", help=DATA_HELP.replace(", or a dataset's name", ""))
    add.add_argument("--checkpoint_freq", type=positive, help="make DomainBed's jobs evaluate every this many steps")
    add_reading(add)

    show = actions.add_parser("show", help="print the domains, classes, counts and splits, and anything suspect")
    show.add_argument("data", metavar="DATA", help=DATA_HELP)
    add_reading(show)

    actions.add_parser("list", help="show the added datasets")

    remove = actions.add_parser("remove", help="forget a name; the data stays")
    remove.add_argument("name", metavar="NAME")


def run(args: argparse.Namespace) -> None:
    """Carry out the chosen action."""
    from ..storage import catalog

    if args.action == "add":
        _add(args)
    elif args.action == "show":
        _show(args)
    elif args.action == "remove":
        catalog.remove(args.name)
        print(f"Removed the name {args.name}. Its data is untouched.")
    else:
        _list()


def _list() -> None:
    from ..storage import catalog

    entries = catalog.entries()
    if not entries:
        print("No datasets have been added. RotatedDigits is built in.")
    for entry in entries.values():
        domains = ", ".join(f"{env}={name}" for env, name in enumerate(entry.domains[:_MOST_LISTED]))
        if len(entry.domains) > _MOST_LISTED:
            domains += f", and {len(entry.domains) - _MOST_LISTED} more"
        print(f"{entry.name}: {entry.source}\n  domains: {domains}")


def _show(args: argparse.Namespace) -> None:
    from ..data.sources import Checking, open_checked
    from ..data.splits import HOLDOUT, small_domains, too_small
    from ..data.summary import summary
    from ..settings.declared import Settings
    from ..settings.reading import Reading

    # To count the images that are left without the unreadable ones, all must be decoded.
    checking = Checking(args.skip_unreadable, whole=args.skip_unreadable, show=functools.partial(summary, full=True))
    dataset = open_checked(args.data, Settings(), Reading.among(vars(args)), checking)
    small = small_domains(dataset, HOLDOUT)
    if small:
        warn(f"{too_small(small)} --skip_small_domains leaves them out.")


def _add(args: argparse.Namespace) -> None:
    from ..storage import catalog

    catalog.check_name(args.name)
    source = str(args.data.absolute())
    existing = catalog.entries().get(args.name)
    if existing and existing.source != source:
        raise DaermError(f"{args.name} already names {existing.source}. Run `daerm dataset remove {args.name}` first.")

    from ..data.sources import Checking, open_checked
    from ..networks.choice import is_large
    from ..settings.declared import Settings
    from ..settings.reading import Reading

    dataset = open_checked(source, Settings(), Reading.among(vars(args)), Checking(args.skip_unreadable))
    reading = dataset.reading.options()
    if existing:
        _refuse_other_names(existing, dataset)
        if existing.reading.get("keep_scale") and len(dataset.input_shape) == 1:
            reading["keep_scale"] = True  # or its new results would be mixed with those on the earlier scale
    _check_for_domainbed(dataset)
    entry = catalog.Entry(
        name=args.name,
        source=source,
        domains=dataset.names,
        small=not is_large(dataset.input_shape),
        steps=dataset.steps,
        checkpoint_freq=args.checkpoint_freq or dataset.checkpoint_freq,
        skipped=dataset.skipped,
        classes=dataset.classes,
        reading=reading,
    )
    catalog.add(entry)
    print(f"Added {args.name}.")


def _refuse_other_names(existing: "Entry", dataset: "Dataset") -> None:
    from ..data.sources import open_dataset
    from ..settings.declared import Settings

    if existing.domains == dataset.names:
        classes_before = existing.classes or open_dataset(existing.name, Settings()).classes
        if classes_before == dataset.classes:
            return
    raise DaermError(f"{existing.name} now has other domains or classes, and old results would be misread. Rename it.")


def _check_for_domainbed(dataset: "Dataset") -> None:
    """A sweep holds out each domain in turn, and draws splits of its own."""
    from ..data.checks import lonely_domains
    from ..data.splits import HOLDOUT, small_domains, too_small

    if dataset.domains[0].labels.ndim > 1:
        raise DaermError("DomainBed takes one label per input, and this data has several. Use `daerm train`.")
    suspect = dataset.reading.suspect
    lonely = lonely_domains(dataset)
    if lonely:
        suspect(f"Held out, {few(lonely)} would share no class with the training domains. Check labels.")
    without_splits = [dataclasses.replace(domain, splits=None) for domain in dataset.domains]
    small = small_domains(dataclasses.replace(dataset, domains=without_splits), HOLDOUT)
    if small:
        suspect(f"{too_small(small)} Add inputs, or pass --skip_small_domains.")
    if dataset.repeats_images():
        suspect("Images are repeated, and DomainBed's own splits would mix them. Use `daerm train`.")
    if dataset.is_split:
        print("Note: DomainBed draws its own splits, and ignores those of the data.")
