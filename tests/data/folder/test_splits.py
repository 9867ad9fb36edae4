"""Reading the splits that a user defined, without ever training on a held-out image."""

import json

import pytest

from attnseg import AttnsegError
from tests.arrays import make_pixels
from tests.files import save_image
from tests.folders import (
    SHAPE,
    get_errors,
    get_split_ids,
    get_suggested_settings,
    make_stripes,
    read_labels,
    run_scan,
    write_pairs,
)

NAMES = [f"{index:03}" for index in range(6)]


def write_split(root, directory, names):
    return write_pairs(
        root, None, f"{directory}/images/{{}}.png", f"{directory}/masks/{{}}.png", names
    )


@pytest.mark.parametrize(
    "directory",
    [
        "testset",
        "TestData",
        "held-out",
        "holdout",
        "unseen",
        "prueba",
        "测试集",
        "test/train",
        "testA",
        "val_test",
        "DUTS-TE",
    ],
)
def test_test_directory_synonyms_are_recognized(tmp_path, directory):
    write_split(write_split(tmp_path, "trainset", "abcd"), directory, "xy")
    assert get_split_ids(tmp_path)["test"] == ["x", "y"]


@pytest.mark.parametrize(
    ("first_directory", "second_directory"),
    [
        ("train", "later"),
        ("train", "site B"),
        ("clinic", "external"),
        ("train", "."),
        ("train", "Bo's site"),
    ],
)
def test_directory_without_a_split_is_an_error_that_suggests_a_setting(
    tmp_path, first_directory, second_directory
):
    write_split(write_split(tmp_path, first_directory, "abcd"), second_directory, "xy")
    (error,) = get_errors(tmp_path)
    settings = get_suggested_settings(error)[0]
    assert get_split_ids(tmp_path, **settings)["test"] == ["x", "y"]


def test_splits_are_inferred_from_file_names(tmp_path):
    write_pairs(tmp_path, names=["train_1", "3", "test_tube_3", "testA_1", "tile_2_test"])
    assert get_split_ids(tmp_path)["test"] == ["testA_1", "tile_2_test"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test.csv", "\ufeffFile Name;Mask\r\n\r\n004.PNG;004_m.png\r\n;\r\n005.png;005_m.png"),
        ("test.csv", ",image_id\n0,4\n1,5"),
        ("TEST.txt", "Test images\n004\n005"),
        ("test.txt", "004,005"),
        ("test.txt", "004.png; 005.png"),
        ("test_ids.json", "[4, 5]"),
        ("test_images_v2.lst", "/other/machine/images/004.jpg\n/other/machine/images/005.jpg"),
        ("holdout.txt", "masks/004.png 1\nmasks/005.png 2"),
        ("splits.csv", "May,,\nSplit,Site,Image\nTrain,1,0\nTRAIN,1,1\nTest,2,4\ntest,2,5"),
        ("metadata.tsv", "000.png\ttrain\n001.png\ttrain\n004.png\ttest\n005.png\ttest"),
        ("metadata.csv", "id,is_test\n000,0\n001,0\n004,1\n005,1"),
        ("metadata.csv", "id,is_valid,test\n0,0,0\n1,1,0\n4,0,1\n5,,1"),
        ("test.csv", ",0\n0,4\n1,5"),
        ("test.jsonl", '{"file": "004.png"}\n{"file": "005.png"}'),
        ("lists/test/ids.txt", "004\n005"),
        ("ImageSets/Main/test.txt", "004\n005"),
        ("split.csv", "train,test\n000,004\n001,005\n002,"),
        ("split.txt", "[train]\n000\n001\n[test]\n004\n005"),
        ("split.txt", "000 train\n001 train\n004 test\n005 test"),
        ("split.yml", "train: [000, 001]\ntest:\n- 004\n- 005"),
        ("info.json", '{"seed": 1, "splits": {"train": ["000", "001"], "test": ["004", "005"]}}'),
        ("info.json", '{"000": "train", "001": "train", "004": "test", "005": "test"}'),
        ("info.json", json.dumps([{"id": i, "set": ("train", "test")[i > 3]} for i in range(6)])),
        ("test.json", json.dumps({"images": [{"id": 1, "file_name": f"00{i}.png"} for i in "45"]})),
    ],
)
def test_split_list_formats_define_the_test_split(tmp_path, name, text):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (write_pairs(tmp_path, names=NAMES) / name).write_text(text)
    splits = get_split_ids(tmp_path)
    assert splits["test"] == NAMES[4:]
    assert {*splits["train"], *splits["val"]} <= set(NAMES[:4])


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"test.txt": "x\ny"}, "none matches an image"),
        ({"val.txt": "Chosen in May\n004"}, "remove it if it is a title"),
        ({"split.csv": "image,split\n000,train\n004,later"}, "data.splits=later=test"),
        ({"split.csv": "image,split\n000,0\n004,0"}, "data.splits=0=test"),
        ({"splits.json": '[{"train": [0], "val": [1]}, {"train": [1], "val": []}]'}, "cannot read"),
        ({"val_fold0.txt": "000", "val_fold1.txt": "001"}, "data.splits=val_fold1.txt=val"),
        ({"external.txt": "004"}, "data.splits=external=test"),
        ({"info.csv": "file,set\n000,train\n004,later"}, "data.splits=later=test"),
        ({"info.json": '{"val": ["000"], "later": ["004"]}'}, "data.splits=later=test"),
        ({"test.yaml": "- [004"}, "Cannot read"),
    ],
)
def test_ambiguous_split_list_is_an_error(tmp_path, files, expected_message):
    write_pairs(tmp_path, names=NAMES)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert expected_message in get_errors(tmp_path)[0]


