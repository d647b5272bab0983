"""The estimators, where scikit-learn's own would be used."""

import pickle

import dask.array
import numpy as np
import pytest
import sklearn.neighbors
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from helpers import normal
from knnpipe.sklearn import KNeighborsClassifier, KNeighborsRegressor

TRAIN, TEST = normal(300, 5, dtype=float), normal(40, 5, seed=1, dtype=float)
LABELS = np.array(["ant", "bee", "cat"])[np.argmax(TRAIN[:, :3], axis=1)]
PAIRS = {
    "classifier": (KNeighborsClassifier, sklearn.neighbors.KNeighborsClassifier, LABELS),
    "several outputs": (KNeighborsClassifier, sklearn.neighbors.KNeighborsClassifier, TRAIN // 2),
    "regressor": (KNeighborsRegressor, sklearn.neighbors.KNeighborsRegressor, TRAIN[:, 0] ** 2),
}


@pytest.mark.filterwarnings("default")
@parametrize_with_checks([KNeighborsClassifier(), KNeighborsRegressor()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"n_neighbors": 8, "weights": "distance", "p": 1, "n_jobs": -1, "leaf_size": 3},
        {
            "metric": "cosine",
            "weights": lambda distances: 1 / (1 + distances),
            "algorithm": "brute",
        },
    ],
)
@pytest.mark.parametrize("pair", PAIRS)
def test_every_method_agrees(pair, parameters):
    *kinds, labels = PAIRS[pair]
    ours, theirs = (kind(**parameters).fit(TRAIN, labels) for kind in kinds)
    assert theirs.get_params().keys() <= ours.get_params().keys()
    for rows in (TEST, None):
        if pair == "regressor":
            assert_allclose(ours.predict(rows), theirs.predict(rows))
        else:
            assert_array_equal(ours.predict(rows), theirs.predict(rows), strict=True)
            shares = [model.predict_proba(rows) for model in (ours, theirs)]
            assert_allclose(*(np.column_stack(share) for share in shares), atol=1e-12)
        assert_allclose(ours.kneighbors(rows, 3), theirs.kneighbors(rows, 3), atol=1e-12)
        graphs = (
            model.kneighbors_graph(rows, mode="distance").toarray() for model in (ours, theirs)
        )
        assert_allclose(*graphs, atol=1e-12)


def test_in_a_pipeline_in_a_grid_search():
    grid = {"kneighborsclassifier__n_neighbors": [1, 5, 15]}
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), kind()), grid).fit(TRAIN, LABELS)
        for kind in PAIRS["classifier"][:2]
    )
    assert_array_equal(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])


@pytest.mark.parametrize(
    "arguments",
    [
        lambda data: ["train.zarr"],
        lambda data: ["train.zarr/X", "train.zarr/y"],
        lambda data: [zarr.open_array("train.zarr/X"), data.labels],
        lambda data: [dask.array.from_zarr("train.zarr/X"), dask.array.from_zarr("train.zarr/y")],
    ],
)
def test_sources_stay_on_disk_even_in_a_pickle(data, arguments):
    pickled = pickle.dumps(KNeighborsClassifier().fit(*arguments(data)))
    assert len(pickled) < data.train.nbytes / 2
    model, expected = pickle.loads(pickled), KNeighborsClassifier().fit(data.train, data.labels)
    assert (model.classes_.tolist(), model.n_features_in_) == ([0, 1, 2], 8)
    for rows in (data.test, "test.zarr"):
        assert_array_equal(model.predict(rows), expected.predict(data.test))


def test_what_it_cannot_do_is_refused(data):
    with pytest.raises(ValueError, match="p=1 or p=2"):
        KNeighborsClassifier(p=3).fit(TRAIN, LABELS)
    zarr.open_array("test.zarr/X")[3] = np.nan
    with pytest.raises(ValueError, match="Row 3 of X"):
        KNeighborsClassifier().fit("train.zarr").predict("test.zarr")
