"""Counts the floating-point operations (FLOPs) of the GEMMs and convolutions that attnseg executes.

This is the numerator of "% of GEMM". It follows the selected implementations into their loops and
gradients, so a Winograd convolution has fewer FLOPs than a direct one. In contrast,
`attnseg.inference.profiling.count_model_costs` counts the nominal MACs of a forward pass, which
are independent of the implementation.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

import attnseg
from attnseg.losses import DEFAULT_LOSS_OPTIONS
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.runtime.devices import get_target, use_target
from attnseg.training.optimizer import make_poly_schedule, make_sgd
from attnseg.training.step import TrainState, train_step
from benchmarks import inputs
from benchmarks.workloads import Workload


def count_workload_flops(workload: Workload) -> int:
    """Count one call's FLOPs, excluding an evaluation's padding and cuDNN's fused attention."""
    model = build_model(**workload.model_arguments, dtype=workload.dtype)
    variables = get_variable_shapes(model)

    def count_batch_flops(shape: tuple[int, ...]) -> int:
        images = jax.ShapeDtypeStruct((*shape, 3), jnp.uint8)
        if workload.task != "train_step":
            return count_executed_flops(partial(attnseg.apply, model), variables, images)
        optimizer = make_sgd(make_poly_schedule(1, 1, 1), 0, 0, 1)
        state = TrainState(variables, jax.eval_shape(optimizer.init, variables["params"]))
        batch = {"image": images, "label": jax.ShapeDtypeStruct(shape, jnp.uint8), "size": None}
        run_step = partial(train_step, model, optimizer, DEFAULT_LOSS_OPTIONS, 1)
        return count_executed_flops(run_step, state, batch, 0, 0)

    shape_counts = Counter(inputs.list_forward_pass_shapes(workload))
    return sum(count * count_batch_flops(shape) for shape, count in shape_counts.items())


def count_executed_flops(function: Callable[..., Any], *arguments: Any) -> int:
    """Trace `function(*arguments)`, and count two FLOPs per multiply-accumulate operation."""
    with use_target(get_target()):  # Otherwise, `apply` is also traced for other platforms.
        return _count_jaxpr_flops(jax.make_jaxpr(function)(*arguments).jaxpr)


def _count_jaxpr_flops(jaxpr: Jaxpr) -> int:
    return sum(map(_count_equation_flops, jaxpr.eqns))


def _count_equation_flops(equation: JaxprEqn) -> int:
    primitive_name = equation.primitive.name
    params = equation.params
    operands = [variable.aval for variable in equation.invars]
    if primitive_name == "bilinear":  # attnseg's primitive, which wraps an implementation.
        return count_executed_flops(params["rules"][params["rule_index"]], *operands)
    if primitive_name == "dot_general":
        contracted_axes = params["dimension_numbers"][0][0]
        macs_per_output = math.prod(operands[0].shape[axis] for axis in contracted_axes)
        return 2 * equation.outvars[0].aval.size * macs_per_output
    if primitive_name == "conv_general_dilated":
        kernel = operands[1]
        macs_per_output = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        # Input dilation inserts zeros, which are not multiplied.
        input_dilation = math.prod(params["lhs_dilation"])
        return 2 * equation.outvars[0].aval.size * macs_per_output // input_dilation
    iteration_count = params.get("length", 1)  # Only `scan` has a length.
    return iteration_count * sum(map(_count_jaxpr_flops, jaxprs_in_params(params)))
