"""What `fast` saves in a PACS job with ResNet-50, part by part, against DomainBed's own ERM. Use a quiet machine.

A whole job is estimated from timed steps and evaluations. On a GPU this takes under 5 minutes.
"""

import argparse
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from common import hardware, use_domainbed
from PIL import Image
from safetensors.torch import save_file

from domainbed_daerm.networks.fast.forward import PATIENCE
from domainbed_daerm.report.rendering import render
from domainbed_daerm.report.tables import Table

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, EVALUATIONS, IMAGES = 5001, 18, 9991  # of a PACS job
# The algorithm, whether its data and its backbone are fast, `bf16`, and whether graphs are on.
PARTS = {
    "stock ERM": ("ERM", False, False, False, False),
    "with the store and augmentation on the device": ("ERM", True, False, False, False),
    "and channels-last, with frozen norms folded": ("ERM", True, True, False, False),
    "and graphs: `fast` in float32": ("ERM", True, True, False, True),
    "`fast` without graphs": ("ERM", True, True, True, False),
    "`fast`": ("ERM", True, True, None, True),
    "DAERM with `fast`, on a warm cache": ("DAERM", True, True, None, True),
}


def made_up_pacs(root: Path, count: int) -> Path:
    """Smooth pictures of PACS's size, since noise decodes more slowly than photographs do."""
    rng = np.random.default_rng(0)
    for domain, label, number in np.ndindex(4, 2, count // 8):
        path = root / "PACS" / str(domain) / str(label) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).resize((227, 227)).save(path)
    return root


def seconds(work: Callable[[], Any], repeats: int, warm: int) -> float:
    for count in (warm, repeats):
        began = time.perf_counter()
        for _ in range(count):
            work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


def timed_job(data: Path, given: dict[str, Any], part: tuple[Any, ...]) -> tuple[float, float]:
    """Seconds for a step, and for an evaluation of as many images as PACS has, through DomainBed's own calls."""
    from domainbed import algorithms, datasets, hparams_registry
    from domainbed.lib import fast_data_loader, misc

    name, fast_data, fast_backbone, bf16, graphs = part
    os.environ["DAERM_GRAPHS"] = str(int(graphs))
    hparams = hparams_registry.default_hparams(name, "PACS") | given | {"bf16": bf16}
    dataset = datasets.PACS(str(data), [0], hparams | {"fast": fast_data})
    splits = [misc.split_dataset(env, len(env) // 5)[1] for env in dataset]
    size, workers = hparams["batch_size"], dataset.N_WORKERS
    batches = zip(*(fast_data_loader.InfiniteDataLoader(split, None, size, workers) for split in splits[1:]))
    algorithm = algorithms.get_algorithm_class(name)(dataset.input_shape, 7, 3, hparams | {"fast": fast_backbone})
    algorithm.to(DEVICE)

    def step() -> None:
        algorithm.update([(x.to(DEVICE), y.to(DEVICE)) for x, y in next(batches)])

    # More steps than the loaders' workers can have prepared in advance.
    per_step = seconds(step, *((60, PATIENCE + 8) if DEVICE == "cuda" else (2, 1)))
    loaders = [fast_data_loader.FastDataLoader(split, 64, workers) for split in splits]

    def evaluate() -> None:
        for loader in loaders:
            misc.accuracy(algorithm, loader, None, DEVICE)

    # Several passes, since the workers decode more than one of these small splits ahead.
    return per_step, seconds(evaluate, *((6, 2) if DEVICE == "cuda" else (1, 0))) * IMAGES / sum(map(len, splits))


def host_work(data: Path) -> list[list[str]]:
    """One process's time and bytes for each training image, from the file or the warm store up to the upload."""
    from domainbed import datasets

    from domainbed_daerm.core.devices import upload

    folder = datasets.PACS(str(data), [0], {"data_augmentation": True, "fast": True})[1]
    inputs, rng, cpu = folder.daerm_stored.domain.inputs, np.random.default_rng(0), torch.device("cpu")
    inputs.store.held = None
    ways = {
        "stock": lambda rows: {"x": torch.stack([folder[row][0] for row in rows])},
        "fast": lambda rows: upload(inputs.pack(rows, rng.integers(2**31, size=32)), cpu),
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    inputs.load(np.arange(len(inputs)))
    times = [seconds(lambda way=way: way(rng.integers(len(inputs), size=32)), 20, 2) / 32 for way in ways.values()]
    sizes = [
        sum(part.numel() * part.element_size() for part in way(np.arange(32) % 8).values()) / 32
        for way in ways.values()
    ]
    torch.set_num_threads(threads)
    return [
        ["time", *(f"{1000 * t:.3f} ms" for t in times), f"{times[0] / times[1]:.0f}x less"],
        ["bytes", *(f"{size:.0f}" for size in sizes), f"{sizes[0] / sizes[1]:.2f}x fewer"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, help="the folder that holds PACS; default: made-up JPEGs")
    parser.add_argument("--freeze_bn", action="store_true", help="as in the paper; DomainBed leaves it off")
    args = parser.parse_args()
    use_domainbed()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("error", "`fast` goes on without")  # or an eager run would be timed as a graph
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False  # as DomainBed sets them
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DAERM_HOME"] = scratch
        data = args.data_dir or made_up_pacs(Path(scratch), 3200 if DEVICE == "cuda" else 80)
        save_file(timm.create_model("resnet50").state_dict(), weights := f"{scratch}/weights.safetensors")
        given = {"backbone": "resnet50", "backbone_weights": weights, "freeze_bn": args.freeze_bn, "proto_steps": 0}
        given |= {} if DEVICE == "cuda" else {"batch_size": 8}
        host, rows = host_work(data), []
        for label, part in PARTS.items():
            if DEVICE == "cuda" or label == "stock ERM" or part[3] is None:
                step, evaluation = timed_job(data, given, part)
                rows.append((label, step, evaluation, STEPS * step + EVALUATIONS * evaluation))
                print(f"{label}: {1000 * step:.1f} ms a step", file=sys.stderr, flush=True)
    cells = [
        [n, f"{1000 * s:.1f} ms", f"{e:.1f} s", f"{job:.0f} s", f"{rows[0][3] / job:.2f}x"] for n, s, e, job in rows
    ]
    tables = [Table("The host's work per training image", ["", "Stock", "fast", "Ratio"], host)]
    tables.append(Table("A PACS job, without start-up", ["", "Step", "Evaluation", "Job", "Speed"], cells))
    print(f"{hardware()}\n\n{render(tables, 'markdown')}\nTargets on a GPU: 4x for ERM, and 3.8x for DAERM.")


if __name__ == "__main__":
    main()
