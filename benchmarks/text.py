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


def write_untidy(clean: Path, path: Path) -> None:
    """The same numbers with a title, units, times, semicolons, decimal commas, a word for gaps and a totals row."""
    with clean.open("rb") as source, path.open("wb") as target:
        names = source.readline().rstrip().replace(b",", b";")
        target.write(b"Plant export\r\n\r\ntime;%s\r\n;%s\r\n" % (names, b";".join([b"\xb0C"] * WIDTH)))
        for number, line in enumerate(source):
            cells = line.rstrip().translate(bytes.maketrans(b",.", b";,"))
            cells = cells if number % 1000 else cells[: cells.rindex(b";")] + b";Bad"
            target.write(b"%d:%02d:%02d;%s\r\n" % (number // 3600, number // 60 % 60, number % 60, cells))
        target.write(b"Total;%s\r\n" % b";".join([b"0"] * WIDTH))


def run(folder: Path, report: Report) -> None:
    path = folder / "x.csv"
    rows = np.vstack(list(tables.power_law(ROWS, WIDTH)))
    pyarrow.csv.write_csv(pa.table(dict(zip(NAMES, rows.T, strict=True))), path)
    write_untidy(path, folder / "untidy.csv")
    settle()
    ours, bare = measure(contenders.streampca_fit, path, 10), measure(bare_read, path)
    lines = [["**streampca**, the whole fit", *ours.cells()], ["`pyarrow.csv.read_csv`, threaded", *bare.cells()]]
    # Refining for the gaps is no part of reading.
    untidy = measure(contenders.streampca_fit, folder / "untidy.csv", 10, {"passes": 1})
    lines.insert(1, ["**streampca**, one pass over an untidy copy", *untidy.cells()])
    report.table(f"CSV, {ROWS:,} × {WIDTH} ({path.stat().st_size / 1e6:.0f} MB)", ["", "time", "peak memory"], lines)
    report.at_most("CSV: time over `read_csv`", ours.seconds / bare.seconds, 1.5)
    report.at_most("Untidy CSV: time over the clean one", untidy.seconds / ours.seconds, 2)
    report.at_most("`streampca --help`, seconds", min(command("--help").seconds for _ in range(5)), 0.3)
