"""Packs jobs into Slurm's tasks, and tasks into its job arrays."""

import math

from .commands import Command
from .waves import in_two_waves

Task = list[Command]  # jobs that run one after the other in one allocation
Array = list[Task]


def split_into_arrays(jobs: list[Command], limit: int, room: int) -> list[Array]:
    """The arrays, in the order in which they are to run.

    Parameters
    ----------
    limit
        The most tasks in one array.
    room
        The most tasks in all arrays together.
    """
    first_wave, second_wave = in_two_waves(jobs)
    has_two_waves = bool(second_wave) and room > 1
    waves = [first_wave, second_wave] if has_two_waves else [first_wave + second_wave]

    jobs_per_task = 1
    while sum(math.ceil(len(wave) / jobs_per_task) for wave in waves) > room:
        jobs_per_task += 1

    arrays = []
    for wave in waves:
        task_count = math.ceil(len(wave) / jobs_per_task)
        # Dealt like cards, so that the jobs at the head of the wave, which pretrain, start at once.
        tasks = [wave[start::task_count] for start in range(task_count)]
        arrays += [tasks[start : start + limit] for start in range(0, task_count, limit)]
    return arrays
