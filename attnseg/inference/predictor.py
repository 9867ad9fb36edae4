"""`Predictor`, which segments images of any size for the Python API, `predict` and evaluation."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from os import PathLike
from typing import Any, Self, TypeVar

import jax
import numpy as np

from attnseg.data.prefetch import prefetch_map
from attnseg.data.types import Mask, Raster
from attnseg.errors import require
from attnseg.inference.batch_prediction import compute_confusion_matrices, predict_batch
from attnseg.inference.batching import (
    SMALL_BATCH_PIXELS,
    BatchPlan,
    PendingImage,
    Prediction,
    TileBatch,
    choose_batch_size,
    choose_stream_count,
    group_into_batches,
    pad_ground_truth,
)
from attnseg.inference.bucketing import (
    Bucket,
    OnlineBucketSelector,
    Shape,
    choose_shape_buckets,
    pad_to_bucket,
)
from attnseg.inference.files.jobs import PredictionJob
from attnseg.inference.image_sources import (
    ImageSource,
    convert_image,
    make_file_job,
    read_job_image,
)
from attnseg.inference.loading import load
from attnseg.inference.options import InferenceOptions, resolve_inference_options
from attnseg.inference.tiling import split_into_tiles
from attnseg.labels import LabelSchema
from attnseg.models.segmenter import Segmenter, Variables
from attnseg.progress import report_phase, show_progress
from attnseg.runtime.devices import get_batch_sharding, get_replicated_sharding, is_cpu_target
from attnseg.runtime.memory import (
    INFERENCE_OOM_HINT,
    get_peak_bytes,
    require_memory,
    translate_oom_error,
)
from attnseg.storage.artifacts import open_artifact

Key = TypeVar("Key")
_ExecutableKey = tuple[Bucket, int, bool]  # The bucket, the batch size and `with_confidence`.

# The time to trace and compile or load one executable, in pixels predicted in the same time.
_CPU_COMPILATION_COST = 2**18
_GPU_COMPILATION_COST = 2**26
# `predict_many` predicts a chunk of images as soon as it reaches either limit.
_CHUNK_IMAGE_COUNT = 32
_CHUNK_PIXELS = 2**25
_PREFETCH_COUNT = 4


class Predictor:
    """Segments images of any size with a trained model.

    It keeps the weights on the device, pads images to a few shapes so that each is compiled once,
    and splits large images into tiles.

        predictor = attnseg.Predictor.load("runs/mine")
        mask = predictor.predict("photo.jpg")

    Attributes:
        model: the network.
        options: the test-time augmentation, sliding window and tile size.
        batch_size: the maximum batch size per device; 0 for automatic.
        label_schema: the names, colours and mask values of the classes, if known.
    """

    def __init__(
        self,
        model: Segmenter,
        variables: Variables,
        options: InferenceOptions | None = None,
        *,
        batch_size: int = 0,
        label_schema: LabelSchema | None = None,
        band_file_count: int = 1,
        progress: bool = True,
    ) -> None:
        """Transfer the weights to this process's devices.

        Args:
            model: the network, from `attnseg.create` or `attnseg.load`.
            variables: its parameters and batch statistics.
            options: by default, one pass at the original scale. `options.crop` is not applied.
            batch_size: the maximum batch size per device; 0 for automatic.
            label_schema: the classes, as `attnseg.load_legend` returns them.
            band_file_count: the number of files per image, if each band has its own file
                (`case_0000.png`, `case_0001.png`, ...).
            progress: whether to show a status line during a slow compilation.
        """
        require(
            isinstance(model, Segmenter),
            f"`model` has type {type(model).__name__}; expected a Segmenter. "
            "To open a run or a bundle, use Predictor.load(path).",
        )
        require(
            isinstance(variables, Mapping) and "params" in variables,
            '`variables` has no "params"; expected the dict that attnseg.create or attnseg.load '
            "returns with the model.",
        )
        require(
            isinstance(options, InferenceOptions | None),
            f"`options` has type {type(options).__name__}; expected attnseg.InferenceOptions.",
        )
        require(
            isinstance(batch_size, Integral) and batch_size >= 0,
            f"`batch_size` is {batch_size!r}; expected a positive integer, or 0 for automatic.",
        )
        self.model = model
        self.options = options or InferenceOptions()
        self.batch_size = batch_size
        self.label_schema = label_schema
        self._band_file_count = band_file_count
        self._shows_progress = progress
        local_variables = jax.tree.map(_get_local_replica, variables)
        self._variables = jax.device_put(local_variables, get_replicated_sharding(local=True))
        self._batch_sharding = get_batch_sharding(local=True)
        # Test-time augmentation and sliding windows pad their inputs for every model.
        self._requires_exact_shapes = self.options.is_single_pass and not model.supports_padding()
        self._bucket_selector = OnlineBucketSelector(allows_unpadded=self.options.is_single_pass)
        self._compiled_keys: set[_ExecutableKey] = set()
        self._compilation_locks: dict[_ExecutableKey, threading.Lock] = {}

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        *,
        checkpoint: str = "latest",
        dtype: str | None = None,
        head: str | type | None = None,
        backbone: str | type | None = None,
        scales: Sequence[float] | None = None,
        flip: bool | None = None,
        window: int | Sequence[int] | None = None,
        overlap: float | None = None,
        tile: int | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Self:
        """Load a trained model. Inference options that are None come from its `eval` config.

        Args:
            path: a run directory or a bundle.
            checkpoint: "latest" or "best".
            dtype: the compute dtype, to replace the stored `model.dtype`.
            head: the class of a bundle's custom head, or its "module:Class".
            backbone: the same for a custom backbone.
            scales: the resize factors of multi-scale test-time augmentation.
            flip: whether to average with the prediction for the horizontally flipped image.
            window: a sliding window's `(height, width)` or square size in pixels; 0 for none.
            overlap: the fraction of a window that overlaps the next one.
            tile: the maximum size, in pixels, of the tiles that large images are split into.
            batch_size: the maximum batch size per device; 0 for automatic.
            progress: whether to show a status line during slow loading and compilation.

        Returns:
            A predictor whose masks equal those of the `attnseg predict` command.
        """
        metadata = open_artifact(path).read_metadata()
        options, batch_size = resolve_inference_options(
            metadata.config["eval"],
            scales=scales,
            flip=flip,
            window=window,
            overlap=overlap,
            crop=0,
            tile=tile,
            batch_size=batch_size,
        )
        with show_progress(progress):
            model, variables = load(
                path, checkpoint=checkpoint, dtype=dtype, head=head, backbone=backbone
            )
        return cls(
            model,
            variables,
            options,
            batch_size=batch_size,
            label_schema=metadata.label_schema,
            band_file_count=metadata.band_file_count,
            progress=progress,
        )

    @property
    def classes(self) -> list[str]:
        """The class names by index; "0", "1", ... if there is no `label_schema`."""
        if self.label_schema:
            return list(self.label_schema.classes)
        return [str(index) for index in range(self.model.head.num_classes)]

    def predict(self, image: ImageSource) -> np.ndarray:
        """Segment one image, or a batch array.

        Args:
            image: a path, a PIL image, or an array `[H, W]`, `[H, W, C]` or `[N, H, W, C]` on the
                scale of the training images (RGB from 0 to 255 for photos).

        Returns:
            Class indices `[H, W]`, or `[N, H, W]` for a batch: uint8, or uint16 for over 255
            classes. Files and PIL images are first rotated by their EXIF orientation.
        """
        return self._predict_source(image, with_confidence=False)[0]

    def predict_with_confidence(self, image: ImageSource) -> tuple[np.ndarray, np.ndarray]:
        """Segment one image or a batch array, and return each pixel's confidence too.

        Args:
            image: as in `predict`.

        Returns:
            The class indices, and the softmax probability of each predicted class: float32 of the
            same shape, from 0 to 1 in steps of 1/255.
        """
        labels, confidence = self._predict_source(image, with_confidence=True)
        return labels, confidence / np.float32(255)

    def predict_many(self, images: Iterable[ImageSource]) -> Iterator[np.ndarray]:
        """Segment images in batches, holding only a few dozen of them in memory.

        Args:
            images: paths, PIL images, or arrays `[H, W]` or `[H, W, C]`, of any sizes.

        Yields:
            Each image's `[H, W]` class indices, in input order.
        """
        require(
            isinstance(images, Iterable) and not isinstance(images, str | bytes),
            f"`images` is {images!r:.200}; expected an iterable, such as a list of paths.",
        )
        shape: Shape = getattr(images, "shape", ())
        channel_counts = (1, 3, 4, self.model.image_format.channel_count)
        require(  # The rows of one image would otherwise be taken for greyscale images.
            len(shape) != 3 or shape[2] not in channel_counts,
            f"`images` has shape {shape}, which is one image; expected several. Use `predict`.",
        )

        def open_sources() -> Iterator[PredictionJob | Raster]:
            # This runs in the calling thread, since an iterator may reuse or close its last item.
            for index, image in enumerate(images):
                source = self._open_source(image, f"images[{index}]")
                require(
                    isinstance(source, PredictionJob) or source.ndim == 3,
                    f"`images[{index}]` is a batch; expected one image. Use `predict`.",
                )
                yield source

        max_chunk_size = max(_CHUNK_IMAGE_COUNT, self.batch_size * jax.local_device_count())
        arrays = prefetch_map(self._read_source, open_sources(), _PREFETCH_COUNT)
        for chunk in _split_into_chunks(arrays, max_chunk_size):
            for prediction in self._predict_arrays(chunk, with_confidence=False):
                yield prediction.labels

    def predict_unordered(
        self,
        images: Iterable[tuple[Key, Raster]],
        shapes: Sequence[Shape],
        *,
        with_confidence: bool = False,
        prefer_fewer_buckets: bool = False,
        get_ground_truth: Callable[[Key], Mask] | None = None,
    ) -> Iterator[tuple[Key, Prediction]]:
        """Segment a dataset whose image sizes are known, with shape buckets optimized for them.

        Args:
            images: pairs of any key and `[H, W, C]` pixel values in `model.image_format`. They are
                consumed lazily and are not validated.
            shapes: the height and width of every image.
            with_confidence: whether to compute `Prediction.confidence`.
            prefer_fewer_buckets: whether to accept more padding to compile less, which is faster
                if the images are predicted only once.
            get_ground_truth: maps a key to its `[H, W]` class indices, for `Prediction.confusion`.

        Yields:
            Each key with its prediction, in the order in which batches are completed.
        """
        tile_shapes = self._list_tile_shapes(shapes)
        buckets = self._choose_dataset_buckets(tile_shapes, prefer_fewer_buckets)
        batch_sizes = {
            bucket: choose_batch_size(bucket.shape, count, self.batch_size)
            for bucket, count in Counter(buckets[shape] for shape in tile_shapes).items()
        }
        plan = BatchPlan(buckets, batch_sizes, choose_stream_count(tile_shapes, self.batch_size))
        yield from self._execute_plan(images, plan, with_confidence, get_ground_truth)

    def _open_source(self, image: ImageSource, name: str) -> PredictionJob | np.ndarray:
        if isinstance(image, str | PathLike):
            return make_file_job(image, self._band_file_count, name)
        return convert_image(image, self.model.image_format, name)

    def _read_source(self, source: PredictionJob | np.ndarray) -> np.ndarray:
        if isinstance(source, PredictionJob):
            return read_job_image(source, self.model.image_format)
        return source

    def _predict_source(self, image: ImageSource, with_confidence: bool) -> list[np.ndarray]:
        """Return the class indices and, if requested, the confidence of an image or a batch."""
        array = self._read_source(self._open_source(image, "image"))
        predictions = self._predict_arrays(array.reshape(-1, *array.shape[-3:]), with_confidence)
        maps: list[Any] = [[prediction.labels for prediction in predictions]]
        if with_confidence:
            maps.append([prediction.confidence for prediction in predictions])
        return [np.stack(batch) if array.ndim == 4 else batch[0] for batch in maps]

    def _predict_arrays(
        self, images: Sequence[Raster] | np.ndarray, with_confidence: bool
    ) -> list[Prediction]:
        """Predict images in order, reusing the buckets of earlier calls."""
        tile_shapes = self._list_tile_shapes([image.shape[:2] for image in images])
        # Smaller shapes come last, so that they can reuse the buckets of larger ones.
        distinct_shapes = sorted(set(tile_shapes), key=math.prod, reverse=True)
        buckets = {shape: self._select_online_bucket(shape) for shape in distinct_shapes}
        # Rounding each count up to a power of two limits the number of compiled batch sizes.
        batch_sizes = {
            bucket: choose_batch_size(bucket.shape, 2 ** (count - 1).bit_length(), self.batch_size)
            for bucket, count in Counter(buckets[shape] for shape in tile_shapes).items()
        }
        stream_count = (
            choose_stream_count(tile_shapes, self.batch_size) if len(tile_shapes) > 1 else 0
        )
        plan = BatchPlan(buckets, batch_sizes, stream_count)
        with ExitStack() as stack:
            keys = {(bucket, size, with_confidence) for bucket, size in batch_sizes.items()}
            if not keys <= self._compiled_keys:
                stack.enter_context(show_progress(self._shows_progress))
                stack.enter_context(report_phase("Compiling the model"))
            predictions = dict(self._execute_plan(enumerate(images), plan, with_confidence, None))
        return [predictions[index] for index in range(len(images))]

    def _list_tile_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        tiles = (split_into_tiles(shape, self.options.tile) for shape in shapes)
        return [tile.shape for image_tiles in tiles for tile in image_tiles]

    def _select_online_bucket(self, shape: Shape) -> Bucket:
        if self._requires_exact_shapes:
            return Bucket(shape, is_padded=False)
        return self._bucket_selector.select_bucket(shape)

    def _choose_dataset_buckets(
        self, shapes: Sequence[Shape], prefer_fewer_buckets: bool
    ) -> Mapping[Shape, Bucket]:
        if self._requires_exact_shapes:
            return {shape: Bucket(shape, is_padded=False) for shape in shapes}
        compilation_cost = _CPU_COMPILATION_COST if is_cpu_target() else _GPU_COMPILATION_COST
        padded_shapes = choose_shape_buckets(
            shapes, compilation_cost if prefer_fewer_buckets else 0
        )
        shape_counts = Counter(padded_shapes.values())
        buckets = {}
        for shape, padded_shape in padded_shapes.items():
            needs_padding = shape_counts[padded_shape] > 1 or not self.options.is_single_pass
            buckets[shape] = Bucket(padded_shape if needs_padding else shape, needs_padding)
        return buckets

    def _execute_plan(
        self,
        images: Iterable[tuple[Key, Raster]],
        plan: BatchPlan,
        with_confidence: bool,
        get_ground_truth: Callable[[Key], Mask] | None,
    ) -> Iterator[tuple[Key, Prediction]]:
        def run_batch(batch: TileBatch) -> tuple[TileBatch, Any]:
            return batch, self._run_batch(batch, with_confidence, get_ground_truth)

        pending_images = (PendingImage(key, image, self.options.tile) for key, image in images)
        batches = group_into_batches(pending_images, plan)
        results: Iterator[tuple[TileBatch, Any]] = map(run_batch, batches)
        if plan.stream_count:
            results = prefetch_map(run_batch, batches, plan.stream_count, plan.stream_count)
        with translate_oom_error(INFERENCE_OOM_HINT):
            for batch, outputs in results:
                maps, confusions = jax.device_get(outputs)
                for index, (image, tile) in enumerate(batch.tiles):
                    confusion = None if confusions is None else confusions[index]
                    if prediction := image.add_tile(tile, [x[index] for x in maps], confusion):
                        yield image.key, prediction

    def _run_batch(
        self,
        batch: TileBatch,
        with_confidence: bool,
        get_ground_truth: Callable[[Any], Mask] | None,
    ) -> tuple[list[jax.Array], jax.Array | None]:
        """Return the batch's output maps and confusion matrices, still on the device."""
        tiles = [image.pixels[tile.input_slices] for image, tile in batch.tiles]
        pixels, sizes = pad_to_bucket(tiles, batch.bucket.shape, batch.size)
        inputs = (pixels, sizes if batch.bucket.is_padded else None)
        key = (batch.bucket, batch.size, with_confidence)
        maps = self._call_executable(key, *jax.device_put(inputs, self._batch_sharding))
        confusions = None
        if get_ground_truth:
            masks = [get_ground_truth(image.key) for image, _ in batch.tiles]
            labels = jax.device_put(pad_ground_truth(batch, masks), self._batch_sharding)
            confusions = compute_confusion_matrices(labels, maps[0], self.model.head.num_classes)
        # On a CPU, each thread runs one batch at a time. A GPU queues batches asynchronously.
        return jax.block_until_ready((maps, confusions)) if is_cpu_target() else (maps, confusions)

    def _call_executable(self, key: _ExecutableKey, pixels: jax.Array, sizes: Any) -> Any:
        _, _, with_confidence = key
        arguments = (self.model, self.options, with_confidence, self._variables, pixels, sizes)
        # The lock keeps two threads from compiling the same executable.
        with self._compilation_locks.setdefault(key, threading.Lock()):
            if key not in self._compiled_keys:
                if is_cpu_target() and math.prod(pixels.shape[:3]) > SMALL_BATCH_PIXELS:
                    peak_bytes = get_peak_bytes(predict_batch.lower(*arguments).compile())
                    require_memory(peak_bytes, INFERENCE_OOM_HINT)
                maps = predict_batch(*arguments)
                self._compiled_keys.add(key)
                return maps
        return predict_batch(*arguments)


def _get_local_replica(x: Any) -> Any:
    """Return this process's copy of an array that is replicated across processes."""
    return x if getattr(x, "is_fully_addressable", True) else x.addressable_data(0)


def _split_into_chunks(images: Iterable[Raster], max_image_count: int) -> Iterator[list[Raster]]:
    chunk: list[Raster] = []
    for image in images:
        chunk.append(image)
        pixel_count = sum(math.prod(x.shape[:2]) for x in chunk)
        if len(chunk) == max_image_count or pixel_count >= _CHUNK_PIXELS:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
