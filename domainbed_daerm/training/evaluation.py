"""Top-1 and top-5 accuracy of every split, each with the algorithm adapted to its domain."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from ..data.feeding.feed import Feed
from ..data.inputs import in_batches
from ..data.splits import Splits
from ..method.algorithms.erm import ERM


def hits(logits: Tensor, labels: Tensor) -> Tensor:
    """How many rows have a true label in first place, and how many among the first five."""
    best = logits.topk(min(5, logits.shape[1])).indices
    best[:, 0] = logits.argmax(1)  # of equal logits, take the one that DomainBed takes
    right = (best[:, :, None] == labels.view(len(labels), 1, -1)).any(2)
    return torch.stack([right[:, 0].sum(), right.any(1).sum()])


class Evaluator:
    def __init__(self, algorithm: ERM, splits: Splits, feed: Feed) -> None:
        self.algorithm, self.splits = algorithm, splits
        envs, settings = range(len(splits.ins)), algorithm.settings
        sources = [(splits.ins if env in splits.train else splits.outs)[env].inputs for env in envs]
        unlabelled = dataclasses.replace(feed, sources=sources)
        positions = {env: position for position, env in enumerate(splits.train)}
        self.supports = [unlabelled.support(env, settings.proto_points, positions.get(env)) for env in envs]
        limit = settings.eval_train_points
        parts = [d.take(np.arange(len(d))[:limit]) if env in splits.train else d for env, d in enumerate(splits.ins)]
        parts += [*splits.outs, *splits.tests.values()]
        self.envs = [*envs, *envs, *splits.tests]
        self.feed = dataclasses.replace(feed, sources=[d.inputs for d in parts], labels=[d.labels for d in parts])
        self.names = [f"env{env}_{split}" for split in ("in", "out") for env in envs]
        self.names += [f"env{env}_test" for env in splits.tests]

    @torch.no_grad()
    def __call__(self) -> dict[str, float]:
        feed, sizes = self.feed, np.array([len(source) for source in self.feed.sources])
        batches = [(part, indices) for part, size in enumerate(sizes) for indices in in_batches(np.arange(size))]
        mine = batches[feed.ranks.rank :: feed.ranks.size]
        counts = torch.zeros(len(sizes), 2, dtype=torch.long, device=feed.device)
        predictors = [self.algorithm.eval().adapt(support) for support in self.supports]
        for batch, (part, _) in zip(feed.progress(feed.scan(mine), "Evaluating", total=len(mine), leave=False), mine):
            counts[part] += hits(predictors[self.envs[part]](batch["x"]), batch["labels"])
        self.algorithm.train()
        return self._scores(feed.ranks.total(counts).cpu().numpy(), sizes)

    def _scores(self, counts: np.ndarray, sizes: np.ndarray) -> dict[str, float]:
        splits = self.splits
        # Without validation domains, DomainBed's training-domain validation: the training domains' `out` splits.
        groups = {"val": splits.validation or [len(splits.ins) + env for env in splits.train], "test": splits.test}
        groups["train_test"] = list(range(2 * len(splits.ins), len(sizes)))
        scores: dict[str, float] = {}
        for column, metric in enumerate(("acc", "top5")):
            shares = counts[:, column] / sizes
            scores |= {f"{name}_{metric}": float(share) for name, share in zip(self.names, shares)}
            for group, members in groups.items():
                if members:
                    scores[f"{group}_{metric}"] = float(shares[members].mean())
                    scores[f"{group}_pooled_{metric}"] = float(counts[members, column].sum() / sizes[members].sum())
        return scores
