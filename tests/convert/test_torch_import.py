"""Imports checkpoints with random weights that torchvision and mmsegmentation have written."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import attnseg
from attnseg.cli.main import main
from attnseg.constants import MEAN_RGB, STD_RGB
from attnseg.convert.torch_import import convert_checkpoint
from attnseg.models.factory import build_model
from attnseg.models.torch_checkpoint import read_torch_checkpoint
from tests.arrays import compute_relative_error, make_pixels
from tests.mmseg import import_mmseg_models

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IMAGES = make_pixels(1, 65, 48)
TORCH_IMAGES = torch.tensor(np.float32((IMAGES - np.array(MEAN_RGB)) / STD_RGB)).movedim(-1, 1)
CLASS_NAMES = ["<b>", "b", "c"]


def randomize_weights(module):
    """Randomize all weights: initial values of 0 or 1 could hide a tensor that is not imported."""
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 4:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif name.endswith(("bias", "mean")):
            tensor.normal_(0, 0.1)
        elif tensor.is_floating_point():
            tensor.uniform_(0.6, 1.0)
    return module.eval().requires_grad_(False)


def write_mmseg_checkpoint(path, head_config, backbone_config=(), is_legacy=False):
    """Save a model as mmengine does, or as mmsegmentation 0.x did, and return the model."""
    import_mmseg_models()
    from mmengine import Config, MessageHub
    from mmengine.registry import init_default_scope
    from mmseg.registry import MODELS

    head_defaults = {"num_classes": 3, "channels": 16, "norm_cfg": {"type": "BN"}}
    model_config = {
        "type": "EncoderDecoder",
        "data_preprocessor": {
            "type": "SegDataPreProcessor",
            "mean": MEAN_RGB,
            "std": STD_RGB,
            "bgr_to_rgb": True,
        },
        "backbone": {
            "type": "ResNetV1c",
            "depth": 18,
            "strides": (1, 2, 1, 1),
            "dilations": (1, 1, 2, 4),
            "contract_dilation": True,
            **dict(backbone_config),
        },
        "decode_head": {"in_channels": 512, "in_index": 3, **head_defaults, **head_config},
        "auxiliary_head": {"type": "FCNHead", "in_channels": 256, "in_index": 2, **head_defaults},
    }
    config = Config({"model": model_config})
    init_default_scope("mmseg")
    torch_model = randomize_weights(MODELS.build(config.model))
    message_hub = MessageHub.get_instance("logs")
    message_hub.update_scalar("loss", 1.0)
    if is_legacy:
        meta = {"config": config.pretty_text, "CLASSES": CLASS_NAMES}
    else:
        meta = {"cfg": config.pretty_text, "dataset_meta": {"classes": CLASS_NAMES}}
    checkpoint = {
        "meta": meta,
        "state_dict": torch_model.state_dict(),
        "message_hub": message_hub.state_dict(),
    }
    torch.save(checkpoint, path, _use_new_zipfile_serialization=not is_legacy)
    return torch_model


def convert_in_memory(checkpoint, **options):
    with mock.patch("attnseg.convert.torch_import.read_torch_checkpoint", return_value=checkpoint):
        return convert_checkpoint(Path("model.pth"), **options)


@pytest.fixture(scope="module")
def checkpoint_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "model.pth"
    write_mmseg_checkpoint(path, {"type": "FCNHead"})
    return path


@pytest.fixture(scope="module")
def checkpoint(checkpoint_path):
    return read_torch_checkpoint(checkpoint_path)


def test_import_command_reproduces_torchvision_logits(tmp_path, capsys):
    segmentation = pytest.importorskip("torchvision").models.segmentation
    torch_model = randomize_weights(segmentation.fcn_resnet50(weights_backbone=None, aux_loss=True))
    torch.save(torch_model.state_dict(), tmp_path / "fcn.pth")
    assert main(["import", str(tmp_path / "fcn.pth"), f"--out={tmp_path / 'bundle'}"]) == 0
    assert "fcn on resnet50, at output stride 8, with the classes of voc" in capsys.readouterr().out
    logits = attnseg.apply(*attnseg.load(tmp_path / "bundle"), IMAGES)
    assert compute_relative_error(logits, torch_model(TORCH_IMAGES)["out"].movedim(1, -1)) < 1e-4


def test_import_command_stores_custom_class_names(checkpoint_path, tmp_path, capsys):
    assert main(["import", str(checkpoint_path), f"--out={tmp_path}", "--classes=x,y,z"]) == 0
    assert "with 3 classes" in capsys.readouterr().out
    assert list(attnseg.load_legend(tmp_path).classes) == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("head_config", "backbone_config", "is_legacy"),
    [
        ({"type": "FCNHead"}, {}, True),
        ({"type": "PSPHead"}, {"strides": (1, 2, 2, 1), "dilations": (1, 1, 1, 2)}, False),
        ({"type": "DAHead", "pam_channels": 4}, {}, False),
    ],
)
def test_import_reproduces_mmseg_logits(tmp_path, head_config, backbone_config, is_legacy):
    path = tmp_path / "model.pth"
    torch_model = write_mmseg_checkpoint(path, head_config, backbone_config, is_legacy)
    expected = torch_model.encode_decode(TORCH_IMAGES, [{"img_shape": IMAGES.shape[1:3]}])
    imported = convert_checkpoint(path)
    logits = attnseg.apply(build_model(**imported.model_arguments), imported.variables, IMAGES)
    assert compute_relative_error(logits, expected.movedim(1, -1)) < 1e-4
    assert list(imported.label_schema.classes) == CLASS_NAMES

    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(attnseg.AttnsegError, match="not a valid PyTorch checkpoint"):
        convert_checkpoint(path)


@pytest.mark.parametrize(
    ("head_config", "backbone_config", "message"),
    [
        ({"type": "FCNHead", "align_corners": True}, {}, "align_corners is True; expected False"),
        ({"type": "FCNHead", "dilation": 6}, {}, "dilation is 6; expected 1"),
        ({"type": "FCNHead", "act_cfg": None}, {}, "act_cfg.type is None; expected 'ReLU'"),
        ({"type": "FCNHead"}, {"contract_dilation": False}, "contract_dilation is False"),
        ({"type": "FCNHead", "kernel_size": 1}, {}, "convs.0.conv.weight has shape"),
        ({"type": "ASPPHead"}, {}, "tensors do not match fcn on resnet18"),
    ],
)
def test_unsupported_architecture_is_rejected(tmp_path, head_config, backbone_config, message):
    write_mmseg_checkpoint(tmp_path / "model.pth", head_config, backbone_config)
    with pytest.raises(attnseg.AttnsegError, match=message):
        convert_checkpoint(tmp_path / "model.pth")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_stride": 16}, "`output_stride` is 16, but the checkpoint's config has 8"),
        ({"class_names": ["x", "y"]}, "`classes` has 2 names, but the model predicts 3"),
    ],
)
def test_argument_that_contradicts_checkpoint_is_rejected(checkpoint, options, message):
    with pytest.raises(attnseg.AttnsegError, match=message):
        convert_in_memory(checkpoint, **options)


@pytest.mark.parametrize(
    ("key", "prefix"),
    [
        ("model_state_dict", ""),
        ("weights", "_orig_mod."),
        ("state_dict", "model._orig_mod.module."),
        (None, "module.model."),
    ],
)
def test_state_dict_is_found_under_any_key_and_prefix(checkpoint, key, prefix):
    state_dict = {prefix + name: tensor for name, tensor in checkpoint["state_dict"].items()}
    wrapped = {"epoch": 3, "optimizer_state_dict": {"state": {}}, key: state_dict}
    variables = convert_in_memory(wrapped if key else state_dict).variables
    np.testing.assert_array_equal(
        variables["params"]["head"]["classifier"]["conv"]["bias"],
        checkpoint["state_dict"]["decode_head.conv_seg.bias"],
    )


def test_ambiguous_state_dicts_are_rejected(checkpoint):
    state_dict = checkpoint["state_dict"]
    with pytest.raises(attnseg.AttnsegError, match="'student', 'teacher'"):
        convert_in_memory({"student": state_dict, "teacher": state_dict})
    prefixed = {f"module.{name}": tensor for name, tensor in state_dict.items()}
    with pytest.raises(attnseg.AttnsegError, match="several prefixes"):
        convert_in_memory(state_dict | prefixed)


@pytest.mark.parametrize(
    ("dataset_meta", "config", "expected_values"),
    [
        ({"reduce_zero_label": True}, "", [1, 2, 3]),
        ({}, "data = dict(train=dict(pipeline=[dict(reduce_zero_label=True)]))", [1, 2, 3]),
        ({}, "train_dataloader = dict(dataset=dict(reduce_zero_label=False))", [0, 1, 2]),
        ({"reduce_zero_label": False}, "unused = dict(reduce_zero_label=True)", [0, 1, 2]),
    ],
)
def test_reduce_zero_label_shifts_mask_values(checkpoint, dataset_meta, config, expected_values):
    meta = {"cfg": f"{checkpoint['meta']['cfg']}\n{config}", "dataset_meta": dataset_meta}
    schema = convert_in_memory(checkpoint | {"meta": meta}).label_schema
    assert schema.values == expected_values
    assert {schema.label_map[value] for value in {0, 255} - set(expected_values)} == {None}


def test_reader_decodes_tensor_views_and_calls_no_pickled_function(tmp_path):
    marker_path = tmp_path / "called"

    class PickledCall:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    path = tmp_path / "model.pth"
    view = torch.arange(24.0).reshape(4, 6).bfloat16()[1:, ::2].T
    torch.save({"view": torch.nn.Parameter(view), "call": PickledCall()}, path)
    decoded_view = np.asarray(read_torch_checkpoint(path)["view"], np.float32)
    np.testing.assert_array_equal(decoded_view, view.float())
    with pytest.raises(attnseg.AttnsegError, match="entry call is not a tensor"):
        convert_checkpoint(path)
    assert not marker_path.exists()
