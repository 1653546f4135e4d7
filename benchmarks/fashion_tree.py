"""Writes Fashion-MNIST as a class/image folder, for `daerm longtail`, or as vectors, for ablations.py."""

import argparse
from pathlib import Path

import numpy as np
from common import FASHION_DIR, as_vectors, fashion_mnist
from PIL import Image

from domainbed_daerm.core.progress import progress


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path, help="a folder, or an .npz")
    parser.add_argument("--poses", type=int, choices=(1, 2, 4, 8), default=1, help="turn and mirror, for more classes")
    parser.add_argument("--fashion_dir", type=Path, default=FASHION_DIR)
    args = parser.parse_args()
    images, labels = fashion_mnist(args.fashion_dir)
    for pose in range(1, args.poses):  # each garment in each pose is a class of its own
        own = slice(pose, None, args.poses)
        images[own], labels[own] = (
            np.rot90(images[own, :, :: 1 if pose < 4 else -1].copy(), pose, (1, 2)),
            labels[own] + 10 * pose,
        )
    if args.output_dir.suffix == ".npz":
        np.savez(args.output_dir, x=as_vectors(images), y=labels)
        return
    for label in set(labels):
        (args.output_dir / str(label)).mkdir(parents=True, exist_ok=True)
    for number, label in enumerate(progress(labels, "Images")):
        Image.fromarray(images[number]).save(args.output_dir / str(label) / f"{number}.png")


if __name__ == "__main__":
    main()
