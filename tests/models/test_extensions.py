"""Custom heads and backbones, both registered and referenced as "module:Class"."""

from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy

import attnseg
from attnseg import AttnsegError
from attnseg.config_loader import load_config
from attnseg.inference.functional import compute_logits
from attnseg.models.backbones import BACKBONES
from attnseg.models.backbones.spec import BackboneSpec
from attnseg.models.factory import (
    build_model,
    get_backbone_name,
    get_build_arguments,
    get_variable_shapes,
)
from attnseg.models.heads import HEADS
from attnseg.storage.artifacts import Bundle
from attnseg.training.model_config import get_model_arguments
from attnseg.training.state import transfer_weights
from tests.arrays import compute_relative_error, make_pixels, make_random_variables
from tests.models.toy_backbone import ToyBackbone
from tests.models.toy_head import ToyHead

HEAD_REFERENCE = "tests.models.toy_head:ToyHead"
BACKBONE_REFERENCE = "tests.models.toy_backbone:ToyBackbone"


class TokenAndStageHead(nn.Module):
    input_features: ClassVar[tuple[str, ...]] = ("tokens4", "stage4")

    num_classes: int

    @nn.compact
    def __call__(self, features, ctx):
        inputs = [features["tokens4"], features["stage4"]]
        return {"out": attnseg.Conv(self.num_classes, 3, name="classifier")(inputs, ctx)}


class DefaultInputsHead(nn.Module):
    num_classes: int
    activation: Callable = nn.relu

    def __call__(self, stages, ctx):
        assert sorted(stages) == ["stage1", "stage2", "stage3", "stage4"]
        return {"out": stages["stage1"]}


class PretrainedBackbone(nn.Module):
    pixel_mean: ClassVar = (100, 100, 100)
    pixel_std: ClassVar = (2, 2, 2)

    output_stride: int

    @staticmethod
    def get_torch_name(path):
        return {("stem", "kernel"): "conv.weight"}[path]

    @nn.compact
    def __call__(self, images, ctx):
        return {"stage4": attnseg.Conv(2, use_bias=False, name="stem")(images, ctx)}


class ConfigurableBackbone(nn.Module):
    make_outputs: Callable

    def __call__(self, images, ctx):
        return self.make_outputs(images)


class BackboneWithoutContext(nn.Module):
    def __call__(self, images):
        return {"stage4": images}


@pytest.fixture(params=["registered", "imported"])
def config(request, monkeypatch):
    fields = {"model.head": HEAD_REFERENCE, "model.backbone": BACKBONE_REFERENCE}
    if request.param == "registered":
        monkeypatch.setitem(HEADS, "toy", ToyHead)
        monkeypatch.setitem(BACKBONES, "toy", BackboneSpec(ToyBackbone, feature_names=["tokens4"]))
        fields = {"model.head": "toy", "model.backbone": "toy"}
    options = {"model.head_options.width": 6, "model.backbone_options.stride": 9}
    return load_config("voc_apam_r101", fields | options)


@pytest.fixture
def model_and_variables(config):
    model = build_model(**get_model_arguments(config, 2))
    return model, make_random_variables(get_variable_shapes(model))


def create_model(**arguments):
    defaults = {"head": "linear", "num_classes": 2, "pretrained": False}
    return attnseg.create(key=jax.random.key(0), **defaults | arguments)


def assert_padding_has_no_effect(model, variables, padded_shape, size):
    height, width = size
    images = make_pixels(2, *padded_shape)
    padded = compute_logits(model, variables, images, np.array([size, padded_shape]))
    expected = attnseg.apply(model, variables, images[0, :height, :width])
    assert compute_relative_error(padded[0, :height, :width], expected) < 1e-4


def test_config_sets_options_of_toy_modules(config, model_and_variables):
    model, _ = model_and_variables
    assert (model.head.width, model.backbone.stride, model.detail) == (6, 9, None)
    assert model.supports_padding() == (config.model.head == "toy")
    assert build_model(**get_build_arguments(model)) == model


def test_toy_padded_batch_matches_single_image(model_and_variables):
    assert_padding_has_no_effect(*model_and_variables, (96, 64), (70, 35))


def test_toy_gradient_reaches_every_parameter(model_and_variables):
    model, variables = model_and_variables

    def compute_loss(params):
        arguments = (variables | {"params": params}, make_pixels(2, 27, 27), jax.random.key(0))
        outputs, _ = attnseg.apply_training(model, *arguments)
        return attnseg.cross_entropy(outputs["out"], np.zeros((2, 27, 27), np.uint8))

    gradients = jax.jit(jax.grad(compute_loss))(variables["params"])
    assert all(np.isfinite(x).all() and np.any(x) for x in jax.tree.leaves(gradients))


def test_toy_bundle_loads_only_with_explicit_classes(config, model_and_variables, tmp_path):
    model, variables = model_and_variables
    attnseg.save(model, variables, tmp_path / "bundle", classes=["soil", "crop"])
    if config.model.head != "toy":
        with pytest.raises(AttnsegError, match=f"does not import code.*`head={HEAD_REFERENCE}`"):
            attnseg.load(tmp_path / "bundle")
        with pytest.raises(AttnsegError, match=f"`backbone={BACKBONE_REFERENCE}`"):
            attnseg.load(tmp_path / "bundle", head=ToyHead)
    loaded = attnseg.load(tmp_path / "bundle", head=ToyHead, backbone=BACKBONE_REFERENCE)
    assert loaded[0] == model
    jax.tree.map(np.testing.assert_array_equal, loaded[1], variables)


