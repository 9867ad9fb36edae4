"""Counts the kernels and memory traffic of an optimized XLA program, from its HLO text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?(%[\w.\-]+) .*\{\n((?:  .*\n)*)", re.MULTILINE)
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%[\w.\-]+) = (.*?) ([\w\-]+)\((.*)")
_CALLEE = re.compile(r"(?:body|to_apply|calls)=(%[\w.\-]+)")
_KERNEL_OPCODES = ("fusion", "custom-call", "copy", "sort")
_FUSION_KINDS = ("gemm", "conv_", "reduce", "transpose", "scatter")


class KernelLaunch(NamedTuple):
    """One kernel launch.

    Attributes:
        name: the HLO instruction's name.
        kind: a custom call's target, or a fusion's main operation.
        byte_count: the size of its operands and results, which is its uncached memory traffic.
    """

    name: str
    kind: str
    byte_count: int


def list_kernels(hlo_text: str) -> list[KernelLaunch]:
    """List the kernel launches of a program.

    Args:
        hlo_text: the text of an optimized HLO module.

    Returns:
        One entry per launch. A loop's kernels repeat if its trip count is known.
    """
    matches = _COMPUTATION.findall(hlo_text)
    bodies = {name: body for _, name, body in matches}
    return list(_find_kernels(bodies, next(name for is_entry, name, _ in matches if is_entry)))


def count_bytes(type_text: str) -> int:
    """Compute the size of an HLO type.

    Args:
        type_text: an array or tuple type, such as `(f32[3,4]{1,0}, pred[])`.

    Returns:
        The total size in bytes.
    """
    return sum(
        math.ceil(int(bits or 8) / 8) * math.prod(map(int, re.findall(r"\d+", dimensions)))
        for bits, dimensions in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", type_text)
    )


def _find_kernels(bodies: dict[str, str], computation: str) -> Iterator[KernelLaunch]:
    result_bytes = {}
    for name, result_type, opcode, operands_and_attributes in _INSTRUCTION.findall(
        bodies[computation]
    ):
        result_bytes[name] = count_bytes(result_type)
        if opcode in ("while", "call", "async-start"):
            trip_counts = re.findall(
                r'"known_trip_count":\{"n":"(\d+)"', operands_and_attributes
            ) or [1]
            callee_kernels = list(
                _find_kernels(bodies, _CALLEE.findall(operands_and_attributes)[0])
            )
            yield from callee_kernels * int(trip_counts[0])
        elif opcode in _KERNEL_OPCODES:
            operands = set(re.findall(r"%[\w.\-]+", operands_and_attributes.split("), ")[0]))
            operand_bytes = sum(result_bytes.get(operand, 0) for operand in operands)
            byte_count = result_bytes[name] + operand_bytes
            kind = _classify_kernel(name, opcode, operands_and_attributes)
            yield KernelLaunch(name[1:], kind, byte_count)


def _classify_kernel(name: str, opcode: str, attributes: str) -> str:
    if opcode == "fusion":
        return next((kind.rstrip("_") for kind in _FUSION_KINDS if kind in name), "elementwise")
    targets = re.findall(r'custom_call_target="([^"]+)"', attributes)
    return targets[0] if targets else opcode
