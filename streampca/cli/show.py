"""Print a model."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from streampca.cli.console import Console, printable
from streampca.errors import counted, listed
from streampca.jobs.describe import as_json, names_where
from streampca.model import Model
from streampca.store.generations import Store
from streampca.store.snapshot import Record

_MOST_LINES = 30


def show(options: Namespace, settings: Mapping[str, Any]) -> None:
    store, partial = Store(options.model), settings.get("partial", False)
    record, model = store.load_model(newest=partial, unfinished=True)
    root = store.root()
    if root.pending and not partial:
        rows = counted(root.generations[root.pending].rows, "row")
        Console().say(f"An unfinished run has reached {rows}, and will replace this model. --partial shows it.")
    if options.json:
        print(json.dumps(as_json(record, model)))
        return
    settings_used = record.settings
    traits = [
        f"{counted(model.rows, 'row')} × {counted(int(model.observed.sum()), 'column')}",
        f"method {record.method}",
        *(["standardized"] if settings_used.standardize else []),
        *(["area-weighted"] if settings_used.area_weights else []),
        *([] if settings_used.center else ["not centred"]),
        *(["whitened"] if settings_used.whiten else []),
        *([f"half-life {settings_used.half_life:,g} rows"] if settings_used.half_life else []),
        *([f"{record.passes} passes"] if record.passes > 1 else []),
        *([f"stopped at --{record.stopped}"] if record.stopped else []),
        *([] if record.complete else ["unfinished"]),
    ]
    print(f"{printable(store.name)}: {', '.join(traits)}")
    print(f"From {listed(entry.name for entry in record.sources if entry.held)}.")
    for remark in remarks(record, model):
        print(remark)
    print()
    print_variances(model)
    print_limits(record, model)


def remarks(record: Record, model: Model) -> Iterator[str]:
    """What the owner of the data should know about its columns."""
    if record.labels:
        yield f"Kept out of the fit, as labels: {listed(record.labels)}."
    if grid := record.grid:
        axes = " × ".join(f"{printable(name)} ({size:,})" for name, size in grid.axes.items())
        absent = grid.size - len(grid.cells)
        less = f", less {absent:,} that are masked or left out" if absent else ""
        yield f"The columns are the cells of {axes}{less}."
    if empty := names_where(record, ~model.observed):
        yield f"Left out, with no values: {listed(empty)}."
    if record.settings.center and model.rows > 1 and (constant := names_where(record, model.variance == 0)):
        yield f"Constant, so with zero loadings: {listed(constant)}."
    if gaps := int(model.missing[model.observed].sum()):
        yield f"{counted(gaps, 'gap')} in {listed(names_where(record, model.observed & (model.missing > 0)))}."
    asked = record.settings.n_components
    if isinstance(asked, int) and asked > len(model.components):
        yield f"There is room for only {counted(len(model.components), 'component')}, not {asked}."


def print_variances(model: Model) -> None:
    ratios = model.explained_variance_ratio
    lines = [
        f"{f'PC{number}':<10}{variance:>14.6g}{ratio:>10.2%}{total:>12.2%}"
        for number, (variance, ratio, total) in enumerate(
            zip(model.explained_variance, ratios, np.cumsum(ratios), strict=True), 1
        )
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 2 : -1] = ["..."]
    print(f"{'component':<10}{'variance':>14}{'share':>10}{'cumulative':>12}", *lines, sep="\n")
    if model.error_bound is not None:
        print(f"Relative error of each variance: {model.error_bound:.1e} at most.")


def print_limits(record: Record, model: Model) -> None:
    limits, alarming = record.limits, record.alarming
    if limits is None or alarming is None:
        return
    kept = f"{counted(len(model.components), 'component')} and {counted(record.settings.lags or 0, 'lag')}"
    print(f"\nA baseline of {kept}, with limits from {counted(limits.rows, 'held-out row')}.")
    print(
        f"T² above {limits.t2:.5g} or Q above {limits.q:.5g} is an alarm, "
        f"as about {100 * alarming.false_alarms:g}% of normal rows are."
    )
    print(
        f"With --on-delay {alarming.on_delay} and --off-delay {alarming.off_delay}, expect about "
        f"{float(f'{limits.false_episodes:.2g}'):,g} false episodes in a million rows, "
        f"or {float(f'{limits.false_episodes * 0.0864:.2g}'):,g} a day at one row a second."
    )
