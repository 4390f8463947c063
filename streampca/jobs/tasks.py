"""The unit of work that a thread or a cluster's worker does."""

from __future__ import annotations

from dataclasses import dataclass

from xxhash import xxh3_64

from streampca.jobs.intake import Intake, T
from streampca.sources.base import Piece, Source, naming
from streampca.updaters.summary import Total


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


def add_piece(
    total: T, intake: Intake, source: Source, stretch: int, piece: Piece, *, checksums: bool
) -> tuple[T, Receipt]:
    digest = xxh3_64() if checksums else None
    rows, gaps = 0, -_gaps(total)
    with naming(source.name):
        for block in piece.read(digest):
            total, rows = intake.add(total, block.values), rows + len(block)
    checksum = digest.intdigest() if digest else 0
    return total, Receipt(stretch, piece.start, piece.stop, checksum, rows, gaps + _gaps(total), piece.done)


def _gaps(total: Total) -> int:
    moments = getattr(total, "moments", None)
    return int(moments.missing.sum()) if moments else 0
