"""Heads compared with torchvision's and mmsegmentation's, using the same weights."""

import re
from functools import partial

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

import attnseg
from attnseg.constants import MEAN_RGB, STD_RGB
from attnseg.models.backbones.spec import get_conv_bn_torch_name
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.models.heads import HEADS
from attnseg.models.heads.deeplabv3plus import ASPP
from attnseg.models.layers import Context
from attnseg.models.pretrained import read_backbone_weights
from tests.arrays import (
    compute_relative_error,
    make_normal_array,
    make_pixels,
    make_random_variables,
)
from tests.mmseg import import_mmseg_models

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MMSEG_HEAD_OPTIONS = {
    "in_channels": 24,
    "channels": 16,
    "num_classes": 5,
    "in_index": 3,
    "norm_cfg": {"type": "BN"},
}


@pytest.fixture(scope="module")
def mmseg():
    return import_mmseg_models()


def convert_to_state_dict(variables, name_map):
    """Convert Flax variables to a PyTorch state dict.

    Each key of `name_map` is a regular expression for a Flax module path. Its value is a template
    or a function that gives the PyTorch module, or a convolution and a norm separated by a space.
    """
    arrays = flatten_dict(variables["params"]) | flatten_dict(variables.get("batch_stats", {}))
    state_dict = {}
    for (*module_path, leaf), array in arrays.items():
        path = ".".join(module_path)
        (match,) = filter(None, (re.fullmatch(pattern, path) for pattern in name_map))
        template = name_map[match.re.pattern]
        target = template(*match.groups()) if callable(template) else match.expand(template)
        if (*module_path, "mean") in arrays:
            modules = target.split() if " " in target else (f"{target}.conv", f"{target}.bn")
            name = get_conv_bn_torch_name(*modules, leaf)
        else:
            name = f"{target}.{ {'kernel': 'weight', 'gate': 'scale'}.get(leaf, leaf) }"
        tensor = torch.tensor(array)
        state_dict[name] = tensor.permute(3, 2, 0, 1) if array.ndim == 4 else tensor
    return state_dict


def load_reference(module, state_dict):
    module.load_state_dict(state_dict)
    return module.eval().requires_grad_(False)


def convert_to_nchw(x):
    return torch.tensor(np.asarray(x, np.float32)).movedim(-1, 1)


def apply_module(module, x, make_variables=make_random_variables):
    """Return the output of a Flax module, and the variables that it was applied with."""
    ctx = Context(auxiliary=True)
    variables = make_variables(jax.eval_shape(lambda x: module.init(jax.random.key(0), x, ctx), x))
    return jax.jit(lambda v, x: module.apply(v, x, ctx))(variables, x), variables


def assert_close(actual_nhwc, expected_nchw):
    assert compute_relative_error(actual_nhwc, expected_nchw.movedim(1, -1)) < 1e-4


@pytest.mark.parametrize("shape", [(13, 17), (4, 4)])
def test_psp_matches_mmsegmentation(mmseg, shape):
    x = make_normal_array(2, *shape, 24)
    logits, variables = apply_module(HEADS["psp"](5, width=16), {"stage4": x})
    name_map = {
        r"pyramid.bins(\d)": lambda bins: f"psp_modules.{'1236'.index(bins)}.1",
        "pyramid.project": "bottleneck",
        "classifier.conv": "conv_seg",
    }
    state_dict = convert_to_state_dict(variables, name_map)
    reference = load_reference(mmseg.PSPHead(**MMSEG_HEAD_OPTIONS), state_dict)
    assert_close(logits["out"], reference([None] * 3 + [convert_to_nchw(x)]))


