"""The demo's pump station: six pumps whose sensors follow three hidden causes."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streampca.blocks import Table, spans

# Each kind of sensor's usual level, how far it strays, and how much of that is due to the weather.
_KINDS = {
    "speed": (1480, 20, 0),
    "flow": (120, 6, 0),
    "inlet": (1.8, -0.05, 0.2),
    "outlet": (6.5, 0.25, 0),
    "current": (42, 2, 0.1),
    "fluid_temp": (35, 1.5, 0.9),
    "bearing_temp": (58, 1.7, 0.6),
    "vibration": (2.4, 0.15, 0),
}
_PUMPS, _NOISE, _MEMORY, _GROUP_ROWS = 6, 0.08, 0.98, 20_000
SENSORS = tuple(f"pump{pump + 1}_{kind}" for pump in range(_PUMPS) for kind in _KINDS)
CAUSES = 3  # the weather, and the demand on each of two mains
FAULTY, FAULT_ROWS = "pump3_bearing_temp", range(2400, 2700)


def write_readings(path: Path, rows: int, start: str, *, seed: int, fault: bool = False) -> None:
    """A row a second, as Parquet."""
    random = np.random.default_rng(seed)
    schema = pa.schema({"time": pa.timestamp("ms"), **dict.fromkeys(SENSORS, pa.float32())})
    with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False, write_statistics=False) as writer:
        for low, high in spans(0, rows, _GROUP_ROWS):
            values = _readings(high - low, random)
            if fault:  # by under two of the sensor's deviations, which a limit on it alone would mostly miss
                warming = np.interp(np.arange(low, high), [FAULT_ROWS[0], FAULT_ROWS[-1]], [1.8, 3], left=0, right=0)
                values[SENSORS.index(FAULTY)] += warming
            times = np.datetime64(start, "ms") + 1000 * np.arange(low, high)
            writer.write_table(pa.table([times, *values], schema))


def _readings(rows: int, random: np.random.Generator) -> Table:
    """A row for each sensor."""
    echo = np.sqrt(1 - _MEMORY**2) * _MEMORY ** np.arange(400)
    shocks = random.standard_normal((CAUSES, rows + len(echo) - 1))
    weather, *mains = (np.convolve(each, echo, "valid") for each in shocks)
    noise = random.standard_normal((_PUMPS, len(_KINDS), rows), np.float32) * np.float32(_NOISE)
    for pump, sensors in enumerate(noise):
        load = 0.95 * mains[pump % 2] + 0.3 * mains[1 - pump % 2]
        for values, (level, spread, outdoors) in zip(sensors, _KINDS.values(), strict=True):
            values[:] = level + spread * (values + np.sqrt(1 - outdoors**2) * load + outdoors * weather)
    return noise.reshape(len(SENSORS), rows)
