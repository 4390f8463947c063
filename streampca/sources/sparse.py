"""Sparse tables: SciPy's matrices, and the .npz files that it saves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from streampca.blocks import Block, spans
from streampca.errors import InputError
from streampca.sources.base import Sizes, check_real, table_shape
from streampca.sources.columns import Header
from streampca.sources.rows import RowSource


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
