"""Real files, as their owners have them, against the careful readings in ../shared/data."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest

from tests.helpers import assert_model_of

OWNER_DECIDES = {"pump_events.jsonl": ["--exclude", "state,prev_state"]}
MESSY = """air_quality_uci.csv ameriflux_us_crt.csv bom_daily_totals.csv campbell_toa5.dat cell_counter.xlsx
flow_meter_cp1252.txt ftir_spectra.csv household_power.txt jena_weather.csv ndbc_historical.txt ndbc_realtime.txt
occupancy.txt pandas_index.csv pump_events.jsonl wastewater_historian.txt""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", MESSY)
def test_a_messy_file_gives_its_careful_reading(cli, shared, name):
    expected, path = json.loads((shared / "messy/expected.json").read_text())[name], shared / "messy" / name
    flags = ["--passes", 1, *OWNER_DECIDES.get(name, [])]
    if expected["missing_markers"]:
        message = cli.fails("fit", path, "-o", "m.zarr")
        assert all(str(marker) in message for marker in expected["missing_markers"])
        flags += shlex.split(re.search(r"pass (--na-values .*) ;", message)[1])
    shown = cli.fit(path, *flags)
    kept = [index for index, mean in enumerate(shown["mean"]) if mean is not None]
    assert (shown["rows"], shown["missing"]) == (expected["rows"], expected["missing_cells"])
    np.testing.assert_allclose([shown["mean"][index] for index in kept], expected["mean"], rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(np.sqrt([shown["variance"][i] for i in kept]), expected["std"], rtol=1e-8, atol=1e-9)
    assert [shown["columns"][index] for index in kept] == expected["columns"]


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("air_quality_uci.csv", ["Date", "Time"]),
        ("ameriflux_us_crt.csv", ["TIMESTAMP_START"]),
        ("campbell_toa5.dat", ["TIMESTAMP"]),
        ("flow_meter_cp1252.txt", ["Datum", "Uhrzeit"]),
        ("long_receiver_log.csv", ["Date and Time (UTC)"]),
        ("ndbc_realtime.txt", ["YY", "MM", "DD", "hh", "mm"]),
    ],
)
def test_the_columns_that_give_the_time(shared, name, times):
    from streampca.settings import Reading
    from streampca.sources.discover import open_source

    header = open_source(str(shared / "messy" / name), Reading()).header
    assert [header.names[index] for index in header.times] == times


def test_nist_files_read_as_they_are(cli, shared):
    for entry in json.loads((shared / "nist/reference.json").read_text()).values():
        shown = cli.fit(shared / "nist" / entry["file"], "--overwrite")
        assert shown["rows"] == entry["n"]
        assert shown["mean"] == pytest.approx([entry["published"]["mean"]], rel=1e-13)
        assert np.sqrt(shown["variance"]) == pytest.approx([entry["published"]["std"]], rel=1e-7)


def test_aligned_and_transposed_plant_data(cli, shared):
    assert_model_of(cli.fit(shared / "tep/d00_te.dat"), np.loadtxt(shared / "tep/d00_te.dat"))
    assert_model_of(cli.fit(shared / "tep/d00.dat", "--transpose", "--overwrite"), np.loadtxt(shared / "tep/d00.dat").T)


def test_a_folder_of_pump_logs(cli, shared):
    rows = pd.concat(pd.read_csv(path, sep=";", index_col=0) for path in (shared / "skab/valve2").glob("*.csv"))
    assert_model_of(cli.fit(shared / "skab/valve2"), rows)
