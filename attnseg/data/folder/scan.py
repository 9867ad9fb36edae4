"""Scans a user's data set once, to determine what training needs and to report every problem."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from attnseg.data.downloads import extract_archive
from attnseg.data.files import IMAGE_SUFFIXES, normalize_name, require_root_directory, walk_files
from attnseg.data.folder import holdout
from attnseg.data.folder.class_lists import read_class_setting
from attnseg.data.folder.label_checks import check_labels
from attnseg.data.folder.mask_encoding import MaskFile
from attnseg.data.folder.pairing import find_common_directory
from attnseg.data.folder.splits import assign_splits
from attnseg.data.folder.statistics import ImageStatistics, collect_statistics
from attnseg.data.folder.types import (
    SPLITS,
    ClassList,
    DataDirectory,
    DatasetScan,
    DataSettings,
    Diagnostics,
    ResumedRun,
    TrainedModel,
)
from attnseg.data.formats import read_listing
from attnseg.data.formats.unsupported import UnsupportedFormat
from attnseg.data.types import Sample
from attnseg.errors import AttnsegError, require
from attnseg.filesystem import expand_path
from attnseg.image_format import check_image_compatible, infer_image_format
from attnseg.progress import report_phase

_StatisticsByPath = Mapping[Path, ImageStatistics]  # Contains only the readable images.


def scan_dataset(
    root: str,
    settings: DataSettings,
    model: TrainedModel | None = None,
    resumed: ResumedRun | None = None,
) -> DatasetScan:
    """Read every image and label of a data set, and infer its format, classes and splits.

    Args:
        root: the value of `data.root`: a directory or an archive.
        settings: the other fields of the config's `data` section.
        model: if set, the labels are mapped to this model's classes, for evaluation.
        resumed: if set, the generated split and the image format of this run are kept.

    Returns:
        The scan. Errors in the data are collected in its `diagnostics`, and are not raised.
    """
    scan = DatasetScan(expand_path(root))
    diagnostics = scan.diagnostics
    files: list[Path] = []
    with diagnostics.collect_errors(scan.root):
        path = require_root_directory(scan.root if root else None, "your data")
        path = extract_archive(path) if path.is_file() else path
        with report_phase(f"Listing the files in {scan.root}"):
            files = walk_files(path, diagnostics.add_skipped)
        directory = DataDirectory(path, files, settings, diagnostics)
        directory = _reset_inherited_settings(directory, model) if model else directory
        _scan_directory(scan, directory, model, resumed)
    _report_unused_files(scan, files)
    return scan


def _reset_inherited_settings(directory: DataDirectory, model: TrainedModel) -> DataDirectory:
    """Reset the run's `data.classes` and `data.unpaired`, which describe only its training data."""
    settings = directory.settings
    if settings.classes and "classes" not in model.overridden_fields:
        class_list = ClassList([])
        with suppress(AttnsegError):  # The class list file may no longer exist.
            class_list = read_class_setting(settings.classes, directory.root)
        if not (model.is_training_root and class_list.entries):
            settings = dataclasses.replace(settings, classes="")
            directory = dataclasses.replace(directory, model_classes=class_list)
    is_inherited = not model.is_training_root and "unpaired" not in model.overridden_fields
    if settings.unpaired == "background" and is_inherited:
        settings = dataclasses.replace(settings, unpaired="error")
    return dataclasses.replace(directory, settings=settings)


def _scan_directory(
    scan: DatasetScan,
    directory: DataDirectory,
    model: TrainedModel | None,
    resumed: ResumedRun | None,
) -> None:
    diagnostics = directory.diagnostics
    try:
        with report_phase("Matching labels to images"):
            listing = read_listing(directory)
    except UnsupportedFormat as error:
        scan.format = error.format_name
        raise
    scan.format = listing.format
    with report_phase("Reading the splits"):
        splits = _assign_ids(assign_splits(directory, listing))
    samples = list({sample.id: sample for split in splits.values() for sample in split}.values())
    if not samples:
        require(
            diagnostics.errors,
            f"No image in {scan.root} has labels. Give each mask the same name as its image.",
        )
        return
    images, masks = _decode_samples(samples, directory)
    stored_split = resumed.generated_split if resumed else {}
    _generate_missing_splits(scan, splits, images, directory, model, stored_split)
    with report_phase("Inferring the image format and the classes"):
        scan.duplicates = _find_duplicates(scan.splits, images)
        with diagnostics.collect_errors(scan.root):
            _determine_image_format(scan, images, model, resumed)
        if masks:
            check_labels(scan, masks, listing.class_list, directory.settings, model)
        if not resumed and not diagnostics.errors:
            _reject_ineffective_settings(scan, directory, masks, model)


