"""Each attention block, compared with its equations in NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnseg.models.heads import apam, dafe, dfn, mha, sge
from attnseg.models.layers import Context
from attnseg.ops import Projection
from tests.arrays import (
    assert_values_and_gradients_close,
    compute_relative_error,
    make_normal_array,
    make_random_variables,
)
from tests.equations import adaptive_pool, resize, sigmoid, softmax

LOW = make_normal_array(9, 11, 8)
HIGH = make_normal_array(5, 6, 8)
UPSAMPLED_HIGH = resize(HIGH, (9, 11))


def apply_block(block, *feature_maps):
    """Apply `block` with random variables. Return its output, params and batch statistics."""
    inputs = [x[None] for x in feature_maps]
    shapes = jax.eval_shape(lambda: block.init(jax.random.key(0), *inputs, Context()))
    variables = make_random_variables(shapes)
    y = jax.jit(lambda v: block.apply(v, *inputs, Context()))(variables)
    return y[0], variables["params"], variables.get("batch_stats")


def apply_dense(x, params):
    return x @ params["kernel"][0, 0] + params.get("bias", 0)


def apply_conv_bn_relu(x, params, stats):
    normalized = (x @ params["kernel"][0, 0] - stats["mean"]) / np.sqrt(stats["var"] + 1e-5)
    return np.maximum(normalized * params["scale"] + params["bias"], 0)


def apply_gate(x, params):
    """Apply the hidden layer if there is one, a ReLU, the gate layer and a sigmoid."""
    hidden = apply_dense(x, params["hidden"]) if "hidden" in params else x
    return sigmoid(apply_dense(np.maximum(hidden, 0), params["gate"]))


@pytest.mark.parametrize(("pooling", "reduce"), [("average", np.mean), ("max", np.max)])
def test_adaptive_position_attention_matches_equations(pooling, reduce):
    y, params, stats = apply_block(apam.AdaptivePositionAttention(4, pooling), LOW)
    base_features = apply_conv_bn_relu(LOW, params["bases"], stats["bases"])
    bases = adaptive_pool(base_features, 4, reduce).reshape(16, 8)
    queries = apply_conv_bn_relu(LOW, params["query"], stats["query"])
    expected = params["beta"] * softmax(params["alpha"] * queries @ bases.T) @ bases + LOW
    assert compute_relative_error(y, expected) < 1e-5


@pytest.mark.parametrize("fusion", ["sum", "concat"])
@pytest.mark.parametrize("variant", ["F1", "F2", "F3", "F4", "F5", "F6"])
def test_global_attention_upsampling_matches_equations(variant, fusion):
    y, params, _ = apply_block(apam.GlobalAttentionUpsampling(variant, fusion), LOW, HIGH)
    assert ("hidden" in params) == (variant in ("F4", "F5"))
    fused = LOW + UPSAMPLED_HIGH if fusion == "sum" else np.concatenate([LOW, UPSAMPLED_HIGH], -1)
    pooled = fused.mean((0, 1))
    gate = {
        "F1": lambda: sigmoid(apply_dense(pooled, params["gate"])),
        "F2": lambda: sigmoid(apply_dense(pooled, params["gate"])) + params["gamma"],
        "F3": lambda: apply_gate(pooled, params) + params["gamma"],
        "F4": lambda: apply_gate(pooled, params),
        "F5": lambda: apply_gate(pooled, params) + params["gamma"],
        "F6": lambda: softmax(apply_dense(LOW.mean((0, 1)), params["gate"])),
    }[variant]()
    assert compute_relative_error(y, gate * LOW + params["delta"] * UPSAMPLED_HIGH) < 1e-5


def test_channel_attention_matches_equations():
    y, params, _ = apply_block(dfn.ChannelAttention(), LOW, HIGH)
    assert set(params) == {"hidden", "gate"}
    gate = apply_gate(np.concatenate([LOW, UPSAMPLED_HIGH], -1).mean((0, 1)), params)
    assert compute_relative_error(y, gate * LOW + UPSAMPLED_HIGH) < 1e-5


@pytest.mark.parametrize("add_low", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_position_attention_matches_equations(scaled, add_low):
    y, params, stats = apply_block(dafe.PositionAttention(4, scaled, add_low), LOW, HIGH)
    tokens = np.concatenate([LOW, UPSAMPLED_HIGH], -1).reshape(99, 16)
    scores = apply_dense(tokens, params["query"]) @ apply_dense(tokens, params["key"]).T
    values = apply_dense(LOW.reshape(99, 8), params["value"])
    attended = (softmax(scores / (2 if scaled else 1)) @ values).reshape(LOW.shape)
    expected = apply_conv_bn_relu(attended, params["out"], stats["out"]) + UPSAMPLED_HIGH
    assert compute_relative_error(y, expected + add_low * LOW) < 1e-5


def test_spatial_group_enhancement_matches_equations():
    y, params, _ = apply_block(sge.SpatialGroupEnhancement(2), LOW)
    for group, (x, actual) in enumerate(zip(np.split(LOW, 2, -1), np.split(y, 2, -1), strict=True)):
        similarity = x @ x.mean((0, 1))
        standardized = (similarity - similarity.mean()) / np.sqrt(similarity.var() + 1e-5)
        gate = sigmoid(params["scale"][group] * standardized + params["bias"][group])
        assert compute_relative_error(actual, x * gate[..., None]) < 1e-5


def test_high_order_attention_matches_equations():
    y, params, _ = apply_block(mha.HighOrderAttention(2), LOW)
    linear = apply_dense(LOW, params["factor1_0"])
    quadratic = apply_dense(LOW, params["factor2_0"]) * apply_dense(LOW, params["factor2_1"])
    linear_gate = sigmoid(apply_dense(np.maximum(linear, 0), params["gate1"]))
    quadratic_gate = sigmoid(apply_dense(np.maximum(quadratic, 0), params["gate2"]))
    assert linear.shape[-1] == 2
    assert compute_relative_error(y, LOW * (linear_gate + quadratic_gate) / 2) < 1e-5


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("use_batch_norm", [False, True])
def test_refinement_block_with_folded_projection_matches_separate_layers(
    use_batch_norm, train, monkeypatch
):
    block = dfn.RefinementBlock(12, use_batch_norm)
    x = jnp.asarray(make_normal_array(2, 5, 6, 2) + 1)
    padded_ctx = Context(sizes=jnp.array([[5, 6], [3, 4]]), padded_height=5)
    ctx = Context(train=True) if train else padded_ctx
    shapes = jax.eval_shape(lambda: block.init(jax.random.key(0), x, ctx))
    variables = jax.device_put(make_random_variables(shapes))
    leaves, treedef = jax.tree.flatten(variables["params"])

    def apply_refinement(is_folded, x, *leaves):
        monkeypatch.setattr(Projection, "is_folding_cheaper", is_folded)
        params = treedef.unflatten(leaves)
        return block.apply(variables | {"params": params}, x, ctx, mutable="batch_stats")[0]

    assert Projection(x, np.zeros((2, 12))).is_folding_cheaper
    assert_values_and_gradients_close(
        partial(apply_refinement, True), partial(apply_refinement, False), x, *leaves
    )
