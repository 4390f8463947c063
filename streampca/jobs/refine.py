"""Further passes over what a summary holds, where one pass was not enough."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from streampca.blocks import Matrix
from streampca.jobs.checkpoints import Checkpoints
from streampca.jobs.fold import Fold, Intake, Stretch
from streampca.jobs.matching import reopen
from streampca.jobs.plan import Plan
from streampca.jobs.progress import Progress
from streampca.jobs.publish import broken_promise, publish
from streampca.jobs.reporter import Reporter
from streampca.jobs.resume import columns_of
from streampca.model import Model
from streampca.sources.base import Source
from streampca.store.ledger import Entry
from streampca.store.snapshot import Record, Snapshot, Sweep
from streampca.updaters.exact import Refit
from streampca.updaters.summary import Summary


@dataclass
class Refining:
    record: Record
    named: Sequence[tuple[Source, Entry]]
    plan: Plan
    checkpoints: Checkpoints
    reporter: Reporter
    anchor: Matrix | None

    def model(self, first: Fold[Summary], resumed: Sweep | None) -> Model:
        """The best model that the input allows. This may replace the first pass's summary."""
        model = publish(self.record, first.total, self.anchor)
        warning = broken_promise(first.total, model)
        if warning is None:
            return model
        if self._runs is None:
            self.reporter.warn(warning)
            return model
        self.reporter.say("float32 products were too coarse for the smallest variances. Reading again in float64.")
        checkpoint = Snapshot(self.record, model, first.total, self.anchor)
        intake = Intake(gap_refusal=first.intake.gap_refusal)
        first.total = self._sweep("Refitting", checkpoint, resumed or Sweep(Refit(), first.blank), first.blank, intake)
        return publish(self.record, first.total, self.anchor)

    def _sweep(self, stage: str, checkpoint: Snapshot, start: Sweep, blank: Any, intake: Intake) -> Any:
        """One pass over every row of the summary, in the order in which they came."""
        assert self._runs is not None
        runs = self._runs[start.run :]
        runs[:1] = [replace(run, start=max(run.start, start.position)) for run in runs[:1]]
        fold, place = Fold(start.total, blank, intake), (start.run, start.position)
        sources = list({id(run.source): run.source for run in self._runs}.values())
        with Progress(self.reporter, stage, sources) as progress, closing(fold.run(runs, self.plan)) as steps:
            for receipts in steps:
                for receipt in receipts:
                    place = (start.run + receipt.stretch, receipt.stop)
                    progress.advance(runs[receipt.stretch].source, receipt.rows, receipt.done)
                    self.checkpoints.unsaved = True
                sweep = Sweep(start.refiner, fold.total, *place)
                self.checkpoints.offer(lambda sweep=sweep: replace(checkpoint, sweep=sweep))  # type: ignore[misc]
        return fold.total

    @cached_property
    def _runs(self) -> list[Stretch] | None:
        """The stretches that make up the summary; None if any of them can no longer be read."""
        sources = {entry.id: source for source, entry in self.named if source.rereadable}
        marks = []
        for entry in self.record.sources:
            if entry.rows:
                source = sources.get(entry.id) or reopen(
                    entry, self.record.reading, columns_of(self.record), self.plan.sizes
                )
                if source is None:
                    return None
                marks += [(mark, source) for mark in entry.marks]
        runs: list[Stretch] = []
        for mark, source in sorted(marks, key=lambda pair: pair[0].first_row):
            if runs and runs[-1].source is source and runs[-1].stop == mark.start:
                runs[-1] = replace(runs[-1], stop=mark.stop)
            else:
                runs.append(Stretch(source, mark.start, mark.stop))
        return runs
