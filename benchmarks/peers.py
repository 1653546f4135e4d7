"""What a user might do in place of this package. Each peer's main setting is tuned on the training domains.

The CORAL peer needs `pip install skada`.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from skada import CORALAdapter
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from supports import all_rows
from torch import Tensor

from domainbed_daerm.data.domains import Domain
from domainbed_daerm.data.feeding.support import Support
from domainbed_daerm.data.splits import Splits
from domainbed_daerm.evaluation.scoring import Adapt, Predict

LEAST_PROBABILITY = 1e-4  # trees give exact zeros


def logistic_regressions() -> list[LogisticRegression]:
    """The candidates, by their regularisation."""
    return [LogisticRegression(C=c, max_iter=300, tol=1e-3) for c in (0.001, 0.01, 0.1, 1, 10)]


def extra_trees() -> list[ExtraTreesClassifier]:
    """The candidates, by their smallest leaf."""
    return [ExtraTreesClassifier(min_samples_leaf=leaf, random_state=0) for leaf in (1, 5)]


@dataclass(frozen=True)
class Scaled:
    """The training domains, each with its own scaler. Their `in` splits train, and their `out` splits validate."""

    splits: Splits
    scalers: Sequence[StandardScaler]

    def rows(self, part: list[Domain]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The scaled inputs and the labels of each training domain, from `splits.ins` or `splits.outs`."""
        domains = [part[env] for env in self.splits.train]
        return [(scaler.transform(_array(domain)), domain.labels) for scaler, domain in zip(self.scalers, domains)]

    def training_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and labels of all `in` splits together."""
        inputs, labels = zip(*self.rows(self.splits.ins))
        return np.concatenate(inputs), np.concatenate(labels)

    def best_of(self, candidates: list[Any]) -> Any:
        """The candidate with the best mean validation accuracy, trained."""
        x, y = self.training_rows()
        validation = self.rows(self.splits.outs)
        trained = [candidate.fit(x, y) for candidate in candidates]
        return max(trained, key=lambda classifier: np.mean([classifier.score(*rows) for rows in validation]))


def trained_peers(splits: Splits, classes: int) -> dict[str, Adapt]:
    """Each peer by name, as a function from a support to a predictor."""
    inputs = [_array(splits.ins[env]) for env in splits.train]
    pooled_scaler = StandardScaler().fit(np.concatenate(inputs))
    pooled = Scaled(splits, [pooled_scaler] * len(inputs))
    by_site = Scaled(splits, [StandardScaler().fit(x) for x in inputs])
    logistic = pooled.best_of(logistic_regressions())

    def same_for_all_sites(classifier: Any) -> Adapt:
        return lambda _: _predictor(classifier, pooled_scaler.transform, classes)

    def standardising_the_site(classifier: Any) -> Adapt:
        return lambda support: _predictor(classifier, StandardScaler().fit(_joined(support)).transform, classes)

    def coral(support: Support) -> Predict:
        target = pooled_scaler.transform(_joined(support))
        if len(target) <= 2:  # skada's shrinkage is then zero, and its covariance singular
            return same_for_all_sites(logistic)(support)
        source, y = pooled.training_rows()
        sample_domain = np.repeat([1, -1], [len(source), len(target)])  # skada gives targets negative numbers
        aligned = CORALAdapter().fit_transform(np.concatenate([source, target]), sample_domain=sample_domain)
        classifier = copy.deepcopy(logistic).fit(aligned[: len(source)], y)
        return _predictor(classifier, lambda x: pooled_scaler.transform(x) - target.mean(0), classes)

    return {
        "logistic regression": same_for_all_sites(logistic),
        "extra trees": same_for_all_sites(pooled.best_of(extra_trees())),
        "each site standardised, then logistic": standardising_the_site(by_site.best_of(logistic_regressions())),
        "each site standardised, then trees": standardising_the_site(by_site.best_of(extra_trees())),
        "skada's CORAL, then logistic": coral,
    }


def _predictor(classifier: Any, scale: Callable[[np.ndarray], np.ndarray], classes: int) -> Predict:
    def logits(x: Tensor) -> Tensor:
        probabilities = np.zeros((len(x), classes))
        probabilities[:, classifier.classes_] = classifier.predict_proba(scale(x.numpy()))
        return torch.from_numpy(probabilities).clamp(min=LEAST_PROBABILITY).log()

    return logits


def _array(domain: Domain) -> np.ndarray:
    return all_rows(domain).numpy()


def _joined(support: Support) -> np.ndarray:
    return torch.cat(list(support)).numpy()
