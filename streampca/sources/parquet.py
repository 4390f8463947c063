"""Parquet files, whatever the size of their row groups."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streampca.blocks import Block, spans
from streampca.errors import InputError, listed
from streampca.settings import Reading
from streampca.sources.arrow import header_of, to_rows
from streampca.sources.base import Sizes
from streampca.sources.columns import Columns
from streampca.sources.files import File
from streampca.sources.rows import RowSource
from streampca.sources.spool import transposed

# Each column being read holds a page as stored, the page decompressed and a dictionary: 1 MB each as a rule.
_COLUMN_COST = 4 << 20
_READ_BUFFER = 1 << 16
_LONG_PIECES = 8


class ParquetSource(RowSource):
    reading_cost = 1500
    _label_bytes = 0  # of a row, where labels are read

    def __init__(self, file: File, reading: Reading) -> None:
        file.describe(self)
        self._file = file
        with file.open() as handle:
            reader = pq.ParquetFile(handle)
            metadata, self._schema = reader.metadata, reader.schema_arrow
        self.header = header_of(self._schema)
        if self.header.names != tuple(self._schema.names):
            raise InputError("two of its columns have the same name.")
        heights = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        self._edges = [0, *accumulate(heights)]
        self.rows = self._edges[-1]
        self._metadata: Any = None
        # fastparquet writes each column of a row group as one page.
        self._one_page = "fastparquet" in (metadata.created_by or "")
        self.least_spare = self._column_cost(max(heights, default=0)) + 8 * metadata.serialized_size

    def bind(self, reading: Reading, columns: Columns, *, labelled: bool = False) -> None:
        super().bind(reading, columns, labelled=labelled)
        fields = [self._schema.field(index) for index in self.selection.values]
        if unfit := [f.name for f in fields if pa.types.is_nested(f.type) or pa.types.is_temporal(f.type)]:
            raise InputError(f"{self.name}: {listed(unfit)} does not hold numbers.")
        single = all(field.type in (pa.float32(), pa.float16()) for field in fields)
        self.dtype = np.dtype(np.float32 if single else np.float64)
        if labelled and self.selection.labels and self.rows:
            with self.blamed():
                sample = next(self._batches(self.selection.labels, 0, min(self.rows, 256), Sizes(256)))
            self._label_bytes = sample.nbytes // len(sample)

    @property
    def row_cost(self) -> int:
        return 4 * self.dtype.itemsize * len(self.selection.values) + 8 * self._label_bytes

    def label_type(self, index: int) -> Any:
        return self._schema.field(index).type

    def stretches(self, start: int, stop: int, sizes: Sizes) -> Iterator[tuple[int, int]]:
        with self.blamed(), self._file.open() as handle:
            self._metadata = pq.read_metadata(handle)  # held while the file is read, since it can be large
        low = start
        for edge in self._edges[bisect_right(self._edges, start) :]:
            high = min(edge, stop)
            if high > low and (high - low >= sizes.block_rows or high == stop):
                yield low, high
                low = high
        self._metadata = None

    def is_long(self, start: int, stop: int, sizes: Sizes) -> bool:
        too_wide = self._strip_width(start, stop, sizes) < len(self.selection.values)
        return too_wide or stop - start > _LONG_PIECES * sizes.block_rows * sizes.piece_blocks

    def read(self, start: int, stop: int, sizes: Sizes) -> Iterator[Block]:
        values, labels = self.selection.values, self.selection.labels
        width = self._strip_width(start, stop, sizes)

        def strip(left: int, right: int) -> Iterator[Any]:
            return (to_rows(batch, self.dtype) for batch in self._batches(values[left:right], start, stop, sizes))

        if width >= len(values):
            tables = strip(0, len(values))
        else:
            strips = (strip(left, right) for left, right in spans(0, len(values), width))
            tables = transposed(strips, self.dtype, sizes.block_rows)
        batches = self._batches(labels, start, stop, sizes) if self.labelled and labels else repeat(None)
        held = None
        for table in tables:
            while self.labelled and labels and (held is None or len(held) < len(table)):
                more = pa.table(next(batches))
                held = more if held is None else pa.concat_tables([held, more])
            yield Block(table, None if held is None else held[: len(table)])
            held = None if held is None else held[len(table) :]

    def _groups(self, start: int, stop: int) -> range:
        return range(bisect_right(self._edges, start) - 1, bisect_right(self._edges, stop - 1))

    def _column_cost(self, height: int) -> int:
        whole = 3 * 8 * height + _READ_BUFFER
        return whole if self._one_page else min(whole, _COLUMN_COST)

    def _strip_width(self, start: int, stop: int, sizes: Sizes) -> int:
        """How many columns of a stretch can be decoded side by side."""
        height = max(self._edges[group + 1] - self._edges[group] for group in self._groups(start, stop))
        if height <= sizes.block_rows:
            return len(self.selection.values)
        return max(sizes.spare // self._column_cost(height), 1)

    def _batches(self, columns: tuple[int, ...], start: int, stop: int, sizes: Sizes) -> Iterator[Any]:
        groups, names = self._groups(start, stop), [self.header.names[index] for index in columns]
        position = self._edges[groups[0]]
        with self._file.open() as handle:
            reader = pq.ParquetFile(handle, metadata=self._metadata, buffer_size=_READ_BUFFER, pre_buffer=False)
            for batch in reader.iter_batches(sizes.block_rows, list(groups), names, use_threads=False):
                wanted = batch[max(start - position, 0) : stop - position]
                if len(wanted):
                    yield wanted.select(names)
                position += len(batch)
                if position >= stop:
                    return
        raise InputError("it has fewer rows than its footer promises.")
