"""What each method costs, and the choice among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streampca.errors import counted
from streampca.jobs.plan import Budget, Needs, Plan
from streampca.settings import Fitting, Method
from streampca.sources.base import Source
from streampca.updaters.exact import Exact, single_precision_may_do
from streampca.updaters.summary import Summary, most_components

_SAMPLE_ROWS = 256
# Below this many multiplications float64 takes under a tenth of a second, so precision is free.
_WORTH_SINGLE = 4e9


@dataclass(frozen=True)
class Choice:
    method: Method
    blank: Summary
    plan: Plan
    gap_refusal: str | None = None  # why a gap cannot be taken within the memory


def choose(fitting: Fitting, width: int, sources: Sequence[Source], budget: Budget) -> Choice:
    what = f"An exact fit of {counted(width, 'column')}"
    with_gaps, without = (_exact_needs(fitting, width, gaps=gaps) for gaps in (True, False))
    if plan := budget.plan(with_gaps, sources):
        return Choice("exact", Exact.empty(width), plan)
    if plan := budget.plan(without, sources):
        return Choice("exact", Exact.empty(width), plan, str(budget.refusal(with_gaps, sources, what + " with gaps")))
    raise budget.refusal(without, sources, what)


def block_rows(width: int) -> int:
    """Blocks that stay in the processor's cache, but tall enough to outweigh their d × d merge."""
    return max(min(max((1 << 20) // width, 8 * width), 8192 if width > 128 else 1 << 16), 1)


def batch_rows(width: int) -> int:
    """How many rows `partial_fit` gathers for an update: a block, or 32 MB if that is less."""
    return max(min(block_rows(width), (4 << 20) // width), 1)


def solve_seconds(method: Method, width: int) -> float:
    """A first guess at the time of a commit."""
    return 0.05 + 2e-10 * width**3


def may_use_single(fitting: Fitting, sources: Sequence[Source], plan: Plan) -> bool:
    """Whether to form products in float32: for large float32 input that could be read again if need be."""
    if not sources or not all(s.rereadable and s.dtype == np.float32 for s in sources):
        return False
    width = len(sources[0].selection.values)
    if sum(source.rows or 0 for source in sources) * width**2 < _WORTH_SINGLE:
        return False
    sample = sources[0].opening(min(_SAMPLE_ROWS, plan.sizes.block_rows), plan.sizes)
    return len(sample) > 1 and single_precision_may_do(sample, fitting)


def _exact_needs(fitting: Fitting, width: int, *, gaps: bool) -> Needs:
    matrix = 8 * width**2
    count = most_components(fitting, width, width)
    solving = matrix * (1 if count <= width // 8 else 3) + 4 * 8 * count * width
    if gaps:
        return Needs(24 * matrix, 22 * matrix, 22 * matrix, 42 * width, block_rows(width))
    return Needs(max(4 * matrix, 2 * matrix + solving), 3 * matrix + solving, 3 * matrix, 8 * width, block_rows(width))
