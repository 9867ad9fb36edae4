import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from attnseg.inference.bucketing import Bucket, OnlineBucketSelector, choose_shape_buckets

SHAPE_LISTS = st.lists(
    st.tuples(st.integers(1, 3000), st.integers(1, 3000)), min_size=1, max_size=200
)
RANDOM_SHAPES = list(map(tuple, np.random.default_rng(0).integers(100, 1000, (500, 2)).tolist()))


@given(SHAPE_LISTS)
def test_buckets_fit_their_images_and_each_merge_adds_bounded_padding(shapes):
    buckets = choose_shape_buckets(shapes)
    padded_shapes = np.array([buckets[shape] for shape in shapes])
    rounded_shapes = -(-np.array(shapes) // 32) * 32
    assert (padded_shapes >= rounded_shapes).all()
    assert not (padded_shapes % 32).any()
    merge_count = len(np.unique(rounded_shapes, axis=0)) - len(set(buckets.values()))
    added_pixels = padded_shapes.prod(1).sum() - rounded_shapes.prod(1).sum()
    assert added_pixels <= merge_count * 0.01 * np.prod(shapes, 1).sum()


def test_hundreds_of_shapes_need_few_buckets():
    assert len(set(choose_shape_buckets(RANDOM_SHAPES).values())) <= 30
    assert len(set(choose_shape_buckets(RANDOM_SHAPES[:20], 2**19).values())) <= 8
    selector = OnlineBucketSelector(allows_unpadded=True)
    assert len(set(map(selector.select_bucket, RANDOM_SHAPES))) <= 30


def test_rare_shape_is_merged_into_a_common_bucket():
    buckets = choose_shape_buckets([(375, 500)] * 60 + [(333, 500)] * 39 + [(281, 500)])
    assert buckets == {(375, 500): (384, 512), (333, 500): (352, 512), (281, 500): (352, 512)}
    assert choose_shape_buckets([(360, 480)]) == {(360, 480): (384, 480)}


@given(SHAPE_LISTS)
def test_online_buckets_fit_their_images_and_never_change(shapes):
    selector = OnlineBucketSelector(allows_unpadded=True)
    buckets = [selector.select_bucket(shape) for shape in shapes]
    assert buckets[0] == Bucket(shapes[0], is_padded=False)
    assert buckets == [selector.select_bucket(shape) for shape in shapes]
    for shape, bucket in zip(shapes, buckets, strict=True):
        if shape != shapes[0]:
            assert bucket.is_padded
            assert (np.array(bucket.shape) >= shape).all()
            assert not (np.array(bucket.shape) % 32).any()
            assert math.prod(bucket.shape) <= 2 * (shape[0] + 128) * (shape[1] + 128) + 2**16
