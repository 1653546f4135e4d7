"""Make long-tailed domains from a class/image folder, and write their manifest. --paper builds LT-ImageNet."""

import argparse
import os
from collections.abc import Iterator, Sequence

from ..core.errors import DaermError, few
from .common import add_output, check_output, natural, path, positive

_OURS = {"head_classes": 50, "head_images": 150, "tail_classes": None, "tail_images": 4}
_PAPER = {"head_classes": 100, "head_images": 350, "tail_fraction": 0.1, "val_images": 50, "test_images": 300}
_PAPER |= {"val_domains": 10, "test_domains": 10}


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    defaults = _PAPER if args.paper else _OURS
    if strays := [name for name in {**_OURS, **_PAPER} if name not in defaults and vars(args)[name] is not None]:
        raise DaermError(f"--{strays[0]} applies only {'without' if args.paper else 'with'} --paper. Leave one out.")
    vars(args).update({name: value for name, value in defaults.items() if vars(args)[name] is None})
    check_output(args, ".csv", ".tsv")

    from ..core.progress import progress
    from ..data.readers.folders import read_class_tree
    from ..data.readers.manifest import write_manifest

    paths, labels = zip(*read_class_tree(args.tree.resolve()))
    print(f"Read {len(paths)} images of {len(set(labels))} classes: {few(set(labels))}.")
    parts, folder = list(_parts(args, labels)), args.output.parent.resolve()
    count, names = parts[-1][0] + 1, [os.path.relpath(image, folder) for image in paths]
    rows = (
        (names[row], labels[row], f"domain{number:0{len(str(count - 1))}d}", *split)
        for number, split, members in progress(parts, "Writing", leave=False)
        for row in members
    )
    write_manifest(args.output, ["path", "label", "domain", *["split"] * args.paper], rows)
    total = sum(len(members) for _, _, members in parts)
    print(f"Wrote {total} rows from {len(paths)} images, in {count} domains, to {args.output}.")
    if args.paper:
        test = count - args.test_domains
        print(f"Train with --val_envs {args.domains}-{test - 1} --test_envs {test}-{count - 1}")


def _parts(args: argparse.Namespace, labels: Sequence[str]) -> Iterator[tuple[int, list[str], Sequence[int]]]:
    from ..data.builders.longtail import LongTail
    from ..data.builders.lt_imagenet import PaperLongTail
    from ..data.names import SPLITS

    head, seed = (args.domains, args.head_classes), args.seed % 2**32
    if args.paper:
        images, held_out = (args.head_images, args.val_images, args.test_images), (args.val_domains, args.test_domains)
        drawn = PaperLongTail(*head, images, args.tail_fraction, held_out, seed).draw(labels)
        return ((domain, [SPLITS[split]], rows.tolist()) for domain, split, rows in drawn)
    dealt = LongTail(*head, args.head_images, args.tail_images, args.tail_classes, seed).deal(labels)
    return ((domain, [], rows.tolist()) for domain, rows in enumerate(dealt))
