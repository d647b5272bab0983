"""One search scores every k and fold as separate runs of `predict` would."""

from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose
from sklearn.metrics import r2_score, root_mean_squared_error
from sklearn.model_selection import KFold, LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor

import knnpipe
import oracle
from helpers import assert_refused, normal, run, summary_of

# Few different values, so that ties abound; and in order of a column, so that folds differ.
ROWS = (normal(403, 5) * [1, 2, 3, 4, 5]).round()
ROWS = ROWS[np.argsort(ROWS[:, 4], kind="stable")]
LABELS = (ROWS[:, 0] + normal(403, 1, seed=1)[:, 0] > 0) + (ROWS[:, 4] > 4) * 2
GROUPS = np.array(["north", "east", "south", "west"])[np.arange(403) // 7 % 4]
KS = [1, 2, 5, 16]
SPLITS = {
    "folds": ({"folds": 5}, np.array_split(np.arange(403), 5)),
    "shuffled": (
        {"folds": 3, "shuffle": True, "seed": 7},
        [held for _, held in KFold(3, shuffle=True, random_state=7).split(ROWS)],
    ),
    "groups": (
        {"groups": zarr.create_array({}, data=GROUPS.astype("T"), chunks=(150,))},
        [held for _, held in LeaveOneGroupOut().split(ROWS, groups=GROUPS)],
    ),
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metric": "cosine", "weights": "distance"},
        {"standardize": True},
        {"class_weight": "balanced"},
    ],
    ids=str,
)
@pytest.mark.parametrize("split", SPLITS)
def test_each_fold_equals_a_separate_predict(small_pieces, split, options):
    how, folds = SPLITS[split]
    tuned = knnpipe.tune(ROWS, labels=LABELS, k=KS, **how, **options)
    assert [result["k"] for result in tuned.results] == KS
    for result in tuned.results:
        accuracies = []
        for held in folds:
            kept = np.delete(np.arange(403), held)
            labels = {"labels": LABELS[kept], "test_labels": LABELS[held], "k": result["k"]}
            accuracies.append(knnpipe.predict(ROWS[kept], ROWS[held], **labels, **options).accuracy)
        assert result["fold_accuracies"] == accuracies
        assert_allclose(result["accuracy"], np.average(accuracies, weights=list(map(len, folds))))
    assert tuned.summary["rows_invalid"] == 0


def test_by_default_each_row_is_left_out(small_pieces):
    labels, labelled = np.where(np.arange(403) % 5, LABELS, np.nan), np.arange(403) % 5 > 0
    for result in knnpipe.tune(ROWS, labels=labels, k=KS).results:
        winners, _ = oracle.vote(labels, oracle.nearest(ROWS, None, result["k"], labelled)[0])
        assert result["accuracy"] == np.mean((winners == labels)[labelled])


def test_leaving_one_out_standardizes_by_the_whole_train_set():
    saved = knnpipe.neighbors(ROWS, k=5, standardize=True)
    [result] = knnpipe.tune(ROWS, labels=LABELS, k=5, standardize=True).results
    assert result["accuracy"] == knnpipe.vote(saved, LABELS, test_labels=LABELS).accuracy


def test_a_tie_goes_to_the_smallest_k():
    rows = np.repeat([0.0, 100.0], 20) + np.arange(40) / 100
    tuned = knnpipe.tune(rows, labels=rows > 50, k=[9, 3, 5])
    assert (tuned.best_k, {result["accuracy"] for result in tuned.results}) == (3, {1})


def test_regression():
    rows = normal(300, 3, dtype=float)
    targets = rows[:, 0] + normal(300, 1, seed=1)[:, 0]
    tuned = knnpipe.tune(rows, labels=targets, regress=True, k=[1, 10, 200], folds=4)
    for result in tuned.results:
        found = cross_val_predict(KNeighborsRegressor(result["k"]), rows, targets, cv=4)
        assert_allclose(result["rmse"], root_mean_squared_error(targets, found))
        assert_allclose(result["r2"], r2_score(targets, found))
    assert tuned.best_k == 10


def test_the_command(data):
    command = ["tune", "--train", "train.zarr", "-k", "1,3,10"]
    summary = summary_of(*command, "--test", "test.zarr")
    accuracies = {k: knnpipe.predict("train.zarr", "test.zarr", k=k).accuracy for k in (1, 3, 10)}
    assert summary["results"] == [{"k": k, "accuracy": a} for k, a in accuracies.items()]
    assert summary["best_k"] == max(accuracies, key=accuracies.get)

    done = run(*command, "--folds", 4, "--plot", "k.png")
    best = knnpipe.tune("train.zarr", k=[1, 3, 10], folds=4).best_k
    assert [line.split()[0] for line in done.stdout.splitlines() if "best" in line] == [str(best)]
    assert Path("k.png").read_bytes().startswith(b"\x89PNG")
    assert len(summary_of(*command[:3])["results"]) == 8


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--folds", 3, "--test", "test.zarr"], "do not go together"),
        (["--shuffle"], "Give --folds too"),
        (["--folds", 601], "only 600 rows"),
        (["--folds", 2, "-k", 301], "only 300 rows"),
        (["-k", "1,x"], "as in 1,3,5"),
        (["--groups", "test.zarr/y"], "150 labels"),
        (["--test", "test.zarr/X"], "--test-labels"),
    ],
)
def test_refusals(data, flags, phrase):
    assert_refused(run("tune", "--train", "train.zarr", *flags, "--quiet"), phrase)
