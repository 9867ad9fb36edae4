"""A linear probe: one 1x1 convolution on a ViT's token grids, or on a CNN's last stage."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from attnseg.models.features import TOKEN_GRID_NAMES
from attnseg.models.heads.common import LOGIT_SCALE, apply_classifiers
from attnseg.models.layers import Context
from attnseg.ops import FeatureDict


class Linear(nn.Module):
    """The `linear` head: a classifier on the concatenation of its input features."""

    output_stride: ClassVar[int] = 8
    input_features: ClassVar[tuple[str, ...]] = TOKEN_GRID_NAMES
    fallback_features: ClassVar[tuple[str, ...]] = ("stage4",)

    num_classes: int
    dropout: float = 0.0  # The channel dropout rate before the classifier.

    @nn.compact
    def __call__(self, features: FeatureDict, ctx: Context) -> FeatureDict:
        x = jnp.concatenate([features[name] for name in sorted(features)], -1)
        return {"out": LOGIT_SCALE * apply_classifiers(self, ctx, x)["out"]}
