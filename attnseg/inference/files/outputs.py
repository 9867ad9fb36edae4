"""Writes masks, overlays and confidence maps, replacing only files that attnseg wrote."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from PIL import Image, PngImagePlugin

from attnseg.data.mask_io import encode_mask_image
from attnseg.data.types import Mask, Raster
from attnseg.data.visualization import draw_overlay
from attnseg.errors import require
from attnseg.filesystem import write_output
from attnseg.image_format import RGB_FORMAT, ImageFormat, convert_to_rgb
from attnseg.inference.files.geotiff import encode_geotiff, is_predicted_geotiff, read_georeference
from attnseg.inference.files.jobs import PredictionJob
from attnseg.labels import LabelSchema

_COMMENT = "Predicted by attnseg"  # Identifies the PNG and JPEG files that may be replaced.
_WRITTEN_METADATA_KEYS = {"comment", "jfif", "jfif_version", "jfif_unit", "jfif_density"}
_MAX_JPEG_SIZE = 65_500  # libjpeg's limit on the height and the width.


@dataclass(frozen=True)
class OutputWriter:
    """Writes the output files of `attnseg predict`.

    Attributes:
        output_directory: the root of all outputs.
        label_schema: the classes. Masks use the same values and colours as the training masks.
        overlays: whether to write each mask blended with its image.
        confidence: whether to write confidence maps.
        image_format: the format of the input images.
    """

    output_directory: Path
    label_schema: LabelSchema
    overlays: bool = False
    confidence: bool = False
    image_format: ImageFormat = RGB_FORMAT

    def get_mask_path(self, job: PredictionJob) -> Path:
        """Get the path of a job's PNG mask.

        Args:
            job: the input image.

        Returns:
            A path in `output_directory`.
        """
        return self.output_directory / f"{job.name}.png"

    def get_paths(self, job: PredictionJob) -> dict[str, Path]:
        """Get the paths of all output files of a job.

        Args:
            job: the input image.

        Returns:
            The path of the "mask", and of the "geotiff", "overlay" and "confidence" if they apply.
        """
        paths = {"mask": self.get_mask_path(job)}
        if read_georeference(job.image):
            geotiff_path = self.output_directory / f"{job.name}.tif"
            is_input = geotiff_path.resolve() == job.image.resolve()
            paths["geotiff"] = geotiff_path.with_suffix(".mask.tif") if is_input else geotiff_path
        if self.overlays:
            paths["overlay"] = self.output_directory / "overlays" / f"{job.name}.jpg"
        if self.confidence:
            paths["confidence"] = self.output_directory / "confidence" / f"{job.name}.png"
        return paths

    def is_earlier_output(self, path: Path) -> bool:
        """Test whether a file is an output of an earlier call, and so must not be an input.

        Args:
            path: an image file.

        Returns:
            True if it is in `output_directory` and attnseg wrote it.
        """
        is_inside = path.resolve().is_relative_to(self.output_directory.resolve())
        return is_inside and _is_predicted_file(path)

    def prepare_output_directory(self, jobs: Sequence[PredictionJob]) -> None:
        """Require that the outputs replace only earlier predictions, and create the directory.

        Args:
            jobs: all input images.
        """
        path_counts = Counter(path for job in jobs for path in self.get_paths(job).values())
        collisions = [
            path
            for path, count in path_counts.items()
            if count > 1 or (path.exists() and not _is_predicted_file(path))
        ]
        require(
            not collisions,
            f"{len(collisions):,} outputs would replace other files, such as "
            f"{min(collisions, default='')}. Choose another `output_directory`.",
        )
        self.output_directory.mkdir(parents=True, exist_ok=True)

    def write(
        self, job: PredictionJob, image: Raster, labels: Mask, confidence: Mask | None
    ) -> None:
        """Write all output files of a job.

        Args:
            job: the input image's files and output name.
            image: its `[H, W, C]` pixel values, for the overlay.
            labels: `[H, W]` predicted class indices.
            confidence: `[H, W]` probabilities scaled to 0 to 255, or None.
        """
        paths = self.get_paths(job)
        mask = encode_mask_image(labels, self.label_schema)
        _save_image(mask, paths["mask"])
        if "geotiff" in paths and (georeference := read_georeference(job.image)):
            write_output(paths["geotiff"], encode_geotiff(mask, georeference))
        if self.overlays:
            rgb = convert_to_rgb(image, self.image_format)
            overlay = Image.fromarray(draw_overlay(rgb, labels, self.label_schema))
            overlay.thumbnail((_MAX_JPEG_SIZE, _MAX_JPEG_SIZE))
            _save_image(overlay, paths["overlay"])
        if confidence is not None:
            _save_image(Image.fromarray(confidence), paths["confidence"])


def is_predicted_image(file: Path | IO[bytes]) -> bool:
    """Test whether a PNG or JPEG file is an unedited output of attnseg.

    Args:
        file: a path or an open binary file.

    Returns:
        True if it has attnseg's comment and no other metadata. An image editor may keep the
        comment, but adds metadata of its own.
    """
    try:
        with Image.open(file) as image:
            has_comment = image.info.get("comment") in (_COMMENT, _COMMENT.encode())
            return has_comment and image.info.keys() <= _WRITTEN_METADATA_KEYS
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _is_predicted_file(path: Path) -> bool:
    return is_predicted_geotiff(path) if path.suffix == ".tif" else is_predicted_image(path)


def _save_image(image: Image.Image, path: Path) -> None:
    buffer = io.BytesIO()
    if path.suffix == ".png":
        png_info = PngImagePlugin.PngInfo()
        png_info.add_text("comment", _COMMENT)
        image.save(buffer, "PNG", pnginfo=png_info, compress_level=3)
    else:
        image.save(buffer, "JPEG", comment=_COMMENT, quality=90)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_output(path, buffer.getvalue())
