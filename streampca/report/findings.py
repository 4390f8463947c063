"""What was found, in plain sentences."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from streampca.analyses.correspondence import chi_square
from streampca.analyses.episodes import Episode
from streampca.errors import counted, listed
from streampca.jobs.binding import columns_of
from streampca.jobs.describe import variance_split
from streampca.model import Model
from streampca.report.figure import shortened
from streampca.report.loadings import is_mapped, strongest_sensors
from streampca.report.survey import Alarms, Survey
from streampca.store.snapshot import Record

_ENOUGH = 0.9
_DOMINANT = 0.9  # of PC1's squared length, in one column


def sentences(record: Record, model: Model, survey: Survey | None) -> Iterator[str]:
    """Alarms come first, since they are what a reader must not miss."""
    if survey and survey.alarms and record.alarming:
        yield from _about_alarms(survey, survey.alarms, record.alarming.false_alarms)
    elif survey and survey.alarms:
        yield from _about_outliers(survey, survey.alarms)
    yield from about_model(record, model)
    if survey and not survey.scored:
        yield "None of the rows read has scores to draw."
    if (limits := record.limits) and not survey:
        figure = "outlier map" if record.settings.robust else "control charts"
        yield f"The limit of T² is {limits.t2:.5g}, and that of Q is {limits.q:.5g}. Give rows to see the {figure}."


def about_model(record: Record, model: Model) -> Iterator[str]:
    lags = record.settings.lags or 0
    width = counted(int(model.analysed.sum()) // (lags + 1), "column")
    traits = (", standardized" if record.settings.standardize else "") + (
        f", with {counted(lags, 'lag')}" if lags else ""
    )
    unfinished = "" if record.complete else " Its fit has not finished."
    yield f"The model stands for {counted(model.rows, 'row')} of {width}{traits}.{unfinished}"
    yield from _about_analysis(record, model)
    shares = np.cumsum(model.explained_variance_ratio)
    if not shares[-1]:
        yield "No column varies, so there is nothing to find."
        return
    enough = min(int(np.searchsorted(shares, _ENOUGH)) + 1, len(shares))
    more = f", and the first {enough:,} hold {shares[enough - 1]:.1%}" if enough > 1 else ""
    leaders = "" if is_mapped(record) else f" PC1 is led by {in_words(leading_columns(record, model, 0))}."
    yield f"The first component holds {shares[0]:.1%} of the {quantity(record)}{more}.{leaders}"
    lopsided = np.abs(model.components[0]).max() ** 2 > _DOMINANT and shares[0] > 0.5 and len(record.columns) > 2
    if lopsided and not record.settings.standardize and quantity(record) == "variance":
        yield "That one column outweighs the others. If their units differ, fit again with --standardize."
    if gaps := int(model.missing[model.observed].sum()):
        yield f"The table had {counted(gaps, 'gap')}."


def _about_analysis(record: Record, model: Model) -> Iterator[str]:
    if model.outliers is not None:
        yield f"To be safe from outliers, its fit left out the {counted(model.outliers, 'farthest row')}."
    if model.contingency:
        statistic, freedom = chi_square(model)
        yield (
            f"Their total inertia is {model.total_variance:.4g}, and chi-square is {statistic:,.1f} "
            f"on {freedom:,} degrees of freedom."
        )
    if constraint := model.constraint:
        split = variance_split(constraint)
        for part, places in (("removed", constraint.removed), ("explained", constraint.explaining)):
            if places:
                names = listed(shortened(record.columns[place]) for place in places)
                yield f"{split[part] / (split['total'] or 1):.1%} of the variance is {part} by {names}."


def quantity(record: Record) -> str:
    """What the components share out."""
    if record.settings.constrained:
        return "explained variance" if record.settings.explain_by else "remaining variance"
    return "inertia" if record.settings.analysis == "correspondence" else "variance"


def leading_columns(record: Record, model: Model, index: int) -> list[str]:
    component = model.components[index]
    places = strongest_sensors(record, component, 3)
    sensors = columns_of(record).names
    names = [
        sensors[place % len(sensors)] for place in places if abs(component[place]) >= abs(component[places[0]]) / 2
    ]
    return [shortened(name) if record.named else f"column {name}" for name in names]


def _about_alarms(survey: Survey, alarms: Alarms, false_alarms: float) -> Iterator[str]:
    judged = survey.rows - alarms.idle
    idle = f" Another {alarms.idle:,} were idle." if alarms.idle else ""
    yield (
        f"Of {counted(judged, 'row')} judged, {alarms.count:,} alarmed ({alarms.count / max(judged, 1):.1%}, where "
        f"normal operation gives about {100 * false_alarms:g}%), with {counted(alarms.episodes, 'episode')}.{idle}"
    )
    if alarms.longest:
        worst = alarms.longest[0]
        subject = "That episode" if alarms.episodes == 1 else "The longest"
        yield f"{subject} runs from {' to '.join(span_of(worst))}, and points to {in_words(worst.causes)}."


def _about_outliers(survey: Survey, alarms: Alarms) -> Iterator[str]:
    judged = survey.rows - alarms.idle
    yield f"Outliers: {alarms.count:,} of the {counted(judged, 'row')} read ({alarms.count / max(judged, 1):.1%})."
    if alarms.blamed:
        yield f"The column most often behind them is {shortened(alarms.blamed.most_common(1)[0][0])}."


def episode_line(episode: Episode) -> tuple[str, ...]:
    """Its number, causes, alarms, start and end."""
    number = f"{episode.number:,}{'' if episode.cleared else ' (open)'}"
    return number, in_words(episode.causes), f"{episode.alarms:,}", *span_of(episode)


def span_of(episode: Episode) -> tuple[str, str]:
    return (
        shortened(episode.first_time or f"row {episode.first:,}"),
        shortened(episode.last_time or f"row {episode.last:,}"),
    )


def in_words(names: Iterable[str]) -> str:
    """
    >>> in_words(["a", "b", "c"]), in_words(["a"])
    ('a, b and c', 'a')
    """
    *first, last = [shortened(name, 60) for name in names] or [""]
    return f"{', '.join(first)} and {last}" if first else last
