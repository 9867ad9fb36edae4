"""Determines the split that the user chose for each image, and reports images without labels."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from attnseg.data.folder import naming
from attnseg.data.folder.pairing import (
    ImageIndex,
    find_common_directory,
    get_directory_names,
    pair_files,
)
from attnseg.data.folder.split_lists import read_split_lists
from attnseg.data.folder.types import DataDirectory, SampleListing, format_setting
from attnseg.data.types import Annotation, Sample

_MAX_INSPECTED_DIRECTORIES = 8  # Limits the search for a mask directory with an unknown name.


def assign_splits(directory: DataDirectory, listing: SampleListing) -> dict[str, list[Sample]]:
    """Group samples by the splits that the user defined, and apply `data.unpaired`.

    Split lists take precedence over the names of directories and annotation files, which take
    precedence over the images' file names.

    Args:
        directory: the data set's files, settings and diagnostics.
        listing: its images and samples.

    Returns:
        The samples of each non-empty split. The key "" has the samples without a split.
    """
    samples = {sample.image: sample for sample in listing.samples}
    path_splits = _infer_path_splits(directory, listing)
    listed_images: dict[str, list[Path]] = {}
    with directory.diagnostics.collect_errors(directory.root):
        image_index = ImageIndex(listing.images, directory.settings.splits_by_name)
        listed_images = read_split_lists(directory, image_index)
    images_by_split = _merge_splits(path_splits, listed_images, directory)
    if "train" not in listed_images:
        unassigned_images = [image for image in images_by_split.get("", ()) if image in samples]
        _report_ambiguous_directories(unassigned_images, path_splits, samples, directory)
    samples |= _apply_unpaired_policy(images_by_split, samples, listing, directory)
    splits = {
        split: [samples[image] for image in images if image in samples]
        for split, images in images_by_split.items()
    }
    return {split: split_samples for split, split_samples in splits.items() if split_samples}


def _infer_path_splits(directory: DataDirectory, listing: SampleListing) -> dict[Path, str]:
    """Return the split of each image from its annotation file, directories or name, or ""."""
    splits_by_name = directory.settings.splits_by_name
    masks = {sample.image: sample.mask for sample in listing.samples}
    common_directory = find_common_directory([*listing.images, *masks.values()])

    def get_split(path: Path) -> str:
        return naming.get_path_split(get_directory_names(path, common_directory), splits_by_name)

    splits = {
        image: listing.declared_splits.get(image)
        or get_split(image)
        or get_split(masks.get(image, image))
        or splits_by_name.get(".", "")
        for image in listing.images
    }
    stem_splits = {
        image: naming.get_name_split(image.stem.partition(".rf.")[0]) for image in splits
    }
    if not all(stem_splits.values()):
        stem_splits = {image: _get_explicit_stem_split(image.stem) for image in splits}
    if len(set(stem_splits.values())) < 2 or not set(splits.values()) <= {"", "train"}:
        return splits
    held_out_count = sum(split in ("val", "test") for split in stem_splits.values())
    if held_out_count < 2 and not all(stem_splits.values()):
        return splits
    directory.diagnostics.notes.append("The splits are taken from the images' file names.")
    return {image: stem_splits[image] or "train" for image in splits}


def _get_explicit_stem_split(stem: str) -> str:
    """Return the split of a stem such as `test_01` or `tile_7_val`, but not of `test_tube_3`."""
    words = naming.tokenize_name(stem.partition(".rf.")[0])
    split_words = [word for word in (words[:1] + words[-1:]) if naming.get_name_split(word)]
    if not split_words or not re.search(r"\d", stem):
        return ""
    is_explicit = naming.is_split_name(stem) or split_words[0] == words[-1]
    return naming.get_name_split(split_words[0]) if is_explicit else ""


def _merge_splits(
    path_splits: Mapping[Path, str],
    listed_images: Mapping[str, list[Path]],
    directory: DataDirectory,
) -> dict[str, list[Path]]:
    """Combine the split lists with the paths' splits. No held-out image stays in train."""
    splits = {split: list(dict.fromkeys(images)) for split, images in listed_images.items()}
    held_out_images = {image for split in ("val", "test") for image in splits.get(split, ())}
    # If every image is below val/ or test/, the lists subdivide that directory.
    if {"", "train"} & set(path_splits.values()):
        held_out_images |= {
            image
            for image, split in path_splits.items()
            if split not in ("", "train", *listed_images)
        }
    if overlap := held_out_images.intersection(splits.get("train", ())):
        splits["train"] = [image for image in splits["train"] if image not in held_out_images]
        directory.diagnostics.notes.append(
            f"{len(overlap):,} images, such as {min(overlap)}, are listed for train, but are "
            "in another split. They are not trained on."
        )
    assigned_images = {image for images in splits.values() for image in images}
    for image, split in path_splits.items():
        if image in assigned_images:
            continue
        if "train" in listed_images and split in ("", *listed_images):
            directory.diagnostics.add_skipped(image, "it is in no split list")
        else:
            splits.setdefault(split, []).append(image)
    return splits


