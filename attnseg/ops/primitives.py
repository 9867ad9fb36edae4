"""Custom gradients that, unlike `jax.custom_vjp`, keep forward mode and higher derivatives.

This is the only module of `ops` that uses JAX's internal interfaces.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike

from attnseg.runtime.devices import PORTABLE, get_target

BilinearFunction = Callable[[Array, Array], Array]


class BilinearRules(NamedTuple):
    """A function that is linear in each of its two operands, and its gradients.

    Attributes:
        forward: computes `y` from `(a, b)`.
        a_gradient: computes the gradient for `a` from `(b, dy)`.
        b_gradient: computes the gradient for `b` from `(a, dy)`.
    """

    forward: BilinearFunction
    a_gradient: BilinearFunction
    b_gradient: BilinearFunction


_bilinear_primitive = Primitive("bilinear")


def apply_bilinear_map(rules: BilinearRules, a: ArrayLike, b: ArrayLike) -> Array:
    """Evaluate a bilinear function, with derivatives of every order computed by `rules`.

    For the `PORTABLE` target, this binds no custom primitive and leaves derivatives to autodiff.

    Args:
        rules: the function and its gradients.
        a: the first operand.
        b: the second operand.

    Returns:
        `rules.forward(a, b)`.
    """
    if get_target() == PORTABLE:
        return rules.forward(jnp.asarray(a), jnp.asarray(b))
    a, b = _unify_varying_axes((a, b))
    return _bilinear_primitive.bind(a, b, rules=rules, rule_index=0)


def _unify_varying_axes(arrays: Any) -> Any:
    """Under `shard_map`, mark replicated operands as varying, to sum their gradients."""

    def get_axes(x: Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(get_axes, jax.tree.leaves(arrays)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - get_axes(x)), to="varying"), arrays)


# The three rules are the gradients of the scalar <forward(a, b), dy> with respect to dy, a and b,
# so each is a transpose of the other two. With dy, a and b numbered 0, 1 and 2, rule `i` computes
# the gradient for value `i`, and this table gives the numbers of its two operands.
_RULE_OPERANDS = {0: (1, 2), 1: (2, 0), 2: (1, 0)}


def _evaluate_bilinear(first: Any, second: Any, *, rules: BilinearRules, rule_index: int) -> Array:
    return rules[rule_index](first, second)


def _infer_bilinear_type(*operands: Any, rules: BilinearRules, rule_index: int) -> Any:
    return jax.make_jaxpr(rules[rule_index])(*operands).out_avals[0]


def _make_bilinear_transpose(linear_position: int) -> Callable[..., Array]:
    """Make the transpose rule for the primitive's operand at `linear_position`, 0 or 1."""

    def transpose(cotangent: Any, *operands: Any, rules: BilinearRules, rule_index: int) -> Array:
        operand_indices = _RULE_OPERANDS[rule_index]
        fixed_position = 1 - linear_position
        values = {rule_index: cotangent, operand_indices[fixed_position]: operands[fixed_position]}
        transpose_index = operand_indices[linear_position]
        first, second = (values[index] for index in _RULE_OPERANDS[transpose_index])
        return _bilinear_primitive.bind(first, second, rules=rules, rule_index=transpose_index)

    return transpose


def _batch_bilinear(
    operands: Any, axes: Any, *, rules: BilinearRules, rule_index: int
) -> tuple[Array, int]:
    return jax.vmap(rules[rule_index], tuple(axes))(*operands), 0


_bilinear_primitive.def_impl(_evaluate_bilinear)
_bilinear_primitive.def_abstract_eval(_infer_bilinear_type)
ad.defbilinear(_bilinear_primitive, _make_bilinear_transpose(0), _make_bilinear_transpose(1))
batching.primitive_batchers[_bilinear_primitive] = _batch_bilinear
mlir.register_lowering(
    _bilinear_primitive, mlir.lower_fun(_evaluate_bilinear, multiple_results=False)
)


class GradientRules(NamedTuple):
    """A function of `(operands, constants)`, and its reverse-mode derivative for `operands`.

    Each rule must be differentiable itself. Arguments and results are pytrees of arrays.

    Attributes:
        forward: computes `(outputs, residuals)` from `(operands, constants)`.
        backward: computes the gradients for `operands` from `(residuals, cotangents)`.
        inference: optionally computes only the outputs, if that is faster than `forward`.
    """

    forward: Callable[[Any, Any], tuple[Any, Any]]
    backward: Callable[[Any, Any], Any]
    inference: Callable[[Any, Any], Any] | None = None


