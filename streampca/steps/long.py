"""Turn (time, tag, value) records into rows at a fixed interval."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streampca.blocks import Matrix, Table, Vector, spans

_NEVER = -(2**62)


@dataclass
class Pivot:
    """A row has each tag's last reading in its interval, or else the one before while that is fresh.

    Intervals are numbered from 1970. One in which no tag has a fresh reading gives no row.

    >>> pivot = Pivot.start(width=2, hold=1)
    >>> [rows.tolist() for _, rows in pivot.feed(np.array([0, 0, 1, 3]), np.array([0, 1, 0, 0]), np.arange(4.0), 9)]
    [[[0.0, 1.0], [2.0, 1.0], [2.0, nan]]]
    >>> pivot.open_row()
    (array([3]), array([[ 3., nan]]))
    """

    hold: int  # for how many intervals after its own a reading stays fresh
    current: int  # the interval that may still get readings
    intervals: Table  # of each tag's last reading
    values: Vector

    @classmethod
    def start(cls, width: int, hold: int) -> Pivot:
        return cls(hold, _NEVER, np.full(width, _NEVER), np.full(width, np.nan))

    def late(self, intervals: Table) -> Table:
        """Which records come after their row was closed."""
        late: Table = intervals < np.maximum.accumulate(np.append(self.current, intervals))[:-1]
        return late

    def feed(self, intervals: Table, tags: Table, values: Vector, height: int) -> Iterator[tuple[Table, Matrix]]:
        """Take records that are not late, and give the rows that they close, with their intervals."""
        if len(intervals) == 0:
            return
        known = np.flatnonzero(self.intervals > _NEVER)
        opened, closing = max(self.current, _NEVER), int(intervals[-1])
        times = np.concatenate([self.intervals[known], intervals])
        tags, values = np.concatenate([known, tags]), np.concatenate([self.values[known], values])
        order = np.argsort(tags, kind="stable")
        times, tags, values = times[order], tags[order], values[order]
        marks = np.unique(times)
        keys = tags * (len(marks) + 1) + np.searchsorted(marks, times, "right")
        columns = np.arange(len(self.values))
        for wanted in _live(marks, self.hold, opened, closing, height):
            latest = (
                np.searchsorted(
                    keys, columns * (len(marks) + 1) + np.searchsorted(marks, wanted, "right")[:, None], "right"
                )
                - 1
            )
            fresh = (latest >= 0) & (tags[latest] == columns) & (wanted[:, None] - times[latest] <= self.hold)
            yield wanted, np.where(fresh, values[latest], np.nan)
        last = np.flatnonzero(np.append(tags[1:] != tags[:-1], True))
        self.intervals, self.values = self.intervals.copy(), self.values.copy()
        self.intervals[tags[last]], self.values[tags[last]], self.current = times[last], values[last], closing

    def open_row(self) -> tuple[Table, Matrix]:
        """The row of the current interval, as far as it is known; none before the first record."""
        row = np.where(self.current - self.intervals <= self.hold, self.values, np.nan)
        count = int(self.current > _NEVER)
        return np.full(count, self.current), row[None][:count]


def _live(marks: Table, hold: int, start: int, stop: int, height: int) -> Iterator[Table]:
    """The intervals from start to stop in which some reading is fresh, a few at a time."""
    lows = np.maximum(marks, start)
    lengths = np.maximum(np.minimum(np.append(marks[1:], stop), np.minimum(marks + hold + 1, stop)) - lows, 0)
    ends = np.cumsum(lengths)
    for low, high in spans(0, int(ends[-1]), height):
        counts = np.arange(low, high)
        stretch = np.searchsorted(ends, counts, "right")
        yield lows[stretch] + counts - (ends - lengths)[stretch]
