"""Cubes, as xarray writes them. What xarray decodes is the oracle."""

import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

import knnpipe
from formats import whole_numbers
from knnpipe import tiling
from knnpipe.tiling import Tiling

pytestmark = pytest.mark.usefixtures("in_tmp_path")
BANDS = ["red", "green", "nir"]
TRAIN, LABELS = (1 + whole_numbers(90, 3)) / 10, np.arange(90) % 4
PACKED = {"dtype": "int16", "scale_factor": 0.1, "add_offset": 0.3, "_FillValue": -9999}


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch, small_pieces):
    monkeypatch.setattr(tiling, "_LEAST_TILE", 48)


def scene():
    values = np.random.default_rng(1).uniform(0, 10, (3, 13, 11))
    values[:, :2, :3] = values[1, 12, 10] = np.nan
    coordinates = {
        "band": BANDS,
        "y": ("y", 5000 - 30.0 * np.arange(13), {"units": "metre"}),
        "x": 30.0 * np.arange(11),
        "lat": (("y", "x"), values[2] + 40),
        "spatial_ref": ((), 0, {"crs_wkt": 'PROJCS["WGS 84 / UTM zone 33N"]'}),
    }
    attributes = {"grid_mapping": "spatial_ref"}
    return xarray.DataArray(values, coordinates, ("band", "y", "x"), "reflectance", attributes)


def write(data, path="scene.zarr", zarr_format=3, **encoding):
    data = data.to_dataset() if isinstance(data, xarray.DataArray) else data
    sides = {"y": 8, "x": 4, "band": 2, "time": 1}
    key = "chunks" if path.endswith(".zarr") else "chunksizes"
    encodings = {
        name: encoding | {key: tuple(sides[axis] for axis in data[name].dims)} for name in data
    }
    with warnings.catch_warnings(action="ignore"):
        if path.endswith(".nc"):
            data.to_netcdf(path, engine="h5netcdf", encoding=encodings)
            return xarray.load_dataset(path, engine="h5netcdf")
        data.to_zarr(path, zarr_format=zarr_format, encoding=encodings)
    return xarray.open_zarr(path).load()


def predict(test, train=TRAIN, **options):
    return knnpipe.predict(train, test, labels=LABELS, save_neighbors=True, proba=True, **options)


def assert_as_if_flat(result, cube):
    cube = cube.transpose(..., "band")
    flat = predict(cube.values.reshape(-1, 3))
    for name in ("labels", "valid", "confidence", "indices", "distances", "proba"):
        assert result[name].dims[: cube.ndim - 1] == cube.dims[:-1]
        np.testing.assert_array_equal(result[name].values.ravel(), flat.arrays[name].ravel())
    for name, coordinate in cube.drop_vars("band").coords.items():
        xarray.testing.assert_identical(result.labels[name].variable, coordinate.variable)


@pytest.mark.parametrize("axes", [("band", "y", "x"), ("y", "band", "x"), ("x", "y", "band")])
@pytest.mark.parametrize(
    "storage",
    [
        PACKED,
        PACKED | {"zarr_format": 2},
        PACKED | {"path": "scene.nc", "scale_factor": np.float32(0.1), "add_offset": np.float32(3)},
        {"dtype": "float32", "_FillValue": -3.4e38},
    ],
    ids=["v3", "v2", "netcdf", "floats"],
)
def test_a_cube_keeps_its_axes_and_skips_nodata(axes, storage):
    cube = write(scene().transpose(*axes), **storage).reflectance
    done = predict(
        storage.get("path", "scene.zarr"), feature_dim="band", out="pred.zarr", workers=2
    )
    assert (done.summary["rows"], done.summary["rows_invalid"]) == (143, 7)
    assert "rows_abstained" not in done.summary
    result = xarray.open_zarr("pred.zarr")
    assert_as_if_flat(result, cube)
    assert "UTM" in result[result.labels.attrs["grid_mapping"]].attrs["crs_wkt"]


