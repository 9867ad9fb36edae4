"""The summary of a dataset scan, as text, as JSON values, and as an HTML contact sheet."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attnseg.data.band_files import read_sample_image
from attnseg.data.folder.types import SPLITS, DatasetScan
from attnseg.data.mask_io import read_mask, require_same_size
from attnseg.data.transforms import Augmentation
from attnseg.data.types import Example, Mask, RGBImage, Sample
from attnseg.data.visualization import draw_overlay, resize_to_fit
from attnseg.errors import AttnsegError
from attnseg.image_format import convert_to_rgb
from attnseg.labels import IGNORE_COLOUR, Colour, format_mask_value
from attnseg.reports.rendering import write_page

_EXAMPLE_COUNT = 12
_THUMBNAIL_SIZE = 380


@dataclass(frozen=True)
class DatasetSummary:
    """The result of `attnseg.check`. A value that errors left unknown is None or empty."""

    format: str | None  # The name of the annotation format.
    channel_count: int | None  # The number of bands in each image.
    classes: dict[str, int]  # Pixel counts by class name, in the order of the class indices.
    ignored_pixels: int
    splits: dict[str, int]  # Image counts for "train", "val" and "test".
    skipped: list[dict[str, str]]  # Each has a "path" and a "reason".
    errors: list[dict[str, str]]  # Each has a "path" and a "message".
    notes: list[str]
    duplicates: list[str]  # Descriptions of the images that occur in more than one split.
    error_summary: str  # The number of errors, in words.
    text: str  # All of the above, for printing.

    def __repr__(self) -> str:
        return f"DatasetSummary(classes={list(self.classes)}, splits={self.splits})"

    def to_dict(self) -> dict[str, Any]:
        """Convert the summary to JSON values.

        Returns:
            The content of the file that `attnseg check --json` writes.
        """
        return {
            "format": self.format,
            "channel_count": self.channel_count,
            "classes": self.classes,
            "ignored_pixels": self.ignored_pixels,
            "splits": self.splits,
            "skipped": self.skipped,
            "errors": self.errors,
            "notes": self.notes,
            "duplicates": self.duplicates,
        }


class _ClassRow(NamedTuple):
    name: str
    colour: Colour
    mask_values: str
    pixel_count: int
    percentage: float  # Of all pixels.
    image_counts: list[int]  # For each split.


class _Thumbnail(NamedTuple):
    caption: str
    image: RGBImage
    overlay: RGBImage


def summarize_scan(scan: DatasetScan) -> DatasetSummary:
    """Collect the counts and diagnostics of a scan.

    Args:
        scan: the result of `scan_dataset`, which may have errors.

    Returns:
        The summary.
    """
    rows = _list_class_rows(scan)
    class_count = len(scan.label_schema.classes) if scan.label_schema else 0
    diagnostics = scan.diagnostics
    return DatasetSummary(
        format=scan.format,
        channel_count=scan.image_format.channel_count if scan.image_format else None,
        classes={row.name: row.pixel_count for row in rows[:class_count]},
        ignored_pixels=sum(row.pixel_count for row in rows[class_count:]),
        splits={name: len(scan.splits.get(name, ())) for name in SPLITS},
        skipped=[{"path": str(item.path), "reason": item.message} for item in diagnostics.skipped],
        errors=[{"path": str(item.path), "message": item.message} for item in diagnostics.errors],
        notes=diagnostics.notes,
        duplicates=scan.duplicates,
        error_summary=scan.describe_error_count(),
        text="\n".join(_describe_scan(scan, rows)),
    )


def write_contact_sheet(path: Path, scan: DatasetScan, augmentation: Augmentation | None) -> None:
    """Write an HTML page with the diagnostics, the class table, and a sample of the images.

    Args:
        path: the output file.
        scan: the result of `scan_dataset`, which may have errors.
        augmentation: if given, the page also shows a training crop of each sampled image.
    """
    overlays = []
    crops = []
    rng = np.random.default_rng(0)
    rows = _list_class_rows(scan)
    split_names = {sample.id: name for name, samples in scan.splits.items() for sample in samples}
    for example in _select_examples(scan, rows) if scan.image_format else ():
        caption = f"{example.id} ({split_names[example.id]})"
        overlays.append(_make_thumbnail(caption, example.image, example.label, scan))
        if augmentation:
            crop = augmentation(example, rng)
            crops.append(_make_thumbnail(example.id, crop["image"], crop["label"], scan))
    write_page(
        path,
        "dataset.html",
        title=scan.root.name,
        augmentation=augmentation,
        scan=scan,
        rows=rows,
        overlays=overlays,
        crops=crops,
    )


def _list_class_rows(scan: DatasetScan) -> list[_ClassRow]:
    """Return a row for each class, and a last one for ignored pixels if there are any."""
    if not scan.label_schema:
        return []
    total_count = sum(sum(counts.values()) for counts in scan.class_pixels.values())
    label_map = scan.label_schema.label_map
    ignored_entry = (None, ("(unlabelled)", IGNORE_COLOUR))
    rows = []
    for index, (name, colour) in [*enumerate(scan.label_schema.classes.items()), ignored_entry]:
        counts_by_id = {
            sample_id: counts[index]
            for sample_id, counts in scan.class_pixels.items()
            if index in counts
        }
        if index is None and not counts_by_id:
            continue
        values = [format_mask_value(value) for value in label_map if label_map[value] == index]
        pixel_count = sum(counts_by_id.values())
        percentage = 100 * pixel_count / max(total_count, 1)
        image_counts = [
            sum(sample.id in counts_by_id for sample in samples) for samples in scan.splits.values()
        ]
        rows.append(
            _ClassRow(name, colour, ", ".join(values), pixel_count, percentage, image_counts)
        )
    return rows


def _describe_scan(scan: DatasetScan, rows: list[_ClassRow]) -> Iterator[str]:
    yield scan.describe_images()
    if scan.image_format:
        yield f"Image format: {scan.image_format.describe()}"
    yield f"\n{_format_class_table(scan, rows)}\n" if rows else ""
    yield from (f"skipped: {line}" for line in scan.describe_skipped())
    yield from (f"note: {line}" for line in scan.diagnostics.notes)
    yield from (f"duplicate: {line}" for line in scan.duplicates)
    yield from (f"error: {error.message}" for error in scan.diagnostics.errors)


def _format_class_table(scan: DatasetScan, rows: list[_ClassRow]) -> str:
    table = [["class", "value", "pixels", "percent", *(f"{name} images" for name in scan.splits)]]
    for row in rows:
        counts = [f"{row.pixel_count:,}", f"{row.percentage:.2f}%", *map(str, row.image_counts)]
        table.append([row.name, row.mask_values, *counts])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in table
    )


def _select_examples(scan: DatasetScan, rows: list[_ClassRow]) -> Iterator[Example]:
    """Yield the images with the most pixels of the rarest classes, then evenly spaced ones."""
    samples = {
        sample.id: sample
        for split in scan.splits.values()
        for sample in split
        if sample.id in scan.shapes
    }
    class_count = len(scan.label_schema.classes) if scan.label_schema else 0
    present_classes = [index for index in range(class_count) if rows[index].pixel_count]
    rarest_classes = sorted(present_classes, key=lambda index: rows[index].pixel_count)
    rare_class_ids = [
        max(samples, key=lambda sample_id: scan.class_pixels[sample_id].get(index, 0))
        for index in rarest_classes[: _EXAMPLE_COUNT // 2]
    ]
    evenly_spaced_ids = list(samples)[:: max(1, len(samples) // _EXAMPLE_COUNT)]
    for sample_id in list(dict.fromkeys(rare_class_ids + evenly_spaced_ids))[:_EXAMPLE_COUNT]:
        with suppress(AttnsegError):  # The scan has already reported this file.
            yield _read_example(samples[sample_id], scan)


def _read_example(sample: Sample, scan: DatasetScan) -> Example:
    assert scan.label_schema and scan.image_format
    image = read_sample_image(sample, scan.image_format.keeps_alpha)
    label = read_mask(sample, scan.label_schema)
    require_same_size(sample, image.shape[:2], label.shape)
    return Example(sample.id, convert_to_rgb(image, scan.image_format), label)


def _make_thumbnail(caption: str, image: RGBImage, label: Mask, scan: DatasetScan) -> _Thumbnail:
    assert scan.label_schema
    thumbnail = resize_to_fit(image, _THUMBNAIL_SIZE)
    overlay = draw_overlay(thumbnail, resize_to_fit(label, _THUMBNAIL_SIZE), scan.label_schema)
    return _Thumbnail(caption, thumbnail, overlay)
