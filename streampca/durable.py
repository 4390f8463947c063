"""Make what was written survive a power cut."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Flush a file, or a folder's own entries, to disk."""
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder, and journals its entries anyway
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(path: Path) -> None:
    for part in (*(path.rglob("*") if path.is_dir() else ()), path):
        sync(part)


def publish(draft: Path, path: Path) -> None:
    """Give a finished draft its name, in one step."""
    sync_tree(draft)
    os.replace(draft, path)
    sync(path.parent)
