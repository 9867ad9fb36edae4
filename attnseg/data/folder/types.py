"""The settings, diagnostics and results of a data set scan."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from attnseg.data.files import normalize_name
from attnseg.data.mask_io import format_value_ranges
from attnseg.data.types import Dataset, Sample
from attnseg.errors import AttnsegError, require, require_choice
from attnseg.image_format import ImageFormat
from attnseg.labels import Colour, LabelSchema, format_mask_value

SPLITS = ("train", "val", "test")
MAX_CLASSES = 4096
_MAX_PRINTED_ERRORS = 20
_MAX_PRINTED_CLASSES = 30


def format_setting(name: str, value: object) -> str:
    """Format a config assignment that an error message suggests.

    Args:
        name: the config field, such as "data.classes".
        value: the suggested value, which may contain the user's class or file names.

    Returns:
        `name=value` in backticks. A backtick in `value` would end that span and truncate the
        suggestion, so such a value follows the field as a Python literal instead.
    """
    text = str(value)
    return f"`{name}` with the value {text!r}" if "`" in text else f"`{name}={text}`"


@dataclass(frozen=True)
class DataSettings:
    """The fields of a config's `data` section that apply to the `folder` data set.

    Attributes:
        images: a directory or glob pattern that selects the images, or "" to infer it.
        masks: a directory or glob pattern that selects the labels, or "" to infer it.
        classes: the path of a class list, or its lines joined by commas.
        ignore: comma-separated mask values, colours and class names to map to the ignore index.
            "unknown" adds every value that has no class, and "none" disables the defaults.
        threshold: the grey level at which masks are binarized, or 0 to disable binarization.
        unpaired: the policy for an image without labels: "error", "skip" or "background".
        empty_shapes: the policy for an annotated shape without pixels: "error" or "skip".
        splits: comma-separated `name=split` items for directories and lists with other names.
        val_share: the fraction of the images to hold out, if there is no validation split.
    """

    images: str = ""
    masks: str = ""
    classes: str = ""
    ignore: str = ""
    threshold: int = 0
    unpaired: str = "error"
    empty_shapes: str = "error"
    splits: str = ""
    val_share: float = 0.2

    def __post_init__(self) -> None:
        require(
            0 <= self.threshold < 2**16,
            f"`data.threshold` is {self.threshold}; it must be a grey level up to 65,535, or 0 to "
            "disable binarization.",
        )
        require(
            0 < self.val_share < 1,
            f"`data.val_share` is {self.val_share}; it must be above 0 and below 1.",
        )
        require_choice("`data.unpaired`", self.unpaired, ("error", "skip", "background"))
        require_choice("`data.empty_shapes`", self.empty_shapes, ("error", "skip"))
        for name, split in self.splits_by_name.items():
            require(
                name,
                f"`data.splits` is {self.splits!r}; expected comma-separated NAME=SPLIT items, as "
                "in `data.splits=external=test`.",
            )
            require_choice(f"In `data.splits`, the split of {name!r}", split, SPLITS)

    @classmethod
    def from_config(cls, data: Mapping[str, Any]) -> Self:
        """Read the settings from a config.

        Args:
            data: the config's `data` section. An older run's config may lack fields.

        Returns:
            The settings, with defaults for the missing fields.
        """
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data})

    @property
    def ignore_items(self) -> set[str]:
        """The normalized items of `ignore`."""
        return {normalize_name(item.strip()) for item in self.ignore.split(",") if item.strip()}

    @property
    def splits_by_name(self) -> dict[str, str]:
        """The split of each normalized directory or list name in `splits`."""
        items = [item.rpartition("=") for item in self.splits.split(",") if item.strip()]
        return {normalize_name(name.strip().rstrip("/")): split.strip() for name, _, split in items}


class FileError(AttnsegError):
    """An error in the file or directory `path`."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path = path


class Diagnostic(NamedTuple):
    """An error in a file, or the reason why a file or one of its shapes is skipped."""

    path: Path
    message: str
    category: str = ""  # Diagnostics with the same category are printed as one line.


