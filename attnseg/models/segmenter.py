"""`Segmenter`: the Flax module that normalizes images and applies a backbone and a head."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import path_aware_map
from jaxtyping import Array, Real

from attnseg import ops
from attnseg.constants import count_input_channels, extend_to_bands
from attnseg.errors import require
from attnseg.image_format import RGB_FORMAT, ImageFormat, convert_to_levels
from attnseg.models.backbones import identify_backbone
from attnseg.models.backbones.spec import BackboneSpec
from attnseg.models.custom_modules import is_custom_reference
from attnseg.models.features import (
    check_backbone_outputs,
    get_feature_map,
    prepare_head_inputs,
    require_features,
)
from attnseg.models.heads import HEADS
from attnseg.models.input_bands import is_input_kernel
from attnseg.models.layers import PADDING_MULTIPLE, Context, rescale_feature_map
from attnseg.ops import FeatureDict, ValidSizes

Variables = dict[str, Any]  # The collections "params" and "batch_stats".
Images = Real[Array, "_batch _height _width _bands"]  # Pixels in the model's `image_format`.


class Segmenter(nn.Module):
    """A semantic segmentation model. `attnseg.create` and `attnseg.load` construct one.

    Attributes:
        backbone: the module that extracts features.
        head: the module that computes logits from them.
        dtype: the compute dtype. Parameters and logits are always float32.
        detail: an optional `DetailBranch`, which adds high-resolution stages to a ViT's.
        scale: the factor by which images are resized first. Logits are resized back.
        frozen: the parameters that are not trained: "nothing", "batch_norm", "lower_half" or
            "backbone".
        rematerialise: whether training applies gradient checkpointing to the backbone.
        image_format: the bands, dtype and intensity ranges of the input images.
    """

    backbone: Any
    head: Any
    dtype: str = "float32"
    detail: Any = None
    scale: float = 1.0
    frozen: str = "nothing"
    rematerialise: bool = False
    image_format: ImageFormat = RGB_FORMAT

    def __call__(
        self,
        images: Images,
        sizes: ValidSizes = None,
        *,
        train: bool = False,
        auxiliary: bool = False,
    ) -> FeatureDict:
        """Compute logits at the resolution of the images.

        Args:
            images: `[N, H, W, C]` pixel values in `image_format`.
            sizes: optional `[N, 2]` unpadded heights and widths. Each image then occupies the top
                left of the array, and gets the same logits as it would without padding.
            train: whether to use batch statistics and dropout.
            auxiliary: whether to add the outputs that only the loss uses.

        Returns:
            `[N, H, W, K]` float32 logits, by name. The prediction is "out".
        """
        shape = images.shape[1:3]
        ctx, logits = self.compute_coarse_logits(images, sizes, train=train, auxiliary=auxiliary)
        return {
            name: ops.resize(y, shape, ctx.get_valid_sizes(y), sizes) for name, y in logits.items()
        }

    def compute_coarse_logits(
        self,
        images: Images,
        sizes: ValidSizes = None,
        *,
        train: bool = False,
        auxiliary: bool = False,
    ) -> tuple[Context, FeatureDict]:
        """Compute logits at the head's strides, without upsampling them.

        Args:
            images: `[N, H, W, C]` pixel values in `image_format`.
            sizes: optional `[N, 2]` unpadded heights and widths.
            train: whether to use batch statistics and dropout.
            auxiliary: whether to add the outputs that only the loss uses.

        Returns:
            The context, which gives the logits' valid sizes, and `[N, h, w, K]` logits by name.
        """
        if sizes is not None:
            shape = images.shape[1:3]
            require(
                not train,
                "`sizes` is set with `train=True`, so the batch statistics would include the "
                "padding. Omit `sizes`.",
            )
            require(
                not any(length % PADDING_MULTIPLE for length in shape),
                f"`images` has height and width {shape}; with `sizes`, pad both to multiples of "
                f"{PADDING_MULTIPLE}.",
            )
        output_dtype = jnp.promote_types(self.dtype, jnp.float32)
        x, sizes = self._preprocess_images(images, sizes, output_dtype)
        ctx = Context(train, auxiliary, sizes, x.shape[1], train and self.rematerialise)

        # Every freeze mode keeps the backbone's batch statistics fixed.
        backbone_ctx = dataclasses.replace(ctx, train=train and self.frozen == "nothing")
        outputs = self.backbone(x, backbone_ctx)
        check_backbone_outputs(self.backbone, outputs, x.shape[0])
        if self.detail:
            outputs = self.detail(x, outputs, ctx)
        for name, output in outputs.items():
            self.sow("intermediates", name, get_feature_map(output))

        require_features(self.head, self.backbone, outputs)
        features, ctx = prepare_head_inputs(self.head, outputs, ctx, x.shape[1:3])
        logits = self.head(features, ctx)
        require(
            isinstance(logits, Mapping) and "out" in logits,
            f'The head {type(self.head).__name__} must return a dict with the logits as "out".',
        )
        return ctx, {name: y.astype(output_dtype) for name, y in logits.items()}

    @nn.nowrap
    def get_backbone_spec(self) -> BackboneSpec:
        """Look up the description of the backbone.

        Returns:
            Its registry entry, or the spec derived from a user's class.
        """
        return identify_backbone(self.backbone)[1]

    @nn.nowrap
    def supports_padding(self) -> bool:
        """Test whether padding is known to leave the logits of the valid pixels unchanged.

        Returns:
            True if the head and the backbone are both built in. A custom class might read padding.
        """
        backbone_name, _ = identify_backbone(self.backbone)
        return type(self.head) in HEADS.values() and not is_custom_reference(backbone_name)

    @nn.nowrap
    def clone_for_rescaled_images(self) -> "Segmenter":
        """Adapt the model to images that `convert_to_levels` has already rescaled to 0-255.

        Returns:
            A copy with the corresponding `image_format`.
        """
        return self.clone(image_format=self.image_format.level_format)

    @nn.nowrap
    def make_image_spec(self, *shape: Any) -> jax.ShapeDtypeStruct:
        """Describe the model's input, for tracing.

        Args:
            *shape: the axes before the bands, such as N, H and W.

        Returns:
            The shape and dtype of such images.
        """
        image_format = self.image_format
        return jax.ShapeDtypeStruct((*shape, image_format.channel_count), image_format.dtype)

    @nn.nowrap
    def needs_trainable_input_kernel(self) -> bool:
        """Test whether the backbone's first kernel must be trained even if it is frozen.

        Returns:
            True for bands other than RGB or grey, unless the head reads the detail branch, which
            is trained on all bands. That exception avoids a backward pass through the backbone.
        """
        if count_input_channels(self.image_format.channel_count) == 3:
            return False
        declared_features = set(getattr(self.head, "input_features", ()))
        return not (self.detail and {"stage1", "stage2"} & declared_features)

    @nn.nowrap
    def is_frozen(self, path: tuple[Any, ...]) -> bool:
        """Test whether a parameter is excluded from training.

        Args:
            path: its path below "params", such as `("backbone", "stem", "kernel")`.

        Returns:
            True if `frozen` covers it.
        """
        if path[0] != "backbone" or self.frozen == "nothing":
            return False
        if self.needs_trainable_input_kernel() and is_input_kernel(path, self.get_backbone_spec()):
            return False
        if self.frozen == "lower_half":
            return 2 * self.backbone.count_layers_above(path[1]) >= self.backbone.depth
        return self.frozen == "backbone" or (self.frozen == "batch_norm" and path[-1] != "kernel")

    @nn.nowrap
    def stop_frozen_gradients(self, variables: Variables) -> Variables:
        """Apply `stop_gradient` to the frozen parameters.

        Args:
            variables: the model's variables.

        Returns:
            Variables with the same values.
        """

        def stop_if_frozen(path: tuple[Any, ...], x: Array) -> Array:
            return jax.lax.stop_gradient(x) if self.is_frozen(path) else x

        return variables | {"params": path_aware_map(stop_if_frozen, variables["params"])}

    @nn.nowrap
    def _preprocess_images(
        self, images: Images, sizes: ValidSizes, dtype: Any
    ) -> tuple[Array, ValidSizes]:
        """Resize and normalize the images in `dtype`, and cast them to the compute dtype."""
        levels = convert_to_levels(jnp.asarray(images, dtype), self.image_format, jnp)
        x, sizes = rescale_feature_map(jnp.asarray(levels, dtype), sizes, self.scale)
        spec = self.get_backbone_spec()
        mean = extend_to_bands(spec.pixel_mean, self.image_format.channel_count).astype(dtype)
        std = extend_to_bands(spec.pixel_std, self.image_format.channel_count).astype(dtype)
        return ((x - mean) / std).astype(self.dtype), sizes
