"""Builds a study's tables from its finished runs, and writes them in each format."""

import statistics
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from attnseg.evaluation.bootstrap import CONFIDENCE_LEVEL, compute_percentile_interval
from attnseg.evaluation.scores import (
    TRAINED_ON_WARNING,
    Scores,
    compare_scores,
    compute_seed_margin,
)
from attnseg.filesystem import write_output
from attnseg.inference.options import InferenceOptions
from attnseg.inference.profiling import Profile, profile_model
from attnseg.models.factory import build_model
from attnseg.progress import report_phase
from attnseg.studies.catalogue import QuotedClassIou, Row
from attnseg.studies.runner import StudyPlan, StudyScores
from attnseg.studies.table_formats import (
    Cell,
    Column,
    Table,
    format_csv,
    format_latex,
    format_markdown,
)
from attnseg.training.model_config import get_model_arguments

RowCells = dict[str, Cell]  # By column title.

_LOCK_NAME = "tables.lock"
# The column titles are part of the CSV format, and storage/outputs.py recognizes tables by them.
_INTERVAL_TITLE = f"{CONFIDENCE_LEVEL:.0%} interval"
_DIFFERENCE_INTERVAL_TITLE = "Its interval"
_NUMBER_FORMATS = {
    "Width": "d",
    "Seeds": "d",
    "Seed": "d",
    "Difference": "+.1f",
    _DIFFERENCE_INTERVAL_TITLE: "+.1f",
    "Quoted": "",
    "G": ".2f",
    "G, all": ".2f",
    "M": ".2f",
    "GiB": ".2f",
}


def list_output_files(plan: StudyPlan, directory: Path) -> list[Path]:
    """List the files that `write_tables` creates or replaces.

    Args:
        plan: the study's plan.
        directory: the output directory.

    Returns:
        The paths of the tables and of the lock file.
    """
    suffixes = [".md", ".tex", ".csv", "_runs.csv"]
    if plan.study.has_costs:
        suffixes.append("_costs.csv")
    if plan.study.quoted_class_iou:
        suffixes.append("_classes.csv")
    return [directory / _LOCK_NAME, *(directory / f"{plan.name}{suffix}" for suffix in suffixes)]


def profile_rows(plan: StudyPlan) -> dict[str, Profile]:
    """Measure the inference cost of each row's model on one image of size `augment.crop`.

    Args:
        plan: the study's plan.

    Returns:
        The profiles by row name. The result is empty if the study has no table of costs.
    """
    if not plan.study.has_costs:
        return {}
    class_count = len(plan.dataset.label_schema.classes)
    configs = {trial.row_name: trial.config for trial in plan.trials}
    profiles = {}
    for row_name, config in configs.items():
        model = build_model(**get_model_arguments(config, class_count, plan.dataset.image_format))
        with report_phase(f"Compiling and timing {row_name}"):
            profiles[row_name] = profile_model(model, config.augment.crop)
    return profiles


def write_tables(plan: StudyPlan, profiles: Mapping[str, Profile], directory: Path) -> str:
    """Write a study's tables as Markdown, LaTeX and CSV.

    Args:
        plan: the study's plan.
        profiles: the result of `profile_rows`.
        directory: the output directory.

    Returns:
        The contents of the Markdown file.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # Read and write under one lock, so that no process overwrites the tables with stale scores.
        # File systems that do not support locks raise OSError.
        with suppress(OSError):
            stack.enter_context(FileLock(directory / _LOCK_NAME))
        study_scores = plan.read_finished_scores()
        tables = {"": _build_summary_table(plan, study_scores)}  # Keyed by file name suffix.
        if profiles:
            tables["_costs"] = _build_costs_table(plan, profiles)
        if quoted_class_iou := plan.study.quoted_class_iou:
            tables["_classes"] = _build_classes_table(plan, study_scores, quoted_class_iou)
        contents = {
            ".md": "\n".join(map(format_markdown, tables.values())),
            ".tex": "\n".join(map(format_latex, tables.values())),
            **{f"{suffix}.csv": format_csv(table) for suffix, table in tables.items()},
            "_runs.csv": format_csv(_build_runs_table(plan, study_scores)),
        }
        for suffix, text in contents.items():
            write_output(directory / f"{plan.name}{suffix}", text)
    return contents[".md"]


def _build_summary_table(plan: StudyPlan, study_scores: StudyScores) -> Table:
    """Tabulate each row's mean mIoU and its difference from its baseline."""
    seed_margin = _estimate_seed_margin(study_scores)
    miou_title = _add_trained_on_warning("mIoU", study_scores)
    rows = []
    for row in plan.study.rows:
        cells = _make_description_cells(row, plan, study_scores)
        if row.overrides:
            cells |= _aggregate_seeds(list(study_scores[row.name].values()), miou_title)
        baseline = row.baseline or plan.study.baseline
        rows.append(cells | _compare_rows(row.name, baseline, study_scores, seed_margin or 0.0))

    variance_sources = (
        "only the sampling of images, NOT the variance between seeds, which needs two or more seeds"
        if seed_margin is None
        else "the sampling of images and the variance between seeds, pooled over the rows"
    )
    # storage/outputs.py recognizes this table by the phrase "a bootstrap interval over images."
    caption = (
        f"{_describe_protocol(plan, study_scores)} mIoU is the mean over seeds, with their "
        "standard deviation (SD) and a bootstrap interval over images. Differences are paired by "
        f"image and by seed, and their intervals reflect {variance_sources}."
        f"{_format_citation(plan)}"
    )
    column_order = [
        *("Network", "Width", "Seeds", miou_title, "SD", _INTERVAL_TITLE),
        *("Against", "Difference", _DIFFERENCE_INTERVAL_TITLE, "Verdict", "Quoted", "Note"),
    ]
    return _make_table(plan.study.title, caption, rows, column_order)


