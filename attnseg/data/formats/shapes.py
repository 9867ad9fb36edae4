"""The types that annotation file readers return, and the assignment of mask values to shapes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from attnseg.data.files import normalize_name
from attnseg.data.folder.class_parsers import BACKGROUND_NAMES
from attnseg.data.folder.types import ClassEntry, ClassList, DataDirectory, format_setting
from attnseg.data.types import Sample, Shape

NO_AREA = "no_area"  # The kind of an undrawable shape, whose `geometry` is a description.

# Field types of the formats' schemas.
ClassName = Annotated[str, AfterValidator(str.strip), Field(min_length=1)]
PixelCount = Annotated[int, Field(ge=0, lt=2**32)]


class ImageAnnotation(NamedTuple):
    """The shapes that an annotation file gives for one image."""

    references: Sequence[str]  # Candidate names or paths of the image, in priority order.
    size: tuple[int, int] | None  # Height and width.
    shapes: list[Shape]
    split: str = ""  # The subset name that the file gives, if any.


class AnnotationFile(NamedTuple):
    """The content of one annotation file."""

    path: Path
    images: list[ImageAnnotation]
    classes: Sequence[ClassEntry] = ()  # The classes that the file declares.
    is_sidecar: bool = False  # Whether the file annotates one image, and is named after it.


def make_size(height: int | None, width: int | None) -> tuple[int, int] | None:
    """Combine the height and width that an annotation file states.

    Args:
        height: in pixels.
        width: in pixels.

    Returns:
        Both, or None if either is missing or 0.
    """
    return (height, width) if height and width else None


def assign_mask_values(
    samples: Sequence[Sample],
    declared: Sequence[ClassEntry],
    class_list: ClassList,
    directory: DataDirectory,
) -> tuple[list[Sample], ClassList]:
    """Assign a mask value to each class, and to each shape of that class.

    Args:
        samples: samples with annotations. A shape of an unlisted class is reported and dropped.
        declared: the classes that the annotation files declare.
        class_list: the user's classes. If it is empty, `declared` and the shapes' labels are used.
        directory: the data root's files, the `data.*` settings, and the diagnostics to add to.

    Returns:
        The updated samples, and the classes with their values, with the background first.
    """
    labels = {shape.label for sample in samples for shape in sample.shapes}
    declared_names = {normalize_name(entry.name) for entry in declared}
    undeclared = [
        ClassEntry(label) for label in labels if normalize_name(label) not in declared_names
    ]
    ignored = sorted(directory.settings.ignore_items & set(map(normalize_name, labels)))
    entries = _assign_class_values(
        [*class_list.entries, *map(ClassEntry, ignored)]
        if class_list.entries
        else sorted(
            [*declared, *undeclared],
            key=lambda entry: (entry.value or 0, normalize_name(entry.name), entry.name),
        )
    )
    values = {normalize_name(entry.name): entry.value or 0 for entry in entries}
    normalized_labels = {label: normalize_name(label) for label in labels}
    updated_samples = []
    for sample in samples:
        assert sample.annotation
        unknown = {
            shape.label for shape in sample.shapes if normalized_labels[shape.label] not in values
        }
        if unknown:
            directory.diagnostics.add_error(
                sample.mask,
                f"{sample.mask} has shapes of {sorted(unknown)}, which the class list lacks. "
                "Correct the names, add them to the list, or leave their pixels unlabelled with "
                f"{format_setting('data.ignore', ','.join(sorted(unknown)))}.",
            )
        shapes = [
            Shape(*shape[:-1], values[normalized_labels[shape.label]])
            for shape in sample.shapes
            if shape.label not in unknown
        ]
        updated_samples.append(
            sample._replace(annotation=sample.annotation._replace(shapes=shapes))
        )
    return updated_samples, ClassList(entries, class_list.path)


def _assign_class_values(entries: Sequence[ClassEntry]) -> list[ClassEntry]:
    """Put a background of value 0 first. Keep the other values if they are distinct and above 0."""
    unique: dict[str, ClassEntry] = {}
    for entry in entries:
        unique.setdefault(normalize_name(entry.name), entry)
    background = next((unique[name] for name in unique if name in BACKGROUND_NAMES), None)
    others = [entry for entry in unique.values() if entry is not background]
    if len({entry.value for entry in others if 0 < (entry.value or 0) < 2**16}) < len(others):
        others.sort(key=lambda entry: normalize_name(entry.name) == "__ignore__")
        others = [entry._replace(value=value) for value, entry in enumerate(others, 1)]
    return [(background or ClassEntry("background"))._replace(value=0), *others]
