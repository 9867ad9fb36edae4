"""Mapping the labels of evaluation data to a trained model's classes."""

import json

import numpy as np
import pytest

from attnseg.cli.flags import format_flags
from attnseg.data.folder.scan import scan_dataset
from attnseg.data.folder.types import DataSettings, TrainedModel
from attnseg.data.mask_io import read_mask
from tests.folders import add_palette, get_suggested_settings, make_stripes, run_scan, write_pairs


def scan_for_model(root, training_root, training_settings=(), **overrides):
    """Scan `root` for a model that was trained on `training_root` with `training_settings`."""
    scan = run_scan(training_root, **dict(training_settings))
    model = TrainedModel(scan.label_schema, scan.image_format, {}, [], overrides.keys())
    return scan_dataset(str(root), DataSettings(**dict(training_settings) | overrides), model)


def get_first_error(*arguments, **overrides):
    return scan_for_model(*arguments, **overrides).diagnostics.errors[0].message


def read_first_label_array(*arguments, **overrides):
    dataset = scan_for_model(*arguments, **overrides).make_dataset()
    return read_mask(dataset.list_samples(None, "val")[0], dataset.label_schema)


@pytest.mark.parametrize(
    "training_settings", [{}, {"classes": "soil,crop"}, {"ignore": "255,unknown"}]
)
@pytest.mark.parametrize("class_text", ["", "soil\ncrop"])
def test_foreground_255_is_not_silently_ignored_by_a_model_of_0_and_1(
    tmp_path, training_settings, class_text
):
    training_root = write_pairs(tmp_path / "trained", make_stripes([0, 1]))
    root = write_pairs(tmp_path / "new", make_stripes([0, 255]))
    for directory in (training_root, root) if class_text else ():
        (directory / "classes.txt").write_text(class_text)
    settings = get_suggested_settings(get_first_error(root, training_root, training_settings))[0]
    settings |= {"ignore": ""} if "ignore" in training_settings else {}
    np.testing.assert_array_equal(
        read_first_label_array(root, training_root, training_settings, **settings),
        make_stripes([0, 1]),
    )


@pytest.mark.parametrize(
    ("mask", "expected_message"),
    [
        (make_stripes([0, 1, 7]), "out of range: 7"),
        (make_stripes([(0, 0, 0), (200, 0, 0)]), "#c80000"),
    ],
)
def test_values_unknown_to_the_model_are_errors(tmp_path, mask, expected_message):
    training_root = write_pairs(tmp_path / "trained")
    assert expected_message in get_first_error(
        write_pairs(tmp_path / "new", mask), training_root, {"ignore": "unknown"}
    )


def test_mixed_encodings_are_an_error(tmp_path):
    root = write_pairs(
        write_pairs(tmp_path / "new", names="abc"), make_stripes([0, 255]), names="def"
    )
    assert "two encodings" in get_first_error(root, write_pairs(tmp_path / "trained"))


def test_classes_setting_matches_another_numbering_by_name(tmp_path):
    training_root = write_pairs(tmp_path / "trained")
    root = write_pairs(tmp_path / "new")
    training_settings = {"classes": "soil,roof,pond"}
    (root / "classes.txt").write_text("soil\npond\nroof")
    (settings,) = get_suggested_settings(get_first_error(root, training_root, training_settings))
    np.testing.assert_array_equal(
        read_first_label_array(root, training_root, training_settings, **settings),
        make_stripes([0, 2, 1]),
    )
    (root / "classes.txt").write_text("soil\nroof\nlake")
    assert "2 is 'lake', but for the model it is 'pond'" in get_first_error(
        root, training_root, training_settings
    )
    assert "['lake'], which the model lacks" in get_first_error(
        root, training_root, training_settings, **settings
    )


def test_permuted_palette_is_an_error(tmp_path):
    colours = np.array([(0, 0, 0), (200, 0, 0), (0, 200, 0)])
    training_root = write_pairs(tmp_path / "trained", add_palette(make_stripes([0, 1, 2]), colours))
    root = write_pairs(tmp_path / "new", add_palette(make_stripes([0, 1, 2]), colours[[0, 2, 1]]))
    assert "index 1 to #00c800" in get_first_error(root, training_root)


def test_shapes_of_an_unknown_class_are_ignored_with_the_suggested_setting(tmp_path):
    training_root = write_pairs(tmp_path / "trained")
    (training_root / "classes.txt").write_text("soil\nroof\npond")
    root = write_pairs(tmp_path / "new", mask_template="unused/{}.png", names="a")
    (root / "unused/a.png").unlink()
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": [[left, 0], [left + 7, 23]]}
        for label, left in (("Pond", 8), ("lake", 16))
    ]
    (root / "images/a.json").write_text(json.dumps({"shapes": shapes}))
    (settings,) = get_suggested_settings(get_first_error(root, training_root))
    np.testing.assert_array_equal(
        read_first_label_array(root, training_root, **settings), make_stripes([0, 2, 255, 0])
    )


def test_suggestion_is_not_truncated_at_a_backtick_in_a_class_name(tmp_path):
    root = write_pairs(tmp_path / "new")
    training_settings = {"classes": "soil,roof,pond"}
    error = get_first_error(
        root, write_pairs(tmp_path / "trained"), training_settings, classes="soil,roof,pond`s"
    )
    assert not get_suggested_settings(error)
    assert "set --config.data.ignore with the value 'pond`s'." in format_flags(error)


def test_unpaired_background_is_not_inherited_for_other_data(tmp_path):
    root = write_pairs(tmp_path / "new")
    (root / "masks/a.png").unlink()
    training_root = write_pairs(tmp_path / "trained")
    assert "a.png has no mask" in get_first_error(root, training_root, {"unpaired": "background"})


def test_ignored_foreground_is_detected_despite_one_labelled_pixel(tmp_path):
    mask = make_stripes([0, 255])
    root = write_pairs(tmp_path / "new", mask)
    mask[0, 0] = 1
    write_pairs(root, mask, names="a")
    assert "ignored as 255" in get_first_error(
        root, write_pairs(tmp_path / "trained", make_stripes([0, 1]))
    )


def test_model_of_colour_masks_reads_per_file_palettes_by_colour(tmp_path):
    for name, colour in (("a", (200, 0, 0)), ("b", (0, 200, 0))):
        write_pairs(tmp_path, add_palette(make_stripes([0, 1]), [(0, 0, 0), colour]), names=name)
    training_settings = {"classes": "#000000=soil,#00c800=pond,#c80000=roof"}
    np.testing.assert_array_equal(
        read_first_label_array(tmp_path, tmp_path, training_settings), make_stripes([0, 2])
    )
