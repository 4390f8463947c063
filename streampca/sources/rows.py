"""The base of sources whose positions count rows."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from streampca.blocks import Block, Table, spans
from streampca.sources.base import Digest, Piece, Sizes, Source, feed


class RowSource(Source):
    rows: int

    @abstractmethod
    def read(self, start: int, stop: int, sizes: Sizes) -> Iterator[Block]:
        """The rows of a range, in blocks of at most `sizes.block_rows`."""

    def stretches(self, start: int, stop: int, sizes: Sizes) -> Iterator[tuple[int, int]]:
        """Ranges that can be read apart without decoding anything twice."""
        return spans(start, stop, sizes.block_rows * sizes.piece_blocks)

    def is_long(self, start: int, stop: int, sizes: Sizes) -> bool:
        """Whether a stretch is too long for one piece, so that it is decoded in turn and shared out."""
        return False

    def pieces(self, start: int, sizes: Sizes, stop: int | None = None) -> Iterator[Piece]:
        for low, high in self.stretches(start, self.rows if stop is None else stop, sizes):
            if not self.is_long(low, high, sizes):
                yield Piece(low, high, high / self.rows, partial(self._digested, low, high, sizes))
                continue
            for block in self._digested(low, high, sizes, None):
                yield given(block, low, (low + len(block)) / self.rows)
                low += len(block)

    def content(self, start: int, stop: int, sizes: Sizes) -> Iterator[Table]:
        for low, high in self.stretches(start, min(stop, self.rows), sizes):
            for block in self._digested(low, high, sizes, None):
                yield block.values

    def opening(self, count: int, sizes: Sizes) -> Table:
        parts = [np.array(part) for part in self.content(0, count, sizes)]
        return np.concatenate(parts) if parts else np.empty((0, len(self.selection.values)))

    def selected(self, table: Table) -> Block:
        """The block of some rows that have all of the header's columns."""
        values = table if self._takes_all else table.take(self.selection.values, axis=1)
        if not (self.labelled and self.selection.labels):
            return Block(values)
        import pyarrow as pa

        native = table.dtype.newbyteorder("=")
        return Block(
            values,
            pa.table({self.header.names[i]: table[:, i].astype(native) for i in self.selection.labels}),
        )

    @cached_property
    def _takes_all(self) -> bool:
        return self.selection.values == tuple(range(len(self.header.names)))

    def _digested(self, start: int, stop: int, sizes: Sizes, digest: Digest | None) -> Iterator[Block]:
        with self.blamed():
            for block in self.read(start, stop, sizes):
                feed(digest, block.values)
                yield block


def given(block: Block, start: int, done: float) -> Piece:
    """A piece that carries its rows with it."""

    def read(digest: Digest | None) -> Iterator[Block]:
        feed(digest, block.values)
        yield block

    return Piece(start, start + len(block), done, read)
