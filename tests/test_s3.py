"""s3:// sources, against moto's server on loopback."""

import os
from pathlib import Path

import numpy as np
import pytest
import s3fs
import zarr
from moto.server import ThreadedMotoServer

from tests.helpers import assert_model_of, frame

DATA = frame(1000, 4)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    absent = str(tmp_path_factory.mktemp("aws") / "absent")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, absent)
        system = s3fs.S3FileSystem(use_listings_cache=False)
        system.mkdir("plant")
        yield system
    server.stop()


@pytest.mark.parametrize("url", ["s3://plant/all", "s3://plant/all/", "s3://plant/all/*"])
def test_every_format_under_a_prefix_or_a_pattern(cli, bucket, small_pieces, url):
    Path("all").mkdir()
    DATA[:200].to_csv("all/1.csv", index=False)
    DATA[200:400].to_csv("all/2.csv.gz", index=False)
    DATA[400:600].to_parquet("all/3.parquet")
    np.save("all/4.npy", np.ascontiguousarray(DATA[600:800]))
    zarr.create_array("all/5.zarr", data=DATA[800:].to_numpy(), chunks=(70, 4))
    Path("all/_SUCCESS").touch()
    bucket.put("all", "plant/", recursive=True)
    assert_model_of(cli.fit(url), DATA)
    assert "Nothing to do" in cli("fit", "all", "-o", "m.zarr").err


def test_an_object_may_grow_but_not_change(cli, bucket):
    for rows in (400, 1000):
        bucket.pipe("plant/log.csv", DATA[:rows].to_csv(index=False).encode())
        assert_model_of(cli.fit("s3://plant/log.csv"), DATA[:rows])
    cli("transform", "m.zarr", "s3://plant/log.csv", "-o", "out/")
    assert len(Path("out/log.csv").read_text().splitlines()) == 1001
    bucket.pipe("plant/log.csv", DATA[::-1].to_csv(index=False).encode())
    assert "has changed" in cli.fails("fit", "s3://plant/log.csv", "-o", "m.zarr")


def test_mistakes_are_explained(cli, bucket):
    np.save("x.npy", DATA)
    for url in ("s3://plant/absent.csv", "s3://absent/x.csv"):
        assert url in cli.fails("fit", url, "-o", "m.zarr")
    assert "local folder" in cli.fails("fit", "x.npy", "-o", "s3://plant/m.zarr")
