"""The discriminative feature network (Yu et al. 2018): a smooth network and a border network.

In the variable names, `enter` is the refinement block on a backbone stage, and `leave` the one
after that stage has been merged with the others.
"""

from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from attnseg import ops
from attnseg.errors import require_non_negative, require_positive
from attnseg.models.features import STAGE_NAMES
from attnseg.models.layers import Context, Conv, ConvBN, add_residual
from attnseg.ops import FeatureDict, FeatureMap


class RefinementBlock(nn.Module):
    """The refinement residual block (RRB)."""

    width: int  # Output channels.
    use_batch_norm: bool  # Normalize the skip and the residual branch. The paper does not.

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        make_linear_layer = (
            partial(ConvBN, relu=False) if self.use_batch_norm else partial(Conv, use_bias=False)
        )
        x, projection = make_linear_layer(self.width, name="project").apply_with_projection(x, ctx)
        conv_input = projection if projection.is_folding_cheaper else x
        y = ConvBN(self.width, 3, name="conv1")(conv_input, ctx)
        y = make_linear_layer(self.width, 3, name="conv2")(y, ctx)
        return add_residual(x, y, relu=True)


class ChannelAttention(nn.Module):
    """The channel attention block (CAB): adds channel-gated `low` features to upsampled `high`.

    Call it as `(low, high, ctx)`, with equal channel counts. The output has the shape of `low`.
    """

    @nn.compact
    def __call__(self, low: FeatureMap, high: FeatureMap, ctx: Context) -> FeatureMap:
        high = ctx.resize_like(high, low)
        pooled = jnp.concatenate([ctx.global_mean(low), ctx.global_mean(high)], -1)
        hidden = nn.relu(Conv(low.shape[-1], name="hidden")(pooled, ctx))
        gate = nn.sigmoid(Conv(low.shape[-1], name="gate")(hidden, ctx))
        return ops.cast_like(gate, low) * low + high


class BorderNetwork(nn.Module):
    """The bottom-up branch that predicts class borders: one logit map per stage, at stride 4."""

    width: int
    use_batch_norm: bool

    @nn.compact
    def __call__(self, stages: FeatureDict, ctx: Context) -> FeatureDict:
        make_block = partial(RefinementBlock, self.width, self.use_batch_norm)
        x = make_block(name="enter1")(stages["stage1"], ctx)
        logits = {}
        for stage in (1, 2, 3, 4):
            if stage > 1:
                lateral = make_block(name=f"enter{stage}")(stages[f"stage{stage}"], ctx)
                x = make_block(name=f"leave{stage}")(x + ctx.resize_like(lateral, x), ctx)
            logits[f"border{stage}"] = Conv(1, name=f"classifier{stage}")(x, ctx)
        return logits


class DFN(nn.Module):
    """The `dfn` head: a top-down decoder with channel attention, and a border network."""

    output_stride: ClassVar[int] = 32
    input_features: ClassVar[tuple[str, ...]] = STAGE_NAMES

    num_classes: int
    width: int = 512  # The channels of the smooth network, which is the decoder.
    normalised: bool = False  # The `use_batch_norm` of the refinement blocks.
    classifier_expansion: int = 9  # Channels per class of an RRB before each classifier, or 0.
    border_width: int = 21  # The channels of the border network.
    aux_weight: float = 1.0  # The weight of the loss at each of stages 2 to 4.
    border_weight: float = 0.1  # The weight of each border loss. 0: no border network.

    def __post_init__(self) -> None:
        require_positive(width=self.width, border_width=self.border_width)
        require_non_negative(
            classifier_expansion=self.classifier_expansion,
            aux_weight=self.aux_weight,
            border_weight=self.border_weight,
        )
        super().__post_init__()

    @nn.compact
    def __call__(self, stages: FeatureDict, ctx: Context) -> FeatureDict:
        make_block = partial(RefinementBlock, self.width, self.normalised)
        x = self._compute_global_context(stages["stage4"], ctx)
        logits = {}
        for stage in (4, 3, 2, 1):
            low = make_block(name=f"enter{stage}")(stages[f"stage{stage}"], ctx)
            x = self._make_attention_block(stage)(low, x, ctx)
            x = make_block(name=f"leave{stage}")(x, ctx)
            if stage == 1 or ctx.auxiliary:
                logits["out" if stage == 1 else f"aux{stage}"] = self._compute_logits(stage, x, ctx)
        if ctx.auxiliary and self.border_weight:
            logits |= BorderNetwork(self.border_width, self.normalised, name="border")(stages, ctx)
        return logits

    @nn.nowrap
    def _compute_global_context(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        """Compute the `high` input of stage 4's attention block, at the size of `x`."""
        pooled = ConvBN(self.width, name="context")(ctx.global_mean(x), ctx)
        shape = (*x.shape[:3], self.width)
        return jnp.broadcast_to(ops.cast_like(pooled, jnp.empty(shape, x.dtype)), shape)

    @nn.nowrap
    def _make_attention_block(self, stage: int) -> nn.Module:
        return ChannelAttention(name=f"attention{stage}")

    @nn.nowrap
    def _compute_logits(self, stage: int, x: FeatureMap, ctx: Context) -> FeatureMap:
        if self.classifier_expansion:
            width = self.classifier_expansion * self.num_classes
            x = RefinementBlock(width, self.normalised, name=f"expand{stage}")(x, ctx)
        return Conv(self.num_classes, name=f"classifier{stage}")(x, ctx)