def test_token_grid_and_stage_of_equal_shape_keep_separate_valid_sizes():
    # Both are 2x2 when padded. A size of 17 pixels is one token, but two positions of the stage.
    model = build_model(
        head=TokenAndStageHead, backbone="dinov2tiny", num_classes=2, patch_stride=17
    )
    variables = make_random_variables(get_variable_shapes(model))
    assert_padding_has_no_effect(model, variables, (32, 32), (17, 30))


def test_head_without_input_features_receives_four_stages():
    model = build_model(head=DefaultInputsHead, backbone="dinov2tiny", num_classes=2)
    assert "detail" in get_variable_shapes(model)["params"]


def test_head_fields_named_encoder_and_backbone_are_ordinary_options():
    class Head(DefaultInputsHead):
        encoder: str = "mlp"
        backbone: str = "unused"

    arguments = get_build_arguments(build_model(head=Head, backbone="resnet18", num_classes=2))
    assert arguments["head_options"] == {"encoder": "mlp", "backbone": "unused"}
    assert arguments["backbone"] == get_backbone_name(Head, "resnet18") == "resnet18"


def test_get_build_arguments_omits_function_only_if_it_is_the_default():
    model = build_model(head=DefaultInputsHead, num_classes=2)
    assert build_model(**get_build_arguments(model)) == model
    with pytest.raises(AttnsegError, match=r"Cannot store DefaultInputsHead\.activation"):
        get_build_arguments(build_model(head=DefaultInputsHead, num_classes=2, activation=nn.gelu))


def test_custom_backbone_declares_normalization_and_checkpoint_names(tmp_path):
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file({"conv.weight": np.ones((2, 3, 1, 1), np.float32)}, path)
    model, variables = create_model(backbone=PretrainedBackbone, pretrained=path, output_stride=16)
    assert model.backbone.output_stride == 16
    features = attnseg.features(model, variables, np.full((1, 1, 3), 104, np.uint8), ["stage4"])
    np.testing.assert_allclose(features["stage4"], 3 * (104 - 100) / 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backbone": "tests.models.toy_backbone:Absent"}, "Cannot import the backbone"),
        ({"backbone": dict}, "expected a subclass of flax.linen.Module"),
        ({"backbone": BackboneWithoutContext}, r"must define __call__\(self, images, ctx\)"),
        ({"backbone": ConfigurableBackbone}, "Set `model.backbone_options.make_outputs`"),
        ({"backbone_options": {"depth": 2}}, "no option 'depth'. Its options are: stride, width"),
        ({"head_options": {"depth": 2}}, "no option 'depth'. Its options are: width"),
        ({"output_stride": 32}, "`model.output_stride` is 32, but it does not apply"),
        ({"pretrained": True}, "no pretrained weights.*`model.pretrained=False`"),
        ({"pretrained": "w.safetensors"}, "defines no get_torch_name"),
        ({"head": "fcn"}, "reads stage4, but the backbone ToyBackbone returns only: tokens4"),
        ({"backbone": "resnet18"}, "reads tokens4, but the backbone ResNet returns only: stage1"),
        ({"head": ToyBackbone}, "must have a field num_classes"),
    ],
)
def test_create_rejects_invalid_custom_module(arguments, message):
    with pytest.raises(AttnsegError, match=message):
        create_model(**{"head": ToyHead, "backbone": ToyBackbone} | arguments)


@pytest.mark.parametrize(
    ("make_outputs", "message"),
    [
        (lambda x: [x], "returned list; expected a dict"),
        (lambda x: {"stage4": x[0]}, r"stage4 with shape \(32, 32, 3\); expected \[1, h, w, C\]"),
    ],
)
def test_create_rejects_invalid_backbone_outputs(make_outputs, message):
    with pytest.raises(AttnsegError, match=message):
        create_model(backbone=ConfigurableBackbone, backbone_options={"make_outputs": make_outputs})


def test_fine_tuning_adapts_the_input_layer_of_a_custom_backbone(tmp_path):
    class Backbone(ToyBackbone):
        input_layers = ("embedding",)

    arguments = {"head": ToyHead, "backbone": Backbone, "num_classes": 2}
    model = build_model(**arguments)
    variables = make_random_variables(get_variable_shapes(model))
    attnseg.save(model, variables, tmp_path / "bundle", classes=["soil", "crop"])
    arguments["image_format"] = attnseg.ImageFormat(5, "uint8")
    initial_variables = make_random_variables(get_variable_shapes(build_model(**arguments)))
    source = Bundle(tmp_path / "bundle")
    adapted = transfer_weights(initial_variables, arguments, ["soil", "crop"], source)
    kernel, expected = (
        x["params"]["backbone"]["embedding"]["kernel"] for x in (adapted, variables)
    )
    assert kernel.shape[2] == 5
    np.testing.assert_allclose(kernel.sum(2), expected.sum(2), atol=1e-5)
