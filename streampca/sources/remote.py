"""Objects at s3:// URLs. Credentials and the endpoint come from where the AWS tools take them."""

from __future__ import annotations

import glob
import io
from typing import IO, Any

from streampca.errors import InputError, missing_extra

_SCHEME = "s3://"
_BUFFER = 1 << 16


def is_remote(name: str) -> bool:
    return name.startswith(_SCHEME)


def details(url: str) -> dict[str, dict[str, Any]]:
    """The size and ETag of an object, of all those under a prefix, or of those that match a pattern, by URL."""
    system = _file_system()
    if glob.has_magic(url):
        found: dict[str, Any] = {}
        for match in system.glob(url):
            found |= system.find(match, detail=True)
    else:
        found = system.find(url, detail=True)
    objects = {_SCHEME + path: info for path, info in found.items() if info["type"] == "file"}
    if not objects:
        raise InputError("there is no such object, or these credentials may not list it.")
    return objects


def open_object(url: str, size: int) -> IO[bytes]:
    return io.BufferedReader(_Ranges(url, size), _BUFFER)


class _Ranges(io.RawIOBase):
    """Each read is one ranged request. s3fs's own files read 50 MB ahead, which --memory does not allow for."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        data = _file_system().cat_file(self._url, start=self._position, end=stop) if stop > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _file_system() -> Any:
    try:
        import s3fs
    except ImportError:
        raise missing_extra("An s3:// source", "s3") from None
    return s3fs.S3FileSystem(use_listings_cache=False)
