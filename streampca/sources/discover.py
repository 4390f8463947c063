"""From the names that a user gives to open sources."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import PurePath

from streampca.errors import InputError, counted, listed
from streampca.sources.base import Source, blaming
from streampca.sources.files import File

# Each format's module loads its own library, so it is imported only when a file needs it.
_FORMATS = {
    ".npy": "npy.NpySource",
    ".parquet": "parquet.ParquetSource",
    ".pq": "parquet.ParquetSource",
    ".zarr": "chunked.open_zarr",
}
_TEXT_ENDINGS = (".csv", ".tsv", ".tab", ".txt", ".dat")


def open_sources(names: Sequence[str], say: Callable[[str], None]) -> list[Source]:
    """Open files, folders, patterns and standard input. A file that is named twice is opened once."""
    paths: dict[str, str] = {}
    for name in names:
        for path in _expanded(name, say):
            if os.path.realpath(path) in paths:
                say(f"{path} is named more than once, and is read once.")
            paths.setdefault(os.path.realpath(path), path)
    return [open_source(path) for path in paths.values()]


def open_source(path: str) -> Source:
    with blaming("standard input" if path == "-" else path):
        if path == "-" or _is_pipe(path):
            from streampca.sources.text.feeds import PipeFeed
            from streampca.sources.text.source import TextSource

            if path == "-":
                return TextSource(PipeFeed(0), "standard input")
            return TextSource(PipeFeed(os.open(path, os.O_RDONLY)), path)
        file = File.at(path)
        if file.size == 0:
            raise InputError("it is empty.")
        opener = _FORMATS.get(".zarr" if _is_zarr(path) else PurePath(path).suffix.lower())
        if opener is None:
            from streampca.sources.text.feeds import FileFeed
            from streampca.sources.text.source import TextSource

            return TextSource(FileFeed(file), path)
        module, name = opener.split(".")
        source: Source = getattr(import_module(f"streampca.sources.{module}"), name)(file)
        return source


def _expanded(name: str, say: Callable[[str], None]) -> list[str]:
    if name == "-":
        return [name]
    name = os.path.expanduser(name)
    found = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True), key=_natural)
    if not found:
        raise InputError(f"{name}: {'no file matches this pattern' if glob.has_magic(name) else 'no such file'}.")
    skipped: list[str] = []
    paths = [path for entry in found for path in (_walk(entry, skipped) if _is_folder(entry) else [entry])]
    if skipped:
        say(f"{name}: skipped {counted(len(skipped), 'file')} of no known format: {listed(skipped, 3)}.")
    if not paths:
        raise InputError(f"{name}: the folder holds no table.")
    return paths


def _walk(folder: str, skipped: list[str]) -> Iterator[str]:
    """The tables under a folder. Hidden files, and markers such as Spark's _SUCCESS, are passed over."""
    for entry in sorted(os.listdir(folder), key=_natural):
        path = os.path.join(folder, entry)
        if entry.startswith((".", "_")):
            continue
        if _is_folder(path):
            yield from _walk(path, skipped)
        elif _is_zarr(path):
            yield from [] if _is_model(path) else [path]
        elif _is_table(entry):
            yield path
        else:
            skipped.append(entry)


def _is_table(name: str) -> bool:
    from streampca.sources.text.feeds import DECOMPRESSORS

    stem, ending = os.path.splitext(name.lower())
    return ending in _FORMATS or (stem if ending in DECOMPRESSORS else name.lower()).endswith(_TEXT_ENDINGS)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not _is_zarr(path)


def _is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, marker)) for marker in ("zarr.json", ".zarray", ".zgroup"))


def _is_model(path: str) -> bool:
    return bool(glob.glob(os.path.join(glob.escape(path), "g" + "[0-9]" * 6, "summary")))


def _is_pipe(path: str) -> bool:
    mode = os.stat(path).st_mode
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def _natural(name: str) -> list[str | int]:
    """Sorts part-2 before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
