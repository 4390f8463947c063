"""What a caller asks of the engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from streampca.settings import Fitting, Reading, Running
from streampca.sources.base import Source


@dataclass(frozen=True)
class Request:
    sources: Sequence[Source]
    fitting: Fitting
    reading: Reading
    running: Running
    adding: bool = False  # an update: the model may hold more than these sources, and lends its settings
    used_memory: int = 0  # what already counts against --memory
