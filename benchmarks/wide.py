"""A wide table, by each method that can take it."""

from pathlib import Path

from benchmarks import contenders, tables
from benchmarks.harness import HEADER, Report, command, measure
from streampca import load

ROWS, WIDTH, K = 12_000, 16_384, 32


def run(folder: Path, report: Report) -> None:
    path = tables.save(folder / "x.npy", ROWS, WIDTH)
    truth = tables.true_variances(path)
    whole = command("fit", path, "-o", folder / "m.zarr", "-k", K, "--memory", "400MB")
    whole = whole.giving(load(folder / "m.zarr").explained_variance_)
    # In Python the budget is what the fit adds, so this leaves it the room that the command had.
    ours = measure(contenders.streampca_fit, path, K, {"memory": "300MB"})
    randomized = measure(contenders.sklearn_pca, path, K, "randomized")
    incremental = measure(contenders.sklearn_incremental, path, K, 512)
    results = {
        "**streampca**, by default (`svd`)": ours,
        "the same as a command, `--memory 400MB`, start-up included": whole,
        "`svd`, `--passes 1`": measure(contenders.streampca_fit, path, K, {"passes": 1}, repeats=1),
        "`oja`": measure(contenders.streampca_fit, path, K, {"method": "oja"}, repeats=1),
        "`gha`": measure(contenders.streampca_fit, path, K, {"method": "gha"}, repeats=1),
        "scikit-learn `PCA(randomized)`": randomized,
        "scikit-learn `IncrementalPCA`, batches of 512": incremental,
    }
    report.table(f"{ROWS:,} × {WIDTH:,} float32, k = {K}", HEADER, [[n, *r.cells(truth)] for n, r in results.items()])
    report.at_most("wide: error", max(ours.error(truth), whole.error(truth)), 1e-4)
    report.at_most("wide: peak under `--memory 400MB`, in MB", whole.peak / 1e6, 400)
    report.at_least("wide: speed over randomized `PCA`", randomized.seconds / ours.seconds, 1.5)
    report.at_least("wide: speed over `IncrementalPCA`", incremental.seconds / ours.seconds, 8)
