"""Robust PCA, correspondence analysis and sensor selection, beside robpy and prince where those are installed.

robpy is not in the 'bench' extra: its newest release holds scikit-learn back. `pip install robpy==0.0.5` does not.
"""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy.linalg import subspace_angles

from benchmarks import tables
from benchmarks.contenders import Call
from benchmarks.harness import HEADER, Report, command, measure, settle

ROWS, WIDTH, DEVIATIONS = 1_000_000, 50, np.array([10, 8, 6, 5, 4])
MEMORY = 300_000_000  # the table is 400 MB
PEER_ROWS = 10_000  # for robpy, which works in memory
COUNT_ROWS, COUNT_WIDTH = 500_000, 100


def robust_fit(path: Path, analysis: str) -> Call:
    from streampca import RobustPCA

    def call() -> tuple[np.ndarray, np.ndarray]:
        fitted = RobustPCA(5, analysis=analysis).fit(path)
        return fitted.components_, fitted.explained_variance_

    return call


def robpy_fit(path: Path) -> Call:
    from robpy.pca import ROBPCA
    from sklearn.base import BaseEstimator
    from sklearn.utils.validation import validate_data

    BaseEstimator._validate_data = validate_data  # robpy 0.0.5 calls this method, which scikit-learn has dropped
    rows = np.load(path)

    def call() -> tuple[np.ndarray, np.ndarray]:
        fitted = ROBPCA(n_components=5, random_seed=0).fit(rows)
        return fitted.components_.T, fitted.explained_variance_

    return call


def correspondence_fit(path: Path) -> Call:
    from streampca import CorrespondenceAnalysis

    return lambda: CorrespondenceAnalysis(5).fit(path).explained_variance_


def prince_fit(path: Path) -> Call:
    import pandas as pd
    import prince

    counts = pd.DataFrame(np.load(path))
    return lambda: prince.CA(5, random_state=0).fit(counts).eigenvalues_


def _errors(fit: tuple[np.ndarray, np.ndarray], clean: np.ndarray) -> tuple[float, float]:
    """Degrees between the subspaces, and the largest error of a variance in percent."""
    values, vectors = np.linalg.eigh(clean)
    angle = np.degrees(subspace_angles(fit[0].T, vectors[:, -5:]).max())
    return float(angle), float(100 * np.abs(fit[1] / values[:-6:-1] - 1).max())


def _cells(errors: tuple[float, float]) -> list[str]:
    return [f"{errors[0]:.2f}°", f"{errors[1]:.2f}%"]


def _absent(name: str, cells: int) -> list[str]:
    return [name, "not installed", *[""] * (cells - 2)]


def _robust(folder: Path, report: Report) -> None:
    from streampca import load

    random, path, small = np.random.default_rng(0), folder / "x.npy", folder / "small.npy"
    basis = np.linalg.qr(random.standard_normal((WIDTH, 6)))[0].T
    rows = random.standard_normal((ROWS, WIDTH))
    rows += random.standard_normal((ROWS, 5)) * DEVIATIONS @ basis[:5]
    every = slice(None, None, ROWS // PEER_ROWS)
    clean, clean_small, lines, shifted = np.cov(rows.T), np.cov(rows[every].T), [], 0
    for shift in (15, 30, 100):
        rows[: ROWS // 5] += (shift - shifted) * basis[5]
        shifted, runs = shift, {}
        np.save(path, rows)
        if shift == 30:
            np.save(small, rows[every])
        settle()
        for analysis in ("pca", "rapca", "robust"):
            store = folder / f"{analysis}-{shift}.zarr"
            runs[analysis] = command("fit", path, "-o", store, "-k", 5, "--analysis", analysis, "--memory", MEMORY)
            errors = _errors((load(store).components_, load(store).explained_variance_), clean)
            lines.append([str(shift), analysis, *runs[analysis].cells(), *_cells(errors)])
        what, robust = f"robust with a fifth shifted by {shift}", runs["robust"]
        report.at_most(f"{what}, degrees", errors[0], 1)
        report.at_most(f"{what}, error of a variance in %", errors[1], 3)
        report.at_most(f"{what}, peak MB", robust.peak / 1e6, MEMORY / 1e6)
        report.at_most(f"{what}, seconds", robust.seconds, round(5 * runs["pca"].seconds + 5, 1))
    figures = ["time", "peak memory", "angle to the clean fit", "largest error"]
    report.table(
        f"{ROWS:,} × {WIDTH}, a fifth of the rows shifted: the command", ["shift", "analysis", *figures], lines
    )
    results = {name: measure(robust_fit, small, name, repeats=2) for name in ("robust", "rapca")}
    if find_spec("robpy"):
        results["robpy ROBPCA"] = measure(robpy_fit, small, repeats=1)
    lines = [[name, *each.cells(), *_cells(_errors(each.result, clean_small))] for name, each in results.items()]
    lines += [] if find_spec("robpy") else [_absent("robpy", 5)]
    report.table(f"{PEER_ROWS:,} of those rows, shifted by 30: in Python", ["", *figures], lines)


def _correspondence(folder: Path, report: Report) -> None:
    random, path = np.random.default_rng(0), folder / "counts.npy"
    topics = random.dirichlet(np.ones(COUNT_WIDTH), 8)
    counts = random.poisson(50 * random.gamma(1, size=(COUNT_ROWS, 8)) @ topics).astype(np.int32)
    np.save(path, counts)
    settle()
    residuals = counts / np.sqrt(counts.sum(axis=1, keepdims=True)) / np.sqrt(counts.sum(axis=0))
    truth = np.linalg.eigvalsh(residuals.T @ residuals)[-2::-1]  # the largest, 1, is that of the margins
    del counts, residuals
    lines = [["streampca", *measure(correspondence_fit, path, repeats=2).cells(truth)]]
    lines += [
        ["prince", *measure(prince_fit, path, repeats=1).cells(truth)] if find_spec("prince") else _absent("prince", 4)
    ]
    report.table(f"Correspondence analysis of {COUNT_ROWS:,} × {COUNT_WIDTH} counts", HEADER, lines)


def _selection(folder: Path, report: Report) -> None:
    store = folder / "wide.zarr"
    command("fit", tables.save(folder / "wide.npy", 4000, 2000, "f8"), "-o", store, "--method", "exact")
    chosen = command("select", store, "-n", 50)
    report.table("Choosing 50 of 2,000 columns: the command", HEADER[:3], [["select", *chosen.cells()]])
    report.at_most("choosing 50 of 2,000 columns, seconds", chosen.seconds, 10)


def run(folder: Path, report: Report) -> None:
    for part in (_robust, _correspondence, _selection):
        part(folder, report)
