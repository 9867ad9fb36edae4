"""DeepLab v2, DeepLab v3+ and DenseASPP, compared with compositions of reference layers."""

import jax
import numpy as np

from attnseg.models.heads import HEADS
from attnseg.models.heads.deeplabv3plus import ASPP
from attnseg.models.layers import Context
from tests.arrays import (
    compute_relative_error,
    convolve_reference,
    make_normal_array,
    make_random_variables,
)
from tests.equations import resize

STAGES = {"stage1": make_normal_array(1, 30, 33, 4), "stage4": make_normal_array(1, 26, 28, 8)}


def apply_head(name, **options):
    """Apply a head with random variables to `STAGES`. Return its logits and the variables."""
    head = HEADS[name](3, **options)
    shapes = jax.eval_shape(lambda x: head.init(jax.random.key(0), x, Context()), STAGES)
    variables = make_random_variables(shapes)
    return jax.jit(lambda v, x: head.apply(v, x, Context()))(variables, STAGES)["out"], variables


def apply_conv_bn_relu(variables, name, x, dilation=1):
    params = variables["params"][name]
    stats = variables["batch_stats"][name]
    y = jax.jit(convolve_reference, static_argnums=(2, 3))(x, params["kernel"], 1, dilation)
    normalized = (np.asarray(y) - stats["mean"]) / np.sqrt(stats["var"] + 1e-5)
    return np.maximum(normalized * params["scale"] + params["bias"], 0)


def apply_classifier(variables, x):
    params = variables["params"]["classifier"]["conv"]
    return x @ params["kernel"][0, 0] + params["bias"]


def test_deeplabv2_matches_reference():
    logits, variables = apply_head("deeplabv2")
    expected = sum(
        convolve_reference(STAGES["stage4"], params["kernel"], dilation=rate) + params["bias"]
        for params, rate in zip(variables["params"].values(), (6, 12, 18, 24), strict=True)
    )
    assert compute_relative_error(logits, expected / 12) < 1e-5


def test_denseaspp_matches_reference():
    logits, variables = apply_head("denseaspp", width=8, growth=4)
    x = STAGES["stage4"]
    for index, rate in enumerate((3, 6, 12, 18, 24)):
        y = apply_conv_bn_relu(variables, f"reduce{index}", x)
        x = np.concatenate([x, apply_conv_bn_relu(variables, f"atrous{index}", y, rate)], -1)
    assert compute_relative_error(logits, 0.5 * apply_classifier(variables, x)) < 1e-5


def test_deeplabv3plus_decoder_matches_reference():
    logits, variables = apply_head("deeplabv3plus", width=8, low_width=8)
    aspp_variables = {collection: tree["aspp"] for collection, tree in variables.items()}
    apply_aspp = jax.jit(lambda v, x: ASPP(8, (6, 12, 18)).apply(v, x, Context()))
    high = resize(np.asarray(apply_aspp(aspp_variables, STAGES["stage4"])[0]), (30, 33))[None]
    x = np.concatenate([apply_conv_bn_relu(variables, "low", STAGES["stage1"]), high], -1)
    x = apply_conv_bn_relu(variables, "refine", apply_conv_bn_relu(variables, "join", x))
    assert compute_relative_error(logits, apply_classifier(variables, x)) < 1e-5
