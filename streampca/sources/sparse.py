"""Sparse tables: SciPy's matrices, and those in files."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from streampca.blocks import Block, spans
from streampca.errors import InputError
from streampca.sources.base import Sizes, check_real, table_shape
from streampca.sources.columns import Header
from streampca.sources.rows import RowSource

_LOCK = threading.Lock()


class CompressedRows(RowSource):
    """A CSR table, whose three vectors may be anything that gives an array when it is sliced."""

    sparse = True

    def __init__(self, data: Any, indices: Any, indptr: Any, shape: tuple[int, ...], name: str) -> None:
        self.name, self._vectors = name, (data, indices, indptr)
        check_real(data.dtype)
        self.dtype = np.dtype(np.float32 if data.dtype == np.float32 else np.float64)
        self.rows, width = table_shape(shape)
        self.size, self.entries, self.header = self.rows, data.shape[0], Header.unnamed(width)
        if indptr.shape[0] != self.rows + 1 or indices.shape[0] != self.entries:
            raise InputError("its sparse vectors do not agree with its shape.")

    @property
    def row_cost(self) -> int:
        # Each entry and its index, and the float64 copies that its moments and its checksum take.
        return 48 * (self.entries // max(self.rows, 1) + 1)

    def read(self, start: int, stop: int, sizes: Sizes) -> Iterator[Block]:
        data, indices, indptr = self._vectors
        width = len(self.header.names)
        for low, high in spans(start, stop, sizes.block_rows):
            pointers = np.asarray(indptr[low : high + 1])
            # Rows may be far fuller here than on average, so a block is also limited in its entries.
            most, first = max(2 * sizes.block_rows * self.row_cost // 48, width), 0
            while first < high - low:
                last = max(int(np.searchsorted(pointers, int(pointers[first]) + most, "right")) - 1, first + 1)
                entries = slice(int(pointers[first]), int(pointers[last]))
                vectors = (
                    data[entries].astype(self.dtype, copy=False),
                    indices[entries],
                    pointers[first : last + 1] - pointers[first],
                )
                block = scipy.sparse.csr_array(vectors, shape=(last - first, width))
                block.check_format(full_check=True)  # SciPy's kernels trust the indices
                yield self.selected(block)
                first = last


def matrix_source(matrix: Any, name: str = "the sparse matrix") -> CompressedRows:
    rows = matrix.tocsr()
    return CompressedRows(rows.data, rows.indices, rows.indptr, rows.shape, name)


class LoadedSparse(RowSource):
    """A sparse file that is not stored by rows, and so is loaded whole and turned."""

    sparse = True
    divisible = False

    def __init__(
        self, load: Callable[[], Any], shape: tuple[int, ...], entries: int, dtype: np.dtype[Any], name: str
    ) -> None:
        check_real(dtype)
        self.name, self._load, self.entries = name, load, entries
        self.dtype = np.dtype(np.float32 if dtype == np.float32 else np.float64)
        self.rows, width = table_shape(shape)
        self.header, self.resident = Header.unnamed(width), 40 * entries + 16 * self.rows

    row_cost = CompressedRows.row_cost

    def read(self, start: int, stop: int, sizes: Sizes) -> Iterator[Block]:
        global _loaded
        with _LOCK:
            if _loaded is None or _loaded[0]() is not self:
                _loaded = None  # only one such file is in memory at a time
                _loaded = weakref.ref(self, _unload), matrix_source(self._load(), self.name)
            rows = _loaded[1]
        rows.selection, rows.labelled = self.selection, self.labelled
        vars(rows).pop("_takes_all", None)  # it may have been read under another selection
        return rows.read(start, stop, sizes)


_loaded: tuple[weakref.ref[LoadedSparse], CompressedRows] | None = None


def _unload(owner: weakref.ref[LoadedSparse]) -> None:
    global _loaded
    if _loaded is not None and _loaded[0] is owner:
        _loaded = None


def compressed(vectors: Sequence[Any], shape: tuple[int, ...], name: str, *, by_row: bool) -> RowSource:
    """A matrix in a file, from its data, indices and pointers."""
    data, indices, indptr = vectors
    if by_row:
        return CompressedRows(data, indices, indptr, shape, name)
    return LoadedSparse(partial(_by_column, vectors, shape), shape, data.shape[0], data.dtype, name)


def _by_column(vectors: Sequence[Any], shape: tuple[int, ...]) -> Any:
    matrix = scipy.sparse.csc_array(tuple(vector[0 : vector.shape[0]] for vector in vectors), shape=shape)
    matrix.check_format(full_check=True)
    return matrix
