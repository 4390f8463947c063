"""The record of which input a summary holds."""

from __future__ import annotations

from base64 import b64decode, b64encode
from typing import Annotated, Any, NamedTuple
from uuid import uuid4

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer

from streampca.blocks import Vector


class Mark(NamedTuple):
    """One piece that was read."""

    start: int
    stop: int
    checksum: int
    rows: int
    gaps: int
    first_row: int  # how many rows the summary held before it


def _packed(dtype: str, width: int | None) -> tuple[BeforeValidator, PlainSerializer]:
    """Store numbers as base64: a terabyte has tens of thousands of marks, and JSON has no NaN."""

    def unpack(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        numbers = np.frombuffer(b64decode(value), dtype)
        return (numbers.reshape(-1, width) if width else numbers).tolist()

    return BeforeValidator(unpack), PlainSerializer(lambda v: b64encode(np.array(v, dtype).tobytes()).decode())


Marks = Annotated[list[Mark], *_packed("<u8", len(Mark._fields))]
Numbers = Annotated[list[float], *_packed("<f8", None)]


class Tail(BaseModel, frozen=True):
    """A last line with no line ending. It may still grow, so it joins the model but not the summary."""

    mark: Mark
    values: Numbers

    @property
    def row(self) -> Vector:
        return np.array(self.values)


class Entry(BaseModel):
    """One source, and how far it has been read."""

    id: str = Field(default_factory=lambda: uuid4().hex)
    name: str
    location: str | None = None
    stamp: str | None = None
    size: int = 0
    reading: dict[str, Any] = {}  # the settings that it was read with, where they are not the defaults
    layout: dict[str, Any] | None = None  # of a table in text, as it was worked out when its first rows were read
    rereadable: bool = False
    first_row: str | None = None  # digests of values, by which the source is known under any name
    opening: tuple[str, ...] = ()  # of runs of rows near its start
    rows: int = 0
    gaps: int = 0
    marks: Marks = []
    tail: Tail | None = None
    in_progress: bool = False  # named by a run that has not finished

    @property
    def cursor(self) -> int:
        return self.marks[-1].stop if self.marks else 0

    @property
    def held(self) -> int:
        """How many of its rows the model has."""
        return self.rows + (self.tail is not None)

    def copied(self) -> Entry:
        return self.model_copy(update={"marks": list(self.marks)})

    def evidence(self) -> list[str]:
        """Two entries that share any of these share rows."""
        if self.opening or not self.first_row:
            return [self.id, *self.opening]
        whole = f"{self.held}:{self.marks[0].checksum if self.marks else ''}"
        return [self.id, f"{self.first_row}:{whole}", f"{self.first_row}:{self.location}"]
