"""Visualizes a model's attention maps and border predictions for the evaluation report."""

from typing import NamedTuple

import cv2
import numpy as np

from attnseg.data.types import Example, Mask, RGBImage
from attnseg.data.visualization import resize_to_fit
from attnseg.image_format import convert_to_rgb
from attnseg.inference.functional import attention_maps, features
from attnseg.labels import LabelSchema, get_distinct_colour
from attnseg.models.segmenter import Segmenter, Variables

_THUMBNAIL_SIZE = 420
_HEATMAP_COUNT = 3  # In each panel.
_MAX_CROP_SIZE = 640  # In pixels after resizing by `model.scale`. Larger images are centre-cropped.
_MARKER_COLOUR = (90, 220, 255)


class Panel(NamedTuple):
    """One row of images in the report."""

    title: str
    explanation: str
    images: list[tuple[str, RGBImage]]  # Each with its caption.


def draw_attention_panels(
    model: Segmenter, variables: Variables, example: Example, label_schema: LabelSchema
) -> list[Panel]:
    """Draw the attention maps and the border predictions for one image.

    Args:
        model: the model.
        variables: its variables.
        example: an image in the model's format, with the labels that select the query pixels.
        label_schema: the source of the class names.

    Returns:
        The panels, of which there are none for a head without attention or border outputs.
    """
    crop_size = round(_MAX_CROP_SIZE / model.scale)
    centre_slices = tuple(
        slice(max(0, (length - crop_size) // 2), (length + crop_size) // 2)
        for length in example.label.shape
    )
    image = example.image[centre_slices]
    class_names = list(label_schema.classes)
    points = _select_query_points(example.label[centre_slices], len(class_names))
    feature_maps = {
        name: np.asarray(values, np.float32)
        for name, values in features(model, variables, image).items()
        if name == "attention/weights" or name.startswith("border")
    }
    thumbnail = resize_to_fit(convert_to_rgb(image, model.image_format), _THUMBNAIL_SIZE)
    scale = len(thumbnail) / len(image)

    panels = []
    if "attention/weights" in feature_maps:
        panels.append(_draw_basis_panel(thumbnail, feature_maps.pop("attention/weights")))
    blocks = attention_maps(model, variables, image, list(points.values())) if points else {}
    for block_name, block_weights in blocks.items():
        images = [("Image", thumbnail)]
        for (index, point), weights in zip(points.items(), np.asarray(block_weights), strict=True):
            heatmap = _draw_heatmap(thumbnail, weights / weights.max())
            _draw_circle(heatmap, [round((value + 0.5) * scale) for value in point[::-1]])
            images.append((f"A pixel of {class_names[index]}", heatmap))
        explanation = (
            "Brightness is the attention weight of the circled query pixel. Each map is "
            "normalized by its maximum."
        )
        panels.append(Panel(f"Attention weights in head/{block_name}", explanation, images))
    if feature_maps:
        panels.append(_draw_border_panel(thumbnail, feature_maps))
    return panels


def _draw_basis_panel(thumbnail: RGBImage, weights: np.ndarray) -> Panel:
    """Draw APAM's `[h, w, basis_count]` attention weights."""
    grid_size = round(weights.shape[-1] ** 0.5)
    thumbnail_size = thumbnail.shape[1::-1]
    ranked_bases = np.argsort(-weights.sum((0, 1)))
    colours = np.array([get_distinct_colour(1 + rank) for rank in np.argsort(ranked_bases)])
    top_basis_colours = cv2.resize(
        colours.astype(np.uint8)[weights.argmax(-1)],
        thumbnail_size,
        interpolation=cv2.INTER_NEAREST,
    )
    overlay = cv2.addWeighted(thumbnail, 0.45, top_basis_colours, 0.55, 0)
    images = [("The basis with the highest weight", overlay)]
    cell_size = np.array(thumbnail_size) / grid_size
    for basis in ranked_bases[:_HEATMAP_COUNT].tolist():
        basis_weights = weights[..., basis]
        heatmap = _draw_heatmap(thumbnail, basis_weights / max(basis_weights.max(), 1e-9))
        top_left = cell_size * (basis % grid_size, basis // grid_size)
        corners = np.array([top_left, top_left + cell_size]).astype(int).tolist()
        cv2.rectangle(heatmap, corners[0], corners[1], _MARKER_COLOUR, 2)
        images.append((f"{basis_weights.mean():.0%} of all attention", heatmap))
    explanation = (
        f"APAM pools the features into a {grid_size}x{grid_size} grid of bases, which every "
        "position attends to. A box marks each of the most attended bases, and brightness is each "
        "position's attention weight for it."
    )
    return Panel("Bases", explanation, images)


def _draw_border_panel(thumbnail: RGBImage, border_logits: dict[str, np.ndarray]) -> Panel:
    images = []
    for name, logits in border_logits.items():
        probabilities = 0.5 + 0.5 * np.tanh(logits[..., 0] / 2)  # A sigmoid that cannot overflow.
        images.append((f"After stage {name[-1]}", _draw_heatmap(thumbnail, probabilities)))
    return Panel("Borders", "The border network's probability of a class boundary.", images)


def _select_query_points(labels: Mask, class_count: int) -> dict[int, tuple[int, int]]:
    """For each of the largest classes, return the (row, column) farthest from its boundary."""
    areas = np.bincount(labels.ravel(), minlength=class_count)[:class_count]
    points = {}
    for index in np.argsort(-areas)[: min(_HEATMAP_COUNT, np.count_nonzero(areas))].tolist():
        distances = cv2.distanceTransform(np.pad(labels == index, 1).view(np.uint8), cv2.DIST_L2, 3)
        points[index] = divmod(int(distances[1:-1, 1:-1].argmax()), labels.shape[1])
    return points


def _draw_heatmap(thumbnail: RGBImage, values: np.ndarray) -> RGBImage:
    """Blend a colour map of `values`, from 0 to 1, with the greyscale image."""
    levels = cv2.resize((255 * values).astype(np.uint8), thumbnail.shape[1::-1])
    colours = cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO)[..., ::-1]
    return (0.7 * colours + 0.3 * thumbnail.mean(-1, keepdims=True)).astype(np.uint8)


def _draw_circle(image: RGBImage, centre: list[int]) -> None:
    for colour, thickness in (((0, 0, 0), 5), (_MARKER_COLOUR, 2)):
        cv2.circle(image, centre, 8, colour, thickness, cv2.LINE_AA)
