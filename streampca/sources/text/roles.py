"""What each column is for, judged from its name and a sample of its cells."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

from streampca.blocks import Vector
from streampca.sources.text.cells import CLOCK, Kind, are_plain, kind_of, number_in

# A "code" is text among which numbers were seen; a "blank" has neither a name nor a value.
Role = Literal["number", "time", "text", "code", "index", "counter", "blank"]

_LEAST_COUNTED = 8
_MOST_STATES = 12
_STAMP_NAME = re.compile(r"(unix |utc )?(time ?stamp|date ?time|date|datum|epoch|unix ?time)( (utc|ms|s|start|end))?")
_TIME_NAME = re.compile(
    r"\b(time|timestamp|datetime|date|datum|epoch|zeit|uhrzeit|clock|elapsed|uptime|millis|unixtime|utc)\b"
    r"|^(ts|jd|mjd|doy|year|day|days|seconds|minutes|hours)$"
)
_INDEX_NAME = re.compile(
    r"(.* )?(id|index|idx)|(row|record|rec|sample|obs|scan|frame|seq|step|n|no|nr)( n\w*)?|counter"
)
_UNIT_NAME = re.compile(r"site|station|plot|subject|patient|participant|specimen")  # what a row is about
_PARTS = (
    (r"yy|yyyy|yr|year|jahr", 0, 2200),
    (r"mm|mo|mon|month|monat", 1, 12),
    (r"dd|dy|day|tag|doy", 1, 366),
    (r"hh|hr|hour|stunde|hhmm", 0, 2400),
    (r"mm|mn|mi|min|minute", 0, 59),
    (r"ss|sec|second", 0, 60),
)
_PACKED_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-4])([0-5]\d){0,2})?")
_EPOCH = re.compile(r"1\d{9}(\d{3}){0,3}(\.\d+)?")
_QUANTITY = re.compile(
    r"[<>≤≥$€£] ?-?[\d.,]+|-?[\d.,]+ ?[%€°]\w?|-?\d*[.,]\d+ ?(?:[^\d\s]{1,6}|[^\W\d]\w?\d(?:/\w+)?)|-?\d+ [^\d\s]{1,3}"
    r"|[$€£]? ?\([$€£]?[\d.,]+%?\)|[\d.,]+-|-[$€£][\d.,]+"  # negative, as accounts write it
)


def find_roles(
    names: Sequence[str], columns: Sequence[Sequence[str]], decimal: str
) -> tuple[list[Role], tuple[int, ...], set[str]]:
    """Each column's role, the columns that together give the time, and the words that stand for gaps."""
    roles: list[Role] = ["number"] * len(columns)
    numbers: dict[int, Vector] = {}
    words: dict[int, set[str]] = {}
    for index, (name, cells) in enumerate(zip(names, columns, strict=True)):
        if decimal != "," and are_plain(cells):
            if not (float(cells[0]).is_integer() or _EPOCH.fullmatch(cells[0]) or _names_a_time(name)):
                continue
            values = np.array(cells, dtype=float)
        else:
            kinds = list(map(kind_of, cells))
            roles[index] = _by_cells(cells, kinds)
            if Kind.OTHER not in kinds:
                words[index] = {cell for cell, kind in zip(cells, kinds, strict=True) if kind in (Kind.WORD, Kind.GAP)}
            if not any(cells) and (_STAMP_NAME.fullmatch(_words(name)) or _words(name) == "time"):
                roles[index] = "time"
            if roles[index] != "number" or kinds.count(Kind.NUMBER) <= 0.9 * len(cells):
                continue
            values = np.array([number_in(cell, decimal) for cell in cells], dtype=float)
        numbers[index] = values[np.abs(values) < 1e300]
    gap_words = {word for index, own in words.items() if roles[index] == "number" for word in own}
    for index, own in words.items():
        if roles[index] == "text" and own <= gap_words:
            roles[index] = "number"  # a dead sensor, which says what the others say when they fail
    parts = _time_parts(names, numbers, dated="time" in roles)
    guessed = {index: _by_values(names[index], columns[index], values) for index, values in numbers.items()}
    guessed |= dict.fromkeys(parts, "time")
    if any(guessed.get(index, role) == "number" for index, role in enumerate(roles)):
        roles = [guessed.get(index, role) for index, role in enumerate(roles)]
    return roles, _times(roles, columns, parts, set(numbers)), gap_words


def may_label(name: str) -> bool:
    """Whether a name is one that a column of times or an index might have."""
    words = _words(name)
    return (
        bool(_STAMP_NAME.fullmatch(words) or _UNIT_NAME.fullmatch(words))
        or _names_a_time(name)
        or _names_an_index(name)
    )


