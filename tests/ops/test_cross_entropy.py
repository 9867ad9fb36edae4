import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnseg import ops
from attnseg.runtime.devices import Target, use_target
from tests.arrays import assert_values_and_gradients_close, make_normal_array


@pytest.mark.parametrize("shape", [(5, 7), (33, 50)])
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_pixel_cross_entropy_matches_resize_then_log_softmax(platform, shape):
    labels = jnp.asarray(np.random.default_rng(0).integers(0, 4, (2, *shape), np.uint8))

    def compute_expected(logits):
        log_p = jax.nn.log_softmax(jax.image.resize(logits, (*labels.shape, 4), "bilinear"))
        return -jnp.take_along_axis(log_p, labels[..., None], -1)[..., 0]

    with use_target(Target(platform)):
        assert_values_and_gradients_close(
            lambda x: ops.compute_pixel_cross_entropy(x, labels),
            compute_expected,
            make_normal_array(2, 5, 7, 4),
        )
