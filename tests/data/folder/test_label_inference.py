"""Inferring classes and ignored values from masks, class lists and settings."""

import cv2
import numpy as np
import pytest
from PIL import Image

from attnseg.data.mask_io import encode_mask_image
from tests.arrays import make_pixels
from tests.files import save_image
from tests.folders import (
    BLACK,
    GREEN,
    RED,
    SHAPE,
    add_palette,
    get_errors,
    make_stripes,
    read_labels,
    run_scan,
    write_pairs,
)

VOC_COLOURS = [BLACK, (128, 0, 0), (0, 128, 0), (224, 224, 192)]


@pytest.mark.parametrize(
    ("mask", "expected_classes", "expected_labels"),
    [
        (make_stripes([0, 255]), ["background", "foreground"], [0, 1]),
        (make_stripes([0, 1], bool), ["background", "foreground"], [0, 1]),
        (make_stripes([0, 65_535], np.uint16), ["background", "foreground"], [0, 1]),
        (make_stripes([(0, 0, 0), (255, 255, 255)]), ["background", "foreground"], [0, 1]),
        (make_stripes([0, 1, 255]), ["background", "foreground"], [0, 1, 255]),
        (make_stripes([0, 10, 20]), ["0", "10", "20"], [0, 1, 2]),
        (make_stripes([0, 128, 255]), ["0", "128", "255"], [0, 1, 2]),
        (make_stripes([0, 100, 1000], np.uint16), ["0", "100", "1000"], [0, 1, 2]),
        (make_stripes([1, 2]), ["1", "2"], [0, 1]),
        (
            add_palette(make_stripes([0, 1, 15, 255]), make_pixels(256)),
            ["0", "1", "15"],
            [0, 1, 2, 255],
        ),
        (make_stripes([BLACK, GREEN, RED]), ["#000000", "#00961e", "#c80000"], [0, 1, 2]),
        (make_stripes([(*BLACK, 0), (*RED, 255)]), ["background", "foreground"], [0, 1]),
        (make_stripes(VOC_COLOURS), ["#000000", "#008000", "#800000"], [0, 2, 1, 255]),
    ],
)
def test_classes_are_inferred_without_a_list_and_encode_to_the_original_values(
    tmp_path, mask, expected_classes, expected_labels
):
    names, labels = read_labels(write_pairs(tmp_path, mask))
    assert names == expected_classes
    np.testing.assert_array_equal(labels["a"], make_stripes(expected_labels))

    is_labelled = labels["a"] != 255
    encoded = encode_mask_image(labels["a"] * is_labelled, run_scan(tmp_path).label_schema)
    original = np.asarray(mask)
    if original.ndim == 3:  # An RGB mask of grey pixels is encoded with one channel.
        encoded = encoded.convert("RGB")
        original = original[..., :3]
    np.testing.assert_array_equal(np.asarray(encoded)[is_labelled], original[is_labelled])


CLASS_LISTS = {
    "class_names.txt": "_background_\nfire truck\n=1+1",
    "labels.txt": "__ignore__\n_background_\nfire truck\n=1+1",
    "labelmap.txt": "# label:color_rgb:parts:actions\n"
    "_background_:0,0,0::\nfire truck:128,0,0::\n=1+1:0,128,0::",
    "_classes.csv": "Pixel Value, Class\n0, _background_\n1, fire truck\n2, =1+1",
    "classes.csv": 'Classes;;\n"id";"name";\n"0";"_background_";\n1;"fire truck";\n2;=1+1;\n;;',
    "class_dict.csv": "name,r,g,b\n_background_,0,0,0\nfire truck,128,0,0\n=1+1,0,128,0",
    "classes.txt": "_background_ 0\nfire truck 1\n=1+1 2",
    "label_names.txt": "Category\n_background_\nfire truck\n=1+1",
    "class_dict_seg.csv": "name,id,colour\n_background_,0,#000000\n"
    "fire truck,1,#800000\n=1+1,2,#008000",
    "label_colors.txt": "0 0 0\t_background_\n128 0 0\tfire truck\n0 128 0\t=1+1",
    "id2label.json": '{"0": "_background_",\n"1": "fire truck", "2": "=1+1"}',
}


