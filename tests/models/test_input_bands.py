"""Models for images whose bands are not RGB."""

import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

import attnseg
from attnseg import ImageFormat
from attnseg.models.backbones import BACKBONES
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.models.input_bands import adapt_rgb_kernel, is_input_kernel
from attnseg.models.pretrained import convert_kernel_to_hwio, read_backbone_weights
from tests.arrays import (
    compute_relative_error,
    make_normal_array,
    make_pixels,
    make_random_variables,
)
from tests.tiny import SMALL_HEAD_OPTIONS


def build_small_model(head="fcn", backbone="tiny", **options):
    return build_model(
        head=head, backbone=backbone, num_classes=2, **SMALL_HEAD_OPTIONS[head], **options
    )


@pytest.mark.parametrize("channel_count", [2, 4, 16])
@pytest.mark.parametrize(
    ("backbone", "layer", "torch_name"),
    [
        ("resnet18", "stem", "conv1.weight"),
        ("dinov2s", "patches", "embeddings.patch_embeddings.projection.weight"),
    ],
)
def test_adapted_kernel_preserves_response_to_grey(
    tmp_path, backbone, layer, torch_name, channel_count
):
    tensor = make_normal_array(8, 3, 5, 5)
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file({torch_name: tensor}, path)
    is_flattened = layer == "patches"
    shape = (1, 1, 25 * channel_count, 8) if is_flattened else (5, 5, channel_count, 8)
    shapes = {"params": {layer: {"kernel": np.zeros(shape)}}}
    variables = read_backbone_weights(
        str(path), BACKBONES[backbone], shapes, ImageFormat(channel_count)
    )
    kernel = variables["params"][layer]["kernel"]
    filters = kernel.reshape(5, 5, channel_count, 8)
    assert compute_relative_error(filters.sum(2), tensor.sum(1).transpose(1, 2, 0)) < 1e-5
    assert filters.all()
    # Fine-tuning adapts a kernel that is already in Flax's layout.
    adapted = adapt_rgb_kernel(convert_kernel_to_hwio(tensor, is_flattened), channel_count)
    np.testing.assert_allclose(adapted, kernel, atol=1e-6)


@pytest.mark.parametrize(
    ("head", "backbone", "options"),
    [
        ("fcn", "resnet18", {}),
        ("fcn", "resnet18", {"deep_stem": True}),
        ("apam", "dinov2tiny", {"gau": "off"}),
        ("linear", "dinov2tiny", {}),
        ("unet", "tiny", {}),
        ("segnet", "tiny", {}),
    ],
)
def test_only_input_kernels_depend_on_bands_and_stay_trainable(head, backbone, options):
    rgb_model = build_small_model(head, backbone, frozen="backbone", **options)
    multiband_model = rgb_model.clone(image_format=ImageFormat(5))
    rgb_params = flatten_dict(get_variable_shapes(rgb_model)["params"])
    multiband_params = flatten_dict(get_variable_shapes(multiband_model)["params"])
    changed = {path for path, x in rgb_params.items() if x.shape != multiband_params[path].shape}
    spec = rgb_model.get_backbone_spec()
    assert changed == {path for path in rgb_params if is_input_kernel(path, spec)}
    rgb_frozen = set(filter(rgb_model.is_frozen, rgb_params))
    multiband_frozen = set(filter(multiband_model.is_frozen, rgb_params))
    assert multiband_frozen == rgb_frozen - changed != rgb_frozen


def test_frozen_vit_stays_frozen_if_head_reads_detail_branch():
    model = build_small_model("apam", "dinov2tiny", frozen="backbone", image_format=ImageFormat(4))
    assert model.is_frozen(("backbone", "patches", "kernel"))
    assert not model.is_frozen(("detail", "stride2", "kernel"))


def test_model_rescales_pixels_from_intensity_range():
    grey = make_pixels(9, 11)[..., :1]
    grey[0, 0] = 0
    variables = make_random_variables(get_variable_shapes(build_small_model()))
    expected = attnseg.apply(build_small_model(scale=1.5), variables, grey.repeat(3, -1))
    samples = np.float32(grey / 255 * 20 - 5)
    samples[0, 0] = np.nan
    model = build_small_model(scale=1.5, image_format=ImageFormat(1, "float32", [(-5, 15)]))
    assert compute_relative_error(attnseg.apply(model, variables, samples), expected) < 1e-5
    tiled = attnseg.apply_tiled(lambda x: attnseg.apply(model, variables, x), samples, (9, 11))
    assert compute_relative_error(tiled, expected) < 1e-5
