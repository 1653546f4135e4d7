"""Give DATA a name, by which DomainBed's sweep, train and collect_results know it."""

import argparse
from collections.abc import Sequence

from ..core.errors import DaermError
from ..storage import catalog
from .common import DATA_HELP, add_skip_unreadable, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    add = actions.add_parser("add", help="check DATA, and remember where it lies")
    add.add_argument("name", metavar="NAME")
    add.add_argument("data", type=path, metavar="DATA", help=DATA_HELP.replace(", or a dataset's name", ""))
    add_skip_unreadable(add)
    actions.add_parser("list", help="show the added datasets")
    actions.add_parser("remove", help="forget a name; the data stays").add_argument("name", metavar="NAME")


def run(args: argparse.Namespace) -> None:
    if args.action == "add":
        _add(args)
    elif args.action == "remove":
        catalog.remove(args.name)
        print(f"Removed the name {args.name}. Its data is untouched.")
    else:
        lines = [f"{e.name}: {e.source}\n  domains: {_numbered(e.domains)}" for e in catalog.entries().values()]
        print("\n".join(lines) or "No datasets have been added. RotatedDigits is built in.")


def _add(args: argparse.Namespace) -> None:
    catalog.check_name(args.name)
    source, existing = str(args.data.absolute()), catalog.entries().get(args.name)
    if existing and existing.source != source:
        raise DaermError(f"{args.name} already names {existing.source}. Run `daerm dataset remove {args.name}` first.")

    from ..data.listing import unreadable
    from ..data.sources import open_dataset
    from ..networks.choice import is_large
    from ..settings.declared import Settings

    skipped: list[str] = []

    def check(paths: Sequence[str]) -> list[str]:
        skipped.extend(unreadable(paths, args.skip_unreadable))
        return skipped

    dataset = open_dataset(source, Settings(), check)
    if existing and existing.domains != dataset.names:
        raise DaermError(f"The domains of {args.name} have changed, and old results would be misread. Use a new name.")
    if dataset.domains[0].labels.ndim > 1:
        raise DaermError("DomainBed takes one label per input, and this data has several. Use `daerm train`.")
    if dataset.domains[0].is_train is not None:
        print("Note: DomainBed draws its own splits, and ignores is_train.")
    small = not is_large(dataset.input_shape)
    catalog.add(catalog.Entry(args.name, source, dataset.names, small, dataset.steps, dataset.checkpoint_freq, skipped))
    print(f"Added {args.name}: {sum(map(len, dataset.domains))} inputs, {len(dataset.classes)} classes.")
    print(f"  domains: {_numbered(dataset.names)}")


def _numbered(names: list[str]) -> str:
    return ", ".join(f"{env}={name}" for env, name in enumerate(names))