@pytest.mark.parametrize("name", CLASS_LISTS)
@pytest.mark.parametrize("style", ["grey", "palette", "colours"])
def test_class_lists_of_annotation_tools_apply_to_every_mask_style(tmp_path, name, style):
    indices = make_stripes([2, 0, 1])
    masks = {"grey": indices, "palette": add_palette(indices, VOC_COLOURS)}
    write_pairs(tmp_path, masks.get(style, np.uint8(VOC_COLOURS)[indices]))
    windows_text = "\ufeff" + CLASS_LISTS[name].replace("\n", " \r\n\r\n")
    for file_name, text in ((name, CLASS_LISTS[name]), (name.upper(), windows_text)):
        (tmp_path / file_name).write_text(text)
        names, labels = read_labels(tmp_path)
        assert names == ["_background_", "fire truck", "=1+1"]
        np.testing.assert_array_equal(labels["a"], indices)
        (tmp_path / file_name).unlink()


@pytest.mark.parametrize(
    ("values", "settings", "expected_classes", "expected_labels"),
    [
        ([0, 255], {"classes": "sky,cloud"}, ["sky", "cloud"], [0, 1]),
        ([0, 255], {"classes": "0=sky,1=cloud"}, ["sky", "cloud"], [0, 1]),
        (
            [0, 10, 20],
            {"classes": "grade 1,grade 2,grade 3"},
            ["grade 1", "grade 2", "grade 3"],
            [0, 1, 2],
        ),
        (
            [0, 1, 2],
            {"classes": "background,1 euro,2 euro"},
            ["background", "1 euro", "2 euro"],
            [0, 1, 2],
        ),
        ([0, 1, 2], {"classes": "dog 2,cat 1,soil 0"}, ["dog", "cat", "soil"], [2, 1, 0]),
        ([0, 255], {"classes": "road,background"}, ["background", "road"], [0, 1]),
        ([0, 50, 255], {"classes": "a,b,c"}, ["a", "b", "c"], [0, 1, 2]),
        ([0, 2, 255], {"classes": "a,b,c"}, ["a", "b", "c"], [0, 2, 255]),
        ([0, 1, 2], {"classes": "1=a,2=b"}, ["background", "a", "b"], [0, 1, 2]),
        ([0, 1, 2], {"classes": "a,b,Void"}, ["a", "b"], [0, 1, 255]),
        ([0, 1, 2], {"classes": "a,b,c", "ignore": "B"}, ["a", "c"], [0, 255, 1]),
        ([0, 1, 255], {"classes": "0=a,1=b,255=B"}, ["a", "b"], [0, 1, 1]),
        ([0, 1, 2, 255], {"ignore": "0"}, ["1", "2"], [255, 0, 1, 255]),
        ([0, 1, 255], {"ignore": "none"}, ["0", "1", "255"], [0, 1, 2]),
        ([0, 200, 255], {"ignore": "255"}, ["background", "foreground"], [0, 1, 255]),
        ([3, 200, 255], {"threshold": 128}, ["background", "foreground"], [0, 1, 1]),
    ],
)
def test_settings_determine_classes_and_ignored_values(
    tmp_path, values, settings, expected_classes, expected_labels
):
    names, labels = read_labels(write_pairs(tmp_path, make_stripes(values)), **settings)
    assert names == expected_classes
    np.testing.assert_array_equal(labels["a"], make_stripes(expected_labels))


def test_ade20k_class_list_ignores_value_0(tmp_path):
    for split in ("training", "validation"):
        write_pairs(
            tmp_path, None, f"images/{split}/{{}}.jpg", f"annotations/{split}/{{}}.png", [split]
        )
    (tmp_path / "objectInfo150.txt").write_text(
        "Idx\tRatio\tTrain\tVal\tName\n1\t0.1576\t11664\t1172\twall\n"
        "2\t0.1072\t6046\t612\tbuilding, edifice\n3\t0.0878\t8265\t796\tsky\n"
    )
    names, labels = read_labels(tmp_path)
    assert names == ["wall", "building, edifice", "sky"]
    np.testing.assert_array_equal(labels["training"], make_stripes([255, 0, 1]))
    assert run_scan(tmp_path).label_schema.values == [1, 2, 3]


def add_small_square(mask, value):
    mask = mask.copy()
    mask[:3, :3] = value
    return mask


