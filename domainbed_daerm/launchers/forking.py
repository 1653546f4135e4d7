"""Runs one job in a fork of the scheduler."""

import os
import runpy
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import torch

from ..core.processes import end_with_parent, reuse_freed_memory
from .commands import Command
from .machine import Slot

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SHELL_SIGNAL_OFFSET = 128  # a shell reports a child that signal n killed as exit code 128 + n


def fork_job(job: Command, slot: Slot, log: Path, peak_file: Path) -> int:
    """Start the job in a process group of its own, and return its process id.

    Parameters
    ----------
    log
        The file that gets all that the job prints.
    peak_file
        The file in which the job leaves the most bytes that it held on its GPU, if it used one.
    """
    scheduler = os.getpid()
    pid = os.fork()
    if pid == 0:
        _be_the_job(job, slot, log, peak_file, scheduler)
    with suppress(OSError):
        os.setpgid(pid, pid)  # the child does this too; whichever is first closes the race with a kill
    return pid


def kill_group(pid: int) -> None:
    """End a job and all that it started, such as its loader workers."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _be_the_job(job: Command, slot: Slot, log: Path, peak_file: Path, scheduler: int) -> NoReturn:
    """Whatever happens, this must not return into the scheduler's code."""
    exit_code = 1
    try:
        os.setpgid(0, 0)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        end_with_parent(scheduler, whole_group=True)
        _send_output_to(log)
        os.environ.update(slot.environment())
        exit_code = _run(job, slot)
    except SystemExit as stop:
        if stop.code is None:
            exit_code = 0
        elif isinstance(stop.code, int):
            exit_code = stop.code
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            _write_peak(peak_file)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(exit_code)


def _send_output_to(log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _write_peak(peak_file: Path) -> None:
    peak = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0
    if peak > 0:
        peak_file.write_text(str(peak))


def _run(job: Command, slot: Slot) -> int:
    # macOS's system libraries do not survive a fork, nor does CUDA if an import has touched it.
    fork_is_usable = sys.platform == "linux" and (slot.gpu is None or _sees_one_gpu())
    call = job.call
    if call is None or not fork_is_usable:
        return _run_in_shell(job)
    torch.set_num_threads(slot.threads)
    reuse_freed_memory()
    sys.argv = call
    runpy.run_module(call[0], run_name="__main__", alter_sys=True)
    return 0


def _run_in_shell(job: Command) -> int:
    """If a signal kills the command, this process dies of the same one, so that the scheduler retries the job."""
    exit_code = subprocess.call(job.shell_command, shell=True)
    if exit_code < 0:
        os.kill(os.getpid(), -exit_code)
    elif exit_code == _SHELL_SIGNAL_OFFSET + signal.SIGKILL:
        os.kill(os.getpid(), signal.SIGKILL)
    return exit_code


def _sees_one_gpu() -> bool:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError):
        return False
    return torch.cuda.device_count() == 1
