"""Decodes every image and mask once, and caches the statistics that the scan needs."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tifffile import TiffFile

from attnseg.data.band_files import read_sample_bytes_and_image
from attnseg.data.files import compute_short_hash, fingerprint_samples
from attnseg.data.folder.cache import read_cache_entry, write_cache_entry
from attnseg.data.folder.near_duplicates import DESCRIPTOR_SIZE, compute_descriptor
from attnseg.data.folder.types import MAX_CLASSES, Diagnostic, Diagnostics
from attnseg.data.image_io import decode_image
from attnseg.data.mask_io import MaskRuns, read_mask_runs, require_same_size
from attnseg.data.prefetch import choose_thread_count
from attnseg.data.tiff_io import TIFF_SIGNATURES, has_alpha_tag
from attnseg.data.types import Sample
from attnseg.errors import require
from attnseg.image_format import IntensityStatistics, measure_intensity
from attnseg.labels import MaskStyle
from attnseg.progress import report_phase, track_progress

# The cache stores fields by position. Increment this when their order or meaning changes.
_CACHE_VERSION = 6


class ImageStatistics(NamedTuple):
    """The summary of one image.

    Attributes:
        pixel_hash: the hash of the decoded pixels.
        file_hash: the hash of the encoded file.
        descriptor: the thumbnail from `compute_descriptor`.
        intensities: the statistics of the default decoding and, if the image may have an alpha
            channel, of the decoding with the opposite choice of keeping or dropping it.
    """

    pixel_hash: str
    file_hash: str
    descriptor: np.ndarray
    intensities: Sequence[IntensityStatistics]

    def get_intensity(self, channel_count: int) -> IntensityStatistics:
        """Select the intensity statistics that match a data set's channel count.

        Args:
            channel_count: the data set's number of bands.

        Returns:
            The item of `intensities` with the nearest channel count.
        """
        return min(self.intensities, key=lambda item: abs(item.channel_count - channel_count))


class MaskStatistics(NamedTuple):
    """The histogram and encoding of one mask.

    Attributes:
        shape: (height, width).
        style: how the file encodes its values.
        is_rgb: whether the file has colour channels, even if all its pixels are grey.
        nodata: the value of a GeoTIFF's nodata tag, if any.
        values: the distinct mask values, in ascending order.
        pixel_counts: the number of pixels of each value.
        run_counts: the number of horizontal runs of each value.
        colours: for a palette image, the colour of each value, as `encode_colour` encodes it.
        empty_shapes: the names of the annotated shapes that cover no pixel.
        hidden_shapes: the names of the shapes that are occluded or smaller than a pixel.
    """

    shape: Sequence[int]
    style: MaskStyle
    is_rgb: bool
    nodata: int | None
    values: list[int]
    pixel_counts: list[int]
    run_counts: list[int]
    colours: list[int] | None
    empty_shapes: list[str]
    hidden_shapes: list[str]


class SampleStatistics(NamedTuple):
    """The summaries of a sample's image and mask. Each is None if its file is unreadable."""

    image: ImageStatistics | None
    mask: MaskStatistics | None
    errors: Sequence[Diagnostic] = ()


def collect_statistics(samples: Sequence[Sample], threshold: int) -> list[SampleStatistics]:
    """Decode and summarize samples in a thread pool, or read their summaries from the cache.

    Only a result without errors is cached. It stays valid until one of the files changes.

    Args:
        samples: the samples to decode.
        threshold: the grey level at which masks are binarized, or 0.

    Returns:
        The statistics of each sample, in order.
    """
    with report_phase("Looking up cached statistics"):
        key = fingerprint_samples(samples, threshold, _CACHE_VERSION)
        with suppress(TypeError, ValueError):  # An entry with another layout is recomputed.
            statistics = [_deserialize_statistics(*row) for row in read_cache_entry(key)]
            if len(statistics) == len(samples):
                return statistics
    pool = ThreadPoolExecutor(choose_thread_count())
    try:
        results = pool.map(partial(_summarize_sample, threshold=threshold), samples)
        statistics = list(track_progress(results, "Checking images and labels", len(samples)))
    finally:
        pool.shutdown(cancel_futures=True)
    if not any(item.errors for item in statistics):
        with report_phase("Caching the statistics"):
            write_cache_entry(key, map(_serialize_statistics, statistics))
    return statistics


def _serialize_statistics(statistics: SampleStatistics) -> list[Any]:
    assert statistics.image
    pixel_hash, file_hash, descriptor, intensities = statistics.image
    return [pixel_hash, file_hash, descriptor.tobytes().hex(), intensities, statistics.mask]


def _deserialize_statistics(
    pixel_hash: str, file_hash: str, descriptor_hex: str, intensities: Any, mask: Any
) -> SampleStatistics:
    descriptor = np.frombuffer(bytes.fromhex(descriptor_hex), np.int8)
    image = ImageStatistics(
        pixel_hash,
        file_hash,
        descriptor.reshape(DESCRIPTOR_SIZE, DESCRIPTOR_SIZE),
        [IntensityStatistics(*item) for item in intensities],
    )
    return SampleStatistics(image, MaskStatistics(*mask))


def _summarize_sample(sample: Sample, threshold: int) -> SampleStatistics:
    diagnostics = Diagnostics()
    image = None
    mask = None
    with diagnostics.collect_errors(sample.image):
        encoded, pixels = read_sample_bytes_and_image(sample, None)
        image_shape = pixels.shape[:2]
        image = ImageStatistics(
            compute_short_hash(pixels),
            compute_short_hash(encoded),
            compute_descriptor(pixels),
            _measure_intensities(encoded, pixels),
        )
        del pixels, encoded  # Reduces the peak memory while the mask is decoded.
    if image or not sample.annotation:  # Rasterizing an annotation needs the image's size.
        with diagnostics.collect_errors(sample.mask):
            mask = _summarize_mask(sample, read_mask_runs(sample, threshold))
            require_same_size(sample, image_shape if image else mask.shape, mask.shape)
    return SampleStatistics(image, mask, diagnostics.errors)


def _measure_intensities(encoded: bytes, pixels: np.ndarray) -> list[IntensityStatistics]:
    """Measure with and without any alpha channel, since that choice needs the entire data set."""
    variants = [pixels]
    if encoded.startswith(b"\x89PNG") and pixels.shape[2] in (2, 4):
        variants.append(pixels[..., :-1])
    elif encoded.startswith(TIFF_SIGNATURES):
        with TiffFile(io.BytesIO(encoded)) as tiff:
            if has_alpha_tag(tiff):
                variants.append(decode_image(encoded, keep_alpha=pixels.shape[2] in (1, 3)))
    return list(map(measure_intensity, variants))


def _summarize_mask(sample: Sample, runs: MaskRuns) -> MaskStatistics:
    values, indices, run_counts = np.unique(runs.values, return_inverse=True, return_counts=True)
    require(
        len(values) <= MAX_CLASSES,
        f"{sample.mask} contains {len(values):,} distinct values, and the limit is {MAX_CLASSES:,} "
        "classes. If it is not a mask, select the masks with `data.masks=DIR`.",
    )
    return MaskStatistics(
        runs.shape,
        runs.style,
        runs.is_rgb,
        runs.nodata,
        values.tolist(),
        np.bincount(indices, runs.lengths).astype(np.int64).tolist(),
        run_counts.tolist(),
        None if runs.palette is None else runs.palette[values].tolist(),
        [shape.name for shape in runs.empty_shapes],
        [shape.name for shape in runs.hidden_shapes],
    )
