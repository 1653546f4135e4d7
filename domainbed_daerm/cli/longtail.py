"""Deal a class/image folder into long-tailed domains, as for LT-ImageNet, and write their manifest."""

import argparse
import os

from ..core.errors import few
from .common import add_output, check_output, natural, path, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("tree", type=path, metavar="DIR", help="a folder with one subfolder per class")
    add("--domains", type=positive, default=50, help="default: %(default)s")
    add("--head_classes", type=positive, default=50, help="frequent classes per domain (default: %(default)s)")
    add("--head_images", type=positive, default=150, help="images of each of those (default: %(default)s)")
    add("--tail_classes", type=natural, help="rare classes per domain (default: all the others)")
    add("--tail_images", type=natural, default=4, help="images of each of those (default: %(default)s)")
    add("--seed", type=natural, default=0)
    add_output(parser, "FILE.csv")


def run(args: argparse.Namespace) -> None:
    check_output(args, ".csv", ".tsv")

    from ..data.folders import read_class_tree
    from ..data.longtail import LongTail
    from ..data.manifest import write_manifest

    paths, labels = zip(*read_class_tree(args.tree.resolve()))
    print(f"Read {len(paths)} images of {len(set(labels))} classes: {few(set(labels))}.")
    sizes = args.domains, args.head_classes, args.head_images, args.tail_images, args.tail_classes
    recipe = LongTail(*sizes, seed=args.seed % 2**32)
    folder, digits = args.output.parent.resolve(), len(str(args.domains - 1))
    rows = [
        (os.path.relpath(paths[row], folder), labels[row], f"domain{number:0{digits}d}")
        for number, members in enumerate(recipe.deal(labels))
        for row in members
    ]
    write_manifest(args.output, ["path", "label", "domain"], rows)
    print(f"Wrote {len(rows)} of {len(paths)} images, in {args.domains} domains, to {args.output}.")
