"""Generating a validation split that is reproducible and free of near-duplicates."""

import shutil

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from attnseg.data.folder.holdout import assign_groups
from attnseg.data.folder.scan import scan_dataset
from attnseg.data.folder.types import DataSettings, ResumedRun
from tests.arrays import make_pixels
from tests.files import save_image
from tests.folders import SHAPE, get_split_ids, run_scan, write_pairs

NEW_NAMES = [f"new{index}" for index in range(40)]


def make_singleton_groups(count):
    return {str(index): str(index) for index in range(count)}


def replace_image_content(root):
    for seed, path in enumerate(sorted((root / "images").iterdir())):
        save_image(path, make_pixels(*SHAPE, seed=seed))


def test_split_is_independent_of_earlier_scans_the_cache_and_the_root(tmp_path, monkeypatch):
    root = tmp_path / "data"
    run_scan(write_pairs(root, names="ab"))
    run_scan(write_pairs(root, names=NEW_NAMES))
    replace_image_content(root)
    splits = get_split_ids(root)
    assert get_split_ids(root) == splits
    monkeypatch.setenv("ATTNSEG_CACHE", str(tmp_path / "empty_cache"))
    assert get_split_ids(shutil.copytree(root, tmp_path / "copy")) == splits


def test_added_images_and_copies_do_not_reassign_existing_images(tmp_path):
    old_splits = get_split_ids(write_pairs(tmp_path, names=NEW_NAMES))
    write_pairs(tmp_path, names="abcdefghij")
    for names in old_splits.values():
        for directory in (tmp_path / "images", tmp_path / "masks"):
            shutil.copy(directory / f"{names[0]}.png", directory / f"copy {names[0]}.png")
    new_splits = get_split_ids(tmp_path)
    for split, names in old_splits.items():
        assert {*names, f"copy {names[0]}"} <= set(new_splits[split])
    assert 6 <= len(new_splits["val"]) <= 15


def test_resumed_run_keeps_its_stored_split(tmp_path):
    old_scan = run_scan(write_pairs(tmp_path, names="ab"))
    assert sorted(old_scan.generated_split.values()) == ["train", "val"]
    inverse = {"train": "val", "val": "train"}
    stored_split = {name: inverse[split] for name, split in old_scan.generated_split.items()}
    resumed = ResumedRun(stored_split, old_scan.image_format)
    for added_names in ([], NEW_NAMES):
        write_pairs(tmp_path, names=added_names)
        scan = scan_dataset(str(tmp_path), DataSettings(), resumed=resumed)
        assert stored_split.items() <= scan.generated_split.items()
        assert len(scan.generated_split) == 2 + len(added_names)


@given(st.integers(2, 300), st.integers(0, 300), st.floats(0.05, 0.6))
def test_assign_groups_bounds_the_val_count_and_keeps_a_stored_split(count, added_count, fraction):
    assignment = assign_groups(make_singleton_groups(count), fraction, {})
    val_count = list(assignment.values()).count("val")
    assert 0 < val_count < count
    assert val_count <= max(1, 1.5 * fraction * count)
    extended = assign_groups(make_singleton_groups(count + added_count), fraction, assignment)
    assert assignment.items() <= extended.items()


def test_assign_groups_is_stable_as_a_large_data_set_grows():
    small, large = (assign_groups(make_singleton_groups(count), 0.2, {}) for count in (100, 500))
    assert small.items() <= large.items()


def test_roboflow_augmentations_stay_in_one_split(tmp_path):
    write_pairs(tmp_path, names=[f"{index}_jpg.rf.{copy}" for index in range(10) for copy in "abc"])
    train, val = (
        {name.split(".")[0] for name in names} for names in get_split_ids(tmp_path).values()
    )
    assert len(train) + len(val) == 10


def make_scene(seed, shape=(96, 400)):
    """Make a smooth random panorama, whose overlapping crops act as video frames."""
    coarse = make_pixels(shape[0] // 12, shape[1] // 12, seed=seed)
    return np.asarray(Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.BICUBIC))


def write_images(root, images):
    for name, image in images.items():
        save_image(root / f"images/{name}.jpg", np.ascontiguousarray(image))
        save_image(root / f"masks/{name}.png", (image[..., 0] > 128).astype(np.uint8))
    return root


def test_copies_and_adjacent_frames_stay_in_one_split(tmp_path):
    images = {}
    for index in range(12):
        scene = make_scene(index)
        frame = scene[:, :128]
        resized = np.asarray(Image.fromarray(frame).resize((64, 48)))
        views = (frame, frame[:, ::-1], np.rot90(frame), resized, scene[:, 2:130], scene[:, 4:132])
        images |= {f"{number}_{index}": view for number, view in enumerate(views)}
    splits = get_split_ids(write_images(tmp_path, images))
    train, val = ({name.split("_")[1] for name in names} for names in splits.values())
    assert len(train) + len(val) == 12
    assert 2 <= len(val) <= 3


def test_single_video_is_split_by_time_with_a_gap(tmp_path):
    scene = make_scene(0)
    scan = run_scan(
        write_images(tmp_path, {f"f{i}": scene[:, 2 * i :][:, :128] for i in range(30)})
    )
    train, val = ([int(sample.id[1:]) for sample in split] for split in scan.splits.values())
    assert sorted(val) == list(range(24, 30))
    assert 10 < max(train) < 23
    assert len(scan.diagnostics.skipped) == 24 - len(train)


def test_adjacent_camvid_frames_are_not_in_different_splits(real_data, tmp_path):
    for path in sorted((real_data / "camvid/val").iterdir())[:20]:
        for role, source in (
            ("images", path),
            ("masks", path.parents[1] / f"valannot/{path.stem}.png"),
        ):
            (tmp_path / role).mkdir(exist_ok=True)
            (tmp_path / role / source.name).symlink_to(source)
    train, val = ([int(name[-5:]) for name in names] for names in get_split_ids(tmp_path).values())
    assert min(val) - max(train) > 2 * 2  # Frames are numbered in steps of 2.
