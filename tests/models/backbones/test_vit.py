"""DINOv2 and the loading of its pretrained weights, compared with the transformers library."""

import jax
import numpy as np
import pytest
import safetensors.numpy

from attnseg import AttnsegError, ops
from attnseg.inference.profiling import count_model_costs
from attnseg.models.backbones import BACKBONES
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.models.layers import Context
from attnseg.models.pretrained import read_backbone_weights
from tests.arrays import compute_relative_error, make_normal_array


def build_backbone(name, **options):
    model = build_model(head="fcn", backbone=name, num_classes=2, **options)
    return model.backbone, {"params": get_variable_shapes(model)["params"]["backbone"]}


@pytest.mark.parametrize(
    ("name", "size"),
    [("dinov2s", "small"), pytest.param("dinov2b", "base", marks=pytest.mark.exhaustive)],
)
def test_pretrained_tokens_and_stages_match_transformers(name, size):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    reference = transformers.AutoModel.from_pretrained(f"facebook/dinov2-{size}").eval()
    backbone, shapes = build_backbone(name, output_stride=16)
    variables = read_backbone_weights(BACKBONES[name].default_weights, BACKBONES[name], shapes)
    # At the second size, the reference's own float32 rounding error would exceed the tolerance.
    for height, width, dtype in [(518, 518, torch.float32), (126, 574, torch.float64)]:
        x = make_normal_array(1, height, width, 3)
        outputs = jax.jit(lambda v, x: backbone.apply(v, x, Context()))(variables, x)
        with torch.no_grad():
            image = torch.tensor(x, dtype=dtype).movedim(3, 1)
            hidden_states = reference.to(dtype)(image, output_hidden_states=True).hidden_states
            for stage, stride in [(2, 8), (3, 16), (4, 16)]:
                tokens = reference.layernorm(hidden_states[3 * stage])[:, 1:]
                grid = tokens.mT.reshape(1, -1, height // 14, width // 14)
                actual = outputs[f"tokens{stage}"].tokens
                assert compute_relative_error(actual, grid.movedim(1, 3)) < 1e-4
                shape = (-(-height // stride), -(-width // stride))
                resized = torch.nn.functional.interpolate(grid, shape, mode="bilinear")
                actual = outputs[f"stage{stage}"]
                assert compute_relative_error(actual, resized.movedim(1, 3)) < 1e-4


def test_large_parameter_count_matches_transformers():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    with torch.device("meta"):
        reference = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, image_size=518))
    _, shapes = build_backbone("dinov2l")
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    assert parameter_count == reference.num_parameters() - 1024  # There is no mask token.


@pytest.mark.parametrize("shape", [(1, 1), (3, 20), (7, 7)])
def test_resize_bicubic_matches_torch_with_and_without_padding(shape):
    torch = pytest.importorskip("torch")
    x = make_normal_array(1, 7, 7, 4)
    expected = torch.nn.functional.interpolate(torch.tensor(x).movedim(3, 1), shape, mode="bicubic")
    padded = ops.resize_bicubic(x, (9, 24), np.array([(9, 24), shape]))[1:, : shape[0], : shape[1]]
    for actual in (ops.resize_bicubic(x, shape), padded):
        assert compute_relative_error(actual, expected.movedim(1, 3)) < 1e-5


def test_mac_count_includes_attention():
    counts = count_model_costs(build_model(head="fcn", backbone="dinov2s", num_classes=2), 224, 224)
    assert counts.macs - counts.conv_macs == 12 * 2 * 257**2 * 384


def test_weights_of_another_backbone_are_rejected(tmp_path):
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file({"conv1.weight": make_normal_array(4, 3, 7, 7)}, path)
    _, shapes = build_backbone("dinov2s")
    with pytest.raises(AttnsegError, match="does not match the backbone"):
        read_backbone_weights(str(path), BACKBONES["dinov2s"], shapes)
