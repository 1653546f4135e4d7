"""`fit` and `Model.predict` as a scikit-learn classifier. Only this module imports scikit-learn."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from .core.errors import DaermError, warn
from .core.progress import progress_hidden
from .settings.job import RECOMMENDED
from .training.fitting import fit


class DAClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that trains on several sites, and adapts to the rows that it is asked to predict.

    `predict` treats its rows as one site. So a row's prediction depends on the rows that come with it, and each
    site should be predicted in a call of its own, as with `LeaveOneGroupOut`.

    Parameters
    ----------
    algorithm : str
        A registered algorithm, such as "ERM".
    steps : int, optional
        The number of main steps. The default is that of `fit`.
    hparams : dict, optional
        Any of the settings in docs/settings.md.
    random_state : int, RandomState or None
        Seeds the weights and the batches.
    metric : {"accuracy", "balanced", "auroc"}
        What validation selects the checkpoint by. `score` is always the accuracy.
    options : dict, optional
        Other keywords of `fit`, such as `{"device": "cpu"}`.
    verbose : bool
        Whether to show what was read, and the progress.

    Attributes
    ----------
    model_ : Model
        The trained model, which can be saved and exported.
    classes_ : ndarray
        The labels in sorted order, which is that of the columns of `predict_proba`.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Set if `X` was a DataFrame whose columns are named by strings.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.model_selection import LeaveOneGroupOut
    >>> from domainbed_daerm import DAClassifier
    >>> rng = np.random.default_rng(0)
    >>> site = np.repeat([0, 1, 2], 100)
    >>> y = rng.integers(2, size=300)
    >>> X = rng.normal(size=(300, 5)) + 3 * y[:, None] + site[:, None] / 2
    >>> train, test = next(LeaveOneGroupOut().split(X, y, site))
    >>> classifier = DAClassifier(steps=50).fit(X[train], y[train], site[train])
    >>> bool(classifier.score(X[test], y[test]) > 0.9)
    True
    """

    # Where metadata routing is on, `groups` reaches `fit` without being requested first.
    __metadata_request__fit = {"groups": True}

    def __init__(
        self,
        algorithm: str = RECOMMENDED,
        steps: int | None = None,
        hparams: Mapping[str, Any] | None = None,
        random_state: Any = 0,
        *,
        metric: str = "accuracy",
        options: Mapping[str, Any] | None = None,
        verbose: bool = False,
    ) -> None:
        self.algorithm = algorithm
        self.steps = steps
        self.hparams = hparams
        self.random_state = random_state
        self.metric = metric
        self.options = options
        self.verbose = verbose

    def fit(self, X: Any, y: Any, groups: Any = None) -> "DAClassifier":
        """Train on the rows of several sites.

        Parameters
        ----------
        X : array or DataFrame
            A DataFrame may hold text and missing cells.
        y : array-like of shape (rows,)
        groups : array-like of shape (rows,), or str
            The site of each row, or the column of `X` that has them. Without it all rows are one site.
        """
        X = _checked(X)
        if y is None:
            raise DaermError("DAClassifier requires y to be passed, but the target y is None.")
        labels = column_or_1d(y, warn=True)
        check_consistent_length(X, labels)
        check_classification_targets(labels)
        if len(pd.unique(labels)) == 1:
            raise DaermError("`y` has just one class, so there is nothing to learn.")
        if groups is None:
            warn(
                "DAClassifier.fit got no groups, so it trains on all rows as one site, and cannot learn how sites "
                "differ. cross_validate gives its `groups` to the splitter alone: add params={'groups': groups}."
            )
            groups = np.zeros(len(labels), dtype=int)

        options = {"metric": self.metric, "quiet": not self.verbose, **(self.options or {})}
        self.model_ = fit(X, labels, groups, self.algorithm, self.steps, self.hparams, self._seed(), **options)
        self.classes_ = np.sort(self.model_.labels)
        self.n_features_in_ = X.shape[1]
        self.__dict__.pop("feature_names_in_", None)  # those of an earlier fit
        if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = X.columns.to_numpy(dtype=object)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Adapt to the rows of `X` as one site, and give each row's probability of each of `classes_`.

        Parameters
        ----------
        X : array or DataFrame
            If a DataFrame has the column that named the sites in training, each site is adapted to separately.
        """
        check_is_fitted(self)
        X = _checked(X)
        are_matched_by_name = isinstance(X, pd.DataFrame) and self.model_.intake.columns is not None
        if not are_matched_by_name and X.shape[1] != self.n_features_in_:
            raise DaermError(
                f"X has {X.shape[1]} features, but DAClassifier is expecting {self.n_features_in_} features as input."
            )
        with progress_hidden(not self.verbose):
            probabilities = self.model_.predict_proba(X)
        return probabilities[:, np.argsort(self.model_.labels)]

    def predict(self, X: Any) -> np.ndarray:
        """Adapt to the rows of `X` as one site, and give each row's most likely label.

        Parameters
        ----------
        X : array or DataFrame
            As for `predict_proba`.
        """
        most_likely = self.predict_proba(X).argmax(1)
        return self.classes_[most_likely]

    def _seed(self) -> int:
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))


def _checked(X: Any) -> Any:
    """A DataFrame is checked when it is read, since it may hold text and missing cells."""
    return X if isinstance(X, pd.DataFrame) else check_array(X, allow_nd=True)
