"""The generated tables, and their true variances."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse.linalg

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
    if len(rows) > rows.shape[1]:
        return np.linalg.eigvalsh(rows.T @ rows)[::-1] / (len(rows) - 1)
    return leading_variances(rows, 32)


def leading_variances(rows: Any, count: int) -> np.ndarray:
    """By ARPACK in float64, to 1e-10, for tables too large for a full decomposition."""
    mean = np.asarray(rows.mean(axis=0))
    covariance = scipy.sparse.linalg.LinearOperator(
        (len(mean),) * 2,
        lambda v: (rows.T @ (rows @ v) - rows.shape[0] * mean * (mean @ v)) / (rows.shape[0] - 1),
        dtype=float,
    )
    return scipy.sparse.linalg.eigsh(covariance, count, tol=1e-10, return_eigenvectors=False, rng=0)[::-1]


def grouped_counts(rows: int, width: int) -> Any:
    """Each row has 40 entries among its group's 200 columns and 160 anywhere. Group i has probability ∝ i^-0.5."""
    random, odds = np.random.default_rng(0), np.arange(1, 101) ** -0.5
    owned = np.array([random.choice(width, 200, replace=False) for _ in odds])
    groups = random.choice(100, rows, p=odds / odds.sum())
    columns = np.hstack(
        [owned[groups[:, None], random.integers(0, 200, (rows, 40))], random.integers(0, width, (rows, 160))]
    )
    values = (1 + random.poisson(1, columns.size)).astype("f4")
    vectors = values, columns.ravel().astype("i4"), np.arange(0, columns.size + 1, 200, dtype="i4")
    table = scipy.sparse.csr_array(vectors, (rows, width))
    table.sum_duplicates()
    return table
