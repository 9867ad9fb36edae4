import flax.linen as nn
import numpy as np
import pytest

import attnseg
from attnseg.data.types import Example
from attnseg.labels import make_identity_schema
from attnseg.reports.attention import draw_attention_panels
from tests.arrays import compute_relative_error, make_pixels
from tests.equations import softmax
from tests.inference.networks import make_network

IMAGE = make_pixels(24, 32)


class AttentionHead(nn.Module):
    """The example head of docs/api.md, with a second attention block."""

    num_classes: int

    @nn.compact
    def __call__(self, stages, ctx):
        x = attnseg.ConvBN(8, 3, name="reduce")(stages["stage4"], ctx)
        x = attnseg.AdaptivePositionAttention(bases=4, name="attention")(x, ctx)
        x = attnseg.AdaptivePositionAttention(bases=2, name="second")(x, ctx)
        return {"out": attnseg.Conv(self.num_classes, name="classifier")(x, ctx)}


class SowingHead(nn.Module):
    """Has no attention, but sows values under the names that attention blocks use."""

    num_classes: int

    @nn.compact
    def __call__(self, stages, ctx):
        x = stages["stage4"]
        self.sow("intermediates", "mean_activation", x.mean())
        self.sow("intermediates", "weights", x.mean((1, 2)))
        self.sow("intermediates", "queries", x)
        return {"out": attnseg.Conv(self.num_classes, name="classifier")(x, ctx)}


def test_attention_maps_match_the_softmax_of_named_features():
    model, variables = make_network("dafe")
    features = attnseg.features(model, variables, IMAGE)
    assert features["stage2"].shape == (3, 4, 8)
    assert features["border4"].shape == (6, 8, 1)
    weights = attnseg.attention_maps(model, variables, IMAGE, [[0, 0], [23, 13]])["attention1"]
    scores = np.asarray(features["attention1/keys"]) @ features["attention1/queries"][5, 3]
    assert compute_relative_error(weights[1], softmax(scores.ravel()).reshape(6, 8)) < 1e-5


def test_features_lists_the_valid_names():
    with pytest.raises(attnseg.AttnsegError, match=r"choose one of: .*stage1"):
        attnseg.features(*make_network("fcn"), IMAGE, ["stage5"])


def test_attention_maps_of_a_custom_head_use_each_blocks_grid():
    model, variables = make_network(AttentionHead)
    image = make_pixels(40, 48)
    weights = attnseg.attention_maps(model, variables, image, [[3, 4]])
    assert weights["attention"].shape == (1, 4, 4)
    assert weights["second"].shape == (1, 2, 2)
    assert weights["attention"].sum() == pytest.approx(1, abs=1e-5)
    example = Example(id="a", image=image, label=np.zeros((40, 48), np.uint8))
    schema = make_identity_schema({"a": (0, 0, 0), "b": (9, 9, 9), "c": (99, 99, 99)})
    assert len(draw_attention_panels(model, variables, example, schema)) == 3


def test_custom_head_may_sow_values_that_are_not_feature_maps():
    model, variables = make_network(SowingHead)
    features = attnseg.features(model, variables, IMAGE)
    assert "mean_activation" not in features
    assert compute_relative_error(features["weights"], features["stage4"].mean((0, 1))) < 1e-5
    assert attnseg.attention_maps(model, variables, IMAGE, [[3, 4]]) == {}
