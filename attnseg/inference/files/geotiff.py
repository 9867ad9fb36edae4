"""Encodes a mask as a GeoTIFF with the georeferencing of its input image."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image

from attnseg.data.files import compute_short_hash
from attnseg.data.image_io import apply_orientation, is_tiff
from attnseg.data.tiff_io import get_orientation

# ModelPixelScale, ModelTiepoint, ModelTransformation and RPCCoefficient.
_POSITION_TAGS = (33550, 33922, 34264, 50844)
# GeoKeyDirectory, GeoDoubleParams and GeoAsciiParams.
_COORDINATE_SYSTEM_TAGS = (34735, 34736, 34737)
_ORIENTATION_TAG = 274
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # The others are their own inverses.
_SOFTWARE = "attnseg"


class Georeference(NamedTuple):
    """The TIFF tags that locate an image on the Earth.

    Attributes:
        tags: the tags, in the format of tifffile's `extratags`.
        orientation: the value of the image's Orientation tag, from 1 to 8.
    """

    tags: list[tuple[Any, ...]]
    orientation: int


def read_georeference(path: Path) -> Georeference | None:
    """Read an image's GeoTIFF tags.

    Args:
        path: an image file of any format.

    Returns:
        The tags, or None unless `path` is a readable, georeferenced TIFF.
    """
    try:
        if not is_tiff(path):
            return None
        with tifffile.TiffFile(path) as tiff:
            tags = tiff.pages.first.tags
            if not any(code in tags for code in _POSITION_TAGS):
                return None
            codes = (*_POSITION_TAGS, *_COORDINATE_SYSTEM_TAGS, _ORIENTATION_TAG)
            copied_tags = [_copy_tag(tags[code]) for code in codes if code in tags]
            return Georeference(copied_tags, get_orientation(tiff))
    except Exception:  # Decoders raise errors of many kinds, which `read_image` reports.
        return None


def encode_geotiff(mask: Image.Image, georeference: Georeference) -> bytes:
    """Encode a mask in its image's stored orientation, to which the GeoTIFF tags refer.

    Args:
        mask: the mask of the image after the Orientation tag was applied.
        georeference: the image's tags.

    Returns:
        The content of the GeoTIFF file.
    """
    orientation = _INVERSE_ORIENTATIONS.get(georeference.orientation, georeference.orientation)
    values = apply_orientation(np.asarray(mask), orientation)
    values = np.ascontiguousarray(values, np.uint8 if values.dtype == bool else values.dtype)
    colour_map = None
    if mask.mode == "P":
        colours = np.array(mask.getpalette(), np.uint16).reshape(-1, 3)
        colour_map = np.pad(colours * 257, [(0, 256 - len(colours)), (0, 0)]).T
    buffer = io.BytesIO()
    tifffile.imwrite(
        buffer,
        values,
        colormap=colour_map,
        compression="zlib",
        software=_SOFTWARE,
        description=_format_hash_description(values),
        metadata=None,
        extratags=georeference.tags,
    )
    return buffer.getvalue()


def is_predicted_geotiff(path: Path) -> bool:
    """Test whether a TIFF file is an unedited output of attnseg.

    Args:
        path: the file.

    Returns:
        True if its tags name attnseg and hold the hash of its pixels. GIS software edits pixels
        in place and keeps the tags.
    """
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            has_software_tag = page.software == _SOFTWARE
            return has_software_tag and page.description == _format_hash_description(page.asarray())
    except Exception:  # Decoders raise errors of many kinds.
        return False


def _copy_tag(tag: tifffile.TiffTag) -> tuple[Any, ...]:
    """Convert a tag to an `extratags` entry. Text is not trimmed: GeoKeys hold offsets into it."""
    if tag.dtype == tifffile.DATATYPE.ASCII:
        return tag.astuple()
    return tag.code, tag.dtype, tag.count, np.ravel(tag.value).tolist(), True


def _format_hash_description(values: np.ndarray) -> str:
    return f"Predicted mask {compute_short_hash(values)}"
