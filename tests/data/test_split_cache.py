"""The split cache: contents, cache keys, errors and side effects."""

import hashlib
import logging
import resource
import threading
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from attnseg import AttnsegError
from attnseg.data.datasets import DATASETS
from attnseg.data.loader import load_training_batches
from attnseg.data.split_cache import open_split
from attnseg.data.transforms import Augmentation
from attnseg.progress import show_progress
from tests.files import make_mask, save_image, write_camvid

CAMVID = DATASETS["camvid"]


def open_train_split(root, dataset=CAMVID):
    return open_split(dataset, str(root), "train")


@pytest.fixture
def root(tmp_path):
    return write_camvid(tmp_path, [("train", 1)])


def test_cached_png_has_pixels_shape_and_hash_of_source_file(root):
    split = open_train_split(root)
    path = split.samples[0].image
    np.testing.assert_array_equal(split[0].image, Image.open(path))
    assert split.shapes == [split[0].label.shape]
    assert split.hashes[0][0] == hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def test_large_split_is_sharded_without_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorflow_datasets.core.shuffle.MAX_MEM_BUFFER_SIZE", 1)
    monkeypatch.setattr("attnseg.data.split_cache._SHARD_PIXELS", 3 * 40 * 56)
    split = open_train_split(write_camvid(tmp_path, [("train", 7)]))
    assert len(list(split._directory.rglob("*.array_record*"))) == 3
    for example, sample in zip(split, split.samples, strict=True):
        np.testing.assert_array_equal(example.image, Image.open(sample.image))


def test_cache_key_depends_on_label_values_but_not_on_class_names(root):
    schema = CAMVID.label_schema

    def get_cache_entry(**changes):
        dataset = replace(CAMVID, label_schema=replace(schema, **changes))
        return open_train_split(root, dataset)._directory

    entry = get_cache_entry()
    renamed_classes = {name.upper(): (0, 0, 0) for name in schema.classes}
    assert get_cache_entry(classes=renamed_classes) == entry
    assert get_cache_entry(label_map=dict(reversed(schema.label_map.items()))) == entry
    assert get_cache_entry(label_map=schema.label_map | {11: 0}) != entry
    assert get_cache_entry(classes=schema.classes | {"extra": (0, 0, 0)}) != entry
    assert get_cache_entry(style="colours") != entry
    assert get_cache_entry(threshold=1) != entry


def test_decoding_error_in_loader_thread_names_source_file(root, monkeypatch):
    split = open_train_split(root)
    monkeypatch.setattr(split, "_data_source", [{"image": b"broken"}])
    with pytest.raises(AttnsegError, match=r"train0\.png"):
        list(load_training_batches(split, Augmentation((8, 8)), 2, 0, range(1)))


def test_transient_system_error_keeps_cache_entry(root):
    split = open_train_split(root)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(AttnsegError) as raised:
            split[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert raised.match("Cannot read .*Too many open files")
    assert split[0].id == "train0"


def test_open_split_is_silent_and_leaves_logging_unconfigured(root, capfd, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(logging.getLogger(), "handlers", [])
        open_train_split(root)[0]
        assert not logging.getLogger().handlers
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("failure", ["invalid mask", "write error"])
def test_failed_preparation_leaves_no_threads(tmp_path, monkeypatch, capsys, failure):
    write_camvid(tmp_path, [("train", 4)])

    def fail_after_first_example(_writer, examples, path):
        next(examples)
        raise OSError("No space left on device")

    if failure == "invalid mask":
        save_image(tmp_path / "trainannot/train1.png", make_mask([99])[1])
    else:
        target = "tensorflow_datasets.core.writer.ShardWriter.write"
        monkeypatch.setattr(target, fail_after_first_example)
    existing_threads = set(threading.enumerate())
    with show_progress(), pytest.raises(AttnsegError) as raised:
        open_train_split(tmp_path)
    # `raised` keeps the stack frames alive, as a notebook does after an error.
    assert raised.match("out of range|No space left")
    assert set(threading.enumerate()) <= existing_threads
    assert "Preparing 4 images of camvid train" in capsys.readouterr().err
