"""The examples in the README and the docs run."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from streampca.cli.reference import page
from tests.helpers import frame
from tests.serving import Service, program

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]


def examples(path):
    return re.findall(r"^```(python|sh)\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("path", [path for path in PAGES if examples(path)], ids=lambda path: path.name)
def test_examples_run(cli, path):
    Path("readings").mkdir()
    for seed in range(2):
        frame(seed=seed).to_csv(f"readings/{seed}.csv", index=False)
    if path.name != "README.md":
        cli("fit", "readings", "-o", "model.zarr")
    names = {}
    for language, code in examples(path):
        if language == "python":
            exec(code, names)
        for line in code.splitlines():
            if language == "sh" and line.startswith("streampca "):
                cli(*shlex.split(line, comments=True)[1:])


def test_the_first_example_of_the_service_runs(cli):
    program("curl")
    block = re.search(r"^```console\n(.*?)^```", (PROJECT / "docs/service.md").read_text(), re.DOTALL | re.MULTILINE)
    serve, *calls, show = re.split(r"^\$ ", block[1], flags=re.MULTILINE)[1:]
    assert serve == "streampca serve models &\n"
    with Service() as service:
        for call in calls:
            subprocess.run(call.replace("localhost:8000", service.url), shell=True, check=True, capture_output=True)
        service.settled("demo", rows=3)
        cli(*shlex.split(show)[1:])


def test_the_settings_page_is_current():
    assert (PROJECT / "docs/settings.md").read_text() == page() + "\n"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []
