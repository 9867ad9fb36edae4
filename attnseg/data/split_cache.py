"""Validates a split and caches it as ArrayRecord shards, on first use and when its files change."""

import copy
import errno
import hashlib
import math
import re
import shutil
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds

from attnseg.data.band_files import read_sample_bytes_and_image
from attnseg.data.example_encoding import EncodedExample, decode_example, encode_example
from attnseg.data.files import compute_short_hash, fingerprint_samples
from attnseg.data.image_io import read_image_shape
from attnseg.data.mask_io import read_mask, require_same_size
from attnseg.data.prefetch import choose_prefetch_count, prefetch_map
from attnseg.data.types import Dataset, Example, Mask, Sample
from attnseg.errors import AttnsegError, get_first_line, require, require_choice
from attnseg.filesystem import create_cache_entry, expand_path, get_cache_directory
from attnseg.image_format import ImageFormat, convert_to_format
from attnseg.progress import preserve_root_logger, report_status, track_progress

_SHARD_PIXELS = 2**23  # tfds holds a shard in memory while it writes it.
_MAX_SHARD_COUNT = 64  # Each shard is an open file while the split is read.
# ArrayRecord reports a failed system call in the message only, without an errno.
_FAILED_SYSTEM_CALL = re.compile(r"\w\(\) failed: (?!No such file)")


class _PreparedSample(NamedTuple):
    encoded: EncodedExample
    label: Mask
    file_hash: str
    pixel_hash: str