@pytest.mark.parametrize("form", ["stored", "numpy", "dask"])
def test_a_time_series_from_disk_or_from_python(form):
    days = pd.date_range("2024-03-01", periods=2, name="time")
    cube = write(xarray.concat([scene(), scene() / 2], days, coords="minimal")).reflectance
    test = {"stored": "scene.zarr/reflectance", "numpy": cube, "dask": cube.chunk(y=5)}[form]
    assert_as_if_flat(predict(test, feature_dim="band").to_xarray(), cube)


def test_a_stacked_cube_keeps_the_coordinates_of_its_rows():
    rows = scene().stack(pixel=("y", "x")).T
    rows = rows.assign_coords(zone=("pixel", pd.Categorical(["a", "b"] * 71 + ["c"])))
    result, flat = predict(rows, out="pred.zarr").to_xarray(), predict(rows.values)
    np.testing.assert_array_equal(result.labels, flat.labels)
    for name in ("y", "x", "lat", "zone"):
        np.testing.assert_array_equal(result[name], np.asarray(rows[name]))


def test_one_variable_for_each_band():
    cube = write(scene().to_dataset("band"), **PACKED)[BANDS].to_dataarray("band")
    assert_as_if_flat(predict("scene.zarr", features=BANDS).to_xarray(), cube)
    named = pd.DataFrame(TRAIN, columns=BANDS)
    assert_as_if_flat(predict("scene.zarr", named).to_xarray(), cube)
    assert_as_if_flat(predict(cube.to_dataset("band"), named).to_xarray(), cube)
    with pytest.raises(knnpipe.InputError, match="--features green,nir,red"):
        predict("scene.zarr")
    numbered = cube.assign_coords(band=["B2", "B8", "B11"])
    write(numbered.to_dataset("band"), "numbered.zarr")
    assert_as_if_flat(predict("numbered.zarr").to_xarray(), numbered)


def test_bands_are_chosen_and_aligned_by_name():
    cube = write(scene().isel(band=[2, 0, 1])).reflectance.sel(band=BANDS)
    assert_as_if_flat(predict("scene.zarr", feature_dim="band", features=BANDS).to_xarray(), cube)
    train = xarray.DataArray(TRAIN, {"band": BANDS}, ("sample", "band"))
    assert_as_if_flat(predict("scene.zarr", train, feature_dim="band").to_xarray(), cube)
    with pytest.raises(knnpipe.InputError, match=r"named bands\. The axes are"):
        predict("scene.zarr/reflectance", feature_dim="bands")


def test_nodata_adds_to_the_sources_own():
    write(scene().where(scene().x != 60, 0.3), **PACKED)
    counts = [
        predict("scene.zarr", feature_dim="band", nodata=nodata).summary["rows_invalid"]
        for nodata in (None, "none", 0)
    ]
    stored = xarray.open_zarr("scene.zarr", mask_and_scale=False).reflectance.values
    assert counts == [5, 0, np.isin(stored, [0, -9999]).any(axis=0).sum()]


def test_voting_distances_and_scores_on_a_cube():
    cube = write(scene(), **PACKED).reflectance
    expected = predict("scene.zarr", feature_dim="band").to_xarray()
    truth = expected.labels.where(expected.y > 4800, 99).where(expected.x > 0).T.rename("truth")
    truth = write(truth, "truth.zarr", dtype="uint8", _FillValue=255).truth
    share = float((truth == expected.labels).where(expected.valid).sum() / truth.count())
    knnpipe.neighbors(TRAIN, "scene.zarr", feature_dim="band", out="nn.zarr")
    voted = knnpipe.vote("nn.zarr", LABELS, test_labels="truth.zarr/truth").to_xarray()
    xarray.testing.assert_equal(voted.labels, expected.labels)
    scored = predict("scene.zarr", feature_dim="band", test_labels="truth.zarr/truth")
    assert scored.accuracy == pytest.approx(share)
    flat = knnpipe.distances(TRAIN, cube.transpose(..., "band").values.reshape(-1, 3))
    matrix = knnpipe.distances(TRAIN, "scene.zarr", feature_dim="band", out="matrix.zarr")
    assert (matrix.summary["rows_invalid"], matrix.distances.shape) == (7, (13, 11, 90))
    np.testing.assert_allclose(matrix.distances[:].reshape(143, 90), flat.distances, rtol=2e-9)


