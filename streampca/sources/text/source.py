"""CSV and its relatives as a source. Positions count bytes of the uncompressed text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from streampca.blocks import Block, Table, regrouped
from streampca.errors import ConflictError, InputError
from streampca.settings import Reading
from streampca.sources.arrow import to_rows
from streampca.sources.base import Digest, Piece, Sizes, Source
from streampca.sources.text.feeds import FileFeed, PipeFeed
from streampca.sources.text.layout import infer
from streampca.sources.text.records import BadRecordError, parse, record_end

LONGEST_LINE = 32 << 20
_HEAD = 1 << 17
_LEAST_PIECE = 1 << 12


class TextSource(Source):
    least_spare = 8 << 20
    reading_cost = 5000

    def __init__(self, feed: FileFeed | PipeFeed, name: str, reading: Reading) -> None:
        self.name, self._feed = name, feed
        self.rereadable = isinstance(feed, FileFeed)
        size = _HEAD
        head, whole = feed.head(size)
        while not whole and head.count(b"\n") + head.count(b"\r") < 40 and len(head) == size < LONGEST_LINE:
            size *= 4
            head, whole = feed.head(size)
        self.layout = infer(head, whole)
        self.header = self.layout.header
        if isinstance(feed, FileFeed):
            feed.file.describe(self)
            if whole or feed.seekable:
                self.rows = -((self.layout.data_start - (len(head) if whole else self.size)) // self.layout.line_bytes)
        self._remarks: list[str] = []

    @property
    def row_cost(self) -> int:
        # The text is held while it waits, while it is cut and while it is parsed; its numbers three times.
        return 4 * self.layout.line_bytes + 24 * len(self.selection.values)

    @property
    def remarks(self) -> list[str]:
        return self._remarks

    def label_type(self, index: int) -> Any:
        return pa.string()

    def pieces(self, start: int, sizes: Sizes, stop: int | None = None) -> Iterator[Piece | None]:
        start = max(start, self.layout.data_start)
        size = self._piece_size(sizes)
        # A pipe cannot be read again to find the line of an error, so its lines are counted as they pass.
        lines = None if self.rereadable else self._feed.head(start)[0].count(b"\n")
        held = b""
        if self.rereadable and start > self.layout.data_start:
            self._check_boundary(start)
        with self.blamed(), self._feed.reader(start) as (read, done):
            while (more := read(size if stop is None else min(size, stop - start - len(held)))) is not None:
                held += more
                end = record_end(held)
                if end:
                    data = memoryview(held)[:end]
                    yield Piece(start, start + end, done(), partial(self._read, data, start, lines, sizes))
                    lines = None if lines is None else lines + held.count(b"\n", 0, end)
                    start, held = start + end, held[end:]
                elif len(held) > LONGEST_LINE:
                    cause = f"a record is longer than {LONGEST_LINE >> 20} MB, or a quote is never closed."
                    raise self._error(BadRecordError(1, cause), start, lines)
                else:
                    yield None
        if held and not (self._feed.seekable and stop is None):
            if held.count(b'"') % 2 and b"\n" in held:
                cause = "a quote is never closed, or a quoted line break met the end of a worker's share."
                raise self._error(BadRecordError(1, cause), start, lines)
            read_rest = partial(self._read, memoryview(held), start, lines, sizes)
            yield Piece(start, start + len(held), 1, read_rest, cut_off=not self.rereadable)

    def shares(self, start: int, stop: int | None, sizes: Sizes, blocks: int) -> Iterator[tuple[int, int | None]]:
        start, size = max(start, self.layout.data_start), blocks * self._piece_size(sizes)
        while self._feed.seekable and not self.layout.multiline and start + size < (stop or self.size):
            end = self._next_line(start + size)
            if end >= (stop or self.size):
                break
            yield start, end
            start = end
        yield start, stop

    @property
    def ends_open(self) -> bool:
        return self._feed.seekable and self._bytes(self.size - 1, 1) not in b"\r\n"

    def tail(self, cursor: int) -> Piece | None:
        start = max(cursor, self.layout.data_start)
        rest = self._bytes(start, self.size - start) if self._feed.seekable and start < self.size else b""
        if not rest.strip():
            return None
        if len(rest.splitlines()) > 1:
            raise self._error(BadRecordError(1, "a quote is never closed."), start, None)
        data = memoryview(rest)
        try:
            list(self._blocks(data, Sizes(1)))
        except BadRecordError as error:
            self._remarks = [
                f"{self.name} ends in a line that is truncated or still being written, which is left out: {error.cause}"
            ]
            return None
        return Piece(start, self.size, 1, partial(self._read, data, start, None, Sizes(1)))

    def preview(self) -> list[Block]:
        head, whole = self._feed.head(_HEAD)
        data = head[self.layout.data_start : len(head) if whole else record_end(head)]
        return list(self._read(memoryview(data), 0, 1, Sizes(1 << 20), None)) if data else []

    def content(self, start: int, stop: int, sizes: Sizes) -> Iterator[Table]:
        start = max(start, self.layout.data_start)
        with self.blamed(), self._feed.reader(start) as (read, _):
            while start < stop and (data := read(min(stop - start, 1 << 22))):
                start += len(data)
                yield np.frombuffer(data, np.uint8)

    def opening(self, count: int, sizes: Sizes) -> Table:
        tables = [super().opening(count, sizes)]
        for piece in filter(None, self.pieces(0, Sizes(2 * count))) if self.rereadable else ():
            tables += [block.values for block in piece.read(None)]
            if sum(map(len, tables)) >= count:
                break
        return np.concatenate(tables)[:count]

    def _piece_size(self, sizes: Sizes) -> int:
        # A little short of a block, so that shorter lines do not leave a sliver of a second one.
        return max(sizes.block_rows * self.layout.line_bytes * 9 // 10, _LEAST_PIECE)

    def _bytes(self, start: int, count: int) -> bytes:
        with self.blamed(), self._feed.reader(start) as (read, _):
            return read(count) or b""

    def _next_line(self, position: int) -> int:
        while data := self._bytes(position, 2 * self.layout.line_bytes):
            if found := re.search(rb"[\r\n]+", data):
                return position + found.end()
            position += len(data)
        return position

    def _check_boundary(self, cursor: int) -> None:
        around = self._bytes(cursor - 1, 2)
        if len(around) == 2 and not re.search(rb"[\r\n]", around):
            raise ConflictError(
                f"{self.name} has changed: a last line that the model had to take as final has since been "
                "continued. Rows cannot be taken back out, so fit again with --overwrite."
            )

    def _read(
        self, data: memoryview, start: int, lines: int | None, sizes: Sizes, digest: Digest | None
    ) -> Iterator[Block]:
        if digest is not None:
            digest.update(data)
        try:
            yield from self._blocks(data, sizes)
        except BadRecordError as error:
            raise self._error(error, start, lines) from None

    def _blocks(self, data: memoryview, sizes: Sizes) -> Iterator[Block]:
        values, labels = self.selection.values, self.selection.labels if self.labelled else ()
        table = parse(data, self.layout, values, labels)
        texts = table.select(range(len(values), table.num_columns)) if labels else None
        batches = table.select(range(len(values))).to_batches()
        position = 0
        for rows in regrouped((to_rows(batch, self.dtype) for batch in batches), sizes.block_rows):
            yield Block(rows, None if texts is None else texts[position : position + len(rows)])
            position += len(rows)

    def _error(self, error: BadRecordError, start: int, lines: int | None) -> InputError:
        if lines is None:
            lines = 0
            with self._feed.reader(0) as (read, _):
                while start and (data := read(min(start, 1 << 22))):
                    start, lines = start - len(data), lines + data.count(b"\n")
        return InputError(f"{self.name}, line {lines + error.line}: {error.cause}")
