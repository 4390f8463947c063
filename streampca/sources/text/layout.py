"""How a table is laid out, worked out once from its first lines."""

from __future__ import annotations

import csv
from dataclasses import dataclass

from streampca.errors import InputError
from streampca.sources.columns import Header

GAP_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None")
_SAMPLE_LINES = 1000


@dataclass(frozen=True)
class Layout:
    separator: str
    data_start: int  # in bytes
    line_bytes: int
    header: Header
    multiline: bool = False  # some cell has a line break in it


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return "_" not in cell


def infer(head: bytes, whole: bool) -> Layout:
    if b"\0" in head:
        raise InputError("it is not text. The other formats are known by their endings: .npy, .parquet, .zarr.")
    lines = head.splitlines(keepends=True)
    if not whole or (len(lines) > 2 and not head.endswith(b"\n")):
        lines.pop()
    texts = [line.decode("utf-8-sig", "replace") for line in lines[:_SAMPLE_LINES]]
    filled = [text for text in texts if text.strip()]
    if not filled:
        raise InputError("it is empty.")
    separator = next((mark for mark in "\t;" if all(mark in text for text in filled)), ",")
    reader = csv.reader(texts, delimiter=separator)
    first = [cell.strip() for cell in next(row for row in reader if row)]
    header_lines = reader.line_num
    body = [row for row in reader if len(row) == len(first)]
    columns = list(zip(*body, strict=True))
    labels = {index for index, cells in enumerate(columns) if _is_text(cells)}
    multiline = any("\n" in cell for index in labels for cell in columns[index])
    line_bytes = sum(map(len, lines)) // len(lines)
    if all(is_number(cell) or cell in GAP_WORDS for index, cell in enumerate(first) if index not in labels) and (
        len(labels) < len(first)
    ):
        return Layout(separator, 0, line_bytes, Header.unnamed(len(first), frozenset(labels)), multiline)
    labels |= {0} if not first[0] else set()
    names = tuple(name or str(index) for index, name in enumerate(first))
    return Layout(
        separator, sum(map(len, lines[:header_lines])), line_bytes, Header.of(names, frozenset(labels)), multiline
    )


def _is_text(cells: tuple[str, ...]) -> bool:
    filled = [cell for cell in cells if cell.strip() not in GAP_WORDS]
    return bool(filled) and not any(map(is_number, filled))