def test_a_train_cube_numbers_its_rows_as_stored():
    rows = write(scene(), **PACKED).reflectance.transpose(..., "band").values.reshape(-1, 3)
    options = {"drop_invalid": True, "k": 3}
    found = knnpipe.neighbors("scene.zarr", feature_dim="band", out="nn.zarr", **options)
    assert found.indices.shape == (13, 11, 3)
    expected = knnpipe.neighbors(rows, **options).indices
    np.testing.assert_array_equal(found.indices[:].reshape(-1, 3), expected)
    with pytest.raises(knnpipe.InputError, match="sample at y 0, x 0 of"):
        knnpipe.neighbors("scene.zarr", feature_dim="band", workers=1)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_absent_tile_is_refused_unless_it_reads_as_nodata(zarr_format):
    cube = xarray.DataArray(np.ones((3, 20, 16)), dims=("band", "y", "x"), name="v")
    encoding = {"v": PACKED | {"chunks": (3, 10, 8)}}
    cube.to_dataset().to_zarr(
        "s.zarr", zarr_format=zarr_format, encoding=encoding, consolidated=False
    )
    if zarr_format == 2:
        shutil.move("s.zarr/v/0.1.0", "lost")
        assert predict("s.zarr", feature_dim="band").summary["rows_invalid"] == 80
    else:  # xarray leaves Zarr's own fill value at 0
        shutil.move("s.zarr/v/c/0/1/0", "lost")
        with pytest.raises(knnpipe.InputError, match="samples from y 10, x 0 of"):
            predict("s.zarr", feature_dim="band")


def test_a_cubes_result_as_a_table():
    write(scene(), **PACKED)
    expected = predict("scene.zarr", feature_dim="band", out="pred.zarr").to_xarray()
    knnpipe.convert("pred.zarr", "pred.parquet")
    table, frame = pd.read_parquet("pred.parquet"), expected.labels.to_dataframe().reset_index()
    for name in ("y", "x", "lat"):
        np.testing.assert_array_equal(table[name], frame[name])
    np.testing.assert_array_equal(table.labels.fillna(-1), frame.labels)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(1, 41), st.integers(1, 41)), min_size=1, max_size=3),
    st.integers(1, 500),
)
def test_each_sample_is_one_row_and_each_run_of_rows_a_chunk(axes, wanted):
    shape, chunks = zip(*axes, strict=True)
    tiles = Tiling.as_stored("abc"[: len(shape)], shape).following(chunks)
    seen, numbers, chunk = np.zeros(shape, int), np.arange(tiles.rows), tiles.chunk(wanted)
    size = int(np.prod(chunk))
    assert tiles.chunk(size) == chunk
    for start in range(0, tiles.rows, size)[:200]:
        for patch in tiles.patches(range(start, min(start + size, tiles.rows))):
            seen[tiling.index_of(patch.box)] += 1
            assert all(
                s.start % side == 0 and len(s) <= side
                for s, side in zip(patch.box, chunk, strict=True)
            )
            assert tiles.place_of(patch.of(numbers, 0).flat[-1]) == tuple(s[-1] for s in patch.box)
    assert seen.max() == 1
    assert seen.sum() == tiles.is_inside(range(min(tiles.rows, 200 * size))).sum()
    assert tiles.is_inside(range(tiles.rows)).sum() == seen.size
