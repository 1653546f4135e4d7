"""What `fast` saves in a PACS job with ResNet-50, against DomainBed's own ERM. Use a quiet machine.

Each row runs the start of a job through DomainBed's own calls, on splits of PACS's sizes. The whole job is estimated
from that. On a GPU this takes a few minutes.
"""

import argparse
import io
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from common import hardware, use_domainbed
from PIL import Image
from safetensors.torch import save_file

from domainbed_daerm.report.rendering import render
from domainbed_daerm.report.tables import Table

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PACS_SIZES = (2048, 2344, 1670, 3929)
PACS_CLASSES = 7
JOB_STEPS = 5001
JOB_EVALUATIONS = 18
PROFILED_STEPS = 8


@dataclass(frozen=True)
class Row:
    """One way to run the job."""

    label: str
    algorithm: str = "ERM"
    fast_data: bool = True
    fast_backbone: bool = True
    bf16: bool | None = None
    graphs: bool = True


ROWS = {
    "stock": Row("stock ERM", fast_data=False, fast_backbone=False, graphs=False),
    "store": Row("ERM with the store and augmentation on the device", fast_backbone=False, graphs=False),
    "eager": Row("ERM with `fast`, without graphs", graphs=False),
    "float32": Row("ERM with `fast` in float32", bf16=False),
    "ERM": Row("ERM with `fast`"),
    "DAERM": Row("DAERM with `fast`, without its pretraining", "DAERM"),
    "DAMatch": Row("DAMatch with `fast`", "DAMatch"),
}


