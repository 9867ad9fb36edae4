"""Invalid, empty and ambiguous annotations are reported, and never assigned to the wrong image."""

import json

import numpy as np
import pytest

from attnseg.data.band_files import read_sample_image
from tests.arrays import make_pixels
from tests.files import save_image
from tests.folders import (
    SHAPE,
    get_errors,
    get_suggested_settings,
    make_stripes,
    read_labels,
    run_scan,
)

POLYGON = [8, 6, 24, 6, 24, 18, 8, 18]


def write_files(root, files):
    for name in "ab":
        save_image(root / f"images/{name}.png", make_pixels(*SHAPE, seed=ord(name)))
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return root


def make_coco(**changes):
    annotation = {"category_id": 1, "segmentation": [POLYGON], "bbox": [8, 6, 16, 12]}
    return {
        "images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}],
        "categories": [{"id": 1, "name": "roof"}],
        "annotations": [
            annotation | {"id": 6, "image_id": 1},
            annotation | {"id": 7, "image_id": 2} | changes,
        ],
    }


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"image_id": 3}, "whose image_id 3 is undefined"),
        ({"category_id": "roof"}, "whose category_id 'roof'"),
        ({"segmentation": [[x / 32 for x in POLYGON]], "bbox": None}, "in fractions"),
        ({"segmentation": [[x / 2 for x in POLYGON]]}, "its bbox scaled by 0.5 and 0.5"),
        ({"segmentation": [POLYGON[:-1]]}, "x and y coordinates"),
        ({"segmentation": [[*POLYGON, np.inf, 0]]}, "finite number"),
        ({"segmentation": {"size": SHAPE, "counts": [10, 20]}}, "its RLE has 30 pixels"),
    ],
)
def test_invalid_coco_annotation_error_names_annotation_and_cause(tmp_path, changes, cause):
    (error,) = get_errors(write_files(tmp_path, {"c.json": make_coco(**changes)}))
    assert "c.json" in error and "annotation 7" in error and cause in error


@pytest.mark.parametrize(
    "segmentation",
    [[], None, [[]], [[1, 1, 5, 5]], [[x + 99 for x in POLYGON]], {"size": SHAPE, "counts": [768]}],
)
def test_empty_annotation_is_skipped_with_suggested_setting(tmp_path, segmentation):
    write_files(tmp_path, {"c.json": make_coco(segmentation=segmentation)})
    (error,) = get_errors(tmp_path)
    (settings,) = get_suggested_settings(error)
    assert [label.sum() for label in read_labels(tmp_path, **settings)[1].values()] == [192, 0]
    (skipped,) = run_scan(tmp_path, **settings).diagnostics.skipped
    assert skipped.message.startswith("annotation 7 is")


def test_fully_occluded_annotation_is_listed_as_skipped(tmp_path):
    scan = run_scan(write_files(tmp_path, {"c.json": make_coco(image_id=1)}))
    assert [item.message[:12] for item in scan.diagnostics.skipped] == ["annotation 6"]
    assert not scan.diagnostics.errors


@pytest.mark.parametrize(
    ("key", "field"), [("images", "id"), ("images", "file_name"), ("categories", "id")]
)
def test_repeated_coco_ids_and_names_are_errors(tmp_path, key, field):
    content = make_coco()
    content["categories"].append({"id": 2, "name": "pond"})
    content[key][1][field] = content[key][0][field]
    assert get_errors(write_files(tmp_path, {"c.json": content}))[0].startswith("c.json")


def test_annotation_does_not_match_same_name_in_another_split(tmp_path):
    save_image(tmp_path / "train/a.png", make_pixels(*SHAPE))
    save_image(tmp_path / "test/b.png", make_pixels(*SHAPE, seed=1))
    (tmp_path / "train.json").write_text(json.dumps(make_coco()))
    assert "entry 'b.png' has no image" in get_errors(tmp_path)[0]