def _build_runs_table(plan: StudyPlan, study_scores: StudyScores) -> Table:
    """Tabulate the mIoU and the per-class IoU of each run."""
    miou_title = _add_trained_on_warning("mIoU", study_scores)
    rows: list[RowCells] = [
        {
            "Network": row_name,
            "Seed": seed,
            miou_title: scores.miou,
            _INTERVAL_TITLE: scores.miou_interval,
            **{f"IoU of {class_name}": iou for class_name, iou in scores.iou.items()},
        }
        for row_name, scores_by_seed in study_scores.items()
        for seed, scores in scores_by_seed.items()
    ]
    return _make_table("Runs", _describe_protocol(plan, study_scores), rows)


def _build_classes_table(
    plan: StudyPlan, study_scores: StudyScores, quoted: QuotedClassIou
) -> Table:
    """Tabulate the per-class IoU, beside the paper's if the data set has the paper's classes."""
    class_names = plan.dataset.label_schema.classes.keys()
    has_quoted_classes = quoted.iou.keys() <= class_names

    def make_cells(class_name: str) -> RowCells:
        cells: RowCells = {"Class": class_name}
        is_quoted = has_quoted_classes and class_name in quoted.iou
        for row_name, scores_by_seed in study_scores.items():
            seed_ious = [scores.iou[class_name] for scores in scores_by_seed.values()]
            ious = [iou for iou in seed_ious if iou is not None]
            mean_title = _add_trained_on_warning(row_name, study_scores)
            cells[mean_title] = statistics.mean(ious) if ious else None
            cells[f"{row_name}, SD"] = statistics.stdev(ious) if len(ious) > 1 else None
            cells[f"{row_name}, quoted"] = (
                quoted.iou[class_name][quoted.row_names.index(row_name)] if is_quoted else None
            )
        return cells

    caption = f"{_describe_protocol(plan, study_scores)} IoU is the mean over seeds."
    if has_quoted_classes:
        caption += _format_citation(plan)
    return _make_table("IoU by class", caption, [make_cells(name) for name in class_names])


def _build_costs_table(plan: StudyPlan, profiles: Mapping[str, Profile]) -> Table:
    """Tabulate each row's MACs, parameters, memory and latency, beside the paper's."""

    def make_cells(row: Row) -> RowCells:
        profile = profiles[row.name]
        quoted_gmacs, quoted_params_m, quoted_memory_gb = row.quoted_costs or (None, None, None)
        return {
            "Network": row.name,
            "G": profile.conv_gmacs,
            "G, quoted": quoted_gmacs,
            "G, all": profile.gmacs,
            "M": profile.table4_params_m,
            "M, quoted": quoted_params_m,
            "GiB": profile.memory_gib,
            "GB, quoted": quoted_memory_gb,
            "ms": profile.latency_ms,
        }

    baseline_profile = profiles[plan.study.baseline]
    height, width = baseline_profile.size
    caption = (
        f"Inference on one {height}x{width} image with {plan.config.model.backbone}, in "
        f"{baseline_profile.dtype} on {baseline_profile.device}. G: GMACs (10^9 "
        "multiply-accumulate operations) in convolutions. G, all: GMACs including attention. M: "
        "millions of parameters, including a ResNet's unused ImageNet classifier. GiB: peak memory "
        "of the compiled program; the paper does not define its memory figure. ms: latency."
        f"{_format_citation(plan)}"
    )
    return _make_table("Costs", caption, [make_cells(row) for row in plan.study.rows])


