"""Single-cell data, as anndata writes it."""

import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray

import knnpipe
from formats import assert_neighbors, whole_numbers

pytestmark = pytest.mark.usefixtures("in_tmp_path")
GENES = [f"gene{n}" for n in range(8)]
TYPES = np.array(["T cell", "B cell", "NK"], object)


def counts(rows, seed):
    values = whole_numbers(rows, seed=seed)
    return np.where(values > 50, values, 0)


ATLAS, QUERY = counts(200, 0), counts(60, 1)
CODES = np.where(np.arange(200) % 5 == 0, -1, np.arange(200) % 3)


@pytest.fixture(params=["h5ad", "zarr2", "zarr3"])
def write(request):
    def write(name, values, genes=GENES, form=np.asarray, **columns):
        obs = pd.DataFrame(columns, index=[f"{name}-{n}" for n in range(len(values))])
        data = anndata.AnnData(form(values), obs, pd.DataFrame(index=genes))
        data.obsm["X_pca"], data.layers["counts"] = values[:, :3], form(values)
        path = f"{name}.{request.param[:4]}"
        settings = {"zarr_write_format": 3 if request.param == "zarr3" else 2}
        with (
            warnings.catch_warnings(action="ignore"),
            anndata.settings.override(allow_write_nullable_strings=True, **settings),
        ):
            writer = data.write_h5ad if request.param == "h5ad" else data.write_zarr
            writer(path, convert_strings_to_categoricals=False)
        return path

    return write


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix], ids=["dense", "csr"])
def test_matrices(write, form, small_pieces):
    atlas, query = write("atlas", ATLAS, form=form), write("query", QUERY, form=form)
    for inside, width in [("", 8), ("/layers/counts", 8), ("/obsm/X_pca", 3)]:
        found = knnpipe.neighbors(atlas + inside, query + inside, workers=2)
        assert_neighbors(found, ATLAS[:, :width], QUERY[:, :width], 5)
        assert found.obs_names.tolist() == [f"query-{n}" for n in range(60)]


def test_label_columns_and_joining_back(write):
    names = np.where(CODES < 0, None, TYPES[CODES])
    columns = {
        "category": pd.Categorical(names),
        "numbers": pd.Categorical.from_codes(CODES, [30, 10, 20]),
        "nullable": pd.array(np.where(CODES < 0, None, CODES), "Int32"),
        "flag": pd.array(np.where(CODES < 0, None, CODES > 0), "boolean"),
        "string": pd.array(names, "string"),
        "plain": TYPES[CODES],
    }
    atlas, query = write("atlas", ATLAS, **columns), write("query", QUERY)
    kept = np.flatnonzero(CODES >= 0)
    nearest = kept[knnpipe.neighbors(ATLAS[kept], QUERY, k=1).indices[:, 0]]
    labels = [f"{atlas}/obs/{name}" for name in columns]
    knnpipe.predict(atlas, query, labels=labels, k=1, out="pred.zarr")
    for name, column in columns.items():
        result = xarray.open_zarr("pred.zarr", group=name)
        assert result.labels.values.tolist() == np.asarray(column, object)[nearest].tolist()
        assert result.labels.obs_names.values.tolist() == [f"query-{n}" for n in range(60)]
    assert result.classes.values.tolist() == sorted(TYPES)


def test_names_pass_through_saved_neighbours_and_a_conversion(write):
    atlas, query = write("atlas", ATLAS, kind=pd.Categorical(TYPES[CODES])), write("query", QUERY)
    knnpipe.convert(query, "copy.zarr")
    for out in (None, "nn.zarr"):
        found = knnpipe.neighbors(atlas, "copy.zarr", out=out)
        result = knnpipe.vote(out or found, f"{atlas}/obs/kind")
        assert result.obs_names[-1] == "query-59"


def test_genes_in_another_order_are_aligned_or_refused(write, caplog):
    atlas, order = write("atlas", ATLAS), [3, 1, 7, 0, 2, 6, 5, 4]
    query = write("query", QUERY[:, order], np.take(GENES, order), scipy.sparse.csr_matrix)
    assert_neighbors(knnpipe.neighbors(atlas, query), ATLAS, QUERY, 5)
    assert "in the order of" in caplog.text
    other = write("other", QUERY, [*GENES[:7], "ENSG7"])
    with pytest.raises(knnpipe.InputError, match="lacks the features gene7"):
        knnpipe.neighbors(atlas, other)
    assert_neighbors(knnpipe.neighbors(atlas, other, by_position=True), ATLAS, QUERY, 5)
    found = knnpipe.neighbors(atlas, other, features=GENES[:7])
    assert_neighbors(found, ATLAS[:, :7], QUERY[:, :7], 5)


@pytest.mark.parametrize("write", ["h5ad"], indirect=True)
@pytest.mark.parametrize("part", ["X/indices", "X/indptr", "obs/kind/codes"])
def test_numbers_that_point_nowhere_are_refused(write, part):
    atlas = write("atlas", ATLAS, form=scipy.sparse.csr_matrix, kind=pd.Categorical(CODES))
    with h5py.File(atlas, "r+") as file:
        file[part][7] = 120
    with pytest.raises(knnpipe.InputError, match=r"atlas\.h5ad/"):
        knnpipe.predict(atlas, QUERY, labels=f"{atlas}/obs/kind")


def test_csc_is_refused_with_the_way_out(write):
    with pytest.raises(knnpipe.InputError, match="tocsr"):
        knnpipe.neighbors(write("atlas", ATLAS, form=scipy.sparse.csc_matrix))