def test_labelme_image_path_must_match_file_name(tmp_path):
    write_files(tmp_path, {"images/a.json": {"shapes": [], "imagePath": "b.png"}})
    assert "but its imagePath is images/b.png" in get_errors(tmp_path)[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 0 0 1 0 1 1", "class 2 in row 1, which the class list lacks"),
        ("0 8 6 24 6 24 18", "less than or equal to 1.5"),
        ("0 0 0 1 0 1 1 0.9", "odd number of coordinates"),
        ("0 .5 .5 .2 .2", "row 1 is only a box"),
    ],
)
def test_invalid_yolo_row_error_names_file_and_cause(tmp_path, line, cause):
    files = {"labels/a.txt": "0 0 0 1 0 1 1", "labels/b.txt": line, "data.yaml": "names: [roof]"}
    (error,) = get_errors(write_files(tmp_path, files))
    assert "labels/b.txt" in error and cause in error


def test_label_studio_task_with_several_annotations_needs_ground_truth(tmp_path):
    def make_annotation(label):
        value = {"points": [[0, 0], [50, 0], [50, 50], [0, 50]], "polygonlabels": [label]}
        return {"result": [{"value": value}]}

    annotations = [make_annotation("roof"), make_annotation("pond")]
    tasks = [{"data": {"image": f"{name}.png"}, "annotations": annotations} for name in "ab"]
    assert "several annotations" in get_errors(write_files(tmp_path, {"p.json": tasks}))[0]
    annotations[1]["ground_truth"] = True
    assert read_labels(write_files(tmp_path, {"p.json": tasks}))[0] == ["background", "pond"]


def test_cvat_z_order_and_subsets_are_applied(tmp_path):
    shapes = (
        '<polygon label="roof" z_order="2" points="0,0;4,0;4,4;0,4"/>'
        '<ellipse label="pond" z_order="1" cx="4" cy="4" rx="9" ry="9"/>'
    )
    images = [
        f'<image name="{name}.png" subset="{subset}">{shapes}</image>'
        for name, subset in (("a", "Train"), ("b", "Validation"))
    ]
    write_files(tmp_path, {"annotations.xml": f"<annotations>{''.join(images)}</annotations>"})
    names, labels = read_labels(tmp_path)
    assert [names[index] for index in labels["a"][2, [2, 6, 20]]] == ["roof", "pond", "background"]
    assert [sample.id for sample in run_scan(tmp_path).splits["val"]] == ["b"]


def test_nnunet_channel_files_are_stacked_as_bands(tmp_path):
    for case in range(3):
        save_image(tmp_path / f"labelsTr/c{case}.png", make_stripes([0, 1]))
        for channel in range(2):
            save_image(
                tmp_path / f"imagesTr/c{case}_000{channel}.png",
                make_pixels(*SHAPE, seed=case)[..., channel],
            )
    (tmp_path / "dataset.json").write_text('{"labels": {"background": 0, "cell": 1}}')
    dataset = run_scan(tmp_path).make_dataset()
    assert dataset.image_format.channel_count == 2
    image = read_sample_image(dataset.list_samples(None, "all")[1], keeps_alpha=True)
    np.testing.assert_array_equal(image, make_pixels(*SHAPE, seed=1)[..., :2])
    (tmp_path / "imagesTr/c2_0001.png").rename(tmp_path / "imagesTr/c2_0002.png")
    assert "c2_0000.png has the channels" in get_errors(tmp_path)[0]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"c.json": make_coco() | {"annotations": [{"image_id": 1, "category_id": 1}]}},
            "COCO with only boxes",
        ),
        ({"labels/a.txt": "0 0.5 0.5 0.2 0.2"}, "YOLO with only boxes"),
        (
            {"labels/a.txt": "0 0.5 0.5 0.2 0.2 0.1 0.1", "d.yaml": "kpt_shape: [1, 2]"},
            "YOLO keypoints",
        ),
        (
            {"a.xml": '<annotations><image name="a.png"><box label="x"/></image></annotations>'},
            "CVAT with only boxes",
        ),
        ({"a.xml": '<annotations><track id="0"/></annotations>'}, "CVAT for video"),
        ({"a.xml": "<annotation><object><bndbox/></object></annotation>"}, "VOC boxes"),
        ({"via.json": {"a": {"regions": [{"shape_attributes": {}}]}}}, "VGG Image Annotator"),
        ({"train.csv": "ImageId,EncodedPixels\na,1 5"}, "CSV run lengths"),
        ({"labels/a.nii.gz": ""}, "3D volumes"),
        ({"panoptic_val.json": {}, "panoptic_val/a.png": ""}, "COCO panoptic"),
        ({"task-1-annotation-1-by-1-tag-roof-0.png": ""}, "Label Studio brushes without"),
    ],
)
def test_unsupported_format_is_identified(tmp_path, files, expected):
    scan = run_scan(write_files(tmp_path, files))
    assert scan.format.startswith(expected)
    assert expected in scan.diagnostics.errors[0].message


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.json", "[" * 100_000),
        ("c.xml", '<!DOCTYPE a [<!ENTITY x "y">]><annotations>&x;</annotations>'),
    ],
    ids=["nested JSON", "XML entity"],
)
def test_unparsable_annotation_error_names_file(tmp_path, name, text):
    assert get_errors(write_files(tmp_path, {name: text}))[0].startswith(f"Cannot read {name}")


