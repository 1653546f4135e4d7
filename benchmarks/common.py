"""What the benchmarks share: the DomainBed checkout, its commands, and Fashion-MNIST."""

import gzip
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from domainbed_daerm.core.processes import usable_cores
from domainbed_daerm.data.builders.digits import rotated
from domainbed_daerm.data.builders.longtail import LongTail
from domainbed_daerm.data.preprocessing import Preprocessing
from domainbed_daerm.data.readers.arrays import write_arrays
from domainbed_daerm.plugin.checkout import find_checkout
from domainbed_daerm.settings.declared import Settings

FASHION_DIR = Path("/usr/share/datasets/fashion-mnist")  # where Debian's dataset-fashion-mnist puts it


def use_domainbed() -> None:
    """Make the checkout importable, here and in the jobs that this Python will run."""
    checkout = find_checkout()
    if checkout is None:
        sys.exit("No DomainBed checkout was found. Set DOMAINBED_DIR.")
    sys.path.insert(0, str(checkout))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def command(module: str, *words: str, **flags: Any) -> list[str]:
    """True gives a bare flag, a list several values, and a dict JSON."""
    parts = ["python", "-m", module, *words]
    for name, value in flags.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        parts += [f"--{name}", *(json.dumps(v) if isinstance(v, dict) else str(v) for v in values)]
    return parts


def fashion_mnist(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The first 40,000 training images and labels of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).

    The other 20,000 were used to choose defaults, so they stay out of every benchmark.
    """
    try:
        images, labels = (
            np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
            for name, header in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8))
        )
    except OSError as error:
        sys.exit(f"{error}. Give the folder with Fashion-MNIST's gzipped idx files.")
    return images.reshape(-1, 28, 28)[:40_000].copy(), labels[:40_000].astype(np.int64)


def write_fashion(name: str, source: Path, folder: Path) -> Path:
    """As 14x14 vectors: `fashion` in 12 angles, or `longtail` in 36 long-tailed domains."""
    path = folder / f"{name}.npz"
    if not path.exists():
        images, labels = fashion_mnist(source)
        if name == "fashion":
            made = rotated(images[:18_000], labels[:18_000], Settings())
            x = torch.cat([domain.inputs.read(np.arange(len(domain))) for domain in made.domains])
            write_arrays(path, x.numpy(), made, made.preprocessing)
        else:
            domains = LongTail(36, head_classes=2, head_images=200, tail_images=12).deal([str(y) for y in labels])
            rows, numbers = np.concatenate(domains), np.repeat(np.arange(36), [len(d) for d in domains])
            np.savez(path, x=as_vectors(images[rows]), y=labels[rows], domain=numbers)
    return path


def as_vectors(images: np.ndarray) -> np.ndarray:
    return Preprocessing((1, 28, 28), pooled=True).finish(torch.from_numpy(images)[:, None] / 255).numpy()


def hardware() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    return f"{usable_cores()} {platform.machine()} cores, {gpu}, {versions}"
