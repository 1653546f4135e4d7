"""Arguments that several commands share."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import DaermError, few, warn
from ..settings.job import METRICS

if TYPE_CHECKING:
    from ..data.dataset import Domain
    from ..data.sites import Unlabelled
    from ..model import Model

DATA_HELP = "a folder of images, a manifest, '*.txt' lists, a CSV, TSV or parquet table, an .npz, or a dataset's name"


def positive(text: str) -> int:
    """An argument type: a whole number, 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def natural(text: str) -> int:
    """An argument type: a whole number, 0 or more."""
    return 0 if text == "0" else positive(text)


def path(text: str) -> Path:
    """An argument type: a path, in which ~ is the home folder."""
    return Path(text).expanduser()


def absolute_path(text: str) -> str:
    """An argument type: a path that is stored, and must lead to the same place from any folder."""
    return str(path(text).absolute())


def add_root(parser: argparse.ArgumentParser) -> None:
    """Add --root."""
    parser.add_argument(
        "--root",
        type=absolute_path,
        metavar="DIR",
        help="the folder from which the paths in a manifest or list start, if that is not the file's own",
    )


def add_splits(parser: argparse.ArgumentParser, effect: str = "") -> None:
    """Add --splits. Its help ends with `effect`."""
    parser.add_argument(
        "--splits", metavar="PAIRS", help=f"what the codes for splits mean, like 0=train,1=val,2=test{effect}"
    )


def add_cells(parser: argparse.ArgumentParser) -> None:
    """Add --drop and --na_values."""
    parser.add_argument("--drop", metavar="COLUMNS", help="columns of a table that are no features, like id,date")
    parser.add_argument("--na_values", metavar="VALUES", help="what else means missing, like -999,unknown,chol=0")


def add_skip_unreadable(parser: argparse.ArgumentParser) -> None:
    """Add --skip_unreadable."""
    parser.add_argument("--skip_unreadable", action="store_true", help="name unreadable images and go on without them")


def add_allow_suspect(parser: argparse.ArgumentParser) -> None:
    """Add --allow_suspect."""
    parser.add_argument("--allow_suspect", action="store_true", help="warn, and go on, where the data looks wrong")


