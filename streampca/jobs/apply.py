"""Stream sources through a model: rows to scores, and scores to rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.blocks import Block, Matrix, Table
from streampca.errors import InputError, counted, listed
from streampca.jobs.plan import Budget, Needs
from streampca.jobs.pool import ordered_map
from streampca.jobs.progress import Progress
from streampca.jobs.reporter import Reporter
from streampca.jobs.resume import columns_of
from streampca.model import Model
from streampca.settings import Reading
from streampca.sources.base import Piece, Source
from streampca.sources.columns import Columns
from streampca.store.snapshot import Record

_BLOCK_VALUES = 1 << 19


@dataclass(frozen=True)
class Mapping:
    """A function of rows, with the columns that it takes and the names of those that it gives."""

    function: Callable[[Table], Matrix]
    takes: Columns
    gives: tuple[str, ...]
    reading: Reading
    model_bytes: int


def score_names(count: int) -> tuple[str, ...]:
    return tuple(f"PC{number}" for number in range(1, count + 1))


def scoring(record: Record, model: Model, reading: Reading) -> Mapping:
    gives = score_names(len(model.components))
    return Mapping(model.transform, columns_of(record), gives, reading.over(record.reading), model.components.nbytes)


def reconstruction(record: Record, model: Model, scores: Source) -> Mapping:
    """Takes as many of the leading scores as the source has."""
    header, names = scores.header, score_names(len(model.components))
    if header.named:
        count = next((i for i, name in enumerate(names) if name not in header.names), len(names))
        too_many = f"PC{len(names) + 1}" in header.names
    else:
        count = len(header.names) - len(header.labels)
        too_many = count > len(names)
    if too_many or count == 0:
        raise InputError(
            f"{scores.name} does not hold scores of this model, which are PC1 to PC{len(names)}: "
            f"it has {counted(len(header.names), 'column')}, {listed(header.names)}."
        )
    return Mapping(model.reconstruct, Columns(names[:count], True), record.columns, Reading(), model.components.nbytes)


def bind(mapping: Mapping, sources: Sequence[Source]) -> np.dtype[Any]:
    """Prepare the sources, and tell the dtype of the output: float32 for float32 input."""
    for source in sources:
        source.bind(mapping.reading, mapping.takes, labelled=True)
    single = all(source.dtype.kind == "f" and source.dtype.itemsize <= 4 for source in sources)
    return np.dtype(np.float32 if single else np.float64)


def apply(
    mapping: Mapping, sources: Sequence[Source], dtype: np.dtype[Any], budget: Budget, reporter: Reporter
) -> Iterator[Block]:
    """The output for bound sources, in order."""
    width = len(mapping.takes.names) + len(mapping.gives)
    # Rows with gaps take six arrays to fill; the output is held while it waits and while it is encoded.
    needs = Needs(
        4 * mapping.model_bytes,
        2 * mapping.model_bytes,
        2 * mapping.model_bytes,
        64 * width,
        max(_BLOCK_VALUES // width, 1),
    )
    plan = budget.plan(needs, sources)
    if plan is None:
        raise budget.refusal(needs, sources, "This output")
    sizes = replace(plan.sizes, piece_blocks=1)

    def work(item: tuple[Source, Piece]) -> tuple[Source, float, list[Block]]:
        source, piece = item
        blocks = [Block(mapping.function(b.values).astype(dtype, copy=False), b.labels) for b in piece.read(None)]
        return source, piece.done, blocks

    items = (None if piece is None else (source, piece) for source in sources for piece in source.every_piece(sizes))
    rows = 0
    with Progress(reporter, "Writing", sources) as progress:
        for source, done, blocks in filter(None, ordered_map(work, items, plan)):
            yield from blocks
            rows += sum(map(len, blocks))
            progress.advance(source, sum(map(len, blocks)), done)
    for source in sources:
        for remark in source.remarks:
            reporter.warn(remark)
    if rows == 0:
        raise InputError(f"{listed(source.name for source in sources)}: there are no rows to read.")


def collect(mapping: Mapping, sources: Sequence[Source], dtype: np.dtype[Any], budget: Budget) -> Table:
    """The whole output as one array, which grows in place so that it is never held twice."""
    result, rows = np.empty((sum(source.rows or 0 for source in sources), len(mapping.gives)), dtype), 0
    for block in apply(mapping, sources, dtype, budget, Reporter()):
        if rows + len(block) > len(result):
            result.resize((rows + len(block) + rows // 4, result.shape[1]), refcheck=False)
        result[rows : rows + len(block)] = block.values
        rows += len(block)
    result.resize((rows, result.shape[1]), refcheck=False)
    return result
