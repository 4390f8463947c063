"""The running mean and variance of each column."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from streampca.blocks import Matrix, Table, Vector, quotient


@dataclass(frozen=True)
class Batch:
    """Rows as an updater takes them, with row weights w and fade factors g applied."""

    values: Table
    weights: Vector | None = None  # w·g; None where every row counts once
    faded: Vector | None = None  # w·g²
    single: bool = False  # whether products may be formed in float32

    def __getitem__(self, rows: Table | slice) -> Batch:
        if self.weights is None or self.faded is None:
            return replace(self, values=self.values[rows])
        return Batch(self.values[rows], self.weights[rows], self.faded[rows], self.single)

    def __len__(self) -> int:
        return int(self.values.shape[0])

    @property
    def row_weights(self) -> Vector:
        return np.ones(len(self)) if self.weights is None else self.weights


@dataclass(frozen=True)
class Spread:
    """The weight, mean and squared deviations of each column.

    As matrices, entry [j, i] describes column i over the rows that also have column j.
    """

    weight: Matrix
    origin: Vector  # the mean is origin + offset: one float64 loses the digits that a merge needs
    offset: Matrix
    squares: Matrix

    @classmethod
    def empty(cls, width: int) -> Spread:
        return cls(*np.zeros((4, width)))

    def merge(self, other: Spread) -> tuple[Spread, Matrix]:
        """The joint spread, and the step between the two means, scaled so that its square is what it adds."""
        origin = np.where(_own(other.weight) > _own(self.weight), other.origin, self.origin)
        mine, theirs = (self.origin - origin) + self.offset, (other.origin - origin) + other.offset
        weight = self.weight + other.weight
        their_share = quotient(other.weight, weight)
        offset = quotient(self.weight, weight) * mine + their_share * theirs
        step = np.sqrt(self.weight * their_share) * (theirs - mine)
        # Keeping the origin at the mean keeps the offset small, however far the data drifts.
        mean = origin + _own(offset)
        offset -= mean - origin
        return Spread(weight, mean, offset, self.squares + other.squares + step * step), step

    def fade(self, factor: float) -> Spread:
        return replace(self, weight=self.weight * factor, squares=self.squares * factor)

    def reordered(self, order: list[int]) -> Spread:
        return Spread(*(permuted(part, order) for part in (self.weight, self.origin, self.offset, self.squares)))


def permuted(values: Matrix, order: list[int]) -> Matrix:
    """A vector or a square matrix, with its columns in another order."""
    return values[np.ix_(*[order] * values.ndim)]


def _own(values: Matrix) -> Vector:
    return values if values.ndim == 1 else values.diagonal()


@dataclass(frozen=True)
class Moments:
    """What every updater knows of each column.

    >>> first, second = Batch(np.array([[1.0], [2.0]])), Batch(np.array([[np.nan], [6.0]]))
    >>> moments = centre(first)[0].merge(centre(second)[0])
    >>> moments.mean, moments.variance, moments.missing
    (array([3.]), array([7.]), array([1.]))
    """

    spread: Spread
    faded: Vector  # Σwg², which the divisor needs
    missing: Vector

    @classmethod
    def empty(cls, width: int) -> Moments:
        return cls(Spread.empty(width), np.zeros(width), np.zeros(width))

    @classmethod
    def without_gaps(cls, batch: Batch, spread: Spread) -> Moments:
        faded = len(batch) if batch.faded is None else batch.faded.sum()
        return cls(spread, np.full_like(spread.origin, faded), np.zeros_like(spread.origin))

    def merge(self, other: Moments) -> Moments:
        spread, _ = self.spread.merge(other.spread)
        return Moments(spread, self.faded + other.faded, self.missing + other.missing)

    def fade(self, factor: float) -> Moments:
        return Moments(self.spread.fade(factor), self.faded * factor**2, self.missing)

    def reordered(self, order: list[int]) -> Moments:
        return Moments(self.spread.reordered(order), self.faded[order], self.missing[order])

    @property
    def mean(self) -> Vector:
        return self.spread.origin + self.spread.offset

    @property
    def divisors(self) -> Vector:
        weight = self.spread.weight
        return np.maximum(weight - quotient(self.faded, weight), 0)

    @property
    def variance(self) -> Vector:
        return quotient(self.spread.squares, self.divisors)

    @property
    def scale(self) -> Vector:
        """Each column's deviation, or 1 where it has none."""
        variance = self.variance
        return np.sqrt(np.where(variance > 0, variance, 1))


def centre(batch: Batch) -> tuple[Moments, Matrix, Table]:
    """A batch's moments, its rows less their mean with zeros in the gaps, and where the gaps are."""
    rows = batch.values.astype(np.float64)
    gaps = ~np.isfinite(rows)
    seen = ~gaps
    weights = batch.row_weights
    origin = np.nan_to_num(rows[seen.argmax(axis=0), np.arange(rows.shape[1])], posinf=0, neginf=0)
    rows -= origin
    rows[gaps] = 0
    weight = weights @ seen
    offset = quotient(weights @ rows, weight)
    rows -= offset
    rows[gaps] = 0
    spread = Spread(weight, origin, offset, np.einsum("i,ij,ij->j", weights, rows, rows))
    faded = weight if batch.faded is None else batch.faded @ seen
    return Moments(spread, faded, gaps.sum(axis=0, dtype=np.float64)), rows, gaps
