"""`fit` and `Model.predict` as a scikit-learn classifier."""

import copy
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from .core.errors import DaermError, few, warn
from .core.progress import progress_hidden
from .data.in_memory import refuse_other_orders
from .data.names import spelt_as_in
from .evaluation.predicting import SiteModel
from .settings.job import RECOMMENDED
from .training.fitting import fit

_FEWEST_ROWS = 20
_SAMPLE = 500
_NO_GROUPS = (
    "DAClassifier.fit got no groups, so it cannot know the sites. Give fit(X, y, groups=sites). For a search, a "
    "pipeline or cross_validate, first call sklearn.set_config(enable_metadata_routing=True). Then give `groups` to "
    "the fit of the search or pipeline, or params={'groups': sites} to cross_validate. To train on all rows as one "
    "site, give DAClassifier options={'allow_suspect': True}."
)


class DAClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that trains on several sites, and adapts to the rows that it is asked to predict.

    `predict` treats its rows as one site, unless it gets `groups`. So a row's prediction depends on the rows that
    come with it. `adapted` gives an estimator for which it does not.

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
    site_model_ : torch.nn.Module or None
        In what `adapted` gives, the model as it is adapted to that site.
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

    # Where metadata routing is on, these arrive without being requested first.
    __metadata_request__fit = {"groups": True, "subjects": True}
    __metadata_request__predict = {"groups": True}
    __metadata_request__predict_proba = {"groups": True}
    __metadata_request__score = {"groups": True}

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

    def fit(self, X: Any, y: Any, groups: Any = None, subjects: Any = None) -> "DAClassifier":
        """Train on the rows of several sites.

        Parameters
        ----------
        X : array or DataFrame
            A DataFrame may hold text and missing cells. Every column is a feature, but one that is named below.
        y : array-like of shape (rows,)
        groups : array-like of shape (rows,), or str
            The site of each row, or the column of `X` that has them.
        subjects : array-like of shape (rows,), or str, optional
            The subject of each row, such as its patient, or the column of `X` that has them.
        """
        refuse_other_orders(X=X, y=y, groups=groups, subjects=subjects)
        X = _checked(X)
        if y is None:
            raise DaermError("DAClassifier requires y to be passed, but the target y is None.")
        labels = column_or_1d(y, warn=True)
        check_consistent_length(X, labels)
        check_classification_targets(labels)
        if len(pd.unique(labels)) == 1:
            raise DaermError("`y` has just one class, so there is nothing to learn.")

        options = {"metric": self.metric, "quiet": not self.verbose, "subjects": subjects}
        if isinstance(X, pd.DataFrame):
            options["columns"] = "split=,is_train="  # so that no column plays a role by its name
        options.update(self.options or {})
        if groups is None:
            if not options.get("allow_suspect"):
                raise DaermError(_NO_GROUPS)
            warn("DAClassifier.fit got no groups, so it trains on all rows as one site.")
            groups = np.zeros(len(labels), dtype=int)
        self.model_ = fit(X, labels, groups, self.algorithm, self.steps, self.hparams, self._seed(), **options)
        self.site_model_: SiteModel | None = None
        self.classes_ = np.sort(self.model_.labels)
        self.n_features_in_ = X.shape[1]
        self.__dict__.pop("feature_names_in_", None)  # those of an earlier fit
        if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = X.columns.to_numpy(dtype=object)
        return self

    def adapted(self, X: Any, y: Any = None) -> "DAClassifier":
        """A fitted copy that is fixed to one site, so that a row's prediction does not depend on the other rows.

        Give this to tools that predict for rows of their own making, such as partial dependence and SHAP.

        Parameters
        ----------
        X : array or DataFrame
            Rows of that site.
        y : array-like of shape (rows,), optional
            Their labels, with None or NaN where one is unknown.
        """
        X = self._as_in_training(X)
        fixed = copy.copy(self)
        with progress_hidden(not self.verbose):
            fixed.site_model_ = self.model_.adapt(X, labels=y)
        return fixed

    def predict_proba(self, X: Any, groups: Any = None) -> np.ndarray:
        """Adapt to the rows of `X`, and give each row's probability of each of `classes_`.

        Parameters
        ----------
        X : array or DataFrame
        groups : array-like of shape (rows,), or str, optional
            The site of each row, or the column of `X` that has them. Each site is adapted to separately. By default
            the rows are one site, unless `X` has the column that named the sites in training.
        """
        X = self._as_in_training(X)
        with progress_hidden(not self.verbose):
            if self.site_model_ is None:
                self._warn_of_a_grid_point(X)
                probabilities = self.model_.predict_proba(X, groups)
            elif groups is not None and len(pd.unique(X[groups] if isinstance(groups, str) else np.ravel(groups))) > 1:
                raise DaermError("This estimator is fixed to one site, and `groups` names several. Leave it out.")
            else:
                probabilities = self.site_model_.predict_proba(X)
        return probabilities[:, np.argsort(self.model_.labels)]

    def predict(self, X: Any, groups: Any = None) -> np.ndarray:
        """Adapt to the rows of `X`, and give each row's most likely label.

        Parameters
        ----------
        X, groups
            As for `predict_proba`.
        """
        most_likely = self.predict_proba(X, groups).argmax(1)
        return self.classes_[most_likely]

    def score(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> float:
        """The accuracy of `predict`.

        Parameters
        ----------
        X, groups
            As for `predict_proba`.
        y, sample_weight : array-like of shape (rows,)
            The true labels, and how much each row counts.
        """
        refuse_other_orders(X=X, y=y)
        if all(isinstance(label, str) for label in np.ravel(y)):  # `fit` has read them in one letter case
            y = spelt_as_in(self.classes_.tolist(), np.ravel(y))
        return accuracy_score(y, self.predict(X, groups), sample_weight=sample_weight)

    def _as_in_training(self, X: Any) -> Any:
        check_is_fitted(self)
        is_of_table = self.model_.intake.columns is not None
        if is_of_table and isinstance(X, pd.DataFrame):  # its columns are matched by name
            return X
        if not is_of_table:
            X = _checked(X)
        elif np.ndim(X) != 2:
            raise DaermError("X must have a row for each case. Reshape your data.")
        width = np.shape(X)[1]
        if width != self.n_features_in_:
            raise DaermError(
                f"X has {width} features, but DAClassifier is expecting {self.n_features_in_} features as input."
            )
        if is_of_table and hasattr(self, "feature_names_in_"):
            return pd.DataFrame(X, columns=self.feature_names_in_).infer_objects()
        return X

    def _warn_of_a_grid_point(self, X: Any) -> None:
        """Partial dependence sets a column to one value in all rows, and adapting would take that for the site's."""
        transform = self.model_.intake.transform
        if (
            transform is None
            or transform.usual is None
            or len(X) < _FEWEST_ROWS
            or not self.model_.trained.reads_support
        ):
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # predicting gives them
            numbers = transform.numbers_of(self.model_.preprocess(X[:: len(X) // _SAMPLE + 1]))
        is_fixed = (numbers == numbers[0]).all(0) & (transform.usual.spreads > 0)
        if is_fixed.any():
            warn(
                f"The columns {few(transform.number_names(np.flatnonzero(is_fixed)))} have one value in all rows, and "
                "adapting takes that for a shift of the site. For partial dependence or SHAP, use `adapted(X)`."
            )

    def _seed(self) -> int:
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))


def _checked(X: Any) -> Any:
    """A DataFrame is checked when it is read, since it may hold text and missing cells."""
    return X if isinstance(X, pd.DataFrame) else check_array(X, allow_nd=True)
