"""Study plans and tables, with a fake trainer that writes synthetic scores."""

import csv
import statistics
from pathlib import Path

import pytest

from attnseg import AttnsegError
from attnseg.cli.main import main
from attnseg.config_loader import load_config
from attnseg.data.datasets import DATASETS
from attnseg.data.split_cache import open_split
from attnseg.models.heads import HEADS
from attnseg.storage.artifacts import Run
from attnseg.storage.lock import lock_run
from attnseg.storage.metadata import Metadata
from attnseg.studies.catalogue import STUDIES
from attnseg.studies.runner import plan_study
from attnseg.training.model_config import get_model_arguments
from attnseg.workflows.tables import run_studies
from tests.files import write_camvid
from tests.scores import make_confusion_matrices, make_scores

WITHOUT_SEED_VARIANCE = "NOT the variance between seeds"
WITH_SEED_VARIANCE = "and the variance between seeds"


class FakeTrainer:
    """Replaces `run_training`. Every model has the same accuracy, except APAM with max pooling."""

    def __init__(self):
        self.run_directories = []
        self.failing_head = None
        self.seed_effect = 0.0  # The head `sge` gains `seed_effect * seed` in accuracy.
        self.train_digest = ""
        self.handle_signals = None

    def __call__(self, config, run, *, handle_signals):
        self.handle_signals = handle_signals
        with lock_run(run):
            if config.model.head == self.failing_head:
                raise AttnsegError("The loss is nan.")
            self._write_run(config, run)
        self.run_directories.append(run.directory)

    def _write_run(self, config, run):
        label_schema = DATASETS[config.data.name].label_schema
        classes = list(label_schema.classes)
        arguments = get_model_arguments(config, len(classes))
        run.write_metadata(Metadata(config.to_dict(), arguments, label_schema, self.train_digest))

        accuracy = 0.66 if config.model.apam.pooling == "max" else 0.7
        if config.model.head == "sge":
            accuracy += self.seed_effect * config.seed
        matrices = make_confusion_matrices(accuracy, seed=config.seed, classes=len(classes))
        trained_on_count = 40 if config.data.train_split.startswith(config.data.val_split) else 0
        run.write_final_scores(make_scores(matrices, classes, trained_on_count).to_json())


@pytest.fixture
def trainer(monkeypatch, tmp_path):
    fake_trainer = FakeTrainer()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("attnseg.studies.runner._check_data_unchanged", lambda plan: None)
    monkeypatch.setattr("attnseg.studies.runner.run_training", fake_trainer)
    return fake_trainer


def read_rows(table_name):
    return list(csv.DictReader(Path(f"runs/tables/{table_name}.csv").read_text().splitlines()))


def read_rows_by_name(table_name):
    return {next(iter(row.values())): row for row in read_rows(table_name)}


def test_summary_has_mean_standard_deviation_interval_and_verdict(trainer):
    assert main(["table", "table2", "--seeds", "0,1,2"]) == 0
    rows = read_rows_by_name("table2")
    row = rows["APAM, max"]
    seed_mious = [
        float(run["mIoU"]) for run in read_rows("table2_runs") if run["Network"] == "APAM, max"
    ]
    assert row["Seeds"] == "3"
    assert row["Quoted"] == "69.93"
    assert float(row["mIoU"]) == pytest.approx(statistics.mean(seed_mious), abs=1e-3)
    assert float(row["SD"]) == pytest.approx(statistics.stdev(seed_mious), abs=1e-3)
    assert float(row["95% interval, low"]) < float(row["mIoU"]) < float(row["95% interval, high"])
    difference = float(row["mIoU"]) - float(rows["APAM, average"]["mIoU"])
    assert float(row["Difference"]) == pytest.approx(difference, abs=1e-3)
    assert row["Verdict"] == "worse"
    assert rows["PAM"]["Verdict"] == "within noise"
    assert all("resnet50" in directory.parent.name for directory in trainer.run_directories)


