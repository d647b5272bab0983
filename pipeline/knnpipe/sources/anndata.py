"""The encodings of AnnData, which are the same in Zarr and in .h5ad files."""

import functools
from dataclasses import replace

import numpy as np

from knnpipe.arrays import Array
from knnpipe.errors import InputError
from knnpipe.sources.lookup import RowLookup, lookup_bytes
from knnpipe.sources.source import Composite, Group, Layout, Node, Source, reading_as


def decoded(node: Node | None) -> Node | None:
    """Return the array that a group encodes, or else the node as it is."""
    if isinstance(node, Group):
        encoding = str(node.attributes.get("encoding-type"))
        if encoding == "csr_matrix":
            return _Csr(node)
        if encoding == "categorical":
            return _Categorical(node, _part(node, "codes"), _part(node, "categories"))
        if encoding.startswith("nullable-"):
            return _Nullable(node)
        if encoding == "csc_matrix":
            raise InputError(
                f"{node.name} is sparse by columns (CSC), so its rows cannot be read in blocks. "
                "Write it again after .tocsr()."
            )
    elif node is not None and "categories" in node.attributes:  # as before anndata 0.8
        table = node.parent()
        if table is not None and isinstance(store := table.get("__categories"), Group):
            return _Categorical(node, node, _part(store, node.key))
    return node


def _part(group: Group, key: str) -> Source:
    part = decoded(group.get(key))
    if not isinstance(part, Source) or len(part.shape) != 1:
        raise InputError(f"{group.name} lacks its array {key}. Export it again.")
    return part


def axis_names(source: Source) -> tuple[Source | None, Source | None]:
    """Return the names of the cells and of the genes that a matrix has, as far as it has any."""
    is_old = ".h5ad/" in source.name  # before anndata 0.8, a dense array had no attributes
    parent = source.parent() if "encoding-type" in source.attributes or is_old else None
    if parent is None:
        return None, None
    root = parent.parent() if parent.key in ("obsm", "layers", "raw") else parent
    genes = None if parent.key == "obsm" else _index(parent if parent.key == "raw" else root, "var")
    cells = _index(root, "obs")
    return (
        cells if cells is not None and len(cells) == len(source) else None,
        genes if genes is not None and len(genes) == source.width else None,
    )


def _index(root: Group | None, axis: str) -> Source | None:
    table = root.get(axis) if root is not None else None
    if isinstance(table, Group) and "_index" in table.attributes:
        return _part(table, table.attributes["_index"])
    return None


class _Encoded(Composite):
    def __init__(self, node: Node, *parts: Source) -> None:
        super().__init__(node.name, parts, repr(node.attributes.get("shape")))
        self._node, self.shape, self.dtype = node, parts[0].shape, parts[0].dtype
        self.attributes = {"encoding-type": node.attributes.get("encoding-type")}

    def parent(self) -> Group | None:
        return self._node.parent()


class _Categorical(_Encoded):
    has_gaps = True

    def __init__(self, node: Node, codes: Source, categories: Source) -> None:
        super().__init__(node, codes, categories)
        self.dtype = np.dtype(object) if categories.is_text else categories.dtype

    @functools.cached_property
    def _names(self) -> Array:
        """The categories, and a last one that the code −1 takes."""
        return np.append(self.parts[1].read_all().astype(self.dtype), np.zeros(1, self.dtype))

    @property
    def layout(self) -> Layout:
        codes, names = (part.layout for part in self.parts)
        held = 2 * names.rows * names.row_bytes + names.decode_bytes
        return replace(codes, itemsize=8, copy_bytes=codes.row_bytes + 10, held_bytes=held)

    def read(self, rows: range) -> Array:
        codes, count = self.parts[0].read(rows), len(self.parts[1])
        for row in np.flatnonzero((codes < -1) | (codes >= count))[:1]:
            raise InputError(
                f"{self.row_name(rows[row])} has the code {codes[row, 0]}, but there are {count} "
                "categories. Export it again."
            )
        return np.ma.array(self._names[codes], mask=codes < 0)


class _Nullable(_Encoded):
    has_gaps = True

    def __init__(self, group: Group) -> None:
        super().__init__(group, _part(group, "values"), _part(group, "mask"))
        if self.parts[1].shape != self.shape:
            raise InputError(
                f"The values and mask of {self.name} differ in length. Export it again."
            )

    @property
    def layout(self) -> Layout:
        values, mask = (part.layout for part in self.parts)
        decode = values.decode_bytes + mask.decode_bytes + mask.least_rows
        return replace(values, decode_bytes=decode, copy_bytes=1)

    def read(self, rows: range) -> Array:
        return np.ma.array(self.parts[0].read(rows), mask=self.parts[1].read(rows))


class _Csr(_Encoded):
    """A sparse matrix, made dense a block at a time."""

    def __init__(self, group: Group) -> None:
        super().__init__(group, *(_part(group, key) for key in ("data", "indices", "indptr")))
        data, indices, starts = self.parts
        with reading_as("a sparse matrix", self.name):
            rows, width = self.shape = tuple(map(int, group.attributes["shape"]))
            if len(starts) != rows + 1 or len(data) != len(indices) or width < 0:
                raise ValueError(f"its arrays do not fit the shape {self.shape}")
        # One chunk of each part serves many blocks of dense rows.
        self._data, self._indices, self._starts = map(RowLookup, self.parts)

    @property
    def layout(self) -> Layout:
        parts = [part.layout for part in self.parts]
        return Layout(
            *(len(self), self.width, self.itemsize, 1, self.width),
            decode_bytes=max(part.decode_bytes for part in parts),
            copy_bytes=self.width * (parts[0].itemsize + parts[1].itemsize + 4),  # if it is full
            held_bytes=sum(map(lookup_bytes, self.parts)),
        )

    def read(self, rows: range) -> Array:
        from scipy.sparse import csr_array

        starts = self._starts(range(rows.start, rows.stop + 1))[:, 0].astype(np.int64)
        entries, counts = range(starts[0], starts[-1]), np.diff(starts)
        with reading_as("a sparse matrix", self.name):
            is_inside = 0 <= entries.start <= entries.stop <= len(self.parts[0])
            if not is_inside or ((counts < 0) | (counts > self.width)).any():
                raise ValueError(f"indptr is wrong in rows {rows.start} to {rows.stop - 1}")
            data, indices = self._data(entries)[:, 0], self._indices(entries)[:, 0]
            if entries and not 0 <= indices.min() <= indices.max() < self.width:
                raise ValueError(
                    f"a column is out of range in rows {rows.start} to {rows.stop - 1}"
                )
            starts = (starts - starts[0]).astype(np.result_type(indices, np.int32))
            return np.asarray(csr_array((data, indices, starts), (len(rows), self.width)).toarray())