class Job:
    """The loaders and the algorithm that DomainBed's `train` would make, with the first domain held out."""

    def __init__(self, row: Row, data: Path, given: dict[str, Any]) -> None:
        from domainbed import algorithms, datasets, hparams_registry
        from domainbed.lib import misc
        from domainbed.lib.fast_data_loader import FastDataLoader, InfiniteDataLoader

        self.row = row
        hparams = hparams_registry.default_hparams(row.algorithm, "PACS") | given | {"bf16": row.bf16}
        dataset = datasets.PACS(str(data), [0], hparams | {"fast": row.fast_data})
        out_splits, in_splits = zip(*(misc.split_dataset(domain, len(domain) // 5) for domain in dataset))
        workers = dataset.N_WORKERS
        training = [InfiniteDataLoader(split, None, hparams["batch_size"], workers) for split in in_splits[1:]]
        self.minibatches = zip(*training)
        self.loaders = [FastDataLoader(split, 64, workers) for split in (*in_splits, *out_splits)]
        self.images = sum(map(len, dataset))
        kind = algorithms.get_algorithm_class(row.algorithm)
        self.algorithm = kind(dataset.input_shape, PACS_CLASSES, len(training), hparams | {"fast": row.fast_backbone})
        self.algorithm.to(DEVICE)

    def step(self) -> None:
        """One training step."""
        os.environ["DAERM_GRAPHS"] = "1" if self.row.graphs else "0"
        self.algorithm.update([(x.to(DEVICE), y.to(DEVICE)) for x, y in next(self.minibatches)])

    def evaluate(self) -> None:
        """Score all eight splits, as at a checkpoint."""
        from domainbed.lib import misc

        for loader in self.loaders:
            misc.accuracy(self.algorithm, loader, None, DEVICE)
        self.algorithm.state_dict()


@dataclass(frozen=True)
class Times:
    """In seconds."""

    step: float
    evaluation: float
    job: float


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The time for all the repeats, until the device has finished them."""
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def timed(job: Job, steps: int) -> Times:
    """The first steps and the first evaluation, which capture the graphs, count once in the job's time."""
    first_steps = steps // 2  # also uses up the batches that the loaders' workers have made in advance
    start = seconds(job.step, first_steps) + seconds(job.evaluate)
    start += seconds(job.step, first_steps)
    step = seconds(job.step, steps) / steps
    evaluation = seconds(job.evaluate) * sum(PACS_SIZES) / job.images
    whole = start + (JOB_STEPS - 2 * first_steps) * step + (JOB_EVALUATIONS - 1) * evaluation
    return Times(step, evaluation, whole)


def host_work(job: Job) -> list[str]:
    """From CUDA's own trace: a step's launches outside the graphs, and the time from its wait to the next replay."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(job.step, PROFILED_STEPS)
    launches = 0
    gaps = []
    waited_until = None
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.name.startswith(("cudaLaunchKernel", "cuLaunchKernel", "cudaMemcpy", "cudaMemset")):
            launches += 1
        elif event.name in ("cudaStreamSynchronize", "cudaEventSynchronize"):
            waited_until = event.time_range.end
        elif event.name.startswith("cudaGraphLaunch") and waited_until is not None:
            gaps.append((event.time_range.start - waited_until) / 1000)
            waited_until = None
    gap = f"{statistics.mean(gaps):.1f} ms" if gaps else "not traced"
    return [job.row.label, f"{launches / PROFILED_STEPS:.0f}", gap]


def made_up_pacs(root: Path, share: float) -> Path:
    """A `share` of as many JPEGs as PACS has. They are smooth, since noise decodes more slowly than photographs do."""
    rng = np.random.default_rng(0)
    pictures = []
    for _ in range(50):
        picture = io.BytesIO()
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).resize((227, 227)).save(picture, "JPEG")
        pictures.append(picture.getvalue())
    for domain, size in enumerate(PACS_SIZES):
        for number in range(round(share * size)):
            path = root / "PACS" / str(domain) / str(number % PACS_CLASSES) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pictures[rng.integers(len(pictures))])
    return root


def parse_arguments() -> argparse.Namespace:
    """The command line. A CPU gets far less work by default."""
    on_gpu = DEVICE == "cuda"
    usual_rows = list(ROWS) if on_gpu else ["stock", "ERM", "DAMatch"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, help="the folder that holds PACS; default: made-up JPEGs")
    parser.add_argument("--freeze_bn", action="store_true", help="as in the paper; DomainBed leaves it off")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=usual_rows, help="ratios are to the first")
    parser.add_argument("--backbone", default="resnet50", help="a timm model, which gets random weights")
    parser.add_argument("--batch_size", type=int, default=32 if on_gpu else 8)
    parser.add_argument("--steps", type=int, default=48 if on_gpu else 2, help="how many are timed")
    parser.add_argument("--share", type=float, default=1 if on_gpu else 0.01, help="of PACS's images to make up")
    return parser.parse_args()


def main() -> None:
    """Print the tables."""
    args = parse_arguments()
    use_domainbed()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("error", "`fast` goes on without")  # or an eager run would be timed as a graph
    torch.backends.cudnn.deterministic = True  # as DomainBed sets them
    torch.backends.cudnn.benchmark = False

    can_trace = DEVICE == "cuda" and torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities()
    times: dict[str, Times] = {}
    to_trace = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DAERM_HOME"] = scratch
        data = args.data_dir or made_up_pacs(Path(scratch), args.share)
        weights = f"{scratch}/weights.safetensors"
        save_file(timm.create_model(args.backbone).state_dict(), weights)
        given = {
            "backbone": args.backbone,
            "backbone_weights": weights,
            "batch_size": args.batch_size,
            "freeze_bn": args.freeze_bn,
            "proto_steps": 0,
        }
        for name in args.rows:
            job = Job(ROWS[name], data, given)
            times[job.row.label] = timed(job, args.steps)
            print(f"{job.row.label}: {times[job.row.label]}", file=sys.stderr, flush=True)
            if can_trace and name in ("ERM", "DAMatch"):
                to_trace.append(job)
            del job  # which ends its loaders' workers
        traced = [host_work(job) for job in to_trace]  # last, since the tracer slows every later launch

    first = next(iter(times.values()))
    cells = [
        [
            label,
            f"{1000 * own.step:.1f} ms",
            f"{own.evaluation:.1f} s",
            f"{own.job:.0f} s",
            f"{first.job / own.job:.2f}x",
        ]
        for label, own in times.items()
    ]
    tables = [Table("A PACS job, without start-up", ["", "Step", "Evaluation", "Job", "Speed"], cells)]
    if traced:
        tables.append(Table("The host's work in a step", ["", "Launches", "From the wait to the next replay"], traced))
    print(f"{hardware()}\n\n{render(tables, 'markdown')}")
    print("Targets on a GPU: 4x; under 2 ms to the next replay; at most 100 more launches for DAMatch than for ERM.")


if __name__ == "__main__":
    main()
