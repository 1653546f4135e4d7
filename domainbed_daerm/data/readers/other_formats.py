"""Files that people give as DATA, and that must first be put into another form."""

import os
from pathlib import Path

from ...core.errors import DaermError

AS_NPZ = (
    "Save the rows of all sites in one .npz, with a label and a site for each row: "
    "numpy.savez('data.npz', x=inputs, y=labels, domain=sites)"
)
_OTHER_ARRAYS = (".h5", ".hdf5", ".nc", ".pt", ".pth", ".pkl", ".pickle", ".safetensors")
ARRAY_SUFFIXES = (".npy", ".npz", ".mat", *_OTHER_ARRAYS)
_PARQUET = (".parquet", ".pq")

_ADVICE = {
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): (
        "is an archive. Unpack it first, and give the folder."
    ),
    (".xlsx", ".xls", ".ods", ".numbers", ".feather", ".sav", ".dta", ".sas7bdat", ".rds"): (
        "is not text. Save it as CSV."
    ),
    (".npy",): f"holds a single array. {AS_NPZ}",
    (".npz",): f"is one of several files, and arrays must be in one. {AS_NPZ}",
    (".mat",): f"is a MATLAB file, which scipy.io.loadmat reads. {AS_NPZ}",
    _OTHER_ARRAYS: f"is not read as data. {AS_NPZ}",
}


def is_parquet(path: Path) -> bool:
    """Whether it is a file that is named as a parquet table, or a folder of them as pandas and Spark write it."""
    if not path.is_dir():
        return path.suffix.lower() in _PARQUET
    for _, subfolders, files in os.walk(path):
        if any("=" not in name for name in subfolders if not name.startswith((".", "_"))):  # as in `site=north`
            return False
        data_files = [name for name in files if not name.startswith((".", "_"))]
        if data_files:
            return all(name.lower().endswith(_PARQUET) for name in data_files)
    return False


def refuse_other_format(path: Path) -> None:
    """If the file's name shows that it is no manifest, list or table, stop with advice on how to convert it."""
    for suffixes, advice in _ADVICE.items():
        if path.suffix.lower() in suffixes:
            raise DaermError(f"{path} {advice}")
