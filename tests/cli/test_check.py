"""The `check` command and its JSON output."""

import json
import runpy

import pytest

from attnseg.cli.main import main
from tests.folders import get_suggested_settings, make_stripes, write_pairs

JSON_KEYS = {"format", "channel_count", "classes", "ignored_pixels", "splits", "skipped", "errors"}
NAMED_COUNTS = {"background": 42_752, "roof": 4_800, "pond": 1_600}
NUMBERED_COUNTS = dict(zip("012", NAMED_COUNTS.values(), strict=True))
BINARY_COUNTS = {"background": 44_352, "foreground": 4_800}
# For each case of input_cases.py: the expected pixel count of each class, or None if the data
# must be rejected, and other expected fields of the JSON. "settings" is the number of settings
# that the first error must suggest, and with which the check is repeated.
INPUT_CASES = {
    "16bit_rgb_tiffs": (NUMBERED_COUNTS, {"channel_count": 3}),
    "12bit_images_with_hot_pixel": (NUMBERED_COUNTS, {"channel_count": 1}),
    "multiband_geotiffs": (NUMBERED_COUNTS, {"channel_count": 4}),
    "georeferenced_tiffs": (NUMBERED_COUNTS, {}),
    "nnunet_test_split": ({"background": 64_128, "tumour": 7_200, "stroma": 2_400}, {"test": 4}),
    "nnunet_ignore_label": ({"background": 42_752, "tumour": 4_800}, {"ignored_pixels": 1_600}),
    "per_file_palettes": ({"000000": 45_952, "ff0000": 2_400, "00ff00": 800}, {"settings": 1}),
    "min_is_white_masks": (BINARY_COUNTS, {}),
    "yaml_split_list": (NUMBERED_COUNTS, {"test": 2}),
    "field_of_view_masks": (BINARY_COUNTS, {"settings": 1}),
    "several_masks_per_image": ({"background": 43_952, "foreground": 5_200}, {}),
    "negative_nodata_masks": (BINARY_COUNTS | {"background": 42_752}, {"ignored_pixels": 1_600}),
    "augmented_subfolder": ({"background": 55_440, "foreground": 6_000}, {}),
    "yolo_polygons": (NAMED_COUNTS, {"format": "YOLO polygons", "train": 6, "val": 2}),
    "cvat_xml": (NAMED_COUNTS, {"format": "CVAT XML"}),
    "label_studio_brushes": (NAMED_COUNTS, {"format": "Label Studio"}),
    "flat_coco_polygons": (NAMED_COUNTS, {"format": "COCO"}),
    "coco_string_ids": (NAMED_COUNTS, {}),
    "coco_point_pairs": (NAMED_COUNTS, {}),
    "labelme_without_size": (NAMED_COUNTS, {"format": "labelme"}),
    "stray_colour_mask": (
        NAMED_COUNTS | {"background": 42_732},
        {"settings": 1, "ignored_pixels": 20},
    ),
    "class_table_with_description": (NAMED_COUNTS, {}),
    "class_list_with_title": (None, {}),
    "unrecognised_split_directory": (NUMBERED_COUNTS, {"train": 4, "val": 2, "test": 2}),
    "mixed_grey_and_colour_masks": (None, {}),
    "mixed_binary_and_index_masks": (None, {}),
    "mask_directory_per_class": (
        {"background": 45_952, "roof": 2_400, "pond": 800},
        {"settings": 1},
    ),
    "augmented_copies": ({name: 3 * count for name, count in NUMBERED_COUNTS.items()}, {}),
}


def run_check(root, output_directory, **settings):
    path = output_directory / "check.json"
    flags = [f"--config.data.{name}={value}" for name, value in settings.items()]
    exit_status = main(["check", str(root), f"--json={path}", f"--sheet={path}.html", *flags])
    result = json.loads(path.read_text())
    assert result.keys() >= JSON_KEYS
    assert exit_status == bool(result["errors"])
    assert all(error.keys() == {"path", "message"} for error in result["errors"])
    return result


def test_the_json_accounts_for_every_pixel_and_file(tmp_path, capsys):
    root = write_pairs(tmp_path / "data", make_stripes([0, 0, 1, 255]))
    for name in ("notes.pdf", ".DS_Store"):
        (root / name).write_text("?")
    result = run_check(root, tmp_path, classes="soil,crop,weed")
    assert result["classes"] == {"soil": 6 * 384, "crop": 6 * 192, "weed": 0}
    assert (result["ignored_pixels"], result["channel_count"]) == (6 * 192, 3)
    assert result["splits"] == {"train": 5, "val": 1, "test": 0}
    assert [item["path"] for item in result["skipped"]] == [
        f"{root}/.DS_Store",
        f"{root}/notes.pdf",
    ]
    assert f"Format: {result['format']}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["missing", "empty", "archive.zip"])
def test_the_json_is_written_when_nothing_can_be_read(tmp_path, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "archive.zip").write_text("?")
    result = run_check(tmp_path / name, tmp_path)
    assert [error["path"] for error in result["errors"]] == [str(tmp_path / name)]
    assert result["splits"] == {"train": 0, "val": 0, "test": 0}


def test_outputs_overwrite_neither_an_annotation_file_nor_each_other(tmp_path):
    path = write_pairs(tmp_path) / "annotations.json"
    path.write_text("[]")
    assert main(["check", str(tmp_path), f"--json={path}", f"--sheet={tmp_path}/s.html"]) == 1
    assert path.read_text() == "[]"
    flags = [f"--json={tmp_path}/images/../out", f"--sheet={tmp_path}/out"]
    assert main(["check", str(tmp_path), *flags]) == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("case", INPUT_CASES)
def test_input_cases_give_the_expected_pixel_counts(real_data, tmp_path, case):
    runpy.run_path(str(real_data.parent / "input_cases.py"))[f"write_{case}"](tmp_path / "data")
    result = run_check(tmp_path / "data", tmp_path)
    expected_classes, expected_fields = INPUT_CASES[case]
    if "settings" in expected_fields:
        settings = get_suggested_settings(result["errors"][0]["message"])[0]
        result = run_check(tmp_path / "data", tmp_path, **settings) | {"settings": len(settings)}
    assert bool(result["errors"]) == (expected_classes is None)
    assert result["classes"] == (expected_classes or {})
    assert expected_fields.items() <= (result | result["splits"]).items()