def _make_table(
    title: str, caption: str, rows: list[RowCells], column_order: Iterable[str] = ()
) -> Table:
    """Convert rows to columns, and drop the columns in which every cell is empty."""
    column_titles = dict.fromkeys([*column_order, *(name for row in rows for name in row)])
    columns = [
        Column(name, [row.get(name) for row in rows], _NUMBER_FORMATS.get(name, ".1f"))
        for name in column_titles
        if any(row.get(name) is not None for row in rows)
    ]
    return Table(title, caption, columns)


def _make_description_cells(row: Row, plan: StudyPlan, study_scores: StudyScores) -> RowCells:
    configs = [trial.config for trial in plan.trials if trial.row_name == row.name]
    notes = [row.note] if row.note else []
    notes += [
        f"missing seed {config.seed}"
        for config in configs
        if config.seed not in study_scores[row.name]
    ]
    head_options = configs[0].model.get(configs[0].model.head, {}) if configs else {}
    return {
        "Network": row.name,
        "Width": head_options.get("width"),
        "Quoted": row.quoted_miou,
        "Note": "; ".join(notes) or None,
    }


def _aggregate_seeds(seed_scores: list[Scores], miou_title: str) -> RowCells:
    cells: RowCells = {"Seeds": len(seed_scores)}
    if seed_scores:
        cells[miou_title] = statistics.mean(scores.miou for scores in seed_scores)
        mean_samples = np.mean([scores.miou_samples for scores in seed_scores], axis=0)
        cells[_INTERVAL_TITLE] = compute_percentile_interval(mean_samples)
    if len(seed_scores) > 1:
        cells["SD"] = statistics.stdev(scores.miou for scores in seed_scores)
    return cells


def _compare_rows(
    row_name: str, baseline_name: str, study_scores: StudyScores, seed_margin: float
) -> RowCells:
    """Compare two rows on the seeds that both have finished."""
    baseline_scores = study_scores[baseline_name]
    pairs = [
        (scores, baseline_scores[seed])
        for seed, scores in study_scores[row_name].items()
        if seed in baseline_scores
    ]
    if row_name == baseline_name or not pairs:
        return {}
    comparison = compare_scores(pairs, seed_margin)
    return {
        "Against": baseline_name,
        "Difference": comparison.difference,
        _DIFFERENCE_INTERVAL_TITLE: comparison.interval,
        "Verdict": comparison.verdict,
    }


def _estimate_seed_margin(study_scores: StudyScores) -> float | None:
    """Estimate the margin of error due to seeds, or return None unless two rows share two seeds.

    The estimate needs a rows-by-seeds matrix of mIoU with no missing values. Each row gives one
    candidate: its finished seeds, and all rows that have finished them. The candidate with the
    most degrees of freedom is used.
    """
    rows = study_scores.values()
    miou_matrices = [
        np.array([[row[seed].miou for seed in seeds] for row in rows if row.keys() >= seeds.keys()])
        for seeds in rows
    ]
    miou = max(miou_matrices, key=lambda matrix: (len(matrix) - 1) * (matrix.shape[1] - 1))
    return compute_seed_margin(miou) if min(miou.shape) > 1 else None


def _list_scores(study_scores: StudyScores) -> list[Scores]:
    return [scores for row_scores in study_scores.values() for scores in row_scores.values()]


def _add_trained_on_warning(title: str, study_scores: StudyScores) -> str:
    """Append a warning to a column's title if any run was evaluated on training images."""
    is_trained_on = any(scores.trained_on_count for scores in _list_scores(study_scores))
    return f"{title} ({TRAINED_ON_WARNING})" if is_trained_on else title


def _describe_protocol(plan: StudyPlan, study_scores: StudyScores) -> str:
    config = plan.config
    model = config.model
    initialization = "pretrained" if model.pretrained else "randomly initialized"
    initial_weights = f"a {initialization} {model.backbone} backbone"
    if model.start_from:
        initial_weights = f"the run {Path(model.start_from).name}"
    if model.frozen != "nothing":
        initial_weights += f", with its {model.frozen.replace('_', ' ')} frozen,"
    inference_options = InferenceOptions.from_config(config.eval).describe()
    planned_protocol = f"{config.data.name} {config.data.val_split}; {inference_options}"
    protocols = sorted({scores.protocol for scores in _list_scores(study_scores)})
    crop_height, crop_width = config.augment.crop
    return (
        f"Trained from {initial_weights} on {config.data.name} {config.data.train_split}, for "
        f"{config.train.steps:,} steps with batch size {config.train.batch_size} and "
        f"{crop_height}x{crop_width} crops. "
        f"Evaluated on {' or '.join(protocols) or planned_protocol}."
    )


def _format_citation(plan: StudyPlan) -> str:
    """Return a sentence, with a leading space, that names the source of any quoted figures."""
    citation = plan.study.citation
    return f" Quoted figures are from {citation}." if citation else ""
