"""scikit-learn estimators. `fit` only checks and remembers its data, which may stay on disk."""

import numbers
import os
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from knnpipe import api
from knnpipe.arrays import Array
from knnpipe.errors import InputError
from knnpipe.options import Input, Options
from knnpipe.results.result import Result
from knnpipe.run.execute import survey_train_set
from knnpipe.sources.datasets import Dataset
from knnpipe.sources.opening import open_nodes
from knnpipe.sources.python_arrays import is_instance
from knnpipe.voting.weights import Weighting

__all__ = ["KNeighborsClassifier", "KNeighborsRegressor"]

_METRICS = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}
_MINKOWSKI = {1: "manhattan", 2: "euclidean"}
_LAZY = (("zarr", "Array"), ("zarr", "Group"), ("dask.array", "Array"), ("xarray", "DataArray"))


def _is_source(data: Input) -> bool:
    return isinstance(data, str | os.PathLike) or any(is_instance(data, *kind) for kind in _LAZY)


class _KNeighbors(MultiOutputMixin, BaseEstimator):
    _regresses: bool

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weighting | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: str = "minkowski",
        metric_params: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        temperature: float = 0.07,
        memory: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.n_neighbors, self.weights, self.temperature = n_neighbors, weights, temperature
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.p, self.metric, self.metric_params = p, metric, metric_params
        self.n_jobs, self.memory, self.storage_options = n_jobs, memory, storage_options

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _running(self) -> dict[str, Any]:
        workers = self.n_jobs
        if isinstance(workers, numbers.Integral) and workers < 0:  # as joblib counts them
            workers = max(1, (os.cpu_count() or 1) + 1 + workers)
        return {"workers": workers, "memory": self.memory, "storage_options": self.storage_options}

    def _voting(self) -> dict[str, Any]:
        weights = "uniform" if self.weights is None else self.weights
        voting = {"k": self.n_neighbors, "weights": weights, "temperature": self.temperature}
        return voting | {"regress": self._regresses}

    def _metric(self) -> str:
        if self.metric_params or (self.metric == "minkowski" and self.p not in _MINKOWSKI):
            raise InputError("knnpipe takes no metric_params, and Minkowski only with p=1 or p=2.")
        if self.metric == "minkowski":
            return _MINKOWSKI[int(self.p)]
        return _METRICS.get(self.metric, self.metric)

    def fit(self, X: Input, y: Input = None) -> Self:
        """Remember the train set.

        X and y may be paths, URLs, or Zarr, Dask or xarray arrays, which stay where they are. For a
        Zarr group, y may be left out.
        """
        self.effective_metric_ = self._metric()
        Options(metric=self.effective_metric_, **self._voting(), **self._running()).single_k()
        if _is_source(X) or _is_source(y):
            self.__dict__.pop("feature_names_in_", None)
            X = X if _is_source(X) else validate_data(self, X, accept_sparse="csr")
        else:
            numeric = {"y_numeric": self._regresses, "multi_output": True}
            X, y = validate_data(self, X, y, accept_sparse="csr", **numeric)
        self._train, self._labels = X, self._as_labels(y)
        options = Options(train=X, labels=self._labels, regress=self._regresses, **self._running())
        job = survey_train_set(options)
        self.n_samples_fit_, self.n_features_in_ = job.train_rows, job.train.width
        if y is None:
            self._labels = job.columns[0].labels
        if not self._regresses:
            classes = [c.in_own_dtype(c.classes.values) for c in job.columns if c.classes]
            self.outputs_2d_ = len(classes) > 1
            self.classes_ = classes if self.outputs_2d_ else classes[0]
        return self

    def _as_labels(self, y: Input) -> Input:
        return y

    def _test_rows(self, X: Input) -> Input:
        check_is_fitted(self)
        if X is None or _is_source(X):
            return X
        if _is_source(self._train) and np.ndim(X) > 2:  # images, as the train rows may be
            return X
        return validate_data(self, X, accept_sparse="csr", reset=False)

    def _predict(self, X: Input, **options: Any) -> Result:
        X = self._test_rows(X)
        options |= {"labels": self._labels, **self._voting(), **self._running()}
        if X is None:
            result = api.vote(self._search(None, self.n_neighbors), **options)
        else:
            if _is_source(X):  # its features alone: a group's own labels are none of our business
                X = Dataset("X", open_nodes(X, "X", self.storage_options or {}), hides_labels=True)
            result = api.predict(self._train, X, metric=self.effective_metric_, **options)
        return _all_valid(result)

    def _search(self, X: Input, k: int) -> Result:
        metric = self.effective_metric_
        return _all_valid(api.neighbors(self._train, X, k=k, metric=metric, **self._running()))

    def kneighbors(
        self, X: Input = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Array | tuple[Array, Array]:
        """Return each row's neighbours and their distances; without X, each train row's."""
        found = self._search(
            self._test_rows(X), self.n_neighbors if n_neighbors is None else n_neighbors
        )
        return (found.distances, found.indices) if return_distance else found.indices

    def kneighbors_graph(
        self, X: Input = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Return the neighbours as a sparse matrix of ones or, with mode="distance", distances."""
        if mode not in ("connectivity", "distance"):
            raise InputError(f"mode is {mode!r}, but it must be 'connectivity' or 'distance'.")
        distances, indices = self.kneighbors(X, n_neighbors)
        entries = distances if mode == "distance" else np.ones(distances.shape)
        starts = np.arange(len(indices) + 1) * indices.shape[1]
        shape = len(indices), self.n_samples_fit_
        return csr_matrix((entries.ravel(), indices.ravel(), starts), shape=shape)


def _all_valid(result: Result) -> Result:
    # An estimator has no `valid` to return, so a fill must not pass for a prediction.
    for name, valid in result.arrays.items():
        if name.rpartition("/")[2] == "valid" and not valid.all():
            raise InputError(
                f"Row {np.argmin(valid)} of X has NaN or infinity, or no neighbour with any "
                "weight. Mend it, or use knnpipe.predict, which marks such rows."
            )
    return result


class KNeighborsClassifier(ClassifierMixin, _KNeighbors):
    """Exact k-nearest-neighbour classification, with scikit-learn's parameters.

    Args:
        n_neighbors: The number of neighbours that vote.
        weights: "uniform", "distance", "softmax", "scarches", or a function of the distances.
        algorithm: Accepted and ignored: every search is exact.
        leaf_size: Accepted and ignored.
        p: 1 or 2, for the Minkowski metric.
        metric: "minkowski", "euclidean", "manhattan", "cosine" or "dot".
        metric_params: Must be None.
        n_jobs: The number of threads. By default, a current Dask client or else every core.
        temperature: T, for softmax weights.
        memory: A cap on what a call adds to the process, such as "1GiB".
        storage_options: Passed to fsspec, for sources that are URLs.
    """

    _regresses = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _as_labels(self, y: Input) -> Input:
        if y is None or _is_source(y):
            return y
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        if y.ndim == 2 and y.shape[1] > 1:
            return {str(output): column for output, column in enumerate(y.T)}
        if y.ndim == 2:
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=3)
        return y

    def _outputs(self, X: Input, **options: Any) -> list[Result]:
        result = self._predict(X, **options)
        return [result[name] for name in self._labels] if self.outputs_2d_ else [result]

    def predict(self, X: Input) -> Array:
        """Return each row's label. With X None, each train row is predicted from the others."""
        labels = [output.labels for output in self._outputs(X)]
        return np.column_stack(labels) if self.outputs_2d_ else np.asarray(labels[0])

    def predict_proba(self, X: Input) -> Array | list[Array]:
        """Return each class's share of the vote, in the order of `classes_`."""
        shares = [output.proba for output in self._outputs(X, proba=True)]
        return shares if self.outputs_2d_ else np.asarray(shares[0])


class KNeighborsRegressor(RegressorMixin, _KNeighbors):
    """Exact k-nearest-neighbour regression. Its parameters are `KNeighborsClassifier`'s."""

    _regresses = True

    def predict(self, X: Input) -> Array:
        """Return each row's targets. With X None, each train row is predicted from the others."""
        return np.asarray(self._predict(X).values)
