"""Lists the samples of a dataset whose labels are shapes in annotation files."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath

from attnseg.data.files import normalize_name, select_files
from attnseg.data.folder import documents, naming
from attnseg.data.folder.class_lists import find_class_list
from attnseg.data.folder.pairing import ImageIndex, find_common_directory, get_directory_names
from attnseg.data.folder.types import (
    ClassList,
    DataDirectory,
    Diagnostics,
    FileError,
    SampleListing,
    format_setting,
)
from attnseg.data.formats import coco, cvat, label_studio, labelme, yolo
from attnseg.data.formats.shapes import NO_AREA, AnnotationFile, ImageAnnotation, assign_mask_values
from attnseg.data.formats.unsupported import BOXES_HINT, UnsupportedFormat
from attnseg.data.types import Annotation, Sample, Shape
from attnseg.progress import track_progress

# Formats in the first group take precedence. Two formats of the same group are ambiguous.
_PRECEDENCE = ((coco.NAME, labelme.NAME), (cvat.NAME, label_studio.NAME, yolo.NAME))


def read_listing(
    directory: DataDirectory, images: list[Path], has_masks: bool
) -> SampleListing | None:
    """List the samples of COCO, labelme, CVAT, Label Studio or YOLO annotations.

    Args:
        directory: the data root's files, the `data.*` settings, and the diagnostics to add to.
        images: the dataset's image files.
        has_masks: whether there are mask files to fall back on if no shape has an area.

    Returns:
        The samples and the class list, or None if there are no such annotations to use.
    """
    settings = directory.settings
    diagnostics = directory.diagnostics
    paths = directory.files
    if settings.masks:
        paths = select_files(directory.root, paths, settings.masks, "data.masks")
    index = ImageIndex(images, settings.splits_by_name)
    files, format_diagnostics = _read_annotation_files(paths, index, directory)
    format_name = _select_format(files, format_diagnostics)
    if not format_name:
        if not has_masks:
            diagnostics.errors += format_diagnostics[""].errors
        return None
    errors = format_diagnostics[format_name].errors + format_diagnostics[""].errors
    diagnostics.errors += errors
    for other_format in files.keys() - {format_name}:
        for file in files[other_format]:
            diagnostics.add_skipped(
                file.path, f"it is {other_format}, and {format_name} takes precedence"
            )
    annotation_files = files[format_name]
    diagnostics.used_files.update(file.path for file in annotation_files)
    if has_masks and not any(shape.kind != NO_AREA for _, shape in _list_shapes(annotation_files)):
        return None
    _reject_boxes(annotation_files, format_name)

    listing = _resolve_images(annotation_files, index, directory, format_name)
    class_list = ClassList([])
    if format_name != yolo.NAME:  # The YOLO reader has applied the class list already.
        with diagnostics.collect_errors(directory.root):
            class_list = find_class_list(directory)
    declared = list(dict.fromkeys(entry for file in annotation_files for entry in file.classes))
    samples, class_list = assign_mask_values(listing.samples, declared, class_list, directory)
    return listing._replace(
        samples=samples, class_list=class_list, has_annotation_errors=bool(errors)
    )


def _read_annotation_files(
    paths: Sequence[Path], index: ImageIndex, directory: DataDirectory
) -> tuple[dict[str, list[AnnotationFile]], dict[str, Diagnostics]]:
    """Return the files and the errors of each format. The key "" is for unparsable files."""
    files: dict[str, list[AnnotationFile]] = defaultdict(list)
    format_diagnostics: dict[str, Diagnostics] = defaultdict(Diagnostics)
    brush_files = label_studio.index_brush_files(directory.files)
    candidates = [path for path in paths if path.suffix.lower() in (".json", ".xml")]
    for path in track_progress(candidates, "Reading annotation files", len(candidates)):
        suffix = path.suffix.lower()
        format_name = ""
        try:
            if suffix == ".xml" and cvat.has_signature(element := documents.read_xml(path)):
                format_name = cvat.NAME
                files[format_name].append(cvat.read_annotations(path, element))
            elif suffix != ".json":
                continue
            elif coco.has_signature(content := documents.read_structured(path)):
                format_name = coco.NAME
                files[format_name].append(coco.read_annotations(path, content))
            elif labelme.has_signature(content):
                format_name = labelme.NAME
                files[format_name].append(labelme.read_annotations(path, content, index))
            elif label_studio.has_signature(content):
                format_name = label_studio.NAME
                files[format_name].append(label_studio.read_annotations(path, content, brush_files))
        except FileError as error:
            format_diagnostics[format_name].add_error(path, str(error))
    if not files.keys() & _PRECEDENCE[0] and (label_files := yolo.find_label_files(paths, index)):
        files[yolo.NAME] = yolo.read_annotations(
            label_files, directory, format_diagnostics[yolo.NAME]
        )
    if brush_files and not files:
        path = next(iter(brush_files.values()))[0].geometry[0]
        hint = "Add the project's JSON export, which gives each task's image"
        raise UnsupportedFormat(path, "Label Studio brushes without their tasks", hint)
    return files, format_diagnostics


def _select_format(
    files: dict[str, list[AnnotationFile]], format_diagnostics: dict[str, Diagnostics]
) -> str:
    for group in _PRECEDENCE:
        examples = {
            name: [*files.get(name, ()), *format_diagnostics[name].errors][0].path
            for name in group
            if files.get(name) or format_diagnostics[name].errors
        }
        if len(examples) > 1:
            described = " and ".join(f"{name} ({path})" for name, path in examples.items())
            raise FileError(
                next(iter(examples.values())),
                f"There are labels in {described}. Choose with `data.masks=PATTERN`.",
            )
        if examples:
            return next(iter(examples))
    return ""


def _list_shapes(files: Sequence[AnnotationFile]) -> list[tuple[AnnotationFile, Shape]]:
    return [
        (file, shape) for file in files for annotation in file.images for shape in annotation.shapes
    ]


def _reject_boxes(files: Sequence[AnnotationFile], format_name: str) -> None:
    shapes = _list_shapes(files)
    if shapes and all(shape.kind == NO_AREA for _, shape in shapes):
        name = f"{format_name.split()[0]} with only boxes or points"
        raise UnsupportedFormat(shapes[0][0].path, name, BOXES_HINT)


def _resolve_images(
    files: Sequence[AnnotationFile], index: ImageIndex, directory: DataDirectory, format_name: str
) -> SampleListing:
    """Create a sample for each annotated image, by resolving its reference to exactly one file."""
    diagnostics = directory.diagnostics
    splits_by_name = directory.settings.splits_by_name
    common_directory = find_common_directory([*index.images, *(file.path for file in files)])
    samples: dict[Path, Sample] = {}
    splits: dict[Path, str] = {}
    unpaired_labels = []
    for file in files:
        names = get_directory_names(file.path, common_directory)
        names += () if file.is_sidecar else (file.path.stem,)
        file_split = naming.get_path_split(names, splits_by_name)
        is_unlabelled = not (
            file.is_sidecar or any(annotation.shapes for annotation in file.images)
        )
        if is_unlabelled and file_split in ("val", "test"):
            diagnostics.add_skipped(file.path, "it lists images without their labels")
            for annotation in file.images:
                images = _find_images(annotation, file.path, file_split, index)
                splits |= dict.fromkeys(images, file_split)
            continue
        _reject_unknown_subsets(file, splits_by_name)
        missing_directories = _find_missing_directories(file, index)
        for annotation in file.images:
            split = naming.get_path_split([annotation.split], splits_by_name) or file_split
            matches = _find_images(annotation, file.path, split, index)
            description = f"{file.path}'s entry {annotation.references[0]!r}"
            if not matches or _get_parent_name(annotation) in missing_directories:
                unpaired_labels.append((file.path, description))
            elif len(matches) > 1:
                diagnostics.add_error(
                    file.path,
                    f"{description} matches {matches[0]} and {matches[1]}. Give its full path.",
                )
            elif (image := matches[0]) in samples:
                diagnostics.add_error(
                    file.path,
                    f"{description} and {samples[image].mask} both label {image}. Correct the "
                    "name, or choose the files to read with `data.masks=PATTERN`.",
                )
            else:
                samples[image] = _make_sample(image, file.path, annotation, directory)
                if split:
                    splits[image] = split
    listed_samples = list(samples.values())
    return SampleListing(
        format_name, listed_samples, list(index.images), ClassList([]), splits, unpaired_labels
    )


def _get_parent_name(annotation: ImageAnnotation) -> str:
    return normalize_name(PureWindowsPath(annotation.references[0]).parent.name)


def _find_missing_directories(file: AnnotationFile, index: ImageIndex) -> set[str]:
    """Return the directories that `file` names and that do not exist, provided that others do."""
    names = {name for name in map(_get_parent_name, file.images) if naming.get_subset_words([name])}
    return names - index.subset_names if names & index.subset_names else set()


def _reject_unknown_subsets(file: AnnotationFile, splits_by_name: Mapping[str, str]) -> None:
    subsets = {annotation.split for annotation in file.images} - {""}
    unknown = sorted(name for name in subsets if not naming.get_path_split([name], splits_by_name))
    if unknown and len(subsets) > 1:
        example = ",".join(f"{name}=test" for name in unknown)
        raise FileError(
            file.path,
            f"{file.path} has the subsets {unknown}, which are not train, val or test. Map each "
            f"to a split, as in {format_setting('data.splits', example)}.",
        )


def _find_images(
    annotation: ImageAnnotation, path: Path, split: str, index: ImageIndex
) -> list[Path]:
    """Find the matching images. If `split` has a directory, exclude those of other splits."""
    candidates = (index.find_images(reference, path, split) for reference in annotation.references)
    matches = next(filter(None, candidates), [])
    if split and split in index.splits:
        return [image for image in matches if index.get_split(image) in ("", split)]
    return matches


def _make_sample(
    image: Path, path: Path, annotation: ImageAnnotation, directory: DataDirectory
) -> Sample:
    for shape in annotation.shapes:
        if shape.kind == NO_AREA:
            directory.report_empty_shape(path, f"{shape.name} is {shape.geometry}")
    shapes = [shape for shape in annotation.shapes if shape.kind != NO_AREA]
    return Sample("", image, path, Annotation(annotation.size, shapes))
