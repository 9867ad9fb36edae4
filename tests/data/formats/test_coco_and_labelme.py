"""Reading COCO and labelme annotations."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from tests.arrays import make_pixels
from tests.files import save_image
from tests.folders import (
    SHAPE,
    assert_errors_start_with,
    get_errors,
    get_split_ids,
    read_labels,
    run_scan,
)

HEIGHT, WIDTH = SHAPE


def make_box_polygon(left, top, right, bottom):
    return [[left, top, right, top, right, bottom, left, bottom]]


def write_coco(path, directory, names, categories, shapes):
    images = [
        {"id": image_id, "file_name": name, "height": HEIGHT, "width": WIDTH}
        for image_id, name in enumerate(names)
    ]
    for name in names:
        file = directory / name.replace("\\", "/")
        save_image(file, make_pixels(*SHAPE, seed=list(str(file).encode())))
    annotations = [
        {"image_id": 0, "category_id": category, "segmentation": shape, "area": area}
        for category, shape, area in shapes
    ]
    category_entries = [
        {"id": category_id, "name": name} for category_id, name in categories.items()
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": category_entries})
    )


def test_coco_polygons_and_both_rle_formats_are_drawn(tmp_path):
    rle_mask = np.zeros(SHAPE, np.uint8, order="F")
    rle_mask[20:, 30:] = 1
    compressed_rle = {"size": list(SHAPE), "counts": coco_mask.encode(rle_mask)["counts"].decode()}
    uncompressed_rle = {"size": list(SHAPE), "counts": [2, 3, HEIGHT * WIDTH - 5]}
    shapes = [
        (7, make_box_polygon(6, 5, 9, 8), 9),
        (3, make_box_polygon(4, 2, 20, 12), 160),
        (7, compressed_rle, 8),
        (3, uncompressed_rle, 3),
    ]
    categories = {0: "things", 3: "car", 7: "wheel"}
    write_coco(
        tmp_path / "result.json", tmp_path, ["images\\a.jpg", "images/b.jpg"], categories, shapes
    )
    (tmp_path / "notes.json").write_text("[1]")

    expected = np.zeros(SHAPE)
    expected[2:12, 4:20] = 1
    expected[2:5, 0] = 1
    expected[5:8, 6:9] = 2
    expected[20:, 30:] = 2
    names, labels = read_labels(tmp_path)
    assert names == ["background", "car", "wheel"]
    assert run_scan(tmp_path).label_schema.values == [0, 3, 7]
    np.testing.assert_array_equal(labels["a"], expected)
    assert not labels["b"].any()


@pytest.mark.parametrize(
    ("document", "directory"),
    [
        ("{}/_annotations.coco.json", "{}"),
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/instances_{}.json", "images"),
    ],
)
def test_coco_splits_are_merged_by_class_name(tmp_path, document, directory):
    for split, categories in (("train", {0: "car", 1: "bus"}), ("val", {0: "Bus", 1: "car"})):
        shapes = [(0, make_box_polygon(0, 0, 4, 4), 16), (1, make_box_polygon(8, 8, 12, 12), 16)]
        (tmp_path / directory.format(split)).mkdir(exist_ok=True)
        write_coco(
            tmp_path / document.format(split),
            tmp_path / directory.format(split),
            [f"{split[0]}.jpg"],
            categories,
            shapes,
        )
    names, labels = read_labels(tmp_path)
    assert get_split_ids(tmp_path) == {"train": ["t"], "val": ["v"]}
    assert [names[labels[image_id][0, 0]].lower() for image_id in "tv"] == ["car", "bus"]


def test_coco_errors_are_all_reported(tmp_path):
    write_coco(
        tmp_path / "a.json",
        tmp_path,
        ["a.jpg", "b.jpg", "c.jpg"],
        {1: "car"},
        [(1, make_box_polygon(0, 0, 4, 4), 16)],
    )
    (tmp_path / "b.jpg").rename(tmp_path / "d.jpg")
    save_image(tmp_path / "c.jpg", make_pixels(5, 6))
    write_coco(tmp_path / "b.json", tmp_path, ["e.jpg"], {1: "car"}, [(1, [], 16)])
    expected = [
        "In b.json, annotation 0 is only a box",
        "d.jpg has no mask",
        "a.json's entry 'b.jpg' has no image",
        "a.json is 32x24, but its image c.jpg is 6x5",
    ]
    assert_errors_start_with(tmp_path, expected)
    (tmp_path / "c.json").write_text('{"shapes": [')  # It may hold the labels of d.jpg.
    assert_errors_start_with(tmp_path, ["Cannot read c.json", expected[0], *expected[2:]])


def write_labelme(root, name, *shapes):
    save_image(root / f"{name}.jpg", make_pixels(*SHAPE, seed=ord(name)))
    shape_entries = [
        {"label": label, "shape_type": kind, "points": points, **extra_fields}
        for label, kind, points, extra_fields in shapes
    ]
    content = {
        "shapes": shape_entries,
        "imagePath": f"{name}.jpg",
        "imageHeight": HEIGHT,
        "imageWidth": WIDTH,
    }
    (root / f"{name}.json").write_text("\ufeff" + json.dumps(content))


def test_labelme_shapes_are_drawn_with_listed_classes(tmp_path):
    Image.new("1", (3, 2), 1).save(png_buffer := io.BytesIO(), "PNG")
    write_labelme(
        tmp_path,
        "a",
        ("road", "rectangle", [[20, 12], [4, 2]], {}),
        ("Car", "polygon", [[6, 5], [9, 5], [9, 8], [6, 8]], {}),
        (
            "__ignore__",
            "mask",
            [[0, 20], [2, 21]],
            {"mask": base64.b64encode(png_buffer.getvalue()).decode()},
        ),
    )
    write_labelme(tmp_path, "b", ("car", "circle", [[16, 12], [16, 20]], {}))
    expected = np.zeros(SHAPE)
    expected[2:13, 4:21] = 2
    expected[5:9, 6:10] = 1
    expected[20:22, :3] = 255
    names, labels = read_labels(tmp_path)
    assert names == ["background", "Car", "road"]
    np.testing.assert_array_equal(labels["a"], expected)
    assert labels["b"].sum() == pytest.approx(np.pi * 8.5**2, rel=0.05)

    (tmp_path / "labels.txt").write_text("__ignore__\n_background_\nroad\ncar")
    assert read_labels(tmp_path)[1]["b"].max() == 2
    write_labelme(tmp_path, "c", ("cra", "point", [[3, 3]], {}))
    assert get_errors(tmp_path)[0].startswith("c.json has shapes of ['cra']")
