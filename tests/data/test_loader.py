"""The training data loader: determinism, epochs and thread lifetime."""

import threading

import pytest

from attnseg.data.loader import load_training_batches
from attnseg.data.transforms import Augmentation
from attnseg.data.types import Example
from tests.files import make_mask

AUGMENTATION = Augmentation((32, 48), (0.5, 2.0), flip=True, colour_jitter=0.3, rare_crops=0.5)


def test_batch_depends_only_on_seed_and_step():
    examples = [Example("", *make_mask(range(5), seed=seed)) for seed in range(5)]

    def load_images(seed, steps, workers):
        batches = load_training_batches(examples, AUGMENTATION, 3, seed, steps, workers)
        return [batch["image"].tobytes() for batch in batches]

    expected = load_images(0, range(8), 1)
    assert len(set(expected)) == 8
    assert load_images(0, range(5, 7), 4) == expected[5:7]
    assert not set(load_images(1, range(8), 1)) & set(expected)
    assert len(load_images(0, range(10**8, 10**8 + 1), 1)) == 1  # Earlier steps are not read.


def test_each_epoch_is_a_new_permutation_of_the_examples():
    examples = [Example("", *make_mask([label])) for label in range(8)]
    batches = load_training_batches(examples, AUGMENTATION, 8, 0, range(2))
    first, second = (batch["label"][:, 0, 0].tolist() for batch in batches)
    assert sorted(first) == sorted(second) == list(range(8))
    assert first != second


@pytest.mark.parametrize("termination", ["closed", "dropped"])
def test_threads_exit_with_the_iterator(termination):
    existing_threads = set(threading.enumerate())
    examples = [Example("", *make_mask([1]))]
    iterator = iter(load_training_batches(examples, AUGMENTATION, 2, 0, range(1000), workers=2))
    next(iterator)
    loader_threads = set(threading.enumerate()) - existing_threads
    assert loader_threads
    if termination == "closed":
        iterator.close()
    else:
        del iterator
    for thread in loader_threads:
        thread.join(timeout=10)
        assert not thread.is_alive()
