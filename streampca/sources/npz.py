"""NumPy's and SciPy's .npz archives, read a range at a time."""

from __future__ import annotations

import os
import shutil
import struct
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from streampca.blocks import Block, Table
from streampca.errors import InputError
from streampca.settings import Reading
from streampca.sources.base import Sizes, check_real, table_shape
from streampca.sources.columns import Header
from streampca.sources.files import File, read_into
from streampca.sources.npy import read_header
from streampca.sources.rows import RowSource
from streampca.sources.sparse import CompressedRows, matrix_source
from streampca.sources.spool import temporary_space

_LOCK = threading.Lock()


class Member:
    """A vector in an archive. A compressed one is unpacked once to a temporary file, since passes are many."""

    def __init__(self, file: File, archive: zipfile.ZipFile, name: str) -> None:
        self._file, self._info = file, archive.getinfo(f"{name}.npy")
        with archive.open(self._info) as handle:
            self.shape, _, self.dtype = read_header(handle)
            self._header_size = handle.tell()
        self.packed = self._info.compress_type != zipfile.ZIP_STORED

    def __getitem__(self, part: slice) -> Table:
        with _LOCK:
            file, start = self._place
        values = np.empty(part.stop - part.start, self.dtype)
        with file.open() as handle:
            read_into(handle, start + self._header_size + part.start * self.dtype.itemsize, values)
        return values

    @cached_property
    def _place(self) -> tuple[File, int]:
        with self._file.open() as handle:
            if not self.packed:  # the lengths of the name and the extra field end a member's 30-byte header
                handle.seek(self._info.header_offset + 26)
                return self._file, self._info.header_offset + 30 + sum(struct.unpack("<2H", handle.read(4)))
            descriptor, path = tempfile.mkstemp(prefix="streampca-")
            weakref.finalize(self, os.unlink, path)
            with temporary_space(), open(descriptor, "wb") as copy, zipfile.ZipFile(handle) as archive:
                shutil.copyfileobj(archive.open(self._info), copy)
        return File.at(path), 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_place"}


class LoadedSparse(RowSource):
    """A sparse file that is not stored by rows, and so is loaded whole and turned."""

    sparse = True

    def __init__(self, file: File, shape: tuple[int, ...], entries: int, dtype: np.dtype[Any]) -> None:
        file.describe(self)
        check_real(dtype)
        self._file, self.entries = file, entries
        self.dtype = np.dtype(np.float32 if dtype == np.float32 else np.float64)
        self.rows, width = table_shape(shape)
        self.header, self.resident = Header.unnamed(width), 40 * entries

    row_cost = CompressedRows.row_cost

    def load(self) -> Any:
        with self._file.open() as handle:
            return scipy.sparse.load_npz(handle)

    def shares(self, start: int, stop: int | None, sizes: Sizes, blocks: int) -> Iterator[tuple[int, int | None]]:
        yield start, stop

    def read(self, start: int, stop: int, sizes: Sizes) -> Iterator[Block]:
        global _loaded
        with _LOCK:
            if _loaded is None or _loaded[0]() is not self:
                _loaded = None  # only one such file is in memory at a time
                _loaded = weakref.ref(self, _unload), matrix_source(self.load(), self.name)
            rows = _loaded[1]
        rows.selection, rows.labelled = self.selection, self.labelled
        return rows.read(start, stop, sizes)


_loaded: tuple[weakref.ref[LoadedSparse], CompressedRows] | None = None


def _unload(owner: weakref.ref[LoadedSparse]) -> None:
    global _loaded
    if _loaded is not None and _loaded[0] is owner:
        _loaded = None


def open_npz(file: File, reading: Reading) -> RowSource:
    with file.open() as handle, np.load(handle) as arrays:
        if not {"format", "shape", "data"} <= set(arrays):
            raise InputError("it is not a sparse matrix as scipy.sparse.save_npz writes it.")
        kind, shape = arrays["format"].astype(str).item(), tuple(arrays["shape"].tolist())
        data = Member(file, arrays.zip, "data")
        if kind != "csr":
            return LoadedSparse(file, shape, int(np.prod(data.shape)), data.dtype)
        source = CompressedRows(
            data, Member(file, arrays.zip, "indices"), Member(file, arrays.zip, "indptr"), shape, ""
        )
    file.describe(source)
    source.size, source.divisible = source.rows, not data.packed
    return source
