"""A fit that takes batches in memory, and solves only when it is read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from streampca.blocks import Block
from streampca.errors import ConflictError
from streampca.jobs import methods
from streampca.jobs.fold import Intake
from streampca.jobs.plan import Budget
from streampca.jobs.publish import anchor_of, broken_promise, publish, with_tails
from streampca.jobs.reporter import Reporter
from streampca.jobs.request import Request
from streampca.jobs.resume import afresh, columns_of
from streampca.model import Model
from streampca.settings import Fitting, differences
from streampca.sources.base import Sizes, Source
from streampca.store.ledger import Entry
from streampca.store.snapshot import Record, Snapshot
from streampca.updaters.moments import Moments
from streampca.updaters.summary import Summary


class Live:
    def __init__(self, record: Record, summary: Summary, solved: Snapshot | None = None) -> None:
        self.record, self.columns = record, columns_of(record)
        self._summary, self._solved = summary, solved
        self._anchor = None if solved is None else anchor_of(solved)
        self._entry: Entry | None = None
        # Small batches gather here, since an update costs d² however few rows it has.
        self._waiting, self._count = np.empty((0, len(record.columns))), 0

    @classmethod
    def of(cls, snapshot: Snapshot) -> Live:
        return cls(snapshot.record, snapshot.summary, snapshot)

    @classmethod
    def begin(cls, request: Request) -> Live:
        start = afresh(request, stored=False)
        budget = Budget(request.running)
        choice = methods.choose(request.fitting, len(start.columns.names), request.sources, budget)
        return cls(start.new_record(choice.method).but(sources=()), choice.blank)

    @property
    def rows(self) -> int:
        return sum(entry.held for entry in self.record.sources)

    def use(self, fitting: Fitting) -> None:
        """Go on under these settings, if the summary can serve them."""
        if fitting == self.record.settings:
            return
        if changed := differences(self.record.resolved, fitting):
            raise ConflictError(
                f"The model was fitted with other settings: {'; '.join(changed)}. Call fit to start anew."
            )
        self.record, self._solved = self.record.but(settings=fitting), None

    def add(self, sources: Sequence[Source]) -> None:
        """Take the rows of bound sources as new ones: all of them, or none if any is bad."""
        height = methods.batch_rows(len(self.record.columns))
        if len(self._waiting) < height:
            self._waiting = np.empty((height, len(self.record.columns)))
        summary, count, rows = self._summary, self._count, 0
        for block in (block for source in sources for block in source.blocks(Sizes(height))):
            if count + len(block) > height:
                summary, count = Intake().add(summary, Block(self._waiting[:count])), 0
                # Rows of earlier calls must not be lost with this one, and their place is about to be reused.
                if rows:
                    self._flush()
                else:
                    self._summary, self._count = summary, 0
            self._waiting[count : count + len(block)] = block.values
            count, rows = count + len(block), rows + len(block)
        if self._entry is None:
            self._entry = Entry(name="partial_fit")
            self.record = self.record.but(complete=True, sources=(*self.record.sources, self._entry))
        self._summary, self._count, self._solved = summary, count, None
        self._entry.rows += rows

    @property
    def model(self) -> Model:
        return self._solve().model

    @property
    def moments(self) -> Moments:
        return with_tails(self.record, self._solve().summary).moments

    def snapshot(self) -> Snapshot:
        solved = self._solve()
        record = solved.record.but(sources=tuple(entry.copied() for entry in solved.record.sources))
        return Snapshot(record, solved.model, solved.summary, solved.anchor)

    def _solve(self) -> Snapshot:
        if self._solved is None:
            self._flush()
            model = publish(self.record, self._summary, self._anchor)
            if warning := broken_promise(self._summary, model):
                Reporter().warn(warning)
            self._solved, self._anchor = Snapshot(self.record, model, self._summary), model.components
        return self._solved

    def _flush(self) -> None:
        if self._count:
            self._summary = Intake().add(self._summary, Block(self._waiting[: self._count]))
            self._count = 0

    def __getstate__(self) -> dict[str, Any]:
        self._flush()  # a pickle holds no input rows
        return self.__dict__ | {"_waiting": self._waiting[:0]}
