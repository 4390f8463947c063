"""Ways to keep rounding small, above all in float32."""

from __future__ import annotations

import numpy as np

from streampca.blocks import Table, Vector

_SAMPLE = 16


def typical_row(values: Table) -> Table:
    """A provisional mean. It is made of values that occur, so a constant column centres to exactly zero."""
    sample = _sorted_sample(values)
    typical: Table = sample[len(sample) // 2]
    return typical


def repeats_values(values: Table) -> bool:
    """Whether a column keeps returning to a few values, apart from its typical one.

    Adding the same number again and again rounds the same way each time. On two-valued columns that
    made float32 products wrong by 5e-5, a hundred times more than on continuous ones.
    """
    sample = _sorted_sample(values)
    close = 1e-4 * (sample[-1] - sample[0])
    repeats = (np.diff(sample, axis=0) <= close) & (np.abs(sample[1:] - sample[len(sample) // 2]) > close)
    return bool((repeats.sum(axis=0) >= 3).any())


def column_sums(rows: Table) -> Vector:
    """Sums in 64 interleaved parts, so that no float32 accumulator runs long."""
    whole = len(rows) - len(rows) % 64
    if rows.dtype == np.float64:
        return np.asarray(np.ones(len(rows)) @ rows)
    parts = np.ones(whole // 64, rows.dtype) @ rows[:whole].reshape(whole // 64, 64 * rows.shape[1])
    return np.add.reduce(np.vstack([parts.reshape(64, -1), rows[whole:]]), dtype=np.float64)


def _sorted_sample(values: Table) -> Table:
    # Uneven steps, so that a periodic signal is not always met in the same phase.
    places = (np.arange(_SAMPLE) * 0.6180339887 % 1 * len(values)).astype(int)
    return np.sort(values[places] if len(values) > _SAMPLE else values, axis=0)
