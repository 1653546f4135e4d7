"""Timing our way and a peer's side by side, and the table of such ratios."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from common import hardware, use_domainbed

from domainbed_daerm.report.tables import Table, render

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Row(NamedTuple):
    """A line of the table."""

    work: str
    ours: str
    peer: str
    ratio: str
    target: str


def seconds(work: Callable[[], object]) -> float:
    """On a CPU this is the time of the one thread that torch is given, which other programs disturb least."""
    clock = time.perf_counter if DEVICE == "cuda" else time.process_time
    began = clock()
    work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return clock() - began


def side_by_side(ours: Callable[[], object], peer: Callable[[], object], repeats: int) -> tuple[float, float]:
    """The median seconds of each, after one call to warm up. They take turns, so that any drift hits both."""
    turns = [(seconds(ours), seconds(peer)) for _ in range(repeats + 1)]
    our_times, peer_times = zip(*turns[1:])
    return statistics.median(our_times), statistics.median(peer_times)


def compared(work: str, ours: float, peer: float, target: float) -> Row:
    """The row for two times in seconds."""
    return Row(work, f"{ours:.3g} s", f"{peer:.3g} s", f"{peer / ours:.2f}x", f"{target}x")


def print_rows(description: str, parts: Sequence[Callable[[], Iterator[Row]]]) -> None:
    """Run those of a benchmark's `parts` that its command line asks for, and print their table."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=list(by_name), default=list(by_name))
    args = parser.parse_args()
    use_domainbed()
    torch.set_num_threads(1)
    rows = []
    for name in args.only:
        for row in by_name[name]():
            print("  ".join(row), file=sys.stderr, flush=True)
            rows.append(list(row))
    print(render([Table(hardware(), ["Work", "Ours", "Peer", "Times as fast", "Target"], rows)], "markdown"))
