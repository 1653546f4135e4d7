"""The container of models, cache entries and checkpoints: safetensors with a kind, a version and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..core.errors import DaermError, refuse_later_version
from .files import write_bytes

# Today's version of each kind of file. Every version from 1 up to it can be read.
VERSIONS = {"model": 4, "pretraining": 1, "checkpoint": 4, "features": 1}


def write_tensors(path: Path, kind: str, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    """Write a file atomically, in today's version of its kind.

    Parameters
    ----------
    path
        The file.
    kind
        A key of `VERSIONS`.
    tensors
        By name, on any device.
    metadata
        Anything else that JSON can hold.
    """
    # safetensors takes neither tensors that share memory nor the channels-last layout, so it gets plain copies.
    copies = {}
    for name, tensor in tensors.items():
        copies[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    about = json.dumps(metadata, sort_keys=True)
    header = {
        "kind": f"daerm {kind}",
        "version": str(VERSIONS[kind]),
        "about": about,
        "sha256": _checksum(copies, about),
    }
    write_bytes(path, safetensors.torch.save(copies, header))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the metadata of a file of this `kind`. One that is damaged, or too new, is refused."""
    try:
        with safetensors.safe_open(str(path), "pt") as file:
            header = file.metadata() or {}
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except Exception as error:  # safetensors and torch each have their own exceptions for a damaged file
        raise DaermError(f"Cannot read {path} ({error}). Restore it from a copy, or make it again.") from error
    if header.get("kind") != f"daerm {kind}":
        raise DaermError(f"{path} is not a {kind} file of domainbed-daerm. Give one that it wrote.")
    version = header.get("version", "")
    if not version.isdecimal():
        raise DaermError(f"{path} is damaged: it has no format version. Restore it from a copy, or make it again.")
    refuse_later_version(int(version), VERSIONS[kind], path)
    if header.get("sha256") != _checksum(tensors, header.get("about", "")):
        raise DaermError(f"{path} is damaged: its checksum does not match. Restore it from a copy, or make it again.")
    return tensors, json.loads(header["about"])


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors with `prefix` before each name, so that several state dicts fit in one file."""
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The reverse of `prefixed`: the tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _checksum(tensors: dict[str, Tensor], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel() > 0:
            raw_bytes = tensor.reshape(-1).view(torch.uint8)
            digest.update(raw_bytes.numpy().data)
    return digest.hexdigest()
