"""The dual attention network (Fu et al. 2019): position and channel self-attention."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from attnseg import ops
from attnseg.errors import require_choice, require_non_negative, require_positive
from attnseg.models.heads.common import apply_classifiers
from attnseg.models.layers import Context, Conv, ConvBN, flatten_spatial_axes
from attnseg.ops import FeatureDict, FeatureMap


class PositionAttentionModule(nn.Module):
    """The position attention module (PAM): `gate * softmax(q k^T) v + x`."""

    key_width: int  # The channels of the queries and keys.

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        gate = self.param("gate", nn.initializers.zeros, ())
        q = Conv(self.key_width, name="query")(x, ctx)
        k = Conv(self.key_width, use_bias=False, name="key")(x, ctx)  # The softmax cancels a bias.
        v = Conv(x.shape[-1], name="value")(x, ctx)
        self.sow("intermediates", "queries", q)
        self.sow("intermediates", "keys", k)
        attended = ops.attend(
            flatten_spatial_axes(q),
            flatten_spatial_axes(k),
            flatten_spatial_axes(v),
            ctx.get_key_mask(x),
        )
        return ops.cast_like(gate, x) * attended.reshape(x.shape) + x


class ChannelAttentionModule(nn.Module):
    """The channel attention module (CAM): `gate * x softmax(-x^T x)^T + x`."""

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        gate = self.param("gate", nn.initializers.zeros, ())
        tokens = flatten_spatial_axes(ctx.clear_padding(x))
        gram = jnp.einsum("nic,nid->ncd", tokens, tokens, preferred_element_type=gate.dtype)
        # Materializing keeps XLA:CPU from fusing the softmax into the matrix product.
        weights = ops.materialize_array(gate * nn.softmax(-gram)).astype(x.dtype)
        return jnp.einsum("nid,ncd->nic", tokens, weights).reshape(x.shape) + x


class DANet(nn.Module):
    """The `danet` head: the sum of a PAM branch and a CAM branch on stage 4."""

    output_stride: ClassVar[int] = 8
    input_features: ClassVar[tuple[str, ...]] = ("stage4",)

    num_classes: int
    width: int = 512  # The channels of each branch.
    key_width: int = 64  # The channels of PAM's queries and keys.
    branches: str = "both"  # "both", "pam" or "cam".
    dropout: float = 0.1
    aux_weight: float = 1.0  # The weight of each branch's loss, if there are two.

    def __post_init__(self) -> None:
        require_positive(width=self.width, key_width=self.key_width)
        require_non_negative(aux_weight=self.aux_weight)
        require_choice("branches", self.branches, ("both", "pam", "cam"))
        super().__post_init__()

    @nn.compact
    def __call__(self, stages: FeatureDict, ctx: Context) -> FeatureDict:
        x = stages["stage4"]
        if self.branches != "both":
            return apply_classifiers(self, ctx, self._apply_branch(self.branches, x, ctx))
        pam = self._apply_branch("pam", x, ctx)
        cam = self._apply_branch("cam", x, ctx)
        return apply_classifiers(self, ctx, pam + cam, aux_pam=pam, aux_cam=cam)

    @nn.nowrap
    def _apply_branch(self, name: str, x: FeatureMap, ctx: Context) -> FeatureMap:
        x = ConvBN(self.width, 3, name=f"{name}_reduce")(x, ctx)
        if name == "pam":
            x = PositionAttentionModule(self.key_width, name=name)(x, ctx)
        else:
            x = ChannelAttentionModule(name=name)(x, ctx)
        return ConvBN(self.width, 3, name=f"{name}_refine")(x, ctx)
