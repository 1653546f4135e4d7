"""Top-1 and top-5 accuracy of every split, each domain with its own prototype."""

import functools

import numpy as np
import torch
from torch import Tensor

from ..data.domains import Domain
from ..data.splits import Splits
from ..method.algorithms import DAERM
from ..method.baselines import ERM
from ..method.progress import progress
from ..method.sampling import prefetch
from .distributed import Team

_BATCH = 64


def hits(logits: Tensor, labels: Tensor) -> Tensor:
    """How many rows have a true label in first place, and how many among the first five."""
    best = logits.topk(min(5, logits.shape[1])).indices
    best[:, 0] = logits.argmax(1)  # of equal logits, take the one that DomainBed takes
    right = (best[:, :, None] == labels.view(len(labels), 1, -1)).any(2)
    return torch.stack([right[:, 0].sum(), right.any(1).sum()])


class Evaluator:
    def __init__(self, algorithm: ERM, splits: Splits, team: Team, workers: int) -> None:
        self.algorithm, self.splits, self.team, self.workers = algorithm, splits, team, workers
        envs, limit = range(len(splits.ins)), algorithm.settings.eval_train_points
        self.codes = [self._code(env) for env in envs]
        ins = [d.take(np.arange(len(d))[:limit]) if env in splits.train else d for env, d in enumerate(splits.ins)]
        self.parts = ins + splits.outs
        self.names = [f"env{env}_{split}" for split in ("in", "out") for env in envs]

    def _code(self, env: int) -> Tensor | None:
        if not isinstance(self.algorithm, DAERM):
            return None
        if env in self.splits.train:
            return self.algorithm.training_code(self.splits.train.index(env))
        return self.algorithm.held_out_code(self.splits.outs[env].inputs, self.workers)

    @torch.no_grad()
    def __call__(self) -> dict[str, float]:
        batches = [(number, start) for number, part in enumerate(self.parts) for start in range(0, len(part), _BATCH)]
        mine = batches[self.team.rank :: self.team.size]
        counts = torch.zeros(len(self.parts), 2, dtype=torch.long)
        self.algorithm.eval()
        loaded = prefetch(functools.partial(_read, self.parts), mine, self.workers)
        for number, x, labels in progress(loaded, "Evaluating", total=len(mine), show=self.team.rank == 0, leave=False):
            logits = self.algorithm.logits(x.to(self.team.device), self.codes[number % len(self.codes)])
            counts[number] += hits(logits.cpu(), labels)
        self.algorithm.train()
        return self._scores(self.team.total(counts).numpy())

    def _scores(self, counts: np.ndarray) -> dict[str, float]:
        sizes, splits = np.array([len(part) for part in self.parts]), self.splits
        # Without validation domains, DomainBed's training-domain validation: the training domains' `out` splits.
        groups = {"val": splits.validation or [len(splits.ins) + env for env in splits.train], "test": splits.test}
        scores: dict[str, float] = {}
        for column, metric in enumerate(("acc", "top5")):
            shares = counts[:, column] / sizes
            scores |= {f"{name}_{metric}": float(share) for name, share in zip(self.names, shares)}
            for group, members in groups.items():
                if members:
                    scores[f"{group}_{metric}"] = float(shares[members].mean())
                    scores[f"{group}_pooled_{metric}"] = float(counts[members, column].sum() / sizes[members].sum())
        return scores


def _read(parts: list[Domain], batch: tuple[int, int]) -> tuple[int, Tensor, Tensor]:
    number, start = batch
    rows = np.arange(start, min(start + _BATCH, len(parts[number])))
    return number, parts[number].inputs.read(rows), torch.from_numpy(parts[number].labels[rows])
