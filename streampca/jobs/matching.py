"""Recognise the sources that a model already holds, by their content and under any name."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_hexdigest

from streampca.errors import ConflictError, InputError
from streampca.settings import Reading
from streampca.sources.base import Sizes, Source
from streampca.sources.columns import Columns
from streampca.sources.discover import open_source
from streampca.store.ledger import Entry, Mark

_OPENING_ROWS = 16
_CHECKED_PIECES = 2  # before the cursor of a source that has grown: the last one alone may be a single line


def describe(source: Source, sizes: Sizes, *, recognisable: bool = True) -> Entry:
    """A new entry for a source, with nothing read yet."""
    entry = Entry(name=source.name, location=source.location, stamp=source.stamp, size=source.size)
    if not (source.rereadable and recognisable):
        return entry
    rows = source.opening(_OPENING_ROWS, sizes).astype(np.float64)
    digests = [xxh3_64_hexdigest(row.tobytes()) for row in rows]
    entry.rereadable, entry.first_row = True, next(iter(digests), None)
    # Unrelated logs can open with the same idle rows, so only varied rows tell a source from all others.
    if len(digests) == _OPENING_ROWS and len(set(digests)) > _OPENING_ROWS // 2:
        entry.opening = xxh3_64_hexdigest("".join(digests).encode())
    return entry


def match(sources: Sequence[Source], entries: Sequence[Entry], sizes: Sizes) -> list[Entry]:
    """An entry for each source: the one that the model has for it, brought up to date, or a new one."""
    free = {entry.id: entry for entry in entries if entry.rereadable}
    by_place, by_row = defaultdict(list), defaultdict(list)
    for entry in sorted(free.values(), key=lambda entry: -entry.rows):
        by_place[entry.location].append(entry)
        by_row[entry.first_row].append(entry)

    found: dict[int, Entry] = {}
    for index, source in enumerate(sources):
        for entry in by_place[source.location] if source.stamp else ():
            if entry.stamp == source.stamp and entry.id in free:
                found[index] = free.pop(entry.id).copied()
                break
    fresh = {index: describe(source, sizes) for index, source in enumerate(sources) if index not in found}
    # Sources that stayed in place choose first, so that one file does not claim the entry of its twin.
    for in_place in (True, False):
        for index, new in fresh.items():
            if index in found or not new.rereadable:
                continue
            for entry in by_place[new.location] if in_place else by_row[new.first_row]:
                if entry.id in free and _continues(sources[index], new, entry, sizes, in_place=in_place):
                    progress = {
                        "id": entry.id,
                        "rows": entry.rows,
                        "marks": list(entry.marks),
                        "tail": entry.tail,
                    }
                    found[index] = new.model_copy(update=progress)
                    del free[entry.id]
                    break
    for index, new in fresh.items():
        if index not in found and new.first_row:
            _refuse_changed(new, [entry for entry in by_row[new.first_row] if entry.id in free and entry.rows])
    return [found.get(index) or fresh[index] for index in range(len(sources))]


def reopen(entry: Entry, reading: Reading, columns: Columns, sizes: Sizes) -> Source | None:
    """The source of an entry, if it is still where it was and still holds what was read."""
    if not (entry.rereadable and entry.location and os.path.exists(entry.location)):
        return None
    try:
        source = open_source(entry.location)
        source.bind(reading, columns)
        return source if match([source], [entry], sizes)[0].id == entry.id else None
    except InputError:
        return None


def _continues(source: Source, new: Entry, entry: Entry, sizes: Sizes, *, in_place: bool) -> bool:
    """Whether a source begins with all that was read under an entry."""
    if not entry.marks:  # at most an unfinished line was read
        return (in_place and entry.location is not None) or (
            entry.tail is not None and _has(source, [entry.tail.mark], sizes)
        )
    if new.first_row != entry.first_row:
        return False
    if new.size > entry.size and source.stamp and len(entry.marks) > 1 + _CHECKED_PIECES:
        return _has(source, entry.marks[:1], sizes) and _has(source, entry.marks[-_CHECKED_PIECES:], sizes)
    return _has(source, entry.marks, sizes)


def _has(source: Source, marks: Sequence[Mark], sizes: Sizes) -> bool:
    return source.holds([(mark.start, mark.stop, mark.checksum) for mark in marks], sizes)


def _refuse_changed(new: Entry, alike: Sequence[Entry]) -> None:
    for entry in alike:
        if new.location and new.location == entry.location:
            how = "is shorter than it was" if new.size < entry.size else "has changed"
            raise ConflictError(
                f"{new.name} {how} since the model read it, and rows cannot be taken back out. "
                "Fit again with --overwrite."
            )
        if new.opening and new.opening == entry.opening:
            raise ConflictError(
                f"{new.name} starts with the same rows as {entry.name}, which the model holds, but then differs: "
                "it has changed. Rows cannot be taken back out, so fit again with --overwrite."
            )