def _report_ambiguous_directories(
    unassigned_images: Sequence[Path],
    path_splits: Mapping[Path, str],
    samples: Mapping[Path, Sample],
    directory: DataDirectory,
) -> None:
    """Report images without a split that the user may have meant to exclude from training.

    That is the case if a training split exists elsewhere, or if their directory or annotation file
    has a name such as `external`.
    """
    mask_paths = [sample.mask for sample in samples.values()]
    common_directory = find_common_directory([*path_splits, *mask_paths])
    has_train_split = any(path_splits[image] == "train" for image in samples)
    assigned_names = {
        name
        for image, split in path_splits.items()
        if split
        for name in get_directory_names(image, common_directory)
    }
    example_images: dict[str, Path] = {}
    for image in unassigned_images:
        sample = samples[image]
        names = list(get_directory_names(image, common_directory))
        if sample.annotation and sample.mask.suffix.lower() in (".json", ".xml"):
            names.append(sample.mask.stem)
        names = [name for name in names if name != image.stem]
        ambiguous_names = list(filter(naming.is_ambiguous_split_name, names))
        if has_train_split or ambiguous_names:
            distinctive_names = [name for name in names if name not in assigned_names]
            example_images.setdefault((ambiguous_names or distinctive_names or ["."])[0], image)
    for name, image in example_images.items():
        setting = format_setting("data.splits", f"{name}=test")
        directory.diagnostics.add_error(
            image,
            f"The split of {name!r}, which has images such as {image}, is ambiguous. Set "
            f"{setting}, or use val or train instead of test.",
        )


def _apply_unpaired_policy(
    images_by_split: Mapping[str, list[Path]],
    samples: Mapping[Path, Sample],
    listing: SampleListing,
    directory: DataDirectory,
) -> dict[Path, Sample]:
    """Apply `data.unpaired`, and return the all-background samples that it adds."""
    diagnostics = directory.diagnostics
    policy = directory.settings.unpaired
    failed_files = {error.path for error in diagnostics.errors}
    unpaired_images = []
    for split, images in images_by_split.items():
        is_unlabelled_test = split == "test" and not any(image in samples for image in images)
        for image in images:
            if is_unlabelled_test:
                diagnostics.add_skipped(image, "the test split has no labels")
            elif image not in samples and image not in failed_files:
                unpaired_images.append(image)
    if policy == "skip":
        for image in unpaired_images:
            diagnostics.add_skipped(image, "it has no labels")
    elif policy == "error" and not listing.has_annotation_errors:
        _report_unpaired_images(
            unpaired_images, list(samples), bool(listing.unpaired_labels), directory
        )
    for path, description in listing.unpaired_labels:
        if policy == "skip":
            diagnostics.add_skipped(path, "it has labels for a missing image")
        else:
            diagnostics.add_error(
                path, f"{description} has no image. Add its image, or set `data.unpaired=skip`."
            )
    if policy != "background":
        return {}
    return {image: Sample("", image, image, Annotation(None, [])) for image in unpaired_images}


def _report_unpaired_images(
    images: Sequence[Path],
    labelled_images: Sequence[Path],
    has_unpaired_labels: bool,
    directory: DataDirectory,
) -> None:
    """Report each image, or its directory once if that appears to contain masks."""
    images_by_directory = defaultdict(list)
    for image in images:
        images_by_directory[image.parent].append(image)
    labelled_directories = {image.parent for image in labelled_images}
    hint = "" if has_unpaired_labels else " If it has no objects, set `data.unpaired=background`."
    for index, (parent, paths) in enumerate(images_by_directory.items()):
        may_be_masks = parent not in labelled_directories and index < _MAX_INSPECTED_DIRECTORIES
        if may_be_masks and 2 * len(pair_files(labelled_images, paths).pairs) > max(len(paths), 2):
            directory.diagnostics.add_error(
                parent,
                f"The files in {parent} have no masks, and are named like the images. If they are "
                f"the labels, set {format_setting('data.masks', parent.name)}. If not, set "
                "`data.unpaired=skip`.",
            )
            continue
        for image in paths:
            directory.diagnostics.add_error(
                image,
                f"{image} has no mask. Add its mask, or skip such images with "
                f"`data.unpaired=skip`.{hint}",
            )
