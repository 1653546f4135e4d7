"""Writes Fashion-MNIST as a class/image folder, for `daerm longtail`."""

import argparse
from pathlib import Path

from common import FASHION_DIR, fashion_mnist
from PIL import Image

from domainbed_daerm.core.progress import progress


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--fashion_dir", type=Path, default=FASHION_DIR)
    args = parser.parse_args()
    images, labels = fashion_mnist(args.fashion_dir)
    for label in set(labels):
        (args.output_dir / str(label)).mkdir(parents=True, exist_ok=True)
    for number, label in enumerate(progress(labels, "Images")):
        Image.fromarray(images[number]).save(args.output_dir / str(label) / f"{number}.png")


if __name__ == "__main__":
    main()
