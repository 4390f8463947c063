"""The generated tables, and their true variances."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import settle


def power_law(rows: int, width: int, dtype: str = "f4") -> Iterator[np.ndarray]:
    """Up to 256 directions with deviations 30·i^-0.75, over unit noise, with column means near 50."""
    random, rank = np.random.default_rng(0), min(width, 256)
    basis = np.linalg.qr(random.standard_normal((width, rank)))[0].T
    mixing = (30 * np.arange(1, rank + 1)[:, None] ** -0.75 * basis).astype("f4")
    means, step = random.normal(50, 2, width).astype("f4"), max((1 << 23) // width, 1)
    for start in range(0, rows, step):
        height = min(step, rows - start)
        signal = random.standard_normal((height, rank), "f4") @ mixing
        yield (signal + random.standard_normal((height, width), "f4") + means).astype(dtype)


def save(path: Path, rows: int, width: int, dtype: str = "f4") -> Path:
    with path.open("wb") as handle:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(handle, header)
        for block in power_law(rows, width, dtype):
            handle.write(block.data)
    settle()
    return path


def true_variances(path: Path) -> np.ndarray:
    """Two passes in float64, in memory."""
    rows = np.load(path).astype(np.float64)
    rows -= rows.mean(axis=0)
    return np.linalg.eigvalsh(rows.T @ rows)[::-1] / (len(rows) - 1)
