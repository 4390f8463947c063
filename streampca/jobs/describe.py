"""A model as plain data."""

from __future__ import annotations

from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from streampca.blocks import Table
from streampca.model import Model
from streampca.store.snapshot import Record


def names_where(record: Record, chosen: Table) -> list[str]:
    return [name for name, wanted in zip(record.columns, chosen, strict=True) if wanted]


def as_json(record: Record, model: Model) -> dict[str, Any]:
    """What `show --json` prints. Columns with no values are named, and otherwise left out."""
    kept = model.observed
    columns = names_where(record, kept)
    return {
        "rows": model.rows,
        "columns": columns,
        "method": record.method,
        "complete": record.complete,
        "missing": int(model.missing[kept].sum()),
        "missing_by_column": {name: int(n) for name, n in zip(columns, model.missing[kept], strict=True) if n},
        "empty_columns": names_where(record, ~kept),
        "grid": record.grid.axes if record.grid else None,
        "labels": list(record.labels),
        "mean": model.mean[kept].tolist(),
        "variance": model.variance[kept].tolist(),
        "scale": model.scale[kept].tolist(),
        "explained_variance": model.explained_variance.tolist(),
        "explained_variance_ratio": model.explained_variance_ratio.tolist(),
        "components": model.components[:, kept].tolist(),
        "error_bound": model.error_bound,
        "passes": record.passes,
        "stopped_at": record.stopped,
        "unjudged": list(record.limits.unjudged) if record.limits else [],
        "limits": record.limits
        and record.limits.model_dump(exclude={"unjudged"}) | (record.alarming.model_dump() if record.alarming else {}),
        "drift": [point.model_dump(mode="json") for point in record.drift],
        "settings": record.settings.model_dump(mode="json"),
        "sources": [{"name": entry.name, "rows": entry.held} for entry in record.sources],
    }


def model_digest(model: Model) -> str:
    """Differs wherever two models would give different scores."""
    parts = [
        model.mean,
        model.scale,
        model.components.ravel(),
        model.explained_variance,
        np.array([model.center, model.whiten]),
    ]
    return xxh3_64_hexdigest(np.concatenate(parts).data)