def test_danet_outputs_match_mmsegmentation(mmseg):
    x = 0.3 * make_normal_array(2, 5, 7, 24)  # Larger values saturate the channel softmax.
    logits, variables = apply_module(HEADS["danet"](5, width=16, key_width=4), {"stage4": x})
    name_map = {
        r"(.am)_reduce": r"\1_in_conv",
        r"(.am)_refine": r"\1_out_conv",
        r"(.am)": r"\1.gamma",
        r"pam\.(\w+)": r"pam.\1_project",
        r"aux_(.am).conv": r"\1_conv_seg",
        "classifier.conv": "conv_seg",
    }
    state_dict = convert_to_state_dict(variables, name_map)
    state_dict["pam.key_project.bias"] = torch.ones(4)  # The softmax cancels this bias.
    reference = load_reference(mmseg.DAHead(pam_channels=4, **MMSEG_HEAD_OPTIONS), state_dict)
    reference_logits = reference([None] * 3 + [convert_to_nchw(x)])
    for name, expected in zip(("out", "aux_pam", "aux_cam"), reference_logits, strict=True):
        assert_close(logits[name], expected)


def test_unet_matches_mmsegmentation(mmseg):
    model = build_model(head="unet", num_classes=5, width=4)
    variables = make_random_variables(get_variable_shapes(model))
    images = make_pixels(1, 32, 48)
    name_map = {
        r"backbone.level(\d)_(\d)": lambda level, index: (
            f"0.encoder.{level}.{min(int(level), 1)}.convs.{index}"
        ),
        r"head.up(\d)": r"0.decoder.\1.upsample.interp_upsample.1",
        r"head.join(\d)": r"0.decoder.\1.conv_block.convs.0",
        r"head.refine(\d)": r"0.decoder.\1.conv_block.convs.1",
        "head.classifier": "1",
    }
    upsample_config = {
        "type": mmseg.backbones.unet.InterpConv,
        "upsample_cfg": {"scale_factor": 2, "mode": "nearest"},
        "kernel_size": 3,
        "padding": 1,
    }
    modules = [mmseg.UNet(base_channels=4, upsample_cfg=upsample_config), torch.nn.Conv2d(4, 5, 1)]
    state_dict = convert_to_state_dict(variables, name_map)
    unet, classifier = load_reference(torch.nn.ModuleList(modules), state_dict)
    expected = classifier(unet(convert_to_nchw((images - np.array(MEAN_RGB)) / STD_RGB))[-1])
    assert_close(attnseg.apply(model, variables, images), expected)


def test_aspp_matches_torchvision():
    x = make_normal_array(2, 9, 14, 24)
    y, variables = apply_module(ASPP(16, (2, 6, 12)), x)
    name_map = {
        "point": "convs.0.0 convs.0.1",
        r"atrous(\d)": lambda index: f"convs.{int(index) + 1}.0 convs.{int(index) + 1}.1",
        "image": "convs.4.1 convs.4.2",
        "project": "project.0 project.1",
    }
    aspp = torchvision.models.segmentation.deeplabv3.ASPP(24, (2, 6, 12), 16)
    reference = load_reference(aspp, convert_to_state_dict(variables, name_map))
    assert_close(y, reference(convert_to_nchw(x)))


def test_segnet_encoder_matches_torchvision_vgg16(tmp_path):
    torch.manual_seed(0)
    vgg = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"], batch_norm=True)
    tensors = {f"features.{name}": value.numpy() for name, value in vgg.state_dict().items()}
    tensors["classifier.6.bias"] = np.zeros(1000, np.float32)
    path = tmp_path / "vgg.safetensors"
    safetensors.numpy.save_file(tensors, path)
    model = build_model(head="segnet", num_classes=5)
    x = make_normal_array(1, 32, 32, 3)
    read_weights = partial(read_backbone_weights, str(path), model.get_backbone_spec())
    levels, _ = apply_module(model.backbone, x, read_weights)
    with torch.no_grad():
        assert_close(levels["level1"], vgg.eval()[:13](convert_to_nchw(x)))
        assert_close(levels["level4"], vgg[:-1](convert_to_nchw(x)))
