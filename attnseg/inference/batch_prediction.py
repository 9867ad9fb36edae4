"""The compiled functions that turn a padded batch into class indices and confusion matrices."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt

from attnseg.image_format import convert_to_levels
from attnseg.inference.functional import compute_logits
from attnseg.inference.options import InferenceOptions
from attnseg.inference.tiling import Sizes
from attnseg.inference.tta import compute_class_scores
from attnseg.labels import get_label_dtype
from attnseg.models.segmenter import Images, Segmenter, Variables
from attnseg.runtime.devices import PlatformJit


@partial(PlatformJit, static_argnames=("model", "options", "with_confidence"))
def predict_batch(
    model: Segmenter,
    options: InferenceOptions,
    with_confidence: bool,
    variables: Variables,
    images: Images,
    sizes: Sizes,
) -> list[UInt[Array, "batch height width"]]:
    """Predict the class of every pixel of a padded batch.

    Args:
        model: the network.
        options: the TTA and sliding-window options.
        with_confidence: whether to return the confidence too.
        variables: the model's parameters and batch statistics.
        images: `[N, H, W, C]` pixel values in `model.image_format`.
        sizes: `[N, 2]` unpadded heights and widths. May be None if `options.is_single_pass`.

    Returns:
        `[N, H, W]` class indices and, if requested, their probabilities scaled to 0 to 255.
    """
    # Scale to 0 to 255 first: that replaces NaN, which resizing would spread to other pixels.
    levels = convert_to_levels(images, model.image_format, jnp)
    forward = partial(compute_logits, model.clone_for_rescaled_images(), variables)
    scores = compute_class_scores(forward, options, levels, sizes)
    labels = scores.argmax(-1).astype(get_label_dtype(scores.shape[-1]))
    if not with_confidence:
        return [labels]
    view_count = options.view_count
    probabilities = jax.nn.softmax(scores) if view_count == 1 else scores / view_count
    return [labels, (255 * probabilities.max(-1)).round().astype(jnp.uint8)]


@partial(jax.jit, static_argnames="num_classes")
def compute_confusion_matrices(labels: Array, predictions: Array, num_classes: int) -> Array:
    """Compute each image's confusion matrix on the device.

    Args:
        labels: `[N, H, W]` ground truth. Values of `num_classes` or more are not counted.
        predictions: `[N, H, W]` predicted class indices.
        num_classes: the number of classes `K`.

    Returns:
        `[N, K, K]` int32 pixel counts, with the true class in the rows.
    """

    def count_image(labels: Array, predictions: Array) -> Array:
        flat_indices = (labels.astype(jnp.int32) * num_classes + predictions).ravel()
        counts = jnp.zeros(num_classes**2, jnp.int32)
        counts = counts.at[flat_indices].add(1, mode="drop", wrap_negative_indices=False)
        return counts.reshape(num_classes, num_classes)

    return jax.vmap(count_image)(labels, predictions)
