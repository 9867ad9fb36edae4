"""The evaluation loop, used by `evaluate` and by validation during training."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from attnseg.data.prefetch import choose_prefetch_count, prefetch_map
from attnseg.data.split_cache import Split
from attnseg.data.transforms import crop_centre
from attnseg.data.types import Example, Mask, Raster
from attnseg.errors import StoppedBySignal, require
from attnseg.evaluation.bootstrap import choose_block_length
from attnseg.evaluation.metrics import compute_overlaps
from attnseg.evaluation.scores import TRAINED_ON_WARNING, Scores
from attnseg.image_format import RGB_FORMAT, ImageFormat, convert_to_rgb
from attnseg.inference.batching import Prediction
from attnseg.inference.bucketing import Shape
from attnseg.inference.options import InferenceOptions
from attnseg.inference.predictor import Predictor
from attnseg.inference.tiling import split_into_tiles
from attnseg.models.segmenter import Segmenter, Variables
from attnseg.progress import track_progress
from attnseg.runtime.distributed import all_gather_objects, get_process_slice

_PREVIEW_COUNT = 4


class Evaluation(NamedTuple):
    """The result of `evaluate_split`.

    Attributes:
        scores: the metrics over the whole split.
        samples: a few evenly spaced examples with their predicted masks, for previews.
        image_format: the format of the images in `samples`.
    """

    scores: Scores
    samples: list[tuple[Example, Mask]]
    image_format: ImageFormat = RGB_FORMAT


def evaluate_split(
    model: Segmenter,
    variables: Variables,
    split: Split,
    options: InferenceOptions,
    train_hashes: Collection[str],
    batch_size: int = 0,
    on_prediction: Callable[[Example, Mask], None] | None = None,
    get_stop_signal: Callable[[], int] = lambda: 0,
) -> Evaluation:
    """Predict every image of a split and compute the scores. Each process takes one shard.

    Args:
        model: the network.
        variables: its parameters and batch statistics.
        split: the images and their ground truth.
        options: the inference options, including the centre crop.
        train_hashes: the hashes of the training images, to detect them in `split`.
        batch_size: the batch size per device; 0 for automatic. It does not affect the scores.
        on_prediction: called with each example of this process, as RGB, and its predicted mask.
        get_stop_signal: returns a signal number to stop all processes, or 0 to continue.

    Returns:
        The scores, which are equal in all processes, and this process's preview samples.

    Raises:
        StoppedBySignal: if `get_stop_signal` returned a signal in any process.
    """
    image_format = model.image_format
    classes = list(split.dataset.label_schema.classes)
    indices = range(len(split))[get_process_slice()]
    preview_ids = {
        split.samples[indices[i * len(indices) // _PREVIEW_COUNT]].id
        for i in range(_PREVIEW_COUNT if indices else 0)
    }
    predictor = Predictor(model, variables, options, batch_size=batch_size)
    results = _predict_examples(predictor, split, indices)

    confusion = np.zeros((len(classes), len(classes)), np.int64)
    image_overlaps = {}
    samples = []
    for example, prediction in track_progress(results, "Evaluating", len(indices)):
        assert prediction.confusion is not None
        confusion += prediction.confusion
        if prediction.confusion.any():
            image_overlaps[example.id] = compute_overlaps(prediction.confusion)
        if example.id in preview_ids:
            samples.append((example, prediction.labels))
        if on_prediction:
            rgb_example = example._replace(image=convert_to_rgb(example.image, image_format))
            on_prediction(rgb_example, prediction.labels)
        if get_stop_signal():
            break
    if signal := max(all_gather_objects(get_stop_signal())):
        raise StoppedBySignal(signal)

    confusions, overlap_shards = zip(*all_gather_objects((confusion, image_overlaps)), strict=True)
    confusion = np.sum(confusions, 0)
    image_overlaps = {name: counts for shard in overlap_shards for name, counts in shard.items()}
    shapes = set(_list_input_shapes(split, options))
    is_tiled = any(len(split_into_tiles(shape, options.tile)) > 1 for shape in shapes)
    description = options.describe(is_tiled)
    require(
        confusion.any(),
        f"The split {split.name} has no labelled pixel to evaluate ({description}).",
    )
    train_hash_set = set(train_hashes)
    trained_on_count = sum(not train_hash_set.isdisjoint(hashes) for hashes in split.hashes)
    warning = f", {trained_on_count} OF THEM {TRAINED_ON_WARNING}" if trained_on_count else ""
    data_description = f"{split.dataset.name} {split.name}, {len(split)} images{warning}"
    scores = Scores(
        confusion=confusion,
        classes=classes,
        protocol=f"{data_description}; {description}; {model.dtype}",
        image_overlaps=image_overlaps,
        trained_on_count=trained_on_count,
        block_length=choose_block_length(len(image_overlaps)) if split.dataset.is_video else 1,
    )
    return Evaluation(scores, samples, image_format)


def predict_largest_image(
    model: Segmenter,
    variables: Variables,
    split: Split,
    options: InferenceOptions,
    batch_size: int,
) -> None:
    """Predict a blank image of the split's largest size, to check that it fits in memory.

    It uses the same bucket and batch size as `evaluate_split`, which reuses the executable.

    Args:
        model: the network.
        variables: its parameters and batch statistics.
        split: the validation split.
        options: the inference options.
        batch_size: the batch size per device; 0 for automatic.
    """
    shapes = _list_input_shapes(split, options)
    tile_shapes = (split_into_tiles(shape, options.tile)[0].shape for shape in shapes)
    image_spec = model.make_image_spec(*max(tile_shapes, key=math.prod))
    image = np.zeros(image_spec.shape, image_spec.dtype)
    predictor = Predictor(model, variables, options, batch_size=batch_size)
    list(predictor.predict_unordered([(None, image)], shapes))


def _predict_examples(
    predictor: Predictor, split: Split, indices: range
) -> Iterator[tuple[Example, Prediction]]:
    examples = split.convert_images(predictor.model.image_format)
    crop_size = predictor.options.crop

    def read_example(index: int) -> tuple[Example, Raster]:
        example = crop_centre(examples[index], crop_size) if crop_size else examples[index]
        return example, example.image

    return predictor.predict_unordered(
        prefetch_map(read_example, indices, choose_prefetch_count(split.shapes)),
        _list_input_shapes(split, predictor.options),
        get_ground_truth=lambda example: example.label,
    )


def _list_input_shapes(split: Split, options: InferenceOptions) -> list[Shape]:
    return [(options.crop, options.crop)] * len(split) if options.crop else split.shapes
