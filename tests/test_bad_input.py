"""Bad input gets one clear line from the real program, and changes nothing on disk."""

from pathlib import Path

import numpy as np
import pytest
import zarr

import knnpipe
from helpers import assert_refused, normal, run, snapshot, write_group

ROWS, LABELS = normal(600, 8), np.arange(600) % 3


def changed(array, where, value, dtype=None):
    array = array.astype(dtype or array.dtype)
    array[where] = value
    return array


def train(*arrays):
    return lambda: write_group("train.zarr", *arrays)


def queries(*arrays):
    return lambda: write_group("test.zarr", *arrays)


def file(name, content):
    return lambda: Path(name).write_bytes(content)


def too_wide():
    zarr.create_array("wide.zarr", shape=(600, 2**22 + 1), dtype="uint8")


CASES = {
    "missing path": (None, ["--train", "trian.zarr"], ["trian.zarr does not exist", "--train"]),
    "no such array": (None, ["--labels", "train.zarr/z"], ["train.zarr/z", "--labels"]),
    "not Zarr": (Path("notes").mkdir, ["--test", "notes"], ["notes is not a Zarr"]),
    "no format": (file("notes.md", b"x"), ["--test", "notes.md"], ["notes.md is a file of no"]),
    "group without X": (
        lambda: Path("train.zarr/X").rename("train.zarr/pca"),
        [],
        ["train.zarr has no array X", "pca, y", "--train train.zarr/NAME"],
    ),
    "damaged metadata": (file("train.zarr/X/zarr.json", b"{"), [], ["train.zarr/X/zarr.json"]),
    "strange metadata": (file("train.zarr/X/zarr.json", b"{}"), [], ["Cannot read train.zarr/X"]),
    "no labels": (train(ROWS), [], ["train.zarr/X", "--labels"]),
    "widths": (queries(ROWS[:, :7]), [], ["test.zarr/X has 7", "train.zarr/X has 8"]),
    "axes": (
        lambda: (train(ROWS.reshape(-1, 2, 4), LABELS)(), queries(ROWS.reshape(-1, 4, 2))()),
        [],
        ["(4, 2)", "(2, 4)"],
    ),
    "too wide": (too_wide, ["--train", "wide.zarr"], ["4,194,305 features", "4,194,304"]),
    "label count": (train(ROWS, LABELS[1:]), [], ["train.zarr/y has 599", "600 rows"]),
    "test label count": (queries(ROWS, LABELS[1:]), [], ["test.zarr/y has 599"]),
    "one-hot labels": (train(ROWS, np.eye(3)[LABELS]), [], ["train.zarr/y", "one-hot"]),
    "empty train set": (train(ROWS[:0], LABELS[:0]), [], ["train.zarr/X has no rows"]),
    "k too large": (None, ["-k", 601], ["k is 601", "train.zarr/X", "-k 600 or less"]),
    "k zero": (None, ["-k", 0], ["k is '0'", "1 or more"]),
    "no workers": (None, ["--workers", 0], ["workers is 0"]),
    "no size": (None, ["--memory", "lots"], ["'lots'", "512MiB"]),
    "small cap": (None, ["--memory", "100MiB"], ["100MiB is too small", "Use --memory 2"]),
    "NaN": (
        train(changed(ROWS, (417, 3), np.nan), LABELS),
        [],
        ["Row 417 of train.zarr/X", "--drop-invalid"],
    ),
    "infinity": (train(changed(ROWS, 5, np.inf), LABELS), [], ["Row 5 of train.zarr/X"]),
    "too few left": (
        train(changed(ROWS, slice(3, None), np.nan), LABELS),
        ["--drop-invalid"],
        ["only 3 rows of train.zarr/X", "-k 3"],
    ),
    "none left": (train(ROWS * np.nan, LABELS), ["--drop-invalid"], ["only 0 rows"]),
    "huge floats": (
        queries(changed(ROWS, 9, -1e160, float)),
        [],
        ["Row 9 of test.zarr/X", "1e150"],
    ),
    "huge integers": (
        train(changed(ROWS, 9, 2**53 + 1, np.int64), LABELS),
        [],
        ["Row 9 of train.zarr/X holds 9007199254740993", "2^53"],
    ),
    "complex": (train(ROWS + 1j, LABELS), [], ["train.zarr/X holds complex"]),
    "text features": (queries(ROWS.astype("T")), [], ["test.zarr/X holds text"]),
    "fractional labels": (
        train(ROWS, changed(LABELS, 33, 0.5, float)),
        [],
        ["Row 33 of train.zarr/y", "0.5"],
    ),
    "fractional truth": (queries(ROWS, LABELS + 0.25), [], ["Row 0 of test.zarr/y"]),
    "no label at all": (train(ROWS, LABELS * np.nan), [], ["Every label in train.zarr/y"]),
    "labels of two kinds": (queries(ROWS, LABELS.astype(str)), [], ["test.zarr/y holds text"]),
    "damaged chunk": (file("train.zarr/X/c/4/0", b"\0" * 99), [], ["Chunk c/4/0 of train.zarr/X"]),
    "damaged labels": (file("train.zarr/y/c/0", b""), [], ["Chunk c/0 of train.zarr/y"]),
    "half written": (
        Path("train.zarr/X/c/5/0").unlink,
        [],
        ["Rows 500 to 599 of train.zarr/X", "--allow-unwritten"],
    ),
    "unknown key": (file("c.toml", b"memroy = 1"), ["--config", "c.toml"], ["c.toml", "'memory'?"]),
    "no config": (None, ["--config", "c.toml"], ["Cannot read c.toml"]),
}


@pytest.mark.parametrize("case", CASES)
def test_refusal(data, case):
    prepare, flags, phrases = CASES[case]
    if prepare:
        prepare()
    before = snapshot("."), sorted(Path().iterdir())
    assert_refused(run(*data.command, *flags, "--quiet"), *phrases)
    assert (snapshot("."), sorted(Path().iterdir())) == before


@pytest.mark.parametrize("flag", ["--train", "--test", "--out"])
def test_a_required_option_is_asked_for(data, flag):
    place = data.command.index(flag)
    assert_refused(run(*data.command[:place], *data.command[place + 2 :]), flag)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 2.5}, "k is 2.5"),
        ({"k": True}, "k is True"),
        ({"memory": "-1GiB"}, "a size"),
        ({"train": [[1, 2], [3]]}, "train is not an array"),
        ({"test": np.float32(3)}, "must be a path"),
        ({"test": ROWS[0]}, "test has 1 features"),
        ({"train": np.ma.masked_less(ROWS, 0)}, "masked"),
        ({"labels": [1, "a"] * 300}, "Row 1 of labels"),
        ({"labels": np.array([b"\xff"] * 600)}, "UTF-8"),
    ],
)
def test_python_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        knnpipe.predict(**{"train": ROWS, "test": ROWS, "labels": LABELS} | options)


def test_leaving_itself_out_leaves_one_row_fewer():
    with pytest.raises(knnpipe.InputError, match="-k 599 or less"):
        knnpipe.neighbors(ROWS, k=600)
