"""Tables that have to be loaded whole. They are written out as text, so that one set of rules reads them all."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence

from streampca.errors import InputError
from streampca.settings import Reading
from streampca.sources.files import File
from streampca.sources.text.feeds import Feed, LoadedFeed, recoded
from streampca.sources.text.heading import has_width
from streampca.sources.text.source import TextSource
from streampca.sources.text.splitting import ALIGNED, find_separator, is_reading, split, usual_width

_CELL_BYTES = 80  # a cell as a Python string, which the allocator is slow to give back


def from_rows(
    rows: Sequence[list[str]], name: str, file: File | None, reading: Reading, separator: str = ";"
) -> TextSource:
    changes: dict[str, object] = {"separator": separator, "encoding": "utf_8"}
    cells: Iterable[Sequence[str]] = rows
    if reading.transpose:
        cells, changes["skip"] = _turned(rows, reading.skip or 0), None
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(cells)
    feed = LoadedFeed(text.getvalue().encode(errors="replace"), file)
    source = TextSource(feed, name, reading.model_copy(update=changes))
    source.resident = feed.size + _CELL_BYTES * sum(map(len, rows))
    return source


def transposed(feed: Feed, name: str, reading: Reading) -> TextSource:
    """Text with a line for each variable."""
    feed, _, codec = recoded(feed, reading.encoding)
    with feed.reader(0) as (read, _):
        data = b"".join(iter(lambda: read(1 << 22), None))
    lines = list(io.StringIO(data.decode(codec, "replace"), newline=""))
    separator = reading.separator or find_separator(lines[reading.skip or 0 :])
    rows = [row for _, row in split(lines, separator)]
    return from_rows(rows, name, feed.file, reading, "\t" if separator == ALIGNED else separator)


def _turned(rows: Sequence[list[str]], skip: int) -> Iterable[Sequence[str]]:
    width = usual_width(rows[skip:])
    table: list[list[str]] = []
    for number, row in enumerate(rows[skip:], skip + 1):
        titled = not table and sum(map(bool, row)) < min(2, width) and not any(map(is_reading, row))
        if not any(row) or titled:
            continue
        if has_width(row, width):
            table.append(row[:width])
        elif not table and len(row) == width - 1 and not all(map(is_reading, row)):
            table.append(["", *row])
        elif 2 * sum(map(is_reading, row)) > len(row):
            raise InputError(f"line {number} has {len(row)} fields where the table has {width}.")
    return zip(*table, strict=True)
