"""Files that people give as DATA, and that must first be put into another form."""

from pathlib import Path

from ...core.errors import DaermError

_ADVICE = {
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): (
        "is an archive. Unpack it first, and give the folder."
    ),
    (".xlsx", ".xls", ".ods", ".parquet"): "is not text. Save it as CSV.",
    (".npy",): "holds a single array. Save x, y and domain together, with numpy.savez, in an .npz.",
}


def refuse_other_format(path: Path) -> None:
    """If the file's name shows that it is no manifest or list, stop with advice on how to convert it."""
    for suffixes, advice in _ADVICE.items():
        if path.suffix.lower() in suffixes:
            raise DaermError(f"{path} {advice}")
