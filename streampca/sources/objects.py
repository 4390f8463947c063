"""From whatever Python hands over to sources."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import zarr
from sklearn.utils import check_array

from streampca.errors import InputError, InputTypeError
from streampca.sources.base import Source, blaming
from streampca.sources.chunked import ChunkedSource
from streampca.sources.columns import Header
from streampca.sources.discover import open_sources
from streampca.sources.memory import ArraySource, FrameSource, IteratorSource
from streampca.sources.rows import RowSource


def sources_of(data: Any) -> list[Source]:
    if paths := _paths(data):
        return open_sources(paths, logging.getLogger("streampca").info)
    if isinstance(data, Iterator):
        return [IteratorSource(_table(block, least_rows=0) for block in data)]
    return [_table(data, least_rows=1)]


def is_single_pass(data: Any) -> bool:
    return isinstance(data, Iterator) or "-" in _paths(data)


def _paths(data: Any) -> list[str]:
    names = data if isinstance(data, list | tuple) else [data]
    return [os.fspath(name) for name in names] if all(isinstance(n, str | os.PathLike) for n in names) else []


def _table(data: Any, least_rows: int) -> RowSource:
    if isinstance(data, zarr.Array):
        with blaming("the zarr array"):
            source = ChunkedSource(data, "the zarr array")
        source.size = source.rows
        return source
    if hasattr(data, "iloc") and data.ndim == 2 and data.shape[0] >= least_rows and data.shape[1]:
        return FrameSource(data)
    names = tuple(getattr(data, "column_names", None) or getattr(data, "columns", ()))
    header = Header.of(names) if names and all(isinstance(name, str) for name in names) else None
    if np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(np.result_type(data.dtype, np.float32)), np.nan)
    if not (isinstance(data, np.ndarray) and data.ndim == 2 and data.size and data.dtype.kind in "biuf"):
        try:
            data = check_array(data, ensure_all_finite=False, ensure_min_samples=least_rows, input_name="X")
        except (TypeError, ValueError) as error:
            raise (InputTypeError if isinstance(error, TypeError) else InputError)(str(error)) from error
    return ArraySource(np.asarray(data), header)
