"""What `fast` saves in a PACS job with ResNet-50, against DomainBed's own ERM. Use a quiet machine.

Each row runs DomainBed's own train script for some steps and two evaluations, on splits of PACS's sizes. The whole job
is estimated from that. On a GPU this takes a few minutes.
"""

import argparse
import gc
import io
import multiprocessing
import os
import runpy
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import timm
import torch
from common import command, hardware, use_domainbed
from PIL import Image
from safetensors.torch import save_file
from torch import profiler
from torch.optim.optimizer import register_optimizer_step_post_hook

from domainbed_daerm.networks.graphs import PATIENCE
from domainbed_daerm.report.runs import read_run
from domainbed_daerm.report.tables import Table, render

ON_GPU = torch.cuda.is_available()
PACS_SIZES = (2048, 2344, 1670, 3929)
PACS_CLASSES = 7
JOB_STEPS = 5001
JOB_EVALUATIONS = 18
TRACED_STEPS = 16
STEPS_BEFORE_TRACE = PATIENCE + 8  # by then the graphs are captured


@dataclass(frozen=True)
class Row:
    """One way to run the job."""

    label: str
    algorithm: str = "ERM"
    fast: bool = True
    bf16: bool | None = None
    graphs: bool = True


ROWS = {
    "stock": Row("stock ERM", fast=False),
    "eager": Row("ERM with fast, without graphs", graphs=False),
    "float32": Row("ERM with fast in float32", bf16=False),
    "ERM": Row("ERM with fast"),
    "DAERM": Row("DAERM with fast, without its pretraining", "DAERM"),
    "plain-DAMatch": Row("DAMatch without fast", "DAMatch", fast=False),
    "DAMatch": Row("DAMatch with fast", "DAMatch"),
}


@dataclass(frozen=True)
class Job:
    """A job of DomainBed's on the PACS in `data`, with the first domain held out."""

    row: Row
    data: Path
    hparams: dict[str, Any]

    def run(self, steps: int, after_step: Callable[[], None], score: Callable[..., float]) -> list[dict[str, Any]]:
        """Its records, which are of the first and the last step. `score` takes the place of `misc.accuracy`."""
        os.environ["DAERM_GRAPHS"] = "1" if self.row.graphs else "0"
        with tempfile.TemporaryDirectory() as folder:
            _, _, *words = command(
                "domainbed.scripts.train",
                algorithm=self.row.algorithm,
                dataset="PACS",
                data_dir=self.data,
                steps=steps,
                checkpoint_freq=steps,
                hparams=self.hparams | {"fast": self.row.fast, "bf16": self.row.bf16},
                skip_model_save=True,
                output_dir=folder,
            )
            with (
                mock.patch("sys.argv", words),
                mock.patch("domainbed.lib.misc.accuracy", score),
                register_optimizer_step_post_hook(lambda *_: after_step()),
                redirect_stdout(io.StringIO()),
                redirect_stderr(sys.stderr),  # the script replaces both streams, and these put them back
            ):
                runpy.run_module(words[0], run_name="__main__", alter_sys=True)
            # Left to the garbage collector, each of the loaders' many workers is waited for, 5 s at a time.
            for worker in multiprocessing.active_children():
                worker.terminate()
            gc.collect()
            return read_run(Path(folder), [])


@dataclass(frozen=True)
class Times:
    """In seconds."""

    step: float
    evaluation: float
    job: float


def timed(job: Job, steps: int) -> Times:
    """The first steps and the first evaluation, which capture the graphs, count once in the job's time."""
    from domainbed.lib.misc import accuracy

    step_ends = []
    split_seconds = []

    def timed_accuracy(*arguments: Any) -> float:
        began = time.perf_counter()
        found = accuracy(*arguments)
        split_seconds.append(time.perf_counter() - began)
        return found

    first, last = job.run(steps, lambda: step_ends.append(time.perf_counter()), timed_accuracy)
    # Only the later steps count, since the loaders' workers get ahead while the first evaluation runs.
    counted = steps // 2
    step = (step_ends[-1] - step_ends[-1 - counted]) / counted
    images = len(list(job.data.glob("PACS/*/*/*")))
    evaluation = sum(split_seconds[len(split_seconds) // 2 :]) * sum(PACS_SIZES) / images
    measured = first["step_time"] + (steps - 1) * last["step_time"] + sum(split_seconds)
    return Times(step, evaluation, measured + (JOB_STEPS - steps) * step + (JOB_EVALUATIONS - 2) * evaluation)


def host_work(job: Job) -> list[str]:
    """From CUDA's own trace: a step's launches outside the graphs, and the time from its wait to the next replay."""
    schedule = profiler.schedule(wait=STEPS_BEFORE_TRACE - 1, warmup=1, active=TRACED_STEPS, repeat=1)
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA], schedule=schedule) as trace:
        job.run(STEPS_BEFORE_TRACE + TRACED_STEPS + 1, trace.step, score=lambda *_: 0.0)
    launches = 0
    gaps = []
    waited_until = None
    for event in sorted(trace.events(), key=lambda event: event.time_range.start):
        if event.name.startswith(("cudaLaunchKernel", "cuLaunchKernel", "cudaMemcpy", "cudaMemset")):
            launches += 1
        elif event.name in ("cudaStreamSynchronize", "cudaEventSynchronize"):
            waited_until = event.time_range.end
        elif event.name.startswith("cudaGraphLaunch") and waited_until is not None:
            gaps.append((event.time_range.start - waited_until) / 1000)
            waited_until = None
    gap = f"{statistics.mean(gaps):.1f} ms" if gaps else "not traced"
    return [job.row.label, f"{launches / TRACED_STEPS:.0f}", gap]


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
    usual_rows = list(ROWS) if ON_GPU else ["stock", "ERM", "DAMatch"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, help="the folder that holds PACS; default: made-up JPEGs")
    parser.add_argument("--freeze_bn", action="store_true", help="as in the paper; DomainBed leaves it off")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=usual_rows, help="ratios are to the first")
    parser.add_argument("--backbone", default="resnet50", help="a timm model, which gets random weights")
    parser.add_argument("--batch_size", type=int, default=32 if ON_GPU else 8)
    parser.add_argument("--steps", type=int, default=120 if ON_GPU else 4, help="the later half is timed")
    parser.add_argument("--share", type=float, default=1 if ON_GPU else 0.01, help="of PACS's images to make up")
    return parser.parse_args()


def main() -> None:
    """Print the tables."""
    args = parse_arguments()
    use_domainbed()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("error", "`fast` goes on without")  # or an eager run would be timed as a graph

    can_trace = ON_GPU and profiler.ProfilerActivity.CUDA in profiler.supported_activities()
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
