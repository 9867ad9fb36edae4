"""Building a model from arguments and from a config, and recovering the arguments."""

import json

import pytest

from attnseg import AttnsegError, ImageFormat
from attnseg.config_loader import load_config
from attnseg.configs import base
from attnseg.models.factory import (
    build_model,
    get_build_arguments,
    get_head_defaults,
    reset_ignored_arguments,
)
from attnseg.models.heads import HEADS
from attnseg.training.model_config import get_model_arguments
from tests.tiny import SMALL_HEAD_OPTIONS


def build_from_config(recipe, overrides):
    return build_model(**get_model_arguments(load_config(recipe, overrides), 2))


@pytest.mark.parametrize(
    "arguments",
    [
        *({"head": head, **SMALL_HEAD_OPTIONS[head]} for head in HEADS),
        {"head": "fcn", "backbone": "resnet18", "deep_stem": True, "dilate_second": False},
        {"head": "psp", "backbone": "resnet50", "multi_grid": (1, 2, 4), "output_stride": 16},
        {"head": "apam", "backbone": "dinov2b", "patch_stride": 10, "frozen": "lower_half"},
        {"head": "linear", "backbone": "dinov2s", "rematerialise": True, "dtype": "bfloat16"},
        {"head": "unet", "scale": 0.5, "image_format": ImageFormat(1, "uint16", [(0, 4095)])},
    ],
    ids=lambda arguments: f"{arguments['head']}-{arguments.get('backbone', 'default')}",
)
def test_get_build_arguments_inverts_build_model(arguments):
    model = build_model(num_classes=3, **arguments)
    stored = json.loads(json.dumps(get_build_arguments(model)))
    assert stored["head"] == arguments["head"]
    assert stored["backbone"] == arguments.get("backbone", "resnet101")
    assert len({model, build_model(**stored)}) == 1
    assert model.supports_padding()


def test_config_defaults_equal_head_defaults_except_for_dafe_and_dfn():
    """`configs/base.py` repeats the defaults, because it must not import JAX."""
    sections = base.get_config().model.to_dict()
    differences = set()
    for head in HEADS:
        defaults = get_head_defaults(head)
        assert sections[head].keys() == defaults.keys()
        differences |= {f"{head}.{key}" for key in defaults if sections[head][key] != defaults[key]}
    # The classes follow the papers, and the config enables these changes, which train better.
    assert differences == {"dafe.scaled", "dafe.add_low", "dafe.normalised", "dfn.normalised"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"head": "apm"}, "apam, dafe"),
        ({"head": "sge", "groups": 5}, "a multiple of groups"),
        ({"head": "danet", "branches": "all"}, "both, pam, cam"),
        ({"head": "deeplabv2", "rates": ()}, "one or more dilations"),
        ({"head": "apam", "basis": 3}, "no option 'basis'.*bases"),
        ({"head": "apam", "gau": "F7"}, "F6, off"),
        ({"head": "dafe", "width": 0}, "above 0"),
        ({"head": "dafe", "border_weight": -1}, "0 or more"),
        ({"backbone": "resnet19"}, "resnet18"),
        ({"output_stride": 4}, "8, 16, 32"),
        ({"multi_grid": (4,)}, "2 blocks"),
        ({"patch_stride": 8}, "patch_stride` is 8, but it does not apply to the backbone resnet18"),
        ({"frozen": "lower_half"}, "resnet18; choose one of: nothing, batch_norm, backbone"),
        ({"backbone_options": {"depth": 34}}, "resnet18 has no option 'depth'. It has none"),
        ({"backbone_options": {"deep_stem": True}}, "Set `model.deep_stem` instead"),
        ({"backbone": "resnet50", "dilate_second": False}, "dilate_second.*does not apply"),
        ({"backbone": "dinov2s", "deep_stem": True}, "deep_stem.*does not apply"),
        ({"backbone": "dinov2s", "dilate_second": False}, "Set `model.dilate_second=True`"),
        ({"backbone": "dinov2s", "frozen": "batch_norm"}, "nothing, lower_half, backbone"),
        ({"head": "unet", "output_stride": 7}, "is 7, but it does not apply to the encoder of"),
        ({"head": "unet", "backbone_options": {"width": 1}}, "has its own encoder"),
        ({"head": "segnet", "rematerialise": True}, "rematerialise.*does not apply"),
    ],
)
def test_build_model_rejects_invalid_option(arguments, message):
    with pytest.raises(AttnsegError, match=message):
        build_model(**{"head": "fcn", "backbone": "resnet18", "num_classes": 5} | arguments)


@pytest.mark.parametrize(
    ("arguments", "ignored_arguments"),
    [
        ({"head": "unet"}, {"output_stride": 7, "patch_stride": 10, "multi_grid": [1, 2]}),
        ({"head": "segnet"}, {"deep_stem": True, "dilate_second": False}),
        ({"backbone": "dinov2s"}, {"dilate_second": False}),
        ({"backbone": "resnet50"}, {"dilate_second": False}),
    ],
)
def test_arguments_without_effect_are_reset(arguments, ignored_arguments):
    arguments = {"head": "fcn", "backbone": "resnet18", "num_classes": 2} | arguments
    expected = build_model(**arguments)
    assert build_model(**reset_ignored_arguments(arguments | ignored_arguments)) == expected
    fields = {f"model.{name}": x for name, x in (arguments | ignored_arguments).items()}
    del fields["model.num_classes"]
    assert build_from_config("voc_apam_r101", fields) == expected


def test_config_rejects_head_options_for_built_in_head():
    with pytest.raises(AttnsegError, match=r"only to a custom head.*model\.apam"):
        build_from_config("demo", {"model.head_options.width": 8})
