"""The training data loader: deterministic shuffling, augmentation and batching with grain."""

from collections.abc import Iterable, Sequence

import grain
import numpy as np

from attnseg.data.prefetch import choose_thread_count
from attnseg.data.transforms import Augmentation
from attnseg.data.types import Example

_PREFETCH_BATCHES = 4


def load_training_batches(
    examples: Sequence[Example],
    augment: Augmentation,
    batch_size: int,
    seed: int,
    steps: range,
    workers: int = 0,
    shard: tuple[int, int] = (0, 1),
) -> Iterable[dict[str, np.ndarray]]:
    """Create the batches of a range of training steps. Each depends only on `seed` and its step.

    Args:
        examples: the training examples, which are reshuffled in each epoch.
        augment: turns an example into a random crop.
        batch_size: the global batch size, over all shards.
        seed: seeds the shuffling and the augmentation.
        steps: consecutive step indices. Earlier steps are skipped without reading any data.
        workers: the number of decoding threads; 0 selects `choose_thread_count()`.
        shard: `(shard_index, shard_count)`. Only that contiguous shard of each batch is read.

    Returns:
        An iterable of batches, in which the outputs of `augment` are stacked on a first axis of
        size `batch_size // shard_count`. An iterator's threads exit when it is closed or dropped.
    """
    shard_index, shard_count = shard
    shard_size = batch_size // shard_count
    crops = grain.MapDataset.source(examples).seed(seed).shuffle().repeat().random_map(augment)

    def read_shard_crop(local_index: int) -> dict[str, np.ndarray] | None:
        step, offset = divmod(local_index, shard_size)
        return crops[step * batch_size + shard_index * shard_size + offset]

    local_indices = grain.MapDataset.range(steps.start * shard_size, steps.stop * shard_size)
    thread_count = workers or choose_thread_count()
    buffer_size = max(_PREFETCH_BATCHES * shard_size, thread_count)
    read_options = grain.ReadOptions(thread_count, prefetch_buffer_size=buffer_size)
    return local_indices.map(read_shard_crop).to_iter_dataset(read_options).batch(shard_size)