def test_annotation_does_not_match_same_name_in_another_directory(tmp_path):
    for root in (tmp_path / "coco", tmp_path / "labelme"):
        save_image(root / "north/a.png", make_pixels(*SHAPE))
        save_image(root / "north/b.png", make_pixels(*SHAPE, seed=1))
        save_image(root / "south/c.png", make_pixels(*SHAPE, seed=2))
    images = [{"id": 1, "file_name": "north/a.png"}, {"id": 2, "file_name": "east/b.png"}]
    (tmp_path / "coco/c.json").write_text(json.dumps(make_coco() | {"images": images}))
    for name in ("north/a", "south/b"):
        content = {"shapes": [], "imagePath": f"{name[-1]}.png"}
        (tmp_path / f"labelme/{name}.json").write_text(json.dumps(content))
    for name in ("coco", "labelme"):
        errors = get_errors(tmp_path / name)
        assert errors[0].startswith("north/b.png has no mask")
        assert any("has no image" in error for error in errors)


@pytest.mark.parametrize("first_line", ["background", "My survey"])
def test_yolo_class_list_with_extra_first_line_is_rejected(tmp_path, first_line):
    files = {"labels/a.txt": "0 0 0 1 0 1 1", "labels/b.txt": "1 0 0 1 0 1 1"}
    write_files(tmp_path, files | {"classes.txt": f"{first_line}\nroof\npond"})
    assert f"class 0 the name {first_line!r}" in get_errors(tmp_path)[0]


def test_unknown_subset_is_mapped_with_suggested_setting(tmp_path):
    content = make_coco()
    for image, split in zip(content["images"], ("train", "later"), strict=True):
        image["split"] = split
    (error,) = get_errors(write_files(tmp_path, {"c.json": content}))
    scan = run_scan(tmp_path, **get_suggested_settings(error)[0])
    assert [sample.id for sample in scan.splits["test"]] == ["b"]


def test_suggested_split_name_may_contain_backtick(tmp_path):
    content = make_coco()
    for image, split in zip(content["images"], ("train", "a`b"), strict=True):
        image["split"] = split
    (error,) = get_errors(write_files(tmp_path, {"c.json": content}))
    assert "`data.splits` with the value 'a`b=test'" in error


def test_suggested_ignored_class_may_contain_backtick(tmp_path):
    content = make_coco() | {"categories": [{"id": 1, "name": "a`b"}]}
    errors = get_errors(write_files(tmp_path, {"c.json": content}), classes="background,roof")
    assert "`data.ignore` with the value 'a`b'" in errors[0]


@pytest.mark.parametrize("values", [[0, 255], [0, 1, 2]], ids=["binary", "multi-class"])
def test_suggested_mask_directory_may_contain_backtick(tmp_path, values):
    write_files(tmp_path, {})
    for directory in ("roof`s", "pond"):
        for name in "ab":
            save_image(tmp_path / f"masks/{directory}/{name}.png", make_stripes(values))
    (error,) = get_errors(tmp_path)
    assert "`data.masks=pond` or `data.masks` with the value 'roof`s'" in error
