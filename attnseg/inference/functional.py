"""Pure functions of a model and its variables: logits, features and attention maps."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float

from attnseg.errors import require, require_choice
from attnseg.inference.inputs import call_on_window, convert_to_array, validate_images
from attnseg.inference.options import InferenceOptions
from attnseg.inference.tiling import apply_sliding_window
from attnseg.models.segmenter import Images, Segmenter, Variables
from attnseg.ops import FeatureDict, FeatureMap, ValidSizes
from attnseg.runtime.devices import (
    PORTABLE,
    PlatformJit,
    call_for_platform,
    call_with_batch_sharding,
    is_cpu_target,
    use_target,
)

# On a CPU, a larger microbatch is no faster, and its working memory takes time to allocate.
_CPU_MICROBATCH_PIXELS = 2**18


def apply(model: Segmenter, variables: Variables, images: Any) -> Float[Array, "... classes"]:
    """Compute logits in inference mode. It works under `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        model: the network.
        variables: its parameters and batch statistics.
        images: `[..., H, W, C]` pixel values in `model.image_format` (by default RGB, 0 to 255).

    Returns:
        `[..., H, W, K]` float32 logits.
    """
    images = validate_images(images, model.image_format)
    return call_for_platform(partial(_apply, model), variables, images)


def apply_training(
    model: Segmenter, variables: Variables, images: Any, key: Array
) -> tuple[FeatureDict, Any]:
    """Compute logits in training mode, with dropout and the batch's batch-norm statistics.

    Args:
        model: the network.
        variables: its parameters and batch statistics.
        images: `[N, H, W, C]` pixel values in `model.image_format`.
        key: the PRNG key for dropout.

    Returns:
        `[N, H, W, K]` logits by name ("out" and any auxiliary outputs), and the updated
        `batch_stats` collection.
    """
    images = validate_images(images, model.image_format)
    require(
        images.ndim == 4,
        f"`images` has shape {images.shape}; training expects [batch, height, width, bands].",
    )
    compute = partial(call_for_platform, partial(_apply_training, model))
    return call_with_batch_sharding(compute, variables, images, key, has_state=True)


def apply_tiled(
    function: Callable[[Array], Array], images: Any, window: tuple[int, int], overlap: float = 1 / 3
) -> Array:
    """Apply a function to sliding windows, and average its results where they overlap.

    Args:
        function: maps `[N, h, w, C]` windows to `[N, h, w, K]` outputs. It must be traceable.
        images: `[..., H, W, C]` images.
        window: the window's height and width in pixels.
        overlap: the fraction of a window that overlaps the next one.

    Returns:
        `[..., H, W, K]` outputs.
    """
    images = convert_to_array(images)
    options = InferenceOptions(window=window, overlap=overlap)
    require(options.window, f"`window` is {window}; expected a height and a width in pixels.")
    batch = jnp.asarray(images).reshape(-1, *images.shape[-3:])
    outputs = apply_sliding_window(
        lambda windows, _: call_on_window(function, windows, images), options, batch, None
    )
    return outputs.reshape(*images.shape[:-1], -1)


def features(
    model: Segmenter, variables: Variables, images: Any, names: Collection[str] | None = None
) -> dict[str, Array]:
    """Extract the backbone's stages, the head's intermediates and its low-resolution logits.

    Args:
        model: the network. A head adds an array with `self.sow("intermediates", name, x)`.
        variables: its parameters and batch statistics.
        images: `[..., H, W, C]` pixel values in `model.image_format`.
        names: the features to compute, such as "stage4"; None for all.

    Returns:
        `[..., h, w, channels]` feature maps by name, each at its own stride.
    """
    if names is not None:
        names = (names,) if isinstance(names, str) else tuple(names)
    images = validate_images(images, model.image_format)
    compute = partial(call_for_platform, partial(_compute_features, model, names))
    return call_with_batch_sharding(compute, variables, images)


def attention_maps(
    model: Segmenter, variables: Variables, images: Any, points: Any
) -> dict[str, Array]:
    """Compute the attention weights of some query points in each attention block of the head.

    Args:
        model: the network.
        variables: its parameters and batch statistics.
        images: `[..., H, W, C]` pixel values in `model.image_format`.
        points: `[P, 2]` rows and columns of the query points, in pixels of `images`.

    Returns:
        `[..., P, h, w]` weights over each block's grid of keys, by block name. It is empty for a
        head without spatial attention.
    """
    points = jnp.asarray(points)
    require(points.shape[1:] == (2,), f"`points` has shape {points.shape}; expected [points, 2].")
    images = validate_images(images, model.image_format)
    compute = partial(call_for_platform, partial(_compute_attention_maps, model))
    return call_with_batch_sharding(compute, variables, images, points)


def lower_apply(model: Segmenter, variables: Variables, images: Any) -> jax.stages.Lowered:
    """Lower the program that `apply` runs.

    Args:
        model: the network.
        variables: its variables, or their shapes.
        images: `[..., H, W, C]` images, or their shape and dtype.

    Returns:
        The lowered function of `(variables, images)`.
    """
    return _apply.lower(model, variables, images)


@partial(jax.jit, static_argnames="model")
def compute_logits(
    model: Segmenter, variables: Variables, images: Images, sizes: ValidSizes = None
) -> FeatureMap:
    """Run the forward pass in inference mode, without validating the input.

    Args:
        model: the network.
        variables: its parameters and batch statistics.
        images: `[N, H, W, C]` pixel values in `model.image_format`.
        sizes: `[N, 2]` unpadded heights and widths, or None if the images are not padded.

    Returns:
        `[N, H, W, K]` logits.
    """
    return cast(FeatureDict, model.apply(variables, images, sizes))["out"]


def compute_training_outputs(
    model: Segmenter, variables: Variables, images: Images, key: Array, method: str = "__call__"
) -> tuple[Any, Any]:
    """Run the forward pass in training mode, without validating the input.

    Args:
        model: the network. Its frozen parameters get no gradient.
        variables: its parameters and batch statistics.
        images: `[N, H, W, C]` pixel values in `model.image_format`.
        key: the PRNG key for dropout.
        method: the name of the `Segmenter` method to call.

    Returns:
        The method's result, including auxiliary outputs, and the updated `batch_stats`.
    """
    outputs, updated_variables = model.apply(
        model.stop_frozen_gradients(variables),
        images,
        method=method,
        train=True,
        auxiliary=True,
        mutable="batch_stats",
        rngs={"dropout": key},
    )
    return outputs, updated_variables.get("batch_stats", {})


_apply_training = jax.jit(compute_training_outputs, static_argnames="model")


@partial(PlatformJit, static_argnames="model")
def _apply(model: Segmenter, variables: Variables, images: Array) -> Array:
    return call_with_batch_sharding(partial(_apply_in_microbatches, model), variables, images)


def _apply_in_microbatches(model: Segmenter, variables: Variables, images: Array) -> Array:
    *batch_shape, height, width, channel_count = images.shape
    image_count = math.prod(batch_shape)
    forward = partial(compute_logits, model, variables)
    if not isinstance(image_count, int):  # The batch size is symbolic in a caller's `jax.export`.
        with use_target(PORTABLE):
            logits = forward(images.reshape(-1, height, width, channel_count))
        return logits.reshape(*images.shape[:-1], -1)
    microbatch_size = image_count
    if is_cpu_target() and jax.typeof(images).sharding.mesh.size <= 1:
        max_size = min(image_count, max(1, _CPU_MICROBATCH_PIXELS // (height * width)))
        microbatch_size = max(size for size in range(1, max_size + 1) if image_count % size == 0)
    microbatches = images.reshape(-1, microbatch_size, height, width, channel_count)
    is_single_batch = microbatch_size == image_count
    logits = forward(microbatches[0]) if is_single_batch else jax.lax.map(forward, microbatches)
    return logits.reshape(*images.shape[:-1], -1)


@partial(jax.jit, static_argnames=("model", "names"))
def _compute_features(
    model: Segmenter, names: tuple[str, ...] | None, variables: Variables, images: Array
) -> dict[str, Array]:
    batch = images.reshape(-1, *images.shape[-3:])
    (_, logits), collections = model.apply(
        variables, batch, auxiliary=True, method="compute_coarse_logits", mutable="intermediates"
    )
    # `sow` appends to a tuple. A custom head may also sow values without a batch axis.
    feature_maps = {
        "/".join(path).removeprefix("head/"): values[0]
        for path, values in flatten_dict(collections["intermediates"]).items()
        if getattr(values[0], "shape", ())[:1] == batch.shape[:1]
    } | logits
    for name in names or ():
        require_choice("An element of `names`", name, feature_maps)
    return {
        name: feature_maps[name].reshape(images.shape[:-3] + feature_maps[name].shape[1:])
        for name in (feature_maps if names is None else names)
    }


@partial(jax.jit, static_argnames="model")
def _compute_attention_maps(
    model: Segmenter, variables: Variables, images: Array, points: Array
) -> dict[str, Array]:
    """Use each block's "weights" over a square grid of bases, or its "queries" and "keys"."""

    def gather_points(x: Array) -> Array:
        grid_shape = jnp.array(x.shape[-3:-1])
        indices = ((points + 0.5) * grid_shape / jnp.array(images.shape[-3:-1])).astype(int)
        return x[..., *jnp.clip(indices, 0, grid_shape - 1).T, :].astype(jnp.float32)

    all_features = _compute_features(model, None, variables, images)
    feature_maps = {name: x for name, x in all_features.items() if x.ndim == images.ndim}
    weights_by_block = {}
    for name, x in feature_maps.items():
        block_name, _, kind = name.rpartition("/")
        grid_size = math.isqrt(x.shape[-1])
        keys = feature_maps.get(name.removesuffix(kind) + "keys")
        if kind == "weights" and grid_size**2 == x.shape[-1]:
            weights = gather_points(x).reshape(*x.shape[:-3], -1, grid_size, grid_size)
        elif kind == "queries" and keys is not None:
            scores = jnp.einsum("...pd,...hwd->...phw", gather_points(x), keys)
            weights = jax.nn.softmax(scores, (-2, -1))
        else:
            continue
        weights_by_block[block_name or "head"] = weights
    return weights_by_block
