"""NumPy's .npy files, in either order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from streampca.blocks import Block, spans
from streampca.errors import InputError
from streampca.settings import Reading
from streampca.sources.base import Sizes, check_real, table_shape
from streampca.sources.columns import Header
from streampca.sources.files import File, read_into
from streampca.sources.rows import RowSource


def read_header(handle: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype."""
    major, _ = npy_format.read_magic(handle)
    return (npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0)(handle)


class NpySource(RowSource):
    def __init__(self, file: File, reading: Reading) -> None:
        file.describe(self)
        self._file = file
        with file.open() as handle:
            shape, self._by_column, self.dtype = read_header(handle)
            self._offset = handle.tell()
        check_real(self.dtype)
        self.rows, width = table_shape(shape)
        promised = self._offset + self.rows * width * self.dtype.itemsize
        if file.size < promised:
            raise InputError(f"it is truncated: its header promises {promised:,} bytes and it has {file.size:,}.")
        self.header = Header.unnamed(width)

    @property
    def row_cost(self) -> int:
        copies = 1 + self._by_column + (not self._takes_all)
        return copies * self.dtype.itemsize * len(self.header.names)

    def read(self, start: int, stop: int, sizes: Sizes) -> Iterator[Block]:
        shape, item = (min(sizes.block_rows, stop - start), len(self.header.names)), self.dtype.itemsize
        buffer = np.empty(shape, self.dtype, order="F" if self._by_column else "C")
        with self._file.open() as handle:
            for low, high in spans(start, stop, sizes.block_rows):
                table = buffer[: high - low]
                if self._by_column:
                    for index, column in enumerate(table.T):
                        read_into(handle, self._offset + (index * self.rows + low) * item, column)
                else:
                    read_into(handle, self._offset + low * shape[1] * item, table)
                yield self.selected(np.ascontiguousarray(table))
