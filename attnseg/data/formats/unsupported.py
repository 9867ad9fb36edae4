"""Detects unsupported annotation formats, so that the error can name the format."""

import re
from collections.abc import Sequence
from pathlib import Path

from attnseg.data.folder.types import FileError

_CONVERSION_HINT = "Convert it to masks or to COCO segmentation"
_SLICE_HINT = "Save each 2D slice and its mask as a PNG or TIFF"
BOXES_HINT = "Segmentation needs polygons or masks: annotate them, and export the dataset again"
# Each row is a format's name, a file name pattern, a content pattern and a hint.
_SIGNATURES = (
    ("3D volumes (NIfTI, NRRD or MetaImage)", r".*\.(nii|nii\.gz|nrrd|mha|mhd)", b"", _SLICE_HINT),
    ("DICOM", r".*\.dcm", b"", _SLICE_HINT),
    ("VOC boxes", r".*\.xml", rb"<bndbox", BOXES_HINT),
    ("CVAT for video", r".*\.xml", rb"<track ", "Export it as CVAT for images"),
    ("CSV boxes", r".*\.csv", rb"(?i)x_?min.+y_?max", BOXES_HINT),
    ("CreateML boxes", r".*\.json", rb'"annotations".+"coordinates"', BOXES_HINT),
    ("CSV run lengths", r".*\.csv", rb"(?i)encoded_?pixels|rle_mask", _CONVERSION_HINT),
    ("VGG Image Annotator", r".*\.(json|csv)", rb"shape_attributes|_via_", _CONVERSION_HINT),
    ("Supervisely", r".*\.json", rb'"classTitle"', _CONVERSION_HINT),
    ("Cityscapes polygons", r".*\.json", rb'"imgHeight"', "Add the *_labelIds.png masks"),
    (
        "GeoJSON",
        r".*\.(geo)?json",
        rb'"FeatureCollection"',
        "Rasterize it to a mask for each image",
    ),
    ("Shapefile", r".*\.shp", b"", "Rasterize it to a mask for each image"),
    ("NumPy, MATLAB or HDF5 arrays", r".*\.(np[yz]|mat|h5|hdf5)", b"", _SLICE_HINT),
)
_PREFIX_BYTES = 2**16
_FILES_PER_SIGNATURE = 20


class UnsupportedFormat(FileError):
    """A file in a format that is recognized, but cannot be used for training.

    Attributes:
        format_name: the format's name.
    """

    def __init__(self, path: Path, format_name: str, hint: str) -> None:
        message = f"{path} is in the format {format_name}, which attnseg cannot train on. {hint}."
        super().__init__(path, message)
        self.format_name = format_name


def reject_known_formats(files: Sequence[Path]) -> None:
    """Raise `UnsupportedFormat` if a file has the signature of an unsupported format.

    Args:
        files: all files below the data root.
    """
    for format_name, name_pattern, content_pattern, hint in _SIGNATURES:
        paths = [path for path in files if re.fullmatch(name_pattern, path.name.lower())]
        for path in filter(Path.is_file, paths[:_FILES_PER_SIGNATURE]):
            with path.open("rb") as file:
                if re.search(content_pattern, file.read(_PREFIX_BYTES), re.DOTALL):
                    raise UnsupportedFormat(path, format_name, hint)