def _assign_ids(splits: Mapping[str, list[Sample]]) -> dict[str, list[Sample]]:
    """Set each id to the image's stem or, if that is not unique, to its relative path."""
    images = {sample.image for samples in splits.values() for sample in samples}
    common_directory = find_common_directory(images)
    stem_counts = Counter(image.stem for image in images)
    path_counts = Counter(image.with_suffix("") for image in images if stem_counts[image.stem] > 1)

    def get_id(image: Path) -> str:
        if stem_counts[image.stem] == 1:
            return image.stem
        path = image if path_counts[image.with_suffix("")] > 1 else image.with_suffix("")
        return path.relative_to(common_directory).as_posix()

    return {
        name: _sort_samples([sample._replace(id=get_id(sample.image)) for sample in samples])
        for name, samples in splits.items()
    }


def _sort_samples(samples: Sequence[Sample]) -> list[Sample]:
    return sorted(samples, key=lambda sample: sample.id)


def _decode_samples(
    samples: Sequence[Sample], directory: DataDirectory
) -> tuple[_StatisticsByPath, list[MaskFile]]:
    """Return the statistics of the readable images and masks, and report the other files."""
    images = {}
    masks = []
    statistics = collect_statistics(samples, directory.settings.threshold)
    for sample, (image, mask, errors) in zip(samples, statistics, strict=True):
        directory.diagnostics.used_files.update(sample.files)
        directory.diagnostics.errors += errors
        if image:
            images[sample.image] = image
        if mask:
            masks.append(MaskFile(sample, mask))
    _report_shapes_without_pixels(masks, directory)
    return images, masks


def _report_shapes_without_pixels(masks: Sequence[MaskFile], directory: DataDirectory) -> None:
    for sample, statistics in masks:
        # A blank per-class mask file is valid: it means that the class is absent.
        shape_names = {shape.name for shape in sample.shapes if shape.kind != "bitmap_file"}
        for name in statistics.empty_shapes:
            if name in shape_names:
                directory.report_empty_shape(sample.mask, f"{name} is blank or outside its image")
        for name in statistics.hidden_shapes:
            directory.diagnostics.add_skipped(
                sample.mask,
                f"{name} is smaller than a pixel, or covered by other shapes",
                category="a shape is hidden or smaller than a pixel",
            )


def _generate_missing_splits(
    scan: DatasetScan,
    user_splits: Mapping[str, list[Sample]],
    images: _StatisticsByPath,
    directory: DataDirectory,
    model: TrainedModel | None,
    stored_split: Mapping[str, str],
) -> None:
    """Set `scan.splits`. If train or val is missing, divide the first existing split into both."""
    splits = dict(user_splits)
    if "" in splits:
        splits["train"] = _sort_samples(splits.pop("") + splits.get("train", []))
    if not {"train", "val"} <= splits.keys():
        source = next(name for name in SPLITS if name in splits)
        # For evaluation, a data set that consists of a test split also keeps that split.
        source_samples = splits[source] if model and source == "test" else splits.pop(source)
        samples = {
            sample.image.relative_to(directory.root).as_posix(): sample
            for sample in source_samples
            if sample.image in images
        }
        statistics = {name: images[sample.image] for name, sample in samples.items()}
        val_fraction = directory.settings.val_share
        if model:
            scan.generated_split = holdout.make_evaluation_split(statistics, val_fraction, model)
        elif samples:
            scan.generated_split = holdout.make_training_split(
                statistics, val_fraction, stored_split, scan.root, scan.diagnostics
            )
        for name, split in scan.generated_split.items():
            splits.setdefault(split, []).append(samples[name])
        for sample in splits.get(holdout.UNUSED_SPLIT, ()):
            scan.diagnostics.add_skipped(
                sample.image, "it is a near-duplicate of a validation frame"
            )
    scan.splits = {name: splits[name] for name in SPLITS if name in splits}


