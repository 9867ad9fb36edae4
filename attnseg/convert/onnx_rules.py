"""Rules that translate JAX primitives, and some jitted functions of `attnseg.ops`, to ONNX.

A rule takes the graph builder, the shape of the (first) output and the operands. A primitive's rule
also takes the primitive's parameters as keyword arguments. It returns the output or the outputs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax
from onnx import helper

from attnseg import ops
from attnseg.convert.onnx_graph import (
    NHWC_TO_NCHW,
    GraphBuilder,
    Shape,
    Tensor,
    Value,
    make_int64_array,
)
from attnseg.errors import AttnsegError, require
from attnseg.ops.normalization import LAYER_NORM_EPSILON

Rule = Callable[..., Any]

_HWIO_TO_OIHW = (3, 2, 0, 1)
# Attention is split along the queries into chunks of this many scores, which bounds its memory.
_ATTENTION_CHUNK_SCORES = 2**22
_MAX_ATTENTION_CHUNKS = 128  # Bounds the graph's size, even if the chunks then exceed that limit.
_ELEMENTWISE_OP_TYPES = {
    "abs": "Abs",
    "add": "Add",
    "add_any": "Add",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "pow": "Pow",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}


def _is_channels_first(*operands: Value) -> bool:
    return any(isinstance(operand, Tensor) and operand.channels_first for operand in operands)


def _add_slice(
    graph: GraphBuilder, x: Value, axis: int, start: int, stop: int, step: int = 1
) -> Tensor:
    """Slice one logical axis of `x`, and keep its layout."""
    shape = (*x.shape[:axis], len(range(start, stop, step)), *x.shape[axis + 1 :])
    channels_first = _is_channels_first(x)
    stored_axis = NHWC_TO_NCHW.index(axis) if channels_first else axis
    arguments = [make_int64_array([value]) for value in (start, stop, stored_axis, step)]
    name = graph.add_node("Slice", graph.make_input(x, channels_first), *arguments)
    return Tensor(name, shape, channels_first)


def _translate_elementwise(
    op_type: str,
    graph: GraphBuilder,
    output_shape: Shape,
    *operands: Value,
    attributes: Mapping[str, Any] | None = None,
    **_: Any,
) -> Tensor:
    """Add a node that works in either layout. It uses NCHW if any operand has that layout."""
    channels_first = _is_channels_first(*operands)
    inputs = [graph.make_input(operand, channels_first) for operand in operands]
    name = graph.add_node(op_type, *inputs, **(attributes or {}))
    return Tensor(name, output_shape, channels_first)


def _translate_identity(graph: GraphBuilder, output_shape: Shape, x: Value) -> Value:
    return x


def _translate_cast(
    graph: GraphBuilder, output_shape: Shape, x: Value, *, new_dtype: np.dtype, **_: Any
) -> Tensor:
    attributes = {"to": helper.np_dtype_to_tensor_dtype(new_dtype)}
    return _translate_elementwise("Cast", graph, output_shape, x, attributes=attributes)


def _translate_integer_pow(graph: GraphBuilder, output_shape: Shape, x: Value, *, y: int) -> Tensor:
    return _translate_elementwise("Pow", graph, output_shape, x, np.array(y, np.float32))


def _translate_square(graph: GraphBuilder, output_shape: Shape, x: Value) -> Tensor:
    return _translate_elementwise("Mul", graph, output_shape, x, x)


def _translate_rsqrt(graph: GraphBuilder, output_shape: Shape, x: Value, **_: Any) -> Tensor:
    root = _translate_elementwise("Sqrt", graph, output_shape, x)
    return _translate_elementwise("Reciprocal", graph, output_shape, root)


def _translate_select(
    graph: GraphBuilder, output_shape: Shape, condition: Value, on_false: Value, on_true: Value
) -> Tensor:
    return _translate_elementwise("Where", graph, output_shape, condition, on_true, on_false)


def _translate_reshape(graph: GraphBuilder, output_shape: Shape, x: Value, **_: Any) -> Value:
    return graph.reshape(x, output_shape)


def _translate_transpose(
    graph: GraphBuilder, output_shape: Shape, x: Value, *, permutation: Sequence[int]
) -> Value:
    return graph.transpose(x, permutation)


def _translate_broadcast(
    graph: GraphBuilder,
    output_shape: Shape,
    x: Value,
    *,
    broadcast_dimensions: Sequence[int],
    **_: Any,
) -> Value:
    input_sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = graph.reshape(x, [input_sizes.get(axis, 1) for axis in range(len(output_shape))])
    if x.shape == output_shape:
        return x
    repeats = [new if new != old else 1 for old, new in zip(x.shape, output_shape, strict=True)]
    channels_first = _is_channels_first(x)
    if channels_first:
        repeats = [repeats[axis] for axis in NHWC_TO_NCHW]
    shape_input = graph.make_shape_input(repeats)
    name = graph.add_node("Expand", graph.make_input(x, channels_first), shape_input)
    return Tensor(name, output_shape, channels_first)


def _translate_reduce(
    op_type: str, graph: GraphBuilder, output_shape: Shape, x: Value, *, axes: Any, **_: Any
) -> Tensor:
    name = graph.add_node(op_type, graph.make_input(x), make_int64_array(axes), keepdims=0)
    return Tensor(name, output_shape)


def _translate_concatenate(
    graph: GraphBuilder, output_shape: Shape, *operands: Value, dimension: int
) -> Tensor:
    attributes = {
        "axis": NHWC_TO_NCHW.index(dimension) if _is_channels_first(*operands) else dimension
    }
    return _translate_elementwise("Concat", graph, output_shape, *operands, attributes=attributes)


def _translate_stack(
    graph: GraphBuilder, output_shape: Shape, *operands: Value, axis: int
) -> Tensor:
    expanded_shape = (*output_shape[:axis], 1, *output_shape[axis + 1 :])
    expanded_operands = [graph.reshape(operand, expanded_shape) for operand in operands]
    return _translate_concatenate(graph, output_shape, *expanded_operands, dimension=axis)


def _translate_unstack(
    graph: GraphBuilder, output_shape: Shape, x: Value, *, axis: int
) -> list[Value]:
    return [
        graph.reshape(_add_slice(graph, x, axis, index, index + 1), output_shape)
        for index in range(x.shape[axis])
    ]


def _translate_split(
    graph: GraphBuilder, output_shape: Shape, x: Value, *, sizes: Sequence[int], axis: int
) -> list[Tensor]:
    stops = np.cumsum(sizes).tolist()
    return [
        _add_slice(graph, x, axis, stop - size, stop)
        for size, stop in zip(sizes, stops, strict=True)
    ]


def _translate_slice(
    graph: GraphBuilder,
    output_shape: Shape,
    x: Value,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
) -> Value:
    steps = strides or [1] * len(output_shape)
    for axis, (start, stop, step) in enumerate(
        zip(start_indices, limit_indices, steps, strict=True)
    ):
        if output_shape[axis] != x.shape[axis]:
            x = _add_slice(graph, x, axis, start, stop, step)
    return x


def _translate_gather(
    graph: GraphBuilder,
    output_shape: Shape,
    x: Value,
    start_indices: Value,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    **_: Any,
) -> Value:
    """Translate slicing like `x[:, 0, 1:]`, which is a gather if the batch size is dynamic."""
    if isinstance(start_indices, Tensor) or start_indices.ndim != 1:
        raise AttnsegError(
            "ONNX export supports indexing only with constant slices. "
            "Export with `format=stablehlo` instead."
        )
    starts = dict(zip(dimension_numbers.start_index_map, start_indices.tolist(), strict=True))
    for axis, size in enumerate(slice_sizes):
        if size != x.shape[axis]:
            start = starts.get(axis, 0)
            x = _add_slice(graph, x, axis, start, start + size)
    return graph.reshape(x, output_shape)


def _translate_pad(
    graph: GraphBuilder,
    output_shape: Shape,
    x: Value,
    fill_value: Value,
    *,
    padding_config: Sequence[tuple[int, int, int]],
) -> Tensor:
    channels_first = _is_channels_first(x)
    if channels_first:
        padding_config = [padding_config[axis] for axis in NHWC_TO_NCHW]
    low, high, interior = zip(*padding_config, strict=True)
    require(
        not any(interior),
        "ONNX export does not support interior padding. Export with `format=stablehlo` instead.",
    )
    name = graph.add_node(
        "Pad",
        graph.make_input(x, channels_first),
        make_int64_array(low + high),
        graph.make_input(fill_value),
    )
    return Tensor(name, output_shape, channels_first)


def _translate_dot_general(
    graph: GraphBuilder,
    output_shape: Shape,
    lhs: Value,
    rhs: Value,
    *,
    dimension_numbers: Any,
    **_: Any,
) -> Value:
    """Translate a contraction to a batched MatMul of `[..., M, K]` and `[..., K, N]`."""

    def reshape_to_matrices(
        x: Value, contracting_axes: Sequence[int], batch_axes: Sequence[int], is_lhs: bool
    ) -> Value:
        free_axes = [i for i in range(len(x.shape)) if i not in (*contracting_axes, *batch_axes)]
        row_axes = free_axes if is_lhs else contracting_axes
        column_axes = contracting_axes if is_lhs else free_axes
        shape = [
            *(x.shape[axis] for axis in batch_axes),
            math.prod(x.shape[axis] for axis in row_axes),
            math.prod(x.shape[axis] for axis in column_axes),
        ]
        return graph.reshape(graph.transpose(x, [*batch_axes, *row_axes, *column_axes]), shape)

    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers
    lhs = reshape_to_matrices(lhs, lhs_contracting, lhs_batch, is_lhs=True)
    rhs = reshape_to_matrices(rhs, rhs_contracting, rhs_batch, is_lhs=False)
    name = graph.add_node("MatMul", graph.make_input(lhs), graph.make_input(rhs))
    return graph.reshape(Tensor(name, (*lhs.shape[:-1], rhs.shape[-1])), output_shape)


def _translate_convolution(
    graph: GraphBuilder, output_shape: Shape, x: Value, kernel: Value, **parameters: Any
) -> Tensor:
    require(
        parameters["dimension_numbers"] == (NHWC_TO_NCHW, _HWIO_TO_OIHW, NHWC_TO_NCHW)
        and max(parameters["lhs_dilation"]) == 1,
        "ONNX export supports only 2D convolutions in NHWC layout, without input dilation. "
        "Export with `format=stablehlo` instead.",
    )
    is_pointwise = kernel.shape[:3] == (1, 1, x.shape[3]) and output_shape[:3] == x.shape[:3]
    if is_pointwise and not _is_channels_first(x):  # A MatMul needs no transpose.
        matrix = graph.reshape(kernel, kernel.shape[2:])
        name = graph.add_node("MatMul", graph.make_input(x), graph.make_input(matrix))
        return Tensor(name, output_shape)
    name = graph.add_node(
        "Conv",
        graph.make_input(x, channels_first=True),
        graph.make_input(graph.transpose(kernel, _HWIO_TO_OIHW)),
        strides=parameters["window_strides"],
        pads=np.ravel(parameters["padding"], "F").tolist(),
        dilations=parameters["rhs_dilation"],
        group=parameters["feature_group_count"],
    )
    return Tensor(name, output_shape, channels_first=True)


def _translate_resize(graph: GraphBuilder, output_shape: Shape, x: Value) -> Value:
    if output_shape == x.shape:
        return x
    scales = np.divide(output_shape[1:3], x.shape[1:3])
    if (scales % 1 == 0).all():  # onnxruntime has a faster kernel for integer scales.
        size_inputs: list[Any] = [np.array([1, 1, *scales], np.float32)]
    else:
        size_inputs = ["", graph.make_shape_input([output_shape[axis] for axis in NHWC_TO_NCHW])]
    feature_map = graph.make_input(x, channels_first=True)
    name = graph.add_node("Resize", feature_map, "", *size_inputs, mode="linear")
    return Tensor(name, output_shape, channels_first=True)


def _translate_pool(
    op_type: str, graph: GraphBuilder, output_shape: Shape, x: Value, **attributes: Any
) -> Tensor:
    name = graph.add_node(op_type, graph.make_input(x, channels_first=True), **attributes)
    return Tensor(name, output_shape, channels_first=True)


def _translate_adaptive_avg_pool(graph: GraphBuilder, output_shape: Shape, x: Value) -> Tensor:
    bin_count = output_shape[1]
    if bin_count == 1:
        return _translate_pool("GlobalAveragePool", graph, output_shape, x)

    def compute_pooling_matrix(length: int) -> np.ndarray:
        """Pool an identity matrix, which gives the `[bin_count, length]` weights of one axis."""
        identity = np.eye(length, dtype=np.float32)[None, :, None]
        return np.asarray(ops.adaptive_avg_pool(identity, bin_count))[0, :, 0]

    row_matrix = compute_pooling_matrix(x.shape[1])
    column_matrix = compute_pooling_matrix(x.shape[2])
    name = graph.add_node("MatMul", graph.make_input(x, channels_first=True), column_matrix.T)
    return Tensor(graph.add_node("MatMul", row_matrix, name), output_shape, channels_first=True)


def _translate_attention(
    graph: GraphBuilder, output_shape: Shape, queries: Value, keys: Value, values: Value
) -> Tensor:
    query_count = queries.shape[1]
    chunk_count = math.ceil(query_count * keys.shape[1] / _ATTENTION_CHUNK_SCORES)
    chunk_size = math.ceil(query_count / min(chunk_count, _MAX_ATTENTION_CHUNKS))
    transposed_keys = graph.make_input(graph.transpose(keys, (0, 2, 1)))
    outputs = []
    for start in range(0, query_count, chunk_size):
        stop = min(start + chunk_size, query_count)
        chunk = queries if chunk_size == query_count else _add_slice(graph, queries, 1, start, stop)
        scores = graph.add_node("MatMul", graph.make_input(chunk), transposed_keys)
        weights = graph.add_node("Softmax", scores)
        outputs.append(graph.add_node("MatMul", weights, graph.make_input(values)))
    name = graph.add_node("Concat", *outputs, axis=1) if len(outputs) > 1 else outputs[0]
    return Tensor(name, output_shape)


def _translate_layer_norm(graph: GraphBuilder, output_shape: Shape, *operands: Value) -> Tensor:
    inputs = map(graph.make_input, operands)
    name = graph.add_node("LayerNormalization", *inputs, epsilon=LAYER_NORM_EPSILON)
    return Tensor(name, output_shape)


PRIMITIVE_RULES: dict[str, Rule] = {
    **{
        name: partial(_translate_elementwise, op_type)
        for name, op_type in _ELEMENTWISE_OP_TYPES.items()
    },
    "broadcast_in_dim": _translate_broadcast,
    "concatenate": _translate_concatenate,
    "conv_general_dilated": _translate_convolution,
    "convert_element_type": _translate_cast,
    "copy": _translate_identity,
    "dot_general": _translate_dot_general,
    "gather": _translate_gather,
    "integer_pow": _translate_integer_pow,
    "pad": _translate_pad,
    "reduce_max": partial(_translate_reduce, "ReduceMax"),
    "reduce_sum": partial(_translate_reduce, "ReduceSum"),
    "reshape": _translate_reshape,
    "rsqrt": _translate_rsqrt,
    "select_n": _translate_select,
    "slice": _translate_slice,
    "split": _translate_split,
    "square": _translate_square,
    "squeeze": _translate_reshape,
    "stack": _translate_stack,
    "stop_gradient": _translate_identity,
    "transpose": _translate_transpose,
    "unstack": _translate_unstack,
}

# Keyed by function name. These jitted functions are translated as a whole instead of being inlined.
FUNCTION_RULES: dict[str, Rule] = {
    "adaptive_avg_pool": _translate_adaptive_avg_pool,
    "attend_single_head": _translate_attention,
    "gelu": partial(_translate_elementwise, "Gelu"),
    "layer_norm": _translate_layer_norm,
    "max_pool": partial(
        _translate_pool, "MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]
    ),
    "max_pool_2x2": partial(
        _translate_pool, "MaxPool", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1
    ),
    "relu": partial(_translate_elementwise, "Relu"),
    "resize": _translate_resize,
}
