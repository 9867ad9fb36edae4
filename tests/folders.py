"""Helpers that write small `folder` data sets and scan them."""

import re
import shlex

import numpy as np
from PIL import Image

from attnseg.cli.flags import format_flags
from attnseg.data.folder.scan import scan_dataset
from attnseg.data.folder.types import DataSettings
from attnseg.data.mask_io import read_mask
from tests.arrays import make_pixels
from tests.files import save_image

SHAPE = (24, 32)
BLACK = (0, 0, 0)
RED = (200, 0, 0)
GREEN = (0, 150, 30)


def make_stripes(values, dtype=np.uint8):
    """Make a mask with one vertical stripe of equal width for each value or colour."""
    columns = np.arange(SHAPE[1]) * len(values) // SHAPE[1]
    return np.array(values, dtype)[columns][None].repeat(SHAPE[0], 0)


def add_palette(values, colours):
    mask = Image.fromarray(values)
    mask.putpalette(np.uint8(colours).tobytes())
    return mask


def write_pairs(
    root, mask=None, image_template="images/{}.png", mask_template="masks/{}.png", names="abcdef"
):
    """Write a different random image for each name, with `mask` or stripes of 0, 1 and 2."""
    mask = make_stripes([0, 1, 2]) if mask is None else mask
    for name in names:
        image_name = image_template.format(name)
        save_image(root / image_name, make_pixels(*SHAPE, seed=list(image_name.encode())))
        save_image(root / mask_template.format(name), mask)
    return root


def run_scan(root, **settings):
    return scan_dataset(str(root), DataSettings(**settings))


def get_errors(root, **settings):
    """Return the error messages of a scan, with paths relative to `root`."""
    return [
        error.message.replace(f"{root}/", "")
        for error in run_scan(root, **settings).diagnostics.errors
    ]


def assert_errors_start_with(root, expected_prefixes):
    pairs = zip(get_errors(root), expected_prefixes, strict=True)
    assert [error[: len(prefix)] for error, prefix in pairs] == expected_prefixes


def read_labels(root, **settings):
    """Return the class names, and the label array of each sample id."""
    dataset = run_scan(root, **settings).make_dataset()
    samples = dataset.list_samples(root, "all")
    return list(dataset.label_schema.classes), {
        sample.id: read_mask(sample, dataset.label_schema) for sample in samples
    }


def get_split_ids(root, **settings):
    scan = run_scan(root, **settings)
    scan.make_dataset()  # Raises if the scan has errors.
    return {name: [sample.id for sample in split] for name, split in scan.splits.items()}


def get_suggested_settings(message):
    """Parse the suggestions of a library message (`data.FIELD=VALUE`) or of a command's output."""
    flags = re.findall(
        r"--config\.data\.(\w+)=((?:'[^']*'|\"'\")+|\S+?)(?=[.,;]?(?:\s|$))", format_flags(message)
    )
    return [{field: shlex.split(value)[0]} for field, value in flags]
