"""DAFE (Zhao, Yu and Rong 2020): DFN with pyramid pooling and position attention.

Equation numbers refer to that paper.
"""

import flax.linen as nn

from attnseg import ops
from attnseg.errors import require_positive
from attnseg.models.heads.dfn import DFN
from attnseg.models.heads.psp import PyramidPooling
from attnseg.models.layers import Context, Conv, ConvBN, flatten_spatial_axes, project_jointly
from attnseg.ops import FeatureMap


class PositionAttention(nn.Module):
    """The position attention block (PAB): self-attention over all positions of `low`.

    Call it as `(low, high, ctx)`, with equal channel counts. The output has the shape of `low`.
    """

    key_width: int = 64  # The channels of the queries and keys.
    scaled: bool = False  # Divide the scores by sqrt(key_width). The paper does not.
    add_low: bool = False  # Add a skip connection from `low`. The paper does not.

    @nn.compact
    def __call__(self, low: FeatureMap, high: FeatureMap, ctx: Context) -> FeatureMap:
        query_layer = Conv(self.key_width, name="query")
        # The softmax would cancel a key bias, and the batch norm would cancel a value bias.
        key_layer = Conv(self.key_width, use_bias=False, name="key")
        q, k = project_jointly([low, high], ctx, query_layer, key_layer)
        value_projection = Conv(low.shape[-1], use_bias=False, name="value").make_projection(low)
        if self.scaled:
            q *= self.key_width**-0.5
        self.sow("intermediates", "queries", q)
        self.sow("intermediates", "keys", k)

        # Equation 3. Attention commutes with the value projection, so that is applied afterwards,
        # folded into the output layer.
        attended = ops.attend(
            flatten_spatial_axes(q),
            flatten_spatial_axes(k),
            flatten_spatial_axes(low),
            ctx.get_key_mask(low),
        )
        values = value_projection._replace(source=attended.reshape(low.shape))
        y = ConvBN(low.shape[-1], name="out")(values, ctx)
        y += ctx.resize_like(high, low)  # Equation 4.
        return y + low if self.add_low else y


class DAFE(DFN):
    """The `dafe` head. It also has the options of `DFN`."""

    border_weight: float = 0.5
    key_width: int = 64  # `key_width`, `scaled` and `add_low` configure `PositionAttention`.
    scaled: bool = False
    add_low: bool = False
    pyramid: bool = True  # Use pyramid pooling instead of DFN's global pooling.
    position_attention: bool = True  # Replace channel attention with PAB in stages 1 and 2.

    def __post_init__(self) -> None:
        require_positive(key_width=self.key_width)
        super().__post_init__()

    @nn.nowrap
    def _compute_global_context(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        if not self.pyramid:
            return super()._compute_global_context(x, ctx)
        return PyramidPooling(self.width, 1, name="pyramid")(x, ctx)

    @nn.nowrap
    def _make_attention_block(self, stage: int) -> nn.Module:
        if stage > 2 or not self.position_attention:
            return super()._make_attention_block(stage)
        name = f"attention{stage}"
        return PositionAttention(self.key_width, self.scaled, self.add_low, name=name)
