import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.decomposition import PCA

from tests.helpers import contents, frame, table

DATA = frame(500, 4)
READERS = {
    "csv": pd.read_csv,
    "tsv": lambda name: pd.read_csv(name, sep="\t"),
    "parquet": pd.read_parquet,
    "npy": np.load,
    "zarr": lambda name: zarr.open(name)[:],
}
pytestmark = pytest.mark.usefixtures("small_pieces")


@pytest.mark.parametrize("kind", READERS)
def test_scores_and_back_with_their_labels(cli, kind):
    labelled = DATA.assign(tag=[f"00{i}x" for i in range(500)], batch=np.arange(500) % 3)
    Path("x.csv").write_text(labelled.to_csv(index=False).rstrip())
    cli.fit("x.csv", "--exclude", "batch", "--whiten", "-k", 3)
    for _ in range(2):
        cli("transform", "m.zarr", "x.csv", "-o", f"s.{kind}")
    cli("reconstruct", "m.zarr", f"s.{kind}", "-o", f"r.{kind}")
    scores, rows = READERS[kind](f"s.{kind}"), READERS[kind](f"r.{kind}")
    if isinstance(scores, pd.DataFrame):
        assert list(scores.columns) == ["tag", "batch", "PC1", "PC2", "PC3"]
        assert list(rows.columns) == ["tag", "batch", *DATA.columns]
        assert (list(rows.tag), list(rows.batch.astype(int))) == (list(labelled.tag), list(labelled.batch))
        scores, rows = scores.iloc[:, 2:], rows.iloc[:, 2:]
    reference = PCA(3, whiten=True, svd_solver="full").fit(DATA)
    np.testing.assert_allclose(scores, reference.transform(DATA), atol=1e-10)
    np.testing.assert_allclose(rows, reference.inverse_transform(reference.transform(DATA)))


@pytest.mark.parametrize("flags", [["--standardize"], ["--no-center"], ["--no-center", "--standardize", "--whiten"]])
def test_all_components_give_the_rows_back(cli, flags):
    np.save("x.npy", DATA)
    cli.fit("x.npy", *flags)
    cli("transform", "m.zarr", "x.npy", "-o", "s.npy")
    cli("reconstruct", "m.zarr", "s.npy", "-o", "r.npy")
    np.testing.assert_allclose(np.load("r.npy"), DATA)


@pytest.mark.parametrize(("dtype", "expected"), [("f4", "f4"), ("f8", "f8"), ("u1", "f8")])
def test_outputs_are_float32_for_float32_input(cli, dtype, expected):
    DATA.astype(dtype).to_parquet("x.parquet")
    cli.fit("x.parquet")
    for kind in ("npy", "zarr", "parquet"):
        cli("transform", "m.zarr", "x.parquet", "-o", f"s.{kind}")
        assert np.asarray(READERS[kind](f"s.{kind}")).dtype == expected


def test_labels_keep_their_types_and_may_differ_between_files(cli):
    times = pd.date_range("2024-01-01", periods=500, freq="h", unit="us", tz="UTC")
    DATA.assign(time=times, PC1="a").to_parquet("a.parquet", row_group_size=77)
    DATA.assign(site="north").to_csv("b.csv", index=False)
    cli.fit("a.parquet", "-k", 1)
    cli("transform", "m.zarr", "a.parquet", "b.csv", "-o", "s.parquet")
    scores = pd.read_parquet("s.parquet")
    assert list(scores.columns) == ["time", "PC1_label", "site", "PC1"]
    assert list(scores.time[:500]) == list(times)
    assert scores.site.isna().tolist() == [True] * 500 + [False] * 500


def test_a_table_without_the_excluded_column_can_be_scored(cli):
    np.save("x.npy", DATA)
    np.save("bare.npy", DATA.to_numpy()[:, 1:])
    cli.fit("x.npy", "--exclude", 0)
    full, bare = (pd.read_csv(io.StringIO(cli("transform", "m.zarr", n, "-o", "-").out)) for n in ("x.npy", "bare.npy"))
    pd.testing.assert_frame_equal(full.drop(columns="0"), bare)
    np.testing.assert_allclose(full["0"], DATA.s0)


def test_text_that_looks_like_a_formula_stays_text(cli):
    cells = ["=1+1", "+A1", "@SUM(1)", "-cmd", "-5", "plain"]
    DATA[:6].rename(columns={"s0": "=s0"}).assign(**{"@note": cells}).to_csv("x.csv", index=False)
    cli.fit("x.csv", "--exclude", "@note")
    cli("transform", "m.zarr", "x.csv", "-o", "s.csv")
    cli("reconstruct", "m.zarr", "s.csv", "-o", "r.csv")
    rows = pd.read_csv("r.csv")
    assert list(rows.columns[:2]) == ["'@note", "'=s0"]
    assert list(rows["'@note"]) == ["'=1+1", "'+A1", "'@SUM(1)", "'-cmd", "-5", "plain"]


def test_a_failed_or_misdirected_output_destroys_nothing(cli):
    DATA.to_csv("x.csv", index=False)
    Path("bad.csv").write_text(DATA.to_csv(index=False) + "1,2\n")
    Path("s.csv").write_text("earlier")
    zarr.save("data.zarr", table())
    cli.fit("x.csv")
    before = contents(".")
    for source, output in [("bad.csv", "s.csv"), *(("x.csv", o) for o in ("x.csv", "m.zarr", "data.zarr", "s.doc"))]:
        cli.fails("transform", "m.zarr", source, "-o", output)
    assert "scores" in cli.fails("reconstruct", "m.zarr", "x.csv", "-o", "r.csv")
    assert contents(".") == before


def test_columns_chosen_in_another_order_are_scored_in_that_order(cli):
    np.save("x.npy", DATA)
    variances = cli.fit("x.npy", "--columns", "3,2,1,0")["explained_variance"]
    cli("transform", "m.zarr", "x.npy", "-o", "s.npy")
    np.testing.assert_allclose(np.load("s.npy").var(axis=0, ddof=1), variances)
