"""One contract for every source, and what is particular to each format."""

import bz2
import gzip
import json
import lzma
import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from xxhash import xxh3_64

from streampca.settings import Reading
from streampca.sources.base import Sizes
from streampca.sources.discover import open_source
from tests.helpers import assert_model_of, contents, frame, run, table

DATA = frame(700, 5)
TEXT = DATA.to_csv(index=False).encode()
JSON_LINES = "".join(json.dumps(row) + "\n" for row in DATA.assign(site="a").to_dict("records")).encode()


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.csv", TEXT)


def write_zarr(chunks, **options):
    return lambda path: zarr.create_array(path, data=DATA.to_numpy(), chunks=chunks, **options)


WRITERS = {
    "c.npy": lambda path: np.save(path, np.ascontiguousarray(DATA)),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(DATA)),
    "big-endian.npy": lambda path: np.save(path, DATA.to_numpy().astype(">f8")),
    "rows.zarr": write_zarr((30, 5)),
    "columns.zarr": write_zarr((700, 1)),
    "tiles.zarr": write_zarr((333, 2)),
    "sharded.zarr": write_zarr((20, 5), shards=(200, 5)),
    "v2.zarr": write_zarr((100, 3), zarr_format=2),
    "group.zarr": lambda path: zarr.create_group(path).create_array("x", data=DATA.to_numpy()),
    "one-group.parquet": DATA.to_parquet,
    "groups.parquet": lambda path: DATA.to_parquet(path, row_group_size=37),
    "labelled.parquet": lambda path: DATA.assign(site="a").set_axis(np.arange(700) ** 2).to_parquet(path),
    "x.csv": lambda path: path.write_bytes(TEXT),
    "crlf.csv": lambda path: path.write_bytes(TEXT.replace(b"\n", b"\r\n")),
    "cr.csv": lambda path: path.write_bytes(TEXT.replace(b"\n", b"\r")),
    "bom.csv": lambda path: path.write_bytes(b"\xef\xbb\xbf" + TEXT),
    "blank-lines.csv": lambda path: path.write_bytes(TEXT.replace(b"1\n", b"1\n\n")),
    "no-header.csv": lambda path: DATA.to_csv(path, index=False, header=False),
    "pandas-index.csv": DATA.to_csv,
    "quoted-breaks.csv": lambda path: DATA.assign(note='a "b",\nc').to_csv(path, index=False),
    "x.tsv": lambda path: DATA.assign(site="a, b").to_csv(path, index=False, sep="\t"),
    "x.csv.gz": lambda path: path.write_bytes(gzip.compress(TEXT[:999]) + gzip.compress(TEXT[999:-1])),
    "x.csv.bz2": lambda path: path.write_bytes(bz2.compress(TEXT)),
    "x.csv.xz": lambda path: path.write_bytes(lzma.compress(TEXT)),
    "x.csv.zst": lambda path: path.write_bytes(pa.compress(TEXT, "zstd", asbytes=True)),
    "x.zip": write_zip,
    "untidy.csv": lambda path: path.write_text(f"Test\n\n{DATA.to_csv(sep=';', decimal=',')}Total;1;2;3;4;5\n"),
    "utf-16.csv": lambda path: path.write_bytes(TEXT.decode().encode("utf-16")),
    "aligned.dat": lambda path: np.savetxt(path, DATA, "%26.17e"),
    "x.jsonl": lambda path: path.write_bytes(JSON_LINES),
    "x.ndjson.gz": lambda path: path.write_bytes(gzip.compress(JSON_LINES)),
    "x.xlsx": lambda path: DATA.map(repr).to_excel(path),  # as text, since openpyxl rounds numbers
}


@pytest.fixture(params=WRITERS)
def path(request):
    WRITERS[request.param](Path(request.param))
    return request.param


def opened(path):
    source = open_source(path, Reading())
    source.bind(Reading(), source.new_columns(Reading()))
    return source


