"""Decoding masks in every supported encoding, and rejecting data sets that mix encodings."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.arrays import make_pixels
from tests.files import save_image
from tests.folders import (
    BLACK,
    GREEN,
    RED,
    SHAPE,
    add_palette,
    get_errors,
    get_suggested_settings,
    make_stripes,
    read_labels,
    run_scan,
    write_pairs,
)

GDAL_NODATA_TAG = 42113


def write_mixed_masks(root, first_mask, second_mask):
    return write_pairs(write_pairs(root, first_mask, names="abc"), second_mask, names="def")


@pytest.mark.parametrize(
    "other_mask",
    [
        make_stripes([BLACK, RED, GREEN]),
        make_stripes([0, 255]),
        make_stripes([0, 65_535], np.uint16),
        make_stripes([0, 128, 255]),
        make_stripes([0, 100, 200]),
        make_stripes([0, 1], bool),
    ],
)
@pytest.mark.parametrize("channel_shape", [(), (3,)])
@pytest.mark.parametrize("classes", ["", "background,roof,pond"])
def test_two_encodings_are_an_error_that_names_a_file_of_each(
    tmp_path, other_mask, channel_shape, classes
):
    indices = make_stripes([np.full(channel_shape, index) for index in range(3)])
    (error,) = get_errors(write_mixed_masks(tmp_path, indices, other_mask), classes=classes)
    assert "masks/a.png" in error and "masks/d.png" in error


def test_solid_255_among_masks_with_255_outlines_is_a_second_encoding(tmp_path):
    outlined = make_stripes([0, 1, 2])
    outlined[:, 10] = 255
    assert (
        "two encodings"
        in get_errors(write_mixed_masks(tmp_path, outlined, make_stripes([0, 255])))[0]
    )
    assert not get_errors(write_mixed_masks(tmp_path, outlined, outlined * (outlined == 255)))


@pytest.mark.parametrize(
    ("indices", "colours"), [([0, 1], [BLACK, GREEN]), ([0, 2], [BLACK, GREEN, RED])]
)
def test_palettes_that_disagree_are_read_by_colour_with_the_suggested_setting(
    tmp_path, indices, colours
):
    write_mixed_masks(
        tmp_path,
        add_palette(make_stripes([0, 1]), [BLACK, RED]),
        add_palette(make_stripes(indices), colours),
    )
    (error,) = get_errors(tmp_path)
    names, labels = read_labels(tmp_path, **get_suggested_settings(error)[0])
    assert [names[labels[name][0, -1]] for name in "ad"] == ["c80000", bytes(colours[-1]).hex()]


def test_grey_gif_masks_with_per_file_palettes_are_read_by_level(tmp_path):
    for names, values in (("abc", [0, 1, 255]), ("def", [0, 2, 255])):
        write_pairs(tmp_path, make_stripes(values), mask_template="masks/{}.gif", names=names)
    names, labels = read_labels(tmp_path)
    assert names == ["0", "1", "2"]
    np.testing.assert_array_equal(labels["d"], make_stripes([0, 2, 255]))


def test_transparency_that_separates_classes_is_an_error(tmp_path):
    write_pairs(tmp_path, make_stripes([(*BLACK, 0), (*BLACK, 255), (*RED, 255)]))
    assert "both transparent and opaque" in get_errors(tmp_path)[0]


def write_tiff_masks(root, mask, nodata=None, **options):
    for path in list((write_pairs(root) / "masks").iterdir()):
        path.unlink()
        tags = [(GDAL_NODATA_TAG, "s", 0, nodata)] if nodata else []
        tifffile.imwrite(path.with_suffix(".tif"), mask, extratags=tags, **options)
    return root


@pytest.mark.parametrize(
    ("values", "dtype", "nodata", "expected"),
    [
        ([0, 1, -100], np.int16, "-100", [0, 1, 255]),
        ([0, 1, -1], np.int8, None, [0, 1, 255]),
        ([0, 1, np.nan], np.float32, "nan", [0, 1, 255]),
        ([0, 1, -3.4028235e38], np.float32, "-3.4028235e+38", [0, 1, 255]),
        ([0, 1, 2**32 - 1], np.uint32, "4294967295", [0, 1, 255]),
        ([0, 1, 15], np.uint8, "15", [0, 1, 255]),
        ([0, 1, 2], np.uint8, "0", [0, 1, 2]),  # Rasterizers tag the background as nodata.
        ([0, 255], np.uint8, "255", [0, 1]),
        ([0, 1], bool, None, [0, 1]),  # tifffile tags it min-is-white.
    ],
)
def test_tiff_masks_give_their_stored_values(tmp_path, values, dtype, nodata, expected):
    write_tiff_masks(tmp_path, make_stripes(values, dtype), nodata)
    np.testing.assert_array_equal(read_labels(tmp_path)[1]["a"], make_stripes(expected))


def test_planar_rgb_and_palette_tiff_masks_are_decoded(tmp_path):
    colours = np.moveaxis(make_stripes([BLACK, GREEN, RED]), 2, 0)
    write_tiff_masks(tmp_path / "planar", colours, photometric="rgb", planarconfig="separate")
    mask = add_palette(make_stripes([0, 1, 2]), [BLACK, RED, GREEN])
    write_pairs(tmp_path / "palette", mask, mask_template="masks/{}.tif")
    for name in ("planar", "palette"):
        np.testing.assert_array_equal(read_labels(tmp_path / name)[1]["a"], make_stripes([0, 1, 2]))
    assert list(run_scan(tmp_path / "palette").label_schema.classes.values()) == [BLACK, RED, GREEN]


@pytest.mark.parametrize(
    ("mask", "expected_message"),
    [
        (make_stripes([-2, -1, 0, 1], np.int16), "several negative values"),
        (make_stripes([0, 0.5], np.float32), "not integers"),
        (np.stack([make_stripes([0, 1])] * 2), "stack"),
    ],
)
def test_tiff_masks_without_valid_class_values_are_errors(tmp_path, mask, expected_message):
    assert expected_message in get_errors(write_tiff_masks(tmp_path, mask))[0]


def test_ignoring_unknown_colours_is_suggested_only_if_they_are_rare(tmp_path):
    mask = make_stripes([BLACK, RED, GREEN])
    write_pairs(tmp_path, mask)
    mask[0, :5] = make_pixels(5)
    save_image(tmp_path / "masks/c.png", mask)
    classes = "#000000=soil,#c80000=roof,#00961e=pond"
    (error,) = get_errors(tmp_path, classes=classes)
    labels = read_labels(tmp_path, classes=classes, **get_suggested_settings(error)[0])[1]
    assert np.bincount(labels["c"].ravel())[[0, 1, 2, 255]].tolist() == [259, 264, 240, 5]
    assert "ignore=" not in get_errors(tmp_path, classes=classes.rpartition(",")[0])[0]


def test_per_class_mask_directories_are_merged_with_the_suggested_setting(tmp_path):
    write_pairs(
        tmp_path, make_stripes([0, 255, 0]), mask_template="masks/roof/{}.png", names="abcd"
    )
    write_pairs(
        tmp_path, make_stripes([0, 0, 255]), mask_template="masks/Pond/{}.png", names="cdef"
    )
    (error,) = get_errors(tmp_path)
    names, labels = read_labels(tmp_path, **get_suggested_settings(error)[0])
    assert sorted(names) == ["background", "pond", "roof"]
    actual = [[names[index] for index in labels[name][0, [16, 31]]] for name in "acf"]
    assert actual == [["roof", "background"], ["roof", "pond"], ["background", "pond"]]


def test_index_masks_in_directories_of_class_names_keep_their_values(tmp_path):
    write_pairs(tmp_path, None, mask_template="masks/roof/{}.png", names="abc")
    write_pairs(tmp_path, None, mask_template="masks/pond/{}.png", names="def")
    labels = read_labels(tmp_path, classes="background,roof,pond")[1]
    np.testing.assert_array_equal(labels["d"], make_stripes([0, 1, 2]))


@pytest.mark.parametrize("mask_template", ["1st_manual/{}_manual1.gif", "vessels/{}_training.png"])
def test_field_of_view_masks_are_not_used_as_labels(tmp_path, mask_template):
    image_template = "images/{}_training.tif"
    write_pairs(
        tmp_path, make_stripes([0, 255, 255]), image_template, "mask/{}_training_mask.gif", "123456"
    )
    write_pairs(tmp_path, make_stripes([0, 0, 255]), image_template, mask_template, "123456")
    (error,) = get_errors(tmp_path)
    labels = read_labels(tmp_path, **get_suggested_settings(error)[0])[1]
    np.testing.assert_array_equal(labels["1_training"], make_stripes([0, 0, 1]))


def test_extra_binary_masks_are_merged_unless_most_images_have_them(tmp_path):
    write_pairs(tmp_path, make_stripes([0, 255, 0]), "scan ({}).png", "scan ({})_mask.png")
    Image.fromarray(make_stripes([0, 0, 1], bool)).save(tmp_path / "scan (b)_mask_1.png")
    labels = read_labels(tmp_path)[1]
    np.testing.assert_array_equal(labels["scan (a)"], make_stripes([0, 1, 0]))
    np.testing.assert_array_equal(labels["scan (b)"], make_stripes([0, 1, 1]))
    write_pairs(tmp_path, make_stripes([0, 0, 255]), "scan ({}).png", "scan ({})_mask_2.png")
    assert get_errors(tmp_path)[0].startswith("Most images have several masks")


def test_images_and_masks_in_one_subdirectory_are_paired(tmp_path):
    write_pairs(tmp_path)
    write_pairs(tmp_path, None, "aug/image_{}.png", "aug/mask_{}.png", "12")
    assert {label.shape for label in read_labels(tmp_path)[1].values()} == {SHAPE}
    assert len(read_labels(tmp_path)[1]) == 8


def test_threshold_above_every_value_of_a_mask_is_an_error(tmp_path):
    write_mixed_masks(tmp_path, make_stripes([0, 255]), make_stripes([0, 1]))
    assert "d.png (it holds [0, 1], all below" in get_errors(tmp_path, threshold=128)[0]


def test_binary_masks_in_directories_that_mirror_the_images_are_one_class(tmp_path):
    for name in ("Trout", "Bass"):
        write_pairs(
            tmp_path,
            make_stripes([0, 255]),
            f"{name}/{name}/{{}}.png",
            f"{name}/{name} GT/{{}}.png",
        )
    assert read_labels(tmp_path)[0] == ["background", "foreground"]
