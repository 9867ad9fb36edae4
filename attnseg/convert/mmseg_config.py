"""Reads an mmsegmentation checkpoint's config, for settings that its tensors do not reveal."""

import ast
from typing import Any

import numpy as np

from attnseg.constants import MEAN_RGB, STD_RGB
from attnseg.errors import AttnsegError, require
from attnseg.models.heads.psp import PYRAMID_BINS
from attnseg.ops.normalization import BATCH_NORM_EPSILON

Section = dict[str, Any]

_OUTPUT_STRIDES = {  # Keyed by the strides and the dilations of the four stages.
    ((1, 2, 1, 1), (1, 1, 2, 4)): 8,
    ((1, 2, 2, 1), (1, 1, 1, 2)): 16,
    ((1, 2, 2, 2), (1, 1, 1, 1)): 32,
}
# The only values that attnseg implements. They are also mmsegmentation's defaults.
_BACKBONE_SETTINGS = {
    "style": "pytorch",
    "multi_grid": None,
    "avg_down": False,
    "dcn": None,
    "plugins": None,
}
_HEAD_SETTINGS = {
    "align_corners": False,
    "dilation": 1,
    "pool_scales": PYRAMID_BINS,
    "input_transform": None,
}
_LAYER_TYPES = {"act_cfg": "ReLU", "norm_cfg": "BN", "conv_cfg": None}


def read_output_stride(config_text: str) -> int:
    """Read the output stride, and reject any setting with which attnseg's logits would differ.

    Args:
        config_text: the config's Python source. It is parsed, and never executed.

    Returns:
        8, 16 or 32.
    """
    config = _parse_config(config_text)
    model = config.get("model", {})
    require(
        isinstance(model, dict) and {"backbone", "decode_head"} <= model.keys(),
        "The checkpoint's config does not define model.backbone and model.decode_head.",
    )
    backbone = model["backbone"]
    head = model["decode_head"]
    require(
        isinstance(backbone, dict) and isinstance(head, dict),
        "In the checkpoint's config, model.backbone or model.decode_head is not a dictionary; "
        "expected one backbone and one head.",
    )
    _check_settings("backbone", backbone, _BACKBONE_SETTINGS)
    _check_settings("decode_head", head, _HEAD_SETTINGS)
    _check_choice("decode_head.in_index", head.get("in_index", -1), (3, -1))
    _check_choice("backbone.type", backbone.get("type"), ("ResNet", "ResNetV1c"))
    _check_normalization(model.get("data_preprocessor") or config.get("img_norm_cfg") or {})

    strides = backbone.get("strides", (1, 2, 2, 2))
    dilations = backbone.get("dilations", (1, 1, 1, 1))
    require(
        (strides, dilations) in _OUTPUT_STRIDES,
        f"In the checkpoint's config, the backbone has strides {strides} and dilations "
        f"{dilations}; expected those of output stride 8, 16 or 32.",
    )
    output_stride = _OUTPUT_STRIDES[strides, dilations]
    if output_stride != 32:
        _check_choice("backbone.contract_dilation", backbone.get("contract_dilation"), (True,))
    return output_stride


def has_reduce_zero_label(config_text: str) -> bool:
    """Test whether the config sets `reduce_zero_label`.

    Args:
        config_text: the config's Python source. It is parsed, and never executed.

    Returns:
        True if the training data's section sets it. Without that section, all are searched.
    """

    def contains_option(node: Any) -> bool:
        if isinstance(node, dict):
            return node.get("reduce_zero_label") is True or any(map(contains_option, node.values()))
        return isinstance(node, tuple) and any(map(contains_option, node))

    config = _parse_config(config_text)
    return contains_option(config.get("train_dataloader") or config.get("data") or config)


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    require(
        value in choices,
        f"In the checkpoint's config, {name} is {value!r}; expected "
        f"{' or '.join(map(repr, choices))}.",
    )


def _check_settings(section_name: str, section: Section, expected_settings: Section) -> None:
    for name, expected in expected_settings.items():
        _check_choice(f"{section_name}.{name}", section.get(name, expected), (expected,))
    for name, layer_type in _LAYER_TYPES.items():
        layer = section.get(name, layer_type)
        if not isinstance(layer, dict):  # An explicit None omits an activation or a norm.
            layer = {"type": layer}
        layer_types = ("BN", "SyncBN") if layer_type == "BN" else (layer_type,)
        _check_choice(f"{section_name}.{name}.type", layer.get("type"), layer_types)
        epsilon = layer.get("eps", BATCH_NORM_EPSILON)
        _check_choice(f"{section_name}.{name}.eps", epsilon, (BATCH_NORM_EPSILON,))


def _check_normalization(section: Section) -> None:
    statistics = [section.get("mean", MEAN_RGB), section.get("std", STD_RGB)]
    is_rgb = section.get("bgr_to_rgb") or section.get("to_rgb") or not section
    is_imagenet = np.shape(statistics) == (2, 3) and np.allclose(statistics, [MEAN_RGB, STD_RGB])
    require(
        is_rgb and is_imagenet,
        f"The checkpoint's config normalizes {'RGB' if is_rgb else 'BGR'} images with the mean "
        f"{statistics[0]} and the standard deviation {statistics[1]}; expected RGB images and "
        "ImageNet's values.",
    )


def _parse_config(config_text: str) -> Section:
    """Parse the top-level assignments, without executing any code."""
    try:
        statements = ast.parse(config_text).body
    except SyntaxError:
        raise AttnsegError("The checkpoint's config is not valid Python.") from None
    return {
        ast.unparse(statement.targets[0]): _parse_expression(statement.value)
        for statement in statements
        if isinstance(statement, ast.Assign)
    }


def _parse_expression(node: ast.expr) -> Any:
    """Convert calls to dictionaries, lists to tuples, and other non-literals to their source."""
    if isinstance(node, ast.Call):
        return {keyword.arg: _parse_expression(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict):
        return {
            _parse_expression(key): _parse_expression(value)
            for key, value in zip(node.keys, node.values, strict=True)
            if key
        }
    if isinstance(node, ast.List | ast.Tuple):
        return tuple(map(_parse_expression, node.elts))
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)
