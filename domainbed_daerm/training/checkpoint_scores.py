"""The scores in a run's records: every split of every domain, with the algorithm adapted to that domain."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from ..algorithm.base import Algorithm
from ..core.ranks import current_ranks
from ..core.seeding import seeded
from ..data.dataset import Domain
from ..data.feed import Feed, Support
from ..data.inputs import in_batches
from ..data.splits import Splits
from ..evaluation.scoring import LabelledBatches, Scores, Site, mean_over_sites, score_site, validation_score
from ..settings.job import AUROC

SplitName = tuple[int, str]  # an environment's index, and "in", "out" or "test"

# The ending of each metric's keys in a record, and its name in `Scores`.
_METRICS = {"acc": "accuracy", "top5": "top5", "balanced": "balanced"}


class CheckpointScorer:
    """Scores an algorithm in training, as DomainBed does at each checkpoint.

    Parameters
    ----------
    algorithm : Algorithm
    splits : Splits
    feed : Feed
        Its device and workers are used.
    metric : str
        The job's. The AUROC keeps every row's probabilities, so with over two classes it is only taken if asked for.
    """

    def __init__(self, algorithm: Algorithm, splits: Splits, feed: Feed, metric: str) -> None:
        self.algorithm = algorithm
        self.splits = splits
        self.with_auroc = metric == AUROC.name or algorithm.num_classes == 2
        self.supports = [self._support(env, feed) for env in range(len(splits.ins))]
        self.scored = scored_splits(splits, algorithm.settings.eval_train_points)
        self.feed = dataclasses.replace(
            feed,
            sources=[split.inputs for split in self.scored.values()],
            labels=[split.labels for split in self.scored.values()],
        )

    def __call__(self) -> dict[str, float | None]:
        """The scores of the algorithm as it is now, by their keys in a record. An undefined AUROC is None."""
        self.algorithm.eval()
        with seeded(0, self.feed.device):  # a user's adapter may draw random numbers
            scores = self._score_all()
        self.algorithm.train()
        return record_of(scores, self.splits, self.with_auroc)

    def _support(self, env: int, feed: Feed) -> Support:
        """A training domain's comes from its `in` split. A held-out domain's comes from its `out` split."""
        is_trained_on = env in self.splits.train
        split = self.splits.ins[env] if is_trained_on else self.splits.outs[env]
        position = self.splits.train.index(env) if is_trained_on else None
        unlabelled = dataclasses.replace(feed, sources=[split.inputs], labels=())
        return unlabelled.support(0, self.algorithm.settings.proto_points, position)

    def _score_all(self) -> dict[SplitName, Scores]:
        feed = self.feed
        parts = [
            (number, indices)
            for number, source in enumerate(feed.sources)
            for indices in in_batches(np.arange(len(source)))
        ]
        ranks = current_ranks()
        own_parts = parts[ranks.rank :: ranks.size]
        batch_counts = Counter(number for number, _ in own_parts)

        # One stream serves all splits in turn, so that its workers are started once and always read ahead.
        with feed.progress(feed.scan(own_parts), "Evaluating", total=len(own_parts), leave=False) as bar:
            stream = ((batch["x"], batch["labels"]) for batch in bar)
            batches_by_env: list[dict[str, LabelledBatches]] = [{} for _ in self.supports]
            for number, (env, split) in enumerate(self.scored):
                batches_by_env[env][split] = itertools.islice(stream, batch_counts[number])

            methods = {"adapted": self.algorithm.adapt}
            classes = self.algorithm.num_classes
            scores = {}
            for env, support in enumerate(self.supports):
                site = Site(support, batches_by_env[env])
                by_method = score_site(methods, site, classes, with_auroc=self.with_auroc)
                for split, own in by_method["adapted"].items():
                    scores[env, split] = own
        return scores


def scored_splits(splits: Splits, most_trained_rows: int | None) -> dict[SplitName, Domain]:
    """All that a record scores. Of a training domain's `in` split, that is at most so many rows."""
    scored = {}
    trained_on = set(splits.train)
    for env, in_split in enumerate(splits.ins):
        scored[env, "in"] = (
            in_split.take(np.arange(len(in_split))[:most_trained_rows]) if env in trained_on else in_split
        )
        scored[env, "out"] = splits.outs[env]
        if env in splits.tests:
            scored[env, "test"] = splits.tests[env]
    return scored


def record_of(scores: Mapping[SplitName, Scores], splits: Splits, with_auroc: bool) -> dict[str, float | None]:
    """The scores of the `scored_splits` and of their groups, by their keys in a record. An undefined AUROC is None."""
    metrics = _METRICS | {AUROC.ending: AUROC.name} if with_auroc else _METRICS
    record = {"imbalance": Scores.pooled(list(scores.values())).imbalance}
    for ending, metric in metrics.items():
        for (env, split), own in scores.items():
            record[f"env{env}_{split}_{ending}"] = own.value(metric)
        for group, names in _groups(splits).items():
            members = [scores[name] for name in names]
            combined = validation_score if group == "val" else mean_over_sites
            record[f"{group}_{ending}"] = combined(members, metric)
            record[f"{group}_pooled_{ending}"] = Scores.pooled(members).value(metric)
    # JSON has no NaN.
    return {key: None if math.isnan(value) else value for key, value in record.items()}


def _groups(splits: Splits) -> dict[str, list[SplitName]]:
    # Without validation domains, this is DomainBed's training-domain validation.
    validation = [(env, "in") for env in splits.validation] or [(env, "out") for env in splits.train]
    groups = {
        "val": validation,
        "test": [(env, "in") for env in splits.test],
        "train_test": [(env, "test") for env in splits.tests],
    }
    return {group: names for group, names in groups.items() if names}
