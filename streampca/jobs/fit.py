"""The one job behind `fit`, `update` and the estimator."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from xxhash import xxh3_64

from streampca.blocks import Matrix
from streampca.errors import InputError, MemoryLimitError, counted, listed
from streampca.jobs import methods, signals
from streampca.jobs.checkpoints import Checkpoints
from streampca.jobs.fold import Fold, Intake, Receipt, Stretch
from streampca.jobs.plan import Budget
from streampca.jobs.pool import blas_threads
from streampca.jobs.progress import Progress
from streampca.jobs.publish import anchor_of, publish
from streampca.jobs.refine import Refining
from streampca.jobs.reporter import Reporter
from streampca.jobs.request import Request
from streampca.jobs.resume import Start, afresh, resume
from streampca.model import Model
from streampca.sources.base import Source
from streampca.store.generations import Store
from streampca.store.ledger import Entry, Mark, Tail
from streampca.store.snapshot import Record, Snapshot, Sweep


@dataclass(frozen=True)
class Outcome:
    snapshot: Snapshot
    rows_read: int  # for the first time, by this run
    changed: bool


def fit(request: Request, store: Store | None, reporter: Reporter) -> Outcome:
    """Bring a model up to date with its sources. Without a store, the result lives only in memory."""
    with ExitStack() as stack:
        if store is not None:
            stack.enter_context(store.writing())
        start = afresh(request, stored=False) if store is None else resume(store, request, reporter)
        run = _Run(request, start, store, reporter)
        stack.enter_context(blas_threads(run.plan.cores))
        if store is not None:
            run.checkpoints.stop = stack.enter_context(signals.deferred())
        return run.complete()


class _Run:
    def __init__(self, request: Request, start: Start, store: Store | None, reporter: Reporter) -> None:
        self.reporter, self.before = reporter, start.record
        self.sources = list(zip(request.sources, start.entries, strict=True))
        width = len(start.columns.names)
        self.budget = Budget(request.running, request.used_memory)
        choice = methods.choose(start.fitting, width, request.sources, self.budget)
        self.plan = choice.plan
        self.record = _opening_record(start, choice)
        self.rows = self.record.rows
        self.anchor: Matrix | None = None
        self.sweep: Sweep | None = None
        self.stored_model: Model | None = None
        self.mending = False
        summary = choice.blank
        if store is not None and start.generation is not None:
            stored = store.snapshot(start.generation, store.root())
            summary, self.anchor, self.sweep = stored.summary, anchor_of(stored), stored.sweep
            self.stored_model = stored.model if stored.record.complete else None
            if not stored.record.complete:
                reporter.say(f"Resuming from a checkpoint of {counted(stored.model.rows, 'row')}.")
            self.mending = start.generation not in (store.root().current, store.root().pending)
        intake = Intake(checksums=store is not None, gap_refusal=choice.gap_refusal)
        self.fold = Fold(summary, summary.blank(), intake)
        first_cost = methods.solve_seconds(choice.method, width)
        every = request.running.checkpoint_every
        self.checkpoints = Checkpoints(store, start.pointer, start.generation, every, first_cost)

    def complete(self) -> Outcome:
        rows_before = sum(entry.held for entry in self.before.sources) if self.before else 0
        self._read_new()
        changed = self._holds_other_rows()
        if not any(entry.held for _, entry in self.sources):
            raise InputError(f"{listed(source.name for source, _ in self.sources)}: there are no rows to read.")
        same_settings = self.before is not None and self.before.settings == self.record.settings
        if self.stored_model is not None and same_settings and not changed:
            model = self.stored_model
        else:
            refining = Refining(self.record, self.sources, self.plan, self.checkpoints, self.reporter, self.anchor)
            model = refining.model(self.fold, None if changed else self.sweep)
        for entry in self.record.sources:
            entry.in_progress = False
        snapshot = Snapshot(self.record.but(complete=True), model, self.fold.total)
        if self.mending or self.before is None or snapshot.record.model_dump() != self.before.model_dump():
            self.checkpoints.finish(snapshot)
        return Outcome(snapshot, model.rows - rows_before, model is not self.stored_model)

    def _read_new(self) -> None:
        unchanged = {e.id: e.stamp for e in self.before.sources if not e.in_progress} if self.before else {}
        todo = [(s, e) for s, e in self.sources if s.stamp is None or unchanged.get(e.id) != s.stamp]
        sources = [source for source, _ in todo]
        if self.record.streamed == 0 or self.before is None:
            single = methods.may_use_single(self.record.settings, sources, self.plan)
            self.fold.intake = replace(self.fold.intake, single=single)
        try:
            with Progress(self.reporter, "Fitting", sources) as progress:
                self._read(todo, progress)
        except Exception as error:
            # Rows from a stream cannot be had again, so a long run keeps them. A short one leaves no trace.
            streaming = self.checkpoints.written and not all(source.rereadable for source in sources)
            if streaming or self.checkpoints.stop.is_set() or isinstance(error, MemoryLimitError):
                self.checkpoints.save(self._checkpoint)
            if self.checkpoints.stop.is_set():  # Ctrl-C also cuts off whatever writes into the pipe
                raise signals.Stopped from None
            if streaming:
                self.reporter.say(f"The {counted(self.rows, 'row')} before the error are kept, as an unfinished fit.")
            raise

    def _read(self, todo: Sequence[tuple[Source, Entry]], progress: Progress) -> None:
        stretches = [Stretch(source, entry.cursor) for source, entry in todo]
        with closing(self.fold.run(stretches, self.plan)) as steps:
            for receipts in steps:
                for receipt in receipts:
                    self._enter(todo[receipt.stretch][1], receipt)
                    progress.advance(todo[receipt.stretch][0], receipt.rows, receipt.done)
                self.checkpoints.offer(self._checkpoint)
        for source, entry in todo:
            entry.tail = _tail(source)
            for remark in source.remarks:
                self.reporter.warn(remark)
            if not entry.held and any(other.held for other in self.record.sources):
                self.reporter.say(f"{source.name} has no rows.")

    def _enter(self, entry: Entry, receipt: Receipt) -> None:
        if entry.rereadable or not self.fold.intake.checksums:
            mark = Mark(receipt.start, receipt.stop, receipt.checksum, receipt.rows, receipt.gaps, self.rows)
            entry.marks.append(mark)
        entry.rows += receipt.rows
        entry.tail = None  # the piece began with that line
        self.rows += receipt.rows
        self.checkpoints.unsaved = True

    def _holds_other_rows(self) -> bool:
        def extent(record: Record | None) -> list[tuple[str, int, int]]:
            entries = [entry for entry in record.sources if entry.held] if record else []
            return [(entry.id, entry.rows, entry.tail.mark.checksum if entry.tail else 0) for entry in entries]

        return extent(self.before) != extent(self.record)

    def _checkpoint(self) -> Snapshot | None:
        summary = self.fold.total
        if not summary.moments.spread.weight.any():
            return None
        return Snapshot(self.record, publish(self.record, summary, self.anchor), summary, self.anchor)


def _opening_record(start: Start, choice: methods.Choice) -> Record:
    """The record that the run fills in. Its entries are the run's own copies."""
    for entry in start.entries:
        entry.in_progress = True
    if start.record is None:
        return start.new_record(choice.method)
    entries = {entry.id: entry.copied() for entry in start.record.sources if entry.held}
    entries |= {entry.id: entry for entry in start.entries}
    return start.record.but(settings=start.fitting, complete=False, sources=tuple(entries.values()))


def _tail(source: Source) -> Tail | None:
    piece = source.tail()
    if piece is None:
        return None
    digest = xxh3_64()
    (block,) = piece.read(digest)
    return Tail(mark=Mark(piece.start, piece.stop, digest.intdigest(), 1, 0, 0), values=block.values[0].tolist())
