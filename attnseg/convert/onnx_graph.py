"""Builds an ONNX graph, and tracks whether each feature map is stored as NHWC or NCHW.

The JAX model uses NHWC, but ONNX's convolutions need NCHW. A tensor stays in the layout in which it
was produced, and a Transpose node is added only where a consumer needs the other one.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

NHWC_TO_NCHW = (0, 3, 1, 2)
NCHW_TO_NHWC = (0, 2, 3, 1)

Shape = tuple[Any, ...]  # Integers, except that the batch size may be symbolic.


class Tensor(NamedTuple):
    """A value that depends on the graph's input."""

    name: str
    shape: Shape  # The logical shape, as in the JAX model.
    channels_first: bool = False  # Whether the graph stores it as NCHW.


Value = Tensor | np.ndarray  # An array is a constant, which is folded at export time.
NodeInput = str | np.ndarray  # A tensor's name, or a constant.


class GraphBuilder:
    """Collects the nodes and constants of an ONNX graph with one input and one output."""

    def __init__(self, input_name: str) -> None:
        """Start an empty graph.

        Args:
            input_name: the name of the graph's input, whose first axis is the batch.
        """
        self._input_name = input_name
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._transposed_names: dict[str, str] = {}

    def add_node(self, op_type: str, *inputs: NodeInput, **attributes: Any) -> str:
        """Append a node with one output.

        Args:
            op_type: the ONNX operator, such as "Conv".
            *inputs: tensor names or constants. "" omits an optional input.
            **attributes: the operator's attributes.

        Returns:
            The name of the node's output.
        """
        input_names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        name = f"{op_type.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, input_names, [name], name, **attributes))
        return name

    def make_input(self, value: Value, channels_first: bool = False) -> NodeInput:
        """Convert a value to a node's input in a given layout, transposing it if necessary.

        Args:
            value: a tensor or a constant.
            channels_first: True for NCHW, and False for the logical order of the axes.

        Returns:
            An input for `add_node`.
        """
        if not isinstance(value, Tensor):
            return value.transpose(NHWC_TO_NCHW) if channels_first and value.ndim else value
        if value.channels_first == channels_first or not value.shape:
            return value.name
        if value.name not in self._transposed_names:
            permutation = NHWC_TO_NCHW if channels_first else NCHW_TO_NHWC
            transposed_name = self.add_node("Transpose", value.name, perm=permutation)
            self._transposed_names[value.name] = transposed_name
        return self._transposed_names[value.name]

    def make_shape_input(self, shape: Sequence[Any]) -> NodeInput:
        """Convert a shape to a node's input.

        Args:
            shape: the dimensions. Any that is not an integer is read as the graph's batch size.

        Returns:
            An int64 vector for `add_node`.
        """
        if all(isinstance(size, int) for size in shape):
            return make_int64_array(shape)
        batch_size = self.add_node("Shape", self._input_name, end=1)
        sizes = [
            make_int64_array([size]) if isinstance(size, int) else batch_size for size in shape
        ]
        return self.add_node("Concat", *sizes, axis=0)

    def reshape(self, value: Value, shape: Sequence[Any]) -> Value:
        """Reshape a value, and add a node only if necessary.

        Args:
            value: a tensor or a constant.
            shape: the new logical shape, with at most one symbolic dimension.

        Returns:
            The reshaped value.
        """
        if tuple(shape) == value.shape:
            return value
        if not isinstance(value, Tensor):
            return value.reshape(shape)
        sizes = make_int64_array(size if isinstance(size, int) else -1 for size in shape)
        return Tensor(self.add_node("Reshape", self.make_input(value), sizes), tuple(shape))

    def transpose(self, value: Value, permutation: Sequence[int]) -> Value:
        """Permute a value's axes, and add a node only if necessary.

        Args:
            value: a tensor or a constant.
            permutation: the new order of the logical axes.

        Returns:
            The transposed value.
        """
        if list(permutation) == sorted(permutation):
            return value
        if not isinstance(value, Tensor):
            return value.transpose(permutation)
        shape = tuple(value.shape[axis] for axis in permutation)
        if value.channels_first:
            permutation = [NCHW_TO_NHWC[axis] for axis in permutation]
        return Tensor(self.add_node("Transpose", value.name, perm=permutation), shape)

    def build_graph(
        self, input_info: onnx.ValueInfoProto, output: Value, output_info: onnx.ValueInfoProto
    ) -> onnx.GraphProto:
        """Finish the graph, and remove the nodes and constants that its output does not need.

        Args:
            input_info: the name, type and shape of the input.
            output: the value that the graph returns.
            output_info: its name, type and shape.

        Returns:
            The graph.
        """
        self.add_node("Identity", self.make_input(output))
        self._nodes[-1].output[0] = output_info.name
        live_names = {output_info.name}
        live_nodes = []
        for node in reversed(self._nodes):
            if node.output[0] in live_names:
                live_names.update(node.input)
                live_nodes.append(node)
        constants = [
            numpy_helper.from_array(array, name)
            for name, array in self._constants.items()
            if name in live_names
        ]
        return helper.make_graph(
            live_nodes[::-1], "attnseg", [input_info], [output_info], constants
        )

    def _add_constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants[name] = array
        return name


def make_int64_array(values: Iterable[int]) -> np.ndarray:
    """Create a constant for a node's input of sizes, axes or indices.

    Args:
        values: the integers.

    Returns:
        An int64 vector.
    """
    return np.array(list(values), np.int64)