def test_difference_within_seed_variance_is_not_significant(trainer, capsys):
    trainer.seed_effect = 0.2
    assert main(["table", "table2"]) == 0
    assert read_rows_by_name("table2")["APAM, max"]["Verdict"] == "worse"
    assert WITHOUT_SEED_VARIANCE in capsys.readouterr().out
    assert main(["table", "table2", "--seeds", "0,1"]) == 0
    assert read_rows_by_name("table2")["APAM, max"]["Verdict"] == "within noise"
    assert WITH_SEED_VARIANCE in capsys.readouterr().out


def test_seed_variance_is_estimated_when_one_row_has_an_extra_seed(trainer, tmp_path, capsys):
    assert main(["table", "table2", "--seeds", "0,1,2"]) == 0
    for scores_file in tmp_path.glob("runs/tables/*/seed2/final_scores.json"):
        if "_fcn_" not in scores_file.parents[1].name:
            scores_file.unlink()
    capsys.readouterr()
    assert main(["table", "table2", "--seeds", "0,1,2", "--no_training"]) == 0
    assert WITH_SEED_VARIANCE in capsys.readouterr().out
    rows = read_rows_by_name("table2")
    assert rows["SGE"]["Note"] == "missing seed 2"
    assert rows["FCN"]["Seeds"] == "3"


def test_runs_on_different_data_are_not_averaged(trainer, capsys):
    assert main(["table", "table1"]) == 0
    trainer.train_digest = "other"
    assert main(["table", "table1", "--seeds=1"]) == 0
    assert main(["table", "table1", "--seeds=0,1", "--no_training"]) == 1
    assert "different data" in capsys.readouterr().err


def test_changed_data_is_rejected_before_training(tmp_path, monkeypatch, capsys):
    trainer = FakeTrainer()
    monkeypatch.setattr("attnseg.studies.runner.run_training", trainer)
    data_root = write_camvid(tmp_path / "my data")
    trainer.train_digest = open_split(DATASETS["camvid"], str(data_root), "train").digest
    command = ["table", "table6", f"--workdir={tmp_path}"]
    command += [f"--config.data.root={data_root}", "--config.data.name=camvid"]
    assert main(command) == 0
    assert main([*command, "--seeds=0,1"]) == 1  # The synthetic scores do not match the val masks.
    assert "evaluated on different val data" in capsys.readouterr().err
    write_camvid(data_root, [("train", 7)])
    assert main(command) == 1
    assert "training data" in capsys.readouterr().err
    assert len(trainer.run_directories) == 5


def test_warning_names_rows_that_ignore_an_override(trainer, capsys):
    assert main(["table", "table2", "--no_training", "--config.model.apam.bases=6"]) == 0
    assert "their own model.apam.bases: APAM, average; APAM, max" in capsys.readouterr().err


def test_backbone_settings_are_in_the_caption_and_do_not_apply_to_unet(trainer, capsys):
    flags = ["--config.model.rematerialise=True", "--config.model.start_from=runs/first"]
    assert main(["table", "heads", "--config=camvid_apam_dinov2s", *flags]) == 0
    assert "from the run first, with its lower half frozen," in capsys.readouterr().out
    (unet_directory,) = [path for path in trainer.run_directories if "unet" in path.parent.name]
    assert Run(unet_directory).read_metadata().model["frozen"] == "nothing"


def test_heads_study_has_every_head():
    assert {row.name for row in STUDIES["heads"].rows} == set(HEADS)


def test_finished_runs_are_not_trained_again(trainer):
    for studies, run_count in [(["table1"], 6), (["table1", "table3"], 13), (["table3"], 13)]:
        assert main(["table", *studies]) == 0
        assert len(trainer.run_directories) == len(set(trainer.run_directories)) == run_count


def test_failed_or_locked_run_does_not_stop_the_others(trainer, tmp_path, capsys):
    trainer.failing_head = "sge"
    with lock_run(Run(tmp_path / "runs/tables/voc_mha_resnet50/seed0")):
        assert main(["table", "table2"]) == 1
    assert "SGE, seed 0: The loss is nan." in capsys.readouterr().err
    rows = read_rows_by_name("table2")
    assert [name for name, row in rows.items() if not row["mIoU"]] == ["MHA", "SGE"]
    assert trainer.handle_signals is True


