"""A draw's best validation accuracy so far, as DomainBed's selection methods define it."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

Record = dict[str, Any]  # a line of results.jsonl


def by_training_domains(records: Sequence[Record], test_env: int) -> float:
    """The best mean over the other domains' `out` splits, among the records of the job that holds out `test_env`."""
    every_env = itertools.takewhile(lambda env: f"env{env}_out_acc" in records[0], itertools.count())
    training_envs = [env for env in every_env if env != test_env]
    means = [np.mean([record[f"env{env}_out_acc"] for env in training_envs]) for record in records]
    return float(max(means))


def by_leaving_one_out(records: Sequence[Record], test_env: int) -> float:
    """The best step's mean over the jobs that hold out `test_env` and a second domain, each on that second one."""
    by_step: dict[int, dict[int, float]] = defaultdict(dict)
    for record in records:
        (second,) = set(record["args"]["test_envs"]) - {test_env}
        by_step[record["step"]][second] = record[f"env{second}_in_acc"]
    means = [np.mean([scores[second] for second in sorted(scores)]) for scores in by_step.values()]
    return float(max(means))