@pytest.mark.parametrize(
    ("common_mask", "last_mask", "settings", "expected_message"),
    [
        (make_stripes([0, 1, 2]), make_stripes([0, 3]), {"classes": "a,b,c"}, "3 in 384 pixels"),
        (make_stripes([0, 1]), make_stripes([0, 7]), {"classes": "a,b,c"}, "7 in 384 pixels"),
        (make_stripes([0, 1, 2]), make_stripes([0, 7]), {}, "7 in 384 pixels"),
        (make_stripes([0, 1]), make_stripes([0, 256], np.uint16), {}, "256 in 384 pixels"),
        (
            make_stripes([0, 255]),
            add_small_square(make_stripes([0, 255]), 128),
            {},
            "128 in 9 pixels",
        ),
        (
            make_stripes([0, 255]),
            cv2.blur(make_stripes([0, 255]), (3, 3)),
            {},
            "85 in 24 pixels, 170 in",
        ),
        (
            make_stripes([BLACK, RED]),
            add_small_square(make_stripes([BLACK, RED]), GREEN),
            {},
            "#00961e in 9 pixels",
        ),
        (
            make_stripes([BLACK, RED]),
            make_stripes([BLACK, GREEN]),
            {"classes": "#000000=a,#c80000=b"},
            "#00961e in 384",
        ),
    ],
)
def test_unknown_value_is_reported_with_its_file_and_pixel_count(
    tmp_path, common_mask, last_mask, settings, expected_message
):
    write_pairs(write_pairs(tmp_path, common_mask), last_mask, names="z")
    (error,) = get_errors(tmp_path, **settings)
    assert error.startswith(f"masks/z.png has labels out of range: {expected_message}")


@pytest.mark.parametrize(
    ("masks", "expected_message"),
    [
        (
            [make_stripes([0, 1]), make_stripes([0, 255])],
            "data.classes=0=background,1=class1,255=class1",
        ),
        ([make_stripes([0, 90, 255])] * 2, "data.ignore=255"),
        ([make_stripes([0])] * 2, "fewer than two classes"),
        (
            [
                add_palette(make_stripes([0, 1]), colours)
                for colours in ([BLACK, RED], [RED, BLACK])
            ],
            "data.classes=#",
        ),
    ],
)
def test_ambiguous_masks_are_an_error_with_a_hint(tmp_path, masks, expected_message):
    for names, mask in zip(("abc", "def"), masks, strict=True):
        write_pairs(tmp_path, mask, names=names)
    (error,) = get_errors(tmp_path)
    assert expected_message in error


def test_names_are_not_assigned_in_order_to_values_with_a_gap(tmp_path):
    write_pairs(tmp_path, make_stripes([0, 1, 3]))
    errors = get_errors(tmp_path, classes="background,cat,dog")
    assert len(errors) == 6
    assert "out of range: 3 in" in errors[0]


def test_binary_masks_mix_with_one_bit_masks_and_thresholded_jpegs(tmp_path):
    write_pairs(
        write_pairs(tmp_path, make_stripes([0, 255])), make_stripes([0, 1], bool), names="y"
    )
    np.testing.assert_array_equal(read_labels(tmp_path)[1]["y"], make_stripes([0, 1]))
    write_pairs(tmp_path, make_stripes([255, 0, 255]), mask_template="masks/{}.jpg", names="z")
    assert "data.threshold=128" in get_errors(tmp_path)[0]
    np.testing.assert_array_equal(
        read_labels(tmp_path, threshold=128)[1]["z"], make_stripes([1, 0, 1])
    )


def test_conflicting_malformed_and_utf16_class_lists_are_errors(tmp_path):
    write_pairs(tmp_path)
    for directory, text in (("images", "0,a\n1,b\n2,c"), ("masks", "0,a\n1,c\n2,b")):
        (tmp_path / directory / "_classes.csv").write_text(text)
    assert "give different classes" in get_errors(tmp_path)[0]
    (tmp_path / "masks/_classes.csv").write_text("0,a\n1,b\n2,c\nd")
    assert "_classes.csv has the line 'd'" in get_errors(tmp_path)[0]
    (tmp_path / "masks/_classes.csv").write_text("0,a", "utf-16")
    assert "_classes.csv is not UTF-8" in get_errors(tmp_path)[0]


def test_300_classes_keep_their_values(tmp_path):
    values = np.arange(300, dtype=np.uint16)[:, None].repeat(SHAPE[1], 1)
    for seed in range(2):
        save_image(tmp_path / f"{seed}.png", make_pixels(*values.shape, seed=seed))
        save_image(tmp_path / f"{seed}_mask.png", values)
    names, labels = read_labels(tmp_path)
    assert len(names) == 300
    np.testing.assert_array_equal(labels["0"], values)
    encode_mask_image(labels["0"], run_scan(tmp_path).label_schema).save(tmp_path / "out.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "out.png"), values)