def test_run_studies_returns_tables_and_failures_without_printing(trainer, capsys):
    trainer.failing_head = "fcn"
    results = run_studies(["table1"], "output", progress=False)
    assert results.markdown == Path("output/table1.md").read_text()
    assert results.failures == ["FCN, seed 0: The loss is nan."]
    assert capsys.readouterr().out == ""
    assert trainer.handle_signals is False


def test_conflicting_configs_are_rejected_before_training(trainer, capsys):
    assert main(["table", "table1"]) == 0
    assert main(["table", "table3", "--config.train.steps=9"]) == 1
    assert "train.steps changed from 20000 to 9" in capsys.readouterr().err
    assert main(["table", "table5", "table6", "--workdir=other", "--config.data.name=demo"]) == 1
    assert "need different runs" in capsys.readouterr().err
    assert len(trainer.run_directories) == 6


def test_unimplemented_models_have_only_quoted_figures(trainer):
    assert main(["table", "table5", "--no_training"]) == 0
    assert not trainer.run_directories
    assert main(["table", "table5"]) == 0
    encnet_row = read_rows_by_name("table5")["EncNet"]
    assert [encnet_row[title] for title in ("mIoU", "Seeds", "Quoted")] == ["", "", "82.9"]
    boat_row = read_rows_by_name("table5_classes")["boat"]
    assert boat_row["APAM, quoted"] == "85.5"
    assert boat_row["EncNet, quoted"] == "76.7"
    assert "EncNet" not in boat_row


def test_quoted_class_iou_is_omitted_for_other_classes(trainer):
    assert main(["table", "table6", "--config.data.name=camvid"]) == 0
    titles = list(read_rows("table6_classes")[0])
    assert titles == ["Class", "FCN", "PSP", "DenseASPP", "DANet", "APAM", "Caption"]


def test_trained_on_writes_separate_tables_with_a_warning(trainer, tmp_path):
    assert main(["table", "dafe_ablation"]) == 0
    assert main(["table", "dafe_ablation", "--trained_on"]) == 0
    paths = list(tmp_path.glob("runs/tables/dafe_ablation*"))
    assert len(paths) == 8
    for path in paths:
        assert ("TRAINED ON" in path.read_text()) == ("trained_on" in path.name)


@pytest.mark.parametrize(
    ("recipe", "train_split", "val_split"),
    [
        ("vocsbd_dafe_r101_paper", "trainval_aug", "trainval"),
        ("voc_dafe_r101", "trainval", "trainval"),
        ("camvid_dafe_r18", "train", "train"),
    ],
)
def test_trained_on_selects_the_splits_of_the_dafe_paper(tmp_path, recipe, train_split, val_split):
    study = STUDIES["dafe_comparison"]
    for trial in plan_study("", study, load_config(recipe), [0], tmp_path, trained_on=True).trials:
        assert trial.config.data.train_split == train_split
        assert trial.config.data.val_split == val_split


@pytest.mark.parametrize("name", STUDIES)
def test_each_row_has_a_distinct_run_and_a_trainable_baseline(name, tmp_path):
    study = STUDIES[name]
    trials = plan_study(name, study, load_config(study.recipe), [0], tmp_path).trials
    assert len({trial.run.directory for trial in trials}) == len(trials)
    baselines = {row.baseline or study.baseline for row in study.rows}
    assert baselines <= {trial.row_name for trial in trials}


def test_quoted_class_iou_averages_to_the_quoted_miou():
    study = STUDIES["table6"]
    ious_by_row = zip(*study.quoted_class_iou.iou.values(), strict=True)
    expected = [row.quoted_miou for row in study.rows]
    assert [statistics.mean(ious) for ious in ious_by_row] == pytest.approx(expected, abs=0.1)
