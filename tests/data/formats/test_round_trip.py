"""Round-trips random labels through every annotation format, and fuzzes the readers.

To fuzz for longer, set ATTNSEG_FUZZ_SECONDS to the time for each kind of file.
"""

import itertools
import json
import os
import re
import shutil
import time

import numpy as np
import pytest

from attnseg.data.mask_io import read_mask
from tests.annotation_writers import WRITERS, choose_option, make_scenes, write_mask_directories
from tests.folders import run_scan

FUZZ_SECONDS = float(os.environ.get("ATTNSEG_FUZZ_SECONDS", 0))
MIN_FUZZ_DATASETS = 8
FUZZED_FORMATS = ["nnU-Net", "COCO", "labelme", "YOLO polygons", "CVAT XML", "Label Studio"]
NUMBER_TOKENS = [b"-1", b"0", b"0.5", b"65536", b"1e30", b"1e400", b"9" * 30, b"9" * 5000]
JSON_TOKENS = [b"NaN", b"-Infinity", b"null", b"true", b"[]", b"{}", b'""', b"[[]]", b"[1,2,3]"]
DELIMITER_TOKENS = [b"", b"\n", b",", b";", b"\t", b'"', b"#", b":", b"..", b"/", b"\\"]
KEYWORD_TOKENS = [b"train", b"test", b"split", b"name", b"id", b"colour", b"*a", b"&a", b"<a>"]
UNICODE_TOKENS = [b"\0", b"\xff", "²".encode(), "٣".encode(), b"\\ud800", b"\\u0000"]
LONG_TOKENS = [b"x" * 5000, b"[" * 3000]
TOKENS = (
    NUMBER_TOKENS + JSON_TOKENS + DELIMITER_TOKENS + KEYWORD_TOKENS + UNICODE_TOKENS + LONG_TOKENS
)
SPLIT_FILES = [
    ("test.txt", "images/{0}.png masks/{0}.png\n{1}\n"),
    ("splits.csv", "image;split;size\n{0};test;1\n{1};train;2\n{2};val;3\n"),
    ("metadata.csv", "id,is_valid\n{0},True\n{1},False\n"),
    ("split.json", '{{"train": ["{0}", "{1}"], "val": ["{2}"]}}'),
    ("split.json", '[{{"file": "{0}", "set": "train"}}, {{"file": "{1}", "set": "test"}}]'),
    ("data.yaml", "train: images\nval:\n  - '{0}'\n  - '{1}'\n"),
]
CLASS_FILES = [
    ("classes.txt", "background\nroof\npond\nroad\ntree\n"),
    ("classes.txt", "0 0 0 0 background\n1 128 0 0 roof\n2 0 128 0 pond\n"),
    ("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nroof:128,0,0::\n"),
    ("class_dict.csv", "name,r,g,b\nbackground,0,0,0\nroof,128,0,0\n"),
    ("id2label.json", '{"0": "background", "1": "roof", "2": "pond"}'),
    ("classes.yaml", "names:\n  0: background\n  1: roof\n  2: [1, 2, 3]\n"),
]


@pytest.mark.parametrize("format_name", WRITERS)
def test_random_labels_round_trip(tmp_path, format_name):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        root = tmp_path / str(seed)
        names, scenes = make_scenes(rng)
        WRITERS[format_name](root, names, scenes, rng)
        scan = run_scan(root)
        dataset = scan.make_dataset()
        assert scan.format == format_name
        samples = {
            sample.id.removesuffix("_0000"): sample for sample in dataset.list_samples(root, "all")
        }
        assert samples.keys() == {scene.stem for scene in scenes}
        class_names = np.array(list(dataset.label_schema.classes))
        for scene in scenes:
            actual = class_names[read_mask(samples[scene.stem], dataset.label_schema)]
            np.testing.assert_array_equal(actual, np.array(["background", *names])[scene.labels])
        skipped = {item.path for item in scan.diagnostics.skipped}
        files = {path for path in root.rglob("*") if path.is_file()}
        assert skipped | scan.diagnostics.used_files == files


def mutate_bytes(content, rng):
    tokens = re.findall(rb"[\w.-]+|.", content, re.DOTALL) or [b""]
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(tokens))
        token_pool = choose_option(rng, TOKENS, tokens)
        tokens[start : start + choose_option(rng, 0, 1, 1, 1, 5)] = [
            choose_option(rng, *token_pool)
        ]
    return b"".join(tokens[: rng.integers(len(tokens))] if rng.random() < 0.05 else tokens)


def mutate_json(value, rng):
    """Replace or remove one value, so that the file still parses."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return choose_option(
            rng, None, True, -1, 0, 0.5, 10**30, 1e308, np.inf, "", "x", [], {}, [[]], [value]
        )
    key = choose_option(rng, *(value if isinstance(value, dict) else range(len(value))))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_json(value[key], rng)
    return value


def write_fuzz_target(root, kind, rng):
    """Write a valid dataset, and return its files of `kind`."""
    names, scenes = make_scenes(rng)
    if kind == "annotations":
        WRITERS[choose_option(rng, *FUZZED_FORMATS)](root, names, scenes, rng)
        return sorted(path for path in root.rglob("*.*") if path.suffix != ".png")
    write_mask_directories(root, names, scenes, rng)
    name, text = choose_option(rng, *(SPLIT_FILES if kind == "split lists" else CLASS_FILES))
    if kind == "split lists":
        text = text.format(*(scene.stem for scene in scenes))
    elif rng.random() < 0.4:
        return list(root.glob("classes.*"))
    else:
        next(root.glob("classes.*")).unlink()
    (root / name).write_text(text)
    return [root / name]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["class lists", "split lists", "annotations"])
def test_corrupt_files_give_errors_that_name_a_path(tmp_path, kind):
    deadline = time.monotonic() + FUZZ_SECONDS
    error_count = 0
    for seed in itertools.count():
        rng = np.random.default_rng(seed)
        root = tmp_path / str(seed)
        originals = {path: path.read_bytes() for path in write_fuzz_target(root, kind, rng)}
        for _ in range(15):
            path = choose_option(rng, *originals)
            if path.suffix == ".json" and rng.random() < 0.6:
                path.write_text(json.dumps(mutate_json(json.loads(originals[path]), rng)))
            else:
                path.write_bytes(mutate_bytes(originals[path], rng))
            errors = run_scan(root).diagnostics.errors
            assert all(error.path.exists() and error.message for error in errors)
            error_count += bool(errors)
            path.write_bytes(originals[path])
        shutil.rmtree(root)
        if seed + 1 >= MIN_FUZZ_DATASETS and time.monotonic() >= deadline:
            break
    print(f"{15 * (seed + 1):,} files, {error_count:,} with errors")
    assert error_count > 10
