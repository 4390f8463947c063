import json

import numpy as np
import pytest

from tests.helpers import assert_model_of


def test_mnist(cli, shared):
    expected = json.loads((shared / "mnist/reference.json").read_text())["pixels"]["computed"]
    shown = cli.fit(shared / "mnist/mnist_5k.csv.gz", "--exclude", 784)
    np.testing.assert_allclose(shown["explained_variance"], expected["eigenvalues"], rtol=1e-9)
    np.testing.assert_allclose(shown["explained_variance_ratio"], expected["variance_ratios"], rtol=1e-9)
    assert (np.array(shown["components"]) == 0).all(axis=0).sum() == 121
    for share, count in expected["components_for_variance"].items():
        assert len(cli.fit(shared / "mnist/mnist_5k.csv.gz", "--exclude", 784, "-k", share)["components"]) == count


def test_tennessee_eastman(cli, shared, tmp_path):
    path = shared / "tep/train.csv"
    assert_model_of(cli.fit(path, "--standardize"), np.loadtxt(path, delimiter=",", skiprows=1), standardize=True)
    lines = path.read_text().splitlines(keepends=True)
    (tmp_path / "last.csv").write_text("".join(lines[:1] + lines[21:]))
    expected = json.loads((shared / "tep/reference.json").read_text())["last_480_rows"]["computed"]
    shown = cli.fit("last.csv", "--standardize", "-k", 11, "--overwrite")
    np.testing.assert_allclose(shown["explained_variance"], expected["eigenvalues"], rtol=1e-9)


@pytest.mark.parametrize(
    "name", ["Lew", "Lottery", "Mavro", "Michelso", "NumAcc1", "NumAcc2", "NumAcc3", "NumAcc4", "PiDigits"]
)
def test_nist(cli, shared, tmp_path, name):
    reference = json.loads((shared / "nist/reference.json").read_text())[name]
    lines = (shared / "nist" / reference["file"]).read_bytes().splitlines(keepends=True)
    (tmp_path / "values.csv").write_bytes(b"".join(lines[reference["header_lines"] :]))
    shown = cli.fit("values.csv")
    assert shown["rows"] == reference["n"]
    assert shown["mean"][0] == pytest.approx(reference["published"]["mean"], rel=1e-13)
    assert shown["explained_variance"][0] ** 0.5 == pytest.approx(reference["published"]["std"], rel=1e-8)
