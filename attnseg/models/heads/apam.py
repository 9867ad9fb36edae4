"""Adaptive position attention with global attention upsampling (Chen, Zhao and Chen 2021).

Equation and table numbers refer to that paper.
"""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from attnseg import ops
from attnseg.errors import require_choice, require_non_negative, require_positive
from attnseg.models.heads.common import apply_classifiers
from attnseg.models.layers import Context, Conv, ConvBN, flatten_spatial_axes
from attnseg.ops import FeatureDict, FeatureMap

_POOLING_FUNCTIONS = {"average": ops.adaptive_avg_pool, "max": ops.adaptive_max_pool}


class AdaptivePositionAttention(nn.Module):
    """Attention from every position to a small grid of pooled features, called bases.

    Call it as `(x, ctx)`. The input and the output are `[N, h, w, C]`.
    """

    bases: int = 9  # The height and width of the grid.
    pooling: str = "average"  # "average" or "max".

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        alpha = self.param("alpha", nn.initializers.ones, ())
        beta = self.param("beta", nn.initializers.ones, ())
        base_features = ConvBN(x.shape[-1], name="bases")(x, ctx)
        queries = flatten_spatial_axes(ConvBN(x.shape[-1], name="query")(x, ctx))
        pool = _POOLING_FUNCTIONS[self.pooling]
        bases = pool(base_features, self.bases, ctx.get_valid_sizes(base_features))
        bases = flatten_spatial_axes(bases)

        # Equation 1, in float32 and without a 1 / sqrt(C) factor. The softmax reads its input
        # twice, so the scaled scores are materialized instead of being recomputed by XLA:CPU.
        scores = jnp.einsum("nic,njc->nij", queries, bases, preferred_element_type=alpha.dtype)
        weights = nn.softmax(ops.materialize_array(alpha * scores))
        self.sow("intermediates", "weights", weights.reshape(*x.shape[:3], -1))
        # Equation 2. Materializing keeps XLA:CPU from fusing the softmax into the matrix product.
        weights = ops.materialize_array(beta * weights).astype(x.dtype)
        return (weights @ bases).reshape(x.shape) + x


class GlobalAttentionUpsampling(nn.Module):
    """GAU: adds channel-gated low-level features to upsampled high-level features.

    Call it as `(low, high, ctx)`, with equal channel counts. The output has the shape of `low`.
    """

    variant: str = "F5"  # The gate's design: "F1" to "F6" of Table 3.
    fusion: str = "sum"  # How the gate combines the two pooled inputs: "sum" or "concat".

    @nn.compact
    def __call__(self, low: FeatureMap, high: FeatureMap, ctx: Context) -> FeatureMap:
        high = ctx.resize_like(high, low)
        gate = self._compute_gate(ctx.global_mean(low), ctx.global_mean(high), ctx)
        if self.variant in ("F2", "F3", "F5"):
            gate += self.param("gamma", nn.initializers.ones, ())
        delta = self.param("delta", nn.initializers.ones, ())
        return ops.cast_like(gate, low) * low + ops.cast_like(delta, high) * high  # Equation 3.

    @nn.nowrap
    def _compute_gate(self, low: FeatureMap, high: FeatureMap, ctx: Context) -> FeatureMap:
        gate_layer = Conv(low.shape[-1], name="gate")
        if self.variant == "F6":
            softmax_dtype = jnp.promote_types(low.dtype, jnp.float32)
            return nn.softmax(gate_layer(low, ctx).astype(softmax_dtype))
        x = low + high if self.fusion == "sum" else jnp.concatenate([low, high], -1)
        if self.variant in ("F4", "F5"):
            x = Conv(low.shape[-1], name="hidden")(x, ctx)
        if self.variant in ("F3", "F4", "F5"):
            x = nn.relu(x)
        return nn.sigmoid(gate_layer(x, ctx))


class APAM(nn.Module):
    """The `apam` head: adaptive position attention on stage 4, and a GAU decoder."""

    output_stride: ClassVar[int] = 8

    num_classes: int
    width: int = 512  # The channels of the attention module.
    bases: int = 9  # The height and width of its grid of bases.
    pooling: str = "average"  # How the bases are pooled.
    gau: str = "F5"  # The GAU variant, or "off".
    fusion: str = "sum"  # How the GAU gate combines its inputs.
    low_stage: int = 2  # The backbone stage that provides the low-level features.
    decoder_width: int = 512
    dropout: float = 0.1
    aux_weight: float = 0.4  # The weight of the loss on the attention module's output.

    def __post_init__(self) -> None:
        require_positive(width=self.width, bases=self.bases, decoder_width=self.decoder_width)
        require_non_negative(aux_weight=self.aux_weight)
        require_choice("pooling", self.pooling, _POOLING_FUNCTIONS)
        require_choice("gau", self.gau, ("F1", "F2", "F3", "F4", "F5", "F6", "off"))
        require_choice("fusion", self.fusion, ("sum", "concat"))
        require_choice("low_stage", self.low_stage, (1, 2, 3))
        super().__post_init__()

    @property
    def input_features(self) -> tuple[str, ...]:
        """The names of the backbone stages that the head reads."""
        return ("stage4",) if self.gau == "off" else (f"stage{self.low_stage}", "stage4")

    @nn.compact
    def __call__(self, stages: FeatureDict, ctx: Context) -> FeatureDict:
        x = ConvBN(self.width, 3, name="reduce")(stages["stage4"], ctx)
        attended = AdaptivePositionAttention(self.bases, self.pooling, name="attention")(x, ctx)
        x = ConvBN(self.decoder_width, 3, name="refine")(attended, ctx)
        if self.gau != "off":
            low = ConvBN(self.decoder_width, name="low")(stages[f"stage{self.low_stage}"], ctx)
            x = GlobalAttentionUpsampling(self.gau, self.fusion, name="gau")(low, x, ctx)
        return apply_classifiers(self, ctx, x, aux=attended)