@dataclass
class Diagnostics:
    """Collects problems instead of raising them, so that one scan reports them all.

    Attributes:
        errors: problems that prevent training. Each message names the file and a fix.
        skipped: the files and shapes that are not used, with the reasons.
        notes: informational messages.
        used_files: the files that were read as images, labels, class lists or split lists.
    """

    errors: list[Diagnostic] = field(default_factory=list)
    skipped: list[Diagnostic] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    used_files: set[Path] = field(default_factory=set)

    def add_error(self, path: Path, message: str) -> None:
        """Append an error.

        Args:
            path: the file or directory that has the error.
            message: the complete message, including the path and a fix.
        """
        self.errors.append(Diagnostic(path, message))

    def add_skipped(self, path: Path, reason: str, category: str = "") -> None:
        """Report that a file, or a shape in it, is not used.

        Args:
            path: the file or directory.
            reason: a clause to print after the path, such as "it has no labels".
            category: a key that groups reasons which differ only in a detail.
        """
        self.skipped.append(Diagnostic(path, reason, category))

    @contextmanager
    def collect_errors(self, default_path: Path) -> Iterator[None]:
        """Catch an `AttnsegError` from the `with` block, and append it to `errors`.

        Args:
            default_path: the error's path, unless it is a `FileError`.
        """
        try:
            yield
        except AttnsegError as error:
            self.add_error(error.path if isinstance(error, FileError) else default_path, str(error))


class ClassEntry(NamedTuple):
    """One class of a class list."""

    name: str
    value: int | None = None  # The mask value. None stands for the entry's index in the list.
    colour: Colour | None = None

    @property
    def has_only_name(self) -> bool:
        """Whether the entry has neither a value nor a colour."""
        return self.value is None and self.colour is None


class ClassList(NamedTuple):
    """The classes that the user declared. `entries` is empty if there is no declaration."""

    entries: list[ClassEntry]
    path: Path | None = None  # None for classes from annotations, or inline in `data.classes`.

    @property
    def names_by_id(self) -> dict[int, str]:
        """The name of each class id. An entry without a value has its index as its id."""
        return {
            index if entry.value is None else entry.value: entry.name
            for index, entry in enumerate(self.entries)
        }


@dataclass(frozen=True)
class DataDirectory:
    """The input of an annotation format's reader.

    Attributes:
        root: the data set's root directory, after any archive was extracted.
        files: every file below `root`, except hidden and system files.
        settings: the config's `data` fields.
        diagnostics: receives the reader's errors and skipped files.
        model_classes: during evaluation, the run's `data.classes`. It is the fallback for formats
            that need a class list.
    """

    root: Path
    files: list[Path]
    settings: DataSettings
    diagnostics: Diagnostics
    model_classes: ClassList = field(default_factory=lambda: ClassList([]))

    def report_empty_shape(self, path: Path, description: str) -> None:
        """Report a shape without pixels as an error or as skipped, following `data.empty_shapes`.

        Args:
            path: the annotation file.
            description: a clause that identifies the shape, such as "row 1 is only a box".
        """
        if self.settings.empty_shapes == "skip":
            self.diagnostics.add_skipped(path, description, "a shape covers no pixel")
        else:
            self.diagnostics.add_error(
                path,
                f"In {path}, {description}. Draw its outline, or skip such shapes with "
                "`data.empty_shapes=skip`.",
            )


class SampleListing(NamedTuple):
    """The samples that an annotation format's reader lists, before any image is decoded.

    Attributes:
        format: the display name of the annotation format.
        samples: the images that have labels. Their ids are not assigned yet.
        images: all images, including those without labels.
        class_list: the declared classes.
        declared_splits: the split of each image whose annotation file states one.
        unpaired_labels: the file and a description of each label entry that has no image.
        has_annotation_errors: whether an annotation file failed to parse. If so, images without
            labels are not reported as further errors.
    """

    format: str
    samples: list[Sample]
    images: list[Path]
    class_list: ClassList
    declared_splits: Mapping[Path, str] = {}
    unpaired_labels: Sequence[tuple[Path, str]] = ()
    has_annotation_errors: bool = False


class ResumedRun(NamedTuple):
    """The stored values that a resumed run keeps, instead of inferring them again."""

    generated_split: Mapping[str, str]  # The split of each image, by its path below the root.
    image_format: ImageFormat


class TrainedModel(NamedTuple):
    """The metadata of the model for whose evaluation a data set is scanned.

    Attributes:
        label_schema: the model's classes, and the mask values of its training data.
        image_format: the bands and sample type that the model takes.
        generated_split: the run's generated split, by image path below the root. May be empty.
        train_hashes: the file and pixel hashes of every image that the model was trained on.
        overridden_fields: the `DataSettings` fields that the user set for this evaluation.
        is_training_root: whether the scanned directory is the one that the model was trained on.
    """

    label_schema: LabelSchema
    image_format: ImageFormat
    generated_split: Mapping[str, str]
    train_hashes: Collection[str]
    overridden_fields: Collection[str] = ()
    is_training_root: bool = False