def add_reading(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how to read labelled DATA."""
    add = parser.add_argument
    add(
        "--layout",
        metavar="LEVELS",
        help="the folder levels, like domain/split/class; * skips one (default: worked out)",
    )
    add("--columns", metavar="PAIRS", help="other column names, like label=y,domain=location,subject=patient")
    add_cells(parser)
    add("--encoding", metavar="NAME", help="of a text file that is not Unicode, like cp1251")
    add_splits(parser)
    add_root(parser)
    add("--skip_small_domains", action="store_true", help="leave out domains with too few inputs to split")
    add_skip_unreadable(parser)
    add_allow_suspect(parser)


def add_model(parser: argparse.ArgumentParser) -> None:
    """Add the argument RUN, a trained model."""
    parser.add_argument("model", type=path, metavar="RUN", help="a run folder, model.safetensors or model.pkl")


def add_class_mix(parser: argparse.ArgumentParser) -> None:
    """Add the flag that overrides a model's setting `class_mix`."""
    parser.add_argument(
        "--class_mix",
        choices=("support", "training"),
        help="whose class mix the inputs to classify have (default: their own in predict, and training in export)",
    )


def add_labelled(parser: argparse.ArgumentParser) -> None:
    """Add --labelled."""
    parser.add_argument(
        "--labelled",
        type=path,
        metavar="FILE",
        help="some inputs of the site with their labels: a table, manifest, .npz, or folder of classes",
    )


def open_labels_for(model: "Model", inputs: "Unlabelled", args: argparse.Namespace) -> "dict[str | None, Domain]":
    """Read and check what --labelled names, for each site of `inputs` that it has."""
    if args.labelled is None:
        return {}

    from ..data.few_labels import open_few_labels
    from ..data.sites import checking_for_scoring
    from ..settings.reading import Reading

    # A folder's --layout names the sites' level, and the classes are the level below it.
    layout = f"{args.layout}/class" if args.layout and "class" not in args.layout else args.layout
    reading = Reading.among(vars(args) | {"layout": layout if args.labelled.is_dir() else None})
    checking = checking_for_scoring(args.skip_unreadable, model.intake.columns)
    checking = dataclasses.replace(checking, skips_unlabelled=True)
    settings = model.trained.settings
    by_site = open_few_labels(args.labelled, inputs.by_site().keys(), model.classes, settings, reading, checking)
    for labelled in by_site.values():
        model.intake.check_arrays(labelled.inputs, None, reading)
    return by_site


def add_unlabelled(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how to read inputs that need have no labels."""
    add = parser.add_argument
    add("--layout", metavar="LEVELS", help="the folder level that names the sites, like domain (default: one site)")
    add("--columns", metavar="PAIRS", help="other column names, like path=filename,domain=location")
    add_cells(parser)
    add("--encoding", metavar="NAME", help="of a text file that is not Unicode, like cp1251")
    add_splits(parser, "; here the rows of every split are used")
    add_root(parser)
    add_skip_unreadable(parser)
    add_allow_suspect(parser)


def open_for(
    model: "Model", source: Path, args: argparse.Namespace, adapts: bool = True, keep: Sequence[str] = ()
) -> "Unlabelled":
    """Read and check unlabelled inputs for a model.

    Parameters
    ----------
    model, source
        The model, and the folder, manifest or arrays to read.
    args
        Holds the flags of `add_unlabelled`.
    adapts
        Whether the model will be adapted to these inputs, and will not just classify them.
    keep
        The columns that are to be carried into the output.
    """
    from ..data.sites import open_unlabelled
    from ..data.summary import column_lines
    from ..settings.reading import Reading

    # This --layout names only the sites' level, so it is not the layout of a Reading.
    reading = Reading.among(vars(args) | {"layout": None})
    settings = model.trained.settings
    columns = model.intake.columns
    found = open_unlabelled(
        source, reading, args.layout, settings, model.input_shape, args.skip_unreadable, columns, keep
    )
    sites = set() if found.sites is None else set(found.sites.tolist())
    of_sites = f" of {len(sites)} sites" if sites else ""
    print(f"Read {len(found.names)} inputs{of_sites} from {source}.")
    if columns and found.is_table:
        print("\n".join(column_lines(columns, [found.inputs])))

    model.intake.check_arrays(found.inputs, found.made_by, reading)
    if args.layout and len(sites) > 1 and sites <= set(model.classes):
        reading.suspect(f"The sites {few(sites)} are the model's classes, and adapting to each leaks the labels.")
    if adapts and source.is_dir() and not args.layout and not found.is_table:
        _warn_of_pooled_folders(source, found.names, model.classes)
    return found


def _warn_of_pooled_folders(source: Path, images: list[str], classes: list[str]) -> None:
    folders: set[str] = set()
    for image in images:
        folders.update(Path(image).parent.relative_to(source).parts)
    others = folders - set(classes)
    if len(others) > 1:
        warn(f"{source} holds the folders {few(others)}, and all get one prototype. If they are sites, see --layout.")


def refuse_run_file(path: Path | None) -> None:
    """A report or plot may replace an earlier one, but never what a run has left."""
    if path is None:
        return
    if path.name in ("done", "out.txt", "err.txt") or path.suffix in (".jsonl", ".pkl", ".safetensors", ".npz"):
        raise DaermError(f"{path} is named like a run's records, model or data. Write to another file.")


def add_metric(parser: argparse.ArgumentParser, meaning: str, **options: Any) -> None:
    """Add --metric, with `meaning` as its help. `options` are argparse's."""
    parser.add_argument("--metric", choices=list(METRICS), help=meaning, **options)


def add_device(parser: argparse.ArgumentParser) -> None:
    """Add --device."""
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")


def add_output(parser: argparse.ArgumentParser, example: str) -> None:
    """Add --output, which the help shows as `example`, and --overwrite."""
    parser.add_argument("--output", type=path, required=True, metavar=example)
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")


def check_output(args: argparse.Namespace, *suffixes: str) -> None:
    """Refuse an --output that has none of the `suffixes`, or is in the way. Call this before the work."""
    if args.output.suffix.lower() not in suffixes or args.output.is_dir():
        raise DaermError(f"--output must name a {' or '.join(suffixes)} file, not {args.output}.")
    if args.output.exists() and not args.overwrite:
        raise DaermError(f"{args.output} exists. Choose another --output, or pass --overwrite.")
    args.output.parent.mkdir(parents=True, exist_ok=True)
