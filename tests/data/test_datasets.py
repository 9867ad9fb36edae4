"""The built-in datasets: layouts, archives, image-mask pairing and invalid files."""

import os
import shutil

import numpy as np
import pytest

from attnseg import AttnsegError
from attnseg.data.datasets import DATASETS
from attnseg.data.datasets.locating import read_ids
from attnseg.data.datasets.voc import VOC, get_train_aug_ids
from attnseg.data.split_cache import open_split
from tests.files import make_mask, save_image, write_camvid, write_cityscapes, write_sbd, write_voc


def read_max_labels(name, root, split):
    examples = open_split(DATASETS[name], str(root), split)
    return {example.id: int(example.label.max()) for example in examples}


def create_archive(directory, member, archive, archive_format):
    archive.parent.mkdir(exist_ok=True)
    created = shutil.make_archive(directory.parent / "temporary", archive_format, directory, member)
    shutil.move(created, archive)
    return archive


def test_train_aug_ids_are_official_and_exclude_val(real_data):
    names = ("voc2012/train", "sbd/train", "voc2012/val", "voc2012/train_aug")
    train, sbd, val, official = (
        read_ids(real_data / f"official-lists/{name}.txt") for name in names
    )
    ids = set(get_train_aug_ids(train, sbd, val))
    assert (len(ids), len(official)) == (8284, 10_582)
    assert ids <= set(official)
    assert not ids & set(val)


def test_real_voc_has_expected_labels_and_colours(real_data):
    split = open_split(DATASETS["voc"], str(real_data / "VOCdevkit"), "val")
    assert len(split) == 54
    assert (split[0].id, np.unique(split[0].label).tolist()) == ("2007_000033", [0, 1, 255])
    assert VOC.label_schema.classes["person"] == (192, 128, 128)
    assert VOC.label_schema.classes["tvmonitor"] == (0, 64, 128)


@pytest.mark.parametrize("subdirectory", ["", "VOCdevkit", "VOCdevkit/VOC2012"])
def test_voc_opens_from_any_directory_level(tmp_path, subdirectory):
    write_voc(tmp_path)
    assert read_max_labels("voc", tmp_path / subdirectory, "train") == {"a": 1, "b": 1}


@pytest.mark.parametrize("sbd_format", ["mat", "converted", "archives"])
def test_train_aug_excludes_val_and_prefers_voc_masks(tmp_path, sbd_format):
    root = tmp_path / "root"
    voc = write_voc(root)
    if sbd_format == "converted":
        for name in "abcde":
            save_image(voc / f"SegmentationClassAug/{name}.png", make_mask([2])[1])
    else:
        write_sbd(root)
    if sbd_format == "archives":
        create_archive(root, "VOCdevkit", tmp_path / "archives/VOCtrainval_11-May-2012.tar", "tar")
        root = create_archive(
            root, "benchmark_RELEASE", tmp_path / "archives/benchmark.tgz", "gztar"
        ).parent
    assert read_max_labels("vocsbd", root, "train_aug") == {"a": 1, "b": 1, "d": 2, "e": 2}
    assert read_max_labels("vocsbd", root, "trainval_aug") == {
        "a": 1,
        "b": 1,
        "c": 1,
        "d": 2,
        "e": 2,
    }


def test_missing_sbd_is_reported(tmp_path):
    write_voc(tmp_path)
    with pytest.raises(AttnsegError, match="SBD is not in"):
        open_split(DATASETS["vocsbd"], str(tmp_path), "train_aug")


def test_cityscapes_opens_from_its_two_archives(tmp_path):
    directory = write_cityscapes(tmp_path / "extracted")
    for package in ("leftImg8bit", "gtFine"):
        create_archive(directory, package, tmp_path / f"archives/{package}_trainvaltest.zip", "zip")
    from_archives = open_split(DATASETS["cityscapes"], str(tmp_path / "archives"), "val")
    from_directory = open_split(DATASETS["cityscapes"], str(directory), "val")
    assert len(from_archives) == 6
    assert from_archives.digest == from_directory.digest