def call_with_custom_gradient(rules: GradientRules, operands: Any, constants: Any = None) -> Any:
    """Evaluate a function whose VJP is `rules.backward`. Forward mode uses autodiff.

    Args:
        rules: the function and its gradient.
        operands: a pytree of the differentiable inputs.
        constants: a pytree of the inputs that are not differentiated.

    Returns:
        The outputs of `rules.forward`.
    """
    return _call_primal(rules, *_unify_varying_axes((operands, constants)))


def _compute_outputs(rules: GradientRules, operands: Any, constants: Any) -> Any:
    if rules.inference:
        return rules.inference(operands, constants)
    return rules.forward(operands, constants)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _call_primal(rules: GradientRules, operands: Any, constants: Any) -> Any:
    return _compute_outputs(rules, operands, constants)


@_call_primal.defjvp
def _differentiate_primal(rules: GradientRules, primals: Any, tangents: Any) -> tuple[Any, Any]:
    outputs, residuals = rules.forward(*primals)
    saved, saved_tree = jax.tree.flatten((*primals, residuals))
    operand_tangents, operand_tree = jax.tree.flatten(tangents[0])
    output_tree = jax.tree.structure(outputs)

    def push_forward(saved: list[Array], tangents: list[Array]) -> list[Array]:
        operands, constants, _ = jax.tree.unflatten(saved_tree, saved)
        _, results = jax.jvp(
            lambda x: _compute_outputs(rules, x, constants),
            [operands],
            [jax.tree.unflatten(operand_tree, tangents)],
        )
        return jax.tree.leaves(results)

    def pull_back(saved: list[Array], cotangents: list[Array]) -> list[Array]:
        *_, residuals = jax.tree.unflatten(saved_tree, saved)
        return jax.tree.leaves(
            rules.backward(residuals, jax.tree.unflatten(output_tree, cotangents))
        )

    result_types = tuple(jax.typeof(y) for y in jax.tree.leaves(outputs))
    linear_map = _LinearMap(push_forward, pull_back, len(saved), result_types)
    results = _linear_map_primitive.bind(*saved, *operand_tangents, linear_map=linear_map)
    return outputs, jax.tree.unflatten(output_tree, results)


class _LinearMap(NamedTuple):
    """A function of `(saved, vectors)` that is linear in `vectors`, and its transpose.

    `saved` holds the primal inputs and the residuals. The primitive's operands are those
    `saved_count` arrays, followed by the vectors.
    """

    function: Callable[[list[Array], list[Array]], list[Array]]
    transpose: Callable[[list[Array], list[Array]], list[Array]]
    saved_count: int
    result_types: tuple[Any, ...]


def _split_operands(linear_map: _LinearMap, operands: Any) -> tuple[list[Any], list[Any]]:
    return list(operands[: linear_map.saved_count]), list(operands[linear_map.saved_count :])


def _apply_linear_map(*operands: Array, linear_map: _LinearMap) -> list[Array]:
    return linear_map.function(*_split_operands(linear_map, operands))


def _differentiate_linear_map(primals: Any, tangents: Any, *, linear_map: _LinearMap) -> Any:
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(partial(_apply_linear_map, linear_map=linear_map), list(primals), tangents)


def _transpose_linear_map(cotangents: Any, *operands: Any, linear_map: _LinearMap) -> list[Any]:
    saved, vectors = _split_operands(linear_map, operands)
    gradients = linear_map.transpose(saved, [ad.instantiate_zeros(x) for x in cotangents])
    return [None] * len(saved) + [
        gradient if ad.is_undefined_primal(vector) else None
        for gradient, vector in zip(gradients, vectors, strict=True)
    ]


def _batch_linear_map(operands: Any, axes: Any, *, linear_map: _LinearMap) -> tuple[Any, Any]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    operands = [
        batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)
    ]
    mapped = linear_map._replace(
        function=jax.vmap(linear_map.function),
        transpose=jax.vmap(linear_map.transpose),
        result_types=tuple(unmapped_aval(size, 0, aval) for aval in linear_map.result_types),
    )
    results = _linear_map_primitive.bind(*operands, linear_map=mapped)
    return results, [0] * len(results)


_linear_map_primitive = Primitive("linear_map")
_linear_map_primitive.multiple_results = True
_linear_map_primitive.def_impl(_apply_linear_map)
_linear_map_primitive.def_abstract_eval(lambda *_, linear_map: linear_map.result_types)
ad.primitive_jvps[_linear_map_primitive] = _differentiate_linear_map
ad.primitive_transposes[_linear_map_primitive] = _transpose_linear_map
batching.primitive_batchers[_linear_map_primitive] = _batch_linear_map
mlir.register_lowering(_linear_map_primitive, mlir.lower_fun(_apply_linear_map))
