"""Reads torch's pickle files without running code from them."""

import argparse
import collections
import pickle
import types
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from .errors import DaermError

# DomainBed's hyperparameter draws are NumPy scalars. NumPy 1 and 2 give their constructor different names.
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_SCALAR_NAMES = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
_SCALAR_TYPES = ("bool", "int32", "int64", "float32", "float64", "str")
_ZIP_SIGNATURE = b"PK\x03\x04"


def read_torch_file(path: str | Path) -> Any:
    """Load tensors, plain containers and NumPy scalars onto the CPU. Anything else is refused."""
    try:
        _check_checksums(path)
        if _has_named_allow_list():
            return _load_with_torchs_allow_list(path)
        return _load_with_our_allow_list(path)
    except OSError as error:
        raise DaermError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DaermError(
            f"{path} is damaged, or holds objects other than tensors and plain values, which are never loaded "
            f"({type(error).__name__}). Use an intact file that holds only those."
        ) from error


def _check_checksums(path: str | Path) -> None:
    """torch writes a CRC for each tensor but does not check it, so damaged weights would load."""
    with open(path, "rb") as file:
        if file.read(4) != _ZIP_SIGNATURE:
            return  # the format from before torch 1.6 has none
        with zipfile.ZipFile(file) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())  # torch can be told to leave them out
            if has_checksums and archive.testzip() is not None:
                raise zipfile.BadZipFile


def _has_named_allow_list() -> bool:
    """Whether `safe_globals` takes names. That came with torch 2.6, which also closed the holes in `weights_only`."""
    return hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint")


def _load_with_torchs_allow_list(path: str | Path) -> Any:
    allowed: list[Any] = [argparse.Namespace, np.dtype]
    allowed += [type(np.dtype(name)) for name in _SCALAR_TYPES]
    allowed += [(_NUMPY_SCALAR, name) for name in _SCALAR_NAMES]
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", weights_only=True)


class _RestrictedUnpickler(pickle.Unpickler):
    """A pickle can run only what `find_class` hands it, and this one hands out nothing but a few constructors."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
            "argparse.Namespace": argparse.Namespace,  # training scripts save their flags beside the weights
            "torch.Size": torch.Size,
            "numpy.dtype": np.dtype,
            "_codecs.encode": lambda text, _: text.encode("latin1"),  # how pickle protocol 2 stores bytes
            **dict.fromkeys(_SCALAR_NAMES, _NUMPY_SCALAR),
        }
        full_name = f"{module}.{name}"
        if full_name not in allowed:
            raise pickle.UnpicklingError(f"{full_name} is not allowed")
        return allowed[full_name]


def _load_with_our_allow_list(path: str | Path) -> Any:
    def load(file: IO[bytes], **options: Any) -> Any:
        return _RestrictedUnpickler(file, **options).load()

    # torch.load takes a stand-in for the pickle module, and uses just these three members of it.
    restricted_pickle = types.SimpleNamespace(__name__="restricted_pickle", Unpickler=_RestrictedUnpickler, load=load)
    return torch.load(path, map_location="cpu", pickle_module=restricted_pickle)
