"""Tables as people save them, into Zarr; and results out to tables."""

import csv
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

import formats
import knnpipe
from helpers import assert_refused, run, snapshot, summary_of
from knnpipe.sources import text_table

pytestmark = pytest.mark.usefixtures("in_tmp_path")
CLEAN = "a,b,c,kind\n1.5,2,-0.25,007\n1.125,3,1e-3,NA\n0.1,4,7,T cell\n"
VALUES, KINDS = [[1.5, 2, -0.25], [1.125, 3, 1e-3], [0.1, 4, 7]], ["007", "NA", "T cell"]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
BODY = CLEAN.partition("\n")[2]


def quoted(text, delimiter=","):
    return "".join('"' + line.replace(delimiter, '","') + '"\n' for line in text.splitlines())


def convert(text, name="t.csv", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    knnpipe.convert(name, "t.zarr", overwrite=True, **options)
    return {name: array[:] for name, array in zarr.open_group("t.zarr", mode="r").arrays()}


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "semicolons and points": CLEAN.replace(",", ";"),
    "quoted decimal commas": quoted(GERMAN, ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "quoted": quoted(CLEAN),
    "spaces": CLEAN.replace(",", ", "),
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n"),
    "blank rows": CLEAN.replace("\n", "\n,,,\n"),
    "lines of spaces": CLEAN.replace("\n", "\n  \n"),
    "a title": "Cells, batch 2\n\n" + CLEAN,
    "a padded title": "Export;;;\n;;;\nUnit:;mm;;\n" + GERMAN,
    "a sep line": "sep=;\n" + GERMAN,
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "a pandas index": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "no header": BODY,
    "no header, German": GERMAN.partition("\n")[2],
    "a title and no header": "Cells\n" + BODY,
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_it_is_saved_equals_the_clean_one(form):
    for column in [4, -1] if "no header" in form else ["Kind", -1]:
        arrays = convert(SAVED[form], label_column=column)
        assert (arrays["X"].tolist(), arrays["y"].tolist()) == (VALUES, KINDS)
        assert list(arrays.get("feature", "")) == ([] if "no header" in form else ["a", "b", "c"])


REFUSED = {
    "Row 3 of t.csv has 3 cells": CLEAN.replace("3,1e-3", "3"),
    "Row 4 of t.csv has 5 cells": CLEAN.replace("4,7", "4,7,7"),
    "Line 1 of t.csv has 3 cells": CLEAN.replace("a,b", "a"),
    "Line 1 of t.csv has 2 cells": "1,2\n" + BODY,
    "'3x' in column b": CLEAN.replace(",3,", ",3x,"),
    "'1.125,5' in column a": GERMAN.replace("1,125", "1.125,5"),
    "1.250 could have a decimal mark or a thousands": "a;b;kind\n1.250;2;x\n3.500;4;y\n",
    "could be names or data": "1.5,2x,3,a\n" + BODY,
    "Line 1 of t.csv could be names": "400,410,kind\n" + "0.5,2,a\n" * 3,
    "Column b of t.csv holds text": "a,b,kind\n1,5%,x\n2,7%,y\n",
    "says 'Total', like a row of totals": CLEAN + "2.725,9,6.751,Total\n,,,\n",
    "is not closed": CLEAN.replace("007", '"007'),
    "not UTF-8": CLEAN.replace("T cell", "Zürich").encode("cp1252"),
    "Save it as CSV UTF-8": CLEAN.encode("utf-16"),
    "two columns named a": CLEAN.replace("b,c", "a,c"),
    "t.csv has no rows": "\n",
    "no rows below": "a,b,kind\n",
}


@pytest.mark.parametrize("phrase", REFUSED)
def test_a_bad_or_unclear_table_names_the_cause_and_leaves_nothing(phrase):
    with pytest.raises(knnpipe.InputError) as error:
        convert(REFUSED[phrase], label_column=-1)
    assert phrase in str(error.value)
    assert list(snapshot(".")) == ["t.csv"]


def test_a_class_may_be_named_total():
    assert convert(CLEAN + "1,2,3,total\n" * 2, label_column="kind")["X"].shape == (5, 3)


def test_options_settle_what_is_unclear():
    assert convert("a;b\n1.250;2\n3.500;4\n", decimal=".")["X"].tolist() == [[1.25, 2], [3.5, 4]]
    assert convert("400,410\n1,2\n", header="yes")["X"].tolist() == [[1, 2]]
    assert convert("0,1\n5,2\n", header="no")["X"].tolist() == [[0, 1], [5, 2]]
    assert convert("0,1,2\n5.5,2,1\n")["X"].tolist() == [[5.5, 2, 1]]
    assert convert("1,2,3\n5.5,2,1\n")["X"].shape == (2, 3)
    assert convert(CLEAN, exclude="kind,b")["X"].shape == (3, 2)
    targets = convert(GERMAN, label_column="a", features="b,c", regress=True)["y"]
    assert targets.tolist() == [1.5, 1.125, 0.1]


@pytest.mark.parametrize("labels", [["1", "-20", ""], ["1", "01", ""], ["a,b", 'c"d', ""]], ids=str)
def test_labels_stay_as_typed_and_empty_cells_are_missing(labels):
    frame = pd.DataFrame({"a": [0, 10, 20, np.nan], "y": [*labels, labels[0]]})
    convert(gzip.compress(frame.to_csv(index=False).encode()), "t.csv.gz")
    result = knnpipe.predict("t.zarr", [[0], [10], [20]], k=1, drop_invalid=True)
    assert list(map(str, result.labels)) == [labels[0], labels[1], labels[1]]
    assert result.labels.dtype.kind == ("i" if "-20" in labels else "T")
    assert xarray.open_zarr("t.zarr").X.feature.values.tolist() == ["a"]


def test_a_long_table_keeps_every_bit_and_looks_at_every_label(monkeypatch):
    monkeypatch.setattr(text_table, "_BLOCK_BYTES", 4096)
    monkeypatch.setattr(text_table, "_HEAD_BYTES", 1024)
    values, labels = np.random.default_rng(0).standard_normal((3000, 4)), ["1"] * 2999 + ["001"]
    text = pd.DataFrame(values).assign(kind=labels).to_csv().replace("\n2000,", "\n,,,,,\n2000,")
    arrays = convert(text, label_column="kind")
    np.testing.assert_array_equal(arrays["X"], values)
    assert arrays["y"].tolist() == labels


def test_several_inputs_are_aligned_and_joined():
    Path("one.csv").write_text(CLEAN)
    Path("two.tsv").write_text("kind\tc\tb\ta\n5\t3\t2\t1\n")
    assert (
        summary_of("convert", "one.csv", "two.tsv", "--label-column", "kind", "--out", "t.zarr")[
            "rows"
        ]
        == 4
    )
    group = zarr.open_group("t.zarr", mode="r")
    assert (group["X"][:].tolist(), group["y"][:].tolist()) == ([*VALUES, [1, 2, 3]], [*KINDS, "5"])
    assert_refused(run("convert", "one.csv", "--out", "t.zarr"), "--overwrite")
    with pytest.raises(knnpipe.InputError, match="written by knnpipe convert"):
        knnpipe.neighbors(np.eye(9), out="t.zarr", overwrite=True)


def test_idx_images_with_labels_from_another_file():
    images = formats.whole_numbers(30, 12).astype("u1").reshape(30, 3, 4)
    formats.idx(images, "images-idx3-ubyte.gz")
    Path("labels.csv").write_text("digit\n" + "".join(f"{n}\n" for n in range(30)))
    for labels in (formats.idx(np.arange(30, dtype="u1"), "labels.idx1-ubyte"), "labels.csv"):
        knnpipe.convert("images-idx3-ubyte.gz", "t.zarr", labels=labels, overwrite=True)
        group = zarr.open_group("t.zarr", mode="r")
        assert (group["X"].dtype, group["y"][:].tolist()) == (np.uint8, list(range(30)))
        np.testing.assert_array_equal(group["X"][:], images.reshape(30, 12))
    with pytest.raises(knnpipe.InputError, match="has 29 labels"):
        knnpipe.convert("images-idx3-ubyte.gz", "u.zarr", labels=np.arange(29))


def test_a_result_as_a_table_and_no_label_runs_as_a_formula():
    names = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1", "-1", "007", 'a,"b"\nc', "CD4+"]
    rows = np.arange(10.0)[:, None]
    test = np.append(rows, [[np.nan]], axis=0)
    knnpipe.predict(rows, test, labels=names, k=1, proba=True, save_neighbors=True, out="p.zarr")
    for out in ("p.csv", "p.tsv", "p.parquet"):
        assert knnpipe.convert("p.zarr", out).summary["rows"] == 11
    table = pd.read_parquet("p.parquet")
    assert table.labels[:10].tolist() == names
    assert table.labels.isna().tolist() == (~table.valid).tolist() == [False] * 10 + [True]
    assert (table["proba_007"][7], table.indices_1[3], table.distances_1[3]) == (1, 3, 0)
    for out, delimiter in [("p.csv", ","), ("p.tsv", "\t")]:
        with open(out, newline="") as file:
            cells = [row["labels"] for row in csv.DictReader(file, delimiter=delimiter)]
        assert cells == [*("'" + name for name in names[:6]), *names[6:], ""]
    for source, out, phrase in [("p.zarr", "p.csv", "--overwrite"), (rows, "q.csv", "not one")]:
        with pytest.raises(knnpipe.InputError, match=phrase):
            knnpipe.convert(source, out)


def test_several_columns_as_a_table_in_object_storage(s3):
    labels = {"=a": np.arange(600) % 2, "b": np.arange(600) % 3 == 0}
    result = knnpipe.predict("train.zarr", "test.zarr", labels=labels, out="p.zarr")
    knnpipe.convert("p.zarr", f"{s3.url}/p.csv", storage_options=s3.options)
    with s3.files.open(f"{s3.url}/p.csv") as file:
        table = pd.read_csv(file)
    assert table["'=a/labels"].tolist() == result["=a"].labels[:].tolist()
    assert table["b/labels"].tolist() == result["b"].labels[:].tolist()


def test_a_config_saved_on_windows():
    Path("data").mkdir()
    Path("data/table.csv").write_text(CLEAN)
    text = "\ufeffinputs = ['data\\table.csv']\r\nout = 'data\\t.zarr'\r\nlabel-column = 'kind'\r\n"
    Path("c.toml").write_bytes(text.encode())
    knnpipe.convert(config="c.toml")
    assert zarr.open_array("data/t.zarr/y")[:].tolist() == KINDS
