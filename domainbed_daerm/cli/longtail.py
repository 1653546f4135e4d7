"""Make long-tailed domains from a class/image folder, and write their manifest. --paper builds LT-ImageNet."""

import argparse
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.errors import DaermError, few
from .common import add_output, check_output, natural, path, positive

# The flags of each construction, and their defaults.
_OURS = {"head_classes": 50, "head_images": 150, "tail_classes": None, "tail_images": 4}
_PAPER = {
    "head_classes": 100,
    "head_images": 350,
    "tail_fraction": 0.1,
    "val_images": 50,
    "test_images": 300,
    "val_domains": 10,
    "test_domains": 10,
}


class _Part(NamedTuple):
    """Rows of the collection that go to one domain. Only the paper's construction fixes their split."""

    domain: int
    split: str | None
    rows: list[int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `daerm longtail`."""
    add = parser.add_argument
    add("tree", type=path, metavar="DIR", help="a folder with one subfolder per class")
    add("--paper", action="store_true", help="the paper's construction, with pools and fixed splits")
    add("--domains", type=positive, default=50, help="with --paper, the training domains, N (default: %(default)s)")
    add("--head_classes", type=positive, help="frequent classes per domain, K (default: 50; with --paper, 100)")
    add("--head_images", type=positive, help="images of each of those, A (default: 150; with --paper, 350)")
    add("--tail_classes", type=natural, help="without --paper: rare classes per domain (default: all the others)")
    add("--tail_images", type=natural, help="without --paper: images of each of those (default: 4)")
    add("--tail_fraction", type=float, help="with --paper: a rare class's images, as a share of A (default: 0.1)")
    for name in ("val_images", "test_images", "val_domains", "test_domains"):
        add(f"--{name}", type=positive, help=f"with --paper (default: {_PAPER[name]})")
    add("--seed", type=natural, default=0)
    add_output(parser, "FILE.csv")


def run(args: argparse.Namespace) -> None:
    """Deal the images into domains, and write the manifest."""
    _fill_in_defaults(args)
    check_output(args, ".csv", ".tsv")

    from ..data.readers.folders import read_class_tree
    from ..data.text import write_csv

    paths, labels = zip(*read_class_tree(args.tree.resolve()))
    print(f"Read {len(paths)} images of {len(set(labels))} classes: {few(set(labels))}.")
    parts = _papers_parts(args, labels) if args.paper else _our_parts(args, labels)
    domains = parts[-1].domain + 1

    manifest_folder = args.output.parent.resolve()
    relative_paths = [os.path.relpath(image, manifest_folder) for image in paths]
    header = ["path", "label", "domain", "split"] if args.paper else ["path", "label", "domain"]
    write_csv(args.output, header, _manifest_rows(parts, domains, relative_paths, labels))

    total = sum(len(part.rows) for part in parts)
    print(f"Wrote {total} rows from {len(paths)} images, in {domains} domains, to {args.output}.")
    if args.paper:
        first_test = domains - args.test_domains
        print(f"Train with --val_envs {args.domains}-{first_test - 1} --test_envs {first_test}-{domains - 1}")


def _fill_in_defaults(args: argparse.Namespace) -> None:
    """The defaults depend on --paper, and a flag of the other construction is refused."""
    defaults = _PAPER if args.paper else _OURS
    for name in [*_OURS, *_PAPER]:
        if getattr(args, name) is None:
            setattr(args, name, defaults.get(name))
        elif name not in defaults:
            raise DaermError(f"--{name} applies only {'without' if args.paper else 'with'} --paper. Leave one out.")


def _our_parts(args: argparse.Namespace, labels: Sequence[str]) -> list[_Part]:
    from ..data.large_scale import LongTail

    recipe = LongTail(
        domains=args.domains,
        head_classes=args.head_classes,
        head_images=args.head_images,
        tail_images=args.tail_images,
        tail_classes=args.tail_classes,
        seed=args.seed % 2**32,
    )
    return [_Part(domain, None, rows.tolist()) for domain, rows in enumerate(recipe.deal(labels))]


def _papers_parts(args: argparse.Namespace, labels: Sequence[str]) -> list[_Part]:
    from ..data.large_scale import PaperLongTail
    from ..data.names import SPLITS

    recipe = PaperLongTail(
        domains=args.domains,
        head_classes=args.head_classes,
        images=(args.head_images, args.val_images, args.test_images),
        tail_fraction=args.tail_fraction,
        held_out=(args.val_domains, args.test_domains),
        seed=args.seed % 2**32,
    )
    return [_Part(domain, SPLITS[split], rows.tolist()) for domain, split, rows in recipe.draw(labels)]


def _manifest_rows(
    parts: list[_Part], domains: int, paths: Sequence[str], labels: Sequence[str]
) -> Iterator[list[str]]:
    from ..core.progress import progress

    digits = len(str(domains - 1))  # With leading zeros, the names sort in the order of their numbers.
    for part in progress(parts, "Writing", leave=False):
        shared_cells = [f"domain{part.domain:0{digits}d}"]
        if part.split is not None:
            shared_cells.append(part.split)
        for row in part.rows:
            yield [paths[row], labels[row], *shared_cells]
