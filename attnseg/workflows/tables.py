"""Trains the missing runs of one or more studies, and writes their tables."""

import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

from ml_collections import ConfigDict

from attnseg.config_loader import load_config
from attnseg.errors import require_choice
from attnseg.filesystem import expand_path
from attnseg.progress import report_phase, report_status, show_progress
from attnseg.storage.outputs import check_output
from attnseg.studies.catalogue import STUDIES, Study
from attnseg.training.config_checks import (
    check_frozen_encoder,
    explain_ignored_field,
    is_head_option,
    report_ignored_field,
)

if TYPE_CHECKING:
    from attnseg.studies.runner import StudyPlan

DEFAULT_WORKDIR = "runs/tables"

logger = logging.getLogger(__name__)


class StudyResults(NamedTuple):
    """The outcome of `run_studies`."""

    markdown: str  # The tables of all studies.
    failures: list[str]  # The row, seed and error message of each run that failed.


def run_studies(
    study_names: Sequence[str],
    workdir: str | PathLike[str] = DEFAULT_WORKDIR,
    *,
    config_source: str | PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    train_missing: bool = True,
    trained_on: bool = False,
    handle_signals: bool = False,
    progress: bool = True,
) -> StudyResults:
    """Train the runs that the studies lack, and write the tables as Markdown, CSV and LaTeX.

    The tables are rewritten after each run. A run that fails does not stop the others.

    Args:
        study_names: keys of `STUDIES`.
        workdir: the directory for the runs and the tables.
        config_source: a recipe's name or a config file, which replaces each study's recipe.
        overrides: config values by dotted field name. A row's own fields take precedence.
        seeds: the seeds with which each row is trained. The default is the config's `seed`.
        train_missing: if False, only tabulate the runs that have finished.
        trained_on: whether to evaluate on training images, as the DAFE paper does.
        handle_signals: whether a stop signal saves a checkpoint before training exits.
        progress: whether to show status lines and progress bars on standard error.

    Returns:
        The tables, and the runs that failed.
    """
    directory = expand_path(workdir)
    overrides = overrides or {}
    for name in study_names:
        require_choice("study", name, STUDIES)
    configs = {
        name: _load_study_config(STUDIES[name], config_source, overrides) for name in study_names
    }
    for name in configs:
        _warn_of_shadowed_overrides(name, list(overrides))

    with show_progress(progress):
        with report_phase("Importing JAX"):
            from attnseg.studies.runner import list_missing_trials, plan_study, train_trial
            from attnseg.studies.tables import list_output_files, profile_rows, write_tables

        plans = [
            plan_study(name, STUDIES[name], config, seeds or [config.seed], directory, trained_on)
            for name, config in configs.items()
        ]
        replaced_fields = {"seed": "`seeds`"} if seeds else {}
        replaced_fields |= {"data.val_split": "`trained_on`"} if trained_on else {}
        _check_overrides(list(overrides), replaced_fields, configs, plans)
        for plan in plans:
            for path in list_output_files(plan, directory):
                check_output(path, "`workdir`", path.suffix.removeprefix("."))
        trials = list_missing_trials(plans) if train_missing else []
        profiles = {plan.name: profile_rows(plan) for plan in plans}

        def write_all_tables() -> str:
            with report_phase("Writing the tables"):
                return "\n".join(
                    write_tables(plan, profiles[plan.name], directory) for plan in plans
                )

        failures = []
        for number, trial in enumerate(trials, 1):
            report_status(f"\nRun {number} of {len(trials)}: {trial.description}")
            if error_message := train_trial(trial, handle_signals):
                failures.append(f"{trial.description}: {error_message}")
            write_all_tables()
        markdown = write_all_tables()
        report_status(f"The tables are in {directory}, as Markdown, CSV and LaTeX.")
    return StudyResults(markdown, failures)


def _load_study_config(
    study: Study, config_source: str | PathLike[str] | None, overrides: Mapping[str, Any]
) -> ConfigDict:
    if config_source:
        return load_config(config_source, overrides)
    return load_config(study.recipe, {**study.recipe_overrides, **overrides})


def _warn_of_shadowed_overrides(study_name: str, fields: Sequence[str]) -> None:
    for field in fields:
        row_names = [row.name for row in STUDIES[study_name].rows if field in (row.overrides or ())]
        if row_names:
            logger.warning(
                "In %s, these rows keep their own %s: %s", study_name, field, "; ".join(row_names)
            )


def _check_overrides(
    fields: Sequence[str],
    replaced_fields: Mapping[str, str],
    configs: Mapping[str, ConfigDict],
    plans: Sequence["StudyPlan"],
) -> None:
    """Require that each overridden field has an effect on at least one row of the studies.

    It is only a warning when resuming, and for a head option, so that studies can share overrides.
    `replaced_fields` maps each field that an argument replaces to the name of that argument.
    """
    from attnseg.studies.runner import override_config  # This imports JAX.

    is_resuming = any(trial.run.has_results() for plan in plans for trial in plan.trials)
    row_configs = [
        (row.overrides, override_config(config, row.overrides))
        for name, config in configs.items()
        for row in STUDIES[name].rows
        if row.overrides
    ]
    for field in fields:
        reasons = [
            "the row sets it" if field in row_overrides else explain_ignored_field(config, field)
            for row_overrides, config in row_configs
        ]
        is_error = not (is_resuming or is_head_option(field))
        if field in replaced_fields:
            report_ignored_field(field, f"{replaced_fields[field]} replaces it", is_error)
        elif all(reasons):
            reason = f"it applies to no row (in the first, {reasons[0]})"
            report_ignored_field(field, reason, is_error)
    for _, config in row_configs:
        check_frozen_encoder(config, fields, is_resuming)