def test_an_image_in_two_lists_is_not_trained_on(tmp_path):
    write_pairs(tmp_path)
    (tmp_path / "train.txt").write_text("a\nb\nc")
    (tmp_path / "val.txt").write_text("c\nd")
    assert get_split_ids(tmp_path) == {"train": ["a", "b"], "val": ["c", "d"]}
    skipped = [(item.path.name, item.message) for item in run_scan(tmp_path).diagnostics.skipped]
    assert skipped[:2] == [(name, "it is in no split list") for name in ("e.png", "f.png")]


def test_yolo_yaml_assigns_arbitrary_directories_to_splits(tmp_path):
    write_split(write_split(tmp_path, "north", "abc"), "south", "xy")
    (tmp_path / "data.yaml").write_text("train: ../north/images\nval: /content/south/images\ntest:")
    assert get_split_ids(tmp_path) == {"train": ["a", "b", "c"], "val": ["x", "y"]}


def test_unpaired_setting_skips_images_or_labels_them_as_background(tmp_path):
    write_pairs(tmp_path)
    save_image(tmp_path / "images/z.png", make_pixels(*SHAPE))
    (error,) = get_errors(tmp_path)
    assert sorted(read_labels(tmp_path, **get_suggested_settings(error)[0])[1]) == list("abcdef")
    assert not read_labels(tmp_path, unpaired="background")[1]["z"].any()
    write_pairs(tmp_path, make_stripes([1, 2]))
    assert "no class with the value 0" in get_errors(tmp_path, unpaired="background")[0]


@pytest.mark.parametrize(
    "settings", [{"val_share": 0.1}, {"splits": "tpyo=test"}, {"empty_shapes": "skip"}]
)
def test_a_setting_without_an_effect_on_this_data_is_an_error(tmp_path, settings):
    write_split(write_split(tmp_path, "train", "ab"), "val", "c")
    (error,) = get_errors(tmp_path, **settings)
    assert error.startswith(f"`data.{next(iter(settings))}` has no effect")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("info.json", '{"train": 4, "val": 2}'),
        ("test_scores.json", '{"generator": "attnseg", "images": {"000": [], "001": []}}'),
        ("stats.csv", "split,count\ntrain,4\nval,2"),
        ("training_log.csv", "epoch,loss\n1,0.5\n2,0.4\n3,0.3"),
        ("README.txt", "Train\nSome images\nTest\nOthers"),
    ],
)
def test_counts_scores_and_free_text_are_not_read_as_split_lists(tmp_path, name, text):
    (write_pairs(tmp_path, names=NAMES) / name).write_text(text)
    splits = get_split_ids(tmp_path)
    assert sorted(splits["train"] + splits["val"]) == NAMES


def test_no_list_moves_held_out_images_into_training(tmp_path):
    write_split(write_split(tmp_path / "directories", "train", "abc"), "test", "xy")
    (tmp_path / "directories/train.csv").write_text("\n".join("abcxy"))
    (write_pairs(tmp_path / "lists", names="abcxy") / "test.txt").write_text("x")
    (tmp_path / "lists/test_hard.txt").write_text("y")
    for name in ("directories", "lists"):
        splits = get_split_ids(tmp_path / name)
        assert splits["test"] == ["x", "y"]
        assert sorted(splits["train"] + splits["val"]) == ["a", "b", "c"]


@pytest.mark.parametrize("splits", ["test", "=test", "later=val,test"])
def test_splits_item_without_a_name_is_an_error(tmp_path, splits):
    (write_pairs(tmp_path) / "val.txt").write_text("a\nb")
    with pytest.raises(AttnsegError, match="NAME=SPLIT"):
        run_scan(tmp_path, splits=splits)
