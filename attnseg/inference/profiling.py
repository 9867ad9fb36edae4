"""Measures a model's parameters, multiply-accumulate operations (MACs), memory and latency."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.extend.core import JaxprEqn

from attnseg.inference.functional import lower_apply
from attnseg.models.backbones.resnet import ResNet
from attnseg.models.factory import get_variable_shapes
from attnseg.models.layers import Conv, ConvBN
from attnseg.models.segmenter import Segmenter
from attnseg.runtime.memory import get_peak_bytes, require_memory

_IMAGENET_CLASS_COUNT = 1000
_TIMED_SECONDS = 2.0
_MIN_TIMED_CALLS = 3
_MAX_TIMED_CALLS = 100
_OOM_HINT = "Lower `batch_size` or `augment.crop`."


class ModelCounts(NamedTuple):
    """A model's size, and its MACs for one image.

    MACs are those of direct convolutions, whichever algorithm actually runs.

    Attributes:
        parameters: all parameters.
        prediction_parameters: those used in inference, which excludes auxiliary classifiers.
        table4_parameters: the same plus a ResNet's ImageNet classifier, as counted in Table 4 of
            the APAM paper.
        conv_macs: the MACs of convolutions and dense layers.
        macs: `conv_macs` plus the matrix products of attention.
    """

    parameters: int
    prediction_parameters: int
    table4_parameters: int
    conv_macs: int
    macs: int


class Profile(NamedTuple):
    """A model's inference cost. The field names are the JSON keys of `attnseg profile`.

    Attributes:
        params_m: trainable parameters, in millions.
        frozen_params_m: frozen parameters, in millions.
        prediction_params_m: `ModelCounts.prediction_parameters`, in millions.
        table4_params_m: `ModelCounts.table4_parameters`, in millions.
        conv_gmacs: `ModelCounts.conv_macs` for one image, in billions.
        gmacs: `ModelCounts.macs` for one image, in billions.
        memory_gib: the compiler's estimate of the peak memory for one batch.
        latency_ms: the median time for one batch.
        size: the image height and width in pixels.
        batch_size: the number of images in the batch.
        dtype: the compute dtype.
        device: the name of the device that was timed.
    """

    params_m: float
    frozen_params_m: float
    prediction_params_m: float
    table4_params_m: float
    conv_gmacs: float
    gmacs: float
    memory_gib: float
    latency_ms: float
    size: tuple[int, ...]
    batch_size: int
    dtype: str
    device: str


def profile_model(model: Segmenter, size: tuple[int, ...], batch_size: int = 1) -> Profile:
    """Count, compile and time a model's inference on the default device, with random weights.

    Args:
        model: the network.
        size: the image height and width in pixels.
        batch_size: the number of images in the timed batch.

    Returns:
        The measurements.
    """
    counts = count_model_costs(model, *size)
    shapes = get_variable_shapes(model)
    parameters = flatten_dict(shapes["params"])
    frozen_count = sum(leaf.size for path, leaf in parameters.items() if model.is_frozen(path))
    image_spec = model.make_image_spec(batch_size, *size)
    require_memory(image_spec.size, _OOM_HINT)
    executable = lower_apply(model, shapes, image_spec).compile()
    peak_bytes = get_peak_bytes(executable)
    require_memory(peak_bytes, _OOM_HINT)

    # Latency does not depend on the values, and this is much faster than `model.init`.
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda leaf: rng.random(leaf.shape, np.float32) / leaf.size, shapes)
    pixels = rng.integers(0, 256, image_spec.shape, np.uint8).astype(image_spec.dtype, copy=False)
    variables, images = jax.device_put((weights, pixels))
    seconds = measure_median_seconds(lambda: executable(variables, images).block_until_ready())
    return Profile(
        params_m=(counts.parameters - frozen_count) / 1e6,
        frozen_params_m=frozen_count / 1e6,
        prediction_params_m=counts.prediction_parameters / 1e6,
        table4_params_m=counts.table4_parameters / 1e6,
        conv_gmacs=counts.conv_macs / 1e9,
        gmacs=counts.macs / 1e9,
        memory_gib=peak_bytes / 2**30,
        latency_ms=1000 * seconds,
        size=size,
        batch_size=batch_size,
        dtype=model.dtype,
        device=jax.devices()[0].device_kind,
    )


def count_model_costs(model: Segmenter, height: int, width: int) -> ModelCounts:
    """Count a model's parameters and MACs by tracing it, without running it.

    Args:
        model: the network.
        height: the image height in pixels.
        width: the image width in pixels.

    Returns:
        The counts for one image.
    """
    # Without `auxiliary=True`, `init` creates no auxiliary classifiers.
    image_spec = model.make_image_spec(1, 32, 32)
    prediction_count = _count_parameters(jax.eval_shape(model.init, jax.random.key(0), image_spec))
    conv_macs = _count_conv_macs(model, height, width)
    attention_macs = sum(map(_count_attention_macs, _trace_forward_pass(model, height, width)))
    return ModelCounts(
        parameters=_count_parameters(get_variable_shapes(model)),
        prediction_parameters=prediction_count,
        table4_parameters=prediction_count + _count_imagenet_classifier_parameters(model.backbone),
        conv_macs=conv_macs,
        macs=conv_macs + attention_macs,
    )


def measure_median_seconds(function: Callable[[], object]) -> float:
    """Time a function for about two seconds, after one warm-up call.

    Args:
        function: must block until its work is complete.

    Returns:
        The median duration of 3 to 100 calls, in seconds.
    """
    function()
    durations: list[float] = []
    while len(durations) < _MIN_TIMED_CALLS or (
        len(durations) < _MAX_TIMED_CALLS and sum(durations) < _TIMED_SECONDS
    ):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def _trace_forward_pass(model: Segmenter, height: int, width: int) -> list[JaxprEqn]:
    # A new lambda misses JAX's trace cache, so that Flax's method interceptors run.
    trace = jax.make_jaxpr(lambda variables, images: model.apply(variables, images))
    return trace(get_variable_shapes(model), model.make_image_spec(1, height, width)).eqns


def _count_parameters(variables: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))


def _count_conv_macs(model: Segmenter, height: int, width: int) -> int:
    macs_by_layer = {}

    def intercept_call(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output = method(*args, **kwargs)
        layer = context.module
        if isinstance(layer, Conv | ConvBN) and not layer.is_initializing():
            position_count = math.prod(jax.tree.leaves(output)[0].shape[:3])
            macs_by_layer[layer.path] = position_count * layer.get_variable("params", "kernel").size
        return output

    with nn.intercept_methods(intercept_call):
        _trace_forward_pass(model, height, width)
    return sum(macs_by_layer.values())


def _count_attention_macs(equation: JaxprEqn) -> int:
    """Count a top-level equation's MACs. Convolution, pooling and resizing are nested calls."""
    operands: list[Any] = [variable.aval for variable in equation.invars]
    if equation.params.get("name") in ("attend", "attend_multi_head"):
        queries, keys, values = operands
        return queries.shape[1] * (keys.size + values.size)
    if equation.primitive.name == "dot_general":
        output: Any = equation.outvars[0].aval
        contracted_axes = equation.params["dimension_numbers"][0][0]
        return output.size * math.prod(operands[0].shape[axis] for axis in contracted_axes)
    return 0


def _count_imagenet_classifier_parameters(backbone: Any) -> int:
    return (backbone.channels + 1) * _IMAGENET_CLASS_COUNT if isinstance(backbone, ResNet) else 0
