"""Small networks with random weights for the inference tests."""

import jax

from attnseg.models.factory import build_model, get_variable_shapes
from tests.arrays import make_random_variables
from tests.tiny import SMALL_HEAD_OPTIONS


def make_network(head, **options):
    """Return a three-class model on the tiny backbone, and its variables."""
    options = SMALL_HEAD_OPTIONS.get(head, {}) | options
    model = build_model(head=head, backbone="tiny", num_classes=3, **options)
    return model, jax.device_put(make_random_variables(get_variable_shapes(model)))
