"""One dask worker against two, each a process with one thread."""

from pathlib import Path

from distributed import LocalCluster

from benchmarks import contenders, tables
from benchmarks.harness import Report, measure

ROWS, WIDTH, K = 600_000, 1024, 32


def run(folder: Path, report: Report) -> None:
    path = tables.save(folder / "x.npy", ROWS, WIDTH)
    results = {"two threads, no cluster": measure(contenders.streampca_fit, path, K)}
    for count in (1, 2):
        with LocalCluster(n_workers=count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
            settings = {"scheduler": cluster.scheduler_address}
            results[f"dask workers: {count}"] = measure(contenders.streampca_fit, path, K, settings)
    lines = [[name, *result.cells()] for name, result in results.items()]
    report.table(f"{ROWS:,} × {WIDTH:,} float32 on a cluster", ["", "time", "peak memory of the client"], lines)
