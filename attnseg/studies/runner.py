"""Plans and trains the runs of a study. Studies that need the same run share its directory."""

import copy
import logging
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from attnseg.data.split_cache import open_split
from attnseg.data.types import Dataset
from attnseg.errors import AttnsegError, require
from attnseg.evaluation.scores import Scores, read_scores
from attnseg.models.factory import get_backbone_name
from attnseg.progress import report_status
from attnseg.storage.artifacts import Run
from attnseg.storage.lock import RunLockedError
from attnseg.studies.catalogue import Overrides, Study
from attnseg.training.auto_config import resolve_config_and_dataset
from attnseg.training.builders import check_config
from attnseg.training.loop import run_training
from attnseg.training.resuming import (
    describe_config_changes,
    read_resumable_metadata,
    require_same_data,
)

StudyScores = dict[str, dict[int, Scores]]  # By row name, and then by seed.

logger = logging.getLogger(__name__)


class Trial(NamedTuple):
    """The training run for one row of a study and one seed."""

    row_name: str
    config: ConfigDict
    run: Run

    @property
    def description(self) -> str:
        """Return the row's name and the seed, for messages."""
        return f"{self.row_name}, seed {self.config.seed}"


class StudyPlan(NamedTuple):
    """A study with its resolved config, its data set and its trials."""

    name: str  # The stem of the tables' file names.
    study: Study
    config: ConfigDict  # Without the overrides of any row.
    dataset: Dataset
    trials: list[Trial]

    def read_finished_scores(self) -> StudyScores:
        """Read the scores of the finished trials, and require that all used the same data.

        Returns:
            The scores by row name and seed. A row without a finished trial has an empty entry.
        """
        study_scores: StudyScores = {row.name: {} for row in self.study.rows}
        trials = [trial for trial in self.trials if trial.run.is_finished()]
        digests = [trial.run.read_metadata().train_digest for trial in trials]
        trial_scores = [read_scores(trial.run.final_scores_file) for trial in trials]
        for trial, digest, scores in zip(trials, digests, trial_scores, strict=True):
            require(
                digest == digests[0] and scores.has_same_images(trial_scores[0]),
                f"{trial.run.directory} and {trials[0].run.directory} were trained or evaluated on "
                "different data. Move one of them out of `workdir`.",
            )
            study_scores[trial.row_name][trial.config.seed] = scores
        return study_scores


def plan_study(
    name: str,
    study: Study,
    config: ConfigDict,
    seeds: Sequence[int],
    workdir: Path,
    trained_on: bool = False,
) -> StudyPlan:
    """List a study's trials, and validate each one's config and run directory before any training.

    Args:
        name: the study's key in `STUDIES`.
        study: its definition.
        config: the config to which each row applies its overrides.
        seeds: the seeds with which each row is trained.
        workdir: the parent of the run directories.
        trained_on: whether to evaluate on training images. Such runs have their own directories.

    Returns:
        The plan, with one trial for each trainable row and each seed.
    """
    config, dataset = resolve_config_and_dataset(config)
    suffix = "_trained_on" if trained_on else ""
    if trained_on:
        config = override_config(config, _get_trained_on_overrides(config, dataset))
    trials = []
    for row in study.rows:
        if not row.overrides:
            continue
        for seed in seeds:
            trial_config = override_config(config, row.overrides | {"seed": seed})
            check_config(trial_config)
            directory_name = _make_directory_name(config, trial_config, row.overrides) + suffix
            run = Run(workdir / directory_name / f"seed{seed}")
            read_resumable_metadata(run, trial_config.to_dict())  # Raises if the config changed.
            trials.append(Trial(row.name, trial_config, run))
    return StudyPlan(name + suffix, study, config, dataset, trials)


def override_config(config: ConfigDict, overrides: Overrides) -> ConfigDict:
    """Copy a config and apply overrides to the copy.

    Args:
        config: the config, which is not modified.
        overrides: values by dotted field name.

    Returns:
        The copy.
    """
    config = copy.deepcopy(config)
    config.update_from_flattened_dict(overrides)
    return config