def _find_duplicates(splits: Mapping[str, list[Sample]], images: _StatisticsByPath) -> list[str]:
    """Return a message for each image whose pixels occur in more than one split."""
    paths_by_hash: dict[str, dict[str, Path]] = defaultdict(dict)
    for split, samples in splits.items():
        for sample in samples:
            if sample.image in images:
                paths_by_hash[images[sample.image].pixel_hash].setdefault(split, sample.image)
    return [
        " has the same pixels as ".join(f"{path} ({split})" for split, path in paths.items())
        for paths in paths_by_hash.values()
        if len(paths) > 1
    ]


def _determine_image_format(
    scan: DatasetScan,
    images: _StatisticsByPath,
    model: TrainedModel | None,
    resumed: ResumedRun | None,
) -> None:
    """Set `scan.image_format`. A resumed run keeps its format if every image is compatible."""
    if metadata := model or resumed:
        image_format = metadata.image_format
        diagnostics = scan.diagnostics if model else Diagnostics()
        for path, image in images.items():
            with diagnostics.collect_errors(path):
                intensity = image.get_intensity(image_format.channel_count)
                check_image_compatible(path, intensity, image_format)
        if model or not diagnostics.errors:
            scan.image_format = image_format
            return
    if images:
        channel_count = max(image.intensities[0].channel_count for image in images.values())
        intensities = {path: image.get_intensity(channel_count) for path, image in images.items()}
        scan.image_format = infer_image_format(intensities)


def _reject_ineffective_settings(
    scan: DatasetScan,
    directory: DataDirectory,
    masks: Sequence[MaskFile],
    model: TrainedModel | None,
) -> None:
    """Raise `AttnsegError` if the user set a field that does not apply to this data set."""
    shape_kinds = {shape.kind for mask in masks for shape in mask.sample.shapes}
    unmatched_names = _find_unmatched_split_names(directory)
    rules = (
        ("val_share", not scan.generated_split, "the data set has a validation split"),
        ("threshold", shape_kinds - {"bitmap_file"}, "the labels are shapes, not mask files"),
        ("splits", unmatched_names, f"no directory, file or value is named {unmatched_names}"),
        ("empty_shapes", not shape_kinds, "the labels are mask files, not shapes"),
    )
    for field, is_ineffective, reason in rules:
        is_default = getattr(directory.settings, field) == getattr(DataSettings, field)
        is_inherited = model and field not in model.overridden_fields
        require(
            not is_ineffective or is_default or is_inherited,
            f"`data.{field}` has no effect: {reason}. Remove it.",
        )


def _find_unmatched_split_names(directory: DataDirectory) -> list[str]:
    """Return the names in `data.splits` that occur in no path, split table or annotation file."""
    unmatched_names = directory.settings.splits_by_name.keys() - {"."}
    for path in directory.files:
        if not unmatched_names:
            break
        relative_path = path.relative_to(directory.root)
        path_names = (*relative_path.parts, path.stem, relative_path.as_posix())
        unmatched_names -= set(map(normalize_name, path_names))
        if path.suffix.lower() not in IMAGE_SUFFIXES and path in directory.diagnostics.used_files:
            content = normalize_name(path.read_text(errors="replace"))
            unmatched_names = {name for name in unmatched_names if name not in content}
    return sorted(unmatched_names)


def _report_unused_files(scan: DatasetScan, files: Sequence[Path]) -> None:
    """Add to `diagnostics.skipped` every file that was neither used nor already reported."""
    diagnostics = scan.diagnostics
    reported_paths = {item.path for item in (*diagnostics.errors, *diagnostics.skipped)}
    for path in files:
        if path in diagnostics.used_files or path in reported_paths:
            continue
        if diagnostics.errors and not scan.splits:
            diagnostics.add_skipped(path, "the errors prevent reading it")
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            diagnostics.add_skipped(path, "it is neither a labelled image nor the mask of one")
        else:
            diagnostics.add_skipped(
                path, "it is not an image, annotation file, class list or split list"
            )
