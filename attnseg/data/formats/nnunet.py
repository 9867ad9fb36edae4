"""nnU-Net's 2D layout: `dataset.json`, `imagesTr/case_0000.png` and `labelsTr/case.png`."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from attnseg.data.files import IMAGE_SUFFIXES
from attnseg.data.folder import documents, naming
from attnseg.data.folder.class_lists import find_class_list
from attnseg.data.folder.class_parsers import parse_class_structure
from attnseg.data.folder.types import ClassList, DataDirectory, SampleListing
from attnseg.data.formats.unsupported import UnsupportedFormat
from attnseg.data.types import Sample

_DIRECTORY_NAME = re.compile(r"(images|labels)(Tr|Ts|Val?)", re.IGNORECASE)


class _DatasetJson(documents.Schema):
    labels: dict[str, int | str | list[int]]  # Version 1 maps values to names.


def read_listing(directory: DataDirectory) -> SampleListing | None:
    """List the cases of an nnU-Net dataset.

    Args:
        directory: the data root's files, the `data.*` settings, and the diagnostics to add to.

    Returns:
        The samples and the class list. None unless there is exactly one nnU-Net dataset, and
        neither `data.images` nor `data.masks` is set.
    """
    rasters = [path for path in directory.files if path.suffix.lower() in IMAGE_SUFFIXES]
    roots = {path.parents[1] for path in rasters if path.parent.name.lower() == "imagestr"}
    settings = directory.settings
    if len(roots) != 1 or settings.images or settings.masks:
        return None
    (root,) = roots
    if root / "dataset.json" not in directory.files:
        return None
    bands: dict[tuple[str, str], list[Path]] = defaultdict(list)
    masks: dict[tuple[str, str], Path] = {}
    for path in rasters:
        if path.parents[1] != root or not (match := _DIRECTORY_NAME.fullmatch(path.parent.name)):
            continue
        split = naming.get_name_split(f"images_{match[2]}") or "val"
        if match[1].lower() == "images":
            bands[split, re.sub(r"_\d{4}$", "", path.stem)].append(path)
        elif (first_mask := masks.setdefault((split, path.stem), path)) != path:
            message = f"{first_mask} and {path} label the same case. Rename one."
            directory.diagnostics.add_error(path, message)
    _check_band_numbers(list(bands.values()), directory)
    if (folds_path := root / "splits_final.json") in directory.files:
        directory.diagnostics.add_skipped(
            folds_path, "it has cross-validation folds of the training cases"
        )
    cases = [case for case in masks if case in bands]
    samples = [
        Sample("", bands[case][0], masks[case], extra_bands=tuple(bands[case][1:]))
        for case in cases
    ]
    images = [paths[0] for paths in bands.values()]
    splits = {paths[0]: split for (split, _), paths in bands.items()}
    unpaired_labels = [(mask, str(mask)) for case, mask in masks.items() if case not in bands]
    class_list = _read_class_list(root / "dataset.json", directory)
    return SampleListing("nnU-Net", samples, images, class_list, splits, unpaired_labels)


def _check_band_numbers(cases: list[list[Path]], directory: DataDirectory) -> None:
    numbers = [tuple(path.stem[-4:] for path in paths) for paths in cases]
    if max(map(len, numbers), default=0) < 2:
        return
    ((expected, _),) = Counter(numbers).most_common(1)
    for paths, case_numbers in zip(cases, numbers, strict=True):
        if case_numbers != expected:
            directory.diagnostics.add_error(
                paths[0],
                f"{paths[0]} has the channels {case_numbers}; expected {expected}, which is the "
                "most common set. Give each case the same channels.",
            )


def _read_class_list(path: Path, directory: DataDirectory) -> ClassList:
    directory.diagnostics.used_files.add(path)
    if directory.settings.classes:
        return find_class_list(directory)
    content = documents.read_structured(path)
    labels = documents.validate_content(_DatasetJson, content, path, "nnU-Net description").labels
    if any(isinstance(value, list) and len(value) != 1 for value in labels.values()):
        hint = "Give each mask value one name, as in `data.classes=0=background,1=tumour`"
        raise UnsupportedFormat(path, "nnU-Net with overlapping regions", hint)
    values = {name: item[0] if isinstance(item, list) else item for name, item in labels.items()}
    return ClassList(parse_class_structure({"labels": values}, str(path)), path)
