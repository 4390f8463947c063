"""CSV, and the time that the command line takes to answer."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import contenders, tables
from benchmarks.harness import Report, command, measure, settle

ROWS, WIDTH = 1_000_000, 50
NAMES = [f"s{index}" for index in range(WIDTH)]


def bare_read(path: Path) -> contenders.Call:
    options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(NAMES, pa.float64()))

    def call() -> None:
        pyarrow.csv.read_csv(path, convert_options=options)

    return call


def run(folder: Path, report: Report) -> None:
    path = folder / "x.csv"
    rows = np.vstack(list(tables.power_law(ROWS, WIDTH)))
    pyarrow.csv.write_csv(pa.table(dict(zip(NAMES, rows.T, strict=True))), path)
    settle()
    ours, bare = measure(contenders.streampca_fit, path, 10), measure(bare_read, path)
    lines = [["**streampca**, the whole fit", *ours.cells()], ["`pyarrow.csv.read_csv`, threaded", *bare.cells()]]
    report.table(f"CSV, {ROWS:,} × {WIDTH} ({path.stat().st_size / 1e6:.0f} MB)", ["", "time", "peak memory"], lines)
    report.at_most("CSV: time over `read_csv`", ours.seconds / bare.seconds, 1.5)
    report.at_most("`streampca --help`, seconds", min(command("--help").seconds for _ in range(5)), 0.3)
