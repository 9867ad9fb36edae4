"""The DINOv2 vision transformer (Oquab et al. 2023), and a branch that adds high-resolution stages.

In the variable names, `gain1` and `gain2` are the LayerScale parameters, `widen` and `narrow` the
two MLP layers, `patches` the patch embedding and `positions` the position embedding.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from attnseg import ops
from attnseg.errors import require, require_choice
from attnseg.models.backbones.spec import BackboneSpec, VariablePath
from attnseg.models.features import STAGE_NAMES, TOKEN_GRID_NAMES, BackboneOutputs, TokenGrid
from attnseg.models.layers import (
    Context,
    Conv,
    ConvBN,
    Dense,
    add_residual,
    compute_strided_sizes,
    wrap_with_remat,
)
from attnseg.ops import FeatureDict, FeatureMap, ValidSizes

PATCH_SIZE = 14  # In pixels.
HEAD_DIM = 64
POSITION_GRID_SIZE = 37  # The height and width of the pretrained position embedding, in patches.
_token_init = nn.initializers.normal(0.02)

# The names that the transformers library uses, outside and inside the blocks.
_TORCH_TOP_LEVEL_NAMES = {
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "patches": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
}
_TORCH_BLOCK_NAMES = {
    "norm1": "norm1",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "out": "attention.output.dense",
    "gain1": "layer_scale1.lambda1",
    "norm2": "norm2",
    "widen": "mlp.fc1",
    "narrow": "mlp.fc2",
    "gain2": "layer_scale2.lambda1",
}


class LayerNorm(nn.Module):
    """Layer normalization over the channel axis."""

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return ops.layer_norm(x, scale, bias)


class TransformerBlock(nn.Module):
    """A pre-norm block with LayerScale. Its `[N, 1, T, C]` input makes dense layers 1x1 convs."""

    @nn.compact
    def __call__(self, x: FeatureMap, key_mask: Bool[Array, "_batch _tokens"] | None) -> FeatureMap:
        width = x.shape[-1]
        y = LayerNorm(name="norm1")(x)
        q = Dense(width, name="query")(y, output_scale=jnp.full(width, HEAD_DIM**-0.5))
        k = Dense(width, name="key")(y)
        # The attention weights sum to 1, so the value bias can be folded into the output layer.
        _, value_matrix, value_bias = Dense(width, name="value").make_projection(y)
        v = ops.conv2d(y, value_matrix[None, None])
        y = ops.attend_multi_head(q[:, 0], k[:, 0], v[:, 0], width // HEAD_DIM, key_mask)
        layer_scale = self.param("gain1", nn.initializers.ones, (width,))
        x = add_residual(x, Dense(width, name="out")(y[:, None], value_bias, layer_scale))

        y = ops.gelu(Dense(4 * width, name="widen")(LayerNorm(name="norm2")(x)))
        layer_scale = self.param("gain2", nn.initializers.ones, (width,))
        return add_residual(x, Dense(width, name="narrow")(y, output_scale=layer_scale))


class DINOv2(nn.Module):
    """A ViT that returns its patch tokens after half, three quarters and all of its blocks.

    `tokens2` to `tokens4` are at `patch_stride`. `stage2` to `stage4` are the same tokens, resized
    to the strides of a ResNet's stages.
    """

    width: int  # The embedding dimension.
    depth: int  # The number of blocks.
    output_stride: int = 16
    patch_stride: int = PATCH_SIZE  # The image is resized so that a patch spans this many pixels.

    def __post_init__(self) -> None:
        require_choice("output_stride", self.output_stride, (8, 16, 32))
        require(
            4 <= self.patch_stride <= 32,
            f"`model.patch_stride` is {self.patch_stride}; expected 4 to 32.",
        )
        super().__post_init__()

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> BackboneOutputs:
        image_shape = x.shape[1:3]
        grid_shape, grid_sizes = compute_strided_sizes(image_shape, ctx.sizes, self.patch_stride)
        resized_shape = tuple(PATCH_SIZE * length for length in grid_shape)
        resized_sizes = None if grid_sizes is None else grid_sizes * PATCH_SIZE
        x = ops.resize(x, resized_shape, ctx.sizes, resized_sizes)
        x = self._embed_patches(x, grid_shape, grid_sizes)
        key_mask = None
        if grid_sizes is not None:
            key_mask = ops.make_valid_mask(grid_sizes, grid_shape).reshape(len(x), -1)
            key_mask = jnp.pad(key_mask, ((0, 0), (1, 0)), constant_values=True)  # Class token.

        norm = LayerNorm(name="norm")
        stage_by_block_count = {self.depth * stage // 4: stage for stage in (2, 3, 4)}
        outputs: BackboneOutputs = {}
        for index in range(self.depth):
            x = wrap_with_remat(TransformerBlock, ctx)(name=f"block{index}")(x, key_mask)
            if stage := stage_by_block_count.get(index + 1):
                tokens = norm(x)[:, 0, 1:].reshape(x.shape[0], *grid_shape, -1)
                stride = min(2 ** (stage + 1), self.output_stride)
                stage_shape, stage_sizes = compute_strided_sizes(image_shape, ctx.sizes, stride)
                outputs[f"stage{stage}"] = ops.resize(tokens, stage_shape, grid_sizes, stage_sizes)
                outputs[f"tokens{stage}"] = TokenGrid(tokens, grid_sizes)
        return outputs

    @nn.nowrap
    def count_layers_above(self, name: str) -> int:
        """Count the blocks after a submodule, for layer-wise learning-rate decay and freezing.

        Args:
            name: the name of a direct submodule or parameter, such as "block3".

        Returns:
            The number of blocks between it and the output.
        """
        if name.startswith("block"):
            return self.depth - 1 - int(name.removeprefix("block"))
        return 0 if name == "norm" else self.depth

    @nn.nowrap
    def _embed_patches(
        self, x: FeatureMap, grid_shape: tuple[int, ...], grid_sizes: ValidSizes
    ) -> FeatureMap:
        """Return `[N, 1, 1 + h * w, width]`: the class token, followed by the patch tokens."""
        batch_size = x.shape[0]
        width = self.width
        patches = x.reshape(batch_size, grid_shape[0], PATCH_SIZE, grid_shape[1], -1).swapaxes(2, 3)
        patches = patches.reshape(batch_size, *grid_shape, -1)
        tokens = Conv(width, name="patches")(patches, Context())

        class_token = self.param("class_token", _token_init, (1, 1, width))
        pos_embedding = self.param("positions", _token_init, (1, 1 + POSITION_GRID_SIZE**2, width))
        pos_grid = pos_embedding[:, 1:].reshape(1, POSITION_GRID_SIZE, POSITION_GRID_SIZE, width)
        tokens += ops.resize_bicubic(pos_grid, grid_shape, grid_sizes)
        tokens = tokens.reshape(batch_size, -1, width)
        class_token = jnp.broadcast_to(class_token + pos_embedding[:, :1], (batch_size, 1, width))
        return jax.lax.concatenate([class_token, tokens], 1).astype(x.dtype)[:, None]


class DetailBranch(nn.Module):
    """A small CNN on the image, fused with a ViT's stages to add `stage1` and refine `stage2`."""

    @nn.compact
    def __call__(self, images: FeatureMap, stages: FeatureDict, ctx: Context) -> FeatureDict:
        stride2 = ConvBN(32, 3, 2, name="stride2")(images, ctx)
        stride4 = ConvBN(64, 3, 2, name="stride4")(stride2, ctx)
        stride8 = ConvBN(64, 3, 2, name="stride8")(stride4, ctx)
        tokens = ConvBN(64, name="tokens")([stages[name] for name in STAGE_NAMES[1:]], ctx)
        stage2 = ConvBN(128, 3, name="stage2")([stride8, tokens], ctx)
        stage1 = ConvBN(64, 3, name="stage1")([stride4, stage2], ctx)
        return stages | {"stage1": stage1, "stage2": stage2}


