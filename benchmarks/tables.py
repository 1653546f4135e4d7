"""What it takes `daerm train` to start on a large table, against pandas alone, and to refuse one. Linux only."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import hardware

from domainbed_daerm.report.rendering import render
from domainbed_daerm.report.tables import Table

_COLUMNS = 100
_BLOCK = 5000  # rows
_DOMAINS = 8


class Cost(NamedTuple):
    """The processor time and the peak memory of a process."""

    seconds: float
    gigabytes: float

    def above(self, other: "Cost") -> "Cost":
        return Cost(self.seconds - other.seconds, self.gigabytes - other.gigabytes)


def write_table(path: Path, rows: int, texts: int = 0) -> Path:
    """Numbers in units of their own, of which 1% are missing. With `texts`, the first column has that many words.

    Formatting is slow, so all columns but the first repeat a block of rows.
    """
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(_BLOCK, _COLUMNS - 1)) * np.geomspace(0.1, 1000, _COLUMNS - 1)
    cells = np.where(rng.random(numbers.shape) < 0.01, "", np.char.mod("%.5g", numbers))
    block = [",".join(row) for row in cells]
    first_cells = np.char.mod("word%d", rng.integers(texts, size=rows)) if texts else rng.normal(size=rows).round(7)
    labels = rng.integers(2, size=rows)
    with path.open("w") as file:
        file.write(",".join([*(f"f{place}" for place in range(_COLUMNS)), "label", "domain"]) + "\n")
        for row in range(rows):
            file.write(f"{first_cells[row]},{block[row % _BLOCK]},{labels[row]},site{row * _DOMAINS // rows}\n")
    return path


def cost_until(words: list[str], expected: str) -> Cost:
    """Run Python with these arguments until it prints a line that has the `expected` text."""
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    is_printed = any(expected in line for line in process.stdout)
    os.kill(process.pid, signal.SIGKILL)
    _, _, usage = os.wait4(process.pid, 0)
    if not is_printed:
        sys.exit(f"python {' '.join(words)} ended without printing {expected!r}.")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def cost_of_pandas(table: Path) -> Cost:
    return cost_until(["-uc", "import pandas, sys; pandas.read_csv(sys.argv[1]); print('Read')", str(table)], "Read")


def cost_of_train(table: Path, expected: str = "Training ERM") -> Cost:
    flags = ["--algorithm", "ERM", "--test_envs", "0", "--device", "cpu", "--output_dir", str(table.with_suffix(""))]
    return cost_until(["-m", "domainbed_daerm", "train", str(table), *flags], expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        # What a small table costs is the start-up and the imports.
        small = write_table(Path(scratch, "small.csv"), 400)
        large = write_table(Path(scratch, "large.csv"), rows)
        pandas = cost_of_pandas(large).above(cost_of_pandas(small))
        start_up = cost_of_train(small)
        training = cost_of_train(large).above(start_up)
        write_table(large, rows, texts=100_000)
        refusal = cost_of_train(large, "'f0' has")

    size = rows * _COLUMNS * 4 / 1e9
    lines = []
    for name, cost in (("pandas.read_csv", pandas), ("daerm train, to the first step", training)):
        time = [f"{cost.seconds:.1f} s", f"{cost.seconds / pandas.seconds:.2f}"]
        lines.append([name, *time, f"{cost.gigabytes:.2f} GB", f"{cost.gigabytes / size:.1f}"])
    header = ["Above the start-up", "Processor time", "Times pandas", "Peak memory", "Times the float32 size"]
    print(render([Table(hardware(), header, lines)], "markdown"))
    print(f"Start-up takes {start_up.seconds:.1f} s. With it, refusing 100,000 texts takes {refusal.seconds:.1f} s.")


if __name__ == "__main__":
    main()
