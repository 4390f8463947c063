"""One pass: add up stretches of input, piece by piece and in order."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from xxhash import xxh3_64

from streampca.blocks import Block
from streampca.errors import MemoryLimitError
from streampca.jobs.plan import Plan
from streampca.jobs.pool import ordered_map
from streampca.sources.base import Piece, Source
from streampca.updaters.moments import Batch
from streampca.updaters.summary import Total

T = TypeVar("T", bound=Total)


@dataclass(frozen=True)
class Stretch:
    source: Source
    start: int
    stop: int | None = None


@dataclass(frozen=True)
class Receipt:
    """A piece that has been added."""

    stretch: int  # its index among those of the pass
    start: int
    stop: int
    checksum: int
    rows: int
    gaps: int
    done: float


@dataclass(frozen=True)
class Intake:
    """How blocks enter a total."""

    single: bool = False
    checksums: bool = False
    gap_refusal: str | None = None

    def add(self, total: T, block: Block) -> T:
        if self.gap_refusal and not np.isfinite(block.values).all():
            raise MemoryLimitError(self.gap_refusal)
        return total.update(Batch(block.values, single=self.single))

    def join(self, earlier: T, later: T, later_rows: int) -> T:
        return earlier.merge(later)

    def add_piece(self, total: T, stretch: int, piece: Piece) -> tuple[T, Receipt]:
        digest = xxh3_64() if self.checksums else None
        rows, gaps = 0, -_gaps(total)
        for block in piece.read(digest):
            total, rows = self.add(total, block), rows + len(block)
        checksum = digest.intdigest() if digest else 0
        return total, Receipt(stretch, piece.start, piece.stop, checksum, rows, gaps + _gaps(total), piece.done)


def _gaps(total: Total) -> int:
    moments = getattr(total, "moments", None)
    return int(moments.missing.sum()) if moments else 0


@dataclass
class Fold(Generic[T]):
    """A running total. It stands for exactly the pieces whose receipts have been handed out."""

    total: T
    blank: T
    intake: Intake

    def run(self, stretches: Iterable[Stretch], plan: Plan) -> Generator[list[Receipt], None, None]:
        """Yields after each step, and with no receipt while the input is idle."""
        alone = plan.workers == 1

        def work(item: tuple[int, Piece]) -> tuple[T, Receipt]:
            return self.intake.add_piece(self.total if alone else self.blank, *item)

        items = (
            None if piece is None else (index, piece)
            for index, stretch in enumerate(stretches)
            for piece in stretch.source.pieces(stretch.start, plan.sizes, stretch.stop)
        )
        for result in ordered_map(work, items, plan):
            receipts = []
            if result is not None:
                receipts = [result[1]]
                self.total = result[0] if alone else self.intake.join(self.total, result[0], result[1].rows)
                del result  # it may be as large as the total
            yield receipts
