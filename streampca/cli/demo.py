"""A tour on generated data."""

from __future__ import annotations

import shlex
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.lib import format as npy_format

from streampca.errors import StreamPCAError

_ROWS, _SENSORS, _CAUSES = 3_000_000, 64, 4
_MEMORY = "200MB"
_STEP = 50_000


def demo(_options: Namespace, _settings: Mapping[str, Any]) -> None:
    with tempfile.TemporaryDirectory(prefix="streampca-demo-") as folder:
        path = Path(folder, "sensors.npy")
        print(f"Generating {_ROWS:,} readings of {_SENSORS} noisy sensors that follow {_CAUSES} hidden causes.")
        _generate(path)
        print(f"The file has {path.stat().st_size / 1e6:.0f}MB, and the fit may use {_MEMORY}.")
        peak = _run(["fit", path.name, "-o", "model.zarr", "-k", "6", "--memory", _MEMORY], folder)
        print(f"\nThe process peaked at {peak / 1e6:.0f}MB. The {_CAUSES} causes stand out from the noise.")


def _generate(path: Path) -> None:
    random = np.random.default_rng(0)
    responses = random.standard_normal((_CAUSES, _SENSORS)) / np.arange(1, _CAUSES + 1)[:, None]
    levels = random.uniform(20, 500, _SENSORS)
    with path.open("wb") as handle:
        npy_format.write_array_header_1_0(handle, {"descr": "<f4", "fortran_order": False, "shape": (_ROWS, _SENSORS)})
        for _ in range(_ROWS // _STEP):
            noise = random.uniform(-0.5, 0.5, (_STEP, _SENSORS))
            handle.write((levels + random.standard_normal((_STEP, _CAUSES)) @ responses + noise).astype("<f4").data)


def _run(arguments: list[str], folder: str) -> int:
    """Run a command as a user would, and return the most memory that it was seen to hold."""
    print(f"\n$ streampca {shlex.join(arguments)}", flush=True)
    peak = 0
    with psutil.Popen([sys.executable, "-m", "streampca", *arguments], cwd=folder) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    if process.returncode:
        raise StreamPCAError(f"The demo's command failed with status {process.returncode}.")
    return peak