def _by_cells(cells: Sequence[str], kinds: Sequence[Kind]) -> Role:
    count = Counter(kinds)
    texts = [cell for cell, kind in zip(cells, kinds, strict=True) if kind in (Kind.WORD, Kind.OTHER)]
    if count[Kind.TIME] > count[Kind.NUMBER] and count[Kind.TIME] >= len(texts):
        return "time"
    # Numbers with units are readings too. They are refused one by one, not left out.
    readings = count[Kind.NUMBER] + sum(bool(_QUANTITY.fullmatch(text)) for text in texts if len(text) < 40)
    if 2 * readings >= count[Kind.NUMBER] + len(texts):
        return "number"
    # A sensor has a few words for its failures, and more values than words.
    values = {cell for cell, kind in zip(cells, kinds, strict=True) if kind is Kind.NUMBER}
    if readings and not count[Kind.OTHER] and len(set(texts)) <= max(3, min(len(values) // 2, _MOST_STATES)):
        return "number"
    return "code" if count[Kind.NUMBER] else "text"


def _by_values(name: str, cells: Sequence[str], values: Vector) -> Role:
    words, steps, whole = _words(name), np.diff(values), _are_whole(values)
    moving = steps[steps != 0]
    ordered = len(moving) > 0 and max((moving > 0).mean(), (moving < 0).mean()) >= 0.98
    # A time or an index may start again with each trial, and then its even steps tell.
    even = len(moving) >= _LEAST_COUNTED and np.isclose(moving, np.median(moving), 0.01, 0).mean() >= 0.75
    restarting = even and words.split()[:1] in (
        ["time"],
        ["t"],
        ["elapsed"],
        ["zeit"],
    )  # not a factor, as dwell time is
    if _STAMP_NAME.fullmatch(words) or (
        _names_a_time(name) and (ordered or restarting or all(map(_EPOCH.fullmatch, cells)))
    ):
        return "time"
    if ordered and len(cells) > 2 and all(map(_PACKED_DATE.fullmatch, cells)):
        return "time"
    if ordered and len(cells) > 2 and all(map(_EPOCH.fullmatch, cells)) and np.median(abs(moving)) < values[0] / 500:
        return "time"
    if words in ("n", "no") and len(values) < _LEAST_COUNTED and not (steps == 1).all():
        return "number"  # a size or an answer: so few counts are often in order by chance
    if whole and (
        words == "unnamed 0"
        or words.split()[-1:] == ["id"]
        or (_UNIT_NAME.fullmatch(words) and len(set(values)) == len(values) >= _LEAST_COUNTED)
        or ((ordered or (even and np.median(moving) == 1)) and _names_an_index(name))
    ):
        return "index"
    return "counter" if whole and len(values) >= _LEAST_COUNTED and (steps == 1).mean() >= 0.98 else "number"


def _time_parts(names: Sequence[str], numbers: dict[int, Vector], *, dated: bool) -> list[int]:
    """The columns of a time that is split into year, month, day and so on."""

    def fits(index: int, low: int, high: int) -> bool:
        values = numbers.get(index)
        return values is not None and _are_whole(values) and low <= values.min() and values.max() <= high

    found: dict[int, int] = {}
    if not any(names):  # only their order and their ranges tell
        for unit, (low, high) in enumerate(((1900, 2100), (1, 12), (1, 31), (0, 24), (0, 59), (0, 59))):
            stamps = list(zip(*(numbers[index] for index in found), strict=False))
            if not fits(unit, low, high) or (unit > 2 and len(set(stamps)) == len(stamps)):
                break
            found[unit] = unit
        stamps = list(zip(*(numbers[index] for index in found), strict=False))
        return list(found) if len(found) > 2 and len(stamps) > 2 and all(a <= b for a, b in pairwise(stamps)) else []
    for unit, (pattern, low, high) in enumerate(_PARTS):
        if unit > 3 and unit - 1 not in found:  # mm and min are minutes only after an hour
            break
        for index in numbers:
            if index not in found.values() and re.fullmatch(pattern, names[index].lower()) and fits(index, low, high):
                found[unit] = index
                break
    return list(found.values()) if len(found) > 1 or (dated and list(found) == [3]) else []


def _times(roles: list[Role], columns: Sequence[Sequence[str]], parts: list[int], numeric: set[int]) -> tuple[int, ...]:
    times = {i: next(filter(None, columns[i]), "") for i, role in enumerate(roles) if role == "time"}
    parts = [index for index in parts if index in times]
    written = [index for index in times if index not in numeric]
    # 18.00.00 could be either; it is the clock where another column is the date.
    dates = [index for index in written if not CLOCK.fullmatch(times[index])]
    clocks = [index for index in written if index not in dates]
    if dates and CLOCK.search(re.sub(r"^\S+?[T_ ]|^[^:]*$", "", times[dates[0]])):
        return (dates[0],)
    if len(parts) > 2 or not dates:
        return tuple(parts + clocks[:1] if parts else [i for i in times if i in numeric][:1] + clocks[:1])
    return (dates[0], *(clocks[:1] or parts))


def _names_a_time(name: str) -> bool:
    return bool(_TIME_NAME.search(_words(name)) or re.fullmatch(r"t( ?[\[(/]\w*s[\])]?)?", name))


def _names_an_index(name: str) -> bool:
    return name.endswith("#") or bool(_INDEX_NAME.fullmatch(_words(name)))


def _are_whole(values: Vector) -> bool:
    return len(values) > 0 and bool((values == np.floor(values)).all())


def _words(name: str) -> str:
    """
    >>> _words("TimeGPS"), _words("sample_no.")
    ('time gps', 'sample no')
    """
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()
