"""Classifies files as images or masks, by a known layout (VOC, ADE20K, Roboflow) or by name."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from attnseg.data.folder import naming
from attnseg.data.folder.pairing import find_common_directory, get_directory_names
from attnseg.data.formats.unsupported import UnsupportedFormat

GENERIC_LAYOUT = "image and mask directories"
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_LABEL_STUDIO_PNG = re.compile(r"task-\d+-annotation-\d+-by-")

Roles = dict[Path, str]  # "image", "mask" or "auxiliary".


def assign_roles(rasters: Sequence[Path], files: Sequence[Path]) -> tuple[str, Roles]:
    """Detect the layout, and classify each raster file as image, mask or auxiliary.

    Args:
        rasters: the files with an image suffix.
        files: all files below the data root.

    Returns:
        The layout's name, and the role of each raster other than Label Studio's brush PNGs.
    """
    brush_files = [path for path in rasters if _LABEL_STUDIO_PNG.match(path.name)]
    rasters = sorted(set(rasters) - set(brush_files), key=str)
    inferred_roles = _infer_roles(rasters, files)
    json_stems = {path.with_suffix("") for path in files if path.suffix.lower() == ".json"}
    for path in rasters if json_stems else ():  # labelme's `with_mask/a.jpg` is an image.
        if path.suffix.lower() in _JPEG_SUFFIXES and path.with_suffix("") in json_stems:
            inferred_roles[path] = "image"
    for format_name, read_roles in _LAYOUTS.items():
        roles = read_roles(rasters, files)
        has_other_masks = any(
            inferred_roles[path] == "mask" for path in rasters if path not in roles
        )
        if {"image", "mask"} <= set(roles.values()) and not has_other_masks:
            return format_name, inferred_roles | roles
    return GENERIC_LAYOUT, inferred_roles


def reject_instance_masks(rasters: Sequence[Path], files: Sequence[Path]) -> None:
    """Raise `UnsupportedFormat` for layouts whose instance ids would be mistaken for classes.

    Args:
        rasters: the files with an image suffix.
        files: all files below the data root.
    """
    directories = {path.parent for path in rasters}
    for path in files:
        name = path.name
        if re.fullmatch(r"panoptic.*\.json", name) and path.with_suffix("") in directories:
            hint = "Select its semantic masks or instance annotations with `data.masks=PATH`"
            raise UnsupportedFormat(path, "COCO panoptic", hint)
        if name.endswith("_gtFine_instanceIds.png"):
            hint = (
                "Use a cityscapes recipe for its 19 classes or, for the raw ids, set "
                "`data.masks=*_labelIds.png`"
            )
            raise UnsupportedFormat(path, "Cityscapes instances", hint)
        if re.fullmatch(r"ADE_\w+_seg\.png", name):
            hint = "Use the scene parsing release, ADEChallengeData2016"
            raise UnsupportedFormat(path, "full ADE20K", hint)


def _read_voc_roles(rasters: Sequence[Path], _files: Sequence[Path]) -> Roles:
    """Match `JPEGImages/` and `SegmentationClass/`, or labelme's `SegmentationClassPNG/`."""
    return _match_directories(rasters, "jpegimages", "segmentationclass(png|aug)?")


def _read_ade20k_roles(rasters: Sequence[Path], files: Sequence[Path]) -> Roles:
    """Match `images/` and `annotations/`, if there is an `objectInfo150.txt`."""
    if not any(path.name.lower().startswith("objectinfo150.") for path in files):
        return {}
    return _match_directories(rasters, "images", "annotations")


def _read_roboflow_roles(rasters: Sequence[Path], files: Sequence[Path]) -> Roles:
    """Match `a.jpg` and `a_mask.png` in each directory that has `_classes.csv`."""
    directories = {path.parent for path in files if path.name.lower() == "_classes.csv"}
    return {
        path: "mask" if path.name.lower().endswith("_mask.png") else "image"
        for path in rasters
        if path.parent in directories
    }


_LAYOUTS: dict[str, Callable[[Sequence[Path], Sequence[Path]], Roles]] = {
    "VOC": _read_voc_roles,
    "ADE20K": _read_ade20k_roles,
    "Roboflow masks": _read_roboflow_roles,
}


def _match_directories(rasters: Sequence[Path], image_pattern: str, mask_pattern: str) -> Roles:
    common_directory = find_common_directory(rasters)
    return {
        path: role
        for role, pattern in (("mask", mask_pattern), ("image", image_pattern))
        for path in rasters
        if any(
            re.fullmatch(pattern, name.lower())
            for name in get_directory_names(path, common_directory)
        )
    }


def _infer_roles(rasters: Sequence[Path], files: Sequence[Path]) -> Roles:
    """Use directory names, or else file names, or else PNGs beside JPEGs of the same stem."""
    annotations = [path for path in files if path.suffix.lower() in (".json", ".xml")]
    common_directory = find_common_directory([*rasters, *annotations])
    by_directory = defaultdict(list)
    for path in rasters:
        by_directory[path.parent].append(path)
    file_roles = {path: naming.get_file_role(path.stem) for path in rasters}
    auxiliary = {path: role for path, role in file_roles.items() if role == "auxiliary"}
    for name_index in (0, -1):  # The outermost name that has a role, and then the innermost.
        roles: Roles = {}
        for directory, role in _infer_directory_roles(
            list(by_directory), common_directory, name_index
        ).items():
            named_roles = {path: file_roles[path] for path in by_directory[directory]}
            is_mixed = not role and _has_both_roles(named_roles)
            roles |= named_roles if is_mixed else dict.fromkeys(named_roles, role or "image")
        if {"image", "mask"} <= set(roles.values()):
            return roles | auxiliary
    file_roles = {path: file_roles[path] for path in rasters if roles[path] != "auxiliary"}
    if _has_both_roles(file_roles) or (
        not annotations and {"image", "mask"} <= {*file_roles.values()}
    ):
        return roles | file_roles
    jpegs = {path.with_suffix("") for path in file_roles if path.suffix.lower() in _JPEG_SUFFIXES}
    for path in file_roles:
        is_mask = path.suffix.lower() not in _JPEG_SUFFIXES and path.with_suffix("") in jpegs
        roles[path] = "mask" if is_mask else "image"
    return roles


def _has_both_roles(roles: Roles) -> bool:
    """Test for at least one mask per two images: a few photos may have "mask" in their names."""
    values = list(roles.values())
    return 0 < values.count("image") <= 2 * values.count("mask")


def _infer_directory_roles(
    directories: list[Path], common_directory: Path, name_index: int
) -> dict[Path, str]:
    """Infer roles from names. A name that occurs below an image directory is never auxiliary."""
    named_roles = {
        directory: [
            (name, role)
            for name in directory.relative_to(common_directory).parts
            if (role := naming.get_directory_role(name))
        ]
        for directory in directories
    }
    exempt_names = {
        name
        for path_roles in named_roles.values()
        if path_roles and path_roles[0][1] == "image"
        for name, _ in path_roles
    }

    def select_role(path_roles: list[tuple[str, str]]) -> str:
        roles = [
            role for name, role in path_roles if role != "auxiliary" or name not in exempt_names
        ]
        return "auxiliary" if "auxiliary" in roles else roles[name_index] if roles else ""

    return {directory: select_role(path_roles) for directory, path_roles in named_roles.items()}
