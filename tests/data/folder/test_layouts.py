"""Pairing images with masks in common directory layouts."""

import os
import shutil

import pytest

from tests.arrays import make_pixels
from tests.files import save_image
from tests.folders import (
    SHAPE,
    assert_errors_start_with,
    get_errors,
    get_split_ids,
    get_suggested_settings,
    make_stripes,
    read_labels,
    run_scan,
    write_pairs,
)


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("image/{}.png", "label/{}.png"),
        ("Images/{}.JPG", "Masks/{}.PNG"),
        ("{}.jpg", "{}_mask.png"),
        ("{}.jpg", "{}.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("img/image_{}.tif", "gt/mask_{}.tif"),
        ("tiles/{}.bmp", "ground_truth/{}_L.png"),
        (
            "road-segmentation.v1/valid/{}_jpg.rf.0f.jpg",
            "road-segmentation.v1/valid/{}_jpg.rf.0f_mask.png",
        ),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("case {}/images/0.png", "case {}/masks/0.png"),
        ("{}_json/img.png", "{}_json/label.png"),
        ("images/{} é.webp", "masks/{} e\u0301.png"),
        ("images/face_mask_{}.jpg", "labels/FACE_MASK_{}.png"),
        ("photos/{}.jpg", "annotations/trimaps/{}.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("JPEGImages/frames/{}.jpg", "SegmentationClass/frames/{}.png"),
        ("images/preview/instance_{}.jpg", "masks/preview/instance_{}.png"),
        ("imagesTr/c_{}_0000.png", "labelsTr/c_{}.png"),
        ("leftImg8bit/{}_leftImg8bit.png", "gtFine/{}_gtFine_labelIds.png"),
        ("images/{}_training.tif", "1st_manual/{}_manual1.gif"),
    ],
)
def test_images_and_masks_are_paired_by_name(tmp_path, image_template, mask_template):
    names = ("1", "10", "2", "x", "y")
    for index, name in enumerate(names):
        write_pairs(tmp_path, make_stripes([0, 1 + index]), image_template, mask_template, [name])
    for unrelated_name in (".DS_Store", "._1.jpg", "Thumbs.db", "README.txt"):
        (tmp_path / image_template.format(1)).with_name(unrelated_name).write_text("text")
    for ignored_directory in (
        "SegmentationObject",
        "SegmentationClassVisualization",
        "__MACOSX/images",
        ".git",
    ):
        save_image(tmp_path / ignored_directory / "1.png", make_pixels(*SHAPE))
    samples = run_scan(tmp_path).make_dataset().list_samples(None, "all")
    assert {(sample.image, sample.mask) for sample in samples} == {
        (tmp_path / image_template.format(name), tmp_path / mask_template.format(name))
        for name in names
    }


@pytest.mark.parametrize(
    ("image_template", "mask_template", "splits"),
    [
        ("S/images/{}.png", "S/masks/{}.png", ("train", "val", "test")),
        ("images/S/{}.jpg", "annotations/S/{}.png", ("training", "validation")),
        ("S/{}.jpg", "S/{}_mask.png", ("Train", "valid", "test")),
        ("S_images/{}.png", "S_masks/{}.png", ("train", "val")),
        ("S/{}.png", "Sannot/{}.png", ("train", "val", "test")),
        ("img_dir/S/{}.png", "ann_dir/S/{}.png", ("train", "val")),
    ],
)
def test_split_directories_may_repeat_file_names(tmp_path, image_template, mask_template, splits):
    for split in splits:
        write_pairs(
            tmp_path,
            None,
            image_template.replace("S", split),
            mask_template.replace("S", split),
            "ab",
        )
    scan = run_scan(tmp_path)
    assert not scan.diagnostics.errors
    for split, samples in zip(splits, scan.splits.values(), strict=True):
        assert [sample.mask for sample in samples] == [
            tmp_path / mask_template.replace("S", split).format(name) for name in "ab"
        ]
    assert len(read_labels(tmp_path)[1]) == 2 * len(splits)


