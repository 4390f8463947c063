"""Zarr arrays, whatever their chunks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import zarr

from streampca.blocks import Block, Table, regrouped, spans
from streampca.errors import InputError, listed
from streampca.settings import Reading
from streampca.sources.base import Sizes, check_real, table_shape
from streampca.sources.columns import Header
from streampca.sources.files import File
from streampca.sources.rows import RowSource
from streampca.sources.spool import transposed

_COPIES = 3  # of a chunk while it is read: stored, decoded, and in the result


class ChunkedSource(RowSource):
    """An array that decodes a whole chunk to give any part of it."""

    reading_cost = 1000

    def __init__(self, array: Any, name: str) -> None:
        self.name, self._array, self.dtype = name, array, array.dtype
        check_real(self.dtype)
        self.rows, width = table_shape(array.shape)
        self.header = Header.unnamed(width)
        self._chunk_rows, self._chunk_width = (max(size, 1) for size in table_shape(array.chunks))
        self.least_spare = _COPIES * self._chunk_rows * self._chunk_width * self.dtype.itemsize

    def stretches(self, start: int, stop: int, sizes: Sizes) -> Iterator[tuple[int, int]]:
        step = self._chunk_rows * max(sizes.block_rows // self._chunk_rows, 1)
        return ((max(low, start), high) for low, high in spans(start - start % step, stop, step) if high > start)

    def is_long(self, start: int, stop: int, sizes: Sizes) -> bool:
        return self._strip_width(start, stop, sizes) < len(self.header.names)

    def read(self, start: int, stop: int, sizes: Sizes) -> Iterator[Block]:
        width = len(self.header.names)
        if self.is_long(start, stop, sizes):
            strips = spans(0, width, self._strip_width(start, stop, sizes))
            parts = ([self._part(start, stop, left, right)] for left, right in strips)
            tables = transposed(parts, self.dtype, sizes.block_rows)
        else:
            tables = regrouped([self._part(start, stop, 0, width)], sizes.block_rows)
        return map(self.selected, tables)

    def _strip_width(self, start: int, stop: int, sizes: Sizes) -> int:
        """How many columns of a stretch can be decoded at once."""
        if stop - start <= sizes.block_rows and self._chunk_rows <= sizes.block_rows:
            return len(self.header.names)
        return self._chunk_width * max(sizes.spare // self.least_spare, 1)

    def _part(self, start: int, stop: int, left: int, right: int) -> Table:
        array = self._array
        part: Table = array[start:stop, left:right] if array.ndim == 2 else array[start:stop][:, None]
        return part


def open_zarr(file: File, reading: Reading) -> ChunkedSource:
    node = zarr.open(file.location, mode="r")
    if isinstance(node, zarr.Group):
        if "current" in node.attrs and "format" in node.attrs:
            raise InputError("it is a model, not data.")
        tables = {name: array for name, array in node.arrays() if array.ndim == 2}
        if len(tables) != 1:
            found = f"the tables {listed(sorted(tables))}" if tables else "no table"
            raise InputError(f"this zarr group holds {found}. Give the path of one array inside it.")
        (node,) = tables.values()
    source = ChunkedSource(node, file.name)
    file.describe(source)
    source.size = source.rows  # compressed sizes change when an array is rewritten
    return source
