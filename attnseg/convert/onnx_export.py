"""Translates a traced model (a jaxpr) to ONNX, so that no model needs a second definition."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

import attnseg.ops
from attnseg.convert.onnx_graph import NHWC_TO_NCHW, GraphBuilder, Shape, Tensor, Value
from attnseg.convert.onnx_rules import FUNCTION_RULES, PRIMITIVE_RULES
from attnseg.errors import require

_OPSET_VERSION = 20
_IR_VERSION = 9
_INPUT_NAME = "images"
_OUTPUT_NAME = "logits"
_CALL_PRIMITIVES = ("jit", "custom_jvp_call", "custom_vjp_call")


def write_onnx(
    path: Path,
    forward: Callable[[jax.Array], jax.Array],
    image_spec: jax.ShapeDtypeStruct,
    properties: dict[str, Any],
) -> None:
    """Trace `forward`, and write it as an ONNX model.

    Args:
        path: the output file.
        forward: maps images `[N, H, W, C]` to float32 logits `[N, H, W, K]`.
        image_spec: the shape and dtype of the images. N may be symbolic.
        properties: JSON values, which become the model's metadata.
    """
    graph = GraphBuilder(_INPUT_NAME)
    # Transposing is cheapest here, before the images are cast to float32.
    transposed_name = graph.add_node("Transpose", _INPUT_NAME, perm=NHWC_TO_NCHW)
    images = Tensor(transposed_name, image_spec.shape, channels_first=True)
    (logits,) = _translate_jaxpr(graph, jax.make_jaxpr(forward)(image_spec), [images])
    input_info = _make_value_info(_INPUT_NAME, image_spec.dtype, image_spec.shape)
    output_info = _make_value_info(_OUTPUT_NAME, np.dtype(np.float32), logits.shape)
    model = onnx.helper.make_model(
        graph.build_graph(input_info, logits, output_info),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET_VERSION)],
        ir_version=_IR_VERSION,
        producer_name="attnseg",
        producer_version=attnseg.__version__,
    )
    onnx.helper.set_model_props(model, {key: json.dumps(x) for key, x in properties.items()})
    path.write_bytes(model.SerializeToString())


def run_onnx(path: Path, images: np.ndarray) -> np.ndarray:
    """Run an exported model with onnxruntime on the CPU.

    Args:
        path: a file from `write_onnx`.
        images: `[N, H, W, C]`, with the exported size and dtype.

    Returns:
        The logits `[N, H, W, K]`.
    """
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run([_OUTPUT_NAME], {_INPUT_NAME: images})[0]


def _make_value_info(name: str, dtype: np.dtype, shape: Shape) -> onnx.ValueInfoProto:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    dimensions = [size if isinstance(size, int) else "N" for size in shape]
    return onnx.helper.make_tensor_value_info(name, element_type, dimensions)


def _translate_jaxpr(
    graph: GraphBuilder, program: Jaxpr | ClosedJaxpr, operands: Sequence[Value]
) -> list[Value]:
    """Add the nodes of `program` to `graph`, and return the program's outputs."""
    jaxpr = _get_jaxpr(program)
    constants = map(np.asarray, getattr(program, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read_value(variable: Any) -> Value:
        if isinstance(variable, Literal):
            return np.asarray(variable.val, variable.aval.dtype)  # type: ignore[attr-defined]
        return values[variable]

    for equation in jaxpr.eqns:
        result = _translate_equation(graph, equation, list(map(read_value, equation.invars)))
        outputs = result if isinstance(result, list) else [result]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_value, jaxpr.outvars))


def _translate_equation(
    graph: GraphBuilder, equation: JaxprEqn, operands: list[Value]
) -> Value | list[Value]:
    """Apply the equation's rule, inline it if it is a call, or evaluate it if it is constant."""
    primitive_name = equation.primitive.name
    parameters = equation.params
    output_shape = equation.outvars[0].aval.shape if equation.outvars else ()  # type: ignore[attr-defined]
    is_constant = not any(isinstance(operand, Tensor) for operand in operands)
    if primitive_name in _CALL_PRIMITIVES:
        callee = parameters.get("jaxpr") or parameters["call_jaxpr"]
        rule = FUNCTION_RULES.get(parameters.get("name", ""))
        if rule and not is_constant and _is_library_function(callee):
            return rule(graph, output_shape, *operands)
        return _translate_jaxpr(graph, callee, operands)
    if is_constant and all(isinstance(size, int) for size in output_shape):
        return jax.tree.map(np.asarray, equation.primitive.bind(*operands, **parameters))
    require(
        primitive_name in PRIMITIVE_RULES,
        f"ONNX export does not support the JAX primitive {primitive_name}. "
        "Export with `format=stablehlo` instead.",
    )
    return PRIMITIVE_RULES[primitive_name](graph, output_shape, *operands, **parameters)


def _get_jaxpr(program: Any) -> Jaxpr:
    """Unwrap a `ClosedJaxpr`. Calls hold either type, depending on the version of JAX."""
    return getattr(program, "jaxpr", program)


def _is_library_function(program: Jaxpr | ClosedJaxpr) -> bool:
    """Test whether `program` is `relu` or from `attnseg.ops`, and not same-named user code."""
    debug_info = _get_jaxpr(program).debug_info
    ops_directory = Path(attnseg.ops.__file__).parent
    is_in_ops = ops_directory in Path(debug_info.func_filename or "").parents
    return is_in_ops or debug_info.func_name == "relu"
