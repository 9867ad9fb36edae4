"""Lists the samples of a dataset whose labels are mask files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from attnseg.data.files import IMAGE_SUFFIXES, select_files
from attnseg.data.folder import naming
from attnseg.data.folder.class_lists import find_class_list
from attnseg.data.folder.pairing import Pairing, find_common_directory, pair_files
from attnseg.data.folder.types import (
    ClassList,
    DataDirectory,
    FileError,
    SampleListing,
    format_setting,
)
from attnseg.data.formats.mask_layouts import GENERIC_LAYOUT, assign_roles, reject_instance_masks
from attnseg.data.formats.shapes import assign_mask_values
from attnseg.data.mask_io import read_mask_runs
from attnseg.data.types import Annotation, Sample, Shape
from attnseg.progress import track_progress

_MAX_ALTERNATIVE_DIRECTORIES = 16  # The maximum that `_reject_alternative_masks` is run on.
# Directories whose names differ only in a number are classes if the other word is one of these.
_CLASS_PREFIXES = {("class",), ("category",), ("cls",), ("c",)}


class Selection(NamedTuple):
    """The raster files of a dataset, divided into images and masks."""

    format: str  # The name of the layout.
    images: list[Path]
    masks: list[Path]
    is_inferred: bool  # False if a named layout or `data.masks` identifies the masks.


def select_images_and_masks(directory: DataDirectory) -> Selection:
    """Divide the raster files into images and masks.

    `data.images` and `data.masks` override what the layout and the file names imply.

    Args:
        directory: the data root's files, the `data.*` settings, and the diagnostics to add to.

    Returns:
        The sorted images and masks.
    """
    settings = directory.settings
    rasters = [path for path in directory.files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not settings.masks:
        reject_instance_masks(rasters, directory.files)
    format_name, roles = assign_roles(rasters, directory.files)
    images = {path for path, role in roles.items() if role == "image"}
    masks = {path for path, role in roles.items() if role == "mask"}
    if settings.masks:
        selected = select_files(directory.root, directory.files, settings.masks, "data.masks")
        masks = set(selected).intersection(roles)
        images -= masks
    if settings.images:
        images = set(select_files(directory.root, rasters, settings.images, "data.images"))
        images -= masks if settings.masks else set()
        masks -= images
    is_inferred = format_name == GENERIC_LAYOUT and not settings.masks
    return Selection(format_name, sorted(images, key=str), sorted(masks, key=str), is_inferred)


def read_listing(directory: DataDirectory, selection: Selection) -> SampleListing:
    """Pair images with mask files, or with one binary mask for each class.

    Args:
        directory: the data root's files, the `data.*` settings, and the diagnostics to add to.
        selection: the result of `select_images_and_masks`.

    Returns:
        The samples and the class list.
    """
    class_list = ClassList([])
    with directory.diagnostics.collect_errors(directory.root):
        class_list = find_class_list(directory)
    groups = _group_by_directory(selection)
    if len(groups) > 1 and (
        listing := _read_class_directories(directory, selection, groups, class_list)
    ):
        return listing
    pairing = pair_files(selection.images, selection.masks)
    has_pairing_errors = pairing.collisions or pairing.unpaired_masks
    if has_pairing_errors and 1 < len(groups) <= _MAX_ALTERNATIVE_DIRECTORIES:
        _reject_alternative_masks(selection.images, groups)
    for paths in pairing.collisions:
        directory.diagnostics.add_error(
            paths[0],
            f"{' and '.join(map(str, paths))} pair with the same file. Choose with "
            "`data.images=PATTERN` or `data.masks=PATTERN`.",
        )
    extra_masks = _find_extra_masks(pairing)
    samples = [
        Sample("", image, mask, extra_masks=tuple(extra_masks.get(mask, ())))
        for image, mask in pairing.pairs
    ]
    merged_masks = {path for paths in extra_masks.values() for path in paths}
    if merged_masks:
        directory.diagnostics.notes.append(
            f"{len(merged_masks):,} additional masks, such as {min(merged_masks)}, are merged with "
            "the first."
        )
    unpaired_labels = [
        (mask, str(mask)) for mask in pairing.unpaired_masks if mask not in merged_masks
    ]
    images = [image for image, _ in pairing.pairs] + pairing.unpaired_images
    return SampleListing(
        selection.format, samples, images, class_list, unpaired_labels=unpaired_labels
    )


def _find_extra_masks(pairing: Pairing) -> dict[Path, list[Path]]:
    """Find `a_mask_1.png` beside `a_mask.png`. Raise FileError if most images have such a mask."""
    first_masks = {mask for _, mask in pairing.pairs}
    extra_masks = defaultdict(list)
    for path in pairing.unpaired_masks:
        stem = re.sub(r"(?<=[ ._-]mask)[ ._-]?\d+$", "", path.stem, flags=re.IGNORECASE)
        if (first := path.with_name(stem + path.suffix)) in first_masks:
            extra_masks[first].append(path)
    if 2 * len(extra_masks) > len(first_masks):
        first, (second, *_) = next(iter(extra_masks.items()))
        raise FileError(
            second,
            f"Most images have several masks, such as {first} and {second}. If those are classes, "
            "move each class into a directory of its name. If they are instances, merge them. If "
            "they are alternatives, choose with `data.masks=PATTERN`.",
        )
    return extra_masks


def _group_by_directory(selection: Selection) -> dict[str, list[Path]]:
    """Group masks by their innermost directory name, excluding split names and image paths."""
    common_directory = find_common_directory([*selection.images, *selection.masks])
    image_directories = {image.parent for image in selection.images}
    image_names = {
        name for path in image_directories for name in path.relative_to(common_directory).parts
    }
    image_words = set(naming.get_subset_words(image_names))
    groups = defaultdict(list)
    for mask in selection.masks:
        names = [
            name
            for name in mask.parts[len(common_directory.parts) : -1]
            if name not in image_names and not naming.is_split_name(name)
        ]
        distinctive_names = [
            name for name in names if {*naming.get_subset_words([name])} - image_words
        ]
        role_names = [name for name in names if not naming.get_subset_words([name])]
        groups[(distinctive_names or role_names or [""])[-1]].append(mask)
    return groups


def _read_class_directories(
    directory: DataDirectory,
    selection: Selection,
    groups: dict[str, list[Path]],
    class_list: ClassList,
) -> SampleListing | None:
    """Read binary masks in one directory for each class. Return None for any other masks."""
    keys = {name: naming.get_subset_words([name]) for name in groups}
    class_list = class_list if class_list.entries else directory.model_classes
    listed_names = {
        naming.get_subset_words([entry.name]): entry.name for entry in class_list.entries
    }
    is_listed = all(key in listed_names for key in keys.values())
    alphabetic_keys = {tuple(word for word in key if not word.isdigit()) for key in keys.values()}
    has_class_names = len(alphabetic_keys) > 1 or alphabetic_keys <= _CLASS_PREFIXES
    may_be_classes = has_class_names and () not in alphabetic_keys and len(class_list.entries) != 2
    threshold = directory.settings.threshold
    if not (is_listed or may_be_classes) or not _are_binary(selection.masks, threshold):
        return None
    if not is_listed:
        names = ",".join(["background", *(" ".join(key) for key in keys.values())])
        has_one_mask_per_image = len(selection.masks) <= len(selection.images)
        merge_hint = " If all are one class, set `data.classes=background,foreground`."
        raise FileError(
            find_common_directory(selection.masks),
            f"The binary masks are in the directories {sorted(groups)[:10]}. If each directory is "
            f"a class, set {format_setting('data.classes', names)}."
            f"{merge_hint if has_one_mask_per_image else ''} If only one has the labels, set "
            f"{_format_mask_settings(sorted(groups)[:4])}.",
        )
    shapes_by_image = defaultdict(list)
    unpaired_labels = []
    for name in sorted(groups, key=lambda name: list(listed_names).index(keys[name])):
        pairs = pair_files(selection.images, groups[name]).pairs
        for image, mask in pairs:
            shapes_by_image[image].append(
                Shape(listed_names[keys[name]], str(mask), "bitmap_file", (mask, threshold))
            )
        unpaired_masks = set(groups[name]) - {mask for _, mask in pairs}
        unpaired_labels += [(mask, str(mask)) for mask in sorted(unpaired_masks)]
    samples = [
        Sample("", image, shapes[0].geometry[0], Annotation(None, shapes))
        for image, shapes in shapes_by_image.items()
    ]
    samples, class_list = assign_mask_values(samples, [], class_list, directory)
    return SampleListing(
        selection.format, samples, selection.images, class_list, unpaired_labels=unpaired_labels
    )


def _are_binary(masks: Sequence[Path], threshold: int) -> bool:
    foreground_values: set[int] = set()
    for path in track_progress(masks, "Checking whether the masks are binary", len(masks)):
        foreground_values.update(read_mask_runs(Sample("", path, path), threshold).values.tolist())
        foreground_values.discard(0)
        if len(foreground_values) > 1 and foreground_values != {1, 255}:
            return False
    return True


def _reject_alternative_masks(images: Sequence[Path], groups: dict[str, list[Path]]) -> None:
    """Raise FileError if several directories label the same images, as in DRIVE."""
    labelled_images = {
        name: {image for image, _ in pair_files(images, masks).pairs}
        for name, masks in sorted(groups.items())
    }
    if sum(map(len, labelled_images.values())) > len(set().union(*labelled_images.values())):
        examples = {name: groups[name][0] for name in labelled_images if labelled_images[name]}
        names = [name or mask.parent.name for name, mask in examples.items()]
        raise FileError(
            next(iter(examples.values())).parent,
            f"The directories {names} hold masks for the same images. Select one with "
            f"{_format_mask_settings(names)}.",
        )


def _format_mask_settings(names: Sequence[str]) -> str:
    return " or ".join(format_setting("data.masks", name) for name in names)