def list_missing_trials(plans: Sequence[StudyPlan]) -> list[Trial]:
    """Check that the plans' data matches their existing runs, and list the unfinished trials.

    Args:
        plans: the plans of one or more studies.

    Returns:
        One trial for each unfinished run directory. They are sorted by seed, so that every row
        has one result before any row has two.
    """
    trials = [trial for trial in _list_distinct_trials(plans) if not trial.run.is_finished()]
    for plan in plans:
        _check_data_unchanged(plan)
    return sorted(trials, key=lambda trial: trial.config.seed)


def train_trial(trial: Trial, handle_signals: bool) -> str | None:
    """Train or resume one run, unless another process holds its lock.

    Args:
        trial: the run and its config.
        handle_signals: whether a stop signal saves a checkpoint before training exits.

    Returns:
        The error message if training failed, as it does when the loss diverges. Otherwise None.
    """
    try:
        run_training(trial.config, trial.run, handle_signals=handle_signals)
    except RunLockedError:
        report_status("Skipped: another process is training this run.")
    except AttnsegError as error:
        logger.warning("The run failed: %s", error)
        return str(error)
    return None


def _get_trained_on_overrides(config: ConfigDict, dataset: Dataset) -> Overrides:
    """Train and evaluate on trainval, as the DAFE paper does, or else on the training split."""
    train_split = config.data.train_split
    if "trainval" not in dataset.splits:
        return {"data.val_split": train_split}
    return {
        "data.train_split": "trainval_aug" if train_split.endswith("_aug") else "trainval",
        "data.val_split": "trainval",
    }


def _make_directory_name(
    study_config: ConfigDict, trial_config: ConfigDict, row_overrides: Overrides
) -> str:
    """Join the data set, the head, the backbone, and the other fields that the row changes."""
    model = trial_config.model
    changed_fields = [
        f"{name.rpartition('.')[2]}-{value}"
        for name, value in sorted(row_overrides.items())
        if name != "model.head" and value != attrgetter(name)(study_config)
    ]
    backbone_name = get_backbone_name(model.head, model.backbone)
    return "_".join([trial_config.data.name, model.head, backbone_name, *changed_fields])


def _list_distinct_trials(plans: Sequence[StudyPlan]) -> list[Trial]:
    trials_by_directory: dict[Path, Trial] = {}
    for plan in plans:
        for trial in plan.trials:
            first_trial = trials_by_directory.setdefault(trial.run.directory, trial)
            changes = describe_config_changes(first_trial.config.to_dict(), trial.config.to_dict())
            require(
                not changes,
                f"{plan.name} and an earlier study need different runs in {trial.run.directory}: "
                f"{'; '.join(changes)}. Give each its own `workdir`, or both the same config.",
            )
    return list(trials_by_directory.values())


def _check_data_unchanged(plan: StudyPlan) -> None:
    """Require that new runs would use the same training and validation data as existing ones."""
    data_config = plan.config.data
    train_digest = open_split(plan.dataset, data_config.root, data_config.train_split).digest
    val_split = open_split(plan.dataset, data_config.root, data_config.val_split)
    require(
        len(val_split) > 1,
        f"The {val_split.name} split has one image; confidence intervals need at least two. Add "
        "images, or change `data.val_split`.",
    )
    for trial in plan.trials:
        run = trial.run
        if run.has_results():
            require_same_data(run, run.read_metadata(), train_digest)
        if run.is_finished() and not plan.config.eval.crop:  # Cropping changes the pixel counts.
            class_pixels = read_scores(run.final_scores_file).confusion.sum(1).tolist()
            require(
                class_pixels == val_split.class_pixels,
                f"{run.directory} was evaluated on different {val_split.name} data. Choose another "
                f"`workdir`, or delete every {run.final_scores_file.name} in this one to evaluate "
                "the runs again.",
            )