def read(source, sizes, start=0, stop=None):
    """Each piece's range, checksum and rows."""
    for piece in filter(None, source.pieces(start, sizes, stop)):
        digest = xxh3_64()
        blocks = [np.array(block.values) for block in piece.read(digest)]
        assert all(0 < len(block) <= sizes.block_rows for block in blocks)
        yield (piece.start, piece.stop, digest.intdigest()), np.vstack([np.empty((0, 5)), *blocks])


@pytest.mark.parametrize("sizes", [Sizes(50, 1, spare=1), Sizes(64, 2)], ids=["tight", "roomy"])
def test_a_source_gives_the_same_rows_from_any_cursor(path, sizes):
    ranges, parts = zip(*read(opened(path), sizes), strict=True)
    np.testing.assert_array_equal(np.vstack(parts), DATA)
    for index, (start, stop, _) in enumerate(ranges):
        later = [rows for _, rows in read(opened(path), Sizes(81), start)]
        np.testing.assert_array_equal(np.vstack(later), np.vstack(parts[index:]))
        within = [rows for _, rows in read(opened(path), Sizes(20), start, stop)]
        np.testing.assert_array_equal(np.vstack(within), parts[index])
    assert opened(path).holds(ranges, Sizes(33))
    assert not opened(path).holds([*ranges[:-1], (*ranges[-1][:2], 0)], Sizes(33))
    assert not opened(path).holds([(ranges[0][0], 10**6, 0)], Sizes(33))


def test_every_format_fits_and_transforms(cli, path, small_pieces):
    assert_model_of(cli.fit(path), DATA)
    cli("transform", "m.zarr", path, "-o", "scores.parquet")
    np.testing.assert_allclose(
        pd.read_parquet("scores.parquet").filter(like="PC").var(), cli.show()["explained_variance"]
    )


@pytest.mark.parametrize("dtype", ["u1", "i2", "u8", "f2", "f4", "g", "?"])
def test_npy_of_any_real_dtype(cli, dtype):
    data = (table() > 50 if dtype == "?" else table()).astype(dtype)
    np.save("x.npy", data)
    assert_model_of(cli.fit("x.npy"), data)


def test_parquet_of_mixed_types_with_nulls(cli):
    columns = {"a": pa.array([1, None, 3], pa.int8()), "b": pa.array([1, 2, 6], pa.decimal128(5, 2)), "c": [0.5, 1, 3]}
    pq.write_table(pa.table(columns | {"when": pa.array([1, 2, 3], pa.timestamp("s"))}), "x.parquet")
    shown = cli.fit("x.parquet")
    assert (shown["mean"], shown["missing"], shown["labels"]) == (pytest.approx([2, 3, 1.5]), 1, ["when"])


def test_standard_input_and_named_pipes(cli):
    assert run("fit", "-", "-o", "m.zarr", input=TEXT[:-1]).status == 0
    assert_model_of(cli.show(), DATA)
    reader, writer = os.pipe()
    os.write(writer, DATA[:50].to_csv(index=False).encode())
    os.close(writer)
    cli("update", "m.zarr", f"/dev/fd/{reader}")
    assert_model_of(cli.show(), pd.concat([DATA, DATA[:50]]))


@pytest.mark.parametrize("names", [["in"], ["in/**/*.csv", "in/*.parquet"], ["in", "in/a-2.csv"]])
def test_folders_and_patterns(cli, names):
    Path("in/deep").mkdir(parents=True)
    DATA[:100].to_csv("in/a-2.csv", index=False)
    DATA[100:300][DATA.columns[::-1]].to_csv("in/a-10.csv", index=False)
    DATA[300:400].to_csv("in/deep/b.csv", index=False)
    DATA[400:].to_parquet("in/c.parquet")
    DATA[:0].to_parquet("in/no-rows.parquet")
    for litter in ("_SUCCESS", ".hidden.csv", "README.md"):
        Path("in", litter).write_text("not data")
    shown = cli.fit(*names)
    assert_model_of(shown, DATA)
    assert [source["name"] for source in shown["sources"]][:2] == ["in/a-2.csv", "in/a-10.csv"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--columns", "s3, s1"], ["s3", "s1"]),
        (["--columns", "s*", "--exclude", "s0", "--exclude", "s[34]"], ["s1", "s2"]),
        (["--columns", "T [C]"], ["T [C]"]),
    ],
)
def test_choosing_columns(cli, flags, expected):
    data = DATA.assign(**{"T [C]": DATA.s0 * 2})
    data.to_csv("x.csv", index=False)
    shown = cli.fit("x.csv", *flags)
    assert shown["columns"] == expected
    assert_model_of(shown, data[expected])


