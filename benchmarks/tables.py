"""What large tables cost. Use a quiet machine. Linux only.

It times `daerm train` to its first step against pandas alone, a whole fit and prediction as each size of a table grows
tenfold, and the prediction of one very wide row.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import hardware

from domainbed_daerm import fit
from domainbed_daerm.report.tables import Table, render

_COLUMNS = 100
_BLOCK = 5000  # rows
_DOMAINS = 8
_USUAL_SIZES = {"rows": 20_000, "columns": 100, "classes": 10, "sites": 100}
_WIDE = 20_000  # columns


class Cost(NamedTuple):
    """The processor time and the peak memory of a process."""

    seconds: float
    gigabytes: float

    def above(self, other: "Cost") -> "Cost":
        return Cost(self.seconds - other.seconds, self.gigabytes - other.gigabytes)


def write_table(path: Path, rows: int) -> Path:
    """Numbers in units of their own, of which 1% are missing.

    Formatting is slow, so all columns but the first repeat a block of rows.
    """
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(_BLOCK, _COLUMNS - 1)) * np.geomspace(0.1, 1000, _COLUMNS - 1)
    cells = np.where(rng.random(numbers.shape) < 0.01, "", np.char.mod("%.5g", numbers))
    block = [",".join(row) for row in cells]
    first_cells = rng.normal(size=rows).round(7)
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


def cost_of_train(table: Path) -> Cost:
    flags = ["--algorithm", "ERM", "--test_envs", "0", "--device", "cpu", "--output_dir", str(table.with_suffix(""))]
    return cost_until(["-m", "domainbed_daerm", "train", str(table), *flags], "Training ERM")


def loading(rows: int) -> Table:
    """What a small table costs is the start-up and the imports, so that is subtracted."""
    with tempfile.TemporaryDirectory() as scratch:
        small = write_table(Path(scratch, "small.csv"), 400)
        large = write_table(Path(scratch, "large.csv"), rows)
        pandas = cost_of_pandas(large).above(cost_of_pandas(small))
        training = cost_of_train(large).above(cost_of_train(small))
    lines = []
    for name, cost in (("pandas.read_csv", pandas), ("daerm train, to the first step", training)):
        lines.append(
            [name, f"{cost.seconds:.1f} s", f"{cost.seconds / pandas.seconds:.2f}", f"{cost.gigabytes:.2f} GB"]
        )
    header = ["Above the start-up", "Processor time", "Times pandas", "Peak memory"]
    return Table(f"{rows} rows by {_COLUMNS} columns", header, lines)


def made_up(rows: int, columns: int, classes: int, sites: int) -> pd.DataFrame:
    """Noise, with the columns `label` and `domain`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((rows, columns), dtype=np.float32)).add_prefix("f")
    return table.assign(label=rng.integers(classes, size=rows), domain=np.arange(rows) % sites)


def fit_and_predict(sizes: list[int]) -> None:
    """A default fit, and a prediction for every row."""
    table = made_up(*sizes)
    fit(table, quiet=True, device="cpu").predict(table)
    print("Predicted", flush=True)


def growth() -> Table:
    """In proportion, a ratio is at most 10."""

    def cost_at(sizes: dict[str, int]) -> Cost:
        return cost_until([__file__, "--sizes", *map(str, sizes.values())], "Predicted")

    start_up = cost_until(["-uc", "import domainbed_daerm.training.fitting; print('Imported')"], "Imported")
    usual = cost_at(_USUAL_SIZES).above(start_up)
    lines = [["none", f"{usual.seconds:.1f} s", "1.0", f"{usual.gigabytes:.2f} GB", "1.0"]]
    for name, size in _USUAL_SIZES.items():
        cost = cost_at(_USUAL_SIZES | {name: 10 * size}).above(start_up)
        time = [f"{cost.seconds:.1f} s", f"{cost.seconds / usual.seconds:.1f}"]
        lines.append([name, *time, f"{cost.gigabytes:.2f} GB", f"{cost.gigabytes / usual.gigabytes:.1f}"])
    title = f"A default fit and prediction, from {', '.join(f'{size} {name}' for name, size in _USUAL_SIZES.items())}"
    return Table(title, ["Ten times the", "Processor time", "Ratio", "Peak memory", "Ratio"], lines)


def wide_row() -> Table:
    """The least of several timings."""
    table = made_up(200, _WIDE, 2, 2)
    model = fit(table, algorithm="ERM", steps=1, quiet=True, device="cpu")
    adapted = model.adapt(table[table.domain == 0])
    row = table.drop(columns=["label", "domain"]).head(1)
    x = model.preprocess(row)
    calls = {"forward pass": lambda: adapted(x), "`predict` of a DataFrame": lambda: adapted.predict(row)}
    lines = [[name, f"{1000 * min(timeit.repeat(call, number=1)):.1f} ms"] for name, call in calls.items()]
    return Table(f"One row of {_WIDE} columns, on an adapted model", ["", "Time"], lines)


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", choices=("loading", "growth", "wide"))
    parser.add_argument("--sizes", type=int, nargs=4, help=argparse.SUPPRESS)  # for the processes that `growth` starts
    args = parser.parse_args()
    if args.sizes:
        fit_and_predict(args.sizes)
        return
    parts = {"loading": lambda: loading(args.rows), "growth": growth, "wide": wide_row}
    tables = [part() for name, part in parts.items() if args.only in (None, name)]
    print(f"{hardware()}\n\n{render(tables, 'markdown')}")


if __name__ == "__main__":
    main()
