"""The container of models, cache entries and checkpoints: safetensors with a kind, a version and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..core.errors import DaermError
from .atomic import write_bytes

VERSIONS = {"model": 2, "pretraining": 1, "checkpoint": 2, "features": 1}


def write_tensors(path: Path, kind: str, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    # Copies, because safetensors takes neither shared memory nor the channels-last layout.
    plain = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    text = json.dumps(metadata, sort_keys=True)
    header = {"kind": f"daerm {kind}", "version": str(VERSIONS[kind]), "about": text, "sha256": _checksum(plain, text)}
    write_bytes(path, safetensors.torch.save(plain, header))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(str(path), "pt") as file:
            header = file.metadata() or {}
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except Exception as error:  # safetensors and torch each have their own for a damaged file
        raise DaermError(f"Cannot read {path} ({error}). Restore it from a copy, or make it again.") from error
    if header.get("kind") != f"daerm {kind}":
        raise DaermError(f"{path} is not a {kind} file of domainbed-daerm. Give one that it wrote.")
    if header.get("version") not in [str(n + 1) for n in range(VERSIONS[kind])]:
        raise DaermError(f"{path} has a format version from a later release. Upgrade domainbed-daerm.")
    if header.get("sha256") != _checksum(tensors, header.get("about", "")):
        raise DaermError(f"{path} is damaged: its checksum does not match. Restore it from a copy, or make it again.")
    return tensors, json.loads(header["about"])


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _checksum(tensors: dict[str, Tensor], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
