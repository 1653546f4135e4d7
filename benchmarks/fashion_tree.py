"""Writes the training images of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as a class/image folder."""

import argparse
import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from domainbed_daerm.core.progress import progress

FASHION_DIR = Path("/usr/share/datasets/fashion-mnist")  # where Debian's dataset-fashion-mnist puts it
COUNT = 40_000  # The other 20,000 were used to choose defaults, so they stay out.


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    """The bytes of a gzipped idx file that follow its header."""
    try:
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
    except OSError as error:
        sys.exit(f"{error}. Give the folder with Fashion-MNIST's gzipped idx files in --fashion_dir.")


def main() -> None:
    """Write the folder."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--fashion_dir", type=Path, default=FASHION_DIR)
    args = parser.parse_args()

    images = read_idx(args.fashion_dir / "train-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, 28, 28)
    labels = read_idx(args.fashion_dir / "train-labels-idx1-ubyte.gz", header_bytes=8)[:COUNT]
    for label in set(labels):
        (args.output_dir / str(label)).mkdir(parents=True, exist_ok=True)
    for number, label in enumerate(progress(labels, "Images")):
        Image.fromarray(images[number]).save(args.output_dir / str(label) / f"{number}.png")


if __name__ == "__main__":
    main()
