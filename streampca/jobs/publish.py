"""From a summary to the model that users see."""

from __future__ import annotations

import numpy as np

from streampca.blocks import Block, Matrix
from streampca.errors import InputError, listed
from streampca.jobs.fold import Intake
from streampca.model import Model
from streampca.store.snapshot import Record, Snapshot
from streampca.updaters.exact import Exact
from streampca.updaters.summary import Summary, solve


def tails(record: Record) -> list[Block]:
    return [Block(entry.tail.row[None]) for entry in record.sources if entry.tail]


def with_tails(record: Record, summary: Summary) -> Summary:
    blocks = tails(record)
    if not blocks:
        return summary
    return Intake().add(summary, Block(np.vstack([block.values for block in blocks])))


def publish(record: Record, summary: Summary, anchor: Matrix | None) -> Model:
    """Solve a summary together with the rows that are not yet final."""
    whole = with_tails(record, summary)
    check_range(record, whole)
    return solve(whole, sum(entry.held for entry in record.sources), record.settings).aligned(anchor)


def check_range(record: Record, summary: Summary) -> None:
    spread = summary.moments.spread
    if not spread.weight.any():
        raise InputError(f"{listed(entry.name for entry in record.sources)}: there is not one number to fit.")
    with np.errstate(over="ignore", invalid="ignore"):
        size = spread.squares + (0 if record.settings.center else spread.weight * summary.moments.mean**2)
        huge = ~np.isfinite(size * len(size))
    if huge.any():
        raise InputError(
            f"{listed(entry.name for entry in record.sources if entry.in_progress) or 'The input'}: the values of "
            f"{listed(np.array(record.columns)[huge].tolist())} are too large for float64 once they are squared."
        )


def anchor_of(snapshot: Snapshot) -> Matrix | None:
    """The components whose signs the next model keeps."""
    return snapshot.model.components if snapshot.record.complete else snapshot.anchor


def broken_promise(summary: Summary, model: Model) -> str | None:
    """A warning, where float32 products have left a model less exact than promised."""
    if not isinstance(summary, Exact) or summary.keeps_promise(model):
        return None
    return (
        "The smallest variances may be less exact than 1e-5, since some of the rows were summed in float32 "
        "and cannot be read again; error_bound says by how much. Keep fewer components, or fit the sources anew."
    )
