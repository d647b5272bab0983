"""Weights, class weights, regression, scores, several columns and `vote`, beside scikit-learn."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.utils.class_weight import compute_class_weight

import knnpipe
import oracle
from helpers import assert_refused, normal, open_result, run, summary_of

TRAIN, TEST = normal(700, 6, dtype=float), normal(120, 6, seed=1, dtype=float)
LABELS, TRUTH = (np.argmax(rows + np.arange(6) / 3, axis=1) * 2 for rows in (TRAIN, TEST))
TARGETS, TRUE_TARGETS = TRAIN[:, :3] ** 2, TEST[:, :3] ** 2
WEIGHTS = {
    "uniform": "uniform",
    "distance": "distance",
    "softmax": lambda d: np.exp(-d / 0.07),
    "scarches": lambda d: np.exp(-d * d.var(axis=1, keepdims=True) / 4),
}


def predict(**options):
    return knnpipe.predict(TRAIN, TEST, **{"labels": LABELS, "k": 9} | options)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_every_metric_weighting_and_output_agrees(small_pieces, metric, weights):
    options = {"metric": metric, "weights": weights}
    theirs = {"n_neighbors": 9, "metric": metric, "weights": WEIGHTS[weights]}
    classifier = KNeighborsClassifier(**theirs).fit(TRAIN, LABELS)
    result = predict(**options, proba=True, save_neighbors=True)
    assert_array_equal(result.labels, classifier.predict(TEST))
    assert_allclose(result.proba, classifier.predict_proba(TEST), atol=1e-12)
    assert_array_equal(result.confidence, result.proba.max(axis=1))
    distances, indices = classifier.kneighbors(TEST)
    assert_array_equal(result.indices, indices)
    assert_allclose(result.distances, distances, atol=1e-12)
    for targets in (TARGETS, TARGETS[:, 0], TARGETS[:, :1]):
        expected = KNeighborsRegressor(**theirs).fit(TRAIN, targets).predict(TEST)
        found = predict(**options, labels=targets, regress=True).values
        assert_allclose(found, expected, atol=1e-12, strict=True)


def test_an_exact_copy_takes_all_the_weight():
    query = normal(1, 30)
    train = np.vstack([query + 1e-5, query - 1e-5, query])
    result = knnpipe.predict(train, query, labels=["a", "a", "b"], k=3, weights="distance")
    assert (result.labels[0], result.confidence[0]) == ("b", 1)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "softmax", "temperature": 1e-300},
        {"weights": "softmax", "temperature": 1e-9, "metric": "dot"},
        {"weights": "scarches"},
    ],
)
def test_the_sharpest_weights_leave_the_nearest_neighbor(options):
    train, test = TRAIN * 1e140, TEST * 1e140
    result = knnpipe.predict(train, test, labels=LABELS, **options, save_neighbors=True)
    assert_array_equal(result.labels, LABELS[result.indices[:, 0]])
    assert (result.confidence == 1).all()


@pytest.mark.parametrize("given", ["balanced", {0: 5, 10: 0.25}, '{"0": 5, "10.0": 0.25}'])
def test_class_weights(given):
    classes, plain = np.unique(LABELS), predict(proba=True, weights="distance")
    weights = compute_class_weight("balanced", classes=classes, y=LABELS)
    if given != "balanced":
        weights = np.array([5, 1, 1, 1, 1, 0.25])
    expected = plain.proba * weights / (plain.proba @ weights)[:, None]
    result = predict(proba=True, weights="distance", class_weight=given)
    assert_allclose(result.proba, expected, atol=1e-12)
    assert_array_equal(result.labels, classes[expected.argmax(axis=1)])
    assert (result.labels != plain.labels).any()


def test_rows_below_the_least_confidence_abstain_and_count_as_wrong():
    plain, result = predict(k=10), predict(k=10, min_confidence=0.6, test_labels=TRUTH)
    sure = plain.confidence >= 0.6
    assert 0.6 in plain.confidence
    assert_array_equal(result.valid, sure)
    assert_array_equal(result.labels, np.where(sure, plain.labels, -1))
    assert result.accuracy == np.mean(sure & (plain.labels == TRUTH))
    assert (result.summary["rows_abstained"], result.summary["rows_invalid"]) == ((~sure).sum(), 0)
    assert predict(labels=LABELS > 4, min_confidence=1).labels.dtype == np.int8


def test_many_classes_cost_no_row_for_each(tmp_path):
    train, test, labels = normal(40_000, 4), normal(5000, 4, seed=1), np.arange(40_000) % 20_000
    options = {"labels": labels, "test_labels": labels[:5000], "weights": "distance", "workers": 1}
    knnpipe.predict(train, test[:1], labels=labels)  # the compiler is not what is measured
    tracemalloc.start()
    result = knnpipe.predict(train, test, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000 * 20_000 / 5  # a fifth of a byte for each row and class
    assert result.recall.shape == (20_000,)
    assert "confusion" not in result.arrays


def test_scores_of_classes(small_pieces, tmp_path):
    labels, truth = np.arange(700) % 12, np.arange(120) % 13  # 12 is in no train row
    options = {"labels": labels, "test_labels": truth, "k": 60, "weights": "distance"}
    result = predict(**options, proba=True, out=tmp_path / "pred.zarr")
    stored, found = xarray.open_zarr(tmp_path / "pred.zarr").load(), result.labels[:]
    assert stored.proba.dims == ("sample", "class")
    assert result.accuracy == metrics.accuracy_score(truth, found)
    proba = np.pad(result.proba[:], [(0, 0), (0, 1)], constant_values=-1)
    assert result.summary["top5_accuracy"] == metrics.top_k_accuracy_score(truth, proba, k=5)
    assert_array_equal(stored.confusion, metrics.confusion_matrix(truth, found, labels=range(12)))
    by_class = {"labels": range(12), "average": None, "zero_division": np.nan}
    assert_allclose(stored.precision, metrics.precision_score(truth, found, **by_class))
    assert_allclose(stored.recall, metrics.recall_score(truth, found, **by_class))
    assert result.summary["confusion"] == stored.confusion.values.tolist()


@pytest.mark.parametrize("offset", [0, 1.7e9])
@pytest.mark.parametrize("columns", [0, slice(3)])
def test_scores_of_regression(small_pieces, columns, offset):
    targets, truth = TARGETS[:, columns] + offset, TRUE_TARGETS[:, columns] + offset
    result = predict(labels=targets, test_labels=truth, regress=True)
    assert_allclose(result.summary["rmse"], metrics.root_mean_squared_error(truth, result.values))
    assert_allclose(result.summary["r2"], metrics.r2_score(truth, result.values))


def test_regression_skips_missing_targets_and_marks_invalid_rows():
    targets, test = TARGETS.copy(), TEST.copy()
    targets[::2, 1] = test[5, 0] = np.nan
    result = knnpipe.predict(TRAIN, test, labels=targets, regress=True)
    expected = KNeighborsRegressor().fit(TRAIN[1::2], TARGETS[1::2]).predict(TEST)
    expected[5] = np.nan
    assert_allclose(result.values, expected)
    assert np.flatnonzero(~result.valid).tolist() == [5]


def add_columns(data):
    for name, rows in (("train.zarr", data.train), ("test.zarr", data.test)):
        sign = np.where(rows[:, 0] > 0, "up $x^$", "down").astype("T")
        zarr.open_group(name).create_array("sign", data=sign)
    return np.where(data.train[:, 0] > 0, "up $x^$", "down")


def test_several_columns_from_one_search(data):
    signs = add_columns(data)
    flags = [
        "--labels",
        "train.zarr/y",
        "--labels",
        "train.zarr/sign",
        "--save-neighbors",
        "--proba",
    ]
    summary = summary_of(*data.command, *flags)
    for name, labels in (("y", data.labels), ("sign", signs)):
        oracle.assert_predictions(
            open_result(f"pred.zarr/{name}"), data.train, labels, data.test, 5
        )
        alone = knnpipe.predict("train.zarr", "test.zarr", labels=f"train.zarr/{name}")
        assert summary["columns"][name]["accuracy"] == alone.accuracy > 0.7
        assert xarray.open_zarr("pred.zarr", group=name).proba.shape == (150, len(alone.classes))
    assert set(xarray.open_zarr("pred.zarr")) == {"valid", "indices", "distances"}
    assert "\nsign\nAccuracy" in run(*data.command, *flags, "--overwrite").stdout

    for labels in ({"y": data.labels, "sign": signs}, ["train.zarr/y", Path("train.zarr/sign")]):
        result = knnpipe.predict("train.zarr", "test.zarr", labels=labels)
        assert result["sign"].accuracy == summary["columns"]["sign"]["accuracy"]
    Path("job.toml").write_text('labels = ["train.zarr/y", "train.zarr/sign"]\noverwrite = true')
    assert summary_of(*data.command, "--config", "job.toml")["columns"] == summary["columns"]


def test_a_row_that_lacks_any_label_is_no_neighbor(caplog):
    labels = {"whole": LABELS, "holed": np.where(TRAIN[:, 0] > 0, np.nan, LABELS)}
    result = predict(labels=labels, save_neighbors=True)
    oracle.assert_neighbors(result, TRAIN, TEST, 9, usable=TRAIN[:, 0] <= 0)
    assert "lacks any one of its labels" in caplog.text


def test_the_confusion_plot_keeps_names_as_text(data):
    add_columns(data)
    done = run(*data.command, "--labels", "train.zarr/sign", "--plot", "confusion.svg")
    assert done.returncode == 0, done.stderr
    assert "up $x^$" in Path("confusion.svg").read_text()


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"k": 20},
        {"k": 3, "weights": "scarches", "proba": True, "test_labels": TRUTH},
        {"k": 7, "labels": LABELS.astype(str), "class_weight": "balanced", "min_confidence": 0.5},
        {"k": 4, "labels": TARGETS, "regress": True, "weights": "distance"},
    ],
)
def test_vote_equals_predict(small_pieces, tmp_path, options, stored):
    test = TEST.copy()
    test[40] = np.nan
    out = tmp_path / "nn.zarr" if stored else None
    saved = knnpipe.neighbors(TRAIN, test, k=20, metric="cosine", out=out)
    expected = knnpipe.predict(TRAIN, test, metric="cosine", **{"labels": LABELS} | options)
    for given in {saved, out or saved}:
        result = knnpipe.vote(given, **{"labels": LABELS} | options)
        assert result.arrays.keys() == expected.arrays.keys()
        for name, array in expected.arrays.items():
            assert_array_equal(result.arrays[name], array, strict=True)
        assert (result.accuracy, result.summary["rows_invalid"]) == (expected.accuracy, 1)


def test_in_a_vote_missing_labels_do_not_count():
    saved = knnpipe.neighbors([[0], [1], [2], [10], [11], [12]], [[0], [12]], k=3)
    labels = [None, "a", "b", None, None, None]
    result = knnpipe.vote(saved, labels, k=3, weights="distance", proba=True)
    assert (result.labels.tolist(), result.valid.tolist()) == (["a", ""], [True, False])
    assert_allclose(result.proba, [[2 / 3, 1 / 3], [np.nan, np.nan]])


def test_the_vote_command_and_what_it_refuses(data):
    summary_of("neighbors", *data.command[1:5], "--out", "nn.zarr", "-k", 8, "--metric", "dot")
    command = ["vote", "--neighbors", "nn.zarr", "--labels", "train.zarr/y", "--quiet"]
    command += ["--out", "pred.zarr"]
    assert_refused(run(*command, "-k", 9), "nn.zarr has 8 neighbours", "-k 8")
    assert_refused(run(*command[:4], "test.zarr/y", *command[5:]), "150 labels", "600 rows")
    assert_refused(run(*command, "--weights", "distance"), "dot", "softmax")
    assert_refused(run(*command, "--neighbors", "train.zarr"), "train.zarr holds no neighbours")
    assert_refused(run(*command, "--out", "nn.zarr", "--overwrite"), "overlaps")
    for array in ("indices", "distances"):
        shutil.copytree("nn.zarr", array)
        Path(array, array, "c/0/0").unlink()
        assert_refused(run(*command, "--neighbors", array), "lost", "Search again")
    summary = summary_of(*command, "--test-labels", "test.zarr/y", "-k", 3)
    assert (
        summary["accuracy"]
        == knnpipe.predict("train.zarr", "test.zarr", k=3, metric="dot").accuracy
    )
    json.loads(Path("pred.zarr/zarr.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "l2"}, "one of euclidean, cosine"),
        ({"metric": "dot", "weights": "distance"}, "dot metric"),
        ({"temperature": 0}, "above 0"),
        ({"min_confidence": 60}, "from 0 to 1"),
        ({"regress": True, "proba": True}, "do not go together"),
        ({"regress": True, "labels": LABELS.astype(str)}, "needs one or more numbers"),
        ({"regress": True, "labels": np.where(LABELS, 0, np.inf)}, "beyond the limit"),
        ({"regress": True, "labels": TARGETS, "test_labels": TRUTH}, "same targets"),
        ({"class_weight": {1: 2}}, "names 1, which is no class"),
        ({"class_weight": {0: -1}}, "0 or more"),
        ({"weights": lambda distances: -distances}, "weights function"),
        ({"k": [1, 3]}, "Only tune"),
        ({"labels": {"../up": LABELS}}, "cannot name a subgroup"),
        ({"labels": {"a": LABELS, "b": LABELS}, "test_labels": TRUTH}, "for each or for none"),
        ({"plot": "scores.png"}, "Pass --test-labels"),
        ({"plot": "scores.txt", "test_labels": TRUTH}, "End its name"),
        ({"plot": "none/scores.png", "test_labels": TRUTH}, "no folder none"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(knnpipe.InputError, match=message):
        predict(**options)
