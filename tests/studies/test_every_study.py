"""Trains every study end to end, with small heads, the tiny backbone and a miniature CamVid."""

import csv
import json

import pytest

from attnseg.cli.main import main
from attnseg.config_loader import flatten_config, load_config
from attnseg.studies.catalogue import STUDIES
from tests.commands import TINY_FIELDS, format_overrides
from tests.files import write_camvid
from tests.tiny import SMALL_HEAD_OPTIONS

pytestmark = pytest.mark.slow

OVERRIDES = TINY_FIELDS | {
    "train.steps": 1,
    "train.batch_size": 2,
    **{
        f"model.{head}.{name}": value
        for head, options in SMALL_HEAD_OPTIONS.items()
        for name, value in options.items()
    },
}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    """Hold the data and the runs, so that the studies reuse the runs that they have in common."""
    return write_camvid(tmp_path_factory.mktemp("studies"), shapes=[(32, 32)])


def read_miou_of_matching_run(workdir, config):
    """Find the run by the model section in its run.json, independently of the study's plan."""
    expected_fields = json.loads(json.dumps(dict(flatten_config(config.model))))
    (run_directory,) = [
        path.parent
        for path in workdir.glob("*/seed0/run.json")
        if dict(flatten_config(json.loads(path.read_text())["config"]["model"])) == expected_fields
    ]
    return json.loads((run_directory / "final_scores.json").read_text())["miou"]


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("table2", "table4") else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in STUDIES
    ],
)
def test_study_reports_the_miou_of_each_row_from_its_own_run(name, workdir, monkeypatch, capsys):
    monkeypatch.setattr("attnseg.inference.profiling._TIMED_SECONDS", 0)
    overrides = OVERRIDES | {"data.root": workdir}
    flags = ["--config=demo", f"--workdir={workdir}", *format_overrides(overrides)]
    assert main(["table", name, *flags]) == 0
    assert capsys.readouterr().out == (workdir / f"{name}.md").read_text()

    csv_rows = csv.DictReader((workdir / f"{name}.csv").read_text().splitlines())
    for row, cells in zip(STUDIES[name].rows, csv_rows, strict=True):
        assert cells["Network"] == row.name
        assert row.name in (workdir / f"{name}.tex").read_text()
        if row.overrides:
            config = load_config("demo", overrides | row.overrides)
            assert float(cells["mIoU"]) == round(read_miou_of_matching_run(workdir, config), 4)
        else:
            assert cells["mIoU"] == ""
    assert (workdir / f"{name}_costs.csv").exists() == (name == "table4")
