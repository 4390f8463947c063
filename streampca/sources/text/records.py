"""Parse whole records into numbers and labels."""

from __future__ import annotations

import csv
import io
from typing import Any

import pyarrow as pa
import pyarrow.csv

from streampca.sources.arrow import POOL
from streampca.sources.text.layout import GAP_WORDS, Layout, is_number


class BadRecordError(Exception):
    """A record cannot be read. The source adds where in the file its piece began."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(line, cause)
        self.line, self.cause = line, cause


def record_end(data: bytes) -> int:
    """Where the last whole record ends. A line break inside quotes ends none."""
    end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
    if b'"' in data:
        quotes = data.count(b'"', 0, end)
        while quotes % 2 and end:
            before = data.rfind(b"\n", 0, end - 1) + 1
            quotes, end = quotes - data.count(b'"', before, end), before
    return end


def parse(data: Any, layout: Layout, values: tuple[int, ...], labels: tuple[int, ...]) -> Any:
    """A pyarrow table of the value columns as float64, then the label columns as text."""
    names = layout.header.names
    kinds = {names[index]: pa.float64() for index in values} | {names[index]: pa.string() for index in labels}
    try:
        return pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, column_names=names, block_size=max(1 << 20, 64 * layout.line_bytes)
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=kinds, include_columns=list(kinds), null_values=GAP_WORDS),
            memory_pool=POOL,
        )
    except pa.ArrowInvalid as error:
        raise _located(bytes(data), layout, values) or BadRecordError(0, str(error)) from None


def _located(data: bytes, layout: Layout, values: tuple[int, ...]) -> BadRecordError | None:
    names = layout.header.names
    reader = csv.reader(io.StringIO(data.decode(errors="replace"), newline=""), delimiter=layout.separator)
    for row in reader:
        if row and len(row) != len(names):
            return BadRecordError(reader.line_num, f"it has {len(row)} fields where the table has {len(names)}.")
        for index in values if row else ():
            if row[index] not in GAP_WORDS and not is_number(row[index]):
                return BadRecordError(
                    reader.line_num,
                    f"{row[index]!r} in column {names[index]!r} is not a number. "
                    "Mend the cell, or leave the column out with --exclude.",
                )
    return None
