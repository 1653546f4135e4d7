"""The order of jobs, such that none holds a GPU while it waits for another's pretraining."""

from .commands import Command


def in_two_waves(jobs: list[Command]) -> tuple[list[Command], list[Command]]:
    """Split the jobs into those that can start at once, and those that are better started later.

    Returns
    -------
    first
        One job for each pretraining, followed by the jobs that need none.
    second
        The jobs whose pretraining one of the first wave will have cached.
    """
    leaders: dict[str, Command] = {}
    independent = []
    followers = []
    for job in jobs:
        pretraining = job.needs.pretraining
        if pretraining is None:
            independent.append(job)
        elif pretraining in leaders:
            followers.append(job)
        else:
            leaders[pretraining] = job
    return [*leaders.values(), *independent], followers
