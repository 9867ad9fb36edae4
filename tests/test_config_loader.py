import json
import re
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

from attnseg import AttnsegError
from attnseg.cli.arguments import parse_overrides
from attnseg.config_loader import list_recipes, load_config, normalize_config
from attnseg.configs import base
from attnseg.data.datasets import DATASETS
from attnseg.data.folder.types import DataSettings
from attnseg.inference.options import InferenceOptions
from attnseg.models.factory import build_model, get_head_defaults
from attnseg.models.heads import HEADS
from attnseg.models.pretrained import DEFAULT_WEIGHTS
from attnseg.training.builders import check_config
from attnseg.training.model_config import get_model_arguments
from attnseg.training.resuming import describe_config_changes


@pytest.mark.parametrize("name", [name for name in list_recipes() if "folder" not in name])
def test_recipe_is_valid_and_matches_its_name(name):
    config = load_config(name)
    check_config(config)
    assert config.data.train_split in DATASETS[config.data.name].splits
    if name != "demo":
        backbone = config.model.backbone.replace("resnet", "r")
        assert name.startswith(f"{config.data.name}_{config.model.head}_{backbone}")


@pytest.mark.parametrize("name", ["voc_apam_r101", "voc_apam_r101_paper", "vocsbd_dafe_r101_paper"])
def test_paper_recipes_use_the_head_defaults(name):
    config = load_config(name)
    published = build_model(head=config.model.head, backbone="resnet101", num_classes=21)
    assert build_model(**get_model_arguments(config, 21)) == published


@pytest.mark.parametrize("head", HEADS)
def test_base_config_has_every_head_option(head):
    assert set(load_config("demo").model[head]) == set(get_head_defaults(head))


def test_library_defaults_equal_the_base_config():
    config = base.get_config()
    assert (DataSettings.from_config(config.data), InferenceOptions.from_config(config.eval)) == (
        DataSettings(),
        InferenceOptions(),
    )
    assert config.model.weights == DEFAULT_WEIGHTS


@pytest.mark.parametrize(
    ("words", "field", "value"),
    [
        ("--config.seed 3", "seed", 3),
        ("--config.model.weights=2012", "model.weights", "2012"),
        ("--config.model.pretrained", "model.pretrained", True),
        ("--config.augment.flip=false", "augment.flip", False),
        ("--config.optimizer.learning_rate=1e-4", "optimizer.learning_rate", 1e-4),
        ("--config.augment.crop=(64,32)", "augment.crop", (64, 32)),
        ("--config.eval.scales=0.5,1", "eval.scales", (0.5, 1.0)),
        ("--config.eval.scales=2", "eval.scales", (2.0,)),
    ],
)
def test_override_is_parsed_as_the_field_type(words, field, value):
    assert attrgetter(field)(load_config("demo", parse_overrides(words.split()))) == value


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--config.train.stesp=3", "Did you mean train.steps"),
        ("--config.train.steps=1.5", "must be an integer"),
        ("--config.train.steps", "needs a value"),
        ("--config.model.pretrained=no", "True or False"),
        ("--config.augment.crop=a,b", "must be an integer"),
        ("--steps=3", "Unknown argument"),
    ],
)
def test_invalid_override_is_rejected(word, message):
    with pytest.raises(AttnsegError, match=message):
        load_config("demo", parse_overrides([word]))


def test_unknown_field_in_a_config_file_is_reported_with_its_line(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "from attnseg.configs import base\n"
        "def get_config():\n"
        "    config = base.get_config()\n"
        "    config.train.stesp = 3\n"
        "    return config\n"
    )
    with pytest.raises(AttnsegError, match=r"mine\.py, line 4: .*stesp"):
        load_config(str(path))


def test_field_missing_from_a_stored_config_is_compared_with_its_default():
    stored = load_config("camvid_dafe_r18").to_dict()
    assert stored["model"]["dafe"].pop("pyramid")
    assert not describe_config_changes(stored, load_config("camvid_dafe_r18").to_dict())
    changed = load_config("camvid_dafe_r18", {"model.dafe.pyramid": False}).to_dict()
    (change,) = describe_config_changes(stored, changed)
    assert "model.dafe.pyramid" in change


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("optimizer.lr", "optimizer.learning_rate"),
        ("lr", "optimizer.learning_rate"),
        ("train.learning_rate", "optimizer.learning_rate"),
        ("train.epochs", "train.steps"),
        ("batch_size", "train.batch_size"),
        ("model.dafe.widht", "model.dafe.width"),
        ("optimizer.nesterov", None),
        ("train", None),
        ("seed.value", None),
    ],
)
def test_unknown_field_gets_a_relevant_suggestion_or_none(name, suggestion):
    hint = f"Did you mean {suggestion}?" if suggestion else "The fields are in"
    with pytest.raises(AttnsegError, match=re.escape(f"no field {name}. {hint}")):
        load_config("demo", {name: 1})


def test_python_values_are_converted_to_the_field_types(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = {
        "data": {"root": Path("my_data")},
        "augment.crop": [64, np.int64(32)],
        "optimizer.learning_rate": np.float64(0.5),
        "model.head_options.rates": "1,2",
        "model.head_options": {"activation": "gelu"},
    }
    config = load_config("demo", overrides)
    assert config.data.root == str(tmp_path / "my_data")
    assert json.dumps([config.augment.crop, config.optimizer.learning_rate]) == "[[64, 32], 0.5]"
    assert config.model.head_options.to_dict() == {"rates": (1, 2), "activation": "gelu"}
    assert normalize_config(config).to_dict() == config.to_dict()
