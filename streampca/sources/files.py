"""A file as a source sees it: a name, a size, a stamp, and its bytes."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

from xxhash import xxh3_64_hexdigest

from streampca.blocks import Table
from streampca.errors import InputError
from streampca.sources import remote
from streampca.sources.base import Source
from streampca.sources.remote import is_remote

# Held for each call into HDF5 or NetCDF, which are not thread-safe and may share one copy of HDF5.
C_LIBRARIES = threading.RLock()


@dataclass(frozen=True)
class File:
    name: str  # as the user gave it
    location: str
    size: int
    stamp: str

    @classmethod
    def at(cls, name: str) -> File:
        """A file, or a folder taken as one."""
        if is_remote(name):
            found = remote.details(name)
            facts = [(path, info["size"], info.get("ETag")) for path, info in sorted(found.items())]
            return cls(
                name, name, sum(info["size"] for info in found.values()), xxh3_64_hexdigest(repr(facts).encode())
            )
        paths: Iterable[str] = [name]
        if os.path.isdir(name):
            paths = sorted(os.path.join(root, file) for root, _, files in os.walk(name) for file in files)
        # A copy can keep the size and the modification time, but not the inode's change time.
        stats = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in map(os.stat, paths)]
        size = sum(stat[0] for stat in stats)
        return cls(name, os.path.abspath(name), size, xxh3_64_hexdigest(repr(stats).encode()))

    def open(self) -> IO[bytes]:
        return remote.open_object(self.location, self.size) if is_remote(self.location) else open(self.location, "rb")

    def local(self, kind: str) -> str:
        """The path, for a library that reads only from disk."""
        if is_remote(self.location):
            raise InputError(f"{kind} files are read only from a disk. Download it first.")
        return self.location

    def describe(self, source: Source) -> None:
        source.name, source.location, source.size, source.stamp = (
            self.name,
            self.location,
            self.size,
            self.stamp,
        )


def read_into(handle: Any, offset: int, out: Table) -> None:
    """Fill an array from a file. Mapping the file would count its pages as resident memory."""
    handle.seek(offset)
    if out.size and handle.readinto(out.reshape(-1).view("u1").data) != out.nbytes:
        raise InputError("it ended early, so it was cut short while it was being read.")
