"""End-to-end tests of the `folder` recipe: check, train, evaluate and predict."""

import json
import shutil
import struct
import zlib
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image, ImageOps

import attnseg
from attnseg.cli.main import main
from attnseg.config_loader import load_config
from attnseg.data.folder.types import DatasetScan
from attnseg.data.image_io import read_image, read_image_shape
from attnseg.labels import make_identity_schema
from attnseg.storage.artifacts import Run
from attnseg.training.auto_config import resolve_auto_fields, resolve_config_and_dataset
from tests.arrays import make_pixels
from tests.commands import make_train_command, run_evaluate
from tests.files import make_mask, save_image
from tests.folders import make_stripes, run_scan, write_pairs

# These names would be interpreted by HTML, a spreadsheet and Jinja, unless they are escaped.
CLASSES = ["<b>a&b</b>", "=1+1", "{{ 7 * 7 }}"]
FOLDER_FIELDS = {
    "data.name": "folder",
    "augment.crop": (),
    "model.pretrained": False,
    "model.frozen": "nothing",
}


def run_train(root, workdir, fields=()):
    return main(make_train_command(workdir, root, FOLDER_FIELDS | dict(fields), "folder"))


def get_ctimes(directory):
    return {path: path.stat().st_ctime_ns for path in [directory, *directory.rglob("*")]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Write 12 pairs with mask values 0, 10 and 20. Every fourth is large enough for tiling."""
    root = tmp_path_factory.mktemp("data")
    for index in range(12):
        image, mask = make_mask(
            [0, 5, 10], (200, 100) if index % 4 == 0 else (60, 50 + index), index
        )
        save_image(root / f"images/<i>{index}.png", image)
        save_image(root / f"masks/<i>{index}.png", 2 * mask)
    (root / "classes.txt").write_text("\n".join(CLASSES))
    return root


@pytest.fixture(scope="module")
def run(root, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "a"
    ctimes = get_ctimes(root)
    fields = {"train.steps": 40, "train.eval_every": 40, "eval.tile": 64, "model.scale": 0.75}
    assert run_train(root, workdir, fields | {"optimizer.learning_rate": 0.03}) == 0
    assert get_ctimes(root) == ctimes
    return workdir


def test_predict_and_evaluate_give_the_same_miou(root, run, tmp_path):
    scores = run_evaluate(run, tmp_path, "--split=all")
    assert main(["predict", f"--workdir={run}", f"--out={tmp_path}", str(root / "images")]) == 0
    labels, predicted = (
        np.concatenate(
            [np.ravel(Image.open(directory / path.name)) for path in (root / "masks").iterdir()]
        )
        for directory in (root / "masks", tmp_path)
    )
    ious = [
        ((labels == value) & (predicted == value)).sum()
        / ((labels == value) | (predicted == value)).sum()
        for value in (0, 10, 20)
    ]
    assert 100 * np.mean(ious) == pytest.approx(scores["miou"], abs=1e-9)
    assert scores["miou"] > 60
    assert "tiles of up to 64" in scores["protocol"]


def test_predict_matches_apply_and_continues_after_unreadable_files(root, run, tmp_path, capsys):
    image = np.asarray(Image.open(root / "images/<i>1.png"))
    inputs = tmp_path / "in"
    save_image(inputs / "x/a.png", image)
    (inputs / "broken.jpg").write_text("?")
    (inputs / "truncated.png").write_bytes((inputs / "x/a.png").read_bytes()[:100])
    header = b"IHDR" + struct.pack(">IIBBBBB", 13_000, 13_000, 8, 0, 0, 0, 0)
    oversized_png = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header))
    (inputs / "oversized.png").write_bytes(oversized_png + b"\0\0\0\0IDAT")
    command = [
        "predict",
        f"--workdir={run}",
        "--confidence",
        str(inputs),
        "--overlays",
        "missing.png",
    ]
    for _ in range(2):  # The second call's input directory contains the first call's outputs.
        with pytest.warns(Image.DecompressionBombWarning):
            assert main([*command, f"--out={inputs / 'out'}"]) == 1
        message = capsys.readouterr().err
        assert all(
            text in message
            for text in ("1 of 5", "broken.jpg", "truncated.png", "missing.png", "160,000,000")
        )

    logits = np.asarray(attnseg.apply(*attnseg.load(run), image), float)
    np.testing.assert_array_equal(Image.open(inputs / "out/x/a.png"), 10 * logits.argmax(-1))
    confidence = 255 * np.exp(logits).max(-1) / np.exp(logits).sum(-1)
    np.testing.assert_allclose(Image.open(inputs / "out/confidence/x/a.png"), confidence, atol=0.51)
    assert Image.open(inputs / "out/overlays/x/a.jpg").size == image.shape[1::-1]
    assert main(["predict", f"--workdir={run}", f"--out={inputs / 'x'}", str(inputs / "x")]) == 1
    np.testing.assert_array_equal(Image.open(inputs / "x/a.png"), image)


@pytest.mark.slow
def test_predicted_masks_have_the_exif_oriented_size_in_every_format(real_data, run, tmp_path):
    directory = real_data / "formats"
    assert (
        main(["predict", f"--workdir={run}", f"--out={tmp_path}", "--tile=2000", str(directory)])
        == 0
    )
    files = [*directory.rglob("*.png"), *directory.rglob("*.jpg")]
    assert len(files) > 150
    for path in files:
        mask = Image.open(tmp_path / path.relative_to(directory).with_suffix(".png"))
        assert mask.size == ImageOps.exif_transpose(Image.open(path)).size


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_read_image_shape_applies_exif_orientation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(tmp_path / f"a.{suffix}", make_pixels(4, 6), exif=exif)
    assert read_image_shape(path) == read_image(path).shape[:2] == (6, 4)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.texts = set()
        self.urls = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.add(data.strip())


def test_report_and_contact_sheet_are_self_contained_and_escape_names(root, run, tmp_path, capsys):
    scores = run_evaluate(run, tmp_path, f"--report={tmp_path / 'r.html'}")
    assert main(["check", str(root), f"--sheet={tmp_path / 's.html'}"]) == 0
    assert "No errors" in capsys.readouterr().out
    report = ParsedPage(tmp_path / "r.html")
    sheet = ParsedPage(tmp_path / "s.html")
    for page in (report, sheet):
        assert set(CLASSES) <= page.texts
        assert any(text.startswith("<i>") for text in page.texts)
        assert page.urls
        assert all(url.startswith("data:") for url in page.urls)
    assert {f"{value:.1f}" for value in (scores["miou"], *scores["iou"].values())} <= report.texts
    assert {"Training loss", "Validation mIoU", "Bases", *scores["images"]} <= report.texts
    assert "Augmented training crops" in sheet.texts


def test_evaluate_uses_the_stored_split_and_classes_on_other_roots(
    root, run, tmp_path, monkeypatch
):
    expected_scores = run_evaluate(run, tmp_path)
    assert not expected_scores["trained_on"]
    moved_root = shutil.copytree(root, tmp_path / "moved")
    (moved_root / "classes.txt").unlink()
    monkeypatch.setenv("ATTNSEG_CACHE", str(tmp_path / "cache"))
    assert run_evaluate(run, tmp_path, f"--data_root={moved_root}") == expected_scores

    for index in range(3):  # New images with the same file names, and only one class.
        image, mask = make_mask([5], (60, 50), index)
        save_image(tmp_path / f"new/images/<i>{index}.png", image + np.uint8(index))
        save_image(tmp_path / f"new/masks/<i>{index}.png", 2 * mask)
    scores = run_evaluate(run, tmp_path, f"--data_root={tmp_path / 'new'}")
    assert np.sum(scores["confusion"], 1).tolist() == [0, 3 * 60 * 50, 0]

    (tmp_path / "new/classes.txt").write_text(f"0;{CLASSES[0]}\n10;{CLASSES[2]}\n20;{CLASSES[1]}")
    assert main(["evaluate", f"--workdir={run}", f"--data_root={tmp_path / 'new'}"]) == 1
    flag = f"--config.data.classes=10={CLASSES[2]}"
    scores = run_evaluate(
        run, tmp_path, f"--data_root={tmp_path / 'new'}", f"{flag},0={CLASSES[0]}"
    )
    assert np.sum(scores["confusion"], 1).tolist() == [0, 0, 3 * 60 * 50]


def test_a_run_keeps_its_class_order_when_the_list_is_reordered(root, run, tmp_path):
    moved_root = shutil.copytree(root, tmp_path / "moved")
    rows = [f"{10 * index};{name}" for index, name in enumerate(CLASSES)]
    (moved_root / "classes.txt").write_text("\n".join(reversed(rows)))
    config = load_config("folder", {"data.root": str(moved_root)})
    _, new_dataset = resolve_config_and_dataset(config)
    _, resumed_dataset = resolve_config_and_dataset(config, Run(run).read_metadata())
    assert list(new_dataset.label_schema.classes) == CLASSES[::-1]
    assert list(resumed_dataset.label_schema.classes) == CLASSES


@pytest.mark.parametrize(("step_count", "expected_step_count"), [(0, 40), (100, 100)])
def test_resumed_run_keeps_only_the_unset_auto_fields(root, run, step_count, expected_step_count):
    config = load_config("folder", {"data.root": str(root), "train.steps": step_count})
    config, _ = resolve_config_and_dataset(config, Run(run).read_metadata())
    assert config.train.steps == expected_step_count
    assert (config.model.scale, config.eval.tile) == (0.75, 64)


def test_check_and_train_generate_the_same_split(root, run, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNSEG_CACHE", str(tmp_path))
    assert run_scan(root).generated_split == Run(run).read_metadata().generated_split


def test_validation_images_that_the_source_run_trained_on_are_marked(root, run, tmp_path):
    fields = {"train.steps": 1, "model.scale": 0.75, "eval.tile": 64, "data.val_share": 0.7}
    fields |= {"model.start_from": run, "model.pretrained": True}
    assert run_train(root, tmp_path / "run", fields) == 0
    source_split = Run(run).read_metadata().generated_split
    new_split = Run(tmp_path / "run").read_metadata().generated_split
    assert any((source_split[name], new_split[name]) == ("train", "val") for name in new_split)
    assert json.loads((tmp_path / "run/final_scores.json").read_text())["trained_on"]


def test_evaluate_on_new_data_excludes_only_the_training_images(root, run, tmp_path):
    stored_split = json.loads((run / "run.json").read_text())["made_split"]
    train_image = root / next(name for name, split in stored_split.items() if split == "train")
    new_root = write_pairs(tmp_path / "new", make_stripes([0, 10]), names="abcdefghij")
    for directory in ("images", "masks"):
        shutil.copy(root / directory / train_image.name, new_root / directory)
    assert set(run_evaluate(run, tmp_path, f"--data_root={new_root}")["images"]) == set(
        "abcdefghij"
    )


def test_run_on_one_video_with_nodata_is_evaluated_on_its_last_frames(tmp_path):
    panorama = np.asarray(Image.fromarray(make_pixels(4, 16)).resize((192, 48)))
    for index in range(30):
        save_image(tmp_path / f"data/images/f{index}.png", panorama[:, index : index + 64])
        values = np.int32([0, 1, 1, -1]).repeat(16)[None].repeat(48, 0)
        save_image(tmp_path / f"data/masks/f{index}.tif", values)
    assert run_train(tmp_path / "data", tmp_path / "run", {"train.steps": 1, "model.scale": 1}) == 0
    assert "unused" in Run(tmp_path / "run").read_metadata().generated_split.values()
    scores = run_evaluate(tmp_path / "run", tmp_path)
    assert set(scores["images"]) == {f"f{index}" for index in range(24, 30)}
    assert np.sum(scores["confusion"], 1).tolist() == [6 * 48 * 16, 6 * 48 * 32]


def test_data_errors_fail_check_and_train(tmp_path, capsys):
    broken = write_pairs(tmp_path / "broken")
    save_image(broken / "masks/c.png", np.uint8([[0, 1]]))
    assert main(["check", str(broken), f"--sheet={tmp_path / 's.html'}"]) == 1
    assert "c.png is 2x1" in capsys.readouterr().out
    assert run_train(broken, tmp_path / "run") == 1
    assert "c.png is 2x1" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_300_classes_train_and_predict(tmp_path):
    values = np.arange(300, 620, dtype=np.uint16).reshape(40, 8).repeat(4, 1).clip(0, 599)
    for seed in range(2):
        save_image(tmp_path / f"data/{seed}.png", make_pixels(*values.shape, seed=seed))
        save_image(tmp_path / f"data/{seed}_mask.png", values)
    assert run_train(tmp_path / "data", tmp_path / "run", {"train.steps": 1, "model.scale": 1}) == 0
    confusion = np.array(json.loads((tmp_path / "run/final_scores.json").read_text())["confusion"])
    assert confusion.sum(1).tolist() == [4] * 299 + [84]
    flags = [f"--workdir={tmp_path / 'run'}", f"--out={tmp_path}"]
    assert main(["predict", *flags, str(tmp_path / "data/0.png")]) == 0
    assert np.min(Image.open(tmp_path / "0.png")) >= 300


@pytest.mark.parametrize(
    ("shape", "class_width", "expected_scale", "expected_crop"),
    [
        ((375, 500), 50, 1, (224, 224)),
        ((1280, 1280), 50, 0.5, (224, 224)),
        ((3000, 4000), 500, 0.25, (224, 224)),
        ((3000, 4000), 6, 1, (224, 224)),
        ((56, 224), 6, 2, (112, 224)),
    ],
)
def test_auto_scale_preserves_thin_classes_and_crop_fits_the_images(
    shape, class_width, expected_scale, expected_crop
):
    schema = make_identity_schema({"background": (0, 0, 0), "crack": (255, 0, 0)})
    scan = DatasetScan(
        None, label_schema=schema, shapes={"a": shape}, mean_run_lengths=[900, class_width]
    )
    config = resolve_auto_fields(load_config("folder"), scan)
    assert (config.model.scale, config.augment.crop) == (expected_scale, expected_crop)
