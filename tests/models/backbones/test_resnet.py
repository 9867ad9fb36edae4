"""ResNet and the loading of its pretrained weights, compared with timm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

import attnseg
from attnseg.models.backbones import identify_backbone
from attnseg.models.backbones.resnet import ResNet, get_torch_name
from attnseg.models.layers import Context
from attnseg.models.pretrained import read_backbone_weights
from tests.arrays import compute_relative_error, make_normal_array, make_random_variables


def get_backbone_shapes(backbone):
    return jax.eval_shape(
        lambda: backbone.init(jax.random.key(0), jnp.zeros((1, 32, 32, 3)), Context())
    )


def assert_stages_match(backbone, source, reference, image_sizes):
    torch = pytest.importorskip("torch")
    _, spec = identify_backbone(backbone)
    variables = read_backbone_weights(source, spec, get_backbone_shapes(backbone))
    for size in image_sizes:
        x = make_normal_array(2, size, size, 3)
        stages = jax.jit(lambda v, x: backbone.apply(v, x, Context()))(variables, x)
        with torch.no_grad():
            _, torch_stages = reference.eval().forward_intermediates(torch.tensor(x).movedim(3, 1))
        for stage in (1, 2, 3, 4):
            expected = torch_stages[stage].movedim(1, 3)
            assert compute_relative_error(stages[f"stage{stage}"], expected) < 1e-4


def create_from_weights(path):
    options = {"head": "fcn", "backbone": "resnet18", "num_classes": 2, "width": 8}
    return attnseg.create(**options, key=jax.random.key(0), pretrained=path)


@pytest.fixture(scope="module")
def state_dict():
    """Random float16 ResNet-18 weights, with PyTorch's names and layout."""
    variables = flatten_dict(make_random_variables(get_backbone_shapes(ResNet(18))))
    return {
        get_torch_name(path[1:]): np.ascontiguousarray(
            value.transpose(3, 2, 0, 1) if value.ndim == 4 else value, np.float16
        )
        for path, value in variables.items()
    }


@pytest.mark.parametrize("stride", [8, 32])
@pytest.mark.parametrize("depth", [18, 50])
def test_pretrained_stages_match_timm(depth, stride):
    timm = pytest.importorskip("timm")
    reference = timm.create_model(f"resnet{depth}.tv_in1k", pretrained=True, output_stride=stride)
    backbone = ResNet(depth, stride)
    _, spec = identify_backbone(backbone)
    assert_stages_match(backbone, spec.default_weights, reference, (64, 65))


def test_deep_stem_and_multi_grid_match_timm(tmp_path):
    timm = pytest.importorskip("timm")
    reference = timm.create_model("resnet50c", output_stride=16, zero_init_last=False)
    for block, dilation in zip(reference.layer4, (1, 2, 4), strict=True):
        block.conv2.dilation = (dilation, dilation)
        block.conv2.padding = (dilation, dilation)
    tensors = {name: value.numpy() for name, value in reference.state_dict().items()}
    safetensors.numpy.save_file(tensors, tmp_path / "w.safetensors")
    backbone = ResNet(50, 16, deep_stem=True, multi_grid=(1, 2, 4))
    assert_stages_match(backbone, str(tmp_path / "w.safetensors"), reference, [81])


@pytest.mark.parametrize(
    ("depth", "expected"), [(34, 21_284_672), (101, 42_500_160), (152, 58_143_808)]
)
def test_parameter_count_matches_torchvision(depth, expected):
    params = get_backbone_shapes(ResNet(depth))["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == expected


def test_create_converts_float16_weights(tmp_path, state_dict):
    safetensors.numpy.save_file(state_dict, tmp_path / "w.safetensors")
    _, variables = create_from_weights(tmp_path / "w.safetensors")
    variance = variables["batch_stats"]["backbone"]["stem"]["var"]
    assert variance.dtype == np.float32
    np.testing.assert_array_equal(variance, state_dict["bn1.running_var"])


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_create_reads_pth_file(tmp_path, state_dict, is_wrapped):
    torch = pytest.importorskip("torch")
    content = {name: torch.tensor(value) for name, value in state_dict.items()}
    if is_wrapped:
        content = {"epoch": 3, "state_dict": {f"module.{name}": x for name, x in content.items()}}
    torch.save(content, tmp_path / "w.pth")
    _, variables = create_from_weights(tmp_path / "w.pth")
    expected = state_dict["conv1.weight"].transpose(2, 3, 1, 0)
    np.testing.assert_array_equal(variables["params"]["backbone"]["stem"]["kernel"], expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer4.1.bn2.bias": None}, "layer4.1.bn2.bias is missing"),
        ({"bn1.bias": np.zeros(3)}, r"bn1.bias has shape \(3,\); expected \(64,\)"),
        ({"layer1.2.conv1.weight": np.zeros(3)}, "layer1.2.conv1.weight is unexpected"),
    ],
)
def test_create_rejects_partly_matching_weights(tmp_path, state_dict, changes, message):
    tensors = {name: value for name, value in (state_dict | changes).items() if value is not None}
    safetensors.numpy.save_file(tensors, tmp_path / "w.safetensors")
    with pytest.raises(attnseg.AttnsegError, match=message):
        create_from_weights(tmp_path / "w.safetensors")


def test_create_rejects_missing_or_truncated_weights(tmp_path, state_dict):
    path = tmp_path / "w.safetensors"
    for missing_path in (path, ""):
        with pytest.raises(attnseg.AttnsegError, match="no weights file"):
            create_from_weights(missing_path)
    path.write_bytes(safetensors.numpy.save(state_dict)[:-100])
    with pytest.raises(attnseg.AttnsegError, match="not a valid safetensors file"):
        create_from_weights(path)
    (tmp_path / "w.pth").write_bytes(b"PK")
    with pytest.raises(attnseg.AttnsegError, match="not a valid PyTorch checkpoint"):
        create_from_weights(tmp_path / "w.pth")