@pytest.mark.parametrize(
    "text",
    [b"a\nb\n", b"\xef\xbb\xbf\r\nA \r\n\r\nB", b"images/a.png masks/a.png\nimages\\b.png\n"],
)
def test_voc_split_lists_select_images_and_report_invalid_rows(tmp_path, text):
    list_directory = write_pairs(tmp_path) / "ImageSets/Segmentation"
    list_directory.mkdir(parents=True)
    (list_directory / "Train.TXT").write_bytes(text)
    (list_directory / "val.txt").write_text("c\nd")
    (tmp_path / "masks/f.png").unlink()
    assert get_split_ids(tmp_path) == {"train": ["a", "b"], "val": ["c", "d"]}
    (list_directory / "val.txt").write_text("c\nf\nz")
    expected = [
        "ImageSets/Segmentation/val.txt lists 'z', which matches 0 images",
        "images/f.png has no mask. Add its mask, or skip such images",
    ]
    assert_errors_start_with(tmp_path, expected)


def test_one_scan_reports_every_error(tmp_path):
    write_pairs(tmp_path, names="abcdefghi")
    (tmp_path / "classes.txt").write_text("sky\nroad\ncar")
    (tmp_path / "masks/b.png").rename(tmp_path / "masks/z.png")
    save_image(tmp_path / "masks/c.png", make_stripes([0, 1])[:, :-1])
    os.truncate(tmp_path / "images/d.png", 200)
    save_image(tmp_path / "masks/e.png", make_stripes([0, 3]))
    (tmp_path / "masks/f.png").unlink()
    save_image(tmp_path / "masks/f.jpg", make_stripes([0, 1]))
    (tmp_path / "images/g.png").unlink()
    (tmp_path / "images/g.png").symlink_to("nowhere")
    expected = [
        "images/b.png has no mask",
        "masks/z.png has no image",
        "masks/c.png is 31x24, but its image images/c.png is 32x24",
        "Cannot read images/d.png",
        "masks/f.jpg is a JPEG",
        "Cannot read images/g.png",
        "masks/e.png has labels out of range: 3 in 384 pixels",
    ]
    assert_errors_start_with(tmp_path, expected)


def test_settings_select_among_ambiguous_directories(tmp_path):
    write_pairs(tmp_path, None, "A/{}.png", "B/{}.png")
    assert "masks" in get_suggested_settings(get_errors(tmp_path)[0])[1]
    assert read_labels(tmp_path, masks="B")[0] == ["0", "1", "2"]
    write_pairs(tmp_path, make_stripes([0, 1]), "A/{}.png", "masks_fine/{}.png")
    write_pairs(tmp_path, make_stripes([0, 1]), "A/{}.png", "masks_coarse/{}.png")
    suggestions = get_suggested_settings(" ".join(get_errors(tmp_path, images="A")))
    assert {"masks": "masks_coarse"} in suggestions
    assert {"masks": "masks_fine"} in suggestions
    assert len(read_labels(tmp_path, images="A", masks="masks_fine")[0]) == 2


def test_archive_matches_directory_and_skips_runs_and_unlabelled_test_images(tmp_path):
    root = write_pairs(tmp_path / "data", None, "train/images/{}.png", "train/masks/{}.png")
    save_image(root / "test/images/q.png", make_pixels(*SHAPE))
    for name in ("run.json", "events/1", "predictions.png"):
        save_image(root / "runs/a" / name, make_pixels(*SHAPE), format="PNG")
    archive = shutil.make_archive(tmp_path / "packed", "zip", root)
    assert get_split_ids(archive) == get_split_ids(root)
    assert sorted(read_labels(root)[1]) == list("abcdef")


def test_duplicate_across_splits_is_detected_in_another_file_format(tmp_path):
    for split in ("train", "val"):
        write_pairs(tmp_path, None, f"{split}/{{}}.png", f"{split}/{{}}_mask.png", "ab")
    save_image(tmp_path / "train/a.png", make_pixels(*SHAPE))
    (tmp_path / "val/b.png").unlink()
    save_image(tmp_path / "val/b.bmp", make_pixels(*SHAPE))
    assert run_scan(tmp_path).duplicates == [
        f"{tmp_path}/train/a.png (train) has the same pixels as {tmp_path}/val/b.bmp (val)"
    ]


def test_real_membrane_roboflow_and_voc_exports_are_read(real_data):
    names, labels = read_labels(real_data / "membrane")
    assert (len(names), len(labels)) == (2, 12)
    assert not any((label == 255).any() for label in labels.values())
    (error,) = get_errors(real_data / "roboflow")
    assert error.startswith("valid/frame_0113_jpg.rf.") and "is 1920x1080" in error
    assert list(run_scan(real_data / "roboflow").label_schema.classes)[:3] == [
        "background",
        "Road",
        "bin",
    ]
    assert [len(split) for split in get_split_ids(real_data / "VOCdevkit").values()] == [46, 54]
