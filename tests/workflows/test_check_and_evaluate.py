"""`attnseg.check` and `attnseg.evaluate`, called from Python."""

import numpy as np
import pytest

import attnseg
from attnseg import AttnsegError
from tests.files import make_mask, save_image
from tests.storage.test_released import RELEASED


@pytest.fixture
def data_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(5):
        image, mask = make_mask([0, 1], (40, 56), seed)
        save_image(tmp_path / f"data/images/{seed}.png", image)
        save_image(tmp_path / f"data/masks/{seed}.png", mask)
    return tmp_path / "data"


def test_check_returns_the_counts_and_writes_no_file(data_root, tmp_path, capsys):
    summary = attnseg.check("data", progress=False)
    masks = [make_mask([0, 1], (40, 56), seed)[1] for seed in range(5)]
    assert list(summary.classes.values()) == np.bincount(np.ravel(masks)).tolist()
    assert summary.splits == {"train": 4, "val": 1, "test": 0}
    assert list(tmp_path.iterdir()) == [data_root]
    assert capsys.readouterr() == ("", "")


def test_check_raises_an_error_that_names_a_field_which_resolves_it(data_root):
    (data_root / "masks/0.png").unlink()
    with pytest.raises(AttnsegError, match=r"0\.png.*`data\.unpaired=skip`") as error:
        attnseg.check(data_root, sheet="sheet.html")
    assert "--" not in str(error.value)
    assert "0.png" in (data_root.parent / "sheet.html").read_text()
    config = attnseg.load_config("folder", {"data.unpaired": "skip"})
    assert sum(attnseg.check(data_root, config).splits.values()) == 4
    assert config.data.root == ""


def test_evaluate_compares_a_run_with_its_own_bundle(capsys):
    observed = []
    scores = attnseg.evaluate(
        RELEASED / "run2", compare=RELEASED / "bundle1", observer=observed.append, progress=False
    )
    assert observed[0] is scores
    np.testing.assert_array_equal(scores.confusion, scores.baseline.confusion)
    assert (scores.comparison.difference, scores.comparison.verdict) == (0, "within noise")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overlap": 0.5}, "`overlap`"),
        ({"head": "my_module:Head"}, "`head` has no effect"),
        ({"overrides": {"train.steps": 3}}, "train.steps"),
        ({"overrides": {"data.threshold": "high"}}, "expected int"),
        ({"report": RELEASED / "logits.npy"}, "`report` would replace"),
    ],
)
def test_evaluate_errors_name_arguments(arguments, message):
    with pytest.raises(AttnsegError, match=message) as error:
        attnseg.evaluate(RELEASED / "run2", **arguments)
    assert "--" not in str(error.value)
