"""Set each row beside those before it, for dynamic PCA."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from streampca.blocks import Matrix, Table

_FIRST_STEPS = 31  # whose median is the feed's usual time between rows
_GAP = 2.5  # usual steps; loggers that round their clock skip one now and then


def lagged_names(names: tuple[str, ...], lags: int) -> tuple[str, ...]:
    """
    >>> lagged_names(("a", "b"), 1)
    ('a', 'b', 'a[-1]', 'b[-1]')
    """
    return (*names, *(f"{name}[-{lag}]" for lag in range(1, lags + 1) for name in names))


@dataclass
class Lagger:
    lags: int
    history: Matrix  # the unbroken rows that came last, at most `lags` of them
    time: int | None = None
    steps: list[int] = field(default_factory=list)

    def forget(self) -> None:
        self.history = self.history[:0]

    def feed(self, values: Table, times: Table | None, kept: Table | None) -> tuple[Table, Table]:
        """The widened rows, with gaps where history is lacking, and which rows have all of theirs."""
        count, width, held = len(values), values.shape[1], len(self.history)
        breaks = np.zeros(count, bool) if times is None else self._breaks(times)
        if kept is not None:
            breaks[1:] |= ~kept[:-1]
        index = np.arange(count)
        depth = index - np.maximum.accumulate(np.where(breaks, index, -held))  # how many rows lead up to each
        dtype = np.result_type(values.dtype, np.float32)
        joined = np.concatenate([np.full((self.lags - held, width), np.nan), self.history, values], dtype=dtype)
        wide = np.empty((count, self.lags + 1, width), dtype)
        for lag in range(self.lags + 1):
            wide[:, lag] = joined[self.lags - lag : self.lags - lag + count]
        for lag in range(1, self.lags + 1):
            wide[depth < lag, lag] = np.nan
        unbroken = min(depth[-1] + 1, self.lags) if kept is None or kept[-1] else 0
        self.history = joined[len(joined) - unbroken :].astype(np.float64)
        return wide.reshape(count, -1), depth >= self.lags

    def _breaks(self, times: Table) -> Table:
        """Which rows follow a gap in time. Each is judged by earlier rows alone, so block sizes do not matter."""
        steps = np.diff(times, prepend=times[0] if self.time is None else self.time)
        self.time = int(times[-1])
        usual, at = np.zeros(len(steps)), 0
        for at in np.flatnonzero(steps)[: _FIRST_STEPS - len(self.steps)]:
            usual[at] = np.median(self.steps) if self.steps else steps[at]
            self.steps = [*self.steps, int(steps[at])]
        usual = np.where(usual == 0, np.median(self.steps) if self.steps else 0, usual)
        breaks: Table = (np.abs(steps) > _GAP * np.abs(usual)) | (np.sign(steps) * np.sign(usual) < 0)
        return breaks
