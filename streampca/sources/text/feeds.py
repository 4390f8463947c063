"""The bytes of a text source: from a file, compressed or not, or from a pipe."""

from __future__ import annotations

import bz2
import gzip
import lzma
import os
import queue
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO, Any

import pyarrow as pa

from streampca.errors import InputError, listed
from streampca.sources.files import File


def _only_member(handle: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(handle)
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise InputError(f"a zip archive must hold one table, and this holds {listed(members) or 'none'}.")
    return archive.open(members[0])


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
    ".zst": lambda handle: pa.CompressedInputStream(handle, "zstd"),
    ".lz4": lambda handle: pa.CompressedInputStream(handle, "lz4"),
}
_SKIP_STEP = 1 << 22


class FileFeed:
    """A file's text from any offset. A plain file ends at the size that it had when it was opened."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._decompress = DECOMPRESSORS.get(PurePath(file.name).suffix.lower())
        self.seekable = self._decompress is None

    def head(self, size: int) -> tuple[bytes, bool]:
        """The first bytes, and whether they are all that there is."""
        with self.reader(0) as (read, _):
            head = read(size + 1) or b""
        return head[:size], len(head) <= size

    @contextmanager
    def reader(self, start: int) -> Iterator[tuple[Callable[[int], bytes | None], Callable[[], float]]]:
        """A function that reads, giving None at the end, and one that tells the share that is done."""
        with self.file.open() as handle:
            if self._decompress is None:
                handle.seek(start)
                yield (
                    lambda size: handle.read(max(min(size, self.file.size - handle.tell()), 0)) or None,
                    lambda: handle.tell() / self.file.size,
                )
                return
            with self._decompress(handle) as text:
                while start and (skipped := len(text.read(min(start, _SKIP_STEP)))):
                    start -= skipped
                yield lambda size: text.read(size) or None, lambda: handle.tell() / self.file.size


class PipeFeed:
    """Bytes that can be read once. A thread waits for them, so that the job can commit meanwhile."""

    seekable = False
    _PATIENCE = 0.25  # seconds for which rows may wait to fill a piece

    def __init__(self, descriptor: int) -> None:
        self._queue: queue.Queue[bytes | OSError] = queue.Queue(maxsize=16)
        self._held, self._ended = b"", False
        threading.Thread(target=self._pump, args=(descriptor,), daemon=True).start()

    def head(self, size: int) -> tuple[bytes, bool]:
        """The first bytes. A slow feed is judged on its first few lines."""
        head = b""
        while len(head) < size and (more := self._read(size - len(head))) is not None:
            head += more
            if len(head) < size and not self._ended and head.count(b"\n") >= 3:
                break
        self._held = head + self._held
        return head, self._ended and len(self._held) == len(head)

    @contextmanager
    def reader(self, start: int) -> Iterator[tuple[Callable[[int], bytes | None], Callable[[], float]]]:
        self._held = self._held[start:]
        yield self._read, lambda: 0.0

    def _read(self, size: int) -> bytes | None:
        parts, count, deadline = [self._held], len(self._held), time.monotonic() + self._PATIENCE
        while count < size and not self._ended and (left := deadline - time.monotonic()) > 0:
            try:
                part = self._queue.get(timeout=left)
            except queue.Empty:
                break
            if isinstance(part, OSError):
                raise part
            parts.append(part)
            count, self._ended = count + len(part), not part
        data = b"".join(parts)
        self._held = data[size:]
        return None if self._ended and not data else data[:size]

    def _pump(self, descriptor: int) -> None:
        try:
            while part := os.read(descriptor, 1 << 18):
                self._queue.put(part)
            self._queue.put(b"")
        except OSError as error:
            self._queue.put(error)
