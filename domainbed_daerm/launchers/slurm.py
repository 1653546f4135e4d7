"""The `slurm` launcher: job arrays through submitit.

Arrays run one after the other. That keeps one cap on running jobs across all of them, and no job is
given a GPU while the pretraining that it needs is still under way.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
from ..core.progress import progress
from .commands import Command, in_two_waves, last_error, report_failures
from .slurm_config import SlurmConfig
from .slurm_task import SlurmTask

_DEFAULT_ARRAY_LIMIT = 1001


def launch(jobs: list[Command]) -> None:
    config = SlurmConfig.from_environment()
    try:
        import submitit
    except ImportError as error:
        raise DaermError("It needs submitit. Install this package's [slurm] extra.") from error
    if not shutil.which("sbatch"):
        raise DaermError("There is no sbatch on PATH. Run the sweep on the cluster's login node.")
    # DomainBed's collect_results passes over a folder that has no results.jsonl.
    logs = ((jobs[0].folder or Path("job")).parent / "slurm_logs").absolute()
    submitted: list[tuple[Command, Any]] = []
    try:
        for array in split_into_arrays(jobs, config.array_size or _array_limit()):
            # A job starts over, so it would hit its time limit again. But submitit takes a late preemption for one.
            executor = submitit.SlurmExecutor(logs, max_num_timeout=1)
            executor.update_parameters(**config.parameters())
            if submitted:
                executor.update_parameters(dependency=f"afterany:{_array_id(submitted[-1][1])}")
            with executor.batch():
                handles = [executor.submit(SlurmTask(job.line, os.getcwd(), config.cpus)) for job in array]
            submitted += zip(array, handles)
        print(f"Submitted {len(jobs)} jobs as Slurm jobs {', '.join(_ids(submitted))}. Their logs are in {logs}.")
        if config.wait:
            _wait(submitted)
    except (KeyboardInterrupt, RuntimeError) as error:
        if submitted:
            subprocess.run(["scancel", *reversed(_ids(submitted))], check=False)
        cause = f"Slurm refused: {error.__cause__ or error}" if isinstance(error, RuntimeError) else "Interrupted"
        raise DaermError(
            f"{cause.strip()}\nAll of this launch's jobs are cancelled; finished ones are kept."
        ) from error
    if config.wait:
        failed = [(job, handle) for job, handle in submitted if not _succeeded(job, handle)]
        for job, _ in failed:
            job.set_partial_records_aside()
        report_failures([(job, _error_of(handle)) for job, handle in failed], len(jobs))


def split_into_arrays(jobs: list[Command], limit: int) -> list[list[Command]]:
    return [wave[start : start + limit] for wave in in_two_waves(jobs) for start in range(0, len(wave), limit)]


def _array_limit() -> int:
    shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True).stdout
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", shown)
    return max(min(map(int, limits), default=_DEFAULT_ARRAY_LIMIT), 1)


def _array_id(handle: Any) -> str:
    return handle.job_id.partition("_")[0]


def _ids(submitted: list[tuple[Command, Any]]) -> list[str]:
    return list(dict.fromkeys(_array_id(handle) for _, handle in submitted))


def _wait(submitted: list[tuple[Command, Any]]) -> None:
    """Asks squeue. submitit asks sacct, and waits for ever for a killed job on a cluster without accounting."""
    ours, began = {handle.job_id for _, handle in submitted}, time.monotonic()
    with progress(None, "Jobs", total=len(ours), smoothing=0) as bar:
        while bar.n < len(ours):
            time.sleep(min(1 + (time.monotonic() - began) / 60, 60))
            listing = ["squeue", "--noheader", "--all", "--array", "--format=%i", f"--user={os.getuid()}"]
            queue = subprocess.run(listing, capture_output=True, text=True)
            if queue.returncode == 0:
                bar.update(len(ours - set(queue.stdout.split())) - bar.n)
            else:
                print(f"squeue failed, trying again: {queue.stderr.strip()}", file=sys.stderr)


def _succeeded(job: Command, handle: Any) -> bool:
    return job.is_done() or last_error(handle.paths.stdout).endswith("Exiting after successful completion")


def _error_of(handle: Any) -> str:
    return f"{last_error(handle.paths.stdout) or 'it never started'} (see {handle.paths.stdout})"
