"""A probe's command, and the records that it leaves."""

import json
import shlex
from pathlib import Path

from ...core.errors import DaermError
from ...report.records import Record
from ..commands import Command
from .halving import Probe


def shortened(job: Command, steps: int, folder: Path) -> Command:
    """The job with fewer steps, in another folder. Its seed stays, so it trains as the whole job begins to."""
    words = list(job.words)
    for flag, value in {"--steps": steps, "--output_dir": folder}.items():
        if flag in words:
            words[words.index(flag) + 1] = str(value)
        else:
            words += [flag, str(value)]
    return Command(shlex.join([*words, "--skip_model_save"]), job.needs)


def read_probe(probe: Probe, folder: Path) -> list[Record]:
    """The records up to the probe's step, from the finished probe or whole job in `folder`."""
    path = folder / "results.jsonl"
    advice = f"Delete {folder}, and repeat the command."
    try:
        records = [json.loads(line) for line in path.read_bytes().splitlines()]
        records = [record for record in records if record["step"] <= probe.step]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DaermError(f"Cannot read {path} ({error}). {advice}") from error
    expected_steps = range(0, probe.step + 1, probe.job.schedule.checkpoint_freq)
    if [record["step"] for record in records] != list(expected_steps):
        raise DaermError(f"{path} lacks or repeats records, although its job is done. {advice}")
    return records
