"""Write a manifest for the Geo-YFCC images that you have, and report the coverage of each country."""

import argparse

from ..core.errors import DaermError
from .common import add_output, check_output, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `daerm geoyfcc`."""
    parser.add_argument("archive", type=path, metavar="GeoYFCC.tar.gz", help="the authors' release")
    parser.add_argument("--images", type=path, required=True, metavar="DIR", help="where you stored the images")
    parser.add_argument(
        "--pattern",
        default="{hash1}/{hash2}/{hash}.jpg",
        help="an image's path under DIR, from {photo_id}, {hash}, {hash1} and {hash2} (its first and next three "
        "characters), {row_id}, {country} and {country_id} (default: %(default)s)",
    )
    parser.add_argument(
        "--trust_pickle", action="store_true", help="open a file with another checksum; it can run code"
    )
    parser.add_argument("--paper", action="store_true", help="one row for each label of an image, as in the paper")
    add_output(parser, "FILE.csv")


def run(args: argparse.Namespace) -> None:
    """Look for the image of each row of the release, and write the manifest of those that are there."""
    check_output(args, ".csv", ".tsv")

    from ..data import large_scale
    from ..data.text import write_csv

    large_scale.check_pattern(args.pattern)
    if not args.images.is_dir():
        raise DaermError(f"There is no folder {args.images}. Give the one that holds the images.")
    release = large_scale.read_release(args.archive, args.trust_pickle)
    rows = large_scale.locate_images(release, args.images.resolve(), args.pattern)
    for name, country in rows.groupby("domain"):
        is_found = country["found"]
        print(f"{name:<30} {is_found.sum():>6} of {len(country):>6}  {is_found.mean():6.1%}")

    found = rows[rows["found"]].drop(columns="found")
    empty = sorted(set(rows["domain"]) - set(found["domain"]))
    if empty:
        example = rows[rows["domain"] == empty[0]]["path"].iloc[0]
        raise DaermError(
            f"No image was found for {len(empty)} countries, which would shift the others' indices. "
            f"Looked for files like {example}. Check --images and --pattern."
        )

    written = large_scale.single_labels(found) if args.paper else found
    write_csv(args.output, list(written.columns), written.itertuples(index=False))
    print(f"Wrote {len(found)} of {len(rows)} images ({len(found) / len(rows):.1%}) to {args.output}.")
    print(f"It has {len(written)} rows.")
