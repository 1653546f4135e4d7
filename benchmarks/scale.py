"""What it takes `daerm train` to start on a huge manifest: time, memory and processes. Linux only."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from common import hardware
from PIL import Image

from domainbed_daerm.data.text import write_csv
from domainbed_daerm.report.tables import Table, render

_FILES = 1000
_CLASSES = 1261
_SIZES = ((120_000, 6), (120_000, 62), (1_200_000, 62))  # rows and domains


def make_manifest(folder: Path, rows: int, domains: int) -> Path:
    """Every row has a path of its own, but the folders are links to one, so the disk holds few images."""
    rng = np.random.default_rng(0)
    (folder / "images").mkdir()
    for number in range(_FILES):
        Image.fromarray(rng.integers(256, size=(28, 28, 3), dtype=np.uint8)).save(folder / f"images/{number:032x}.jpg")
    for number in range(rows // _FILES):
        (folder / str(number)).symlink_to("images")
    cells = []
    for row, pair in enumerate(rng.integers(_CLASSES, size=(rows, 2)).tolist()):
        link, file = divmod(row, _FILES)
        labels = pair if row % 4 == 0 else pair[:1]
        cells.append((f"{link}/{file:032x}.jpg", "|".join(map(str, labels)), f"d{row % domains:02d}"))
    write_csv(folder / "manifest.csv", ["path", "labels", "domain"], cells)
    return folder / "manifest.csv"


def usage(session: int) -> tuple[float, int]:
    """The gigabytes that the session's processes hold, shared pages counted once, and their number."""
    sizes = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if os.getsid(int(process.name)) == session:
                sizes.append(int((process / "smaps_rollup").read_text().split("Pss:")[1].split()[0]))
    return sum(sizes) * 1024 / 1e9, len(sizes)


def start(manifest: Path) -> list[str]:
    """Runs until the first step's checkpoint appears."""
    run = manifest.with_name("run")
    hparams = json.dumps({"proto_batch_size": 8})
    flags = ["--test_envs", "0", "--workers", "2", "--save_every", "0", "--hparams", hparams, "--output_dir", run]
    began = time.monotonic()
    samples = []
    command = [sys.executable, "-m", "domainbed_daerm", "train", manifest, *flags]
    with subprocess.Popen(command, start_new_session=True) as job:
        try:
            while not (run / ".unfinished/checkpoint.safetensors").exists():
                if job.poll() is not None:
                    sys.exit("The run ended before its first step.")
                time.sleep(0.1)
                samples.append(usage(job.pid))
            seconds = time.monotonic() - began
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
    memory, processes = map(max, zip(*samples))
    return [f"{seconds:.1f} s", f"{memory:.2f} GB", str(processes)]


def main() -> None:
    """Print the table."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for count, domains in _SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append([f"{count:,}", domains, *start(make_manifest(Path(scratch), count, domains))])
    header = ["Rows", "Domains", "To the first step", "Peak memory", "Processes"]
    print(render([Table(hardware(), header, rows)], "markdown"))


if __name__ == "__main__":
    main()