def test_camvid_opens_from_archive_unless_truncated(tmp_path):
    write_camvid(tmp_path / "all/SegNet-Tutorial-master/CamVid")
    archive = create_archive(tmp_path / "all", ".", tmp_path / "master.zip", "zip")
    assert len(open_split(DATASETS["camvid"], str(archive), "val")) == 3
    archive.write_bytes(archive.read_bytes()[:-200])
    with pytest.raises(AttnsegError, match=r"Cannot unpack .*master\.zip"):
        open_split(DATASETS["camvid"], str(archive), "val")


def test_split_list_accepts_bom_crlf_and_any_letter_case(tmp_path):
    (write_voc(tmp_path) / "ImageSets/Segmentation/train.txt").write_bytes(
        b"\xef\xbb\xbfA \r\n\r\nb\r\n"
    )
    assert list(read_max_labels("voc", tmp_path, "train")) == ["a", "b"]


def test_pairing_normalizes_names_and_skips_system_files(tmp_path):
    for image, mask, label in (("z é.JPG", "z e\u0301.png", 3), ("b.jpeg", "b.PNG", 5)):
        save_image(tmp_path / "val" / image, make_mask([label])[0])
        save_image(tmp_path / "valannot" / mask, make_mask([label])[1])
    for system_file in (".DS_Store", "._b.jpg", "Thumbs.db"):
        (tmp_path / "val" / system_file).write_text("not an image")
    assert read_max_labels("camvid", tmp_path, "val") == {"b": 5, "z é": 3}


def test_unpaired_files_are_reported(tmp_path):
    write_camvid(tmp_path)
    (tmp_path / "valannot/val1.png").rename(tmp_path / "valannot/other.png")
    with pytest.raises(AttnsegError, match=r"other\.png has no image; .*val1\.png has no mask"):
        open_split(DATASETS["camvid"], str(tmp_path), "val")


def test_invalid_label_in_last_mask_is_reported(tmp_path):
    write_camvid(tmp_path, [("val", 199)])
    save_image(tmp_path / "val/z.png", make_mask([12])[0])
    save_image(tmp_path / "valannot/z.png", make_mask([12])[1])
    with pytest.raises(AttnsegError, match=r"z\.png has labels out of range"):
        open_split(DATASETS["camvid"], str(tmp_path), "val")


def test_mask_size_mismatch_is_reported(tmp_path):
    save_image(write_camvid(tmp_path) / "valannot/val2.png", make_mask([1], (56, 40))[1])
    with pytest.raises(AttnsegError, match=r"val2\.png is 40x56, but its image .* is 56x40"):
        open_split(DATASETS["camvid"], str(tmp_path), "val")


@pytest.mark.parametrize("file", ["JPEGImages/a.jpg", "SegmentationClass/a.png"])
@pytest.mark.parametrize("kept_fraction", [0, 0.7])
def test_truncated_file_is_reported(tmp_path, file, kept_fraction):
    path = write_voc(tmp_path) / file
    os.truncate(path, int(kept_fraction * path.stat().st_size))
    with pytest.raises(AttnsegError, match=f"Cannot read .*{file}"):
        open_split(DATASETS["voc"], str(tmp_path), "train")


def test_changed_file_with_same_size_and_mtime_invalidates_cache(tmp_path):
    write_camvid(tmp_path, [("val", 1)])
    path = save_image(tmp_path / "valannot/val0.png", make_mask([1])[1], compress_level=0)
    original_status = path.stat()
    assert read_max_labels("camvid", tmp_path, "val") == {"val0": 1}
    save_image(path, make_mask([2])[1], compress_level=0)
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert path.stat().st_size == original_status.st_size
    assert read_max_labels("camvid", tmp_path, "val") == {"val0": 2}


def test_demo_splits_are_disjoint():
    splits = [open_split(DATASETS["demo"], "", name) for name in ("val", "test")]
    assert len({example.image.tobytes() for split in splits for example in split}) == 64


def test_image_hashes_depend_on_content_not_name(tmp_path):
    write_camvid(tmp_path, [("train", 2), ("val", 2)])
    shutil.copy(tmp_path / "train/train1.png", tmp_path / "val/val0.png")
    train = open_split(DATASETS["camvid"], str(tmp_path), "train")
    val = open_split(DATASETS["camvid"], str(tmp_path), "val")
    assert [hashes in train.hashes for hashes in val.hashes] == [True, False]
