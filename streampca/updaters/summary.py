"""What every updater can do, and the step from a summary to a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import scipy.linalg

from streampca.blocks import Matrix, Table, Vector, quotient
from streampca.model import RESOLUTION, Model
from streampca.settings import DEFAULT_COMPONENTS, Fitting
from streampca.updaters.moments import Batch, Moments


@dataclass(frozen=True)
class Frame:
    """The units in which the components are found."""

    scale: Vector
    divisor: float
    # Under --no-center the mean counts as one more row of the scaled covariance's factor.
    mean_row: Vector
    diagonal: Vector  # of the scaled covariance

    @classmethod
    def of(cls, moments: Moments, *, standardize: bool, center: bool) -> Frame:
        scale = moments.scale if standardize else np.ones_like(moments.mean)
        divisor = float(moments.divisors.max())
        share = 0 if center else quotient(moments.spread.weight.max(), divisor)
        mean_row = np.sqrt(share) * moments.mean / scale
        return cls(scale, divisor, mean_row, moments.variance / scale**2 + mean_row**2)

    @property
    def active(self) -> Table:
        """The columns that can carry a loading."""
        return self.diagonal > 0


@dataclass(frozen=True)
class Spectrum:
    """Leading eigenpairs, largest first. `errors` bounds each value's absolute error, where that is known."""

    values: Vector
    vectors: Matrix
    errors: Vector | None


class Total(Protocol):
    """Whatever a pass over the rows adds up."""

    def update(self, batch: Batch) -> Self: ...

    def merge(self, other: Self) -> Self: ...

    def fade(self, factor: float) -> Self: ...


class Summary(Total, Protocol):
    """A small state that stands for any number of rows."""

    @property
    def moments(self) -> Moments: ...

    def blank(self) -> Self:
        """A summary of the same kind with no rows."""

    def reordered(self, order: list[int]) -> Self:
        """The same summary with its columns in another order."""

    def spectrum(self, frame: Frame, count: int) -> Spectrum:
        """At most `count` eigenpairs of the covariance."""


def leading_eigenpairs(symmetric: Matrix, count: int) -> tuple[Vector, Matrix]:
    """The largest eigenvalues, and their vectors as rows. The matrix is overwritten."""
    size = len(symmetric)
    count = min(count, size)
    if count == 0:
        return np.zeros(0), np.zeros((0, size))
    # The subset driver is faster for a few vectors, but less accurate than divide and conquer for many.
    few = size > 256 and count <= size // 8
    options = {"subset_by_index": (size - count, size - 1)} if few else {"driver": "evd"}
    values, vectors = scipy.linalg.eigh(symmetric.T, overwrite_a=True, check_finite=False, **options)
    return np.maximum(values[::-1][:count], 0), np.ascontiguousarray(vectors.T[::-1][:count])


def most_components(fitting: Fitting, rows: int, width: int) -> int:
    """How many components the settings can ask of a table of this shape."""
    asked = fitting.n_components
    if isinstance(asked, int):
        return min(asked, width)
    return max(min(DEFAULT_COMPONENTS if asked == "auto" else width, rows, width), 1)


def count_for_share(values: Vector, total: float, share: float) -> int:
    """The fewest leading values that pass a share of the total; one more than there are if none do."""
    return 1 + int(np.count_nonzero(np.cumsum(values) < share * total))


def solve(summary: Summary, rows: int, fitting: Fitting) -> Model:
    """The model of a summary. Its signs are still to be aligned."""
    moments = summary.moments
    frame = Frame.of(moments, standardize=fitting.standardize, center=fitting.center)
    observed = moments.spread.weight > 0
    usable = frame.active if fitting.n_components == "auto" else observed
    count = most_components(fitting, rows, max(int(usable.sum()), 1))
    spectrum = summary.spectrum(frame, count)
    total = max(float(frame.diagonal.sum()), float(spectrum.values.sum()))
    if isinstance(fitting.n_components, float):
        needed = count_for_share(spectrum.values, total, fitting.n_components)
        count = max(min(needed, len(spectrum.values)), 1)
    values = np.zeros(count)
    values[: len(spectrum.values)] = spectrum.values[:count]
    return Model(
        rows=rows,
        divisor=frame.divisor,
        mean=np.where(observed, moments.mean, np.nan),
        variance=np.where(observed, moments.variance, np.nan),
        scale=frame.scale,
        missing=moments.missing,
        components=_completed(spectrum.vectors[:count], count, frame.active, observed),
        explained_variance=values,
        total_variance=total,
        error_bound=None if moments.missing[observed].any() else _relative_bound(spectrum, count),
        center=fitting.center,
        whiten=fitting.whiten,
    )


def _relative_bound(spectrum: Spectrum, count: int) -> float | None:
    if spectrum.errors is None:
        return None
    values, errors = spectrum.values[:count], spectrum.errors[:count]
    resolved = values > RESOLUTION * values.max(initial=0)
    return float((errors[resolved] / values[resolved]).max(initial=0))


def _completed(vectors: Matrix, count: int, active: Table, observed: Table) -> Matrix:
    """Add orthonormal directions of no variance until there are `count`; constant columns come last."""
    vectors = vectors * active
    varying = np.flatnonzero(active)
    if len(vectors) < min(count, len(varying)):
        extra = np.random.default_rng(0).standard_normal((min(count, len(varying)) - len(vectors), len(varying)))
        basis = np.linalg.qr(np.vstack([vectors[:, varying], extra]).T)[0].T
        added = np.zeros((len(extra), len(active)))
        added[:, varying] = basis[len(vectors) :]
        vectors = np.vstack([vectors, added])
    constant = np.flatnonzero(observed & ~active)[: count - len(vectors)]
    axes = np.zeros((len(constant), len(active)))
    axes[np.arange(len(constant)), constant] = 1
    return np.vstack([vectors, axes])