class SplitBuilder(tfds.core.ShardBasedBuilder):
    """The tfds builder that decodes, validates and stores every sample of one split.

    `GeneratorBasedBuilder` would buffer the split in memory, and needs TensorFlow above 1 GB.
    """

    VERSION = tfds.core.Version("4.0.0")

    def __init__(self, dataset: Dataset, samples: Sequence[Sample], directory: Path) -> None:
        self._dataset = dataset
        self._samples = samples
        self._generators = ExitStack()
        super().__init__(data_dir=directory, file_format="array_record")

    def write_shards(self) -> None:
        """Write the shards and the metadata. If that fails, stop the decoding threads."""
        download_config = tfds.download.DownloadConfig(try_download_gcs=False)
        with self._generators:
            self.download_and_prepare(download_config=download_config)

    def _log_download_bytes(self) -> None:
        """Suppress the message that tfds prints to standard output before preparing."""

    def _log_download_done(self) -> None:
        """Suppress the message that tfds prints to standard output after preparing."""

    def _info(self) -> tfds.core.DatasetInfo:
        # tfds's Image feature would ignore EXIF orientation, and cannot hold mixed formats.
        bytes_feature = tfds.features.Tensor(shape=(), dtype=np.str_)
        return tfds.core.DatasetInfo(
            builder=self,
            description=f"One split of {self._dataset.name}.",
            features=tfds.features.FeaturesDict({"image": bytes_feature, "label": bytes_feature}),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, Any]:
        sample_count = len(self._samples)
        shapes = []
        for sample in track_progress(self._samples, "Reading image sizes", sample_count):
            shapes.append(read_image_shape(sample.image))
        pixel_count = sum(map(math.prod, shapes))
        shard_count = min(math.ceil(pixel_count / _SHARD_PIXELS), _MAX_SHARD_COUNT)
        shard_size = math.ceil(sample_count / shard_count)
        examples = self._generate_encoded_examples(choose_prefetch_count(shapes))
        self._generators.enter_context(closing(examples))
        # The last shard is unbounded, so that the generator runs to its end and sets the metadata.
        shard_sizes = [shard_size] * ((sample_count - 1) // shard_size) + [None]
        return {"samples": [partial(islice, examples, size) for size in shard_sizes]}

    def _generate_encoded_examples(
        self, prefetch_count: int
    ) -> Generator[tuple[int, EncodedExample], None, None]:
        class_count = len(self._dataset.label_schema.classes)
        class_pixels = np.zeros(class_count, np.int64)
        digest = hashlib.sha256()
        hashes = []
        shapes = []
        sample_count = len(self._samples)
        with closing(prefetch_map(self._prepare_sample, self._samples, prefetch_count)) as results:
            for index, result in enumerate(track_progress(results, "Preparing", sample_count)):
                label = result.label
                hashes.append((result.file_hash, result.pixel_hash))
                digest.update(result.file_hash.encode())
                digest.update(label.data)
                shapes.append(label.shape)
                class_pixels += np.bincount(label.ravel(), minlength=class_count)[:class_count]
                yield index, result.encoded
        require(
            class_pixels.any(),
            f"No mask in the split of {self._samples[0].mask} has a labelled pixel: every value "
            "maps to the ignore index. Check the masks and the classes.",
        )
        self.info.metadata.update(
            digest=digest.hexdigest(),
            hashes=hashes,
            shapes=shapes,
            class_pixels=class_pixels.tolist(),
        )

    def _prepare_sample(self, sample: Sample) -> _PreparedSample:
        keeps_alpha = self._dataset.image_format.keeps_alpha
        file_bytes, image = read_sample_bytes_and_image(sample, keeps_alpha)
        label = read_mask(sample, self._dataset.label_schema)
        require_same_size(sample, image.shape[:2], label.shape)
        return _PreparedSample(
            encode_example(file_bytes, image, label),
            label,
            compute_short_hash(file_bytes),
            compute_short_hash(image),
        )


class Split(Sequence[Example]):
    """A cached split, with random access to its decoded examples. `open_split` creates it.

    Attributes:
        name: the split's name, such as "train".
        dataset: the dataset that it belongs to.
        samples: the source files of each example.
        digest: a SHA-256 digest of the image files and the labels, independent of their paths.
        hashes: for each example, the short hashes of its image file and of its decoded pixels.
        shapes: the height and width of each example.
        class_pixels: the pixel count of each class, over all examples.
    """

    def __init__(self, name: str, dataset: Dataset, samples: list[Sample], directory: Path) -> None:
        builder = SplitBuilder(dataset, samples, directory)
        metadata = builder.info.metadata
        self.name = name
        self.dataset = dataset
        self.samples = samples
        self.digest: str = metadata["digest"]
        self.hashes: list[list[str]] = metadata["hashes"]
        self.shapes: list[tuple[int, ...]] = list(map(tuple, metadata["shapes"]))
        self.class_pixels: list[int] = metadata["class_pixels"]
        self._data_source = builder.as_data_source("samples")
        self._directory = directory
        self._image_format: ImageFormat | None = None

    def convert_images(self, image_format: ImageFormat) -> "Split":
        """Create a view of this split that converts each image when it is read.

        Args:
            image_format: the bands and sample type to convert to.

        Returns:
            The view, which uses the same cache files.
        """
        view = copy.copy(self)
        view._image_format = image_format
        return view

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        sample = self.samples[index]
        try:
            image, label = decode_example(self._data_source[index])
        except Exception as error:
            _remove_damaged_cache_entry(self._directory, error)
            raise AttnsegError(
                f"The cached copy of {sample.image} in {self._directory} is damaged "
                f"({error!r:.200}). Run the same command, which prepares it again."
            ) from None
        if self._image_format:
            image = convert_to_format(image, self._image_format, sample.image)
        return Example(sample.id, image, label)


def open_split(dataset: Dataset, root: str, split: str) -> Split:
    """Open a split, and build its cache entry first if that is missing, outdated or damaged.

    Args:
        dataset: the dataset's definition.
        root: the data root. If it is empty, VOC and SBD are downloaded, and the demo is generated.
        split: one of `dataset.splits`.

    Returns:
        The split.
    """
    require_choice(f"The split of {dataset.name}", split, dataset.splits)
    samples = dataset.list_samples(expand_path(root) if root else None, split)
    require(samples, f"The {split} split in {root} has no images. Check the data root.")

    def write_cache_entry(directory: Path) -> None:
        report_status(f"Preparing {len(samples)} images of {dataset.name} {split}")
        try:
            SplitBuilder(dataset, samples, directory).write_shards()
        except (OSError, RuntimeError) as error:
            raise AttnsegError(
                f"Cannot prepare the data in {directory.parent} ({error!s:.200}). Free some disk "
                "space there, or set ATTNSEG_CACHE to another directory."
            ) from None

    cache_key = _compute_cache_key(dataset, samples)
    directory = get_cache_directory("prepared") / f"{dataset.name}-{split}-{cache_key}"
    with preserve_root_logger():
        create_cache_entry(directory, write_cache_entry)
        try:
            return Split(split, dataset, samples, directory)
        except Exception as error:
            _remove_damaged_cache_entry(directory, error)
            return Split(split, dataset, samples, create_cache_entry(directory, write_cache_entry))


def _compute_cache_key(dataset: Dataset, samples: Sequence[Sample]) -> str:
    """Hash the values that the cached pixels depend on, which exclude class names and colours."""
    schema = dataset.label_schema
    label_map = sorted(
        (int(value), None if index is None else int(index))
        for value, index in schema.label_map.items()
    )
    return fingerprint_samples(
        samples,
        len(schema.classes),
        label_map,
        schema.style,
        schema.threshold,
        dataset.image_format.keeps_alpha,
        str(SplitBuilder.VERSION),
    )


def _remove_damaged_cache_entry(directory: Path, error: Exception) -> None:
    """Remove the entry that caused `error`. Raise instead if `error` may be transient."""
    if isinstance(error, MemoryError):
        raise error
    is_system_error = getattr(error, "errno", None) not in (None, errno.ENOENT)
    if is_system_error or _FAILED_SYSTEM_CALL.search(str(error)):
        raise AttnsegError(
            f"Cannot read {directory} ({get_first_line(error)}). Fix that system error, and run "
            "the same command again to resume."
        ) from None
    shutil.rmtree(directory, ignore_errors=True)