@dataclass
class DatasetScan:
    """The result of `scan_dataset`. A field that errors left undetermined is None or empty.

    Attributes:
        root: the scanned directory or archive.
        diagnostics: the errors, skipped files and notes.
        format: the display name of the annotation format.
        image_format: the bands, sample type and intensity range of the images.
        label_schema: the classes, and the class of each mask value.
        splits: the samples of each non-empty split.
        generated_split: if the validation split was generated, the split of each image, by its
            path below the root.
        shapes: the (height, width) of each readable mask, by sample id.
        class_pixels: the pixel count by sample id and class index. None is the ignore index.
        mean_run_lengths: the mean horizontal run length in pixels of each class's mask values.
        duplicates: a message for each image that occurs in several splits.
    """

    root: Path
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    format: str | None = None
    image_format: ImageFormat | None = None
    label_schema: LabelSchema | None = None
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    generated_split: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    class_pixels: dict[str, dict[int | None, int]] = field(default_factory=dict)
    mean_run_lengths: list[float] = field(default_factory=list)
    duplicates: list[str] = field(default_factory=list)

    def describe_images(self) -> str:
        """Summarize the annotation format and the splits.

        Returns:
            Two lines: the format, and the image count of each split.
        """
        counts = ", ".join(f"{len(samples):,} {name}" for name, samples in self.splits.items())
        return f"Format: {self.format or 'unknown'}\nImages: {counts or 'none'}"

    def describe_classes(self) -> list[str]:
        """Summarize the label schema, which must not be None.

        Returns:
            A line with the classes and their mask values and, if any pixels are ignored, a line
            with the ignored values.
        """
        assert self.label_schema
        schema = self.label_schema
        classes = zip(schema.classes, schema.values, strict=True)
        items = [f"{name} ({format_mask_value(value)})" for name, value in classes]
        if len(items) > _MAX_PRINTED_CLASSES:
            items[_MAX_PRINTED_CLASSES:] = ["..."]
        lines = [f"Classes: {', '.join(items)}"]
        if any(None in pixel_counts for pixel_counts in self.class_pixels.values()):
            ignored_values = [value for value, index in schema.label_map.items() if index is None]
            lines.append(f"Ignored mask values: {format_value_ranges(ignored_values)}")
        return lines

    def describe_skipped(self) -> list[str]:
        """Summarize the skipped files and shapes.

        Returns:
            One line for each reason, with the first path and the count of the others.
        """
        groups: dict[str, list[Diagnostic]] = {}
        for diagnostic in self.diagnostics.skipped:
            groups.setdefault(diagnostic.category or diagnostic.message, []).append(diagnostic)
        return [
            f"{first.path}: {first.message}" + (f" (and {len(others):,} more)" if others else "")
            for first, *others in groups.values()
        ]

    def describe_error_count(self) -> str:
        """Summarize the errors.

        Returns:
            A clause such as "my_data has 3 errors".
        """
        error_count = len(self.diagnostics.errors)
        return f"{self.root} has {error_count:,} {'error' if error_count == 1 else 'errors'}"

    def make_dataset(self) -> Dataset:
        """Convert the scan to a data set for training or evaluation.

        Returns:
            The data set, with the splits of `splits` and their union, "all".

        Raises:
            AttnsegError: if the scan has errors. The message lists the first errors.
        """
        messages = [error.message for error in self.diagnostics.errors]
        if len(messages) > _MAX_PRINTED_ERRORS:
            messages[_MAX_PRINTED_ERRORS:] = [f"... `attnseg check {self.root}` lists them all."]
        require(not messages, "\n  ".join([f"{self.describe_error_count()}:", *messages]))
        assert self.label_schema and self.image_format
        samples = {sample.id: sample for split in self.splits.values() for sample in split}
        splits = self.splits | {"all": [samples[sample_id] for sample_id in sorted(samples)]}
        return Dataset(
            "folder",
            self.label_schema,
            tuple(splits),
            lambda _, name: splits[name],
            generated_split=self.generated_split,
            image_format=self.image_format,
        )
