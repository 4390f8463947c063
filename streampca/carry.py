"""The small state that sequential steps carry from block to block. It is committed with the cursors."""

from __future__ import annotations

from base64 import b64decode, b64encode
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, PlainSerializer


def packed(dtype: str, width: int | None = None) -> tuple[BeforeValidator, PlainSerializer]:
    """Store a list of numbers as base64: it can be long, and JSON has no NaN."""

    def unpack(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        numbers = np.frombuffer(b64decode(value), dtype)
        return (numbers.reshape(-1, width) if width else numbers).tolist()

    return BeforeValidator(unpack), PlainSerializer(lambda v: b64encode(np.array(v, dtype).tobytes()).decode())


Numbers = Annotated[list[float], *packed("<f8")]
Integers = Annotated[list[int], *packed("<i8")]


class Carry(BaseModel, frozen=True):
    # For lags: the source of the last rows, those rows, and their timing.
    origin: str = ""
    history: Numbers = []
    time: int | None = None
    steps: Integers = []
    # For a long log: the interval that is still open, and each tag's last reading.
    interval: int | None = None
    tag_intervals: Integers = []
    tag_values: Numbers = []
    late: int = 0  # readings dropped for coming after their row was closed