def test_a_mistyped_column_is_answered_with_the_nearest(cli):
    DATA.rename(columns={"s0": "pressure"}).to_csv("x.csv", index=False)
    assert "nearest is 'pressure'" in cli.fails("fit", "x.csv", "-o", "m.zarr", "--exclude", "presure")


@pytest.mark.parametrize(("other", "name"), [(DATA.drop(columns="s3"), "s3"), (DATA.assign(new=DATA.s0 * 2), "new")])
def test_a_file_that_gains_or_loses_a_column_is_named(cli, other, name):
    DATA[::-1].to_csv("a.csv", index=False)
    other.to_csv("b.csv", index=False)
    message = cli.fails("fit", "a.csv", "b.csv", "-o", "m.zarr")
    assert "b.csv" in message
    assert repr(name) in message
    assert not Path("m.zarr").exists()


def cut_short(name):
    def write(path):
        WRITERS[name](path)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])

    return write


def with_line(line):
    return lambda path: path.write_bytes(TEXT + line + TEXT[TEXT.index(b"\n") + 1 :])


BAD = {
    "empty.csv": (Path.touch, "empty"),
    "empty.npy": (Path.touch, "empty"),
    "header.csv": (lambda path: path.write_text("s0,s1,s2,s3,s4\n"), "no rows"),
    "cut.npy": (cut_short("c.npy"), "truncated"),
    "cut.parquet": (cut_short("groups.parquet"), "truncated"),
    "cut.csv.gz": (cut_short("x.csv.gz"), "truncated"),
    "cut.csv.zst": (cut_short("x.csv.zst"), "truncated"),
    "short-line.csv": (with_line(b"1,2\n"), "line 702: it has 2 fields"),
    "unit.csv": (with_line(b"1,2,3 kg,4,5\n"), "line 702: '3 kg' in column 's2'"),
    "open-quote.csv": (with_line(b'1,2,"3,4,5\n'), "line 702"),
    "words.csv": (lambda path: path.write_text("name,town\nAda,Leeds\nBo,York\n"), "column"),
    "binary.csv": (lambda path: path.write_bytes(bytes(range(256)) * 9), "not text"),
    "text.npy": (lambda path: np.save(path, np.array([["a", "b"]])), "not real numbers"),
    "complex.npy": (lambda path: np.save(path, table() * 1j), "not real numbers"),
    "pickle.npy": (lambda path: np.save(path, np.array([[{}]])), "not real numbers"),
    "absent.csv": (lambda path: None, "no such file"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named_and_leaves_a_model_as_it_was(cli, small_pieces, name):
    write, cause = BAD[name]
    write(Path(name))
    frame(90, 5, seed=9).to_csv("good.csv", index=False)
    shown, stored = cli.fit("good.csv"), contents("m.zarr")
    for command in (["update", "m.zarr"], ["fit", "-o", "m.zarr", "--overwrite"], ["fit", "-o", "new.zarr"]):
        message = cli.fails(*command, name)
        assert name in message
        assert cause in message
    assert contents("m.zarr") == stored
    assert not Path("new.zarr").exists()
    cli.fails("update", "m.zarr", name, "--checkpoint-every", 0)
    assert cli.show() == shown