def make_spec(width: int, depth: int, default_weights: str = "") -> BackboneSpec:
    """Create a DINOv2 model's entry for the backbone registry.

    Args:
        width: the embedding dimension.
        depth: the number of blocks.
        default_weights: a Hugging Face repository in the transformers library's format.

    Returns:
        Its spec.
    """
    return BackboneSpec(
        DINOv2,
        fixed_fields={"width": width, "depth": depth},
        options=("output_stride", "patch_stride", "rematerialise"),
        feature_names=(*STAGE_NAMES[1:], *TOKEN_GRID_NAMES),
        freeze_modes=("nothing", "lower_half", "backbone"),
        input_layers=("patches",),
        default_weights=default_weights,
        get_torch_name=_get_torch_name,
        unused_tensors=r"embeddings\.mask_token",
    )


def _get_torch_name(path: VariablePath) -> str:
    if path[0].startswith("block"):
        prefix = f"encoder.layer.{path[0].removeprefix('block')}.{_TORCH_BLOCK_NAMES[path[1]]}"
        variable_names = path[2:]
    else:
        prefix = _TORCH_TOP_LEVEL_NAMES[path[0]]
        variable_names = path[1:]
    return ".".join([prefix, *("bias" if name == "bias" else "weight" for name in variable_names)])
